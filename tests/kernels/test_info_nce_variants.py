"""InfoNCE as people use it, against its formula and against other libraries."""

import pytest
import torch
import torch.nn.functional as F

import bipcl_kernels as bk
from bipcl_kernels.info_nce import reference
from tests.support.ops import DTYPES, assert_matches, moved

N, M, D = 70, 33, 24


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_plain_clip_loss_with_its_temperature(loss_target, dtype):
    def clip(images, texts, scale):
        logits, labels = scale.exp() * F.normalize(images) @ F.normalize(texts).T, torch.arange(N)
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2

    def ours(images, texts, scale):
        return bk.info_nce(images, texts, (-scale.float()).exp(), symmetric=True, backend=loss_target.backend)

    assert_matches(ours, clip, [*torch.randn(2, N, D), torch.tensor(2.5)], dtype, loss_target.device)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [None, (M, D), (N, 5, D)], ids=["in batch", "unpaired", "paired"])
def test_info_nce_pytorch(loss_target, shape, reduction):
    theirs = pytest.importorskip("info_nce").InfoNCE(
        0.1, reduction, "paired" if shape and len(shape) == 3 else "unpaired"
    )
    ours = bk.InfoNCELoss(0.1, in_batch=not shape, reduction=reduction, backend=loss_target.backend)
    inputs = [*torch.randn(2, N, D), *([torch.randn(shape)] if shape else [])]
    assert_matches(lambda a, b, extra=None: ours(a, b, negatives=extra), theirs, inputs, device=loss_target.device)


@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("groups", [(), (2,)])
def test_negatives_ids_and_a_mask_together(loss_target, learnable, symmetric, groups):
    masks = {
        "ids": torch.randint(20, (N,)),
        "negative_ids": torch.randint(20, (*groups, M)),
        "valid": torch.rand(N) < 0.8,
    }

    def ours(a, b, negatives, temperature=0.2):
        a, options = (
            a.where(masks["valid"][:, None].to(a.device), torch.nan),
            {k: moved(x, a) for k, x in masks.items()},
        )
        return bk.info_nce(
            a, b, temperature, symmetric=symmetric, negatives=negatives, **options, backend=loss_target.backend
        )

    def formula(a, b, negatives, temperature=0.2):
        ids, valid = (masks[name].expand(a.shape[:-1]) for name in ("ids", "valid"))
        key_ids, key_valid = torch.cat([ids, masks["negative_ids"]], -1), F.pad(valid, (0, M), value=True)
        loss = reference.info_nce(a, torch.cat([b, negatives], -2), temperature, key_valid, key_ids)
        return (loss + reference.info_nce(b, a, temperature, valid, ids)) / 2 if symmetric else loss

    inputs = [*torch.randn(2, *groups, N, D), torch.randn(*groups, M, D), *[torch.tensor(0.3)] * learnable]
    assert_matches(ours, formula, inputs, device=loss_target.device)


def test_private_negatives_with_ids_and_a_mask(loss_target):
    ids, negative_ids, valid = torch.arange(6), torch.randint(6, (6, 4)), torch.arange(6) != 2

    def ours(a, b, negatives):
        options = {"ids": moved(ids, a), "negative_ids": moved(negative_ids, a), "valid": moved(valid, a)}
        return bk.info_nce(a, b, negatives=negatives, in_batch=False, **options, backend=loss_target.backend)

    def formula(a, b, negatives):
        keys, key_ids = torch.cat([b[:, None], negatives], 1), torch.cat([ids[:, None], negative_ids], 1)
        return reference.info_nce(a[:, None], keys, ids=key_ids)[valid].mean()

    assert_matches(ours, formula, [*torch.randn(2, 6, D), torch.randn(6, 4, D)], device=loss_target.device)


def test_the_layer_learns_its_temperature():
    layer, a = bk.InfoNCELoss(0.5, learnable=True), torch.randn(N, D)
    torch.testing.assert_close(layer(a, a), bk.info_nce(a, a, 0.5))
    layer(a, a).backward()
    assert list(layer.state_dict()) == ["log_temperature"] and layer.log_temperature.grad > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_batch": False}, "needs negatives"),
        ({"negatives": torch.ones(4, 3, D)}, "needs in_batch=False"),
        ({"negatives": torch.ones(3, D), "ids": torch.arange(4)}, "negative_ids go with"),
        ({"ids": torch.arange(5)}, "ids must have shape"),
        ({"temperature": torch.ones(2)}, "temperature must have shape"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        bk.info_nce(*torch.ones(2, 4, D), **options)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("temperature", [0.2, 0.01])
@pytest.mark.parametrize("with_masks", [False, True])
def test_symmetric_is_the_mean_of_both_directions(loss_target, reduction, temperature, with_masks):
    ids, valid = (torch.randint(30, (2, N)), torch.rand(N) < 0.8) if with_masks else (None, None)

    def ours(a, b, temperature):
        options = {"ids": moved(ids, a), "valid": moved(valid, a), "reduction": reduction}
        return bk.info_nce(a, b, temperature, symmetric=True, **options, backend=loss_target.backend)

    def formula(a, b, temperature):
        one_way = [reference.info_nce(x, y, temperature, valid, ids, reduction=reduction) for x, y in ((a, b), (b, a))]
        return sum(one_way) / 2

    assert_matches(ours, formula, [*torch.randn(2, 2, N, D), torch.tensor(temperature)], device=loss_target.device)


@pytest.mark.parametrize("in_batch", [False, True])
def test_a_frozen_queue_of_negatives(loss_target, in_batch):
    queue = torch.randn(M, D)
    assert_matches(
        lambda a, b: bk.info_nce(a, b, negatives=queue.to(a), in_batch=in_batch, backend=loss_target.backend),
        lambda a, b: reference.info_nce(a, torch.cat([b, queue.to(b)]), in_batch=in_batch),
        list(torch.randn(2, N, D)),
        device=loss_target.device,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("length", [1.0, 6.0], ids=["short", "long"])
def test_dot_products(loss_target, dtype, symmetric, length):
    valid = torch.rand(N) < 0.8

    def ours(a, b):
        options = {"symmetric": symmetric, "valid": moved(valid, a), "backend": loss_target.backend}
        return bk.info_nce(a, b, 2.0, normalize=False, **options)

    def formula(a, b):
        logits, labels = a[valid] @ b[valid].T / 2, torch.arange(int(valid.sum()))
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T if symmetric else logits, labels)) / 2

    assert_matches(ours, formula, [length * torch.randn(N, D), torch.randn(N, D)], dtype, loss_target.device)
