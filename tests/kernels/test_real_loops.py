"""In a loop whose shapes change, an op leaves no trace in the process."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import bipcl_kernels as bk
from bipcl_kernels import op, precision, products


class ProductShapes(TorchDispatchMode):
    """The shapes for which oneDNN would keep code."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_product = func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)
        if func.namespace == "mkldnn" or (is_product and args[-1].dtype == torch.bfloat16):
            self.shapes.add(tuple(x.shape for x in args if isinstance(x, torch.Tensor)))
        return func(*args, **(kwargs or {}))


def padded_targets(n_real):
    return torch.arange(800).where(torch.arange(800) < n_real, -100).view(16, 50)


LOOPS = {
    "padding": lambda rows, n: bk.linear_cross_entropy(rows(16, 50), rows(1000), padded_targets(n)),
    "linear_cross_entropy": lambda rows, n: bk.linear_cross_entropy(rows(n), rows(1000), torch.arange(n)),
    "intent_fusion": lambda rows, n: bk.intent_fusion(rows(n), rows(256).T, rows(128))[0].sum(),
    "info_nce": lambda rows, n: bk.info_nce(rows(n), rows(n)),
    "clip": lambda rows, n: bk.info_nce(rows(n), rows(n), symmetric=True),
    "nt_xent": lambda rows, n: bk.nt_xent(rows(n), rows(n)),
    "sampled_softmax": lambda rows, n: bk.sampled_softmax(rows(n), rows(n), rows(n + 200)),
    "own negatives": lambda rows, n: bk.sampled_softmax(rows(n), rows(n), rows(n, 20)),
    "topk_scores": lambda rows, n: bk.topk_scores(rows(n), rows(4 * n), 5)[0],
}


def shapes_of_a_loop(name, dtype):
    def rows(*shape):
        return torch.zeros(*shape, 64, dtype=dtype, requires_grad=True)

    with ProductShapes() as seen:
        for n in range(400, 500):
            if (result := LOOPS[name](rows, n)).requires_grad:
                result.backward()
    return seen.shapes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", LOOPS)
def test_a_hundred_sizes_multiply_a_few_shapes(monkeypatch, name, dtype):
    monkeypatch.setattr(precision, "has_fast_bfloat16", lambda device: True)
    assert len(shapes_of_a_loop(name, dtype)) <= 16


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_without_rounding_they_would_multiply_hundreds(monkeypatch):
    monkeypatch.setattr("bipcl_kernels.cross_entropy.fallback.one_way.uses_onednn", lambda *_: False)
    assert len(shapes_of_a_loop("padding", torch.float32)) >= 200


@pytest.mark.parametrize("most", [1, 50, 1024, 5000])
def test_pieces_hold_all_rows_with_little_padding(most):
    for n_rows in [*range(1, 300), 1023, 1025, 4097, 81_635]:
        number, size = products.cut(n_rows, most, is_rounded=True)
        assert (number - 1) * size < n_rows <= number * size <= 2 * n_rows and size <= 1.5 * most


def test_ever_new_sizes_do_not_pile_up_plans():
    from bipcl_kernels.info_nce import OP

    for rows in range(1, op.MAX_PLANS + 4):
        bk.info_nce(*torch.ones(2, rows, 1))
    assert len(OP.plans) == 3


def sparse_ops():
    q = torch.randn(12, 2, 8, requires_grad=True)
    bk.ragged_attention(q, q, q, torch.tensor([0, 3, 7, 12]), 5).sum().backward()
    bk.CsrGraph.from_edge_index(torch.randint(5, (2, 9)), 5).to_torch()


def test_a_warning_that_shows_once_still_shows_once():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(3):
            sparse_ops()
            warnings.warn("the user's own", stacklevel=1)
    assert [str(warning.message) for warning in shown] == ["the user's own"]


def test_threads_leave_the_warning_filters_as_they_were():
    before = list(warnings.filters)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: sparse_ops(), range(200)))
    assert warnings.filters == before
