"""`ragged_attention` with dropout, and with its log-sum-exps."""

import importlib
import itertools
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import bipcl_kernels as bk
from bipcl_kernels.ragged_attention import dense, fallback
from tests.kernels.test_ragged_attention import offsets_of
from tests.support.ops import DTYPES, Target, assert_matches, results

MODULE = importlib.import_module("bipcl_kernels.ragged_attention")
LENGTHS = {
    "short": [3, 1, 0, 9, 7, 2],
    "short and long": [3, 1, 5, 20, 7, 7, 0, 2, 19, 70],
    "long": [70, 2, 33, 0, 40, 37],
    "equal": [20, 20, 20],
}


def one_by_one(q, k, v, offsets, causal, factors):
    outs, lses = [], []
    for start, stop in itertools.pairwise(offsets):
        scores = torch.einsum("ihe,jhe->ihj", q[start:stop], k[start:stop]) / q.shape[2] ** 0.5
        if causal:
            scores = scores + torch.full([stop - start] * 2, -torch.inf).triu(1)[:, None].to(q)
        weights = scores.softmax(2) * factors[start:stop, :, : stop - start].to(q)
        outs.append(torch.einsum("ihj,jhe->ihe", weights, v[start:stop]))
        lses.append(scores.logsumexp(2))
    filler = 0 * (q + k + v)[offsets[-1] :]
    return torch.cat([*outs, filler]), torch.cat([*lses, filler[..., 0]])


@pytest.fixture
def check(monkeypatch):
    def check(target, lengths, causal, dropout, used=(0, 1), dtype=torch.float32, filler=0, spread=1.0, wrap=None):
        offsets, longest = offsets_of(lengths), max(lengths)
        q, k, v = torch.randn(3, sum(lengths) + filler, 2, 8)
        draws = torch.randint(256, (len(q), 2, max(longest, 16)), dtype=torch.uint8)
        monkeypatch.setattr(MODULE, "draw_bytes", lambda x, shape: draws.to(x.device).view(shape))
        factors = (draws >= 256 * dropout) / (1 - dropout)
        options = {"causal": causal, "dropout": dropout, "return_lse": 1 in used, "backend": target.backend}
        op = partial(bk.ragged_attention, offsets=offsets.to(target.device), max_length=longest, **options)

        def used_outputs(function, q, k, v):
            outputs = function(q, k, v)
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            return tuple(outputs[which] + 0 * v.sum() for which in used)

        assert_matches(
            partial(used_outputs, wrap(op) if wrap else op),
            partial(used_outputs, partial(one_by_one, offsets=offsets, causal=causal, factors=factors)),
            [spread * q, k, v],
            dtype,
            target.device,
        )

    return check


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize(("dropout", "used"), [(0.25, (0,)), (0.25, (0, 1)), (0, (0, 1)), (0, (1,))])
def test_matches_each_sequence_alone_under_a_known_draw(check, target, lengths, causal, dropout, used):
    check(target, LENGTHS[lengths], causal, dropout, used, filler=3 * (lengths != "equal"))


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_half_precision(check, target, dtype):
    check(target, LENGTHS["short and long"], True, 0.5, dtype=dtype)


@pytest.mark.parametrize("lengths", ["short", "long"])
def test_huge_scores(check, target, lengths):
    check(target, LENGTHS[lengths], True, 0.25, spread=60)


def test_a_bucket_of_several_chunks(check, monkeypatch):
    monkeypatch.setattr(dense, "CHUNK_SCORES", 2 * 2 * 40**2)
    check(Target("cpu", "torch"), [40, 33, 38, 35, 39], False, 0.25)


@pytest.mark.parametrize("is_gpus", [False, True])
def test_compiled_fallbacks(check, monkeypatch, is_gpus):
    if is_gpus:
        monkeypatch.setattr(MODULE, "fallback_plan", lambda inputs, options, request: fallback.PaddedPlan(options))
    compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")
    check(Target("cpu", "torch"), LENGTHS["short and long"], True, 0.25, filler=2, wrap=compiled)


@pytest.mark.parametrize("rate", [0.2, 1.0])
@pytest.mark.parametrize("length", [12, 40])
def test_drops_its_share_and_follows_the_seed(target, rate, length):
    """With equal scores and a one-hot value for each place, the result is the dropped weights themselves."""
    n_sequences = 8000 // length**2
    v = torch.eye(length, device=target.device).repeat(n_sequences, 1)[:, None].expand(-1, 2, -1)
    offsets = offsets_of([length] * n_sequences).to(target.device)
    attend = partial(bk.ragged_attention, 0 * v, v, v, offsets, length, dropout=rate, backend=target.backend)
    first, again, other = (torch.manual_seed(seed) and attend() for seed in (1, 1, 2))
    assert (first == 0).float().mean().item() == pytest.approx(rate, abs=0.015)
    assert first.sum(2).mean().item() == pytest.approx(float(rate < 1), abs=0.02)
    assert torch.equal(first, again)
    assert torch.equal(first, other) == torch.equal(first[:, 0], first[:, 1]) == (rate == 1)


def test_a_checkpoint_drops_the_same_weights_again(target):
    offsets = offsets_of([5, 40]).to(target.device)
    op = partial(bk.ragged_attention, offsets=offsets, max_length=40, dropout=0.5, backend=target.backend)
    inputs = torch.randn(3, 45, 2, 8)
    plain, checkpointed = (
        torch.manual_seed(1) and results(function, inputs, torch.float32, target.device)
        for function in (op, partial(checkpoint, op, use_reentrant=False))
    )
    torch.testing.assert_close(checkpointed, plain)
