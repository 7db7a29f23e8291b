import importlib
import itertools
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bipcl_kernels as bk
from bipcl_kernels.ragged_attention import fallback, reference
from tests.support.ops import DTYPES, Target, assert_matches, relative_error, results


def offsets_of(lengths):
    return torch.tensor([0, *lengths]).cumsum(0)


def one_by_one(q, k, v, offsets, causal):
    """Each sequence on its own, with no padding."""
    parts = []
    for start, stop in itertools.pairwise(offsets):
        scores = torch.einsum("ihe,jhe->hij", q[start:stop], k[start:stop]) / q.shape[2] ** 0.5
        if causal:
            scores = scores + torch.full_like(scores, -torch.inf).triu(1)
        parts.append(torch.einsum("hij,jhe->ihe", scores.softmax(2), v[start:stop]))
    return torch.cat([*parts, 0 * (q + k + v)[offsets[-1] :]])


def check(target, lengths, heads, e, causal, dtype=torch.float32, filler=0, spread=1.0):
    offsets, longest = offsets_of(lengths), max(lengths, default=0)
    q, k, v = torch.randn(3, sum(lengths) + filler, heads, e)
    assert_matches(
        lambda *qkv: bk.ragged_attention(
            *qkv, offsets.to(target.device), longest, causal=causal, backend=target.backend
        ),
        partial(one_by_one, offsets=offsets, causal=causal),
        [spread * q, k, v],
        dtype,
        target.device,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("lengths", "heads", "e"),
    [([3, 1, 0, 20, 7, 7, 0, 2, 19, 11], 2, 16), ([70, 2, 33, 0, 130], 1, 8), ([40, 40], 3, 48), ([1, 2], 1, 64)],
    ids=["short", "mixed", "equal", "three tokens"],
)
def test_matches_each_sequence_alone(target, dtype, causal, lengths, heads, e):
    check(target, lengths, heads, e, causal, dtype)


def test_one_token_gets_its_own_value(target):
    q, k, v = torch.randn(3, 1, 2, 8, device=target.device)
    torch.testing.assert_close(bk.ragged_attention(q, k, v, offsets_of([1]).to(q.device), 1, backend=target.backend), v)


def test_the_longest_sequence(target):
    check(target, [512, 3], 1, 8, causal=True)


@pytest.mark.parametrize(("lengths", "filler"), [([], 0), ([], 5), ([0, 0], 3), ([4, 30], 70)])
def test_filler_and_no_sequences(target, lengths, filler):
    check(target, lengths, 2, 8, causal=False, filler=filler)


@pytest.mark.parametrize("causal", [False, True])
def test_filler_may_hold_anything(target, causal):
    offsets = offsets_of([5, 30]).to(target.device)
    op = partial(bk.ragged_attention, offsets=offsets, max_length=30, causal=causal, backend=target.backend)
    inputs = torch.randn(3, 40, 2, 8)
    clean = results(op, inputs, torch.float32, target.device)
    inputs[:, 35:] = torch.nan
    torch.testing.assert_close(results(op, inputs, torch.float32, target.device), clean)
    assert not any(result[35:].any() for result in clean)


@pytest.mark.parametrize("causal", [False, True])
def test_huge_scores(target, causal):
    check(target, [9, 1, 40, 4], 2, 8, causal, spread=60)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("token", [2, 20], ids=["short", "long"])
@pytest.mark.filterwarnings("ignore:All-NaN")
def test_an_inf_or_nan_reaches_its_sequence(target, value, which, token):
    inputs, offsets = torch.rand(3, 45, 1, 8, device=target.device), offsets_of([5, 40]).to(target.device)
    inputs[which, token, 0, 3] = value
    assert not bk.ragged_attention(*inputs, offsets, 40, backend=target.backend)[token].isfinite().all()


@pytest.mark.parametrize("e", [3, 16])
def test_slices_of_one_projection_and_int32_offsets(target, e):
    offsets = offsets_of([5, 30, 2]).int()
    assert_matches(
        lambda qkv: bk.ragged_attention(*qkv.unbind(1), offsets.to(qkv.device), 30, backend=target.backend),
        lambda qkv: one_by_one(*qkv.unbind(1), offsets, False),
        [torch.randn(37, 3, 2, e)],
        device=target.device,
    )


@pytest.mark.parametrize("causal", [False, True])
def test_the_formula(causal):
    inputs, offsets = torch.randn(3, 30, 2, 4).double(), offsets_of([5, 0, 20, 1])
    formula = partial(reference.ragged_attention, offsets=offsets, max_length=22, causal=causal)
    expected = results(partial(one_by_one, offsets=offsets, causal=causal), inputs, torch.float64)
    assert max(map(relative_error, results(formula, inputs, torch.float64), expected)) < 1e-12


@given(st.lists(st.integers(0, 90), max_size=12), st.integers(1, 4), st.integers(1, 20), st.booleans())
def test_fallback_on_any_lengths(lengths, heads, e, causal):
    torch.manual_seed(e)
    check(Target("cpu", "torch"), [*lengths, 2], heads, e, causal, filler=e % 3)


def test_unequal_lengths_that_add_up_like_equal_ones(target):
    check(target, [25, 15], 2, 8, causal=False)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_gpus_fallback(monkeypatch, compiled):
    op = importlib.import_module("bipcl_kernels.ragged_attention")
    monkeypatch.setattr(op, "fallback_plan", lambda inputs, options, request: fallback.PaddedPlan(options))
    if compiled:
        monkeypatch.setattr(
            bk, "ragged_attention", torch.compile(bk.ragged_attention, fullgraph=True, backend="aot_eager")
        )
    check(Target("cpu", "torch"), [5, 0, 30, 2], 2, 8, causal=False, filler=3)
