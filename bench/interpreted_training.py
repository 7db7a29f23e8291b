"""Runs `bipcl train` twice on the same draws: through the Triton kernels in the interpreter, and on the fallbacks.

    python -m bench.interpreted_training DATA [OPTION ...] > bench/results/cpu-interpreted.json

Both runs lay their batches out as a GPU does. The interpreter runs a launch's programs in shuffled order, and checks
every access. It pays for each program, so the full hop gets larger tiles here. The run on Beauty takes twenty minutes.
"""

import contextlib
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from bipcl.cli import main as command_line
from bipcl.models import layout
from bipcl.tools.bench.measure import describe_machine
from bipcl.training.step import Step
from bipcl_kernels import backends, dropout, trial
from bipcl_kernels.op import Op

STEPS = 20


def train(arguments: list[str], on_kernels: bool) -> dict[str, Any]:
    from bipcl_kernels.launch import Launcher

    losses: list[float] = []
    variants: set[Any] = set()

    def step(self: Step, original: Any = Step.__call__) -> torch.Tensor:
        losses.append(float(loss := original(self)))
        print(f"step {len(losses)}: {losses[-1]}", file=sys.stderr)
        return loss

    def launch(self: Launcher, *tensors: Any, original: Any = Launcher.__call__) -> None:
        variants.update(one.variant for one in self.launches)
        original(self, *tensors)

    for op in Op.instances:
        op.plans.clear()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(sys.stderr),
        mock.patch.object(layout, "needs_static_shapes", lambda x: True),
        mock.patch.object(backends, "on_gpu", lambda x: on_kernels),
        mock.patch.object(dropout, "backends", SimpleNamespace(on_gpu=lambda x: True)),
        mock.patch("bipcl_kernels.propagate.segments.TILE_ELEMENTS", 1 << 14),
        mock.patch.object(Step, "__call__", step),
        mock.patch.object(Launcher, "__call__", launch),
    ):
        if status := command_line(["train", *arguments, f"--max-steps={STEPS}", f"--out={folder}/run"]):
            sys.exit(status)
        metrics = json.loads((Path(folder) / "run/metrics.json").read_text())
    return {"losses": losses, "binaries": len(variants), "valid_recall": metrics["curve"][-1]["recall"]}


def main() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    importlib.import_module("tests.support.interpreter").install()
    runs = {name: train(sys.argv[1:], on_kernels=name == "kernels") for name in ("fallbacks", "kernels")}
    if failures := set(trial.failures.values()) - {None}:
        sys.exit(f"Kernels failed their trials: {failures}")
    run = {"data": Path(sys.argv[1]).name, "options": sys.argv[2:]} | runs
    print(json.dumps(describe_machine(torch.device("cpu")) | {"interpreted": run}, indent=1))


if __name__ == "__main__":
    main()
