"""A run's figures as tables and sentences, for the terminal and the report alike."""

from typing import Any

import pandas as pd

from .metrics import CUTOFFS

COLUMNS = ("recall", "ndcg", "ndcg_paper", "hr", "mrr", "coverage")


def figure_tables(metrics: dict[str, Any]) -> list[pd.DataFrame]:
    """One for each cutoff; none if nothing was held out."""
    rankers = {metrics["model"]: metrics, **metrics["baselines"]}
    rows = {
        f"{part}  {name}": of[part] for part in ("valid", "test") if part in metrics for name, of in rankers.items()
    }

    def cells(figures: dict[str, Any], k: int) -> dict[str, str]:
        names, intervals = (f"{column}@{k}" for column in COLUMNS), figures["intervals"]
        margins = {name: f" ±{margin:.3f}" for name, margin in intervals.items()}
        return {name: f"{figures[name]:.4f}{margins.get(name, '')}" for name in names} | {
            "users": f"{figures['users']:,}"
        }

    tables = ({label: cells(figures, k) for label, figures in rows.items()} for k in CUTOFFS)
    return [pd.DataFrame.from_dict(table, orient="index") for table in tables if table]


def footnotes(metrics: dict[str, Any]) -> list[str]:
    seen = "removed" if metrics["filter_seen"] else "kept"
    method = [f"The whole catalogue is ranked, with seen items {seen}. ± is half a 95% interval."]
    return [*method * ("test" in metrics or "valid" in metrics), metrics["figures_of"]]


def format_table(metrics: dict[str, Any]) -> str:
    return "\n\n".join([*(table.to_string() for table in figure_tables(metrics)), "\n".join(footnotes(metrics))])
