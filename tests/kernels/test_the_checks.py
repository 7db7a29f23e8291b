"""The interpreter's checks can fail: a kernel that is broken on purpose is caught."""

import pytest
import torch

import bipcl_kernels as bk
from tests.kernels.test_intent_fusion import check, make_inputs
from tests.support.ops import Target

pytestmark = pytest.mark.interpreter
triton = pytest.importorskip("triton", reason="needs triton")
tl = triton.language


@triton.jit
def unmasked_scores(x, prototypes, is_intent, PRECISION: tl.constexpr):
    return tl.dot(x, prototypes) * 1.4426950408889634


@triton.jit
def unmasked_load(base, rows, row_mask, cols, width):
    return tl.load(base + rows[:, None] * width + cols[None, :], (cols < width)[None, :], other=0.0)


def test_weight_on_padded_lanes_is_caught(monkeypatch):
    from bipcl_kernels.intent_fusion import kernel

    monkeypatch.setattr(kernel, "_scores", unmasked_scores)
    with pytest.raises(AssertionError, match="is off by"):
        check(Target("cpu", "triton"), make_inputs((8,), 48, 257))


def test_reading_past_the_end_is_caught(monkeypatch):
    from bipcl_kernels.intent_fusion import kernel

    monkeypatch.setattr(kernel, "load_tile", unmasked_load)
    with pytest.raises(triton.TritonError, match="outside its tensors"):
        bk.IntentFusion(16, 4, backend="triton")(torch.randn(3, 16))
