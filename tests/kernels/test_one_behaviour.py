"""What an op gives and what it refuses depend on neither the size nor the route."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import bipcl_kernels as bk
from bipcl_kernels import compat, precision
from bipcl_kernels.info_nce.reference import info_nce
from bipcl_kernels.nt_xent.reference import nt_xent
from bipcl_kernels.ragged_attention import reference as attention_reference
from tests.kernels.test_every_loss import WITH_TEMPERATURE
from tests.kernels.test_every_op import OPS as ALL_OPS
from tests.kernels.test_every_op import with_offsets
from tests.support.ops import assert_matches, moved, relative_error, results

FULL_ROWS = {"offsets": torch.tensor([0, 20, 40]), "max_length": 20}


def written_out(*inputs, **options):
    return attention_reference.written_out(*inputs, **options)[0]


OPS = ALL_OPS | {
    "ragged_attention": (with_offsets(bk.ragged_attention), with_offsets(written_out), [(40, 2, 8)] * 3),
    "full rows": (
        lambda q, k, v, backend: bk.ragged_attention(q, k, v, moved(FULL_ROWS["offsets"], q), 20, backend=backend),
        partial(written_out, **FULL_ROWS),
        [(40, 2, 8)] * 3,
    ),
}


@pytest.fixture(params=OPS)
def case(request, target):
    """The op and its formula, each as a loss that is not linear in the op's results, and inputs."""

    def as_loss(function, *inputs, **options):
        outputs = function(*inputs, **options)
        return sum(x.square().sum() for x in (outputs if isinstance(outputs, tuple) else [outputs]))

    op, formula, shapes = OPS[request.param]
    inputs = [0.5 * torch.randn(shape) for shape in shapes]
    return partial(as_loss, op, backend=target.backend), partial(as_loss, formula), inputs


def test_a_gradient_penalty(target, case):
    def penalty(function, *inputs):
        gradients = torch.autograd.grad(function(*inputs), inputs, create_graph=True)
        return sum(gradient.square().sum() for gradient in gradients)

    op, formula, inputs = case
    assert_matches(partial(penalty, op), partial(penalty, formula), inputs, device=target.device)


@pytest.mark.parametrize("keeps", ["products", "everything"])
def test_selective_checkpointing(target, case, keeps):
    def policy(context, func, *args, **kwargs):
        is_product = func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)
        return CheckpointPolicy.MUST_SAVE if is_product or keeps == "everything" else CheckpointPolicy.PREFER_RECOMPUTE

    op, formula, inputs = case
    op(*(x.to(target.device) for x in inputs))  # The case of `propagate` builds its graph, which is no part of the op.
    contexts = partial(create_selective_checkpoint_contexts, policy)
    assert_matches(
        partial(checkpoint, op, use_reentrant=False, context_fn=contexts), formula, inputs, device=target.device
    )


def test_forward_mode_is_refused(target, case):
    op, _, inputs = case
    first, *rest = (x.to(target.device) for x in inputs)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        op(forward_ad.make_dual(first, torch.ones_like(first)), *rest)


class Wrapper(torch.Tensor):
    """Like the result of a functional collective, it has no address, and unwraps itself when it is used."""

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return func(*args, **kwargs)


class Wrap(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: Wrapper(x.detach()))
    backward = staticmethod(lambda ctx, gradient: gradient)


def test_a_tensor_subclass_without_memory_is_unwrapped(target, case):
    op, formula, inputs = case
    assert_matches(lambda first, *rest: op(Wrap.apply(first), *rest), formula, inputs, device=target.device)


def test_a_sharded_tensor_is_refused_by_name():
    sharded = type("DTensor", (Wrapper,), {"device_mesh": None})(torch.ones(4, 8))
    with pytest.raises(TypeError, match=r"is a DTensor; pass its to_local\(\)"):
        bk.info_nce(sharded, torch.ones(4, 8))


def test_every_op_on_the_stand_ins_for_torchs_private_names(target, case, monkeypatch):
    for name, stand_in in compat.STAND_INS.items():
        monkeypatch.setattr(compat, name, stand_in)
    assert_matches(*case, device=target.device)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_an_ignored_row_may_hold_anything(loss_target, smoothing):
    targets = torch.randint(50, (40,)).where(torch.arange(40) % 3 > 0, -100)
    is_real = targets >= 0

    def op(x, weight):
        x = x + torch.where(moved(is_real, x), 0, torch.nan)[:, None]
        return bk.linear_cross_entropy(
            x, weight, moved(targets, x), label_smoothing=smoothing, backend=loss_target.backend
        )

    def formula(x, weight):
        return F.cross_entropy(x @ weight.T, targets, label_smoothing=smoothing)

    assert_matches(op, formula, [torch.randn(40, 16), torch.randn(50, 16)], device=loss_target.device)


@pytest.mark.parametrize("shape", [(30,), (20, 6)], ids=["shared", "per-query"])
def test_a_negative_that_is_padding_may_hold_anything(loss_target, shape):
    ids, negative_ids = torch.arange(20), torch.where(torch.rand(shape) < 0.3, -1, 99)
    spoilt, log_q = torch.where(negative_ids < 0, torch.nan, 0), torch.randn(shape)

    def op(q, p, n):
        constants = {"positive_ids": ids, "negative_ids": negative_ids, "negative_log_q": log_q + spoilt}
        options = {name: moved(x, q) for name, x in constants.items()}
        return bk.sampled_softmax(q, p, n + moved(spoilt, q)[..., None], **options, backend=loss_target.backend)

    def formula(q, p, n):
        others = ((q[:, None] * n).sum(-1) - log_q).masked_fill(negative_ids < 0, -torch.inf)
        return F.cross_entropy(torch.cat([(q * p).sum(1, keepdim=True), others], 1), 0 * ids)

    assert_matches(op, formula, [*torch.randn(2, 20, 16), torch.randn(*shape, 16)], device=loss_target.device)


@pytest.mark.parametrize("offset", [-12, 60])
def test_a_large_bias_in_bfloat16(loss_target, monkeypatch, offset):
    monkeypatch.setattr(precision, "has_fast_bfloat16", lambda device: True)
    targets = torch.randint(300, (100,))
    assert_matches(
        lambda x, w, b: bk.linear_cross_entropy(x, w, moved(targets, x), linear_bias=b, backend=loss_target.backend),
        lambda x, w, b: F.cross_entropy(F.linear(x, w, b), targets),
        [torch.randn(100, 32), torch.randn(300, 32) / 6, offset + 0.1 * torch.randn(300)],
        torch.bfloat16,
        loss_target.device,
    )


@pytest.mark.parametrize("name", ["info_nce", "clip", "nt_xent"])
def test_equal_rows_tie_in_bfloat16(loss_target, monkeypatch, name):
    monkeypatch.setattr(precision, "has_fast_bfloat16", lambda device: True)
    rows = torch.randn(64).bfloat16().expand(100, 64).to(loss_target.device)
    loss = WITH_TEMPERATURE[name][0](rows, rows, 0.01, backend=loss_target.backend)
    assert loss.item() == pytest.approx(torch.tensor(199.0 if name == "nt_xent" else 100.0).log().item(), rel=2e-3)


@pytest.mark.parametrize("temperature", [1e-6, 1e-8])
@pytest.mark.parametrize("name", WITH_TEMPERATURE)
def test_a_vanishing_temperature_has_the_formulas_gradient(loss_target, name, temperature):
    op, formula = WITH_TEMPERATURE[name]
    ours = partial(op, temperature=temperature, backend=loss_target.backend)
    inputs = list(torch.randn(2, 70, 32))
    assert_matches(ours, partial(formula, temperature=temperature), inputs, device=loss_target.device)


@pytest.mark.parametrize(
    ("op", "formula", "n_rows", "temperature"), [(bk.nt_xent, nt_xent, 512, 1e-8), (bk.info_nce, info_nce, 1500, 1e-6)]
)
def test_the_same_at_a_size_that_people_use(op, formula, n_rows, temperature):
    inputs = list(torch.randn(2, n_rows, 64))
    actual, expected = (results(partial(f, temperature=temperature), inputs, torch.float32) for f in (op, formula))
    assert max(map(relative_error, actual, expected)) < 2e-2  # A near tie decides some rows' gradients.
    assert (actual[1] - expected[1]).abs().median() <= 1e-5 * expected[1].abs().median()


def test_torchs_own_arguments_are_taken():
    x, weight, targets = torch.randn(5, 8), torch.randn(200, 8), torch.tensor([0, 199, 156, 3, 7], dtype=torch.uint8)
    loss = bk.linear_cross_entropy(x, weight, targets, weight=None, options=None, ignore_index=None)
    torch.testing.assert_close(loss, F.cross_entropy(x @ weight.T, targets.long()))
    assert bk.LinearCrossEntropyLoss(8, 200, weight=None, options=None)(x, targets).isfinite()
