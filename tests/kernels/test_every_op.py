"""Faults that kernel libraries have shipped, tried on each op that has a kernel."""

from functools import partial

import pytest
import torch

import bipcl_kernels as bk
from bipcl_kernels.add_layer_norm.reference import add_layer_norm
from bipcl_kernels.indexed_scores.reference import indexed_scores
from bipcl_kernels.info_nce.reference import info_nce
from bipcl_kernels.intent_fusion.reference import intent_fusion
from bipcl_kernels.linear_cross_entropy.reference import linear_cross_entropy
from bipcl_kernels.nt_xent.reference import nt_xent
from bipcl_kernels.propagate.reference import propagate
from bipcl_kernels.ragged_attention.reference import ragged_attention, written_out
from bipcl_kernels.sampled_softmax.reference import sampled_softmax
from bipcl_kernels.supervised_contrastive.reference import supervised_contrastive
from tests.support.ops import HALVES, assert_matches, relative_error, results

MATRIX = torch.rand(24, 24, generator=torch.Generator().manual_seed(0)).triu() / 6
LABELS = torch.arange(24) ** 2 % 7
ROWS = torch.tensor([3, 0, 3, 23])


def fused_propagate(x, backend):
    return bk.propagate(bk.CsrGraph.from_torch(MATRIX).to(x.device), x, 2, ROWS.to(x.device), backend=backend)


def with_targets(loss):
    return lambda x, weight, **options: loss(x, weight, ROWS.to(x.device), **options)


def with_ids(function, ids):
    return lambda *inputs, **options: function(*inputs, ids.to(inputs[0].device), **options)


def with_offsets(attention):
    return lambda q, k, v, **options: attention(
        q, k, v, torch.tensor([0, 3, 3, 33, 38], device=q.device), 30, **options
    )


def with_lse(attention):
    def joined(*inputs, **options):
        out, lse = with_offsets(attention)(*inputs, **options)
        return torch.cat([out, lse[..., None].to(out.dtype)], -1)

    return joined


def with_affine(norm):
    return lambda x, residual, affine, **options: norm(x, residual, *affine, **options)


OPS = {
    "intent_fusion": (bk.intent_fusion, intent_fusion, [(24, 16), (16, 9), (32, 16)]),
    "info_nce": (bk.info_nce, info_nce, [(2, 24, 16), (2, 24, 16)]),
    "sampled_softmax": (bk.sampled_softmax, sampled_softmax, [(24, 16), (24, 16), (30, 16)]),
    "clip": (partial(bk.info_nce, symmetric=True), partial(info_nce, symmetric=True), [(24, 16), (24, 16)]),
    "nt_xent": (bk.nt_xent, nt_xent, [(24, 16), (24, 16)]),
    "linear_cross_entropy": (
        with_targets(bk.linear_cross_entropy),
        with_targets(linear_cross_entropy),
        [(4, 16), (24, 16)],
    ),
    "supervised_contrastive": (
        with_ids(bk.supervised_contrastive, LABELS),
        with_ids(supervised_contrastive, LABELS),
        [(24, 16)],
    ),
    "indexed_scores": (
        with_ids(bk.indexed_scores, LABELS.view(4, 6)),
        with_ids(indexed_scores, LABELS.view(4, 6)),
        [(4, 16), (9, 16)],
    ),
    "wide rows": (bk.info_nce, info_nce, [(2, 6, 260), (2, 6, 260)]),
    "ragged_attention": (with_offsets(bk.ragged_attention), with_offsets(ragged_attention), [(40, 2, 8)] * 3),
    "attention's lse": (
        with_lse(partial(bk.ragged_attention, return_lse=True)),
        with_lse(written_out),
        [(40, 2, 8)] * 3,
    ),
    "add_layer_norm": (with_affine(bk.add_layer_norm), with_affine(add_layer_norm), [(24, 16), (24, 16), (2, 16)]),
    "propagate": (fused_propagate, lambda x: propagate(MATRIX.to(x), x, 2, ROWS), [(24, 16)]),
}


@pytest.fixture(params=OPS)
def case(request, target):
    """The op, its formula and inputs. Both return one flat tensor, so gradients arrive through `cat`."""

    def flat(function, *inputs, **options):
        outputs = function(*inputs, **options)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return torch.cat([torch.atleast_1d(output) for output in outputs], dim=-1)

    op, formula, shapes = OPS[request.param]
    inputs = [0.5 * torch.randn(shape) for shape in shapes]
    return partial(flat, op, backend=target.backend), partial(flat, formula), inputs


@pytest.mark.parametrize(
    "relayout",
    [
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.stack([x, x], -1)[..., 1],
        lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
        lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    ],
    ids=["transposed", "strided", "sliced", "misaligned"],
)
def test_inputs_of_any_layout(target, case, relayout):
    op, formula, inputs = case
    assert_matches(lambda *xs: op(*map(relayout, xs)), formula, inputs, device=target.device)


def test_gradient_from_a_sum_and_a_shared_residual(target, case):
    op, formula, inputs = case
    assert_matches(
        lambda *xs: op(*xs).sum() + xs[0].sum(),
        lambda *xs: formula(*xs).sum() + xs[0].sum(),
        inputs,
        device=target.device,
    )


def test_backward_twice_overwrites_nothing(target, case):
    op, _, inputs = case
    leaves = [x.to(target.device, copy=True).requires_grad_() for x in inputs]
    output = op(*leaves)
    incoming = torch.randn_like(output)
    watched = [*leaves, output, incoming]
    before = [tensor.detach().clone() for tensor in watched]
    first = [gradient.clone() for gradient in torch.autograd.grad(output, leaves, incoming, retain_graph=True)]
    torch.testing.assert_close(list(torch.autograd.grad(output, leaves, incoming)), first)
    assert all(map(torch.equal, watched, before))


def test_frozen_inputs(target, case):
    op, formula, (*frozen, last) = case
    assert_matches(
        lambda x: op(*(f.to(x) for f in frozen), x),
        lambda x: formula(*(f.to(x) for f in frozen), x),
        [last],
        device=target.device,
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(target, case, mode):
    op, formula, inputs = case
    with mode():
        assert relative_error(op(*(x.to(target.device) for x in inputs)), formula(*inputs)) < 1e-4


def test_first_call_equals_the_second(target, case):
    op, _, inputs = case
    torch.testing.assert_close(*(results(op, inputs, torch.float32, target.device) for _ in range(2)))


@pytest.mark.parametrize("dtype", HALVES)
def test_autocast_with_a_scaler_follows_the_fp32_loss_curve(target, case, dtype):
    op, formula, inputs = case

    def curve(function, mixed):
        parameters = [x.to(target.device, copy=True).requires_grad_() for x in inputs]
        optimizer = torch.optim.SGD(parameters, lr=0.1)
        scaler = torch.amp.GradScaler(target.device, init_scale=256.0, enabled=mixed)
        losses = []
        for _ in range(4):
            with torch.autocast(target.device, dtype, enabled=mixed):
                loss = function(*parameters).float().square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            assert all(parameter.grad.dtype == torch.float32 for parameter in parameters)
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.detach())
        return torch.stack(losses)

    mixed, exact = curve(op, True), curve(formula, False)
    assert mixed[-1] < mixed[0]
    assert relative_error(mixed, exact) < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", HALVES)
def test_output_dtypes_under_autocast(target, dtype):
    x = torch.randn(4, 16, device=target.device)
    with torch.autocast(target.device, dtype):
        h, z = bk.IntentFusion(16, 4, backend=target.backend, device=target.device)(x)
        loss = bk.info_nce(h, x, backend=target.backend)
    assert (h.dtype, z.dtype, loss.dtype) == (dtype, dtype, torch.float32)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
@pytest.mark.parametrize("name", OPS)
def test_runs_on_the_device_of_its_tensors(name):
    op, formula, shapes = OPS[name]
    with torch.cuda.device(0):
        assert_matches(
            partial(op, backend="triton"), formula, [torch.randn(shape) for shape in shapes], device="cuda:1"
        )
