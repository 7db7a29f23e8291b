"""The op's arguments."""

from typing import NamedTuple

from torch import Tensor


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    offsets: Tensor


class Options(NamedTuple):
    max_length: int
    causal: bool
    backend: str | None


def check_offsets(offsets: Tensor, n_tokens: int, max_length: int) -> Tensor:
    """Returns the sequences' lengths. It reads the offsets, so it is for the CPU."""
    lengths = offsets.diff()
    shortest, longest = map(int, lengths.aminmax()) if len(lengths) else (0, 0)
    if offsets[0] != 0 or shortest < 0 or offsets[-1] > n_tokens:
        raise ValueError(f"offsets must rise from 0 to at most the number of tokens, which is {n_tokens}")
    if longest > max_length:
        raise ValueError(f"a sequence has {longest} tokens, but max_length is {max_length}")
    return lengths
