"""Self-attention within each of many short sequences that lie end to end."""

import torch
from torch import Tensor

from .. import trial
from ..backends import Slower, triton_row_obstacle, trusted_kernel_plan
from ..checks import INDICES, check_count, check_floats, check_shape, check_tensor
from ..op import Plan, Request
from ..trial import KernelOp
from . import reference
from .fallback import fallback_plan
from .inputs import Inputs, Options

SHORT = 32
"""Up to this `max_length`, the kernels take small tiles."""


def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    max_length: int,
    *,
    causal: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Returns `softmax(q kᵀ / √e) v` for each sequence and head, in the shape of q.

    Args:
        q, k, v: [tokens, heads, e]. They may be slices of one projection.
        offsets: integers [B + 1], rising from 0. Sequence b is the tokens from `offsets[b]` up to `offsets[b + 1]`, and
            may be empty. Tokens past the last offset are filler: their result and gradients are 0, whatever they hold.
        max_length: no sequence is longer.
        causal: whether a token sees only itself and those before it.
        backend: "torch", "triton", or None for the fastest that can run.
    """
    return OP(Inputs(q, k, v, offsets), Options(max_length, causal, backend))


def _triton_obstacle(x: Tensor) -> str | None:
    spills = Slower("past 64 features in float32 the kernel spills") if x.shape[-1] * x.element_size() > 256 else None
    return triton_row_obstacle(x, max_width=128) or spills


BACKENDS = {"triton": _triton_obstacle}


class RaggedAttention(KernelOp):
    name = "ragged_attention"
    inputs_type = Inputs
    options_type = Options
    autocast = ("q", "k", "v")
    first_saved = 0

    def check(self, inputs: Inputs, options: Options) -> Options:
        q, k, v, offsets = inputs
        check_floats(q=q, k=k, v=v)
        if q.ndim != 3 or q.shape[1] == 0 or q.shape[2] == 0:
            raise ValueError(f"q must have shape [tokens, heads, e] with heads, e ≥ 1, got {list(q.shape)}")
        check_shape("k", k, q.shape)
        check_shape("v", v, q.shape)
        check_tensor("offsets", offsets, INDICES, q.device)
        if offsets.ndim != 1 or offsets.shape[0] == 0:
            raise ValueError(f"offsets must have shape [B + 1], got {list(offsets.shape)}")
        return Options(check_count("max_length", options.max_length, 0), bool(options.causal), options.backend)

    def make_plan(self, inputs: Inputs, options: Options, request: Request) -> Plan:
        plan = trusted_kernel_plan(self, _triton_obstacle, inputs, options, request)
        return plan or fallback_plan(inputs, options, request)

    def allocate(self, inputs: Inputs, options: Options, request: Request) -> list[Tensor]:
        """The result, and each head's log-sum-exps."""
        q = inputs.q
        return [q.new_empty(q.shape), q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)]

    def kernel_plan(self, inputs: Inputs, options: Options, request: Request) -> Plan:
        from .kernel import KernelPlan

        return KernelPlan(inputs, options, request, is_short=options.max_length <= SHORT)

    def variant(self, inputs: Inputs, options: Options) -> tuple[int, bool, bool]:
        return inputs.q.shape[2], options.causal, options.max_length <= SHORT

    def sample(self, inputs: Inputs, options: Options, generator: torch.Generator) -> tuple[Inputs, Options]:
        longest = SHORT if options.max_length <= SHORT else trial.STREAMED_ROWS // 3
        offsets = torch.tensor([0, 3, 1, 0, longest, 9, 20]).cumsum(0)
        q, k, v = torch.randn(3, int(offsets[-1]) + 5, 2, inputs.q.shape[2], generator=generator)
        return Inputs(q, k, v, offsets), options._replace(max_length=longest)

    def formula(self, inputs: Inputs, options: Options) -> tuple[Tensor]:
        longest = max(options.max_length, 1)
        return (reference.ragged_attention(*inputs, longest, causal=options.causal, attend=reference.attention),)


OP = RaggedAttention()
