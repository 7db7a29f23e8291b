import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import bipcl_kernels as bk
from bipcl_kernels.topk_scores import fallback, reference


@given(st.integers(0, 150), st.integers(1, 5000), st.integers(1, 30), st.integers(0, 3000))
@example(150, 4999, 5, 3000)
@example(3, 2, 10, 4)
def test_matches_formula(n_queries, n_items, k, n_excluded):
    torch.manual_seed(k)
    queries, items = torch.randn(n_queries, 8).double(), torch.randn(n_items, 8).double()
    n_excluded *= n_queries > 0
    exclude = (torch.randint(max(n_queries, 1), (n_excluded,)), torch.randint(n_items, (n_excluded,)))
    bias = torch.randn(n_items, n_queries) * (k % 2)

    def adjust(scores, which):
        scores.view(-1).add_(bias[:, which].flatten())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fallback, "SMALL_ELEMENTS", 0)
        patch.setattr(fallback, "CPU_TILE_ELEMENTS", 50_000)
        actual = bk.topk_scores(queries, items, k, exclude=exclude, adjust=adjust)
    torch.testing.assert_close(actual, reference.topk_scores(queries, items, k, exclude, adjust))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_query_with_nearly_everything_excluded(device, monkeypatch):
    monkeypatch.setattr(fallback, "SMALL_GPU_ELEMENTS", 0)
    queries, items = torch.randn(50, 8, device=device), torch.randn(3001, 8, device=device)
    banned = torch.arange(2, 3001, device=device, dtype=torch.int32)
    _, indices = bk.topk_scores(queries, items, 4, exclude=(torch.full_like(banned, 7), banned))
    assert sorted(indices[7].tolist()) == [-1, -1, 0, 1]
    assert (indices[:7] >= 0).all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_gives_the_exact_lists_in_one_call_or_ten(device, dtype):
    queries, items = (100 * torch.randn(rows, 64).to(device, dtype) for rows in (100, 5000))
    exact = reference.topk_scores(queries.double(), items.double(), 10)
    assert exact[0].max() > torch.finfo(torch.float16).max
    scores, indices = bk.topk_scores(queries, items, np.int64(10))
    torch.testing.assert_close(scores, exact[0].float())
    assert torch.equal(indices, exact[1])
    assert torch.equal(torch.cat([bk.topk_scores(some, items, 10)[1] for some in queries.chunk(10)]), indices)
