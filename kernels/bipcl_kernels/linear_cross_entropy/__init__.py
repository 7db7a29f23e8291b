"""A linear layer and the cross-entropy of its outputs, without stored logits."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import trial
from ..checks import (
    FLOATS,
    INDICES,
    check_count,
    check_floats,
    check_integer,
    check_number,
    check_optional,
    check_shape,
    check_tensor,
)
from ..cross_entropy import Extent, Loss
from ..cross_entropy.checks import check_reduction, valid_targets
from ..cross_entropy.one_pass import LossAndGradients
from ..cross_entropy.reference import without_padding
from ..op import ByAutograd, Plan, Request, has_wrapper, is_traced
from ..precision import sum_dtype
from . import fallback, reference
from .inputs import Inputs, Options


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    options: Any = None,
    backend: str | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(input, linear_weight, linear_bias), target)`, in fp32 (fp64 for fp64 inputs).

    Args:
        input: [..., d], such as [B, T, d].
        linear_weight: [V, d], a row for each class or item.
        target: integers [...], each in [0, V) or equal to `ignore_index`.
        linear_bias: [V].
        weight: torch's class weights, which must be None.
        reduction: "mean" or "sum" over the targets that are not ignored, or "none" for [...]. As in torch, the mean
            of no targets is NaN.
        ignore_index: the target that marks padding, whose input may even be NaN. None means -100.
        label_smoothing: the share of each target that is spread over all classes.
        options: torch's settings for its own chunking, which have no effect here.
        backend: "torch", "triton", or None for the fastest that can run.
    """
    _refuse_class_weights(weight)
    if getattr(target, "dtype", None) == torch.uint8:
        target = target.long()
    inputs = Inputs(input, linear_weight, target, linear_bias)
    own_options = Options(-100 if ignore_index is None else ignore_index, label_smoothing, reduction, backend)
    if label_smoothing != 0 and (is_traced(input) or has_wrapper(inputs)):  # The registered operator does not smooth.
        return _smoothed(inputs, own_options)
    return OP(inputs, own_options)


def _refuse_class_weights(weight: Any) -> None:
    if weight is not None:
        raise ValueError("class weights are not supported: pass reduction='none', and weight those losses by target")


def _smoothed(inputs: Inputs, options: Options) -> Tensor:
    smoothing = check_number("label_smoothing", options.label_smoothing, most=1)
    return OP(inputs, options._replace(label_smoothing=0.0)) + smoothing * _smoothing_term(inputs, options)


def _smoothing_term(inputs: Inputs, options: Options) -> Tensor:
    """How far the target's logit lies above the mean logit. That is linear in the weights, so it needs no logits."""
    x, weight, target, bias = inputs
    dtype, is_target = sum_dtype(x), target != options.ignore_index
    target = target.where(is_target, 0)
    towards_target = F.embedding(target, weight).to(dtype) - weight.mean(0, dtype=dtype)
    leads = (without_padding(x, is_target) * towards_target).sum(-1)
    if bias is not None:
        leads = leads + (F.embedding(target, bias[:, None])[..., 0] - bias.mean(dtype=dtype)).where(is_target, 0)
    if options.reduction == "none":
        return leads
    return leads.sum() if options.reduction == "sum" else leads.sum() / is_target.sum().clamp(min=1)


class LinearCrossEntropy(Loss):
    name = "linear_cross_entropy"
    inputs_type = Inputs
    options_type = Options
    autocast = ("input", "linear_weight")

    def check(self, inputs: Inputs, options: Options) -> Options:
        x, weight = inputs.input, inputs.linear_weight
        check_floats(input=x, linear_weight=weight)
        if x.ndim == 0 or x.shape[-1] == 0:
            raise ValueError(f"input must have shape [..., d] with d ≥ 1, got {list(x.shape)}")
        if weight.ndim != 2 or weight.shape[0] == 0 or weight.shape[1] != x.shape[-1]:
            raise ValueError(f"linear_weight must have shape [V, {x.shape[-1]}] with V ≥ 1, got {list(weight.shape)}")
        check_tensor("target", inputs.target, INDICES, x.device)
        check_shape("target", inputs.target, x.shape[:-1])
        check_optional("linear_bias", inputs.linear_bias, FLOATS, x.device, weight.shape[:1])
        check_reduction(options.reduction)
        ignore_index = check_integer("ignore_index", options.ignore_index)
        smoothing = check_number("label_smoothing", options.label_smoothing, most=1)
        return Options(ignore_index, smoothing, options.reduction, options.backend)

    def make_plan(self, inputs: Inputs, options: Options, request: Request) -> Plan | ByAutograd:
        if not options.label_smoothing:
            return super().make_plan(inputs, options, request)
        if isinstance(self.plan(inputs, options._replace(label_smoothing=0.0)), ByAutograd):
            return ByAutograd(self.wide_formula(inputs, options))
        return ByAutograd(functools.partial(_smoothed, options=options))

    def extent(self, inputs: Inputs, options: Options) -> Extent:
        loss_shape = tuple(inputs.target.shape) if options.reduction == "none" else ()
        return Extent(1, inputs.target.numel(), inputs.linear_weight.shape[0], loss_shape)

    def formula(self, inputs: Inputs, options: Options) -> tuple[Tensor]:
        x, weight, target, bias = inputs
        x = without_padding(x, valid_targets(target, None, options.ignore_index, n_classes=weight.shape[0]))
        loss = reference.linear_cross_entropy(
            x if x.ndim == 2 else x.reshape(-1, x.shape[-1]),
            weight,
            target.flatten().long(),
            linear_bias=None if bias is None else bias.to(x.dtype),
            reduction=options.reduction,
            ignore_index=options.ignore_index,
            label_smoothing=options.label_smoothing,
        )
        return (loss.view(target.shape) if options.reduction == "none" else loss,)

    def by_tiles(self, inputs: Inputs, options: Options, needs_gradient: frozenset[str]) -> LossAndGradients:
        return functools.partial(fallback.loss_and_gradients, options, needs_gradient)

    def kernel_plan(self, inputs: Inputs, options: Options, request: Request) -> Plan:
        from .kernel import KernelPlan

        return KernelPlan(inputs, options, request.needs_gradient)

    def variant(self, inputs: Inputs, options: Options) -> tuple[int, str]:
        return inputs.input.shape[-1], options.reduction

    def sample(self, inputs: Inputs, options: Options, generator: torch.Generator) -> tuple[Inputs, Options]:
        dim = inputs.input.shape[-1]
        size = trial.streamed_rows(dim)
        x, weight = torch.randn(2, size, dim, generator=generator)
        target = torch.randint(size, (size,), generator=generator)
        target[::7] = options.ignore_index
        return Inputs(x, weight / dim**0.5, target, torch.randn(size, generator=generator)), options


OP = LinearCrossEntropy()


class LinearCrossEntropyLoss(nn.Module):
    """`linear_cross_entropy` with its own `linear`, which also gives the logits where they are wanted."""

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        reduction: str = "mean",
        weight: None = None,
        ignore_index: int | None = -100,
        label_smoothing: float = 0.0,
        options: Any = None,
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _refuse_class_weights(weight)
        in_features = check_count("in_features", in_features, 1)
        num_classes = check_count("num_classes", num_classes, 1)
        self.linear = nn.Linear(in_features, num_classes, bias, device, dtype)
        self.reduction = reduction
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.backend = backend

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return linear_cross_entropy(
            input,
            self.linear.weight,
            target,
            linear_bias=self.linear.bias,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            backend=self.backend,
        )
