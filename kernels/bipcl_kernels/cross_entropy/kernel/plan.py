"""What the plans for narrow and for wide rows share: the kernels' arguments, and the launches that go row by row."""

import math
from typing import Any

import torch
from torch import Tensor

from ... import backends
from ...launch import Launch, Pointer, Workspace, empty_like, pointers_to
from ...op import Plan
from ...tiles import ceil_div, row_options
from ..problem import Gradients, Inputs, Pairing, Problem, check_targets
from .rows import finish_gradients, finish_losses, normalize_rows

GRADIENT_NAMES = tuple(f"grad_{name}" for name in Gradients._fields)
FLOAT16_LIFT = 8192.0
"""Probabilities would underflow float16, so they enter backward's products multiplied by this."""


class KernelPlan(Plan):
    """`arguments` holds the kernels' parameters by name. Subclasses add those that depend on how logits are made."""

    def __init__(self, problem: Problem, inputs: Inputs, needs_gradient: frozenset[str]) -> None:
        self.problem = problem
        self.needs_gradient = needs_gradient
        self.gradient_places = [Inputs._fields.index(name) for name in needs_gradient]
        self.device, self.dtype, self.dim = inputs.queries.device, inputs.queries.dtype, inputs.queries.shape[-1]
        self.workspace = Workspace("workspace", self.device)
        self.row_options = row_options(self.dim)

        # The sizes as the softmax sees them.
        pairing = problem.pairing
        self.n_groups = problem.n_groups * (2 if pairing is Pairing.SYMMETRIC else 1)
        self.n_queries = problem.n_rows * (2 if pairing is Pairing.VIEWS else 1)
        self.n_keys = problem.n_negatives + (problem.n_positives if problem.cosine else 0)
        self.n_keys = self.n_queries if problem.is_two_way else self.n_keys
        self.first_key = problem.n_positives if problem.cosine and pairing is Pairing.SEPARATE else 0
        self.query_rows, self.key_rows = self.n_groups * self.n_queries, self.n_groups * self.n_keys
        self.n_losses = 1 if problem.reduction == "none" else math.prod(problem.loss_shape)

        self.query_programs = ceil_div(self.query_rows, self.row_options["BLOCK_M"])
        self.key_programs = 0 if problem.is_two_way else ceil_div(self.key_rows, self.row_options["BLOCK_M"])
        self.keys_need_gradient = (
            problem.is_two_way
            or not needs_gradient.isdisjoint({"negatives", "bias"})
            or (pairing is Pairing.IN_BATCH and "positives" in needs_gradient)
        )
        self.ids_are_targets = problem.ignore_index is not None and inputs.ids is not None
        # On a GPU the kernel asserts this.
        self.host_checks_targets = self.ids_are_targets and not backends.on_gpu(inputs.queries)

        self.pointers = pointers_to(inputs)
        rows = self._unit_rows(inputs) if problem.cosine else self._raw_rows()
        self.arguments = self._sizes() | rows | self._statistics() | self._gradients()

    def _sizes(self) -> dict[str, Any]:
        problem, pairing = self.problem, self.problem.pairing
        return {
            "n_input_groups": problem.n_groups,
            "n_rows": problem.n_rows,
            "n_positives": problem.n_positives,
            "n_negatives": problem.n_negatives,
            "n_groups": self.n_groups,
            "groups_per_loss": self.n_groups // self.n_losses,
            "n_queries": self.n_queries,
            "n_keys": self.n_keys,
            "first_key": self.first_key,
            "query_programs": self.query_programs,
            "temperature_ptr": self.pointers.temperature,
            "scale": 1 / problem.temperature,
            "smoothing": problem.smoothing,
            "sum_factor": problem.sum_factor,
            "ignore_index": problem.ignore_index or 0,
            "LIFT": FLOAT16_LIFT if self.dtype == torch.float16 else 1.0,
            "COSINE": problem.cosine,
            "IN_BATCH": pairing not in (Pairing.SEPARATE, Pairing.TARGETS),
            "IDS_ARE_TARGETS": self.ids_are_targets,
            "TARGETS": pairing is Pairing.TARGETS,
            "TWO_WAY": problem.is_two_way,
            "TWO_SIDES": pairing is Pairing.SYMMETRIC,
            "REDUCTION": problem.reduction,
        }

    def _raw_rows(self) -> dict[str, Any]:
        """Dot products read the inputs where they are."""
        pointers = self.pointers
        return {
            "queries_ptr": pointers.queries,
            "keys_ptr": pointers.negatives,
            "positives_ptr": pointers.positives or pointers.negatives,
            "positive_stride": self.n_queries,
            "query_inverse_norms_ptr": None,
            "key_inverse_norms_ptr": None,
            "query_ids_ptr": pointers.ids,
            "key_ids_ptr": pointers.negative_ids,
            "query_valid_ptr": pointers.valid,
            "key_valid_ptr": None,
            "key_bias_ptr": pointers.bias,
            "key_log_q_ptr": pointers.negative_log_q,
            "positive_log_q_ptr": pointers.positive_log_q,
        }

    def _unit_rows(self, inputs: Inputs) -> dict[str, Any]:
        """Cosines read what `normalize_rows` has written."""
        problem, pointers = self.problem, self.pointers
        has_ids = inputs.ids is not None or problem.pairing is Pairing.VIEWS
        has_wide_ids = any(x is not None and x.dtype == torch.int64 for x in (inputs.ids, inputs.negative_ids))
        id_dtype = torch.int64 if has_wide_ids else torch.int32

        def reserve(name: str, count: int) -> tuple[Pointer | None, ...]:
            return (
                self.reserve_units(name, count),
                self.workspace.reserve(count),
                self.workspace.reserve(count, id_dtype) if has_ids else None,
                None if inputs.valid is None else self.workspace.reserve(count, torch.int8),
            )

        def group_stride(x: Tensor | None, count: int) -> int:
            """0 if all groups share one row of values."""
            return count if x is not None and x.numel() > count else 0

        for_queries = reserve("unit_queries", self.query_rows)
        for_keys = for_queries if problem.is_two_way else reserve("unit_keys", self.key_rows)
        queries, query_inverse_norms, query_ids, query_valid = for_queries
        keys, key_inverse_norms, key_ids, key_valid = for_keys
        return {
            "a_ptr": pointers.queries,
            "b_ptr": pointers.positives,
            "negatives_ptr": pointers.negatives,
            "ids_ptr": pointers.ids,
            "negative_ids_ptr": pointers.negative_ids,
            "valid_ptr": pointers.valid,
            "ids_stride": group_stride(inputs.ids, problem.n_positives),
            "negative_ids_stride": group_stride(inputs.negative_ids, problem.n_negatives),
            "valid_stride": group_stride(inputs.valid, problem.n_positives),
            "queries_ptr": queries,
            "keys_ptr": keys,
            "positives_ptr": keys,
            "positive_stride": self.n_keys,
            "query_inverse_norms_ptr": query_inverse_norms,
            "key_inverse_norms_ptr": key_inverse_norms,
            "query_ids_ptr": query_ids,
            "key_ids_ptr": key_ids,
            "query_valid_ptr": query_valid,
            "key_valid_ptr": key_valid,
            "key_bias_ptr": None,
            "key_log_q_ptr": None,
            "positive_log_q_ptr": None,
        }

    def reserve_units(self, name: str, count: int) -> Pointer:
        return self.workspace.reserve(count * self.dim, self.dtype)

    def _statistics(self) -> dict[str, Any]:
        """What forward finds out about each row and each loss."""
        reserve, is_reduced = self.workspace.reserve, self.problem.reduction != "none"
        is_training, is_smoothed = bool(self.needs_gradient), self.problem.smoothing > 0
        self.loss_programs = self.n_losses * ceil_div(self.query_rows // self.n_losses, self.row_options["BLOCK_M"])
        return {
            "loss_ptr": Pointer("loss", torch.float32),
            "lse_ptr": reserve(self.query_rows) if is_training else None,
            "miss_ptr": reserve(self.query_rows) if is_training else None,
            "loss_sums_ptr": reserve(self.loss_programs) if is_reduced else None,
            "row_counts_ptr": reserve(self.loss_programs) if is_reduced else None,
            "normalizer_ptr": reserve(self.n_losses) if is_reduced else None,
            "counters_ptr": reserve(self.n_groups, torch.int32),
            "mean_key_ptr": Pointer("mean_key", torch.float32) if is_smoothed else None,
            "mean_bias_ptr": Pointer("mean_bias", torch.float32) if is_smoothed and self.pointers.bias else None,
        }

    def _gradients(self) -> dict[str, Any]:
        needed, is_reduced = self.needs_gradient, self.problem.reduction != "none"
        results = {
            f"grad_{name}_ptr": Pointer(f"grad_{name}", getattr(self.pointers, name).dtype) if name in needed else None
            for name in ("queries", "positives", "negatives", "bias", "temperature")
        }
        return results | {
            "grad_loss_ptr": Pointer("grad_loss", torch.float32) if is_reduced or self.dtype == torch.float16 else None,
            "row_weights_ptr": None if is_reduced else Pointer("row_weights", torch.float32),
            "temperature_sums_ptr": self.workspace.reserve(self.query_programs) if "temperature" in needed else None,
        }

    def reserve_softmax_parts(self, n_parts: int) -> None:
        self.arguments["n_softmax_parts"] = n_parts
        self.arguments["row_max_ptr"] = self.workspace.reserve(n_parts * self.query_rows)
        self.arguments["sum_exp_ptr"] = self.workspace.reserve(n_parts * self.query_rows)

    def reserve_bias_parts(self, n_parts: int) -> None:
        is_needed = "bias" in self.needs_gradient
        self.arguments["n_bias_parts"] = n_parts
        self.arguments["bias_parts_ptr"] = self.workspace.reserve(n_parts * self.key_rows) if is_needed else None

    def normalize_rows(self) -> list[Launch]:
        grid = (self.query_programs + self.key_programs,)
        return [Launch(normalize_rows, grid, self.arguments | self.row_options)] if self.problem.cosine else []

    def finish_losses(self) -> Launch:
        asserts = {"debug": True} if self.ids_are_targets else {}
        return Launch(finish_losses, (self.loss_programs,), self.arguments | self.row_options | asserts)

    def finish_gradients(self, **parts: Any) -> Launch:
        has_key_gradient = self.keys_need_gradient or (self.problem.cosine and "positives" in self.needs_gradient)
        grid = (self.query_programs + (self.key_programs if has_key_gradient else 0),)
        return Launch(finish_gradients, grid, self.arguments | self.row_options | parts)

    def start_forward(self, inputs: Inputs) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Returns an empty loss and, for label smoothing, the means of the keys and of the bias."""
        if self.host_checks_targets:
            check_targets(self.problem, inputs.ids, inputs.valid)  # type: ignore[arg-type]
        loss = torch.empty(size=self.problem.loss_shape, dtype=torch.float32, device=self.device)
        if not self.problem.smoothing:
            return loss, None, None
        mean_key, mean_bias = (
            x if x is None else x.mean(0, dtype=torch.float32) for x in (inputs.negatives, inputs.bias)
        )
        return loss, mean_key, mean_bias

    def split_weights(self, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The incoming gradient as a weight for each loss, times a weight for each row."""
        if self.problem.reduction != "none":
            return grad_output, None
        if self.dtype != torch.float16:
            return None, grad_output
        largest = grad_output.abs().amax().clamp_(min=1e-30)  # The rows' weights must fit float16.
        return largest, grad_output / largest

    def allocate_gradients(self, inputs: Inputs) -> list[Tensor | None]:
        """For each input, an empty gradient or None."""
        gradients: list[Tensor | None] = [None] * len(inputs)
        for place in self.gradient_places:
            gradients[place] = empty_like(inputs[place])
        return gradients
