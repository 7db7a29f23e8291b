from functools import partial

import pytest
import torch
import torch.nn.functional as F

import bipcl_kernels as bk
from bipcl_kernels.contrast import fallback
from bipcl_kernels.sampled_softmax import reference
from tests.support.ops import DTYPES, assert_matches, moved, results


def check(target, inputs, positive_ids=None, negative_ids=None, dtype=torch.float32):
    def op(q, p, n):
        ids = {"positive_ids": moved(positive_ids, q), "negative_ids": moved(negative_ids, q)}
        return bk.sampled_softmax(q, p, n, 2.0, **ids, backend=target.backend)

    formula = partial(reference.sampled_softmax, temperature=2.0, positive_ids=positive_ids, negative_ids=negative_ids)
    assert_matches(op, formula, inputs, dtype, target.device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.parametrize(("rows", "negatives"), [(70, (257,)), (1, (1,)), (5, (0,)), (6, (6, 10))])
def test_matches_formula(target, dtype, with_ids, rows, negatives):
    ids = (torch.randint(9, (rows,)), torch.randint(9, negatives)) if with_ids else ()
    check(target, [torch.randn(rows, 48), torch.randn(rows, 48), torch.randn(*negatives, 48)], *ids, dtype=dtype)


@pytest.mark.parametrize("negatives", [(600,), (9, 20)])
def test_several_spans_and_strips(target, monkeypatch, negatives):
    monkeypatch.setattr(fallback, "TILE_ELEMENTS", 400)
    monkeypatch.setattr(fallback, "STRIP_QUERIES", 4)
    inputs = [torch.randn(9, 16), torch.randn(9, 16), torch.randn(*negatives, 16)]
    check(target, inputs, torch.randint(5, (9,)), torch.randint(5, negatives))


def test_all_logits_very_negative(target):
    check(target, [3 + torch.randn(9, 48), -3 + 0.1 * torch.randn(9, 48), -3 + 0.1 * torch.randn(70, 48)])


def test_every_negative_is_a_hit(target):
    inputs = [torch.randn(4, 16), torch.randn(4, 16), torch.randn(7, 16)]
    check(target, inputs, torch.zeros(4, dtype=torch.int32), torch.zeros(7, dtype=torch.int32))


def test_whole_catalogue_is_the_full_softmax(target):
    ids = torch.randint(150, (20,))
    assert_matches(
        lambda q, items: bk.sampled_softmax(q, items[ids], items, positive_ids=moved(ids, q), backend=target.backend),
        lambda q, items: F.cross_entropy(q @ items.T, ids),
        [torch.randn(20, 16), torch.randn(150, 16)],
        device=target.device,
    )


@pytest.mark.parametrize("negatives", [(5, 16), (0, 5, 16)])
def test_no_queries_give_zero(target, negatives):
    inputs = [torch.randn(0, 16), torch.randn(0, 16), torch.randn(negatives)]
    loss, _, _, grad_negatives = results(
        partial(bk.sampled_softmax, backend=target.backend), inputs, torch.float32, target.device
    )
    assert loss == 0 and not grad_negatives.any()
