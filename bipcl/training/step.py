"""One training step: draw a batch, take the gradient, update the weights."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bipcl_kernels.precision import has_fast_bfloat16

from .. import distributed
from ..data.sequences import Sequences
from ..models.base import Model
from .batches import BatchSampler
from .capture import CaptureCheck
from .optimizer import Optimizer
from .windows import WindowSampler

WARM_UP_STEPS = 3


class Objective(nn.Module):
    """The loss as `forward`, where DistributedDataParallel looks for it."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Any, dtype: torch.dtype) -> Tensor:
        return self.model.loss(batch, dtype)


class Step:
    """Calling it trains `model` on one batch and returns the loss, without waiting for the device."""

    def __init__(self, model: Model, train: Sequences) -> None:
        settings, device = model.settings, model.item_vectors.device
        self.model = model
        self.objective: Callable[[Any, torch.dtype], Tensor] = Objective(model)
        if distributed.world_size > 1:  # A static graph may leave weights unused, as some ablations do.
            self.objective = DistributedDataParallel(Objective(model), static_graph=True, **_without_buffer_syncs())
        _keep_freed_memory()
        sampler_type = WindowSampler if model.learns_every_position else BatchSampler
        self.sampler = sampler_type(train, model.n_items, settings, device)
        model.history_lengths = self.sampler.history_lengths
        self.dtype = activation_dtype(settings.precision, device)
        self.optimizer = Optimizer(model)

    def __call__(self) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.objective(self.sampler(), self.dtype)
        loss.backward()
        self.optimizer.step()
        return loss.detach()


class GraphedStep(Step):
    """The same, replayed as a CUDA graph once a few eager steps have compiled the kernels and built the caches."""

    def __init__(self, model: Model, train: Sequences) -> None:
        super().__init__(model, train)
        self.calls = 0
        self.check = CaptureCheck(self.sampler.device)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.stream = torch.cuda.Stream(self.sampler.device)

    def __call__(self) -> Tensor:
        self.calls += 1
        with torch.cuda.device(self.sampler.device):
            if self.calls < WARM_UP_STEPS:
                return self._warm_up()
            if self.calls == WARM_UP_STEPS:
                with self.check:
                    return self._warm_up()
            if self.calls == WARM_UP_STEPS + 1 and (obstacle := self.check.obstacle or self._capture()):
                warnings.warn(
                    f"The step cannot be captured as a CUDA graph, so it runs eagerly: {obstacle}", stacklevel=1
                )
            if self.graph is None:
                return super().__call__()
            self.graph.replay()
            return self.loss.clone()

    def _warm_up(self) -> Tensor:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            loss = super().__call__()
        torch.cuda.current_stream().wait_stream(self.stream)
        return loss

    def _capture(self) -> str | None:
        """Returns what went wrong, if anything."""
        graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[self.sampler.device.index]
        spare_state = generator.clone_state()
        try:
            # The outer context restores the current stream even if ending the capture raises.
            with torch.cuda.stream(self.stream), torch.cuda.graph(graph, stream=self.stream):
                self.loss = super().__call__()
            self.graph = graph
        except RuntimeError as error:
            generator.graphsafe_set_state(spare_state)  # A failed capture leaves the old state unusable.
            return str(error)
        return None


def make_step(model: Model, train: Sequences) -> Step:
    graphed = model.item_vectors.is_cuda and model.settings.cuda_graph and distributed.world_size == 1
    return (GraphedStep if graphed else Step)(model, train)


def activation_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        return torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
    return getattr(torch, precision)


def _without_buffer_syncs() -> dict[str, Any]:
    """Buffers follow from the weights, so sending them is waste. torch 2.13 renamed the option."""
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    return {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}


def _keep_freed_memory() -> None:
    """glibc returns free memory beyond twice the largest block that it has unmapped, counting blocks up to 32 MiB.

    One such block, never touched, stops it from returning a step's activations and faulting them in again.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
