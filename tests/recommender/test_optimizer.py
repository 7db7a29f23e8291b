"""Muon beside AdamW."""

import copy

import pytest
import torch

from bipcl.training.optimizer import ITERATIONS, Optimizer, orthogonalized
from tests.recommender.test_bipcl_model import make_model
from tests.recommender.test_running import assert_same_weights, fit


def test_the_update_keeps_the_singular_vectors_and_evens_out_their_values():
    left, _, right = torch.linalg.svd(torch.randn(3, 8, 20), full_matrices=False)
    values = left.mT @ orthogonalized(left * torch.linspace(1, 20, 8) @ right) @ right.mT
    torch.testing.assert_close(values, values.diagonal(dim1=1, dim2=2).diag_embed(), atol=1e-4, rtol=0)
    assert values.diagonal(dim1=1, dim2=2).min() > 0.6 and values.max() < 1.3


def test_it_steps_as_torchs_own_muon_and_adamw_do():
    model = make_model(optimizer="muon", weight_decay=0.5)
    start, twin, ours = copy.deepcopy(model), copy.deepcopy(model), Optimizer(model)
    others = [weight for weight in twin.parameters() if weight not in set(twin.hidden_matrices())]
    theirs = [
        torch.optim.Muon(twin.hidden_matrices(), 0.01, 0.5, ns_steps=ITERATIONS, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, 0.01, (0.9, 0.99), weight_decay=0.5),
    ]
    assert len(twin.hidden_matrices()) == 6
    for _ in range(3):
        for weight, other in zip(model.parameters(), twin.parameters(), strict=True):
            weight.grad = torch.randn_like(weight)
            other.grad = weight.grad.clone()
        for optimizer in (ours, *theirs):
            optimizer.step()
    for first, actual, expected in zip(start.parameters(), model.parameters(), twin.parameters(), strict=True):
        assert (actual - expected).norm() < 0.05 * (expected - first).norm()  # torch's works in bfloat16.


@pytest.mark.parametrize("changes", [{}, {"fusion": "none"}], ids=["all weights", "unused weights"])
def test_a_run_on_muon_resumes_to_the_same_weights(tmp_path, changes):
    settings = {"optimizer": "muon", **changes}
    fit(settings=settings | {"max_steps": 15}, out=tmp_path)
    assert_same_weights(fit(settings=settings, out=tmp_path, resume=True), fit(settings=settings))
