"""The losses in PyTorch, in memory linear in the inputs. On a GPU nothing here waits for the device."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...op import Plan
from ...precision import product_dtype, sum_dtype
from ..problem import Gradients, Inputs, Pairing, Problem
from .method import Method, Scale, Setting
from .operands import Operands, to_input_gradients, to_operands
from .shortcuts import find_shortcut
from .strips import Strips
from .two_way import TwoWay
from .whole import Whole

WHOLE_ELEMENTS = 1 << 20
GPU_WHOLE_ELEMENTS = 1 << 25
WHOLE_PER_INPUT_ELEMENT = 2
"""A group's logits are kept whole if there are at most WHOLE_ELEMENTS, or this many times its inputs' elements."""
HALF_PRODUCT_WORK = 1 << 22
"""With fewer multiply-adds, a product is faster in fp32 than in bf16."""


class FallbackPlan(Plan):
    def __init__(self, problem: Problem, inputs: Inputs, needs_gradient: frozenset[str]) -> None:
        self.problem, self.needs_gradient = problem, needs_gradient
        queries, dim = inputs.queries, inputs.queries.shape[-1]
        in_batch = problem.pairing not in (Pairing.SEPARATE, Pairing.TARGETS)
        n_keys = problem.n_negatives + (problem.n_positives if in_batch else 0)
        n_logits = problem.n_rows * n_keys
        key_inputs = {"negatives", "bias", "positives"} if in_batch else {"negatives", "bias"}
        is_large = problem.n_groups * n_logits * dim >= HALF_PRODUCT_WORK
        setting = Setting(
            problem=problem,
            product_dtype=product_dtype(queries) if is_large else sum_dtype(queries),
            sum_dtype=sum_dtype(queries),
            is_training=bool(needs_gradient),
            keys_need_gradient=not needs_gradient.isdisjoint(key_inputs),
            bias_needs_gradient="bias" in needs_gradient,
        )
        most_logits = max(
            WHOLE_ELEMENTS if queries.is_cpu else GPU_WHOLE_ELEMENTS,
            WHOLE_PER_INPUT_ELEMENT * (problem.n_rows + n_keys) * dim,
        )
        self.method: Method
        if problem.is_two_way:
            self.method = TwoWay(setting, inputs)
        else:
            self.method = Whole(setting) if n_logits <= most_logits or not problem.n_groups else Strips(setting)

        self.shortcut = find_shortcut(problem, inputs, n_logits * (4 if problem.pairing is Pairing.VIEWS else 1))
        self.dtype = setting.sum_dtype
        rows_per_group = problem.n_rows * (2 if problem.is_two_way else 1)
        self.rows_shape = (rows_per_group,) if problem.n_groups == 1 else (problem.n_groups, rows_per_group)
        self.is_one_loss = math.prod(problem.loss_shape) == 1
        self.rows_per_loss = rows_per_group * (problem.n_groups if self.is_one_loss else 1)

    def forward(self, inputs: Inputs) -> Sequence[Tensor | None]:
        operands = to_operands(self.problem, inputs)
        losses, *saved = self.method.forward(operands, self._scale(inputs))
        if operands.valid is not None:
            losses = losses.where(operands.valid, 0)
        loss, count = self._reduce(losses, operands.valid)
        if loss.shape != self.problem.loss_shape:
            loss = loss.reshape(self.problem.loss_shape).clone()
        return loss, count, *operands, *saved

    def backward(self, inputs: Inputs, saved: Sequence[Any], grad_outputs: Sequence[Tensor]) -> Gradients:
        count, *tensors = saved
        n_operands = len(Operands._fields)
        operands, scale = Operands._make(tensors[:n_operands]), self._scale(inputs)
        (grad_loss,) = grad_outputs
        weights = self._row_weights(grad_loss, count)
        found = self.method.backward(operands, scale, tensors[n_operands:], weights)
        return to_input_gradients(self.problem, inputs, operands, found, scale, self.needs_gradient)

    def _scale(self, inputs: Inputs) -> Scale:
        if inputs.temperature is None:
            return 1 / self.problem.temperature
        if not inputs.temperature.is_cpu:
            return inputs.temperature.to(self.dtype).reciprocal().squeeze()
        temperature = inputs.temperature.item()
        return 1 / temperature if temperature else math.inf

    def _reduce(self, losses: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The loss and, for a mean over some of the rows, how many those are."""
        problem = self.problem
        if problem.reduction == "none":
            return losses, None
        dim = None if self.is_one_loss else -1
        if problem.reduction == "sum":
            return losses.sum(dim).mul_(problem.sum_factor), None
        least = 0 if problem.pairing is Pairing.TARGETS else 1  # torch's mean of no targets is NaN.
        if valid is None:
            return (losses.mean(dim) if self.rows_per_loss >= least else losses.sum(dim)), None
        count = valid.sum(dim).clamp_(min=least)
        return losses.sum(dim).div_(count), count

    def _row_weights(self, grad_loss: Tensor, count: Tensor | None) -> Tensor:
        """Each row's weight, in a shape that broadcasts to [..., N, 1]."""
        problem = self.problem
        if problem.reduction == "none":
            return grad_loss.reshape(*self.rows_shape, 1)
        if problem.reduction == "sum":
            weights = grad_loss * problem.sum_factor
        else:
            weights = grad_loss / (max(self.rows_per_loss, 1) if count is None else count.clamp(min=1))
        if weights.ndim == 0:
            return weights
        return weights.reshape(()) if self.is_one_loss else weights.view(-1, 1, 1)
