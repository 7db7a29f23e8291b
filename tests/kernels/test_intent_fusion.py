from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bipcl_kernels as bk
from bipcl_kernels.intent_fusion import reference
from tests.support.ops import DTYPES, assert_matches


def make_inputs(leading, dim, intents):
    return (torch.randn(*leading, dim), torch.randn(dim, intents) * 2 / dim**0.5, torch.randn(2 * dim, dim) / dim**0.5)


def check(target, inputs, dtype=torch.float32):
    op = partial(bk.intent_fusion, backend=target.backend)
    assert_matches(op, reference.intent_fusion, inputs, dtype, target.device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("leading", "dim", "intents"),
    [
        ((130,), 64, 256),
        ((70,), 48, 257),
        ((0,), 64, 8),
        ((1,), 64, 1),
        ((70,), 128, 1),
        ((), 5, 3),
        ((2, 3, 4), 1, 7),
        ((20,), 200, 20),
    ],
)
def test_matches_formula(target, dtype, leading, dim, intents):
    check(target, make_inputs(leading, dim, intents), dtype)


def test_widest_rows(target):
    check(target, make_inputs((17,), 256, 17))


@pytest.mark.parametrize("intents", [5, 70])
def test_weight_gradients_over_several_parts_and_chunks(target, intents):
    check(target, make_inputs((600,), 16, intents))


def test_padded_lanes_get_no_weight_when_all_logits_are_very_negative(target):
    x, prototypes, gate_weight = make_inputs((9,), 48, 257)
    x[:, 0], prototypes[0] = 50, -4
    op = partial(bk.intent_fusion, backend=target.backend)
    # The gradients of so large a column cancel to rounding noise in any fp32 form, so it is held constant.
    assert_matches(
        lambda rest: op(torch.cat([x[:, :1].to(rest), rest], 1), prototypes.to(rest), gate_weight.to(rest) / 50),
        lambda rest: reference.intent_fusion(
            torch.cat([x[:, :1].to(rest), rest], 1), prototypes.to(rest), gate_weight.to(rest) / 50
        ),
        [x[:, 1:]],
        device=target.device,
    )


@pytest.mark.parametrize("output", [0, 1])
def test_gradient_through_one_output_alone(target, output):
    x, prototypes, gate_weight = make_inputs((20,), 16, 9)
    assert_matches(
        lambda x, p: bk.intent_fusion(x, p, gate_weight.to(x), backend=target.backend)[output],
        lambda x, p: reference.intent_fusion(x, p, gate_weight.to(x))[output],
        [x, prototypes],
        device=target.device,
    )


@given(st.integers(0, 3000), st.integers(1, 300), st.integers(2, 600))
def test_fallback_on_any_shape(rows, dim, intents):
    torch.manual_seed(rows)
    assert_matches(bk.intent_fusion, reference.intent_fusion, make_inputs((rows,), dim, intents))


def test_layer_uses_its_parameters():
    layer, x = bk.IntentFusion(16, 5), torch.randn(3, 4, 16)
    torch.testing.assert_close(layer(x), reference.intent_fusion(x, layer.prototypes, layer.gate_weight))
