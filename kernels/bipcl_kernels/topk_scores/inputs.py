"""The op's arguments."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..checks import check_range

Adjust = Callable[[Tensor, slice], None]


class Inputs(NamedTuple):
    queries: Tensor
    items: Tensor
    bias: Tensor | None = None
    excluded_queries: Tensor | None = None
    excluded_items: Tensor | None = None
    added_queries: Tensor | None = None
    added_items: Tensor | None = None
    added_values: Tensor | None = None

    @property
    def exclude(self) -> tuple[Tensor, Tensor] | None:
        if self.excluded_queries is None or self.excluded_items is None:
            return None
        return self.excluded_queries, self.excluded_items

    @property
    def add(self) -> tuple[Tensor, Tensor, Tensor] | None:
        if self.added_queries is None or self.added_items is None or self.added_values is None:
            return None
        return self.added_queries, self.added_items, self.added_values


class Options(NamedTuple):
    k: int
    backend: str | None
    has_adjust: bool = False


def check_pairs(inputs: Inputs) -> None:
    """The pairs' indices are in range. On a GPU this waits for the device."""
    for kind, pairs in (("excluded", inputs.exclude), ("added", inputs.add)):
        if pairs is not None:
            check_range(f"the {kind} queries", pairs[0], len(inputs.queries))
            check_range(f"the {kind} items", pairs[1], len(inputs.items))
