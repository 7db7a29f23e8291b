"""The tensors of a contrastive loss, and how they are set against each other."""

from typing import NamedTuple

from torch import Tensor

SMALLEST_NORM = 1e-12
"""Shorter rows count as zero: they have cosine 0 with everything and get no gradient."""


class Inputs(NamedTuple):
    """The shapes are for one group."""

    queries: Tensor
    """[N, d]."""
    positives: Tensor
    """[N, d], and then any rows of other ranks."""
    negatives: Tensor | None = None
    """[M, d]."""
    temperature: Tensor | None = None
    ids: Tensor | None = None
    valid: Tensor | None = None
    """These two have a value for each row of `positives`. All groups may share them, and `negative_ids` too."""
    negative_ids: Tensor | None = None
    positive_log_q: Tensor | None = None
    negative_log_q: Tensor | None = None
    """[N] and [M], subtracted from the logits."""


class Contrast(NamedTuple):
    n_groups: int
    n_rows: int
    n_positives: int
    n_negatives: int
    """These three count the rows of `queries`, `positives` and `negatives` in a group."""
    loss_shape: tuple[int, ...]
    """Under a reduction, one loss for each group or one for all. Unreduced, both ways have 2N a group."""
    reduction: str
    temperature: float
    """1 if `Inputs` has one."""
    normalize: bool
    in_batch: bool
    """Whether the other positives are keys, before the negatives."""
    both_ways: bool = False
    """Whether the positives are queries too, against the queries."""
    own_side: bool = False
    """Whether, both ways, a row also meets the other rows of its own side."""
    sums_positive: bool = True
    """Whether the positive's logit is in the log-sum-exp. If not, it must not lie far above all negatives'."""
    ignore_index: int | None = None
    """If it is given, ids name items: this one marks a query as padding, and one below 0 marks a negative so."""

    @property
    def sum_divisor(self) -> float:
        """A symmetric loss is the mean of its two directions."""
        return 2.0 if self.both_ways and not self.own_side else 1.0
