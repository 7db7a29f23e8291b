"""Which backend each op takes on this machine, why, and whether it agrees with its formula."""

import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import bipcl_kernels as bk
from bipcl_kernels import trial
from bipcl_kernels.backends import explain_choice

from .bench.cases import OURS, Case, make_case
from .bench.measure import describe_machine, usable_dtypes
from .bench.ops import make_call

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
    "propagate": {"full hops in fp32: ": "propagate.BACKENDS", "other hops: ": "propagate.ROW_BACKENDS"},
    "ragged_attention": {"": "ragged_attention.BACKENDS"},
    "add_layer_norm": {"": "add_layer_norm.BACKENDS"},
    "perturb": {"": "perturb.BACKENDS"},
    "topk_scores": {"": "topk_scores.BACKENDS"},
}
LIMITS = {torch.float32: 1e-4, torch.bfloat16: 2e-2}


def examine(device: torch.device) -> bool:
    """Prints a line for each op and dtype. Returns whether all are right."""
    machine, healthy = describe_machine(device), True
    print(machine["hardware"], *(f"{name} {version}" for name, version in machine["versions"].items()), sep="; ")
    for op in SIZES:
        for dtype in usable_dtypes(device):
            known_failures = set(trial.failures)
            try:
                error = _error(op, device, dtype)
                verdict = f"{'ok' if error <= LIMITS[dtype] else 'WRONG'}, off by {error:.0e}"
            except Exception as failure:  # A driver, a compiler or a library: each has its own error.
                verdict = f"FAILED with {type(failure).__name__}: {failure}"
            healthy &= verdict.startswith("ok")
            choices = "; ".join(_choices(op, torch.empty(0, 64, device=device, dtype=dtype)))
            if causes := {cause for key, cause in trial.failures.items() if cause and key not in known_failures}:
                choices = f"torch (the kernel failed its trial: {'; '.join(causes)})"
            print(f"{op:22}{str(dtype).removeprefix('torch.'):10}{verdict:20}{choices}", flush=True)
    return healthy


def _choices(op: str, x: Tensor) -> Iterator[str]:
    for part, table in CHOICES[op].items():
        module, name = table.split(".")
        yield part + explain_choice(x, getattr(importlib.import_module(f"{bk.__name__}.{module}"), name))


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
