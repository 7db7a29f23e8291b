"""What the four losses have in common: their tensors, and a description of the softmax over them."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from ..precision import LOG2_E, SAFE_EXPONENT
from ..trial import size_unit

SMALLEST_NORM = 1e-12
"""Shorter rows count as zero: they have cosine 0 with everything and get no gradient."""


class Inputs(NamedTuple):
    """The shapes are for one group. Each loss uses some of the fields."""

    queries: Tensor
    """[N, d]."""
    positives: Tensor | None = None
    """[N, d], and then any rows of other ranks."""
    negatives: Tensor | None = None
    """[M, d]."""
    temperature: Tensor | None = None
    bias: Tensor | None = None
    """[M], added to the negatives' logits."""
    positive_log_q: Tensor | None = None
    negative_log_q: Tensor | None = None
    """[N] and [M], subtracted from the logits."""
    ids: Tensor | None = None
    negative_ids: Tensor | None = None
    """A key is no negative for a query with the same id. Without `negative_ids`, a negative's id is its position."""
    valid: Tensor | None = None
    """Booleans, like `ids` one for each row of `positives`. A row that is not valid has loss 0 and is no negative."""


class Gradients(NamedTuple):
    """A gradient for each field of `Inputs`."""

    queries: Tensor | None = None
    positives: Tensor | None = None
    negatives: Tensor | None = None
    temperature: Tensor | None = None
    bias: Tensor | None = None
    positive_log_q: None = None
    negative_log_q: None = None
    ids: None = None
    negative_ids: None = None
    valid: None = None


class Pairing(enum.Enum):
    """Where a query's positive is, and which rows are its negatives."""

    SEPARATE = enum.auto()
    """Its row of `positives`, against `negatives`."""
    IN_BATCH = enum.auto()
    """The same, against the other positives too."""
    TARGETS = enum.auto()
    """The row of `negatives` that its id names, against the others."""
    SYMMETRIC = enum.auto()
    """As IN_BATCH, and the positives are also queries, against the other queries."""
    VIEWS = enum.auto()
    """As SYMMETRIC, against the other rows of both sides."""


class Problem(NamedTuple):
    pairing: Pairing
    cosine: bool
    """Whether rows are scaled to unit length first."""
    n_groups: int
    n_rows: int
    n_positives: int
    n_negatives: int
    """These three count the rows of `queries`, `positives` and `negatives` in a group."""
    temperature: float
    """1 if `Inputs` has one."""
    reduction: str
    loss_shape: tuple[int, ...]
    """Under a reduction, one loss for each group or one for all. Two-way pairings otherwise have 2N a group."""
    ignore_index: int | None = None
    """If it is given, ids are targets: a query with this id is not valid, and other ids below 0 are refused."""
    smoothing: float = 0.0

    @property
    def is_two_way(self) -> bool:
        return self.pairing in (Pairing.SYMMETRIC, Pairing.VIEWS)

    @property
    def size_unit(self) -> int:
        return size_unit(self.n_rows, self.n_positives, self.n_negatives)

    @property
    def sum_factor(self) -> float:
        """A symmetric loss is the mean of its two directions."""
        return 0.5 if self.pairing is Pairing.SYMMETRIC and self.reduction == "sum" else 1.0

    @property
    def target_error(self) -> str:
        if self.pairing is Pairing.TARGETS:
            return f"target must lie in [0, {self.n_negatives}) or equal ignore_index ({self.ignore_index})"
        return f"positive_ids must be at least 0 or equal ignore_index ({self.ignore_index})"

    def is_bounded(self, inputs: Inputs) -> bool:
        """Whether the logits are known, without reading a tensor, to be safe to exponentiate as they are."""
        return self.cosine and inputs.temperature is None and LOG2_E / self.temperature <= SAFE_EXPONENT


def check_targets(problem: Problem, ids: Tensor, valid: Tensor | None) -> bool:
    """Refuses a target out of range, and returns whether any may be ignored. On a GPU it asserts without waiting."""
    assert problem.ignore_index is not None
    limit = problem.n_negatives - 1 if problem.pairing is Pairing.TARGETS else torch.iinfo(ids.dtype).max
    if ids.is_cpu and ids.numel():
        low, high = map(int, torch.aminmax(ids))
        if low >= 0 and high <= limit:
            return low <= problem.ignore_index <= high
    is_wrong = ((ids < 0) | (ids > limit)) & (ids != problem.ignore_index)
    if valid is not None:
        is_wrong &= valid
    if not ids.is_cpu:
        torch._assert_async(~is_wrong.any(), problem.target_error)
    elif is_wrong.any():
        raise IndexError(f"{problem.target_error}, got {int(ids[is_wrong][0])}")
    return True
