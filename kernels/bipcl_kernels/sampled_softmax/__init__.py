"""Softmax cross-entropy of a positive against sampled negatives, without stored logits."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import FLOATS, INDICES, check_floats, check_integer, check_optional, check_shape
from ..contrast import Contrast, ContrastLoss, Inputs, check_common, temperature_of
from ..contrast.layer import TemperatureLoss
from ..cross_entropy.checks import valid_negatives, valid_targets
from ..cross_entropy.reference import without_padding
from . import reference


def sampled_softmax(
    queries: Tensor,
    positives: Tensor,
    negatives: Tensor,
    temperature: float | Tensor = 1.0,
    *,
    positive_ids: Tensor | None = None,
    negative_ids: Tensor | None = None,
    positive_log_q: Tensor | None = None,
    negative_log_q: Tensor | None = None,
    valid: Tensor | None = None,
    ignore_index: int | None = None,
    reduction: str = "mean",
    backend: str | None = None,
) -> Tensor:
    """The loss `−log softmax([q·positive, q·negative_1, …] / temperature − log_q)[0]`, in fp32 or wider.

    Args:
        queries, positives: [..., d], such as [N, d] or [B, T, d].
        negatives: [M, d], shared by all queries, or [..., M, d], for each query its own.
        temperature: a positive number, or a tensor of one such number, which gets its gradient.
        positive_ids: integers [...]. A negative with its query's positive id is an accidental hit and is left out.
        negative_ids: integers [M] or [..., M], which go with `positive_ids`. A negative with an id below 0 is padding
            and is left out, even if it holds NaN.
        positive_log_q, negative_log_q: the logQ correction, in the shapes of the ids: the logarithm of each item's
            chance to be sampled. They are constants.
        valid: booleans [...]. Queries marked False are padding, and may even hold NaN.
        ignore_index: a query with this positive id is padding too. None means -100. Any other positive id below 0 is
            refused.
        reduction: "mean" or "sum" over the queries that are not padding (0 if there are none), or "none" for [...].
        backend: "torch", "triton", or None for the fastest that can run.
    """
    number, tensor = (1.0, temperature) if isinstance(temperature, Tensor) else (temperature, None)
    if ignore_index is not None and positive_ids is None:
        raise ValueError("ignore_index needs positive_ids; without ids, mark the padding with `valid`")
    inputs = Inputs(
        queries, positives, negatives, tensor, positive_ids, valid, negative_ids, positive_log_q, negative_log_q
    )
    return OP(inputs, Options(number, -100 if ignore_index is None else ignore_index, reduction, backend))


class Options(NamedTuple):
    fixed_temperature: float
    ignore_index: int
    reduction: str
    backend: str | None


class SampledSoftmax(ContrastLoss):
    name = "sampled_softmax"
    options_type = Options

    def check(self, inputs: Any, options: Options) -> Options:
        queries, negatives = inputs.queries, inputs.negatives
        check_floats(queries=queries, positives=inputs.positives, negatives=negatives)
        if queries.ndim < 2 or queries.shape[-1] == 0:
            raise ValueError(f"queries must have shape [N, ..., d] with d ≥ 1, got {list(queries.shape)}")
        rows, dim, device = queries.shape[:-1], queries.shape[-1], queries.device
        check_shape("positives", inputs.positives, queries.shape)
        is_shared = negatives.ndim == 2
        if (
            not (is_shared or (negatives.ndim == queries.ndim + 1 and negatives.shape[:-2] == rows))
            or negatives.shape[-1] != dim
        ):
            per_query = ", ".join(map(str, rows))
            raise ValueError(
                f"negatives must have shape [M, {dim}] or [{per_query}, M, {dim}], got {list(negatives.shape)}"
            )

        if inputs.ids is None and inputs.negative_ids is not None:
            raise ValueError("negative_ids were given without positive_ids")
        if inputs.ids is not None and inputs.negative_ids is None:
            raise ValueError(
                "positive_ids need negative_ids. If the negatives are the whole catalogue, pass torch.arange(M);"
                " to mark padding only, pass `valid` and no ids"
            )
        check_optional("positive_ids", inputs.ids, INDICES, device, rows)
        check_optional("negative_ids", inputs.negative_ids, INDICES, device, negatives.shape[:-1])
        check_optional("valid", inputs.valid, (torch.bool,), device, rows)
        for name, shape in (("positive_log_q", rows), ("negative_log_q", negatives.shape[:-1])):
            log_q = getattr(inputs, name)
            check_optional(name, log_q, FLOATS, device, shape)
            if log_q is not None and log_q.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"{name} requires a gradient, but the correction is a constant: pass {name}.detach()")
        return check_common(inputs, options._replace(ignore_index=check_integer("ignore_index", options.ignore_index)))

    def contrast(self, inputs: Any, options: Options) -> Contrast:
        rows = tuple(inputs.queries.shape[:-1])
        is_shared = inputs.negatives.ndim == 2  # Otherwise each query is a group, with its own negatives.
        n_rows = math.prod(rows) if is_shared else 1
        return Contrast(
            n_groups=1 if is_shared else math.prod(rows),
            n_rows=n_rows,
            n_positives=n_rows,
            n_negatives=inputs.negatives.shape[-2],
            temperature=options.fixed_temperature,
            reduction=options.reduction,
            loss_shape=rows if options.reduction == "none" else (),
            normalize=False,
            in_batch=False,
            ignore_index=options.ignore_index,
        )

    def formula(self, inputs: Any, options: Options) -> tuple[Tensor]:
        rows = inputs.queries.shape[:-1]
        queries, positives, negatives, _, ids, valid, negative_ids, positive_log_q, negative_log_q = _flattened(inputs)
        if ids is not None:
            valid = valid_targets(ids, valid, options.ignore_index)
            if (is_negative := valid_negatives(negative_ids)) is not None:
                negatives = without_padding(negatives, is_negative)
                negative_log_q = torch.where(is_negative, 0.0 if negative_log_q is None else negative_log_q, math.inf)
                negative_log_q = negative_log_q.to(queries.dtype)
        if valid is not None:
            queries, positives = without_padding(queries, valid), without_padding(positives, valid)
            positive_log_q = None if positive_log_q is None else positive_log_q.where(valid, 0)
            if negatives.ndim == 3:
                negatives = without_padding(negatives, valid[:, None])
                negative_log_q = None if negative_log_q is None else without_padding(negative_log_q, valid)
        loss = reference.sampled_softmax(
            queries,
            positives,
            negatives,
            temperature_of(inputs, options),
            ids,
            negative_ids,
            positive_log_q=positive_log_q,
            negative_log_q=negative_log_q,
            valid=valid,
            reduction=options.reduction,
        )
        return (loss.view(rows) if options.reduction == "none" else loss,)


def _flattened(inputs: Inputs) -> Any:
    """With one axis of queries in place of several."""
    last_axis, is_shared = inputs.queries.ndim - 2, inputs.negatives is not None and inputs.negatives.ndim == 2
    if last_axis == 0:
        return inputs
    kept = ("temperature", "negatives", "negative_ids", "negative_log_q") if is_shared else ("temperature",)
    return Inputs._make(
        x if x is None or name in kept else x.flatten(0, last_axis) for name, x in inputs._asdict().items()
    )


OP = SampledSoftmax()


class SampledSoftmaxLoss(TemperatureLoss):
    """`sampled_softmax` as a layer. If `learnable`, the temperature is the exponential of `log_temperature`."""

    def __init__(
        self,
        temperature: float = 1.0,
        *,
        learnable: bool = False,
        ignore_index: int | None = None,
        reduction: str = "mean",
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(temperature, learnable, reduction, backend, device, dtype)
        self.ignore_index = ignore_index

    def forward(
        self,
        queries: Tensor,
        positives: Tensor,
        negatives: Tensor,
        *,
        positive_ids: Tensor | None = None,
        negative_ids: Tensor | None = None,
        positive_log_q: Tensor | None = None,
        negative_log_q: Tensor | None = None,
        valid: Tensor | None = None,
    ) -> Tensor:
        return sampled_softmax(
            queries,
            positives,
            negatives,
            self.current_temperature(),
            positive_ids=positive_ids,
            negative_ids=negative_ids,
            positive_log_q=positive_log_q,
            negative_log_q=negative_log_q,
            valid=valid,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            backend=self.backend,
        )
