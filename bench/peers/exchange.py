"""The peer's side of bench/peers/run.py: reads its task, and hands back ranked lists. Needs only numpy and pandas."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

LISTED = 50


class Task:
    """`train` and `histories` have the columns user_id and item_id, oldest first. Both ids count from 0."""

    def __init__(self) -> None:
        self.folder, self.model, self.settings = Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])
        self.train, self.histories = (pd.read_csv(self.folder / f"{name}.csv") for name in ("train", "histories"))
        self.started = time.process_time()

    def start_clock(self) -> None:
        self.started = time.process_time()

    def submit(self, rank: Callable[[bool], np.ndarray]) -> bool:
        """`rank(filter_seen)` gives LISTED items for each history, off the clock. Returns whether to train on."""
        seconds = time.process_time() - self.started
        np.savez(self.folder / "lists.npz", kept=rank(False), removed=rank(True))
        print(f"\nlists after {seconds}", flush=True)
        go_on = bool(sys.stdin.readline())
        self.started = time.process_time() - seconds
        return go_on
