from functools import partial

import pytest
import torch

import bipcl_kernels as bk
from bipcl_kernels.supervised_contrastive import reference
from tests.support.ops import DTYPES, assert_matches, moved, results


def ours(labels, backend):
    return lambda features, *temperature: bk.supervised_contrastive(
        features, moved(labels, features), *temperature, backend=backend
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "n_labels", "dim"), [(70, 30, 48), (2, 1, 5), (20, 3, 300)])
def test_matches_formula(loss_target, dtype, rows, n_labels, dim):
    labels = torch.randint(n_labels, (rows,)) * 10**12 - 5
    formula = partial(reference.supervised_contrastive, labels=labels)
    if rows == 2:  # Each row's only key is its positive, so the loss and its gradient are 0.
        found = results(ours(labels, loss_target.backend), [torch.randn(rows, dim)], dtype, loss_target.device)
        assert all(result.abs().max() < 100 * torch.finfo(dtype).eps for result in found)
    else:
        assert_matches(ours(labels, loss_target.backend), formula, [torch.randn(rows, dim)], dtype, loss_target.device)


@pytest.mark.parametrize("temperature", [0.5, 0.01])
def test_a_learnt_temperature(loss_target, temperature):
    labels = torch.randint(9, (40,), dtype=torch.int32)
    assert_matches(
        ours(labels, loss_target.backend),
        lambda features, temperature: reference.supervised_contrastive(features, labels, temperature),
        [torch.randn(40, 16), torch.tensor(temperature)],
        device=loss_target.device,
    )


@pytest.mark.parametrize("rows", [0, 1, 9])
def test_without_any_positive_the_loss_is_zero(loss_target, rows):
    op = ours(torch.arange(rows), loss_target.backend)
    assert not any(x.any() for x in results(op, [torch.randn(rows, 16)], torch.float32, loss_target.device))


def test_pytorch_metric_learning():
    theirs = pytest.importorskip("pytorch_metric_learning.losses").SupConLoss(0.1)
    labels = torch.randint(400, (700,))
    assert_matches(ours(labels, None), lambda features: theirs(features, labels), [torch.randn(700, 64)])


def test_one_compiled_graph_serves_every_size():
    compiled = torch.compile(bk.supervised_contrastive, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in ((30, "default"), (700, "fail_on_recompile")):
        labels = torch.randint(9, (rows,))
        with torch.compiler.set_stance(stance):
            op, formula = (partial(f, labels=labels) for f in (compiled, reference.supervised_contrastive))
            assert_matches(op, formula, [torch.randn(rows, 16)])
