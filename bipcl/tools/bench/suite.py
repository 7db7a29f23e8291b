"""Runs a choice of benchmarks, keeps the results in a JSON file as they come, and prints them at the end."""

import json
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...data.sources import load_split
from ...errors import InputError, unknown_name
from ...progress import ProgressBar
from .cases import CASES, quick_sizes
from .logs import PAPER_SIZES, SIZES, generate_split
from .measure import describe_machine, dtype_name, machine_line, peak_bandwidth, peak_flops, usable_dtypes
from .memory import is_out_of_memory, memory_limit, usable_bytes
from .ops import bench_op
from .rivals import PLAIN_MODELS
from .sizes import own_sizes
from .steps import bench_step
from .tables import size_of
from .terminal import format_ops, format_step

Row = dict[str, Any]


@dataclass(frozen=True)
class Request:
    names: Sequence[str]
    """Ops, or "step". Without any, everything is measured."""
    device: torch.device
    size: Sequence[str]
    """Words such as "n=1024,4096"."""
    dtypes: Sequence[str]
    compiled: bool
    full: bool
    model: str
    preset: str
    data: Sequence[str]
    """For the step: paths of data, or names of generated logs."""


class OpJob(NamedTuple):
    op: str
    size: dict[str, Any]
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.op} {size_of(self._asdict())} in {dtype_name(self.dtype)}"

    def rows(self, request: Request) -> Iterator[Row]:
        seconds = 0.1 if request.device.type == "cuda" else 0.5 if request.full else 0.2
        with memory_limit(request.device):
            yield from bench_op(self.op, self.size, request.device, self.dtype, seconds, request.compiled)


class StepJob(NamedTuple):
    data: str

    def __str__(self) -> str:
        return f"the step on {self.data}"

    def rows(self, request: Request) -> Iterator[Row]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
            yield fresh_process.submit(_step_on, self.data, request).result()


def run(request: Request, out: Path | None) -> None:
    """The rows that have been measured are printed even after an error or Ctrl-C."""
    dtypes = [getattr(torch, name) for name in dict.fromkeys(request.dtypes)] or usable_dtypes(request.device)
    jobs = _jobs(request, dtypes)
    if out and (out.is_dir() or not out.parent.is_dir()):
        raise InputError(f"--out must name a file in a folder that exists, got {out}.")
    machine = describe_machine(request.device)
    print(machine_line(machine), flush=True)
    rows: list[Row] = []
    refused = []
    try:
        with ProgressBar("Measuring", "case", len(jobs)) as progress:
            progress.show("this machine's limits")
            results = machine | _limits(request.device, dtypes) | {"rows": rows}
            for job in jobs:
                progress.show(str(job))
                try:
                    for row in job.rows(request):
                        rows.append(row)
                        if out:
                            out.write_text(json.dumps(_rounded(results), indent=1) + "\n")
                except (MemoryError, RuntimeError) as error:
                    if not is_out_of_memory(error):
                        raise
                    refused.append(job)
                progress.advance(1)
                progress.report(len(jobs), str(job))
    finally:
        _print(rows, request.compiled)
    if refused:
        memory = f"{usable_bytes(request.device) / 2**30:,.1f} GiB of memory that it may use on {request.device}"
        raise InputError("\n".join(f"Measuring {job} needs more than the {memory}." for job in refused))


def _jobs(request: Request, dtypes: list[torch.dtype]) -> list[OpJob | StepJob]:
    known = [*CASES, "step"]
    for name in set(request.names) - set(known):
        raise unknown_name("benchmark", name, known)
    if request.model not in PLAIN_MODELS:
        raise unknown_name("model", request.model, PLAIN_MODELS)
    if "step" in request.names and (request.size or request.dtypes):
        raise InputError("--size and --dtype are for ops. The step takes --data, --model and --preset.")
    if request.size and not request.names:
        raise InputError("Name an op before --size, as in: bipcl bench info_nce --size n=8192 d=256")
    jobs: list[OpJob | StepJob] = []
    for name in request.names or known:
        if name == "step":
            jobs += map(StepJob, request.data or (PAPER_SIZES if request.full else ["beauty"]))
        else:
            jobs += (OpJob(name, size, dtype) for size in _sizes(name, request) for dtype in dtypes)
    return jobs


def _sizes(op: str, request: Request) -> list[dict[str, Any]]:
    if request.size:
        return own_sizes(op, request.size)
    return CASES[op][1] if request.full else quick_sizes(op)


def _limits(device: torch.device, dtypes: list[torch.dtype]) -> dict[str, Any]:
    peak_bandwidth(device, 0)  # This measures every working set now, before a large case takes the memory.
    return {
        "peak_gflops": {dtype_name(dtype): peak_flops(device, dtype) / 1e9 for dtype in dtypes},
        "peak_gb_per_second": peak_bandwidth(device, 1 << 30) / 1e9,
    }


def _step_on(data: str, request: Request) -> Row:
    if data in SIZES:
        name, split = f"{data} (generated)", generate_split(SIZES[data])
    else:
        name, split = Path(data).name, load_split(data)
        split = split.in_catalogue(split.trained_items())
    seconds = 4 if request.device.type == "cpu" else 1
    return bench_step(request.model, request.preset, name, split, request.device, seconds, request.compiled)


def _print(rows: list[Row], compiled: bool) -> None:
    if ops := [row for row in rows if "op" in row]:
        print(f"\n{format_ops(ops, compiled)}", flush=True)
    if steps := [row for row in rows if "step_ms" in row]:
        print("", "\n\n".join(map(format_step, steps)), sep="\n", flush=True)
        if not compiled:
            print("\ntorch.compile was not among the step's rivals. Add --compile to race it.", flush=True)


def _rounded(results: dict[str, Any]) -> Any:
    return json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
