import copy

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import bipcl_kernels as bk
from bipcl_kernels import backends
from bipcl_kernels.propagate import cusparse, hops, reference
from tests.support.libraries import import_pytorch_geometric
from tests.support.ops import DTYPES, Target, assert_matches, moved


def make_matrix(n_rows, n_columns):
    """Asymmetric, with a full hub row, a full hub column and empty rows."""
    matrix = torch.rand(n_rows, n_columns) * (torch.rand(n_rows, n_columns) < 0.05)
    matrix[1], matrix[:, 2] = torch.rand(n_columns), torch.rand(n_rows)
    matrix[[0, 5, 6, -1]] = 0
    return matrix


def check(target, matrix, dim, n_hops, rows, dtype=torch.float32, mean=False):
    graph = bk.CsrGraph.from_torch(matrix).to(target.device)
    assert_matches(
        lambda x: bk.propagate(graph, x, n_hops, moved(rows, x), mean=mean, backend=target.backend),
        lambda x: reference.propagate(matrix.to(x), x, n_hops, rows, mean=mean),
        [torch.randn(matrix.shape[1], dim)],
        dtype,
        target.device,
    )


ROWS = {"all": None, "none": [], "one": [1], "empty": [0, 5], "repeated": [0, 1, 5, 6, 7, 1, 1, 3, 39, 7, 0]}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", ROWS.values(), ids=ROWS)
@pytest.mark.parametrize(("shape", "dim", "n_hops"), [((40, 40), 48, 2), ((40, 300), 1, 1)])
def test_matches_dense(target, dtype, rows, shape, dim, n_hops):
    check(target, make_matrix(*shape), dim, n_hops, None if rows is None else torch.tensor(rows).long(), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("backend", ["cusparse", None])
@pytest.mark.parametrize("rows", [None, torch.tensor(ROWS["repeated"])])
def test_cusparse_matches_dense(dtype, backend, rows):
    check(Target("cuda", backend), make_matrix(3000, 3000) / 50, 64, 2, rows, dtype)


def test_the_cusparse_call_is_right_on_the_cpu():
    matrix, x = make_matrix(40, 30), torch.randn(30, 8)
    torch.testing.assert_close(cusparse.hop(bk.CsrGraph.from_torch(matrix), x), matrix @ x)


@pytest.mark.parametrize("n_hops", [0, 3])
def test_other_hop_counts_wide_rows_and_int32(target, n_hops):
    check(target, make_matrix(20, 20), 300, n_hops, torch.tensor([3, 9, 1, 9, 3, 9], dtype=torch.int32)[::2])


def test_graph_without_entries(target):
    check(target, torch.zeros(4, 4), 8, 2, torch.tensor([1, 2]))


@given(st.integers(8, 60), st.integers(0, 80), st.sampled_from([0.0, 100.0]))
def test_cut_out_rows_and_full_hop_agree(size, n_rows, share):
    torch.manual_seed(size)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hops, "SUBGRAPH_SHARE", share)
        check(Target("cpu", "torch"), make_matrix(size, size), 7, 2, torch.randint(size, (n_rows,)))


def test_backward_memory_is_linear_in_entries():
    size, dim = 20_000, 16
    graph = bk.CsrGraph.from_scipy(scipy.sparse.random_array((size, size), density=50 / size, rng=0))
    sizes = []

    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.extend(t.numel() for t in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(t))
            return result

    with RecordSizes():
        bk.propagate(graph, torch.randn(size, dim, requires_grad=True), 2, torch.arange(100)).sum().backward()
    assert max(sizes) <= graph.nnz


def test_from_scipy_sums_repeats_and_leaves_its_input_alone():
    matrix = scipy.sparse.csr_array((np.array([1, 2, 4]), np.array([1, 0, 1]), np.array([0, 3, 3])), shape=(2, 2))
    graph = bk.CsrGraph.from_scipy(matrix)
    assert graph.to_torch().to_dense().tolist() == [[2, 5], [0, 0]]
    assert graph.columns.dtype == graph.offsets.dtype == torch.int32
    assert matrix.indices.tolist() == [1, 0, 1]


def test_transpose_is_built_once():
    graph = bk.CsrGraph.from_torch(make_matrix(9, 12).to_sparse_coo())
    assert graph.transposed is graph.transposed
    assert torch.equal(graph.transposed.to_torch().to_dense(), graph.to_torch().to_dense().T)


def test_a_graph_first_used_in_inference_mode_still_trains():
    matrix = make_matrix(9, 9)
    layer = bk.GraphPropagation(bk.CsrGraph.from_torch(matrix.double()))
    with torch.inference_mode():
        layer(torch.randn(9, 4), torch.tensor([1]))
    assert_matches(layer, lambda x: reference.propagate(matrix.to(x), x, 2), [torch.randn(9, 4)])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_layer_moves_its_graph_and_keeps_its_precision(device):
    layer = copy.deepcopy(bk.GraphPropagation(bk.CsrGraph.from_torch(make_matrix(9, 9)))).half()
    assert layer.graph.values.dtype == torch.float32
    assert layer.to(device).graph.columns.device.type == device


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n_hops", [0, 1, 3])
@pytest.mark.parametrize("rows", [None, torch.tensor(ROWS["repeated"])], ids=["all", "repeated"])
def test_mean_of_the_hops(target, dtype, n_hops, rows):
    check(target, make_matrix(40, 40) / 4, 8, n_hops, rows, dtype, mean=True)


@pytest.mark.interpreter
def test_half_precision_rows_are_gathered_without_widening_the_table(monkeypatch):
    monkeypatch.setattr(backends, "on_gpu", lambda x: True)
    matrix, x, made = make_matrix(200, 200), torch.randn(200, 48).bfloat16(), []

    class RecordResults(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            made.append(func(*args, **(kwargs or {})))
            return made[-1]

    with RecordResults():
        result = bk.propagate(bk.CsrGraph.from_torch(matrix), x, 1)
    assert {table.dtype for table in made if torch.is_tensor(table) and table.shape == x.shape} == {torch.bfloat16}
    torch.testing.assert_close(result, (matrix @ x.float()).bfloat16())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("weighted", [False, True])
def test_pytorch_geometrics_lightgcn(target, weighted):
    model = import_pytorch_geometric().nn.LightGCN(45, 8, num_layers=3)
    edges, weights = torch.randint(40, (2, 200)), torch.rand(200) if weighted else None
    graph = bk.CsrGraph.from_edge_index(edges, 45, weights, normalize="symmetric")
    layer = bk.GraphPropagation(graph, hops=3, mean=True, backend=target.backend).to(target.device)

    def theirs(x):
        del model.embedding.weight
        model.embedding.weight = x
        return model.get_embedding(edges, None if weights is None else weights.to(x))

    assert_matches(layer, theirs, [torch.randn(45, 8)], device=target.device)


@pytest.mark.parametrize(("normalize", "into_last"), [(None, [2.0, 1, 0]), ("row", [2 / 3, 1 / 3, 0])])
def test_edges_lead_from_sources_to_targets_and_repeats_add_up(normalize, into_last):
    graph = bk.CsrGraph.from_edge_index(torch.tensor([[0, 1, 0], [2, 2, 2]]), 3, normalize=normalize)
    torch.testing.assert_close(graph.to_torch().to_dense(), torch.tensor([[0.0] * 3, [0] * 3, into_last]))
