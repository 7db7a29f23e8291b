"""Self-attention within each of many short sequences that lie end to end."""

from typing import Any

import torch
from torch import Tensor

from .. import trial
from ..backends import Slower, triton_row_obstacle, trusted_kernel_plan
from ..checks import INDICES, check_count, check_floats, check_number, check_shape, check_tensor
from ..dropout import DRAW_LEVELS, draw_bytes
from ..op import Plan, Request
from ..precision import LOG2_E, sum_dtype
from ..trial import KernelOp
from .buckets import MIN_DENSE_LENGTH
from .fallback import fallback_plan
from .inputs import Inputs, Options, by_formula

SHORT = 32
"""Up to this `max_length`, the kernels take small tiles."""
WIDEST_WITH_DROPOUT = 64
"""With dropout, wider heads take small tiles too, since large ones would spill."""


def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    max_length: int,
    *,
    causal: bool = False,
    dropout: float = 0.0,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Returns `dropout(softmax(q kᵀ / √e)) v` for each sequence and head, in the shape of q.

    Args:
        q, k, v: [tokens, heads, e]. They may be slices of one projection.
        offsets: integers [B + 1], rising from 0. Sequence b is the tokens from `offsets[b]` up to `offsets[b + 1]`, and
            may be empty. Tokens past the last offset are filler: their result and gradients are 0, whatever they hold.
        max_length: no sequence is longer.
        causal: whether a token sees only itself and those before it.
        dropout: the share of the attention weights that is dropped, rounded to 256ths. Pass 0 outside training. The
            draw takes `max_length` bytes for each token and head.
        return_lse: whether to return a pair: the result, and the log-sum-exp of each query's scores, [tokens, heads]
            in fp32 (fp64 for fp64 inputs). It has a gradient, and serves to merge the result with that of other keys.
        backend: "torch", "triton", or None for the fastest that can run.
    """
    draws = _draw(q, check_count("max_length", max_length, 0)) if dropout and isinstance(q, Tensor) else None
    out, lse = OP(Inputs(q, k, v, offsets, draws), Options(max_length, causal, dropout, return_lse, backend))
    return (out, lse.T / LOG2_E) if return_lse else out


def _draw(q: Tensor, max_length: int) -> Tensor:
    return draw_bytes(q, (*q.shape[:2], max(max_length, MIN_DENSE_LENGTH)))


def _triton_obstacle(x: Tensor) -> str | None:
    spills = Slower("past 64 features in float32 the kernel spills") if x.shape[-1] * x.element_size() > 256 else None
    return triton_row_obstacle(x, max_width=128) or spills


BACKENDS = {"triton": _triton_obstacle}


class RaggedAttention(KernelOp):
    name = "ragged_attention"
    inputs_type = Inputs
    options_type = Options
    autocast = ("q", "k", "v")
    n_outputs = 2
    first_saved = 0

    def check(self, inputs: Inputs, options: Options) -> Options:
        q, k, v, offsets, _ = inputs
        check_floats(q=q, k=k, v=v)
        if q.ndim != 3 or q.shape[1] == 0 or q.shape[2] == 0:
            raise ValueError(f"q must have shape [tokens, heads, e] with heads, e ≥ 1, got {list(q.shape)}")
        check_shape("k", k, q.shape)
        check_shape("v", v, q.shape)
        check_tensor("offsets", offsets, INDICES, q.device)
        if offsets.ndim != 1 or offsets.shape[0] == 0:
            raise ValueError(f"offsets must have shape [B + 1], got {list(offsets.shape)}")
        max_length = check_count("max_length", options.max_length, 0)
        dropout = check_number("dropout", options.dropout, most=1)
        return Options(max_length, bool(options.causal), dropout, bool(options.return_lse), options.backend)

    def make_plan(self, inputs: Inputs, options: Options, request: Request) -> Plan:
        plan = trusted_kernel_plan(self, _triton_obstacle, inputs, options, request)
        return plan or fallback_plan(inputs, options, request)

    def allocate(self, inputs: Inputs, options: Options, request: Request) -> list[Tensor]:
        """The result, and each head's log-sum-exps in base 2."""
        q = inputs.q
        return [q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]), dtype=sum_dtype(q))]

    def kernel_plan(self, inputs: Inputs, options: Options, request: Request) -> Plan:
        from .kernel import KernelPlan

        would_spill = inputs.draws is not None and inputs.q.shape[2] > WIDEST_WITH_DROPOUT
        return KernelPlan(inputs, options, request, small_tiles=options.max_length <= SHORT or would_spill)

    def variant(self, inputs: Inputs, options: Options) -> tuple[int, bool, bool]:
        return inputs.q.shape[2], options.causal, options.max_length <= SHORT

    def sample(self, inputs: Inputs, options: Options, generator: torch.Generator) -> tuple[Inputs, Options]:
        longest = SHORT if options.max_length <= SHORT else trial.STREAMED_ROWS // 3
        offsets = torch.tensor([0, 3, 1, 0, longest, 9, 20]).cumsum(0)
        q, k, v = torch.randn(3, int(offsets[-1]) + 5, 2, inputs.q.shape[2], generator=generator)
        draws = torch.randint(DRAW_LEVELS, (*q.shape[:2], longest), generator=generator)
        dropout = 0.0 if inputs.draws is None else 0.25
        return Inputs(q, k, v, offsets, draws), options._replace(max_length=longest, dropout=dropout, return_lse=True)

    def formula(self, inputs: Inputs, options: Options) -> tuple[Tensor, Tensor]:
        return by_formula(inputs, options)


OP = RaggedAttention()
