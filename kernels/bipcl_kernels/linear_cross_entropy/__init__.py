"""A linear layer and the cross-entropy of its outputs, without stored logits."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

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
from ..cross_entropy import CrossEntropyOp, Inputs, Pairing, Problem, check_common
from . import reference


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    backend: str | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(input, linear_weight, linear_bias), target)`, in fp32 (fp64 for fp64 inputs).

    Args:
        input: [..., d], such as [B, T, d].
        linear_weight: [V, d], a row for each class or item.
        target: integers [...], each in [0, V) or equal to `ignore_index`.
        linear_bias: [V].
        reduction: "mean" or "sum" over the targets that are not ignored, or "none" for [...]. As in torch, the mean
            of no targets is NaN.
        ignore_index: the target of a position that is padding. None means -100.
        label_smoothing: the share of each target that is spread over all classes.
        backend: "torch", "triton", or None for the fastest that can run.
    """
    options = Options(-100 if ignore_index is None else ignore_index, label_smoothing, reduction, backend)
    return OP(Inputs(input, negatives=linear_weight, bias=linear_bias, ids=target), options)


class Options(NamedTuple):
    ignore_index: int
    label_smoothing: float
    reduction: str
    backend: str | None


class LinearCrossEntropy(CrossEntropyOp):
    name = "linear_cross_entropy"
    options_type = Options

    def check(self, inputs: Any, options: Options) -> Options:
        x, weight = inputs.queries, inputs.negatives
        check_floats(input=x, linear_weight=weight)
        if x.ndim == 0 or x.shape[-1] == 0:
            raise ValueError(f"input must have shape [..., d] with d ≥ 1, got {list(x.shape)}")
        if weight.ndim != 2 or weight.shape[0] == 0 or weight.shape[1] != x.shape[-1]:
            raise ValueError(f"linear_weight must have shape [V, {x.shape[-1]}] with V ≥ 1, got {list(weight.shape)}")
        check_tensor("target", inputs.ids, INDICES, x.device)
        check_shape("target", inputs.ids, x.shape[:-1])
        check_optional("linear_bias", inputs.bias, FLOATS, x.device, weight.shape[:1])
        check_common(inputs, 1.0, options.reduction)
        return options._replace(
            ignore_index=check_integer("ignore_index", options.ignore_index),
            label_smoothing=check_number("label_smoothing", options.label_smoothing, most=1),
        )

    def problem(self, inputs: Any, options: Options) -> Problem:
        rows = tuple(inputs.queries.shape[:-1])
        return Problem(
            pairing=Pairing.TARGETS,
            cosine=False,
            n_groups=1,
            n_rows=math.prod(rows),
            n_positives=0,
            n_negatives=inputs.negatives.shape[0],
            temperature=1.0,
            reduction=options.reduction,
            loss_shape=rows if options.reduction == "none" else (),
            ignore_index=options.ignore_index,
            smoothing=options.label_smoothing,
        )

    def formula(self, inputs: Any, options: Options) -> tuple[Tensor, ...]:
        loss = reference.linear_cross_entropy(
            inputs.queries,
            inputs.negatives,
            inputs.ids.long(),
            linear_bias=None if inputs.bias is None else inputs.bias.to(inputs.queries.dtype),
            reduction=options.reduction,
            ignore_index=options.ignore_index,
            label_smoothing=options.label_smoothing,
        )
        return (loss,)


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
        ignore_index: int | None = -100,
        label_smoothing: float = 0.0,
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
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
