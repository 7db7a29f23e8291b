"""Races the examples against their originals, forward and backward in fp32, and prints JSON."""

import json
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from bipcl.devices import choose_device
from bipcl.tools.bench.measure import describe_machine, race

DEVICE = choose_device(None)
EXAMPLES = ("clip_loss.py", "simgcl.py", "transformer.py")
"""Those in plain torch. `integrations.py` times the ones that build on another library."""
SIZES = (1024, 4096) if DEVICE.type == "cpu" else (4096, 16_384)


def make_step(example: dict[str, Any], name: str, size: int) -> Callable[[], Any]:
    torch.manual_seed(0)
    model, batch = example[name]().to(DEVICE), [x.to(DEVICE) for x in example["make_batch"](size)]

    def step() -> None:
        model.zero_grad()
        model(*batch).backward()

    step()
    return step


def main() -> None:
    swaps = []
    for file_name in EXAMPLES:
        example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / file_name))
        for size in SIZES:
            steps = {name: make_step(example, name, size) for name in ("Original", "Swapped")}
            ms = {
                name.lower(): round(time, 2)
                for name, time in race(steps, DEVICE, 1 if DEVICE.type == "cpu" else 0.2).items()
            }
            swaps.append({"example": file_name, "rows": size, "ms": ms})
    print(json.dumps(describe_machine(DEVICE) | {"swaps": swaps}, indent=1))


if __name__ == "__main__":
    main()
