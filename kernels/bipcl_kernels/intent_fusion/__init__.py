"""Soft assignment to prototypes, fused with the gate that mixes it back in."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import trial
from ..backends import Slower, triton_row_obstacle, trusted_kernel_plan
from ..checks import check_count, check_floats, check_shape
from ..op import Plan, Request
from ..tilings import padded_count
from ..trial import KernelOp
from . import reference
from .fallback import FallbackPlan
from .inputs import Inputs, intent_unit


def intent_fusion(
    x: Tensor, prototypes: Tensor, gate_weight: Tensor, *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Returns (h, z), with `z = softmax(x P) Pᵀ` and `h = x + sigmoid([x ‖ z] W) ⊙ z`.

    Args:
        x: [..., d].
        prototypes: P, [d, K].
        gate_weight: W, [2d, d].
        backend: "torch", "triton", or None for the fastest that can run.
    """
    if torch.compiler.is_exporting():  # An exported graph must hold standard operators.
        return reference.intent_fusion(x, prototypes, gate_weight)
    return OP(Inputs(x, prototypes, gate_weight), Options(backend))


class Options(NamedTuple):
    backend: str | None


def _triton_obstacle(x: Tensor) -> str | None:
    most = 256 // x.element_size()
    spills = (
        Slower(f"past {most} features the kernel spills, and the fallback is faster") if x.shape[-1] > most else None
    )
    return triton_row_obstacle(x, max_width=256) or spills


BACKENDS = {"triton": _triton_obstacle}


class IntentFusionOp(KernelOp):
    name = "intent_fusion"
    inputs_type = Inputs
    options_type = Options
    n_outputs = 2
    autocast = Inputs._fields

    def check(self, inputs: Inputs, options: Options) -> Options:
        x, prototypes, gate_weight = inputs
        check_floats(x=x, prototypes=prototypes, gate_weight=gate_weight)
        if x.ndim == 0 or x.shape[-1] == 0:
            raise ValueError(f"x must have shape [..., d] with d ≥ 1, got {list(x.shape)}")
        dim = x.shape[-1]
        if prototypes.ndim != 2 or prototypes.shape[0] != dim or prototypes.shape[1] == 0:
            raise ValueError(f"prototypes must have shape [{dim}, K] with K ≥ 1, got {list(prototypes.shape)}")
        check_shape("gate_weight", gate_weight, (2 * dim, dim))
        return options

    def make_plan(self, inputs: Inputs, options: Options, request: Request) -> Plan:
        return trusted_kernel_plan(self, _triton_obstacle, inputs, options, request) or FallbackPlan(inputs, request)

    def allocate(self, inputs: Inputs, options: Options, request: Request) -> list[Tensor]:
        """h, z, the gate and each row's log-sum-exp."""
        x = inputs.x
        lse = x.new_empty(padded_count(x.numel() // x.shape[-1]), dtype=torch.float32)
        return [*(x.new_empty(x.shape) for _ in range(3)), lse]

    def kernel_plan(self, inputs: Inputs, options: Options, request: Request) -> Plan:
        from .kernel import KernelPlan

        return KernelPlan(inputs, request)

    def variant(self, inputs: Inputs, options: Options) -> tuple[int, int]:
        dim, intents = inputs.prototypes.shape
        return dim, intent_unit(intents)

    def sample(self, inputs: Inputs, options: Options, generator: torch.Generator) -> tuple[Inputs, Options]:
        dim, unit = self.variant(inputs, options)
        n_rows = trial.STREAMED_ROWS
        n_intents = n_rows // 48 * 16 + (unit == 1)  # K is streamed too, but never cut into parts.
        shapes = (n_rows, dim), (dim, n_intents), (2 * dim, dim)
        x, prototypes, gate_weight = (torch.randn(shape, generator=generator) for shape in shapes)
        return Inputs(x, 2 * prototypes / dim**0.5, gate_weight / dim**0.5), options

    def formula(self, inputs: Inputs, options: Options) -> tuple[Tensor, ...]:
        return reference.intent_fusion(*inputs)


OP = IntentFusionOp()


class IntentFusion(nn.Module):
    """`intent_fusion` with its own prototypes and gate. Maps [..., dim] to (h, z) of the same shape."""

    def __init__(
        self,
        dim: int,
        intents: int,
        *,
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        dim = check_count("dim", dim, 1)
        intents = check_count("intents", intents, 1)
        self.backend = backend
        self.prototypes = nn.Parameter(torch.empty(dim, intents, device=device, dtype=dtype))
        self.gate_weight = nn.Parameter(torch.empty(2 * dim, dim, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.prototypes, std=0.1)
        nn.init.xavier_uniform_(self.gate_weight)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return intent_fusion(x, self.prototypes, self.gate_weight, backend=self.backend)

    def extra_repr(self) -> str:
        return "dim={}, intents={}".format(*self.prototypes.shape)
