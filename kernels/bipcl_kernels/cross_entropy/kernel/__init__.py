"""The core in Triton. No float is summed by atomics, so results repeat bit for bit.

A loss brings two kernels of its own. The first lays out its queries and keys, and describes each query's positive.
The last adds up the core's sums and the positives' terms, and stores the gradients. Between them runs one of two
routes: `fused` for narrow rows, whose logits live only in registers, and `wide` for the others, on cuBLAS.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import tilings
from ...launch import Launch, Pointer, Workspace, empty_like, null
from ...op import Gradients, Plan
from ...tilings import padded_count
from .fused import FusedRoute
from .route import Reduction, Route, Softmax
from .statistics import IS_VALID, LOSS, MISS, N_FIELDS, SHARE
from .wide import WideRoute

__all__ = ["KernelLoss", "Reduction", "Softmax"]


class KernelLoss(Plan):
    """A loss's plan on Triton. A subclass reserves its buffers in `workspace`, and then calls `bind`."""

    def __init__(self, inputs: Any, needs_gradient: frozenset[str]) -> None:
        self.device = inputs[0].device
        self.workspace = Workspace("workspace", self.device)
        self.gradient_places = [inputs._fields.index(name) for name in needs_gradient]

    @abstractmethod
    def check_on_host(self, inputs: Any) -> None:
        """Refuses what, on a GPU, the first kernel asserts."""

    def gradient_pointer(self, inputs: Any, name: str, dtype: torch.dtype) -> Pointer:
        """To an input's gradient. If that is not needed, it is a null pointer of `dtype`."""
        is_needed = inputs._fields.index(name) in self.gradient_places
        return Pointer(f"grad_{name}", getattr(inputs, name).dtype) if is_needed else null(dtype)

    def route(self, inputs: Any, softmax: Softmax, reduction: Reduction) -> Route:
        route_type = FusedRoute if tilings.find("softmax", inputs[0]) else WideRoute
        return route_type(softmax, reduction, self.workspace, inputs[0], is_training=bool(self.gradient_places))

    def bind(self, inputs: Any, route: Route, first: Launch, last: Launch) -> None:
        self.reduction, self.statistics = route.reduction, route.statistics
        gradient_names = [f"grad_{name}" for name in inputs._fields]
        self.run_forward, self.run_backward = route.bind(inputs._fields, gradient_names, first, last)

    def forward(self, inputs: Any) -> tuple[Tensor, ...]:
        self.check_on_host(inputs)
        loss_shape, n_rows = self.reduction.loss_shape, self.reduction.unreduced_rows
        loss = torch.empty(size=() if n_rows else loss_shape, dtype=torch.float32, device=self.device)
        workspace = self.workspace.allocate()
        if not n_rows:
            self.run_forward(*inputs, workspace, None, loss)
            return loss, workspace
        statistics = self.statistics.allocate()
        self.run_forward(*inputs, workspace, statistics, loss)
        losses = _fields_of(statistics, n_rows)[LOSS.value, :, :n_rows]
        return losses.reshape(loss_shape).clone(), workspace, statistics

    def backward(self, inputs: Any, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> Gradients:
        (grad_loss,), workspace, statistics = grad_outputs, saved[0], None
        if self.reduction.unreduced_rows:
            statistics, grad_loss = _weighted(saved[1], grad_loss, self.reduction.unreduced_rows)
        gradients: list[Tensor | None] = [None] * len(inputs)
        for place in self.gradient_places:
            gradients[place] = empty_like(inputs[place])
        self.run_backward(*inputs, workspace, statistics, grad_loss, *gradients)
        return gradients


def _fields_of(statistics: Tensor, n_rows: int) -> Tensor:
    return statistics.view(torch.float32).view(N_FIELDS, -1, padded_count(n_rows))


def _weighted(statistics: Tensor, weights: Tensor, n_rows: int) -> tuple[Tensor, Tensor]:
    """The kernels know one weight for a whole loss. The rows' own weights go into a copy of their statistics."""
    statistics = statistics.clone()
    fields = _fields_of(statistics, n_rows)
    weights = F.pad(weights.reshape(-1, n_rows), (0, padded_count(n_rows) - n_rows))
    weights = weights.where(fields[IS_VALID.value] != 0, 0)
    largest = weights.abs().amax().clamp_(min=1e-30)  # What is left must fit float16.
    fields[SHARE.value : MISS.value + 1] *= weights / largest
    return statistics, largest
