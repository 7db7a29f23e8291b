"""Each op with its inputs, its rivals, and the least work that it needs."""

import importlib.util
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import bipcl_kernels as bk
from bipcl_kernels.info_nce.reference import info_nce
from bipcl_kernels.intent_fusion.reference import intent_fusion
from bipcl_kernels.perturb.reference import perturb
from bipcl_kernels.propagate.reference import propagate
from bipcl_kernels.sampled_softmax.reference import sampled_softmax
from bipcl_kernels.topk_scores.reference import topk_scores

from ..data.graph import cooccurrence_graph
from .logs import SIZES, generate_split

OURS = "bipcl"
Randn = Callable[..., Tensor]


@dataclass
class Case:
    inputs: list[Tensor]
    contenders: dict[str, Callable[..., Any]]
    flops: tuple[float, ...]
    """Of the forward pass and, if there is one, the backward pass, with nothing recomputed."""
    hidden_bytes: int = 0
    """What a pass must read besides its inputs."""
    random: bool = False


def _with_formula(op: Callable[..., Any], formula: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {OURS: op, "eager": formula, "compiled": torch.compile(formula, dynamic=False)}


def fusion_case(randn: Randn, n: int, d: int, k: int) -> Case:
    def by_attention(x: Tensor, prototypes: Tensor, gate_weight: Tensor) -> tuple[Tensor, Tensor]:
        batches = math.gcd(n, 64)  # Attention's backward runs in parallel over batches.
        keys = prototypes.T.contiguous().expand(batches, 1, k, d)
        z = F.scaled_dot_product_attention(x.view(batches, 1, -1, d), keys, keys, scale=1.0).view(n, d)
        return x + torch.sigmoid(torch.cat([x, z], dim=-1) @ gate_weight) * z, z

    flops = 4 * n * d * (k + d)
    contenders = _with_formula(bk.intent_fusion, intent_fusion) | {"attention": by_attention}
    return Case([randn(n, d), randn(d, k) / 8, randn(2 * d, d) / 8], contenders, (flops, 2 * flops))


def info_nce_case(randn: Randn, n: int, d: int, groups: int = 1) -> Case:
    a, b = randn(groups, n, d).squeeze(0), randn(groups, n, d).squeeze(0)
    contenders = _with_formula(bk.info_nce, info_nce)
    if n * n * groups * a.element_size() > (16 if a.is_cuda else 4) << 30:  # The formula holds three such matrices.
        contenders = {OURS: bk.info_nce}
    if a.is_cuda and groups == 1:
        for name, loss in _published_losses(torch.arange(n, device=a.device)).items():
            contenders[name] = lambda a, b, loss=loss: loss(F.normalize(a, dim=1) / 0.2, F.normalize(b, dim=1))
    flops = 2 * groups * n * n * d
    return Case([a, b], contenders, (flops, 2 * flops))


def _published_losses(targets: Tensor) -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    """The tiled cross-entropies of other GPU libraries, where they are installed."""
    losses = {}
    if importlib.util.find_spec("inf_cl"):
        flash_loss = importlib.import_module("inf_cl").cal_flash_loss
        losses["Inf-CL"] = lambda a, b: flash_loss(a, b, targets, head_dim=a.shape[1]).mean()
    if importlib.util.find_spec("cut_cross_entropy"):
        cut_loss = importlib.import_module("cut_cross_entropy").linear_cross_entropy
        losses["cut-cross-entropy"] = lambda a, b: cut_loss(a, b, targets, filter_eps=None)
    return losses


def sampled_softmax_case(randn: Randn, n: int, m: int, d: int) -> Case:
    inputs = [randn(n, d), randn(n, d) / 4, randn(m, d) / 4]
    positive_ids, negative_ids = torch.randint(5 * m, (n + m,), device=inputs[0].device).split([n, m])
    ids: dict[str, Any] = {"positive_ids": positive_ids, "negative_ids": negative_ids}
    contenders = _with_formula(partial(bk.sampled_softmax, **ids), partial(sampled_softmax, **ids))
    return Case(inputs, contenders, (2 * n * m * d, 4 * n * m * d))


def propagate_case(randn: Randn, graph: str, rows: int | None = None) -> Case:
    size = SIZES[graph]
    x = randn(size.items, 64)
    csr = _generated_graph(graph).to(x.device)
    chosen = None if rows is None else torch.randint(size.items, (rows,), device=x.device)
    matrix = cache(csr.to_torch)
    contenders: dict[str, Callable[..., Any]] = {
        OURS: partial(bk.propagate, csr, hops=2, rows=chosen),
        "torch CSR": lambda x: propagate(matrix(x.dtype), x, 2, chosen),
    }
    entries = csr.nnz + (csr.nnz if chosen is None else int(csr.degrees[chosen].sum()))
    return Case([x], contenders, (2 * entries * 64,) * 2, entries * (4 + x.element_size()) + 2 * x.nbytes)


@cache
def _generated_graph(name: str) -> bk.CsrGraph:
    return cooccurrence_graph(generate_split(SIZES[name]).train, SIZES[name].items, 3 if name == "beauty" else 5)


def perturb_case(randn: Randn, n: int, d: int) -> Case:
    contenders = _with_formula(bk.perturb, lambda x: perturb(x, 0.1, torch.randn(2, n, d, device=x.device).to(x.dtype)))
    return Case([randn(n, d)], contenders, (10 * n * d, n * d), random=True)


def topk_case(randn: Randn, n: int, items: int, k: int) -> Case:
    inputs = [randn(n, 64), randn(items, 64)]
    users = torch.arange(n, device=inputs[0].device).repeat(10)
    options: dict[str, Any] = {"k": k, "exclude": (users, torch.randint_like(users, items))}
    contenders = _with_formula(partial(bk.topk_scores, **options), partial(topk_scores, **options))
    return Case(inputs, contenders, (2 * n * items * 64,))


CASES: dict[str, tuple[Callable[..., Case], list[dict[str, Any]]]] = {
    "intent_fusion": (
        fusion_case,
        [
            {"n": 256, "d": 64, "k": 256},
            {"n": 3001, "d": 48, "k": 257},
            {"n": 16_384, "d": 64, "k": 512},
            {"n": 131_072, "d": 64, "k": 512},
        ],
    ),
    "info_nce": (
        info_nce_case,
        [
            {"n": 256, "d": 64},
            {"n": 256, "d": 64, "groups": 4},
            {"n": 3001, "d": 48},
            {"n": 16_384, "d": 64},
            {"n": 65_536, "d": 64},
        ],
    ),
    "sampled_softmax": (sampled_softmax_case, [{"n": 256, "m": 2560, "d": 64}, {"n": 1001, "m": 81_635, "d": 64}]),
    "propagate": (
        propagate_case,
        [
            {"graph": "beauty"},
            {"graph": "beauty", "rows": 3500},
            {"graph": "gowalla"},
            {"graph": "gowalla", "rows": 5000},
        ],
    ),
    "perturb": (perturb_case, [{"n": 1001, "d": 64}, {"n": 131_072, "d": 64}]),
    "topk_scores": (
        topk_case,
        [
            {"n": 1, "items": 12_101, "k": 20},
            {"n": 2237, "items": 12_101, "k": 50},
            {"n": 512, "items": 367_982, "k": 50},
        ],
    ),
}
"""For each op, what builds a case, and its sizes from small to large."""


def make_case(op: str, size: dict[str, Any], device: torch.device, dtype: torch.dtype) -> Case:
    torch.manual_seed(0)
    torch.compiler.reset()
    return CASES[op][0](lambda *shape: torch.randn(shape, device=device).to(dtype), **size)
