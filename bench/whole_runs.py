"""Times whole commands, each in a process of its own, and prints a line of JSON for each.

    python bench/whole_runs.py FOLDER shop beauty                     this checkout
    python bench/whole_runs.py FOLDER shop beauty --checkout OTHER    another checkout, for comparison

FOLDER has the real logs, under the names that JOBS gives them. Generated logs and the models are written there too.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bipcl.tools.bench.logs import SIZES, Size, generate_log
from bipcl.tools.bench.measure import describe_machine

TIMED_OUT = 124
GENERATED = {
    "10k-items.csv": Size(users=20_000, items=10_000, events=200_000),
    "100k-items.csv": Size(users=200_000, items=100_000, events=2_000_000),
    "1m-items.csv": Size(users=300_000, items=1_000_000, events=3_000_000),
    "books.csv": SIZES["books"],
}


class Job(NamedTuple):
    title: str
    command: str
    """Python's arguments. CHECKOUT stands for the checkout, RUNS for the folder of its models, and NAME for the job."""
    threads: int = 2


TRAIN, PROTOCOL = "-m bipcl train --device cpu --out RUNS/NAME --overwrite", "CHECKOUT/bench/protocols.py"
FORTY_STEPS = f"{TRAIN} --max-steps 40"
ALL_USERS = "-m bipcl recommend RUNS/100k-items --all-users --device cpu --out RUNS/lists.parquet"
JOBS = {
    "shop": Job("`fit`, the shop", f"{PROTOCOL} next-month invoices.csv.gz"),
    "movielens": Job("`fit`, MovieLens 1M", f"{PROTOCOL} last-event movielens-1m.txt"),
    "beauty": Job("`train`, Beauty", f"{TRAIN} beauty"),
    "grocer": Job("`train`, Ta-Feng", f"{TRAIN} ta-feng.csv"),
    "books": Job("`train`, Books' size", f"{TRAIN} books.csv"),
    "10k-items": Job("40 steps, 10,000 items", f"{FORTY_STEPS} 10k-items.csv", threads=1),
    "100k-items": Job("40 steps, 100,000 items", f"{FORTY_STEPS} 100k-items.csv", threads=1),
    "1m-items": Job("40 steps, 1,000,000 items", f"{FORTY_STEPS} 1m-items.csv", threads=1),
    "all-users": Job("`recommend --all-users`, 100,000 items", ALL_USERS, threads=1),
}


def measure(name: str, folder: Path, checkout: Path, minutes: float) -> dict[str, Any]:
    job, runs = JOBS[name], folder / f"runs-{checkout.name}"
    places = {"CHECKOUT": checkout, "RUNS": runs, "NAME": name}
    words = [re.sub("|".join(places), lambda found: str(places[found[0]]), word) for word in job.command.split()]
    for file in GENERATED.keys() & words:
        if not (folder / file).exists():
            generate_log(GENERATED[file]).to_frame().to_csv(folder / file, index=False)
    environment = {"PYTHONPATH": f"{checkout}:{checkout / 'kernels'}", "OMP_NUM_THREADS": str(job.threads)}

    started = time.perf_counter()
    command = ["timeout", f"{minutes}m", sys.executable, *words]
    process = subprocess.Popen(command, cwd=folder, env=os.environ | environment, stdout=subprocess.PIPE, text=True)
    assert process.stdout is not None
    print(output := process.stdout.read(), file=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    row = {"job": name, "checkout": checkout.name, "threads": job.threads, "finished": not status}
    row |= {"seconds": round(time.perf_counter() - started, 1), "gib": round(usage.ru_maxrss / 2**20, 2)}
    if os.waitstatus_to_exitcode(status) not in (0, TIMED_OUT):
        raise SystemExit(f"{name} failed.")
    if status or "recommend" in words:
        return row
    return row | (_of_training(runs / name) if "train" in words else _of_protocol(json.loads(output)))


def _of_training(run: Path) -> dict[str, Any]:
    metrics = json.loads((run / "metrics.json").read_text())
    return {
        "steps": metrics["steps"],
        "metric": "recall@20",
        "value": round(metrics["test"]["recall@20"], 4),
        "phases": {name: round(seconds, 2) for name, seconds in metrics.get("seconds", {}).items()},
    }


def _of_protocol(run: dict[str, Any]) -> dict[str, Any]:
    """Its time is that of `fit` alone, without the protocol's own test."""
    value, seconds = round(run["values"]["both"], 4), round(run["seconds"], 1)
    return {"steps": run["steps"], "metric": run["metric"], "value": value, "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--checkout", type=Path, default=Path(__file__).parents[1])
    parser.add_argument("--minutes", type=float, default=60, help="after which a job is stopped")
    arguments = parser.parse_args()
    hardware = describe_machine(torch.device("cpu"))["hardware"].rpartition(",")[0]
    for name in arguments.jobs:
        row = measure(name, arguments.folder.resolve(), arguments.checkout.resolve(), arguments.minutes)
        print(json.dumps(row | {"hardware": hardware}), flush=True)


if __name__ == "__main__":
    main()
