"""The end of a Transformer's branch in one pass: dropout, the residual sum and layer norm."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..backends import triton_row_obstacle, trusted_kernel_plan
from ..checks import FLOATS, check_count, check_number, check_optional, check_shape, check_tensor
from ..dropout import DRAW_LEVELS, ByteDropout, draw_bytes
from ..op import ByAutograd, Gradients, Plan, Request
from ..precision import sum_dtype
from ..trial import KernelOp
from . import reference
from .fallback import FallbackPlan
from .inputs import Inputs, Options

BACKENDS = {"triton": triton_row_obstacle}

AUTOGRAD_ELEMENTS = 1 << 18
"""Up to this size the time goes to dispatch, and torch differentiates the fallback faster than Python does."""


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    dropout: float = 0.0,
    eps: float = 1e-5,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns (normed, total), with `total = residual + dropout(x)` and `normed = layer_norm(total)`.

    A post-norm block goes on with `normed`. A pre-norm block gives that to its next branch, and carries `total`.

    Args:
        x, residual: [..., d]. If their dtypes differ, as they may under autocast, both take the wider.
        weight, bias: [d], in any float dtype.
        dropout: the share of x that is dropped, rounded to 256ths. Pass 0 outside training.
        backend: "torch", "triton", or None for the fastest that can run.
    """
    if torch.compiler.is_exporting():  # An exported graph must hold standard operators.
        return reference.add_layer_norm(x, residual, weight, bias, dropout=dropout, eps=eps)
    if getattr(x, "dtype", None) != getattr(residual, "dtype", None):
        check_tensor("x", x, FLOATS, None)
        check_tensor("residual", residual, FLOATS, x.device)
        dtype = torch.promote_types(x.dtype, residual.dtype)
        x, residual = x.to(dtype), residual.to(dtype)
    draws = draw_bytes(x, x.shape) if dropout and isinstance(x, Tensor) else None
    return OP(Inputs(x, residual, weight, bias, draws), Options(dropout, eps, backend))


class AddLayerNormOp(KernelOp):
    name = "add_layer_norm"
    inputs_type = Inputs
    options_type = Options
    n_outputs = 2
    unsaved_inputs = ("x", "residual")

    def check(self, inputs: Inputs, options: Options) -> Options:
        x = inputs.x
        check_tensor("x", x, FLOATS, None)
        check_tensor("residual", inputs.residual, (x.dtype,), x.device)
        if x.ndim == 0 or x.shape[-1] == 0:
            raise ValueError(f"x must have shape [..., d] with d ≥ 1, got {list(x.shape)}")
        check_shape("residual", inputs.residual, x.shape)
        check_tensor("weight", inputs.weight, FLOATS, x.device)
        check_shape("weight", inputs.weight, x.shape[-1:])
        check_optional("bias", inputs.bias, FLOATS, x.device, x.shape[-1:])
        return Options(
            check_number("dropout", options.dropout, most=1), check_number("eps", options.eps), options.backend
        )

    def make_plan(self, inputs: Inputs, options: Options, request: Request) -> Plan | ByAutograd:
        if kernels := trusted_kernel_plan(self, triton_row_obstacle, inputs, options, request):
            return kernels
        plan = FallbackPlan(inputs, options)
        if inputs.x.numel() <= AUTOGRAD_ELEMENTS and inputs.x.dtype == plan.weight_dtype and not request.traced:
            return ByAutograd(lambda inputs: plan.forward(inputs)[:2])
        return plan

    def allocate(self, inputs: Inputs, options: Options, request: Request) -> list[Tensor]:
        """The two results, and each row's mean and reciprocal standard deviation."""
        x = inputs.x
        statistics = [x.new_empty((*x.shape[:-1], 1), dtype=sum_dtype(x)) for _ in range(2)]
        return [x.new_empty(x.shape), x.new_empty(x.shape), *statistics]

    def kernel_plan(self, inputs: Inputs, options: Options, request: Request) -> Plan:
        from .kernel import KernelPlan

        return KernelPlan(inputs, options, request)

    def variant(self, inputs: Inputs, options: Options) -> tuple[int]:
        return (inputs.x.shape[-1],)

    def sample(self, inputs: Inputs, options: Options, generator: torch.Generator) -> tuple[Inputs, Options]:
        shape = (50, inputs.x.shape[-1])
        x, residual, (weight, bias, *_) = torch.randn(3, *shape, generator=generator)
        draws = torch.randint(DRAW_LEVELS, shape, generator=generator)
        return Inputs(x, residual, weight, bias, draws), options._replace(dropout=0.25, eps=0.1)

    def formula(self, inputs: Inputs, options: Options) -> tuple[Tensor, ...]:
        x, residual, weight, bias, draws = inputs
        factors = None if draws is None else ByteDropout(options.dropout).factors(draws, x.dtype)
        return reference.add_layer_norm(x, residual, weight, bias, eps=options.eps, factors=factors)

    def differentiate_formula(
        self, inputs: Inputs, options: Options, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor]
    ) -> Gradients:
        """x and the residual are not kept. Zeros and their total have the same results and the same derivatives."""
        total = saved[0] if saved[0].requires_grad else saved[0].detach().requires_grad_()
        stand_ins = inputs._replace(x=torch.zeros_like(total, requires_grad=True), residual=total)
        return super().differentiate_formula(stand_ins, options, saved, grad_outputs)


OP = AddLayerNormOp()


class AddLayerNorm(nn.Module):
    """`add_layer_norm` with the parameters of an `nn.LayerNorm`. It drops only in training."""

    def __init__(
        self,
        dim: int,
        dropout: float = 0.0,
        *,
        eps: float = 1e-5,
        bias: bool = True,
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        dim = check_count("dim", dim, 1)
        self.dropout = check_number("dropout", dropout, most=1)
        self.eps = eps
        self.backend = backend
        self.weight = nn.Parameter(torch.empty(dim, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(dim, device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        dropout = self.dropout if self.training else 0.0
        return add_layer_norm(x, residual, self.weight, self.bias, dropout=dropout, eps=self.eps, backend=self.backend)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, dropout={self.dropout}, eps={self.eps}"
