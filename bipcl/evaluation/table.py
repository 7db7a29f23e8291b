"""A run's results as sentences and tables, for the terminal and the report alike."""

from typing import Any

import pandas as pd

from ..data.merging import Changes
from .metrics import Metrics
from .results import Verdict

COLUMNS = ("recall", "ndcg", "ndcg_paper", "hr", "mrr", "coverage")
OUTCOMES = {"better": "is better than", "worse": "is worse than", "unclear": "is not clearly different from"}


def opening(run: dict[str, Any]) -> list[str]:
    """The verdict, and what it rests on."""
    verdict = [_describe_verdict(run["verdict"])] if "verdict" in run else []
    return [*verdict, run["held_out"]]


def describe_changes(changes: Changes) -> str:
    dropped = "; ".join(f"{reason}: {count:,}" for reason, count in changes["dropped"].items())
    text = (
        f"Events: {changes['new']:,} new, {changes['known']:,} already known, "
        f"{sum(changes['dropped'].values()):,} dropped{f' ({dropped})' if dropped else ''}. "
        f"They bring {changes['new_users']:,} new users and {changes['new_items']:,} new items."
    )
    removed = f" {changes['removed']:,} earlier events are removed, since the log lacks them."
    return text + removed if changes["removed"] else text


def metric_tables(run: dict[str, Any]) -> list[pd.DataFrame]:
    """One for each cutoff; none if nothing was held out."""
    parts = [part for part in ("test", "valid") if part in run]
    rows = {f"{part}  {name}": of[part] for part in parts for name, of in _by_ranker(run).items() if part in of}
    return [_table(rows, k) for k in run["cutoffs"] if rows]


def footnotes(run: dict[str, Any]) -> list[str]:
    seen = "kept"
    if run["filter_seen"]:
        seen = "removed, except by own most bought" if "own most bought" in run["baselines"] else "removed"
    method = f"The whole catalogue is ranked, with seen items {seen}. ± is half a 95% interval."
    return [method, run["figures_of"]] if "test" in run or "valid" in run else []


def format_results(run: dict[str, Any]) -> str:
    parts = ["\n".join(opening(run)), *(table.to_string() for table in metric_tables(run)), "\n".join(footnotes(run))]
    return "\n\n".join(filter(None, parts))


def format_by_activity(run: dict[str, Any]) -> str:
    if "by_activity" not in run.get("test", {}):
        return "These figures have no test users by activity."
    rows = {
        f"test  {name}  {group}": metrics
        for name, of in _by_ranker(run).items()
        for group, metrics in of["test"]["by_activity"].items()
    }
    return _table(rows, run["cutoffs"][0]).to_string()


def _describe_verdict(verdict: Verdict) -> str:
    return (
        f"The model {OUTCOMES[verdict['outcome']]} the best baseline, {verdict['baseline']}: {verdict['metric']} is "
        f"{verdict['model_value']:.4f} against {verdict['baseline_value']:.4f}, a difference of "
        f"{verdict['gain']:+.4f} ±{verdict['interval']:.4f} on the same {verdict['users']:,} users."
    )


def _by_ranker(run: dict[str, Any]) -> dict[str, Any]:
    return {
        run["model"]: run,
        **{f"its {name} alone": of for name, of in run.get("alone", {}).items()},
        **run["baselines"],
    }


def _table(rows: dict[str, Metrics], k: int) -> pd.DataFrame:
    """Without columns that repeat an earlier one, as hr repeats recall where each user has one target."""
    names = [name for column in COLUMNS if (name := f"{column}@{k}") in next(iter(rows.values()))]
    values = pd.DataFrame({name: [metrics[name] for metrics in rows.values()] for name in names})
    names = values.columns[~values.T.round(12).duplicated()]

    def cells(metrics: Metrics) -> dict[str, str]:
        margins = {name: f" ±{margin:.3f}" for name, margin in metrics["intervals"].items()}
        shown = {name: f"{metrics[name]:.4f}{margins.get(name, '')}" for name in names}
        return shown | {"users": f"{metrics['users']:,}"}

    return pd.DataFrame.from_dict({label: cells(metrics) for label, metrics in rows.items()}, orient="index")
