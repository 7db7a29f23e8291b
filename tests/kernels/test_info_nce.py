from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import bipcl_kernels as bk
from bipcl_kernels.cross_entropy.fallback import one_way
from bipcl_kernels.info_nce import reference
from tests.support.ops import DTYPES, assert_matches, moved, relative_error, results


def make_views(*shape):
    a = torch.randn(shape)
    return a, a + 2 * torch.randn(shape)


def check(loss_target, inputs, temperature=0.2, valid=None, dtype=torch.float32):
    assert_matches(
        lambda a, b: bk.info_nce(a, b, temperature, valid=moved(valid, a), backend=loss_target.backend),
        partial(reference.info_nce, temperature=temperature, valid=valid),
        inputs,
        dtype,
        loss_target.device,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(130, 64), (3, 70, 48), (1, 64), (2, 1, 5), (20, 256)])
def test_matches_formula(loss_target, dtype, shape):
    check(loss_target, make_views(*shape), dtype=dtype)


def test_several_spans_and_strips(loss_target, monkeypatch):
    monkeypatch.setattr(one_way, "TILE_ELEMENTS", 1500)
    check(loss_target, make_views(256, 16), valid=torch.rand(256) < 0.8)
    check(loss_target, make_views(2, 70, 16), temperature=0.02)


@pytest.mark.parametrize("mask_shape", [(70,), (3, 70)])
def test_mask_of_valid_rows(loss_target, mask_shape):
    check(loss_target, make_views(3, 70, 32), valid=torch.rand(mask_shape) < 0.6)


def test_invalid_rows_may_hold_anything(loss_target):
    a, b = make_views(20, 16)
    valid = torch.arange(20) % 3 > 0
    a[~valid], b[~valid] = torch.nan, torch.inf
    assert_matches(
        lambda a, b: bk.info_nce(a, b, valid=moved(valid, a), backend=loss_target.backend),
        lambda a, b: reference.info_nce(a[valid], b[valid]),
        [a, b],
        device=loss_target.device,
    )


@pytest.mark.parametrize("shape", [(0, 16), (2, 0, 16), (0, 4, 16), (5, 16)])
def test_no_valid_row_gives_zero(loss_target, shape):
    op = partial(
        bk.info_nce,
        valid=torch.zeros(shape[:-1], dtype=torch.bool, device=loss_target.device),
        backend=loss_target.backend,
    )
    loss, *gradients = results(op, make_views(*shape), torch.float32, loss_target.device)
    assert loss.shape == shape[:-2]
    assert not any(result.any() for result in (loss, *gradients))


def test_all_logits_very_negative(loss_target):
    check(loss_target, [1 + 0.3 * torch.randn(33, 48), -1 + 0.3 * torch.randn(33, 48)], temperature=0.01)


@pytest.mark.parametrize("dtype", DTYPES)
def test_zero_rows_and_low_temperature_stay_finite(loss_target, dtype):
    a, b = make_views(40, 32)
    a[3], b[3], b[7] = 0, 0, 0
    loss, grad_a, grad_b = results(
        partial(bk.info_nce, temperature=0.01, backend=loss_target.backend), [a, b], dtype, loss_target.device
    )
    assert all(result.isfinite().all() for result in (loss, grad_a, grad_b))
    assert not grad_a[3].any() and not grad_b[7].any()
    assert relative_error(loss, reference.info_nce(a.to(dtype).double(), b.to(dtype).double(), 0.01)) < 0.01


def test_small_weights_do_not_underflow_in_float16(loss_target):
    a, b = (view * 1e-3 for view in make_views(100, 16))
    _, _, actual = results(
        lambda a, b: bk.info_nce(a, b, backend=loss_target.backend) * 1e-4, [a, b], torch.float16, loss_target.device
    )
    _, _, exact = results(lambda a, b: reference.info_nce(a, b) * 1e-4, [a.half(), b.half()], torch.float64)
    assert relative_error(actual, exact) < 5e-3


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_reductions(loss_target, reduction):
    def formula(a, b):
        logits = F.normalize(a, dim=1) @ F.normalize(b, dim=1).T / 0.2
        return F.cross_entropy(logits, torch.arange(len(a)), reduction=reduction)

    layer = bk.InfoNCELoss(0.2, reduction=reduction, backend=loss_target.backend)
    assert_matches(layer, formula, make_views(37, 16), device=loss_target.device)


@given(st.integers(1, 4), st.integers(2, 200), st.integers(2, 300), st.sampled_from([0.05, 0.2, 1.0]))
def test_fallback_on_any_shape(groups, rows, dim, temperature):
    torch.manual_seed(rows)
    inputs = [torch.randn(groups, rows, dim), torch.randn(groups, rows, dim)]
    assert_matches(
        partial(bk.info_nce, temperature=temperature), partial(reference.info_nce, temperature=temperature), inputs
    )


def test_nearly_solved_pairs_keep_their_gradient_in_bfloat16(loss_target):
    a = torch.randn(20, 64)
    check(loss_target, [a, a + 0.3 * torch.randn(20, 64)], temperature=0.1, dtype=torch.bfloat16)
