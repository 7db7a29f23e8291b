"""Runs a choice of benchmarks, prints each result as it comes, and keeps them in a JSON file."""

import json
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from ...data.sources import load_split
from ...errors import unknown_name
from .cases import CASES
from .logs import PAPER_SIZES, SIZES, generate_split
from .measure import describe_machine, peak_bandwidth, peak_flops, usable_dtypes
from .ops import bench_op
from .rivals import PLAIN_MODELS
from .steps import bench_step
from .tables import op_cells, step_cells

QUICK_SIZES = 3


def run(
    names: Sequence[str], model: str, data: Sequence[str], device: torch.device, full: bool, out: Path | None
) -> None:
    """`names` are ops or "step"; `data` are split folders or sizes of generated logs."""
    known = [*CASES, "step"]
    for name in set(names) - set(known):
        raise unknown_name("benchmark", name, known)
    if model not in PLAIN_MODELS:
        raise unknown_name("model", model, PLAIN_MODELS)
    dtypes = usable_dtypes(device)
    results: dict[str, Any] = describe_machine(device) | {
        "peak_gflops": {str(dtype).removeprefix("torch."): peak_flops(device, dtype) / 1e9 for dtype in dtypes},
        "peak_gb_per_second": peak_bandwidth(device, 1 << 30) / 1e9,
        "rows": [],
    }
    print(results["hardware"], results["versions"])
    for name in names or known:
        rows = _steps(model, data, device, full) if name == "step" else _ops(name, device, dtypes, full)
        for row in rows:
            cells = step_cells(row) if name == "step" else op_cells(row)
            print(name, "; ".join(f"{title} {cell}" for title, cell in cells.items()), flush=True)
            results["rows"].append(row)
            if out:
                out.write_text(json.dumps(_rounded(results), indent=1) + "\n")


def _ops(op: str, device: torch.device, dtypes: list[torch.dtype], full: bool) -> Iterator[dict[str, Any]]:
    sizes = CASES[op][1]
    for size in sizes if full else sizes[: min(QUICK_SIZES, len(sizes) - 1)]:
        for dtype in dtypes:
            yield from bench_op(op, size, device, dtype, seconds=0.5 if device.type == "cpu" else 0.1, compiled=full)


def _steps(model: str, data: Sequence[str], device: torch.device, full: bool) -> Iterator[dict[str, Any]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in data or (PAPER_SIZES if full else ["beauty"]):
            yield pool.submit(_step_on, model, name, device, full).result()


def _step_on(model: str, name: str, device: torch.device, full: bool) -> dict[str, Any]:
    seconds = 4 if device.type == "cpu" else 1
    if name in SIZES:
        return bench_step(model, f"{name} (generated)", generate_split(SIZES[name]), device, seconds, full)
    split = load_split(name)
    return bench_step(model, Path(name).name, split.in_catalogue(split.trained_items()), device, seconds, full)


def _rounded(results: dict[str, Any]) -> Any:
    return json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
