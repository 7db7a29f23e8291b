"""`backend=None` trusts only kernels that work on this machine. Here the interpreter is the GPU, and is sabotaged."""

import importlib
import warnings
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import bipcl_kernels as bk
from bipcl import Recommender
from bipcl.models import layout
from bipcl_kernels import backends, trial
from bipcl_kernels.perturb.reference import perturb
from tests.kernels.test_every_op import OPS as TRAINED_OPS
from tests.support.logs import as_events, ring_walks
from tests.support.ops import DTYPES, assert_matches, forget_plans, poison_fresh_memory, results

pytestmark = pytest.mark.interpreter
triton = pytest.importorskip("triton", reason="needs triton")
launch = importlib.import_module("bipcl_kernels.launch")
hop_kernel = importlib.import_module("bipcl_kernels.propagate.kernel")

STREAMED_ROWS = trial.STREAMED_ROWS
NOISE = torch.randn(2, 24, 16, generator=torch.Generator().manual_seed(0))
OPS = TRAINED_OPS | {
    "perturb": (partial(bk.perturb, noise=NOISE), lambda x: perturb(x, 0.1, NOISE.to(x)), [(24, 16)]),
}
KERNELS = [
    *(("intent_fusion", name) for name in ("fusion_forward", "fusion_backward_rows", "fusion_backward_weights")),
    *(("info_nce", name) for name in ("contrast_prepare", "softmax_forward", "contrast_gradients")),
    *(("linear_cross_entropy", name) for name in ("classes_prepare", "classes_gradients")),
    *(("wide rows", name) for name in ("block_forward", "block_backward")),
    *((op, "softmax_backward") for op in ("clip", "nt_xent", "sampled_softmax", "linear_cross_entropy")),
    *(("ragged_attention", name) for name in ("attention_forward", "attention_backward")),
    *(("add_layer_norm", name) for name in ("norm_forward", "norm_backward")),
    ("propagate", "hop_rows"),
    ("perturb", "perturb_rows"),
    *(("indexed_scores", name) for name in ("score_pairs", "hop_segments")),
]


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """CPU tensors go the GPU's way. The list receives every launch, and its `sabotage` may change one first."""

    class Launches(list):
        def sabotage(self, launch):
            pass

    def interpret(self, tensors, original=launch.Launcher._interpret):
        for one in self.launches:
            seen.append(one)
            seen.sabotage(one)
        original(self, tensors)

    seen = Launches()
    poison_fresh_memory(monkeypatch)  # Reused memory may hold the right values already, which would hide a sabotage.
    monkeypatch.setattr(backends, "on_gpu", lambda x: True)
    monkeypatch.setattr(trial, "failures", {})
    monkeypatch.setattr(launch.Launcher, "_interpret", interpret)
    monkeypatch.setattr(hop_kernel, "PROGRAMS_PER_PROCESSOR", 2)
    for module in (hop_kernel, importlib.import_module("bipcl_kernels.propagate.segments")):
        monkeypatch.setattr(module, "_launcher", module._launcher.__wrapped__)  # A cached one may be sabotaged.
    return seen


def make_case(name, backend=None):
    op, formula, shapes = OPS[name]
    return partial(op, backend=backend), formula, [0.5 * torch.randn(shape) for shape in shapes]


def with_warnings(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        work()
    return [str(warning.message) for warning in caught if "trial" in str(warning.message)]


def make_wrong(launches, kernel_name, factor=1.2):
    def sabotage(one):
        if one.kernel.__name__ == kernel_name and not hasattr(one, "is_sabotaged"):
            one.is_sabotaged, one.kernel = True, Scaled(one.kernel, factor)

    launches.sabotage = sabotage


class Scaled:
    """A kernel whose every store is off by a factor."""

    def __init__(self, kernel, factor):
        self.factor = factor
        self.kernel, self.__name__ = kernel, kernel.__name__

    def __getitem__(self, grid):
        def run(*arguments, **options):
            floats = [x for x in arguments if isinstance(x, torch.Tensor) and x.is_floating_point()]
            before = [x.clone() for x in floats]
            self.kernel[grid](*arguments, **options)
            for x, old in zip(floats, before, strict=True):
                x.data.copy_(torch.where(x != old, self.factor * x, x))

        return run


@pytest.mark.parametrize(("name", "kernel_name"), KERNELS)
def test_a_wrong_kernel_gives_way_to_the_fallback_with_one_warning(launches, name, kernel_name):
    make_wrong(launches, kernel_name)
    op, formula, inputs = make_case(name)
    (message,) = with_warnings(lambda: assert_matches(op, formula, inputs))
    assert "differs from the formula" in message

    forget_plans(), launches.clear()
    assert with_warnings(lambda: assert_matches(op, formula, inputs)) == [] and launches == []
    with pytest.raises(AssertionError, match="is off by"):  # A named backend runs, right or wrong.
        assert_matches(*make_case(name, "triton"))


@pytest.mark.parametrize(
    "error",
    [RuntimeError("Failed to find C compiler"), triton.OutOfResources(896, 512, "tensor memory")],
    ids=["no compiler", "tensor memory"],
)
def test_kernels_that_cannot_build_give_one_warning_for_all_ops(launches, error):
    def fail(one):
        raise error

    launches.sabotage = fail
    (message,) = with_warnings(lambda: [assert_matches(*make_case(name)) for name in OPS])
    assert str(error) in message
    op, _, inputs = make_case("info_nce", "triton")
    with pytest.raises(type(error)):
        op(*inputs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPS)
def test_right_kernels_pass_and_the_trial_runs_the_binaries_that_the_call_runs(launches, name, dtype):
    op, _, inputs = make_case(name)
    results(op, inputs, dtype)
    tried_and_run = launches.copy()
    forget_plans(), launches.clear()
    results(op, inputs, dtype)
    tried = tried_and_run[: -len(launches)]
    assert launches and {one.variant for one in tried} >= {one.variant for one in launches}


@pytest.mark.parametrize(
    "call",
    [
        lambda x, ids: bk.info_nce(x, x, 0.01, negatives=x, ids=ids, negative_ids=ids.int(), valid=ids > 1),
        lambda x, ids: bk.info_nce(x, x, negatives=x[:, None], in_batch=False, reduction="none"),
        lambda x, ids: bk.info_nce(x, x, x.sum().exp(), symmetric=True, valid=ids > 1, reduction="none"),
        lambda x, ids: bk.nt_xent(x, x.detach(), ids=ids, reduction="sum"),
        lambda x, ids: bk.sampled_softmax(
            x, x, x, positive_ids=ids, negative_ids=ids, negative_log_q=ids / 9, valid=ids > 1
        ),
        lambda x, ids: bk.sampled_softmax(x, x, x[:, None], positive_ids=ids, negative_ids=ids[:, None]),
        lambda x, ids: bk.linear_cross_entropy(x, x, ids, linear_bias=x[:, 0], ignore_index=0, label_smoothing=0.1),
        lambda x, ids: bk.intent_fusion(x, x[:1].T, x[:4])[0],
        lambda x, ids: bk.add_layer_norm(x, x, x[0].float(), dropout=0.1)[0],
        lambda x, ids: bk.ragged_attention(*[x[:, None]] * 3, ids[::5].int(), 99, causal=True),
        lambda x, ids: bk.ragged_attention(*[x[:, None]] * 3, ids[::5], 9, dropout=0.5, return_lse=True)[1],
    ],
)
def test_options_are_tried_too(launches, call):
    x = torch.randn(16, 2).bfloat16().requires_grad_()
    call(x, torch.arange(16)).sum().backward()
    variants = [one.variant for one in launches]
    assert variants and variants[: len(variants) // 2] == variants[len(variants) // 2 :]


@pytest.mark.parametrize("kernel_name", [None, "topk_specials", "topk_group_maxima", "topk_rescore"])
def test_top_k_is_tried(launches, monkeypatch, kernel_name):
    monkeypatch.setattr(importlib.import_module("bipcl_kernels.topk_scores"), "MIN_KERNEL_SCORES", 0)
    make_wrong(launches, kernel_name, factor=-1.2)
    queries, items, pairs = torch.randn(5, 16), torch.randn(300, 16), (torch.arange(5), torch.arange(5))
    add, found = (*pairs, torch.full((5,), 9.0)), []
    messages = with_warnings(lambda: found.extend(bk.topk_scores(queries, items, 3, add=add)))
    assert len(messages) == (kernel_name is not None) and launches
    torch.testing.assert_close(found, bk.topk_scores(queries, items, 3, add=add, backend="torch"))


def test_half_precision_hops_are_tried(launches):
    make_wrong(launches, "hop_segments")
    (message,) = with_warnings(lambda: assert_matches(*make_case("propagate"), torch.bfloat16))
    assert "differs from the formula" in message


def test_the_trial_leaves_the_callers_state_alone():
    x = torch.randn(8, 16, requires_grad=True)
    random_state = torch.get_rng_state()
    with torch.autocast("cpu"):
        checkpoint(bk.info_nce, x, x, use_reentrant=False).backward()
    with torch.inference_mode():
        bk.info_nce(x, x)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert list(trial.failures.values()) == [None, None]


def test_a_first_call_during_a_capture_takes_the_fallback_but_not_for_good(launches, monkeypatch):
    with monkeypatch.context() as patch:
        for module in ("op", "trial"):
            patch.setattr(f"bipcl_kernels.{module}.is_capturing", lambda x: True)
        (message,) = with_warnings(lambda: assert_matches(*make_case("info_nce")))
    assert "call it once before the capture" in message and launches == []
    assert with_warnings(lambda: assert_matches(*make_case("info_nce"))) == [] and launches


@pytest.mark.parametrize("name", ["sampled_softmax", "intent_fusion"])
def test_the_trials_loops_are_cut_into_parts_that_outlast_their_pipelines(launches, monkeypatch, name):
    monkeypatch.setattr(trial, "STREAMED_ROWS", STREAMED_ROWS)
    monkeypatch.setattr("bipcl_kernels.tiles.processor_count", lambda device: 132)
    assert_matches(*make_case(name), torch.bfloat16)
    tried = [
        (one, dict(zip(one.kernel.arg_names, one.arguments, strict=True))) for one in launches[: len(launches) // 2]
    ]
    loops = [
        (one.grid[1], arguments["steps"] - arguments["STAGES"]) for one, arguments in tried if "steps" in arguments
    ]
    assert loops and all(parts > 1 and steady_steps > 0 for parts, steady_steps in loops)


def test_a_default_fit_builds_few_binaries(launches, monkeypatch):
    monkeypatch.setattr(layout, "needs_static_shapes", lambda x: True)
    monkeypatch.setattr(importlib.import_module("bipcl_kernels.topk_scores"), "MIN_KERNEL_SCORES", 0)
    monkeypatch.setattr(trial, "_cause_of_failure", lambda *_: None)
    # A GPU takes bf16. The other settings only make the run short.
    model = Recommender(precision="bfloat16", max_steps=1, batch_size=40, links=4, own_row=0, refit=False)
    model.fit(as_events(ring_walks(30, 200)))
    assert len({one.variant for one in launches}) == 20
