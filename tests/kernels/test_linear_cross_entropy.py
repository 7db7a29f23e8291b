import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import bipcl_kernels as bk
from tests.support.ops import DTYPES, Target, assert_matches, results


def make_inputs(leading, classes, dim, bias=True):
    return [torch.randn(*leading, dim), torch.randn(classes, dim) / dim**0.5, *[torch.randn(classes)] * bias]


def ours(loss_target, targets, **options):
    def op(x, weight, bias=None):
        return bk.linear_cross_entropy(
            x, weight, targets.to(x.device), linear_bias=bias, backend=loss_target.backend, **options
        )

    return op


def torchs(targets, **options):
    def formula(x, weight, bias=None):
        loss = F.cross_entropy(F.linear(x.reshape(-1, x.shape[-1]), weight, bias), targets.flatten().long(), **options)
        return loss.view(targets.shape) if options.get("reduction") == "none" else loss

    return formula


def check(loss_target, inputs, targets, dtype=torch.float32, **options):
    assert_matches(ours(loss_target, targets, **options), torchs(targets, **options), inputs, dtype, loss_target.device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("leading", "classes", "dim", "bias"),
    [((70,), 257, 48, True), ((3, 7), 20, 64, False), ((), 9, 5, True), ((4,), 1, 3, False), ((9,), 33, 300, True)],
)
def test_matches_torch(loss_target, dtype, leading, classes, dim, bias):
    check(loss_target, make_inputs(leading, classes, dim, bias), torch.randint(classes, leading), dtype)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("ignore_index", "smoothing"), [(-100, 0.0), (0, 0.2)])
def test_padding_and_smoothing(loss_target, reduction, ignore_index, smoothing):
    targets = torch.randint(130, (3, 25), dtype=torch.int32).where(torch.rand(3, 25) < 0.6, ignore_index)
    options = {"reduction": reduction, "ignore_index": ignore_index, "label_smoothing": smoothing}
    check(loss_target, make_inputs((3, 25), 130, 16), targets, **options)


@pytest.mark.parametrize(("rows", "classes"), [(5, 1100), (1100, 5)])
def test_long_loops_are_cut_into_parts(loss_target, rows, classes):
    check(loss_target, make_inputs((rows,), classes, 16), torch.randint(classes, (rows,)))


def test_large_logits(loss_target):
    x, weight, bias = make_inputs((40,), 150, 16)
    check(loss_target, [50 * x, weight, bias], torch.randint(150, (40,)))


def test_classes_that_a_bias_rules_out(loss_target):
    x, weight, bias = make_inputs((20,), 150, 16)
    bias[10:] = -torch.inf
    check(loss_target, [x, weight, bias], torch.randint(10, (20,)))


@pytest.mark.parametrize("trained", range(3))
def test_one_input_is_trained(loss_target, trained):
    inputs, targets = make_inputs((20,), 70, 16), torch.randint(70, (20,))

    def with_one(function):
        return lambda leaf: function(*(leaf if place == trained else x.to(leaf) for place, x in enumerate(inputs)))

    op, formula = with_one(ours(loss_target, targets)), with_one(torchs(targets))
    assert_matches(op, formula, [inputs[trained]], device=loss_target.device)


@pytest.mark.parametrize("rows", [0, 6])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_no_target_gives_what_torch_gives(loss_target, rows, reduction):
    inputs, targets = make_inputs((rows,), 9, 16), torch.full((rows,), -100)
    actual = results(ours(loss_target, targets, reduction=reduction), inputs, torch.float32, loss_target.device)
    expected = results(torchs(targets, reduction=reduction), inputs, torch.float32)
    torch.testing.assert_close(actual, expected, equal_nan=True, check_device=False)


@pytest.mark.parametrize("wrong", [-1, 9])
def test_a_target_out_of_range_is_refused(loss_target, wrong):
    if loss_target.device == "cuda":
        pytest.skip("a device-side assertion ends the process, as torch's own does")
    with pytest.raises(IndexError, match=rf"target must lie in \[0, 9\) or equal ignore_index \(-100\), got {wrong}"):
        ours(loss_target, torch.tensor([3, -100, wrong]))(*make_inputs((3,), 9, 16))


@given(st.integers(1, 900), st.integers(2, 3000), st.integers(1, 100))
def test_fallback_on_any_shape(rows, classes, dim):
    torch.manual_seed(rows)
    check(Target("cpu", None), make_inputs((rows,), classes, dim), torch.randint(classes, (rows,)))


def test_the_layer_takes_the_weights_of_a_linear():
    linear, x, targets = torch.nn.Linear(8, 30), torch.randn(2, 5, 8), torch.randint(30, (2, 5))
    layer = bk.LinearCrossEntropyLoss(8, 30, bias=True, label_smoothing=0.1)
    layer.linear.load_state_dict(linear.state_dict())
    torch.testing.assert_close(layer(x, targets), F.cross_entropy(linear(x).mT, targets, label_smoothing=0.1))
