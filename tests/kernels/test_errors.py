"""Bad input is refused with its cause, and a named backend never turns into another."""

import subprocess
import sys

import pytest
import scipy.sparse
import torch

import bipcl_kernels as bk
from bipcl_kernels import backends
from bipcl_kernels.intent_fusion import BACKENDS

X, P, W = torch.randn(4, 8), torch.randn(8, 3), torch.randn(16, 8)
GRAPH, WIDE = bk.CsrGraph.from_torch(torch.eye(4)), bk.CsrGraph.from_torch(torch.ones(2, 4))
IDS, Q = torch.arange(4), X.view(4, 2, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: bk.intent_fusion(X, P.T, W), ValueError, r"prototypes must have shape \[8, K\]"),
        (lambda: bk.intent_fusion(X, P, W.T), ValueError, r"gate_weight must have shape \[16, 8\]"),
        (lambda: bk.intent_fusion(X.half(), P, W), TypeError, "x is torch.float16, prototypes is torch.float32"),
        (lambda: bk.intent_fusion(X.long(), P, W), TypeError, "x must have dtype"),
        (lambda: bk.intent_fusion(X.numpy(), P, W), TypeError, "x must be a dense torch.Tensor"),
        (lambda: bk.intent_fusion(X, P.to("meta"), W), ValueError, "prototypes is on device meta"),
        (lambda: bk.intent_fusion(X, P, W, backend="cuda"), ValueError, "backend must be one of"),
        (lambda: bk.info_nce(X, X[:3]), ValueError, r"b must have shape \[4, 8\]"),
        (lambda: bk.info_nce(X[0], X[0]), ValueError, r"a must have shape \[N, d\]"),
        (lambda: bk.info_nce(X, X, 0.0), ValueError, "temperature must be a positive number"),
        (lambda: bk.info_nce(X, X, valid=IDS), TypeError, "valid must have dtype torch.bool"),
        (lambda: bk.info_nce(X, X, valid=IDS[:3] > 0), ValueError, r"valid must have shape \[4\]"),
        (lambda: bk.info_nce(X, X, reduction="max"), ValueError, "reduction must be"),
        (lambda: bk.IntentFusion(257, 2, backend="triton")(torch.ones(257)), RuntimeError, "at most 256 features"),
        (lambda: bk.sampled_softmax(X, X, P), ValueError, "negatives must have shape"),
        (lambda: bk.sampled_softmax(X, X, X, negative_ids=IDS), ValueError, "without positive_ids"),
        (lambda: bk.sampled_softmax(X, X, X[:, None], positive_ids=IDS), ValueError, "need negative_ids"),
        (lambda: bk.sampled_softmax(X, X, X, positive_ids=IDS, ignore_index=0), ValueError, "need negative_ids"),
        (lambda: bk.sampled_softmax(X, X, X, ignore_index=0), ValueError, "ignore_index needs positive_ids"),
        (lambda: bk.linear_cross_entropy(X, X, IDS, weight=X[:, 0]), ValueError, "class weights are not supported"),
        (lambda: bk.topk_scores(X, X, 2, bias=X[0]), ValueError, r"bias must have shape \[4\]"),
        (lambda: bk.propagate(torch.eye(4), X), TypeError, "graph must be a CsrGraph"),
        (lambda: bk.propagate(GRAPH, X[:3]), ValueError, r"x must have shape \[4, d\]"),
        (lambda: bk.propagate(GRAPH, X, -1), ValueError, "hops must be an integer"),
        (lambda: bk.propagate(WIDE, X, 2), ValueError, "need a square graph"),
        (lambda: bk.propagate(WIDE, X, 1, IDS), IndexError, r"rows must lie in \[0, 2\), got 3"),
        (lambda: bk.propagate(GRAPH, X, 1, -IDS), IndexError, "got -3"),
        (lambda: bk.propagate(GRAPH, X, 1, IDS > 0), TypeError, "rows must have dtype"),
        (lambda: bk.propagate(GRAPH, X, backend="cusparse"), RuntimeError, "needs CUDA tensors"),
        (lambda: bk.CsrGraph.from_scipy(X.numpy()), TypeError, "scipy.sparse"),
        (lambda: bk.CsrGraph.from_scipy(scipy.sparse.csr_array(([1.0], [5], [0, 1]), (1, 2))), IndexError, "columns"),
        (lambda: bk.CsrGraph.from_torch(torch.eye(2, requires_grad=True)), ValueError, "constant"),
        (lambda: bk.CsrGraph.from_torch(IDS.view(2, 2)), ValueError, "use CsrGraph.from_edge_index"),
        (lambda: bk.CsrGraph.from_edge_index(IDS.view(2, 2), 3), IndexError, r"edge_index must lie in \[0, 3\)"),
        (lambda: bk.CsrGraph.from_edge_index(IDS.view(4, 1), 4), ValueError, r"edge_index must have shape \[2, E\]"),
        (lambda: bk.CsrGraph.from_edge_index(IDS.view(2, 2), 4, X[0]), ValueError, r"weights must have shape \[2\]"),
        (lambda: bk.CsrGraph.from_edge_index(IDS.view(2, 2), 4, normalize="sym"), ValueError, "normalize must be"),
        (lambda: bk.propagate(WIDE, X, 1, mean=True), ValueError, "mean=True needs a square graph"),
        (lambda: bk.ragged_attention(X, X, X, IDS, 4), ValueError, r"q must have shape \[tokens, heads, e\]"),
        (lambda: bk.ragged_attention(Q, Q, Q, IDS, 4, dropout=1.5), ValueError, "dropout"),
        (lambda: bk.ragged_attention(Q, Q, Q, IDS, -4, dropout=0.5), ValueError, "max_length"),
        (lambda: bk.ragged_attention(Q, Q, Q, IDS + 1, 4), ValueError, "offsets must rise from 0"),
        (lambda: bk.ragged_attention(Q, Q, Q, 2 * IDS, 4), ValueError, "at most the number of tokens, which is 4"),
        (lambda: bk.ragged_attention(Q, Q, Q, IDS[::3], 2), ValueError, "has 3 tokens, but max_length is 2"),
        (lambda: bk.add_layer_norm(X, X[:1], X[0]), ValueError, r"residual must have shape \[4, 8\]"),
        (lambda: bk.add_layer_norm(X, X, X[0], dropout=1.5), ValueError, "dropout must be a number from 0 to 1"),
        (lambda: bk.linear_cross_entropy(X, X, X), TypeError, "target must have dtype"),
        (lambda: bk.sampled_softmax(X, X, X, negative_log_q=torch.ones(4, requires_grad=True)), ValueError, "detach"),
        (lambda: bk.topk_scores(X, X, 2, add=(IDS, IDS, X)), ValueError, r"added values must have shape \[4\]"),
        (lambda: bk.topk_scores(X, X, 2, add=(IDS - 1, IDS, X[:, 0])), IndexError, "added queries"),
        (lambda: bk.topk_scores(X, X, 2, adjust=print, backend="triton"), RuntimeError, "pass the terms as `add`"),
        (lambda: bk.perturb(X, -1), ValueError, "epsilon"),
        (lambda: bk.perturb(X, backend="cusparse"), ValueError, "backend must be one of"),
        (lambda: bk.topk_scores(X, P, 2), ValueError, "must have shapes"),
        (lambda: bk.topk_scores(X, X, 2, exclude=(IDS, IDS + 1)), IndexError, "excluded items"),
    ],
)
def test_refusal_names_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_triton_on_cpu_tensors_is_refused(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match="needs CUDA tensors"):
        bk.info_nce(X, X, backend="triton")


def test_works_without_triton_and_without_the_recommender():
    program = """
import sys
sys.modules["triton"] = None
import pytest, torch, bipcl_kernels as bk
x = torch.randn(4, 8, requires_grad=True)
bk.info_nce(*bk.IntentFusion(8, 3)(bk.propagate(bk.CsrGraph.from_torch(torch.eye(4)), x))).backward()
assert x.grad.any() and "bipcl" not in sys.modules
with pytest.raises(RuntimeError, match="triton is not installed"):
    bk.info_nce(x, x, backend="triton")
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.interpreter
def test_wide_rows_take_a_kernel_only_where_it_is_faster_or_named(monkeypatch):
    monkeypatch.setattr(backends, "on_gpu", lambda x: True)
    wide = torch.ones(1, 200)
    assert "fallback is faster" in backends.explain_choice(wide, BACKENDS)
    assert backends.choose_backend("triton", wide, **BACKENDS) == "triton"
    assert backends.choose_backend(None, wide[:, :64], **BACKENDS) == "triton"
