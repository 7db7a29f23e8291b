"""Which backend each op takes on this machine, why, and whether it agrees with its formula."""

import importlib
import textwrap
from collections import defaultdict
from typing import Any, NamedTuple

import torch

import bipcl_kernels as bk
from bipcl_kernels import trial
from bipcl_kernels.backends import choose_backend, explain_choice

from ..progress import ProgressBar
from .bench.cases import OURS, Case, make_case
from .bench.measure import describe_machine, dtype_name, machine_line, usable_dtypes
from .bench.ops import make_call
from .bench.terminal import WIDTH
from .columns import aligned

SIZES: dict[str, dict[str, Any]] = {
    "intent_fusion": {"n": 2001, "d": 64, "k": 257},
    "info_nce": {"n": 1001, "d": 64},
    "clip": {"n": 301, "d": 512},
    "nt_xent": {"n": 501, "d": 128},
    "linear_cross_entropy": {"n": 201, "classes": 3001, "d": 64},
    "sampled_softmax": {"n": 201, "m": 2561, "d": 64},
    "supervised_contrastive": {"n": 601, "d": 64, "labels": 50},
    "indexed_scores": {"n": 201, "m": 33, "items": 3001, "d": 64},
    "propagate": {"graph": "tiny", "rows": 501},
    "ragged_attention": {"batch": 50, "lengths": "uniform", "longest": 70, "heads": 4, "e": 16},
    "add_layer_norm": {"n": 1001, "d": 64, "dropout": 0.0},
    "perturb": {"n": 1001, "d": 64},
    "topk_scores": {"n": 301, "items": 30_001, "k": 20},
}
LOSS_CHOICE = {"": "cross_entropy.BACKENDS"}
CHOICES = {
    "intent_fusion": {"": "intent_fusion.BACKENDS"},
    "info_nce": LOSS_CHOICE,
    "clip": LOSS_CHOICE,
    "nt_xent": LOSS_CHOICE,
    "linear_cross_entropy": LOSS_CHOICE,
    "sampled_softmax": LOSS_CHOICE,
    "supervised_contrastive": LOSS_CHOICE,
    "indexed_scores": {"": "indexed_scores.BACKENDS"},
    "propagate": {" for full hops in fp32": "propagate.BACKENDS", " for the others": "propagate.ROW_BACKENDS"},
    "ragged_attention": {"": "ragged_attention.BACKENDS"},
    "add_layer_norm": {"": "add_layer_norm.BACKENDS"},
    "perturb": {"": "perturb.BACKENDS"},
    "topk_scores": {"": "topk_scores.BACKENDS"},
}
LIMITS = {torch.float32: 1e-4, torch.bfloat16: 2e-2}


class Finding(NamedTuple):
    """How one op fared in one dtype."""

    is_right: bool
    verdict: str
    backend: str
    notes: list[str]
    """Why a faster backend was passed over, and what went wrong."""


def examine(device: torch.device) -> bool:
    """Prints a line for each op, and each note once. Returns whether all ops are right."""
    print(machine_line(describe_machine(device)), flush=True)
    findings = {}
    with ProgressBar("Checking", "op", len(SIZES)) as progress:
        for op in SIZES:
            progress.show(op)
            findings[op] = {dtype_name(dtype): _check(op, device, dtype) for dtype in usable_dtypes(device)}
            progress.advance(1)
    rows = [_cells(op, by_dtype) for op, by_dtype in findings.items()]
    wrong = [op for op, by_dtype in findings.items() if not all(finding.is_right for finding in by_dtype.values())]
    conclusion = f"Wrong or failed: {', '.join(wrong)}." if wrong else "Every op agrees with its formula."
    legend = "Each figure is the worst relative error of an output or a gradient, against the formula in float64."
    print("", *aligned(rows, left=rows[0]), "", sep="\n")
    for note in (legend, *_notes(findings), conclusion):
        print(textwrap.fill(note, WIDTH))
    return not wrong


def _cells(op: str, by_dtype: dict[str, Finding]) -> dict[str, str]:
    verdicts = {dtype: finding.verdict for dtype, finding in by_dtype.items()}
    backends = dict.fromkeys(finding.backend for finding in by_dtype.values())
    return {"op": op, **verdicts, "backend": " / ".join(backends)}


def _notes(findings: dict[str, dict[str, Finding]]) -> list[str]:
    """Each distinct note, after the ops that it is about."""
    ops_of = defaultdict(list)
    for op, by_dtype in findings.items():
        for note in dict.fromkeys(note for finding in by_dtype.values() for note in finding.notes):
            ops_of[note].append(op)
    return [f"{'Every op' if len(ops) == len(findings) else ', '.join(ops)}: {note}." for note, ops in ops_of.items()]


def _check(op: str, device: torch.device, dtype: torch.dtype) -> Finding:
    backend, notes = _backend(op, device, dtype)
    known_failures = set(trial.failures)
    try:
        error = _error(op, device, dtype)
        is_right = error <= LIMITS[dtype]
        verdict = f"{'ok' if is_right else 'WRONG'} {error:.0e}"
    except Exception as failure:  # A driver, a compiler or a library: each has its own error.
        is_right, verdict = False, "FAILED"
        notes.append(f"failed with {type(failure).__name__}: {failure}")
    for key, cause in trial.failures.items():
        if cause and key not in known_failures:
            backend = "torch"
            notes.append(f"the kernel failed its trial in {dtype_name(dtype)}: {cause}")
    return Finding(is_right, verdict, backend, notes)


def _backend(op: str, device: torch.device, dtype: torch.dtype) -> tuple[str, list[str]]:
    """What `backend=None` takes, and the reasons where that is not the first choice."""
    x = torch.empty(0, 64, device=device, dtype=dtype)
    chosen, notes = {}, []
    for part, table in CHOICES[op].items():
        module, name = table.split(".")
        candidates = getattr(importlib.import_module(f"{bk.__name__}.{module}"), name)
        chosen[part] = choose_backend(None, x, **candidates)
        if chosen[part] != next(iter(candidates), "torch"):
            notes.append(f"the backend is {explain_choice(x, candidates)}")
    if len(distinct := set(chosen.values())) == 1:
        return distinct.pop(), notes
    return ", ".join(backend + part for part, backend in chosen.items()), notes


def _error(op: str, device: torch.device, dtype: torch.dtype) -> float:
    """The worst relative error of an output or a gradient, against the formula in float64."""
    case = make_case(op, SIZES[op], device, dtype)
    exact = Case([x.double() for x in case.inputs], case.contenders, case.flops)
    results = []
    for inputs, contender in ((case, OURS), (exact, list(case.contenders)[1])):
        torch.manual_seed(0)
        results.append(make_call(inputs, contender, backward=len(case.flops) > 1)())
    errors = [(x - y).norm() / y.norm() for x, y in zip(*results, strict=True) if x.is_floating_point()]
    return torch.stack(errors).max().item()
