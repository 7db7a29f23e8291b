"""Tensors of more than 2³¹ elements. Only their last rows are touched; on the CPU the rest stays virtual."""

import contextlib

import pytest
import torch

import bipcl_kernels as bk
from bipcl_kernels.info_nce.reference import info_nce
from bipcl_kernels.intent_fusion.reference import intent_fusion
from bipcl_kernels.ragged_attention.reference import ragged_attention
from tests.support.ops import relative_error

ROWS, DIM, TAIL = 2**25 + 64, 64, 16


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.interpreter), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request, monkeypatch):
    programs = contextlib.nullcontext()
    if request.param == "cpu":
        from tests.support.interpreter import only_last_program

        programs = only_last_program(monkeypatch, skip=["fusion_backward_weights"])
    elif torch.cuda.mem_get_info()[0] < 64 << 30:
        pytest.skip("needs 64 GiB of GPU memory")
    with programs:
        yield request.param
    torch.cuda.empty_cache()


def ending_in(tail, device):
    huge = torch.empty(ROWS, DIM, dtype=torch.float16, device=device)
    huge[-TAIL:] = tail
    return huge


def test_intent_fusion(device):
    x, incoming = torch.randn(2, TAIL, DIM).half()
    weights = [(torch.randn(shape) / 8).half() for shape in [(DIM, 16), (2 * DIM, DIM)]]
    huge = ending_in(x, device).requires_grad_()
    h, _ = bk.intent_fusion(huge, *(weight.to(device) for weight in weights), backend="triton")
    (gradient,) = torch.autograd.grad(h, huge, ending_in(incoming, device))
    x = x.double().requires_grad_()
    expected, _ = intent_fusion(x, *(weight.double() for weight in weights))
    assert relative_error(h[-TAIL:], expected) < 2e-3
    assert relative_error(gradient[-TAIL:], torch.autograd.grad(expected, x, incoming.double())[0]) < 2e-3


def test_info_nce(device):
    a, b = torch.randn(2, TAIL, DIM).half()
    huge = [ending_in(x, device).view(-1, TAIL, DIM).requires_grad_() for x in (a, b)]
    losses = bk.info_nce(*huge, backend="triton")
    gradients = torch.autograd.grad(losses.sum(), huge)
    exact = [x.double().requires_grad_() for x in (a, b)]
    expected = info_nce(*exact)
    assert relative_error(losses[-1], expected) < 2e-3
    for gradient, expected_gradient in zip(gradients, torch.autograd.grad(expected, exact), strict=True):
        assert relative_error(gradient[-1], expected_gradient) < 2e-3


@pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.interpreter), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_propagate(where):
    tail = torch.randn(TAIL, DIM).half()
    matrix = torch.sparse_coo_tensor([[0], [ROWS - 1]], [2.0], (1, ROWS), check_invariants=True)
    result = bk.propagate(bk.CsrGraph.from_torch(matrix).to(where), ending_in(tail, where), 1, backend="triton")
    assert torch.equal(result[0].cpu(), 2 * tail[-1])


def test_add_layer_norm(device):
    x, weight = torch.randn(TAIL, DIM).half(), torch.randn(DIM)
    huge = ending_in(x, device)
    normed, _ = bk.add_layer_norm(huge, huge, weight.to(device), backend="triton")
    assert relative_error(normed[-TAIL:], torch.nn.functional.layer_norm(2 * x.float(), (DIM,), weight)) < 2e-3


def test_ragged_attention(device):
    x = torch.randn(TAIL, DIM).half()
    huge = ending_in(x, device)[:, None]
    # The last tile holds the sequence and tokens before it, which are sequences of their own and must be finite.
    offsets = torch.cat([torch.arange(ROWS - TAIL + 1), torch.tensor([ROWS])]).to(device)
    huge[-64:-TAIL] = 0
    out = bk.ragged_attention(huge, huge, huge, offsets, TAIL, backend="triton")
    expected = ragged_attention(*[x.double()[:, None]] * 3, torch.tensor([0, TAIL]), TAIL)
    assert relative_error(out[-TAIL:], expected) < 2e-3
