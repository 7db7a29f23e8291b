"""What the fallback's three methods share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..problem import Problem
from .operands import OperandGradients, Operands

DENSE_ID_ELEMENTS = 1 << 14
"""In a larger tile on the CPU, finding the few equal ids costs less than comparing all pairs."""

Scale = Any
"""1 / temperature: a number, or on a GPU a tensor."""


class Setting(NamedTuple):
    problem: Problem
    product_dtype: torch.dtype
    sum_dtype: torch.dtype
    is_training: bool
    keys_need_gradient: bool
    bias_needs_gradient: bool


class Method(ABC):
    def __init__(self, setting: Setting) -> None:
        self.setting = setting

    @abstractmethod
    def forward(self, operands: Operands, scale: Scale) -> Sequence[Any]:
        """Returns each query's loss, which may be anything where it is not valid, and what `backward` needs."""

    @abstractmethod
    def backward(self, operands: Operands, scale: Scale, saved: Sequence[Any], weights: Tensor) -> OperandGradients:
        """The gradients of Σ weight · loss over the valid queries. `weights` broadcasts to [N, 1]."""


def valid_weights(weights: Tensor, valid: Tensor | None) -> Tensor:
    return weights if valid is None else torch.where(valid.unsqueeze(-1), weights, 0)


def exclude_equal_ids(logits: Tensor, query_ids: Tensor, key_ids: Tensor | None, first_key: int = 0) -> None:
    """Sets logits [..., N, M] to -inf where the ids are equal. Without `key_ids`, keys count up from `first_key`."""
    if key_ids is None:
        key_ids = torch.arange(first_key, first_key + logits.shape[-1], device=logits.device)
    if logits.ndim == 3 or not logits.is_cpu or logits.numel() <= DENSE_ID_ELEMENTS:
        logits.masked_fill_(query_ids.unsqueeze(-1) == key_ids.unsqueeze(-2), -math.inf)
        return
    ordered, order = key_ids.long().sort()
    query_ids = query_ids.long().contiguous()
    first, stop = (torch.searchsorted(ordered, query_ids, right=right) for right in (False, True))
    counts = stop - first  # A query's equals are ordered[first:stop].
    rows = torch.repeat_interleave(counts)
    places = torch.arange(len(rows), device=rows.device) + (stop - counts.cumsum(0))[rows]
    logits[rows, order[places]] = -math.inf
