"""The op's arguments, and its formula in their terms."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..dropout import ByteDropout
from ..precision import LOG2_E, sum_dtype
from . import reference


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    offsets: Tensor
    draws: Tensor | None
    """[tokens, heads, max_length or more]: dropout's random byte for each query and each place in its sequence."""


class Options(NamedTuple):
    max_length: int
    causal: bool
    dropout: float
    return_lse: bool
    """If not, a plan may leave the log-sum-exps out, and ignores their gradient."""
    backend: str | None


def by_formula(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    """The op's two outputs: the result, and the log-sum-exps [heads, tokens] in base 2."""
    q, k, v, offsets, draws = inputs
    longest = max(options.max_length, 1)
    factors = None if draws is None else ByteDropout(options.dropout).factors(draws[..., :longest], q.dtype)
    out, lse = reference.written_out(q, k, v, offsets, longest, causal=options.causal, factors=factors)
    return out, lse.T.to(sum_dtype(q)) * LOG2_E


def incoming_gradients(
    inputs: Inputs, options: Options, grad_outputs: Sequence[Tensor | None]
) -> tuple[Tensor, Tensor | None]:
    """Zeros stand in for that of an unused output. The log-sum-exps have one only if they were returned."""
    q, (grad_out, grad_lse) = inputs.q, grad_outputs
    if grad_out is None:
        grad_out = q.new_zeros(q.shape)
    if not options.return_lse:
        return grad_out, None
    return grad_out, q.new_zeros((q.shape[1], len(q)), dtype=sum_dtype(q)) if grad_lse is None else grad_lse


def check_offsets(offsets: Tensor, n_tokens: int, max_length: int) -> Tensor:
    """Returns the sequences' lengths. It reads the offsets, so it is for the CPU."""
    lengths = offsets.diff()
    shortest, longest = map(int, lengths.aminmax()) if len(lengths) else (0, 0)
    if offsets[0] != 0 or shortest < 0 or offsets[-1] > n_tokens:
        raise ValueError(f"offsets must rise from 0 to at most the number of tokens, which is {n_tokens}")
    if longest > max_length:
        raise ValueError(f"a sequence has {longest} tokens, but max_length is {max_length}")
    return lengths
