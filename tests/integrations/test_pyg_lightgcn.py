"""The LightGCN example against PyTorch Geometric's own."""

# ruff: noqa: E402

from unittest import mock

import pytest
import torch

from tests.support.libraries import import_pytorch_geometric

import_pytorch_geometric()

from torch_geometric.nn import LightGCN
from torch_geometric.utils import to_torch_csr_tensor, to_undirected

import bipcl_kernels as bk
from examples.pyg_lightgcn import FusedLightGCN
from tests.support.ops import relative_error

NODES = 60


@pytest.fixture
def propagate():
    with mock.patch.object(bk, "propagate", wraps=bk.propagate) as spy:
        yield spy


def make_edges():
    """They are directed, some repeat, and the last ten nodes have none."""
    return torch.randint(NODES - 10, (2, 300))


def make_models(layers=3, alpha=None):
    ours, stock = (kind(NODES, 16, layers, alpha) for kind in (FusedLightGCN, LightGCN))
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def assert_same_training(models, edges, weights=None):
    pairs, outcomes = torch.randint(NODES, (2, 64)), []
    for model in models:
        scores = model(edges, pairs, weights)
        loss = model.recommendation_loss(*scores.chunk(2))
        outcomes.append([scores, loss, *torch.autograd.grad(loss, model.parameters())])
    assert max(map(relative_error, *outcomes)) < 1e-5


@pytest.mark.parametrize("alpha", [None, 0.7])
@pytest.mark.parametrize("layers", [0, 1, 3])
@pytest.mark.parametrize("undirected", [False, True])
def test_it_takes_the_op_and_matches_stock(undirected, layers, alpha, propagate):
    edges = to_undirected(make_edges()) if undirected else make_edges()
    assert_same_training(make_models(layers, alpha), edges)
    assert propagate.call_count == 1


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("setting", ["unequal alpha", "edge weights", "sparse adjacency"])
def test_other_settings_take_the_stock_code(setting, propagate):
    models = make_models(alpha=torch.rand(4) if setting == "unequal alpha" else None)
    edges = to_torch_csr_tensor(make_edges(), size=NODES) if setting == "sparse adjacency" else make_edges()
    assert_same_training(models, edges, torch.rand(300) if setting == "edge weights" else None)
    assert not propagate.called


def test_the_graph_is_kept_until_the_edges_change():
    models, edges = make_models(), make_edges()
    assert models[0].graph_of(edges) is models[0].graph_of(edges.clone())
    edges.copy_(make_edges())
    assert_same_training(models, edges)
    assert_same_training(models, edges[:, :100])
