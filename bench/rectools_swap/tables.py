"""The runs of train.py as the rows of two tables, for bench/report.py."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parents[1] / "results"
SPEED = """The wall time of `fit` in RecTools 0.19, at its default settings but for the loss and the length. The sampled
losses have 128 negatives. "Plain" is the fastest form of the same SASRec that we could write in plain torch: it skips
the padding too. Memory is the process's peak. `recommend` ranks ten items for every user. The stock code allocates its
large tensors anew in each step, and on this virtual machine the operating system's page faults take about 40% of its
time on Beauty."""
ACCURACY = """NDCG@10 on each user's last event, without seen items, after the default three epochs.
Each figure is one seed."""


def runs_by(name: str, *keys: str) -> dict[tuple[Any, ...], list[dict[str, Any]]]:
    groups = defaultdict(list)
    for run in map(json.loads, (RESULTS / f"rectools-{name}.jsonl").read_text().splitlines()):
        groups[tuple(run[key] for key in keys)].append(run)
    return dict(sorted(groups.items(), key=lambda group: str(group[0])))


def speed() -> list[dict[str, str]]:
    return [
        _speed_cells({run["contender"]: run for run in runs})
        for runs in runs_by("speed", "data", "model", "loss").values()
    ]


def _speed_cells(runs: dict[str, dict[str, Any]]) -> dict[str, str]:
    ours, stock = runs["bipcl"], runs["stock"]

    def against(name: str) -> str:
        seconds = runs.get(name, {}).get("fit_seconds")
        return f"{seconds:.1f} ({seconds / ours['fit_seconds']:.1f}×)" if seconds else "–"

    return {
        **{key: ours[key] for key in ("data", "model", "loss")},
        "length": f"{ours['steps']} steps" if ours["steps"] else "an epoch",
        "ours, s": f"{ours['fit_seconds']:.1f}",
        "stock, s": against("stock"),
        "plain, s": against("plain"),
        "GiB, ours / stock": f"{ours['peak_gib']:.1f} / {stock['peak_gib']:.1f}",
        "recommend, s, ours / stock": " / ".join(
            f"{run['recommend_seconds']:.1f}" for run in (ours, stock) if not ours["steps"]
        )
        or "–",
    }


def accuracy() -> list[dict[str, str]]:
    return [
        {
            "data": data,
            "model": model,
            "trained by": contender,
            "NDCG@10": ", ".join(f"{run['ndcg@10']:.4f}" for run in runs),
        }
        for (data, model, contender), runs in runs_by("accuracy", "data", "model", "contender").items()
    ]
