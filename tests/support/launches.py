"""Calls of the public ops that, between them, launch every kernel in every form that has code of its own."""

import torch

import bipcl_kernels as bk

ROWS = 48


def calls(dtype, dim, every_variant=False):
    """Functions that take `backend=` and return one tensor."""

    def leaf(*shape, dtype=dtype):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    x, temperature, ids = leaf(ROWS, dim), leaf(dtype=torch.float32), torch.arange(ROWS)
    heads, log_q = leaf(ROWS, 2, min(dim, 128)), torch.zeros(ROWS)
    yield lambda **backend: bk.info_nce(x, x, **backend)
    yield lambda **backend: bk.info_nce(x, x, temperature, symmetric=True, **backend)
    yield lambda **backend: bk.linear_cross_entropy(x, x, ids, linear_bias=leaf(ROWS), **backend)
    yield lambda **backend: bk.intent_fusion(x, leaf(dim, ROWS), leaf(2 * dim, dim), **backend)[0]
    yield lambda **backend: bk.indexed_scores(x, x, ids.expand(ROWS, -1), **backend)
    yield lambda **backend: bk.perturb(x, **backend)
    yield lambda **backend: bk.propagate(bk.CsrGraph.from_torch(torch.eye(ROWS)), x, 1, ids, **backend)
    yield lambda **backend: bk.propagate(bk.CsrGraph.from_torch(torch.ones(100, ROWS)), x, 1, **backend)
    yield lambda **backend: bk.add_layer_norm(x, x, leaf(dim), leaf(dim), dropout=0.1, **backend)[0]
    yield lambda **backend: bk.topk_scores(x, x, 2, exclude=(ids, ids), **backend)[0]
    yield lambda **backend: bk.ragged_attention(heads, heads, heads, ids, 200, causal=True, **backend)
    if not every_variant:
        return
    yield lambda **backend: bk.ragged_attention(heads, heads, heads, ids, 200, **backend)
    yield lambda **backend: bk.ragged_attention(heads, heads, heads, ids, 20, **backend)
    yield lambda **backend: bk.ragged_attention(heads, heads, heads, ids, 200, causal=True, dropout=0.2, **backend)
    yield lambda **backend: bk.ragged_attention(heads, heads, heads, ids, 20, dropout=0.2, **backend)
    yield lambda **backend: bk.ragged_attention(
        *[leaf(ROWS, 4, min(dim // 4, 128))] * 3, ids, 20, causal=True, **backend
    )
    yield lambda **backend: bk.linear_cross_entropy(x, x, ids, reduction="none", **backend)
    yield lambda **backend: bk.linear_cross_entropy(x.detach(), x.detach(), ids, **backend)
    yield lambda **backend: bk.nt_xent(x, x, valid=ids >= 0, reduction="none", **backend)
    corrected = {"positive_ids": ids, "negative_ids": ids, "positive_log_q": log_q, "negative_log_q": log_q}
    yield lambda **backend: bk.sampled_softmax(x, x, x, temperature, **corrected, **backend)
    yield lambda **backend: bk.intent_fusion(x, leaf(dim, 1), leaf(2 * dim, dim), **backend)[0]
    yield lambda **backend: bk.add_layer_norm(x, x, leaf(dim), **backend)[0]


def run(call, backend=None):
    if (output := call(backend=backend)).requires_grad:
        output.sum().backward()
