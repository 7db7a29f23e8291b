"""Trains another library's model on one thread, on our split, and judges its lists by our metrics.

    python bench/peers/run.py PYTHON LIBRARY MODEL DATA [SETTINGS] >> bench/results/accuracy/peers.jsonl

PYTHON belongs to the library's own environment. SETTINGS are the model's, as JSON.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bipcl.data.sequences import Integers, Sequences
from bipcl.data.sources import load_data, load_split
from bipcl.data.split import Split
from bipcl.evaluation.metrics import evaluate
from bipcl.scoring.ranker import Ranker, Ranking

PATIENCE = 3
"""Epochs without a better validation recall."""


class Listed(Ranker):
    def __init__(self, lists: Integers) -> None:
        self.lists = lists

    def rank(self, histories: Sequences, k: int, filter_seen: bool) -> Ranking:
        return np.zeros(self.lists.shape), self.lists


def write_task(folder: Path, split: Split) -> None:
    def table(sequences: Sequences, first_user: int = 0) -> pd.DataFrame:
        return pd.DataFrame({"user_id": sequences.owners() + first_user, "item_id": sequences.items})

    table(split.train.take(np.flatnonzero(split.train.lengths))).to_csv(folder / "train.csv", index=False)
    histories = [table(split.valid.histories), table(split.test.histories, len(split.valid))]
    pd.concat(histories).to_csv(folder / "histories.csv", index=False)


def judge(lists: Integers, split: Split) -> dict[str, Any]:
    lists = np.pad(lists, ((0, len(split.valid) + len(split.test) - len(lists)), (0, 0)), constant_values=-1)
    parts = {"valid": (split.valid, lists[: len(split.valid)]), "test": (split.test, lists[len(split.valid) :])}
    n_items = len(split.events.item_ids)
    figures = {name: evaluate(Listed(ranked), part, n_items, False)[0] for name, (part, ranked) in parts.items()}
    return {name: {key: x for key, x in of.items() if key != "by_activity"} for name, of in figures.items()}


def train(command: list[str], folder: Path, split: Split, limit: float) -> dict[str, Any]:
    """The validation curve and the figures at its best point, with seen items kept and with them removed."""
    results: dict[str, Any] = {seen: {"curve": []} for seen in ("kept", "removed")}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    stalled, environment = 0, os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, **pipes) as peer:
        assert peer.stdin and peer.stdout
        for line in peer.stdout:
            if not line.startswith("lists after"):
                continue
            seconds, stalled = round(float(line.split()[-1]), 1), stalled + 1
            for seen, lists in np.load(folder / "lists.npz").items():
                figures, result = judge(lists, split), results[seen]
                recall = figures["valid"]["recall@20"]
                if all(recall > earlier for _, earlier in result["curve"]):
                    result |= figures | {"seconds": seconds}
                    stalled = 0
                result["curve"].append((seconds, recall))
            if stalled >= PATIENCE or seconds > limit:
                peer.stdin.close()
            else:
                print(file=peer.stdin, flush=True)
    if peer.returncode:
        raise SystemExit(f"The peer failed with status {peer.returncode}.")
    return results | {"cut_short": seconds > limit}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("python", "library", "model", "data"):
        parser.add_argument(name)
    parser.add_argument("settings", nargs="?", default="{}")
    parser.add_argument("--limit", type=float, default=1800, help="seconds of training")
    parser.add_argument("--core", type=int, help="for a log, which is split by user")
    options = parser.parse_args()
    split = load_split(load_data(options.data, **({"core": options.core} if options.core else {})), "users")
    split = split.in_catalogue(split.trained_items())
    with tempfile.TemporaryDirectory() as folder:
        write_task(Path(folder), split)
        script = Path(__file__).with_name(f"{options.library}_peer.py")
        command = [options.python, str(script), folder, options.model, options.settings]
        results = train(command, Path(folder), split, options.limit)
    row = {"data": Path(options.data).name, "model": options.model, "settings": json.loads(options.settings)}
    print(json.dumps(json.loads(json.dumps(row | results), parse_float=lambda text: round(float(text), 4))))


if __name__ == "__main__":
    main()
