import pytest
import torch

from tests.support.ops import TARGETS


@pytest.fixture(params=TARGETS)
def target(request, poisoned_memory):
    """Where an op runs."""
    return request.param


@pytest.fixture
def poisoned_memory(monkeypatch):
    """Fresh memory is filled with NaN, so that an element left unwritten shows."""

    def poisoned(allocate):
        def allocate_nan(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

        return allocate_nan

    monkeypatch.setattr(torch, "empty_like", poisoned(torch.empty_like))
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned(torch.Tensor.new_empty))
