"""A run's figures as tables and sentences, for the terminal and the report alike."""

from typing import Any

import pandas as pd

from .metrics import CUTOFFS

COLUMNS = ("recall", "ndcg", "ndcg_paper", "hr", "mrr", "coverage")


def figure_tables(metrics: dict[str, Any]) -> list[pd.DataFrame]:
    """One for each cutoff; none if nothing was held out."""
    rows = {
        f"{part}  {name}": of[part]
        for part in ("valid", "test")
        if part in metrics
        for name, of in _by_ranker(metrics).items()
    }
    return [_table(rows, k) for k in CUTOFFS if rows]


def format_by_activity(metrics: dict[str, Any]) -> str:
    if "by_activity" not in metrics.get("test", {}):
        return "These figures have no test users by activity."
    rows = {
        f"test  {name}  {group}": figures
        for name, of in _by_ranker(metrics).items()
        for group, figures in of["test"]["by_activity"].items()
    }
    return _table(rows, CUTOFFS[0]).to_string()


def _by_ranker(metrics: dict[str, Any]) -> dict[str, Any]:
    return {metrics["model"]: metrics, **metrics["baselines"]}


def _table(rows: dict[str, dict[str, Any]], k: int) -> pd.DataFrame:
    def cells(figures: dict[str, Any]) -> dict[str, str]:
        names = [name for column in COLUMNS if (name := f"{column}@{k}") in figures]
        margins = {name: f" ±{margin:.3f}" for name, margin in figures["intervals"].items()}
        shown = {name: f"{figures[name]:.4f}{margins.get(name, '')}" for name in names}
        return shown | {"users": f"{figures['users']:,}"}

    return pd.DataFrame.from_dict({label: cells(figures) for label, figures in rows.items()}, orient="index")


def footnotes(metrics: dict[str, Any]) -> list[str]:
    seen = "removed" if metrics["filter_seen"] else "kept"
    method = [f"The whole catalogue is ranked, with seen items {seen}. ± is half a 95% interval."]
    return [*method * ("test" in metrics or "valid" in metrics), metrics["figures_of"]]


def format_table(metrics: dict[str, Any]) -> str:
    return "\n\n".join([*(table.to_string() for table in figure_tables(metrics)), "\n".join(footnotes(metrics))])
