"""BIPCL's ablations take away what they say, and nothing else."""

import pytest
import torch

import bipcl_kernels as bk
from bipcl.models.bipcl.augmentations import disturb_histories, drop_edges, mirror_entries
from bipcl.models.bipcl.model import Bipcl
from bipcl.training.step import Step, make_step
from tests.recommender.test_bipcl_model import CAUSAL, N_ITEMS, SPLIT, make_model
from tests.support.logs import TINY


def loss_with(**settings):
    model = make_model(dtype=torch.float64, **settings)
    return model.loss(Step(model, SPLIT.train).sampler(), torch.float64, torch.randn(2, N_ITEMS, TINY["dim"]).double())


@pytest.mark.filterwarnings("error:The step cannot be captured")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", Bipcl.ablations)
@pytest.mark.parametrize("form", [{}, CAUSAL], ids=["paper", "causal"])
def test_each_changes_the_loss_and_trains(name, device, form):
    assert loss_with(**Bipcl.ablations[name], **form) != loss_with(**form)
    step = make_step(make_model(device=device, contrast_temperature=1.0, **Bipcl.ablations[name], **form), SPLIT.train)
    losses = torch.stack([step() for _ in range(30)])
    assert losses[-5:].max() < losses[:3].min()


def test_the_two_levels_add_up():
    levels = loss_with(contrast_levels="final") + loss_with(contrast_levels="intent")
    torch.testing.assert_close(levels, loss_with() + loss_with(contrast_weight=0))


@pytest.mark.parametrize("augmentation", ["graph", "sequence"])
def test_an_augmentation_of_nothing_leaves_the_clean_pass(augmentation):
    torch.testing.assert_close(loss_with(augmentation=augmentation, augmented_share=0, epsilon=0), loss_with(epsilon=0))


def test_served_vectors_without_intents_gate_or_pooling():
    bare, summed = (make_model(fusion=fusion, pooling=False, blocks=0).eval() for fusion in ("none", "sum"))
    bare.refresh(), summed.refresh()
    torch.testing.assert_close(bare.item_vectors, bare.structure)
    torch.testing.assert_close(summed.item_vectors, summed.structure + summed.item_intents(summed.structure)[1])
    histories = Step(bare, SPLIT.train).sampler().histories
    newest = bare.encoder.norm(bare.structure[histories.items[:, 0]] + bare.encoder.positions[0])
    torch.testing.assert_close(bare.user_vectors(histories), newest)


@pytest.mark.parametrize("edges", [0, 5])
def test_dropped_edges_are_dropped_from_the_transpose_too(edges):
    graph = make_model(edges=edges).graph
    thinned, identity = drop_edges(graph, mirror_entries(graph), 0.3), torch.eye(N_ITEMS)
    assert 0.2 < (thinned.values == 0).float().mean() < 0.4
    assert torch.equal(bk.propagate(thinned.transposed, identity, 1), bk.propagate(thinned, identity, 1).T)


def test_histories_are_masked_cropped_or_reordered():
    lengths = torch.tensor([1, *[10] * 600])
    items, present = disturb_histories(torch.arange(12).expand(601, -1), torch.arange(12) < lengths[:, None], 0.4)
    assert torch.equal(present, present.byte().sort(descending=True).values.bool()) and present[0].sum() == 1
    kinds = []
    for history in (row[kept].tolist() for row, kept in zip(items[1:], present[1:], strict=True)):
        if len(history) == 10:
            assert sorted(history) == list(range(10)) and sum(at != item for at, item in enumerate(history)) <= 5
        else:
            assert len(set(history)) == 6 and history == sorted(history) and history[-1] < 10
        kinds.append("reordered" if len(history) == 10 else "cropped" if history[-1] - history[0] == 5 else "masked")
    assert all(160 < kinds.count(kind) < 240 for kind in ("reordered", "cropped", "masked"))
