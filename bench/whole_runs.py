"""Times whole commands, each in a process of its own, and prints a line of JSON for each.

    python bench/whole_runs.py FOLDER shop beauty                     this checkout
    python bench/whole_runs.py FOLDER shop beauty --checkout OTHER    another checkout, for comparison

FOLDER has the real logs, under the names that JOBS gives them. Generated logs and the models are written there too.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bipcl.tools.bench.logs import SIZES, Size, generate_log
from bipcl.tools.bench.measure import describe_machine

GENERATED = {
    "10k-items.csv": Size(users=20_000, items=10_000, events=200_000),
    "100k-items.csv": Size(users=200_000, items=100_000, events=2_000_000),
    "1m-items.csv": Size(users=300_000, items=1_000_000, events=3_000_000),
    "books.csv": SIZES["books"],
}


class Job(NamedTuple):
    command: str
    """RUNS stands for the folder of the checkout's models."""
    threads: int = 2


JOBS = {
    "shop": Job("train invoices.csv.gz --item StockCode --time InvoiceDate --where Quantity>0"),
    "grocer": Job("train ta-feng.csv"),
    "movielens": Job("train ml-1m.txt"),
    "beauty": Job("train beauty"),
    "10k-items": Job("train 10k-items.csv --max-steps 40", threads=1),
    "100k-items": Job("train 100k-items.csv --max-steps 40", threads=1),
    "1m-items": Job("train 1m-items.csv --max-steps 40", threads=1),
    "books": Job("train books.csv"),
    "all-users": Job("recommend RUNS/100k-items --all-users --out RUNS/lists.parquet", threads=1),
}


def measure(name: str, folder: Path, checkout: Path) -> dict[str, Any]:
    job, runs = JOBS[name], folder / f"runs-{checkout.name}"
    words = [word.replace("RUNS", str(runs)) for word in job.command.split()]
    trains = words[0] == "train"
    if trains:
        words += ["--out", str(runs / name), "--overwrite"]
    if words[1] in GENERATED and not (folder / words[1]).exists():
        generate_log(GENERATED[words[1]]).to_frame().to_csv(folder / words[1], index=False)
    environment = {"PYTHONPATH": f"{checkout}:{checkout / 'kernels'}", "OMP_NUM_THREADS": str(job.threads)}

    started = time.perf_counter()
    command = [sys.executable, "-m", "bipcl", *words, "--device", "cpu"]
    process = subprocess.Popen(command, cwd=folder, env=os.environ | environment, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{name} failed.")
    row = {"job": name, "checkout": checkout.name, "threads": job.threads}
    row |= {"seconds": round(time.perf_counter() - started, 1), "gib": round(usage.ru_maxrss / 2**20, 2)}
    return row | (_results(runs / name) if trains else {})


def _results(run: Path) -> dict[str, Any]:
    metrics = json.loads((run / "metrics.json").read_text())
    return {
        "steps": metrics["steps"],
        "items": metrics["data"]["items"],
        "phases": {name: round(seconds, 2) for name, seconds in metrics.get("seconds", {}).items()},
        "valid_recall": round(metrics["valid"]["recall@20"], 4),
        "test_recall": round(metrics["test"]["recall@20"], 4),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--checkout", type=Path, default=Path(__file__).parents[1])
    arguments = parser.parse_args()
    hardware = describe_machine(torch.device("cpu"))["hardware"].rpartition(",")[0]
    for name in arguments.jobs:
        row = measure(name, arguments.folder.resolve(), arguments.checkout.resolve())
        print(json.dumps(row | {"hardware": hardware}), flush=True)


if __name__ == "__main__":
    main()
