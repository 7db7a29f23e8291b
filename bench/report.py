"""Writes docs/results.md and its plots from the files in bench/results."""

import json
import math
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rectools_swap import tables as rectools_tables
from whole_runs import JOBS

from bipcl.tools.bench.cases import CASES
from bipcl.tools.bench.measure import machine_line
from bipcl.tools.bench.tables import best_rival, op_cells, size_of, step_cells

ROOT = Path(__file__).parents[1]
EARLIER_COMMIT = "204c3f1"
PHASES = ("split", "graph", "counts", "steps", "validation", "bonus", "completion", "blend", "test", "refit")
DEVICES = {"cpu": "CPU", "gpu": "GPU"}
INTRODUCTION = """# Benchmark results

`python bench/report.py` writes this page from `bench/results/`. [Benchmarks](benchmarks.md) has the commands and
the method. A speed-up is against the row's fastest rival; below 1, the rival wins."""


def table(rows: list[dict[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    """Speed-ups of the training passes, and of the ops that have only a forward pass."""
    trained = {row["op"] for row in rows if row["backward"]}
    shown = [
        (row, best_rival(row, "busy_ms" if row.get("busy_ms") else "ms"))
        for row in rows
        if row["backward"] or row["op"] not in trained
    ]
    figure = Figure(figsize=(9, 10), layout="constrained")
    axes = figure.subplots()
    for dtype, marker in (("float32", "o"), ("bfloat16", "D")):
        points = {f"{row['op']} {size_of(row)}": rival[1] for row, rival in shown if rival and row["dtype"] == dtype}
        axes.plot(list(points.values()), list(points), marker, label=dtype)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="times faster than the best rival" + ", by busy time" * bool(rows[0].get("busy_ms")))
    axes.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5", "1", "2", "5", "10", "20"])
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=90)


def serving(results: dict[str, Any]) -> list[dict[str, str]]:
    rows = {}
    for times, cost in results["reading"].items():
        rows[f"Read and order 10 million generated events, times as {times}"] = "{seconds:.1f} s, {gib:.1f} GiB".format(
            **cost
        )
    for name, cost in results["graph"].items():
        rows[f"Build the graph of {name} (generated)"] = "{seconds:.2f} s, {mib:,.0f} MiB".format(**cost)
    recommending = results["recommending"]
    single = "median {median:.2f} ms, 99th percentile {p99:.2f} ms".format(**recommending["one_history_ms"])
    rows["Recommend for one history, Beauty"] = single
    for name, ms in recommending["all_users_ms"].items():
        ratio = "" if name == "bipcl" else f" ({ms / recommending['all_users_ms']['bipcl']:.1f}× as long)"
        rows[f"Recommend for Beauty's {recommending['users']:,} users, {name}"] = f"{ms / 1000:.2f} s{ratio}"
    return [{"task": task, "cost": cost} for task, cost in rows.items()]


def swap_cells(swap: dict[str, Any]) -> dict[str, str]:
    ms, cells = swap["ms"], {"example": swap["example"], "rows": f"{swap['rows']:,}"}
    return (
        cells
        | {f"{name} ms": f"{time:.4g}" for name, time in ms.items()}
        | {"speed-up": f"{ms['original'] / ms['swapped']:.2f}×"}
    )


def host_cells(row: dict[str, Any]) -> dict[str, str]:
    times = row["microseconds"]
    return {
        "op": row["op"],
        "size": size_of(row),
        "launches": str(row["launches"]),
        "µs": f"{times['bipcl']:.0f}",
        "eager µs": f"{times['eager']:.0f}",
        "speed-up": f"{times['eager'] / times['bipcl']:.2f}×",
        "an empty Function would give": f"{times['eager'] / times['empty']:.1f}×",
    }


def grid_cells(op: str, rows: list[dict[str, Any]]) -> dict[str, str]:
    def ratio(row: dict[str, Any]) -> float:
        return row["ms"]["eager"] / row["ms"]["bipcl"]

    def mean(kind: str, least: int, most: float) -> str:
        chosen = [ratio(row) for row in rows if row["kind"] == kind and least <= row["size"]["n"] <= most]
        return f"{statistics.geometric_mean(chosen):.2f}×"

    worst, best = min(rows, key=ratio), max(rows, key=ratio)
    return {
        "op": op,
        "grid, N ≤ 1,024": mean("grid", 0, 1024),
        "grid, larger": mean("grid", 1025, math.inf),
        "random sizes": mean("random", 0, math.inf),
        "worst": f"{ratio(worst):.2f}× at {size_of(worst)}",
        "best": f"{ratio(best):.1f}× at {size_of(best)}",
    }


def changing_cells(row: dict[str, Any]) -> dict[str, str]:
    ms = row["ms"]
    return {
        "op": row["op"],
        "dtype": row["dtype"],
        "ms": f"{ms['changing']:.3g}",
        "ms at a fixed shape": f"{ms['fixed']:.3g}",
        "speed kept": f"{ms['fixed'] / ms['changing']:.0%}",
        "memory growth, MB": str(row["growth_mb"]),
    }


def route_cells(row: dict[str, Any]) -> dict[str, str]:
    ms = row["ms"]
    return {
        "route": row["route"],
        "case": f"{row['op']} {size_of(row)}, {row['dtype']}",
        "ms": f"{ms['route']:.3g}",
        "its neighbour's": f"{ms['neighbour']:.3g}",
        "gain": f"{ms['neighbour'] / ms['route']:.2f}×",
    }


def integration_cells(name: str, row: dict[str, Any]) -> dict[str, str]:
    rivals = {rival: ms for rival, ms in row["ms"].items() if rival != "ours"}
    return {
        "integration": name,
        "size": " ".join(f"{key}={value}" for key, value in row.items() if key != "ms"),
        "ms": f"{row['ms']['ours']:.4g}",
        "rivals' ms": ", ".join(f"{rival} {ms:.4g}" for rival, ms in rivals.items()),
        "speed-up": f"{min(rivals.values()) / row['ms']['ours']:.2f}×",
    }


def interpreted(run: dict[str, Any]) -> str:
    kernels, fallbacks = run["kernels"], run["fallbacks"]
    worst = max(abs(ours / theirs - 1) for ours, theirs in zip(kernels["losses"], fallbacks["losses"], strict=True))
    return (
        f"`bipcl train {' '.join([run['data'], *run['options']])}` took {len(kernels['losses'])} steps through "
        f"{kernels['binaries']} binaries in Triton's interpreter. Its loss fell from {kernels['losses'][0]:,.0f} to "
        f"{kernels['losses'][-1]:,.0f}, and no step's loss differed from the fallbacks' by more than {worst:.3%}. "
        f"The network's validation recall was {kernels['valid_recall']:.4f}, against {fallbacks['valid_recall']:.4f}."
    )


def whole_runs() -> list[str]:
    """Each job of this checkout beside the same job of version 0.3.0."""
    runs = [json.loads(line) for line in (ROOT / "bench/results/whole-runs.jsonl").read_text().splitlines()]
    earlier = {run["job"]: run for run in runs if run["checkout"] == EARLIER_COMMIT}
    own = [run for run in runs if run["checkout"] != EARLIER_COMMIT]

    def cells(run: dict[str, Any], before: dict[str, Any] | None) -> dict[str, str]:
        def both(name: str, form: str) -> str:
            return " / ".join(format(one[name], form) if one and name in one else "–" for one in (run, before))

        ratio = f"{'' if before['finished'] else 'over '}{before['seconds'] / run['seconds']:.1f}×" if before else "–"
        return {
            "job": JOBS[run["job"]].title,
            "threads": str(run["threads"]),
            "seconds": both("seconds", ",.0f") + ", unfinished" * bool(before and not before["finished"]),
            "speed-up": ratio,
            "GiB": both("gib", ".1f"),
            "steps": both("steps", ","),
            "test": f"{run['metric']} {both('value', '.4f')}" if "metric" in run else "–",
        }

    phases = [
        {"seconds": JOBS[run["job"]].title} | {name: f"{run['phases'].get(name, 0):.1f}" for name in PHASES}
        for run in own
        if run.get("phases")
    ]
    return [
        "### Whole runs",
        f"{own[0]['hardware']}. Where a cell has two figures, the first is this version's and the second is 0.3.0's.",
        table([cells(run, earlier.get(run["job"])) for run in own]),
        "The phases of those runs, which leave out starting Python, reading the log and saving the model:",
        table(phases),
    ]


def summary(rows: list[dict[str, Any]]) -> list[dict[str, str]]:
    """For each op, its ratios to the best rival over all sizes and dtypes, with backward if it has one."""
    lines = []
    for op in CASES:
        own = [row for row in rows if row.get("op") == op]
        trains = any(row["backward"] for row in own)
        ratios = [rival[1] for row in own if row["backward"] == trains and (rival := best_rival(row))]
        if ratios:
            figures = {"worst": min(ratios), "typical": statistics.median(ratios), "best": max(ratios)}
            lines.append({"op": f"`{op}`"} | {name: f"{ratio:.2f}×" for name, ratio in figures.items()})
    return lines


def runs_on(device: str) -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in sorted((ROOT / "bench/results").glob(f"{device}-*.json"))]


def section(device: str) -> list[str]:
    runs = runs_on(device)
    if not runs:
        return ["Not measured."]
    first, rows = (
        next(run for run in runs if "peak_gflops" in run),
        [row | {"machine": machine_line(run)} for run in runs for row in run.get("rows", [])],
    )
    versions = ", ".join(f"{name} {version}" for name, version in first["versions"].items() if name != "bipcl")
    peaks = ", ".join(f"{rate:,.0f} GFLOP/s in {dtype}" for dtype, rate in first["peak_gflops"].items())
    parts = [f"{first['hardware']}; {versions}.\nMeasured limits: {peaks}, {first['peak_gb_per_second']:,.0f} GB/s."]
    if device == "cpu":
        parts += whole_runs()
    if steps := [step_cells(row) | {"measured on": row["machine"]} for row in rows if "step_ms" in row]:
        parts += ["### The whole step and the whole test", table(steps)]
    if routes := [run for run in runs if "routes" in run]:
        parts += ["### What each special route gains"]
        parts += [
            part for run in routes for part in (f"{machine_line(run)}:", table(list(map(route_cells, run["routes"]))))
        ]
    for run in runs:
        if "reading" in run:
            parts += ["### Reading and serving", table(serving(run))]
        if "host" in run:
            parts += ["### The host's cost of the GPU route, on one core", table(list(map(host_cells, run["host"])))]
        if "grid" in run:
            by_op = {row["op"]: [other for other in run["grid"] if other["op"] == row["op"]] for row in run["grid"]}
            parts += ["### Against the eager formula at all sizes", "Geometric means, forward and backward in fp32."]
            parts += [table([grid_cells(op, op_rows) for op, op_rows in by_op.items()])]
        if "changing" in run:
            least, most = run["changing"][0]["rows"]
            parts += ["### A new shape in every call", f"1,000 calls with backward, on {least} to {most:,} rows of 64."]
            parts += [table(list(map(changing_cells, run["changing"])))]
        if "first_run" in run:
            parts += ["### Compiling the README's example with a cold cache"]
            parts += [table([{name: str(cell) for name, cell in row.items()} for row in run["first_run"]])]
        if "interpreted" in run:
            parts += ["### Training on the kernels, without a GPU", interpreted(run["interpreted"])]
        if "integrations" in run:
            cells = [integration_cells(name, row) for name, own in run["integrations"].items() for row in own]
            parts += ["### Integrations", "Forward and backward in fp32.", table(cells)]
            parts += ["### RecTools", rectools_tables.SPEED, table(rectools_tables.speed())]
            parts += [rectools_tables.ACCURACY, table(rectools_tables.accuracy())]
        if "swaps" in run:
            parts += ["### The examples, forward and backward in fp32", table(list(map(swap_cells, run["swaps"])))]
    if ops := [row for op in CASES for row in rows if row.get("op") == op]:
        plot(ops, ROOT / f"docs/{device}-ops.png")
        parts += ["### Ops", f"![Speed-up of each op over its best rival]({device}-ops.png)"]
    for op in dict.fromkeys(row["op"] for row in ops):
        own = [row for row in ops if row["op"] == op]
        parts += [f"#### {op}", f"{own[0]['machine']}.", table(list(map(op_cells, own)))]
    return parts


def main() -> None:
    parts = [
        INTRODUCTION,
        "## Summary",
        "Wall time against the best rival at each size and dtype. Typical is the median.",
    ]
    for device in DEVICES:
        if runs := [run for run in runs_on(device) if any("op" in row for row in run.get("rows", []))]:
            versions = " and ".join(sorted({run["versions"]["bipcl"] for run in runs}))
            parts += [f"{runs[0]['hardware']}, bipcl {versions}:"]
            parts += [table(summary([row for run in runs for row in run["rows"]]))]
    for device, title in DEVICES.items():
        parts += [f"## {title}", *section(device)]
    (ROOT / "docs/results.md").write_text("\n\n".join(parts) + "\n")


if __name__ == "__main__":
    main()
