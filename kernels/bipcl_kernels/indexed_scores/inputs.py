"""The op's arguments."""

from typing import NamedTuple

from torch import Tensor


class Inputs(NamedTuple):
    queries: Tensor
    table: Tensor
    ids: Tensor


class Options(NamedTuple):
    backend: str | None
