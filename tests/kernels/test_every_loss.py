"""Extreme temperatures, extreme values and half precision, tried on each loss."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import bipcl_kernels as bk
from bipcl_kernels import precision
from bipcl_kernels.info_nce.reference import info_nce
from bipcl_kernels.nt_xent.reference import nt_xent
from bipcl_kernels.sampled_softmax.reference import sampled_softmax
from tests.support.ops import assert_matches, relative_error, results

WITH_TEMPERATURE = {
    "info_nce": (bk.info_nce, info_nce),
    "clip": (partial(bk.info_nce, symmetric=True), partial(info_nce, symmetric=True)),
    "nt_xent": (bk.nt_xent, nt_xent),
    "sampled_softmax": (
        lambda a, b, temperature, **options: bk.sampled_softmax(a, b, b.flip(1), temperature, **options),
        lambda a, b, temperature: sampled_softmax(a, b, b.flip(1), temperature),
    ),
}
LOSSES = WITH_TEMPERATURE | {
    "linear_cross_entropy": (
        lambda a, b, *_, **options: bk.linear_cross_entropy(a, b, torch.arange(len(a), device=a.device), **options),
        lambda a, b, *_: F.cross_entropy(a @ b.T, torch.arange(len(a))),
    )
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("dim", [257, 1000])
def test_wide_rows(target, name, dim):
    op, formula = LOSSES[name]
    assert_matches(
        lambda a, b: op(a, b, 0.2, backend=target.backend),
        lambda a, b: formula(a, b, 0.2),
        list(torch.randn(2, 21, dim) / dim**0.25),
        device=target.device,
    )


@pytest.mark.parametrize("name", WITH_TEMPERATURE)
def test_a_learnt_temperature_that_has_run_away_in_float16(loss_target, name):
    op, formula = WITH_TEMPERATURE[name]
    a, b = torch.randn(2, 40, 32, device=loss_target.device).half()
    temperature = torch.tensor(1e-6, device=loss_target.device).half()
    learnt = op(a.requires_grad_(), b, temperature.requires_grad_(), backend=loss_target.backend)
    assert relative_error(learnt, op(a, b, temperature.item(), backend=loss_target.backend)) < 1e-5
    assert relative_error(learnt, formula(a.cpu().double(), b.cpu().double(), temperature.item())) < 2e-3


@pytest.mark.parametrize("name", WITH_TEMPERATURE)
def test_a_numpy_temperature_is_a_number(target, name):
    op, formula = WITH_TEMPERATURE[name]
    a, b = torch.randn(2, 9, 16)
    loss = op(a.to(target.device), b.to(target.device), np.float32(0.1), backend=target.backend)
    assert relative_error(loss, formula(a, b, 0.1)) < 1e-5


@pytest.mark.parametrize("name", LOSSES)
def test_very_long_queries_stay_finite_in_bfloat16(loss_target, monkeypatch, name):
    monkeypatch.setattr(precision, "has_fast_bfloat16", lambda device: True)
    op, a = LOSSES[name][0], torch.randn(48, 32)
    inputs = [1000 * a, a + 0.5 * torch.randn(48, 32)]
    found = results(
        lambda a, b: op(a, b, 0.07, backend=loss_target.backend), inputs, torch.bfloat16, loss_target.device
    )
    assert all(result.isfinite().all() for result in found)


@pytest.mark.parametrize("name", LOSSES)
def test_bfloat16_is_no_worse_than_the_formula_under_autocast(loss_target, monkeypatch, name):
    monkeypatch.setattr(precision, "has_fast_bfloat16", lambda device: True)
    op, formula = LOSSES[name]

    def errors(function, device, seed):
        torch.manual_seed(seed)
        a = torch.randn(48, 32)
        inputs = [a.bfloat16(), (a + 0.5 * torch.randn(48, 32)).bfloat16()]
        inputs += [torch.tensor(0.07)] * (name in WITH_TEMPERATURE)
        actual = results(torch.autocast(device, torch.bfloat16)(function), inputs, torch.float32, device)
        return list(map(relative_error, actual, results(formula, inputs, torch.float64)))

    def mean_errors(function, device):
        """A few rows decide these gradients, so in any one draw either side may be lucky in its roundings."""
        return torch.tensor([errors(function, device, seed) for seed in range(4)]).mean(0)

    ours = mean_errors(partial(op, backend=loss_target.backend), loss_target.device)
    assert (ours <= 2 * mean_errors(formula, "cpu") + torch.finfo(torch.bfloat16).eps).all()


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("side", [0, 1])
def test_an_inf_or_nan_in_one_row_reaches_the_loss(loss_target, name, value, side):
    op, formula = LOSSES[name]
    inputs = torch.randn(2, 20, 16)
    inputs[side, 7, 3] = value
    assert not formula(*inputs, 0.2).isfinite()
    assert not op(*inputs.to(loss_target.device), 0.2, backend=loss_target.backend).isfinite()


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_an_inf_or_nan_in_a_positive_alone(loss_target, value):
    queries, positives, negatives = torch.randn(3, 20, 16)
    positives[7, 3] = value
    inputs = [x.to(loss_target.device) for x in (queries, positives, negatives)]
    losses = bk.sampled_softmax(*inputs, reduction="none", backend=loss_target.backend)
    expected = sampled_softmax(queries, positives, negatives, reduction="none")
    torch.testing.assert_close(losses.cpu(), expected, equal_nan=True)
