"""Each op with its inputs, its rivals, and the least work that it needs."""

import importlib.util
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import bipcl_kernels as bk
from bipcl_kernels.add_layer_norm.reference import add_layer_norm
from bipcl_kernels.indexed_scores.reference import indexed_scores
from bipcl_kernels.info_nce.reference import info_nce
from bipcl_kernels.intent_fusion.reference import intent_fusion
from bipcl_kernels.linear_cross_entropy.reference import linear_cross_entropy
from bipcl_kernels.nt_xent.reference import nt_xent
from bipcl_kernels.perturb.reference import perturb
from bipcl_kernels.propagate.reference import propagate
from bipcl_kernels.ragged_attention.fallback import divide
from bipcl_kernels.ragged_attention.reference import ragged_attention
from bipcl_kernels.sampled_softmax.reference import sampled_softmax
from bipcl_kernels.supervised_contrastive.reference import supervised_contrastive
from bipcl_kernels.topk_scores.reference import topk_scores

from ...data.graph import cooccurrence_graph
from .logs import SIZES, generate_split
from .memory import usable_bytes
from .sparse import careful_propagate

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
    gathered_bytes: int = 0
    """What a pass must gather, counting a row each time."""
    random: bool = False
    own_inputs: dict[str, list[Tensor]] = field(default_factory=dict)
    """For a rival that keeps its data in another layout, and is not charged for converting it."""
    too_large: tuple[str, ...] = ()
    """The rivals that are left out because they are known not to fit in memory."""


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
    return Case([randn(n, d), randn(d, k) / d**0.5, randn(2 * d, d) / d**0.5], contenders, (flops, 2 * flops))


def _loss_case(
    inputs: list[Tensor], op: Callable[..., Any], formula: Callable[..., Any], logits: int, products: int | None = None
) -> Case:
    """`products` is how many of the logits differ, if not all."""
    first = inputs[0]
    flops = 2 * (products or logits) * first.shape[-1]
    formula_bytes = 3 * logits * first.element_size()  # It holds three matrices of logits at once.
    if formula_bytes > usable_bytes(first.device):
        return Case(inputs, {OURS: op}, (flops, 2 * flops), too_large=("eager", "compiled"))
    return Case(inputs, _with_formula(op, formula), (flops, 2 * flops))


def info_nce_case(randn: Randn, n: int, d: int, groups: int = 1) -> Case:
    a, b = randn(groups, n, d).squeeze(0), randn(groups, n, d).squeeze(0)
    case = _loss_case([a, b], bk.info_nce, info_nce, groups * n * n)
    if groups == 1:
        for name, loss in _published_losses(torch.arange(n, device=a.device), in_batch=True).items():
            case.contenders[name] = lambda a, b, loss=loss: loss(F.normalize(a, dim=1) / 0.2, F.normalize(b, dim=1))
    return case


def clip_case(randn: Randn, n: int, d: int) -> Case:
    """Symmetric InfoNCE with a learnt temperature."""
    a, b = randn(n, d), randn(n, d)
    inputs = [a, b, torch.tensor(0.07, device=a.device)]
    case = _loss_case(inputs, partial(bk.info_nce, symmetric=True), partial(info_nce, symmetric=True), n * n)

    def both_ways(loss: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, temperature: Tensor) -> Tensor:
        a, b = F.normalize(a, dim=1) / temperature, F.normalize(b, dim=1)
        return (loss(a, b) + loss(b, a)) / 2

    for name, loss in _published_losses(torch.arange(n, device=a.device), in_batch=True).items():
        case.contenders[name] = partial(both_ways, loss)
    return case


def nt_xent_case(randn: Randn, n: int, d: int) -> Case:
    return _loss_case([randn(n, d), randn(n, d)], bk.nt_xent, nt_xent, 4 * n * n, products=2 * n * n)


def linear_cross_entropy_case(randn: Randn, n: int, classes: int, d: int) -> Case:
    inputs = [randn(n, d), randn(classes, d) * 2 / d**0.5]
    target = torch.randint(classes, (n,), device=inputs[0].device)
    op, formula = (partial(loss, target=target) for loss in (bk.linear_cross_entropy, linear_cross_entropy))
    case = _loss_case(inputs, op, formula, n * classes)
    if hasattr(torch.nn, "LinearCrossEntropyOptions"):  # torch 2.13 and later.
        for name, options in {
            "torch chunked": torch.nn.LinearCrossEntropyOptions(),
            "torch chunks of 128": torch.nn.LinearCrossEntropyOptions(batch_chunk_size=128),
        }.items():
            case.contenders[name] = partial(F.linear_cross_entropy, target=target, options=options)
    case.contenders |= _published_losses(target, in_batch=False)
    return case


def _published_losses(targets: Tensor, in_batch: bool) -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    """The tiled cross-entropies of other GPU libraries, where they are installed, as functions of rows and weights."""
    losses: dict[str, Callable[[Tensor, Tensor], Tensor]] = {}
    if not targets.is_cuda:
        return losses
    if in_batch and importlib.util.find_spec("inf_cl"):
        flash_loss = importlib.import_module("inf_cl").cal_flash_loss
        losses["Inf-CL"] = lambda a, b: flash_loss(a, b, targets, head_dim=min(a.shape[1], 256)).mean()
    if importlib.util.find_spec("cut_cross_entropy"):
        cut_loss = importlib.import_module("cut_cross_entropy").linear_cross_entropy
        losses["cut-cross-entropy"] = lambda a, b: cut_loss(a, b, targets, filter_eps=None)
    if importlib.util.find_spec("liger_kernel"):
        liger = importlib.import_module("liger_kernel.transformers.fused_linear_cross_entropy")
        liger_loss = liger.LigerFusedLinearCrossEntropyLoss()
        losses["Liger"] = lambda a, b: liger_loss(b, a, targets)
    return losses


def sampled_softmax_case(randn: Randn, n: int, m: int, d: int) -> Case:
    inputs = [randn(n, d), randn(n, d) * 2 / d**0.5, randn(m, d) * 2 / d**0.5]
    positive_ids, negative_ids = torch.randint(5 * m, (n + m,), device=inputs[0].device).split([n, m])
    ids: dict[str, Any] = {"positive_ids": positive_ids, "negative_ids": negative_ids}
    return _loss_case(inputs, partial(bk.sampled_softmax, **ids), partial(sampled_softmax, **ids), n * m)


def supervised_case(randn: Randn, n: int, d: int, labels: int) -> Case:
    features = randn(n, d)
    classes = torch.randint(labels, (n,), device=features.device)
    op, formula = (partial(loss, labels=classes) for loss in (bk.supervised_contrastive, supervised_contrastive))
    case = _loss_case([features], op, formula, n * n)
    if importlib.util.find_spec("pytorch_metric_learning"):
        theirs = importlib.import_module("pytorch_metric_learning.losses").SupConLoss(0.1)
        case.contenders["pytorch-metric-learning"] = lambda features: theirs(features, classes)
    return case


def indexed_case(randn: Randn, n: int, m: int, items: int, d: int) -> Case:
    inputs = [randn(n, d), randn(items, d)]
    ids = torch.randint(items, (n, m), device=inputs[0].device)
    contenders = _with_formula(partial(bk.indexed_scores, ids=ids), partial(indexed_scores, ids=ids))
    return Case(inputs, contenders, (2 * n * m * d, 4 * n * m * d), ids.nbytes, n * m * inputs[1][0].nbytes)


def propagate_case(
    randn: Randn,
    graph: str | None = None,
    nodes: int = 0,
    degree: int = 0,
    d: int = 64,
    hops: int = 2,
    rows: int | None = None,
) -> Case:
    """The graph is that of the generated log that `graph` names, or else a random one of `nodes` and `degree`."""
    x = randn(SIZES[graph].items if graph else nodes, d)
    csr = _generated_graph(graph).to(x.device) if graph else _random_graph(nodes, degree, x.device)
    chosen = None if rows is None else torch.randint(len(x), (rows,), device=x.device)
    matrix = cache(csr.to_torch)
    contenders: dict[str, Callable[..., Any]] = {
        OURS: partial(bk.propagate, csr, hops=hops, rows=chosen),
        "torch CSR": lambda x: propagate(matrix(x.dtype), x, hops, chosen),
        "CSR, kept transpose": partial(careful_propagate, csr, hops=hops, rows=chosen, skips_rows=False),
    }
    if chosen is not None:
        contenders["CSR, chosen rows"] = partial(careful_propagate, csr, hops=hops, rows=chosen, skips_rows=True)
    if x.is_cuda and x.element_size() == 2:
        contenders["cuSPARSE"] = partial(bk.propagate, csr, hops=hops, rows=chosen, backend="cusparse")
    entries = (hops - 1) * csr.nnz + (csr.nnz if chosen is None else int(csr.degrees[chosen].sum()))
    between_hops = 2 * (hops - 1) * x.nbytes  # Each is written once and read once.
    hidden_bytes = entries * (4 + x.element_size()) + between_hops
    return Case([x], contenders, (2 * entries * d,) * 2, hidden_bytes, gathered_bytes=entries * x[0].nbytes)


def _random_graph(nodes: int, degree: int, device: torch.device) -> bk.CsrGraph:
    """Each node draws `degree` neighbours uniformly. One that is drawn twice makes one edge."""
    targets = torch.arange(nodes, device=device).repeat_interleave(degree)
    edges = torch.stack([torch.randint_like(targets, nodes), targets])
    return bk.CsrGraph.from_edge_index(edges, nodes, normalize="row")


@cache
def _generated_graph(name: str) -> bk.CsrGraph:
    return cooccurrence_graph(generate_split(SIZES[name]).train, SIZES[name].items, 3 if name == "beauty" else 5)


def attention_case(
    randn: Randn, batch: int, lengths: str, longest: int, heads: int, e: int, causal: bool = False, dropout: float = 0.0
) -> Case:
    """`lengths` is "full", "uniform", or the size of a generated log, whose histories are drawn as training does."""
    if lengths in SIZES:
        sequences = torch.from_numpy(generate_split(SIZES[lengths]).train.lengths)
        counts = 1 + (torch.rand(batch) * (sequences[torch.randint(len(sequences), (batch,))] - 1)).long()
    else:
        counts = torch.randint(longest if lengths == "full" else 1, longest + 1, (batch,))
    inputs = [randn(int(counts.clamp_(max=longest).sum()), heads, e) for _ in range(3)]
    counts = counts.to(inputs[0].device)
    options: dict[str, Any] = {"offsets": F.pad(counts.cumsum(0), (1, 0)), "max_length": longest, "causal": causal}
    if dropout:
        options["dropout"] = dropout

    def ours(q: Tensor, k: Tensor, v: Tensor, **backend: Any) -> Tensor:
        divide.cache_clear()  # In training, each step has new lengths.
        return bk.ragged_attention(q, k, v, **options, **backend)

    is_real = torch.arange(longest, device=counts.device) < counts[:, None]
    mask = None if causal or lengths == "full" else is_real[:, None, None]
    contenders = _with_formula(ours, partial(ragged_attention, **options))
    contenders["padded"] = partial(F.scaled_dot_product_attention, attn_mask=mask, dropout_p=dropout, is_causal=causal)
    padded = [randn(batch, longest, heads, e).transpose(1, 2) for _ in range(3)]
    flops = (2 if causal else 4) * int(counts.square().sum()) * heads * e
    return Case(inputs, contenders, (flops, 2 * flops), random=dropout > 0, own_inputs={"padded": padded})


def norm_case(randn: Randn, n: int, d: int, dropout: float = 0.2) -> Case:
    contenders = _with_formula(partial(bk.add_layer_norm, dropout=dropout), partial(add_layer_norm, dropout=dropout))
    return Case([randn(n, d), randn(n, d), randn(d), randn(d)], contenders, (8 * n * d, 12 * n * d), random=dropout > 0)


def perturb_case(randn: Randn, n: int, d: int) -> Case:
    contenders = _with_formula(bk.perturb, lambda x: perturb(x, 0.1, torch.randn(2, n, d, device=x.device).to(x.dtype)))
    return Case([randn(n, d)], contenders, (10 * n * d, n * d), random=True)


def topk_case(randn: Randn, n: int, items: int, k: int, d: int = 64) -> Case:
    inputs = [randn(n, d), randn(items, d)]
    users = torch.arange(n, device=inputs[0].device).repeat(10)
    options: dict[str, Any] = {"k": k, "exclude": (users, torch.randint_like(users, items))}
    contenders = _with_formula(partial(bk.topk_scores, **options), partial(topk_scores, **options))
    return Case(inputs, contenders, (2 * n * items * d,))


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
            {"n": 4096, "d": 128},
            {"n": 16_384, "d": 64},
            {"n": 65_536, "d": 64},
        ],
    ),
    "clip": (clip_case, [{"n": 256, "d": 512}, {"n": 1024, "d": 768}, {"n": 4096, "d": 128}, {"n": 16_384, "d": 128}]),
    "nt_xent": (nt_xent_case, [{"n": 256, "d": 128}, {"n": 4096, "d": 128}]),
    "linear_cross_entropy": (
        linear_cross_entropy_case,
        [
            {"n": 256, "classes": 3706, "d": 64},
            {"n": 1024, "classes": 12_101, "d": 64},
            {"n": 4096, "classes": 12_101, "d": 128},
            {"n": 12_800, "classes": 50_000, "d": 64},
        ],
    ),
    "sampled_softmax": (
        sampled_softmax_case,
        [{"n": 256, "m": 2560, "d": 64}, {"n": 12_800, "m": 1024, "d": 64}, {"n": 1001, "m": 81_635, "d": 64}],
    ),
    "supervised_contrastive": (
        supervised_case,
        [{"n": 256, "d": 128, "labels": 10}, {"n": 4096, "d": 128, "labels": 100}],
    ),
    "indexed_scores": (
        indexed_case,
        [{"n": 6400, "m": m, "items": 12_101, "d": 64} for m in (2, 64, 256)],
    ),
    "propagate": (
        propagate_case,
        [
            {"graph": "beauty"},
            {"graph": "beauty", "rows": 3500},
            {"graph": "gowalla"},
            {"graph": "gowalla", "rows": 5000},
        ],
    ),
    "ragged_attention": (
        attention_case,
        [
            {"batch": 768, "lengths": "beauty", "longest": 20, "heads": 4, "e": 16},
            {"batch": 128, "lengths": "full", "longest": 200, "heads": 2, "e": 32, "causal": True},
            {"batch": 128, "lengths": "full", "longest": 200, "heads": 4, "e": 16},
            {"batch": 128, "lengths": "beauty", "longest": 100, "heads": 4, "e": 64, "causal": True, "dropout": 0.2},
            {"batch": 128, "lengths": "uniform", "longest": 100, "heads": 4, "e": 64, "causal": True, "dropout": 0.2},
            {"batch": 64, "lengths": "uniform", "longest": 512, "heads": 4, "e": 64, "causal": True},
        ],
    ),
    "add_layer_norm": (norm_case, [{"n": 3500, "d": 64}, {"n": 32_768, "d": 256}]),
    "perturb": (perturb_case, [{"n": 1001, "d": 64}, {"n": 131_072, "d": 64}]),
    "topk_scores": (
        topk_case,
        [
            {"n": 1, "items": 12_101, "k": 20},
            {"n": 16, "items": 12_101, "k": 20},
            {"n": 2237, "items": 12_101, "k": 50},
            {"n": 512, "items": 367_982, "k": 50},
        ],
    ),
}
"""For each op, what builds a case, and its sizes from small to large."""


def quick_sizes(op: str) -> list[dict[str, Any]]:
    """The sizes of a run without --full, which must end well within a minute on two cores. Never the largest."""
    has_slow_rivals = op in ("propagate", "linear_cross_entropy")
    return CASES[op][1][:-1][: 2 if has_slow_rivals else 3]


def make_case(op: str, size: dict[str, Any], device: torch.device, dtype: torch.dtype) -> Case:
    torch.manual_seed(0)
    torch.compiler.reset()
    return CASES[op][0](lambda *shape: torch.randn(shape, device=device).to(dtype), **size)
