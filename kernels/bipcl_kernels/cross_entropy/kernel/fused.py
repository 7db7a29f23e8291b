"""The plan for narrow rows, whose logits live only in registers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import tiles
from ...launch import Launch, Launcher
from ...op import Gradients
from ...tiles import ceil_div, matmul_options, split_loop
from ..problem import Inputs, Problem
from .plan import GRADIENT_NAMES, KernelPlan
from .softmax import softmax_backward, softmax_forward

FORWARD_TENSORS = (*Inputs._fields, "workspace", "loss", "mean_key", "mean_bias")
BACKWARD_TENSORS = (*Inputs._fields, *GRADIENT_NAMES, "workspace", "scratch", "mean_key", "grad_loss", "row_weights")


class FusedPlan(KernelPlan):
    def __init__(self, problem: Problem, inputs: Inputs, needs_gradient: frozenset[str]) -> None:
        super().__init__(problem, inputs, needs_gradient)
        self.tiling = tiles.choose_tiling(inputs.queries, long_stream=True)
        self.key_count = self.n_keys - self.first_key
        self.whole_matrix = matmul_options(inputs.queries, self.tiling) | {
            "logits_ptr": None,
            "grad_logits_ptr": None,
            "pitch": 0,
            "first_query": 0,
            "query_count": self.n_queries,
            "key_count": self.key_count,
            "first_part": 0,
            "BOUNDED": problem.is_bounded(inputs) and self.dtype != torch.float16,
            "TRANSPOSED": False,
            "UNIT": problem.size_unit,
        }
        forward = [*self.normalize_rows(), self._softmax(), self.finish_losses()]
        backward = self._backward_launches() if needs_gradient else []
        self.launch_forward = Launcher(self.device, FORWARD_TENSORS, forward)
        self.launch_backward = Launcher(self.device, BACKWARD_TENSORS, backward)

    def _softmax(self) -> Launch:
        programs = self.n_groups * ceil_div(self.n_queries, self.tiling.block_m)
        split = split_loop(self.key_count, self.tiling.block_n, programs, self.device)
        self.reserve_softmax_parts(split.parts)
        # A two-way loss gets every row's gradient from the backward walk.
        accumulates = self.needs_gradient and not self.problem.is_two_way
        parts = self.workspace.reserve(split.parts * self.query_rows * self.dim) if accumulates else None
        self.arguments |= {"query_parts_ptr": parts, "n_query_parts": split.parts}
        return Launch(
            softmax_forward, (programs, split.parts), self.arguments | self.whole_matrix | {"steps": split.steps}
        )

    def _backward_launches(self) -> list[Launch]:
        programs = self.n_groups * ceil_div(self.key_count, self.tiling.block_m)
        split = split_loop(self.n_queries, self.tiling.block_n, programs, self.device)
        size = split.parts * self.key_rows * self.dim
        self.scratch = self.workspace.or_own(4 * size * self.keys_need_gradient)
        parts = self.scratch.reserve(size) if self.keys_need_gradient else None
        self.reserve_bias_parts(split.parts)
        self.arguments |= {"key_parts_ptr": parts, "n_key_parts": split.parts}
        walk = Launch(
            softmax_backward, (programs, split.parts), self.arguments | self.whole_matrix | {"steps": split.steps}
        )
        if self.problem.is_two_way:
            finish = self.finish_gradients(query_parts_ptr=parts, n_query_parts=split.parts, PARTS_FROM_FORWARD=False)
        else:
            finish = self.finish_gradients(PARTS_FROM_FORWARD=True)
        return [walk, finish] if self.keys_need_gradient else [finish]

    def forward(self, inputs: Inputs) -> tuple[Tensor | None, ...]:
        loss, mean_key, mean_bias = self.start_forward(inputs)
        workspace = self.workspace.allocate()
        self.launch_forward(*inputs, workspace, loss, mean_key, mean_bias)
        return loss, workspace, mean_key

    def backward(self, inputs: Inputs, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> Gradients:
        workspace, mean_key = saved
        grad_loss, row_weights = self.split_weights(*grad_outputs)
        gradients = self.allocate_gradients(inputs)
        scratch = None if self.scratch is self.workspace else self.scratch.allocate()
        self.launch_backward(*inputs, *gradients, workspace, scratch, mean_key, grad_loss, row_weights)
        return gradients
