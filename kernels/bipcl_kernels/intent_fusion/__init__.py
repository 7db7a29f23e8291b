"""Soft assignment to prototypes, fused with the gate that mixes it back in."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..backends import choose_backend, triton_product_obstacle
from ..checks import check_count, check_shape, matching_floats
from ..registry import define_op, is_traced
from . import fallback, reference

BACKENDS = {"triton": triton_product_obstacle}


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
    x, prototypes, gate_weight = matching_floats(x=x, prototypes=prototypes, gate_weight=gate_weight)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must have shape [..., d] with d ≥ 1, got {list(x.shape)}")
    dim = x.shape[-1]
    if prototypes.ndim != 2 or prototypes.shape[0] != dim or prototypes.shape[1] == 0:
        raise ValueError(f"prototypes must have shape [{dim}, K] with K ≥ 1, got {list(prototypes.shape)}")
    check_shape("gate_weight", gate_weight, (2 * dim, dim))

    if torch.compiler.is_exporting():  # An exported graph must hold standard operators.
        return reference.intent_fusion(x, prototypes, gate_weight)
    if not is_traced(x) and _implementation(x, backend) is fallback and fallback.is_small(x, prototypes.shape[1]):
        return reference.intent_fusion(x, prototypes, gate_weight)
    if prototypes.shape[1] == 1:  # Triton 3.6 makes K = 1 a constant, and then miscompiles the gate. Twice is the same.
        prototypes = prototypes.expand(dim, 2)
    rows = x if x.ndim == 2 else x.reshape(-1, dim)
    h, z = _op(rows.contiguous(), prototypes.contiguous(), gate_weight.contiguous(), backend)
    return (h, z) if x.ndim == 2 else (h.view(x.shape), z.view(x.shape))


def _implementation(x: Tensor, backend: str | None) -> ModuleType:
    if choose_backend(backend, x, **BACKENDS) == "torch":
        return fallback
    from . import kernel

    return kernel


def _backward(gradients: list[Tensor | None], results: list[Tensor], x: Tensor, *rest: Any) -> list[Tensor]:
    (grad_h, grad_z), (*weights, backend) = gradients, rest
    grad_h = torch.zeros_like(x) if grad_h is None else grad_h
    return _implementation(x, backend).backward(grad_h, grad_z, x, *weights, *results)


_op = define_op(
    "intent_fusion",
    "Tensor x, Tensor prototypes, Tensor gate_weight, str? backend",
    lambda x, prototypes, gate_weight, backend: _implementation(x, backend).forward(x, prototypes, gate_weight),
    lambda x, prototypes, gate_weight, backend: _implementation(x, backend).allocate(x),
    _backward,
    inputs=3,
    outputs=2,
)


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
        check_count("dim", dim, 1)
        check_count("intents", intents, 1)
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
