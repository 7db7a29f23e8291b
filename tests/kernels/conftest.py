import pytest
import torch

from bipcl_kernels.contrast import fallback as contrast_fallback
from bipcl_kernels.intent_fusion import fallback as fusion_fallback
from tests.support.ops import Target

TARGETS = [
    pytest.param((Target("cpu", "torch"), True), id="cpu-torch-small"),
    pytest.param((Target("cpu", "torch"), False), id="cpu-torch"),
    pytest.param((Target("cpu", "triton"), False), id="interpreter", marks=pytest.mark.interpreter),
    pytest.param((Target("cuda", "torch"), False), id="cuda-torch", marks=pytest.mark.gpu),
    pytest.param((Target("cuda", "triton"), False), id="cuda-triton", marks=pytest.mark.gpu),
]


def poisoned(allocate):
    def allocate_nan(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    return allocate_nan


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """Where an op runs. Fresh memory is filled with NaN, so that an element left unwritten shows."""
    target, takes_shortcuts = request.param
    if not takes_shortcuts:
        monkeypatch.setattr(contrast_fallback, "SMALL_ELEMENTS", 0)
        monkeypatch.setattr(fusion_fallback, "SMALL_ELEMENTS", -1)
        monkeypatch.setattr(contrast_fallback, "GPU_ELEMENTS", 4000)
        monkeypatch.setattr(fusion_fallback, "GPU_CHUNK_BYTES", 0)
    monkeypatch.setattr(torch, "empty_like", poisoned(torch.empty_like))
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned(torch.Tensor.new_empty))
    return target
