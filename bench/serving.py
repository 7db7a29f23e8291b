"""Times reading, graph building and recommending: python bench/serving.py SPLIT_FOLDER [--rectools PYTHON]

PYTHON is the interpreter of an environment with `rectools[torch]`. Prints JSON.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch

from bipcl import Recommender
from bipcl.data.graph import cooccurrence_graph
from bipcl.tools.bench.logs import SIZES, Size, generate_log, generate_split
from bipcl.tools.bench.measure import describe_machine, race, seconds_of

CPU = torch.device("cpu")
READ = """
import re, sys, time
started = time.perf_counter()
from bipcl import Interactions
Interactions.read(sys.argv[1])
print(time.perf_counter() - started, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def reading(scratch: Path) -> dict[str, Any]:
    """Ten million events in shuffled order, each file in a fresh process, imports included."""
    log, rng = generate_log(Size(600_000, 370_000, 10_000_000)), np.random.default_rng(0)
    order, times = rng.permutation(len(log)), rng.integers(1_600_000_000, 1_700_000_000, len(log))
    users = pa.array([f"user{user}" for user in log.user_ids]).take(log.sequences.owners()[order])
    items = pa.array([f"B{item:09}" for item in log.item_ids]).take(log.sequences.items[order])
    results = {}
    for name, column in {"epoch seconds": times, "ISO 8601": times.astype("datetime64[s]")}.items():
        pyarrow.csv.write_csv(pa.table({"user_id": users, "item_id": items, "timestamp": column}), scratch / "log.csv")
        seconds, kib = map(float, subprocess.check_output([sys.executable, "-c", READ, scratch / "log.csv"]).split())
        results[name] = {"seconds": seconds, "gib": kib / 2**20}
    return results


def graph_building(name: str) -> dict[str, float]:
    train, n_items = generate_split(SIZES[name]).train, SIZES[name].items
    seconds = statistics.median(seconds_of(lambda: cooccurrence_graph(train, n_items, 5), CPU) for _ in range(3))
    tracemalloc.start()
    cooccurrence_graph(train, n_items, 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"seconds": seconds, "mib": peak / 2**20}


def recommending(data: Path, scratch: Path, rectools: str | None) -> dict[str, Any]:
    """Time does not depend on how well a model is trained, so both are trained only briefly."""
    Recommender(max_steps=20, device="cpu").fit(data, out=scratch / "run", progress=False)
    model = Recommender.load(scratch / "run", device="cpu")
    events = model.events
    histories = [events.item_ids[events.sequences[user]].tolist() for user in range(2000)]
    singles = [seconds_of(lambda: model.recommend(histories={"guest": h}), CPU) for h in histories]  # noqa: B023
    results: dict[str, Any] = {
        "one_history_ms": dict(zip(("median", "p99"), 1000 * np.quantile(singles, [0.5, 0.99]), strict=True))
    }

    contenders = {"bipcl": lambda: model.recommend(events.user_ids, k=20, filter_seen=True)}
    if rectools:
        events.to_frame().to_csv(scratch / "events.csv", index=False)
        command = [rectools, str(Path(__file__).parent / "peers/rectools_sasrec.py"), str(scratch / "events.csv")]
        peer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)

        def ask_peer() -> str:
            assert peer.stdin and peer.stdout
            print(file=peer.stdin)
            return next(line for line in peer.stdout if line.startswith("done"))

        contenders[ask_peer().removeprefix("done").strip()] = ask_peer
    results["all_users_ms"] = race(contenders, CPU, 10)
    if rectools:
        peer.communicate()
    return results | {"users": len(events.user_ids)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rectools")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results = describe_machine(CPU) | {
            "reading": reading(Path(scratch)),
            "graph": {name: graph_building(name) for name in ("books-tenth", "books")},
            "recommending": recommending(arguments.data, Path(scratch), arguments.rectools),
        }
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
