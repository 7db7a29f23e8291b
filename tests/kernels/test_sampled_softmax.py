from functools import partial

import pytest
import torch
import torch.nn.functional as F

import bipcl_kernels as bk
from bipcl_kernels.cross_entropy.fallback import one_way
from bipcl_kernels.sampled_softmax import reference
from tests.support.ops import DTYPES, assert_matches, moved, results


def check(loss_target, inputs, positive_ids=None, negative_ids=None, dtype=torch.float32):
    def op(q, p, n):
        ids = {"positive_ids": moved(positive_ids, q), "negative_ids": moved(negative_ids, q)}
        return bk.sampled_softmax(q, p, n, 2.0, **ids, backend=loss_target.backend)

    formula = partial(reference.sampled_softmax, temperature=2.0, positive_ids=positive_ids, negative_ids=negative_ids)
    assert_matches(op, formula, inputs, dtype, loss_target.device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.parametrize(("rows", "negatives"), [(70, (257,)), (1, (1,)), (5, (0,)), (6, (6, 10))])
def test_matches_formula(loss_target, dtype, with_ids, rows, negatives):
    ids = (torch.randint(9, (rows,)), torch.randint(9, negatives)) if with_ids else ()
    check(loss_target, [torch.randn(rows, 48), torch.randn(rows, 48), torch.randn(*negatives, 48)], *ids, dtype=dtype)


@pytest.mark.parametrize("negatives", [(600,), (9, 20)])
def test_several_spans_and_strips(loss_target, monkeypatch, negatives):
    monkeypatch.setattr(one_way, "TILE_ELEMENTS", 400)
    inputs = [torch.randn(9, 16), torch.randn(9, 16), torch.randn(*negatives, 16)]
    check(loss_target, inputs, torch.randint(5, (9,)), torch.randint(5, negatives))


def test_all_logits_very_negative(loss_target):
    check(loss_target, [3 + torch.randn(9, 48), -3 + 0.1 * torch.randn(9, 48), -3 + 0.1 * torch.randn(70, 48)])


def test_every_negative_is_a_hit(loss_target):
    inputs = [torch.randn(4, 16), torch.randn(4, 16), torch.randn(7, 16)]
    check(loss_target, inputs, torch.zeros(4, dtype=torch.int32), torch.zeros(7, dtype=torch.int32))


def test_whole_catalogue_is_the_full_softmax(loss_target):
    ids = torch.randint(150, (20,))
    assert_matches(
        lambda q, items: bk.sampled_softmax(
            q,
            items[ids],
            items,
            positive_ids=moved(ids, q),
            negative_ids=torch.arange(150, device=q.device),
            backend=loss_target.backend,
        ),
        lambda q, items: F.cross_entropy(q @ items.T, ids),
        [torch.randn(20, 16), torch.randn(150, 16)],
        device=loss_target.device,
    )


@pytest.mark.parametrize("negatives", [(5, 16), (0, 5, 16)])
def test_no_queries_give_zero(loss_target, negatives):
    inputs = [torch.randn(0, 16), torch.randn(0, 16), torch.randn(negatives)]
    loss, _, _, grad_negatives = results(
        partial(bk.sampled_softmax, backend=loss_target.backend), inputs, torch.float32, loss_target.device
    )
    assert loss == 0 and not grad_negatives.any()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("negatives", [(70,), (3, 4, 6)], ids=["shared", "per-query"])
def test_sequences_with_padding_log_q_and_a_learnt_temperature(loss_target, negatives, reduction):
    ids, valid = torch.randint(9, (3, 4)).where(torch.rand(3, 4) < 0.8, -100), torch.rand(3, 4) < 0.8
    constants = {
        "positive_ids": ids,
        "negative_ids": torch.randint(9, negatives),
        "positive_log_q": torch.randn(3, 4),
        "negative_log_q": torch.randn(negatives),
        "valid": valid,
    }

    def op(q, p, n, temperature):
        q, p = (x.where(moved(valid, x)[..., None], torch.nan) for x in (q, p))
        options = {name: moved(x, q) for name, x in constants.items()}
        return bk.sampled_softmax(q, p, n, temperature, **options, reduction=reduction, backend=loss_target.backend)

    def formula(q, p, n, temperature):
        others = torch.einsum("btd,btmd->btm", q, n.expand(3, 4, -1, -1)) / temperature - constants["negative_log_q"]
        others = others.masked_fill(ids[..., None] == constants["negative_ids"], -torch.inf)
        own = (q * p).sum(-1) / temperature - constants["positive_log_q"]
        targets = torch.where(valid & (ids >= 0), 0, -100)
        return F.cross_entropy(torch.cat([own[..., None], others], -1).movedim(-1, 1), targets, reduction=reduction)

    inputs = [*torch.randn(2, 3, 4, 16), torch.randn(*negatives, 16), torch.tensor(2.0)]
    assert_matches(op, formula, inputs, device=loss_target.device)


def test_targets_of_minus_100_are_ignored_as_torch_does(loss_target):
    ids = torch.randint(150, (20,)).where(torch.arange(20) % 3 > 0, -100)

    def op(q, items):
        return bk.sampled_softmax(
            q,
            items[ids],
            items,
            positive_ids=moved(ids, q),
            negative_ids=torch.arange(150, device=q.device),
            backend=loss_target.backend,
        )

    inputs = [torch.randn(20, 16), torch.randn(150, 16)]
    assert_matches(op, lambda q, items: F.cross_entropy(q @ items.T, ids), inputs, device=loss_target.device)


def test_another_negative_positive_id_is_refused(loss_target):
    if loss_target.device == "cuda":
        pytest.skip("a device-side assertion ends the process, as torch's own does")
    with pytest.raises(IndexError, match=r"positive_ids must be at least 0 or equal ignore_index \(-100\), got -1"):
        ids = {"positive_ids": torch.tensor([0, -1]), "negative_ids": torch.arange(2)}
        bk.sampled_softmax(*torch.ones(3, 2, 16), **ids, backend=loss_target.backend)


def test_negatives_with_a_negative_id_are_padding(loss_target):
    ids, negative_ids = torch.arange(5), torch.tensor([7, -1, 2, -100, 8])

    def op(q, p, n):
        options = {"positive_ids": moved(ids, q), "negative_ids": moved(negative_ids, q)}
        return bk.sampled_softmax(q, p, n, **options, backend=loss_target.backend)

    def formula(q, p, n):
        return reference.sampled_softmax(q, p, n[::2], 1.0, ids, negative_ids[::2])

    assert_matches(op, formula, list(torch.randn(3, 5, 16)), device=loss_target.device)


@pytest.mark.interpreter
def test_work_grows_with_queries_times_negatives():
    from tests.support.interpreter import counts

    def products(n_queries):
        counts.clear()
        inputs = [*torch.randn(2, n_queries, 16), torch.randn(64, 16)]
        results(partial(bk.sampled_softmax, backend="triton"), inputs, torch.float32)
        return counts["products"]

    assert products(512) == 4 * products(128) > 0


def test_the_layer_learns_its_temperature():
    layer, (q, n) = bk.SampledSoftmaxLoss(0.5, learnable=True), torch.randn(2, 20, 8)
    torch.testing.assert_close(layer(q, q, n), reference.sampled_softmax(q, q, n, 0.5))
    layer(q, -q, n).backward()
    assert layer.log_temperature.grad < 0
