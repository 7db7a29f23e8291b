"""What a loss tells a route, and what a route gives the loss's kernels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...launch import Launch, Pointer, Workspace, null
from ...tilings import padded_count
from .statistics import N_FIELDS

Run = Callable[..., None]


class Softmax(NamedTuple):
    """Queries [groups, n_queries, d] against keys [groups, n_keys, d], as the loss's first kernel leaves them.

    Each group's queries, ids and biases are padded to ROW_UNIT. Only a single group may have keys without padding.
    Rows that are padding are zero, and as keys they have a bias of -inf.
    """

    queries: Pointer
    keys: Pointer
    query_ids: Pointer
    key_ids: Pointer
    key_bias: Pointer
    """In base 2."""
    n_groups: int
    n_queries: int
    n_keys: int
    first_key: int = 0
    """Each group's keys before this one take no part."""
    has_ids: bool = True
    """If not, a query's id can equal only that of the key at its own position."""
    is_two_way: bool = False
    """Whether the keys are the queries."""
    swaps_sides: bool = False
    """Whether groups 2g and 2g + 1 are two sides, of which each is the other's keys."""
    match_is_positive: bool = False
    """Whether a query's id names its positive among the keys. The keys' sums then hold the positives' term too."""
    sums_positive: bool = True
    """Whether the positive's logit is in the log-sum-exp."""
    keys_need_gradient: bool = True
    bias_needs_gradient: bool = False


class Reduction(NamedTuple):
    loss_shape: tuple[int, ...]
    divisor: float = 0.0
    """What a loss's sum is divided by. 0 stands for the number of its valid queries."""
    empty_mean: float = 0.0
    unreduced_rows: int = 0
    """For a loss for each query: how many there are before each padding."""


class Route(ABC):
    """`arguments` has the core's buffers and sizes under the names that all kernels use.

    Backward leaves the loss's last kernel three kinds of sums [parts, slots, d], any of which may have no parts:
    `forward_sums` for `add_up_forward`, and `query_sums` and `key_sums` for `add_up`. Two-way has no `key_sums`.
    """

    def __init__(
        self, softmax: Softmax, reduction: Reduction, workspace: Workspace, like: Tensor, is_training: bool
    ) -> None:
        self.softmax, self.reduction, self.workspace, self.is_training = softmax, reduction, workspace, is_training
        self.device, self.dtype, self.dim = like.device, like.dtype, like.shape[-1]
        self.n_slots = softmax.n_groups * softmax.n_queries
        self.n_key_slots = softmax.n_groups * padded_count(softmax.n_keys)
        # The rows' weights change a copy of the statistics, so those are then a tensor of their own.
        self.statistics = Workspace("statistics", self.device) if reduction.unreduced_rows else workspace
        n_losses = 1 if reduction.unreduced_rows else math.prod(reduction.loss_shape)
        absent = null(torch.float32)
        self.arguments: dict[str, Any] = {
            "queries_ptr": softmax.queries,
            "keys_ptr": softmax.keys,
            "query_ids_ptr": softmax.query_ids,
            "key_ids_ptr": softmax.key_ids,
            "key_bias_ptr": softmax.key_bias,
            "scale_ptr": workspace.reserve(1),
            "statistics_ptr": self.statistics.reserve(N_FIELDS * self.n_slots),
            "counters_ptr": workspace.reserve(2 * self.n_slots, torch.int32),
            "loss_ptr": Pointer("loss", torch.float32),
            "grad_loss_ptr": Pointer("loss", torch.float32),
            "forward_sums_ptr": absent,
            "query_sums_ptr": absent,
            "key_sums_ptr": absent,
            "bias_sums_ptr": None,
            "n_forward_sums": 0,
            "n_query_sums": 0,
            "n_key_sums": 0,
            "n_bias_sums": 0,
            "n_slots": self.n_slots,
            "n_key_slots": self.n_key_slots,
            "n_queries": softmax.n_queries,
            "n_keys": softmax.n_keys,
            "first_key": softmax.first_key,
            "has_ids": int(softmax.has_ids),
            "swaps_sides": int(softmax.swaps_sides),
            "sums_positive": int(softmax.sums_positive),
            "groups_per_loss": softmax.n_groups // n_losses,
            "divisor": 1.0 if reduction.unreduced_rows else reduction.divisor,
            "empty_mean": reduction.empty_mean,
            "TWO_WAY": softmax.is_two_way,
            "MATCH_IS_POSITIVE": softmax.match_is_positive,
        }
        self.arrange(like)

    @abstractmethod
    def arrange(self, like: Tensor) -> None:
        """Cuts the work into parts, and reserves their buffers."""

    @abstractmethod
    def bind(self, inputs: Sequence[str], gradients: Sequence[str], first: Launch, last: Launch) -> tuple[Run, Run]:
        """The two passes. Forward takes the inputs, the workspace, the statistics if they are apart, and the loss.

        Backward takes the same with the loss's gradient in its place, and then the inputs' gradients.
        """

    def reserve_parts(self, n_parts: int, n_bias_sums: int) -> None:
        self.arguments |= {"parts_ptr": self.workspace.reserve(2 * n_parts * self.n_slots), "n_parts": n_parts}
        if self.softmax.bias_needs_gradient:
            sums = self.workspace.reserve(n_bias_sums * self.n_key_slots)
            self.arguments |= {"bias_sums_ptr": sums, "n_bias_sums": n_bias_sums}


def forward_names(inputs: Sequence[str]) -> tuple[str, ...]:
    return *inputs, "workspace", "statistics", "loss"
