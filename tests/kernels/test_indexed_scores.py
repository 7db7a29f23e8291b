import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bipcl_kernels as bk
from tests.support.ops import DTYPES, Target, assert_matches, moved


def check(target, leading, n_rows, per_query, dim, dtype=torch.float32, ids=None):
    ids = torch.randint(n_rows, (*leading, per_query)) if ids is None else ids
    assert_matches(
        lambda queries, table: bk.indexed_scores(queries, table, moved(ids, table), backend=target.backend),
        lambda queries, table: (table[ids.long()] * queries[..., None, :]).sum(-1),
        [torch.randn(*leading, dim), torch.randn(n_rows, dim)],
        dtype,
        target.device,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("leading", "n_rows", "per_query", "dim"),
    [((3, 7), 257, 9, 48), ((), 5, 1, 3), ((4,), 2, 100, 300), ((0,), 5, 3, 8), ((4,), 5, 0, 8)],
)
def test_matches_formula(target, dtype, leading, n_rows, per_query, dim):
    check(target, leading, n_rows, per_query, dim, dtype)


def test_ids_that_all_queries_share_in_memory(target):
    check(target, (6,), 20, 4, 16, ids=torch.tensor([3, 3, 19, 0], dtype=torch.int32).expand(6, 4))


@pytest.mark.parametrize("wrong", [-1, 5])
def test_an_id_out_of_range_is_refused(target, wrong):
    if target.device == "cuda":
        pytest.skip("a device-side assertion ends the process, as torch's own does")
    with pytest.raises(IndexError, match=rf"ids must lie in \[0, 5\), got {wrong}"):
        bk.indexed_scores(torch.ones(1, 8), torch.ones(5, 8), torch.tensor([[0, wrong]]), backend=target.backend)


@given(st.integers(1, 300), st.integers(1, 3000), st.integers(1, 130), st.integers(1, 100))
def test_fallback_on_any_shape(n_queries, n_rows, per_query, dim):
    torch.manual_seed(n_rows)
    check(Target("cpu", None), (n_queries,), n_rows, per_query, dim)


def test_one_compiled_graph_serves_every_size(monkeypatch):
    monkeypatch.setattr(
        bk, "indexed_scores", torch.compile(bk.indexed_scores, fullgraph=True, dynamic=True, backend="aot_eager")
    )
    for n_queries, stance in ((30, "default"), (700, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            check(Target("cpu", None), (n_queries,), 50, 7, 16)
