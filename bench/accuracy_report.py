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
    run = json.loads((RESULTS / f"run-{data}.json").read_text())
    return [(run["prepare_seconds"] + point["seconds"], point["recall"]) for point in run["curve"]]


def cell(row: dict[str, Any], name: str, sign: str = "") -> str:
    return f"{row[name]:{sign}.4f} ±{row[f'{name} ±']:.3f}"


def peer_cell(figures: dict[str, Any], name: str) -> str:
    return f"{figures[name]:.4f} ±{figures['intervals'][name]:.3f}"


def against_the_paper() -> Rows:
    rows = []
    for data, published in PUBLISHED.items():
        rows.append({"": f"{data}, published"} | {name: f"{x:.4f}" for name, x in zip(SIX, published, strict=True)})
        for preset in ("paper", "default"):
            (run,) = sweep(f"{preset}-{data}")
            ours = {name: (run[f"test {name}"], x) for name, x in zip(SIX, published, strict=True)}
            rows.append({"": f"`{preset}`"} | {name: f"{x:.4f} ({x / y - 1:+.1%})" for name, (x, y) in ours.items()})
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


def departures() -> Rows:
    runs = {
        "The default": ("links", 0),
        "`links=0`": ("links", -1),
        "`horizon=1`": ("horizon", -1),
        "`cosine=false temperature=1`": ("cosine", -1),
    }
    return [
        {"": title}
        | {f"{data}, {k}": f"{sweep(f'{name}-{data}')[at][f'valid {k}']:.4f}" for data in PUBLISHED for k in SIX[:2]}
        for title, (name, at) in runs.items()
    ]


def against_peers() -> Rows:
    rows = []
    for data in PUBLISHED:
        for run in peers(data, ("SASRec", "HSTU", "EASE")):
            best = max((run["kept"], run["removed"]), key=lambda result: result["valid"]["recall@20"])
            ours = next(seconds for seconds, recall in own_curve(data) if recall >= best["valid"]["recall@20"])
            rows.append(
                {
                    "": f"{data}, {run['model']}",
                    "settings tried": str(run["tried"]),
                    "test, seen kept": peer_cell(run["kept"]["test"], "recall@20"),
                    "test, seen removed": peer_cell(run["removed"]["test"], "recall@20"),
                    "best validation": f"{best['valid']['recall@20']:.4f} after {best['seconds']:.0f} s",
                    "our default passes it": f"by {ours:.0f} s ({best['seconds'] / ours:.0f}× sooner)",
                }
            )
    return rows


def dsie(data: str) -> Rows:
    names = ("recall@20", "recall@50", "ndcg_paper@50", "hr@50")
    titles = {
        "dsie": ("DSIE, default", "… with `links=0`"),
        "dsie-ablations": ("DSIE, paper", "… no contrast", "… no global scale"),
        "links": ("BIPCL, default", "… with `links=0`"),
    }
    rows = [
        {data: title} | {name: cell(run, f"test {name}") for name in names}
        for file, own_titles in titles.items()
        for title, run in zip(own_titles, sweep(f"{file}-{data}"), strict=True)
    ]
    runs = peers(data, ("SINE", "GRU4Rec"))
    for run in runs:
        for title, seen in ((run["model"], "kept"), ("… seen items removed", "removed")):
            rows.append({data: title} | {name: peer_cell(run[seen]["test"], name) for name in names})
    (popular,) = peers(data, ("popular",))
    return [*rows, {data: "Most popular"} | {name: peer_cell(popular["kept"]["test"], name) for name in names}]


def plot() -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for axes, data in zip(figure.subplots(1, 2, sharey=True), PUBLISHED, strict=True):
        axes.plot(*zip(*own_curve(data), strict=True), "o-", markersize=3, label="bipcl, default")
        for run in peers(data, ("SASRec", "HSTU", "EASE")):
            curve = max((run[seen]["curve"] for seen in ("kept", "removed")), key=lambda c: max(y for _, y in c))
            axes.plot(*zip(*curve, strict=True), "o-", markersize=3, label=run["model"])
        axes.set(title=data, xscale="log", xlabel="seconds on one core", ylim=(0.04, None))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("validation recall@20")
    figure.axes[0].legend()
    figure.savefig(ROOT / "docs/time-to-recall.png", dpi=90)


TABLES: dict[str, Callable[[], Rows]] = {
    "paper": against_the_paper,
    "ablations": ablations,
    "departures": departures,
    "peers": against_peers,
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
