import importlib
from functools import partial

import pytest
import torch

import bipcl_kernels as bk
from bipcl_kernels.add_layer_norm import reference
from tests.support.ops import DTYPES, HALVES, assert_matches


def make_inputs(*shape, bias=True):
    return [torch.randn(shape), 3 + torch.randn(shape), *torch.randn(1 + bias, shape[-1])]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "bias"), [((70, 48), True), ((2, 3, 1000), False), ((5,), True), ((0, 8), True)])
def test_matches_formula(target, dtype, shape, bias):
    op = partial(bk.add_layer_norm, backend=target.backend)
    assert_matches(op, reference.add_layer_norm, make_inputs(*shape, bias=bias), dtype, target.device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("output", [0, 1])
def test_dropout_under_a_known_draw(target, monkeypatch, dtype, output):
    draws = torch.randint(256, (600, 16), dtype=torch.uint8)
    monkeypatch.setattr(
        importlib.import_module("bipcl_kernels.add_layer_norm"), "draw_bytes", lambda x, shape: draws.to(x.device)
    )

    def one_output(function, *inputs, **options):
        return function(*inputs, **options)[output] + 0 * inputs[2] + 0 * inputs[3]

    assert_matches(
        partial(one_output, bk.add_layer_norm, dropout=0.25, backend=target.backend),
        lambda *xs: one_output(reference.add_layer_norm, *xs, factors=(draws >= 64).to(xs[0]) / 0.75),
        make_inputs(600, 16),
        dtype,
        target.device,
    )


@pytest.mark.parametrize("rate", [0.3, 1.0])
def test_the_layer_drops_its_share_in_training_only_and_follows_the_seed(target, rate):
    layer = bk.AddLayerNorm(201, rate, backend=target.backend, device=target.device)
    ones = torch.ones(301, 201, device=target.device)
    totals = [torch.manual_seed(seed) and layer(ones, 0 * ones)[1] for seed in (1, 1, 2)]
    assert (totals[0] == 0).float().mean().item() == pytest.approx(rate, abs=0.01)
    assert totals[0].mean().item() == pytest.approx(float(rate < 1), abs=0.02)
    assert torch.equal(totals[0], totals[1]) and torch.equal(totals[0], totals[2]) == (rate == 1)
    assert torch.equal(layer.eval()(ones, ones)[1], 2 * ones)


def test_fp32_weights_and_residual_under_autocast(target):
    norm, layer = torch.nn.LayerNorm(16), bk.AddLayerNorm(16, backend=target.backend, device=target.device)
    torch.nn.init.normal_(norm.weight)
    layer.load_state_dict(norm.state_dict())
    x, residual = torch.randn(9, 16).bfloat16(), torch.randn(9, 16)
    with torch.autocast(target.device, torch.bfloat16):
        wide, _ = layer(x.to(target.device), residual.to(target.device))
        narrow, _ = layer(x.to(target.device), x.to(target.device))
    torch.testing.assert_close(wide.cpu(), norm(x + residual))
    narrow.float().square().sum().backward()
    assert (narrow.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)


def test_rows_far_from_zero_and_constant_rows(target):
    x, residual, weight, bias = make_inputs(6, 48)
    x[0], residual[0] = 0, 0
    op = partial(bk.add_layer_norm, backend=target.backend)
    assert_matches(
        op,
        reference.add_layer_norm,
        [x, 100 * residual.sign() + 200 * residual.abs().sign(), weight, bias],
        device=target.device,
    )


def test_the_inputs_may_be_changed_in_place_afterwards(target):
    x, residual, weight, _ = (x.to(target.device).requires_grad_() for x in make_inputs(4, 8))
    branch = 2 * x
    normed, _ = bk.add_layer_norm(branch, residual, weight, backend=target.backend)
    branch.zero_()
    grad_x, grad_residual = torch.autograd.grad(normed.square().sum(), [x, residual])
    torch.testing.assert_close(grad_x, 2 * grad_residual)


@pytest.mark.parametrize("dtype", HALVES)
def test_the_weights_gradients_are_summed_in_fp32(target, dtype):
    layer, x = bk.AddLayerNorm(8, backend=target.backend, device=target.device), torch.randn(2500, 8)
    normed, _ = layer(*[x.to(target.device, dtype)] * 2)
    normed.backward(torch.ones_like(normed))
    assert layer.bias.grad.tolist() == [2500] * 8


def test_compiled_dropout_drops_its_share():
    ones = torch.ones(400, 64)
    _, total = torch.compile(bk.AddLayerNorm(64, 0.25), fullgraph=True)(ones, 0 * ones)
    assert (total == 0).float().mean(0).tolist() == pytest.approx([0.25] * 64, abs=0.1)
