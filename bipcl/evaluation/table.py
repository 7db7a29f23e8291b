"""A run's results as sentences and tables, for the terminal and the report alike."""

from typing import Any

import pandas as pd

from ..scoring.variety import LIST_LENGTH
from .metrics import Metrics
from .results import Verdict

COLUMNS = (
    *("recall", "ndcg", "ndcg_paper", "hr", "mrr", "coverage", "repeat_recall", "discovery_recall", "repeat_share"),
    *("known_item_recall", "new_item_recall", "new_item_share", "novelty"),
)
OUTCOMES = {"better": "is better than", "worse": "is worse than", "unclear": "is not clearly different from"}


def opening(run: dict[str, Any]) -> list[str]:
    """The verdict, and what it rests on."""
    sentences = [_describe_verdict(run["verdict"])] if "verdict" in run else []
    if (counts := run.get("against_counts")) and counts["outcome"] != "better":
        sentences.append(
            f"Its counts alone do as well, at {counts['baseline_value']:.4f}, so the neural network adds nothing "
            "that this test can show."
        )
    return [*sentences, run["held_out"]]


def describe_repeats(run: dict[str, Any]) -> list[str]:
    k = run["cutoffs"][0]
    if not (share := run.get("test", {}).get(f"repeat_share@{k}")):
        return []
    limit = f", with at most {run['max_repeats']} in a list" if "max_repeats" in run else "; --max-repeats limits them"
    return [f"{share:.0%} of the recommended items are repeats, which the user has had before{limit}."]


def describe_catalogue(run: dict[str, Any]) -> list[str]:
    """What the model has made of its item table."""
    if "rows" not in (items := run.get("items", {})):
        return ["The items' names serve as their text."] if items else []
    if not items["has_text"]:
        return ["The item table gives names and filters. Its text is not used, since `links` is 0 or `text` is false."]
    sentences = [f"The item table has {items['rows']:,} items, of which {items['new']:,} are listed without any event."]
    if items["not_listed"]:
        sentences.append(f"{items['not_listed']:,} are not on sale yet; an update after their day will list them.")
    if items["without_row"]:
        sentences.append(f"{items['without_row']:,} of the log's items have no row in it.")
    return [" ".join(sentences)]


def describe_new_items(run: dict[str, Any]) -> list[str]:
    k, test = run["cutoffs"][0], run.get("test", {})
    sentences = []
    if (recall := test.get(f"new_item_recall@{k}")) is not None and (share := test[f"new_item_share@{k}"]):
        known = test.get(f"known_item_recall@{k}", 0)
        sentences.append(
            f"New items, which had no event to learn from, fill {share:.1%} of the lists. Recall@{k} is {recall:.4f} "
            f"on them and {known:.4f} on known items."
        )
    if (novelty := test.get(f"novelty@{k}")) is not None:
        sentences.append(
            f"Novelty, as we define it: {novelty:.0%} of the items are from categories that the history lacks."
        )
    return sentences


def describe_completion(run: dict[str, Any]) -> list[str]:
    if "completion" not in run:
        return []
    metric, shown = f"precision@{LIST_LENGTH}", run["completion"]["shown"]

    def values(name: str) -> str:
        return " and ".join(f"{of[name][metric]:.3f}" for of in shown.values())

    return [
        f"Completing {run['completion']['of']} from {' and '.join(shown)} items, {metric} is {values('model')}; "
        f"the cosine has {values('cosine')}, and the bestsellers {values('bestsellers')}."
    ]


def describe_time(run: dict[str, Any], seconds: dict[str, float]) -> str:
    """The steps, and those of the phases in `seconds` that take a hundredth of the time or more."""
    steps, total = f"{run['steps']:,} steps of {run['step_ms']:.1f} ms", sum(seconds.values())
    if not seconds:
        return f"{steps} in {run['train_seconds']:.0f} s."
    parts = ", ".join(f"{name} {time:.{int(time < 10)}f}" for name, time in seconds.items() if time >= total / 100)
    return f"{steps}. The run took {total:.0f} s: {parts}."


def describe_changes(changes: dict[str, Any]) -> str:
    """Of an update's log, of its item table, or of both."""
    sentences = [_describe_event_changes(changes)] if changes["new"] or changes["known"] else []
    if rows := changes.get("item_rows"):
        sentences.append("Rows of the item table: {added:,} added, {replaced:,} replaced.".format(**rows))
    return " ".join(sentences)


def _describe_event_changes(changes: dict[str, Any]) -> str:
    dropped = "; ".join(f"{reason}: {count:,}" for reason, count in changes["dropped"].items())
    text = (
        f"Events: {changes['new']:,} new, {changes['known']:,} already known, "
        f"{sum(changes['dropped'].values()):,} dropped{f' ({dropped})' if dropped else ''}. "
        f"They bring {changes['new_users']:,} new users and {changes['new_items']:,} new items."
    )
    removed = f" {changes['removed']:,} earlier events are removed, since the log lacks them."
    return text + removed if changes["removed"] else text


def main_rows(run: dict[str, Any]) -> dict[str, Metrics]:
    """The metrics of each ranker on the part that the verdict is about."""
    part = "test" if "test" in run else "valid"
    return {name: of[part] for name, of in _by_ranker(run).items() if part in of}


def metric_tables(run: dict[str, Any]) -> list[pd.DataFrame]:
    """Every figure: a table for each cutoff, or none if nothing was held out."""
    parts = [part for part in ("test", "valid") if part in run]
    rows = {f"{part}  {name}": of[part] for part in parts for name, of in _by_ranker(run).items() if part in of}
    return [_table(rows, k) for k in run["cutoffs"] if rows]


def completion_table(run: dict[str, Any]) -> pd.DataFrame | None:
    if "completion" not in run:
        return None
    metric, columns = f"precision@{LIST_LENGTH}", {}
    for count, of in run["completion"]["shown"].items():
        rankers = {name: values for name, values in of.items() if name != "cases"}
        columns[f"{metric} from {count} ({of['cases']:,} cases)"] = {
            name: f"{values[metric]:.4f} ±{values['interval']:.3f}" for name, values in rankers.items()
        }
        columns[f"most listed item, from {count}"] = {
            name: f"{values['top_item_share']:.0%}" for name, values in rankers.items()
        }
    return pd.DataFrame(columns).rename(index={"model": run["model"]})


def footnotes(run: dict[str, Any]) -> list[str]:
    seen = "kept"
    if run["filter_seen"]:
        seen = "removed, except by own most bought" if "own most bought" in run["baselines"] else "removed"
    method = f"The whole catalogue is ranked, with seen items {seen}. ± is half a 95% interval."
    if of := run.get("sampled_from"):
        tested = next(iter(main_rows(run).values()))["users"]
        method += f" The figures are for a random {tested:,} of the {of:,} users; `all_users` tests them all."
    return [method, run["figures_of"]] if "test" in run or "valid" in run else []


def format_results(run: dict[str, Any], full: bool = False) -> str:
    """The verdict and one short table, or with `full` every figure."""
    if full:
        tables = [table for table in (*metric_tables(run), completion_table(run)) if table is not None]
    else:
        tables = [_short_table(rows, run["cutoffs"])] if (rows := main_rows(run)) else []
    remarks = [*describe_repeats(run), *describe_new_items(run), *describe_completion(run), *footnotes(run)]
    parts = ["\n".join(opening(run)), *(table.to_string() for table in tables), "\n".join(remarks)]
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


def _short_table(rows: dict[str, Metrics], cutoffs: list[int]) -> pd.DataFrame:
    """Only the verdict's metric has its interval."""
    names = [f"{metric}@{k}" for k in cutoffs for metric in ("recall", "ndcg")]
    names += [f"{kind}_recall@{cutoffs[0]}" for kind in ("repeat", "discovery")]
    table = pd.DataFrame(list(rows.values()), list(rows)).filter(names).map("{:.4f}".format)
    table[names[0]] += [f" ±{metrics['intervals'][names[0]]:.3f}" for metrics in rows.values()]
    return table


def _table(rows: dict[str, Metrics], k: int) -> pd.DataFrame:
    """Without columns that repeat an earlier one, as hr repeats recall where each user has one target."""
    names = [name for column in COLUMNS if all((name := f"{column}@{k}") in row for row in rows.values())]
    values = pd.DataFrame({name: [metrics[name] for metrics in rows.values()] for name in names})
    names = values.columns[~values.T.round(12).duplicated()]

    def cells(metrics: Metrics) -> dict[str, str]:
        margins = {name: f" ±{margin:.3f}" for name, margin in metrics["intervals"].items()}
        shown = {name: f"{metrics[name]:.4f}{margins.get(name, '')}" for name in names}
        return shown | {"users": f"{metrics['users']:,}"}

    return pd.DataFrame.from_dict({label: cells(metrics) for label, metrics in rows.items()}, orient="index")
