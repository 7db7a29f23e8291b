from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import bipcl_kernels as bk
from bipcl_kernels.nt_xent import reference
from tests.support.ops import DTYPES, assert_matches, moved


def simclr(a, b, temperature=0.5, reduction="mean"):
    """As it is usually written."""
    views = F.normalize(torch.cat([a, b]))
    logits = (views @ views.T / temperature).masked_fill(torch.eye(len(views), dtype=torch.bool), -torch.inf)
    return F.cross_entropy(logits, torch.arange(len(views)).roll(len(a)), reduction=reduction)


def make_views(*shape):
    a = torch.randn(shape)
    return [a, a + 2 * torch.randn(shape)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(70, 48), (1, 5), (9, 300)])
def test_matches_simclr(loss_target, dtype, shape):
    op = partial(bk.nt_xent, backend=loss_target.backend)
    assert_matches(op, simclr, make_views(*shape), dtype, loss_target.device)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("temperature", [0.3, 0.01])
def test_reductions_with_a_learnt_temperature(loss_target, reduction, temperature):
    assert_matches(
        partial(bk.nt_xent, reduction=reduction, backend=loss_target.backend),
        partial(simclr, reduction=reduction),
        [*make_views(37, 16), torch.tensor(temperature)],
        device=loss_target.device,
    )


@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.parametrize("temperature", [0.3, 0.02])
def test_groups_ids_and_padding_that_holds_anything(loss_target, with_ids, temperature):
    ids, valid = torch.randint(20, (55,)) if with_ids else None, torch.rand(2, 55) < 0.7

    def op(a, b):
        a = a.where(moved(valid, a)[..., None], torch.nan)
        return bk.nt_xent(a, b, temperature, ids=moved(ids, a), valid=moved(valid, a), backend=loss_target.backend)

    formula = partial(reference.nt_xent, temperature=temperature, valid=valid, ids=ids)
    assert_matches(op, formula, make_views(2, 55, 16), device=loss_target.device)


@given(st.integers(1, 700), st.integers(2, 200), st.sampled_from([0.02, 0.5]))
def test_fallback_on_any_shape(rows, dim, temperature):
    torch.manual_seed(rows)
    inputs = list(torch.randn(2, rows, dim))
    assert_matches(partial(bk.nt_xent, temperature=temperature), partial(simclr, temperature=temperature), inputs)


def test_the_layer_learns_its_temperature():
    layer, (a, b) = bk.NTXentLoss(0.3, learnable=True), make_views(20, 8)
    torch.testing.assert_close(layer(a, b), simclr(a, b, 0.3))
    layer(a, a).backward()
    assert layer.log_temperature.grad > 0
