"""GPUs that cannot do what the trainer would ask of them. The CPU stands in for the GPU."""

import contextlib
from unittest import mock

import pytest
import torch

from bipcl import devices, distributed
from bipcl.errors import InputError
from bipcl.models import layout
from bipcl.training.capture import CaptureCheck
from bipcl.training.step import WARM_UP_STEPS, GraphedStep
from tests.recommender.test_bipcl_model import SPLIT, make_model, take_gpu_route


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (lambda x: x.sum().item(), "waits"),
        (lambda x: x[x > 0], "waits"),
        (lambda x: x.unique(), "waits"),
        (lambda x: x.long().bincount(), "waits"),
        (lambda x: x.long().repeat_interleave(x.long()), "waits"),
        (lambda x: x.to("meta"), "copies"),
        (lambda x: torch.tensor([1, 2]), "copies"),
        (lambda x: x[x.long()].double().repeat_interleave(x.long(), output_size=3), None),
    ],
)
def test_the_check_finds_what_a_graph_cannot_replay(work, cause):
    x = torch.ones(3)
    with CaptureCheck(x.device) as check:
        work(x)
    assert check.obstacle is None if cause is None else cause in check.obstacle


@pytest.fixture
def capture(monkeypatch):
    """Streams do nothing, and capturing is only recorded."""
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    for name in ("Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: None)  # On the CPU it reads its step count.
    monkeypatch.setattr(GraphedStep, "_capture", mock.Mock(return_value=None))
    return GraphedStep._capture


def test_a_step_whose_fallbacks_read_the_device_is_not_captured(capture, monkeypatch):
    monkeypatch.setattr(layout, "needs_static_shapes", lambda x: True)
    step = GraphedStep(make_model(), SPLIT.train)
    with pytest.warns(UserWarning, match=r"runs eagerly: aten.* waits for the device"):
        assert all(step().isfinite() for _ in range(WARM_UP_STEPS + 2))
    capture.assert_not_called()


@pytest.mark.interpreter
def test_a_step_on_the_kernels_is_captured(capture, monkeypatch):
    take_gpu_route(monkeypatch)
    step = GraphedStep(make_model(optimizer="muon"), SPLIT.train)
    step.calls = WARM_UP_STEPS - 2
    assert all(step().isfinite() for _ in range(3))
    capture.assert_called_once()


def test_a_gpu_that_torch_has_no_code_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=RuntimeError("CUDA error: no kernel image\nMore.")))
    monkeypatch.setattr(devices, "_failure_on", devices._failure_on.__wrapped__)
    with pytest.warns(UserWarning, match=r"Using the CPU.*no kernel image$"):
        assert devices.choose_device(None).type == "cpu"
    with pytest.raises(InputError, match=r"cannot run on the device 'cuda'.*no kernel image"):
        devices.choose_device("cuda")


def test_a_process_under_torchrun_touches_only_its_own_gpu(monkeypatch):
    touched = []
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(devices, "_failure_on", lambda name: touched.append(name) or "it is busy")
    for name in (None, "cuda"):
        with pytest.raises(InputError, match="'cuda:1': it is busy"), distributed.process_group(name):
            pass
    assert touched == ["cuda:1", "cuda:1"]
