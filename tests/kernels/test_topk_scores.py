import importlib

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import bipcl_kernels as bk
from bipcl_kernels.topk_scores import fallback, reference
from tests.support.ops import DTYPES


def make_pairs(n_queries, n_items, count, row=()):
    count *= n_queries > 0
    return torch.randint(max(n_queries, 1), (count,)), torch.randint(n_items, (count, *row))


@given(st.integers(0, 150), st.integers(1, 5000), st.integers(1, 30), st.integers(0, 3000), st.booleans())
@example(150, 4999, 5, 3000, False)
@example(150, 4999, 6, 3000, True)
@example(3, 2, 10, 4, True)
def test_fallback_on_any_shape(n_queries, n_items, k, n_pairs, adjusts):
    torch.manual_seed(k)
    queries, items = torch.randn(n_queries, 8).double(), torch.randn(n_items, 8).double()
    exclude, added = make_pairs(n_queries, n_items, n_pairs), make_pairs(n_queries, n_items, n_pairs, (3,) * (k % 2))
    add, bias = (*added, 3 * torch.randn(added[1].shape).double()), torch.randn(n_items, n_queries)

    def adjust(scores, which):
        scores.view(-1).add_(bias[:, which].flatten())

    options = {"exclude": exclude, "add": add, "adjust": adjust if adjusts else None}
    options["bias"] = torch.randn(n_items).double() if k % 3 else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fallback, "MIN_GROUPED_SCORES", 0)
        patch.setattr(fallback, "BLOCK_SCORES", 50_000)
        patch.setattr(fallback, "STRIP_SCORES", 50_000)
        patch.setattr(fallback, "STRIP_QUERIES", 40)
        patch.setattr(fallback, "LARGE_CATALOGUE", 2500)
        patch.setattr(fallback, "THIN_STRIP_QUERIES", 15)
        patch.setattr(fallback, "MANY_QUERIES", 35)
        patch.setattr(fallback, "uses_onednn", lambda *_: n_items % 2 == 1)
        actual = bk.topk_scores(queries, items, k, **options)
    torch.testing.assert_close(actual, reference.topk_scores(queries, items, k, **options))


def check(target, queries, items, k, exclude=None, add=None, bias=None):
    exact = reference.topk_scores(
        queries.double(), items.double(), k, exclude, add=add, bias=bias if bias is None else bias.double()
    )
    exclude, add = (pairs and tuple(x.to(target.device) for x in pairs) for pairs in (exclude, add))
    scores, indices = bk.topk_scores(
        queries.to(target.device),
        items.to(target.device),
        k,
        bias=bias if bias is None else bias.to(target.device),
        exclude=exclude,
        add=add,
        backend=target.backend,
    )
    torch.testing.assert_close(scores.cpu(), exact[0].float(), equal_nan=True, rtol=1e-5, atol=1e-5)
    assert torch.equal(indices.cpu(), exact[1])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("with_pairs", [False, True])
@pytest.mark.parametrize(
    ("n_queries", "n_items", "dim", "k"),
    [(70, 257, 48, 3), (1, 5000, 64, 2), (3, 1, 5, 4), (2, 150, 128, 100), (0, 9, 8, 2)],
)
def test_matches_formula(target, dtype, with_pairs, n_queries, n_items, dim, k):
    queries, items = torch.randn(n_queries, dim).to(dtype), torch.randn(n_items, dim).to(dtype)
    exclude = add = None
    if with_pairs:
        exclude = tuple(x.int() for x in make_pairs(n_queries, n_items, 60))
        added = make_pairs(n_queries, n_items, 30, (5,))
        add = (*added, 12 * torch.randn(added[1].shape))
    check(target, queries, items, k, exclude, add)


@pytest.mark.parametrize("dim", [0, 64])
def test_a_bias_for_each_item(target, dim):
    exclude, added = make_pairs(40, 3000, 60), make_pairs(40, 3000, 60)
    add, bias = (*added, 12 * torch.randn(60)), 9 * torch.randn(3000).where(torch.rand(3000) < 0.9, -torch.inf)
    check(target, torch.randn(40, dim), torch.randn(3000, dim), 5, exclude, add, bias)


def test_terms_of_one_pair_add_up_and_an_exclusion_overrules_them(target):
    queries, items = torch.randn(2, 8), torch.randn(900, 8)
    best = (queries @ items.T).argmax(1)
    which = torch.tensor([0, 0, 0, 0, 1, 1])
    add = (which, torch.tensor([5, 5, 5, best[0], 7, 8]), torch.tensor([40.0, -100, 90, -50, torch.inf, 99]))
    check(target, queries, items, 3, (which[4:5], torch.tensor([7])), add)


def test_very_negative_scores_and_transposed_inputs(target):
    check(target, (5 + torch.rand(48, 3)).T, (-5 - torch.rand(48, 257)).T, 4)


@pytest.mark.filterwarnings("ignore:All-NaN", "ignore:invalid value")
def test_a_nan_comes_first_as_in_torch_unless_it_is_excluded(target):
    queries, items = torch.randn(2, 8), torch.randn(900, 8)
    items[333, 2] = torch.nan
    check(target, queries, items, 3, (torch.tensor([1]), torch.tensor([333])))


def test_several_strips(target, monkeypatch):
    monkeypatch.setattr(fallback, "STRIP_QUERIES", 4)
    monkeypatch.setattr(fallback, "BLOCK_SCORES", 0)
    monkeypatch.setattr(fallback, "STRIP_SCORES", 0)
    if target.backend == "triton":
        monkeypatch.setattr(importlib.import_module("bipcl_kernels.topk_scores.kernel"), "MAX_STRIP_GROUPS", 300)
    added = make_pairs(11, 400, 200)
    check(target, torch.randn(11, 8), torch.randn(400, 8), 5, make_pairs(11, 400, 900), (*added, 5 * torch.randn(200)))


def test_a_query_with_nearly_everything_excluded(target):
    banned = torch.arange(2, 1001, dtype=torch.int32)
    check(target, torch.randn(9, 8), torch.randn(1001, 8), 4, (torch.full_like(banned, 7), banned))


def test_scores_carry_no_gradient_and_autocast_leaves_them_fp32(target):
    queries = torch.randn(3, 8, device=target.device, requires_grad=True)
    with torch.autocast(target.device, torch.bfloat16):
        scores, _ = bk.topk_scores(queries, queries, 2, backend=target.backend)
    assert scores.dtype == torch.float32 and not scores.requires_grad


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_gives_the_exact_lists_in_one_call_or_ten(target, dtype):
    queries, items = (100 * torch.randn(rows, 64).to(target.device, dtype) for rows in (30, 2000))
    exact = reference.topk_scores(queries.double(), items.double(), 10)
    assert exact[0].max() > torch.finfo(torch.float16).max
    scores, indices = bk.topk_scores(queries, items, np.int64(10), backend=target.backend)
    torch.testing.assert_close(scores, exact[0].float())
    assert torch.equal(indices, exact[1])
    in_ten = [bk.topk_scores(some, items, 10, backend=target.backend)[1] for some in queries.chunk(10)]
    assert torch.equal(torch.cat(in_ten), indices)
