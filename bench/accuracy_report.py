"""Fills the marked tables of docs/accuracy.md, and draws its plot, from the files in bench/results/accuracy."""

import json
import re
from collections.abc import Callable
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from report import ROOT, table

RESULTS = ROOT / "bench/results/accuracy"
Rows = list[dict[str, str]]
SIX = ("recall@20", "recall@50", "ndcg_paper@20", "ndcg_paper@50", "hr@20", "hr@50")
PUBLISHED = {
    "beauty": (0.1277, 0.1861, 0.0909, 0.1052, 0.2074, 0.2839),
    "yelp": (0.1228, 0.2190, 0.0963, 0.1274, 0.2343, 0.3943),
}
TIMED_LOGS = {"invoices": "The shop", "steam": "Steam", "beauty_timed": "Timed Beauty"}
DSIE_STUDIES = ("parts", "agreement_temperature", "layers", "interests")
PUBLISHED_ABLATIONS = {
    "beauty": (0.1277, 0.1118, 0.1222, 0.1186, 0.1217, 0.1204, 0.1115, 0.1198, 0.1230),
    "yelp": (0.1228, 0.1067, 0.1174, 0.1142, 0.1160, 0.1158, 0.1106, 0.1133, 0.1175),
}


def sweep(name: str) -> list[dict[str, Any]]:
    return pd.read_csv(RESULTS / f"{name}.csv").to_dict("records")


def peers(data: str, models: tuple[str, ...]) -> list[dict[str, Any]]:
    """Each model's run with the best validation recall."""
    runs = [
        run for line in (RESULTS / "peers.jsonl").read_text().splitlines() if (run := json.loads(line))["data"] == data
    ]
    of_model = ([run for run in runs if run["model"] == model] for model in models)
    return [max(tried, key=lambda run: run["kept"]["valid"]["recall@20"]) | {"tried": len(tried)} for tried in of_model]


def own_curve(data: str) -> list[tuple[float, float]]:
    """Of the network alone. As for the peers, the time leaves out validation."""
    run = json.loads((RESULTS / f"run-{data}.json").read_text())
    return [
        (run["prepare_seconds"] + point["seconds"] - point["validation_seconds"], point["recall"])
        for point in run["curve"]
    ]


def cell(row: dict[str, Any], name: str, sign: str = "") -> str:
    return f"{row[name]:{sign}.4f} ±{row[f'{name} ±']:.3f}"


def peer_cell(figures: dict[str, Any], name: str) -> str:
    return f"{figures[name]:.4f} ±{figures['intervals'][name]:.3f}"


def halves(heading: str, run: dict[str, Any], names: tuple[str, ...]) -> Rows:
    return [
        {heading: f"… its {half} alone"} | {name: f"{run[f'test {name}, {half} alone']:.4f}" for name in names}
        for half in ("network", "counts")
    ]


def protocol_runs(protocol: str, has_text: bool = False) -> dict[str, list[dict[str, Any]]]:
    runs = [json.loads(line) for line in (RESULTS / "protocols.jsonl").read_text().splitlines()]
    runs = [run for run in runs if run["protocol"] == protocol and run["has_text"] == has_text]
    return {run["data"]: [other for other in runs if other["data"] == run["data"]] for run in runs}


def protocols() -> Rows:
    rows = []
    for title, protocol, data, elsewhere in (
        ("Last event, Beauty", "last-event", "beauty", "0.0635"),
        ("Last event, MovieLens 1M", "last-event", "movielens-1m", "0.1815"),
        ("A shop's next 30 days", "next-month", "invoices", "–"),
    ):
        runs = protocol_runs(protocol)[data]
        means = pd.DataFrame([run["values"] for run in runs]).mean()
        baseline = means.drop(["both", "network", "counts"]).idxmax()
        rows.append(
            {
                "": f"{title}, {runs[0]['metric']}",
                "default": f"{means['both']:.4f}",
                "network alone": f"{means['network']:.4f}",
                "counts alone": f"{means['counts']:.4f}",
                "best baseline": f"{means[baseline]:.4f}, {baseline}",
                "best published": elsewhere,
                "seeds": str(len(runs)),
            }
        )
    return rows


def text_runs() -> dict[str, list[dict[str, Any]]]:
    """The run of seed 0 without text, and that with it."""
    jobs = {
        "Last event, Beauty": ("last-event", "beauty"),
        "Last event, MovieLens 1M": ("last-event", "movielens-1m"),
        "The shop": ("next-month", "invoices"),
        "Steam": ("later-tenth", "steam"),
        "Timed Beauty": ("later-tenth", "beauty_timed"),
    }
    return {
        title: [protocol_runs(protocol, has_text)[data][0] for has_text in (False, True)]
        for title, (protocol, data) in jobs.items()
    }


def text() -> Rows:
    def of_items(run: dict[str, Any], name: str, form: str) -> str:
        value = run["items"].get(f"{name}@{run['metric'].partition('@')[2]}")
        return "–" if value is None else format(value, form)

    return [
        {
            "": f"{title}, {run['metric']}",
            "without text": f"{plain['values']['both']:.4f}",
            "with text": f"{run['values']['both']:.4f}",
            "most alike": f"{run['values']['most alike']:.4f}",
            "recall on new items": of_items(run, "new_item_recall", ".3f"),
            "their share of the lists": of_items(run, "new_item_share", ".1%"),
            "novelty": of_items(run, "novelty", ".0%"),
        }
        for title, (plain, run) in text_runs().items()
    ]


def text_costs() -> Rows:
    def besides_steps(run: dict[str, Any]) -> float:
        return run["seconds"] - run["phases"]["steps"]

    return [
        {
            "without text / with it": title,
            "seconds for `fit`": " / ".join(f"{run['seconds']:.0f}" for run in runs),
            "steps": " / ".join(f"{run['steps']:,}" for run in runs),
            "seconds besides those steps": " / ".join(f"{besides_steps(run):.0f}" for run in runs),
            "ms for one recommendation": " / ".join(f"{run['recommend_ms']:.1f}" for run in runs),
        }
        for title, runs in text_runs().items()
        if all(run["hardware"].endswith("2 threads") for run in runs)  # The others ran beside another job.
    ]


def titles() -> Rows:
    runs = map(json.loads, (RESULTS.parent / "titles.jsonl").read_text().splitlines())
    return [
        {"titles": f"{run['items']:,}", "seconds": f"{run['seconds']:.0f}", "GiB": f"{run['gib']:.1f}"} for run in runs
    ]


def timed_runs() -> dict[str, pd.Series]:
    """The means over seeds, with nested keys joined by dots."""
    runs = protocol_runs("next-month") | protocol_runs("later-tenth")
    return {title: pd.json_normalize(runs[data]).mean(numeric_only=True) for data, title in TIMED_LOGS.items()}


def forecasts() -> Rows:
    return [
        {
            "recall@20": title,
            "reported by training": f"{run['reported.model_value']:.4f}",
            "in the next period": f"{run['verdict.model_value']:.4f}",
            "reported / next": f"{run['reported.model_value'] / run['verdict.model_value']:.2f}",
            "best baseline in the next period": f"{run['verdict.baseline_value']:.4f}",
        }
        for title, run in timed_runs().items()
    ]


def completion() -> Rows:
    def both(run: pd.Series, ranker: str) -> str:
        return ", ".join(f"{run[f'completion.shown.{count}.{ranker}.precision@10']:.3f}" for count in (1, 3))

    return [
        {
            "precision@10 from one item, and from three": title,
            "`complete`": both(run, "model"),
            "cosine": both(run, "cosine"),
            "bestsellers": both(run, "bestsellers"),
            "most listed item: in tested lists for one item": f"{run['completion.shown.1.model.top_item_share']:.0%}",
            "on all product pages": f"{run['completion.top_item_share']:.0%}",
            "ms a basket": f"{run['completion.ms']:.1f}",
        }
        for title, run in timed_runs().items()
    ]


def against_the_paper() -> Rows:
    rows = []
    for data, published in PUBLISHED.items():
        rows.append({"": f"{data}, published"} | {name: f"{x:.4f}" for name, x in zip(SIX, published, strict=True)})
        for preset in ("paper", "default"):
            (run,) = sweep(f"{preset}-{data}")
            ours = {name: (run[f"test {name}"], x) for name, x in zip(SIX, published, strict=True)}
            rows.append({"": f"`{preset}`"} | {name: f"{x:.4f} ({x / y - 1:+.1%})" for name, (x, y) in ours.items()})
        rows += halves("", run, SIX)
    return rows


def ablations() -> Rows:
    rows: Rows = [{"": run["variant"]} for run in sweep("ablations-beauty")]
    for data, published in PUBLISHED_ABLATIONS.items():
        for row, run, figure in zip(rows, sweep(f"ablations-{data}"), published, strict=True):
            row |= {
                data: cell(run, "test recall@20"),
                f"{data}, change": cell(run, "test gain@20", "+") if row is not rows[0] else "",
            }
            row[f"{data}, published"] = f"{figure:.4f}" + f" ({figure - published[0]:+.4f})" * (row is not rows[0])
    return rows


def against_peers() -> Rows:
    rows = []
    for data in PUBLISHED:
        for run in peers(data, ("SASRec", "HSTU", "EASE")):
            best, curve = run["kept"], own_curve(data)
            ours = next((seconds for seconds, recall in curve if recall >= best["valid"]["recall@20"]), None)
            passed = f"never; its best is {max(recall for _, recall in curve):.4f}"
            passed = f"after {ours:.0f} s ({best['seconds'] / ours:.0f}× sooner)" if ours else passed
            rows.append(
                {
                    "": f"{data}, {run['model']}",
                    "settings tried": str(run["tried"]),
                    "test, seen kept": peer_cell(run["kept"]["test"], "recall@20"),
                    "test, seen removed": peer_cell(run["removed"]["test"], "recall@20"),
                    "best validation": f"{best['valid']['recall@20']:.4f} after {best['seconds']:.0f} s",
                    "our network alone reaches that": passed,
                }
            )
    return rows


def dsie(data: str) -> Rows:
    names = ("recall@20", "recall@50", "ndcg_paper@50", "hr@50")
    titles = {
        "dsie": ("DSIE, default",),
        "dsie-ablations": ("DSIE, paper", "… no contrast", "… no global scale"),
        "default": ("BIPCL, default",),
    }
    rows = []
    for file, own_titles in titles.items():
        for title, run in zip(own_titles, sweep(f"{file}-{data}"), strict=True):
            rows.append({data: title} | {name: cell(run, f"test {name}") for name in names})
            rows += halves(data, run, names) if title.endswith("default") else []
    runs = peers(data, ("SINE", "GRU4Rec"))
    for run in runs:
        for title, seen in ((run["model"], "kept"), ("… seen items removed", "removed")):
            rows.append({data: title} | {name: peer_cell(run[seen]["test"], name) for name in names})
    (popular,) = peers(data, ("popular",))
    return [*rows, {data: "Most popular"} | {name: peer_cell(popular["kept"]["test"], name) for name in names}]


def dsie_studies() -> Rows:
    """Each study's first run has the default settings, and is shown once."""
    columns = {}
    for data in ("games", "beauty"):
        studies = [sweep(f"dsie-study-{name}-{data}") for name in DSIE_STUDIES]
        columns[data] = [studies[0][0], *(run for study in studies for run in study[1:])]
    rows: Rows = [{"recall@20": run["variant"]} for run in columns["games"]]
    for data, runs in columns.items():
        for row, run in zip(rows, runs, strict=True):
            for part in ("valid", "test"):
                is_first = row is rows[0]
                row[f"{data}, {part}"] = (
                    cell(run, f"{part} recall@20") if is_first else cell(run, f"{part} gain@20", "+")
                )
    return rows


def plot() -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for axes, data in zip(figure.subplots(1, 2, sharey=True), PUBLISHED, strict=True):
        axes.plot(*zip(*own_curve(data), strict=True), "o-", markersize=3, label="bipcl, network alone")
        for run in peers(data, ("SASRec", "HSTU", "EASE")):
            axes.plot(*zip(*run["kept"]["curve"], strict=True), "o-", markersize=3, label=run["model"])
        axes.set(title=data, xscale="log", xlabel="seconds on one core", ylim=(0.04, None))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("validation recall@20")
    figure.axes[0].legend()
    figure.savefig(ROOT / "docs/time-to-recall.png", dpi=90)


TABLES: dict[str, Callable[[], Rows]] = {
    "paper": against_the_paper,
    "ablations": ablations,
    "protocols": protocols,
    "text": text,
    "text costs": text_costs,
    "titles": titles,
    "forecasts": forecasts,
    "completion": completion,
    "peers": against_peers,
    "dsie studies": dsie_studies,
    "dsie games": lambda: dsie("games"),
    "dsie beauty": lambda: dsie("beauty"),
}


def main() -> None:
    page = ROOT / "docs/accuracy.md"
    marked = re.compile(r"(<!-- table: (.+?) -->).*?(<!-- end -->)", re.DOTALL)
    page.write_text(marked.sub(lambda m: f"{m[1]}\n\n{table(TABLES[m[2]]())}\n\n{m[3]}", page.read_text()))
    plot()


if __name__ == "__main__":
    main()
