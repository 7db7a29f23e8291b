"""InfoNCE on cosine similarity, in memory linear in the batch."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..checks import INDICES, check_floats, check_optional, check_shape
from ..contrast import Contrast, ContrastLoss, Inputs, check_common, check_pairs, temperature_of
from ..contrast.layer import TemperatureLoss
from ..cross_entropy.reference import reduced
from ..precision import autocast_inputs
from . import reference
from .gather import check_equal_rows, gather_rows, has_peers


def info_nce(
    a: Tensor,
    b: Tensor,
    temperature: float | Tensor = 0.2,
    *,
    normalize: bool = True,
    symmetric: bool = False,
    negatives: Tensor | None = None,
    in_batch: bool = True,
    ids: Tensor | None = None,
    negative_ids: Tensor | None = None,
    valid: Tensor | None = None,
    gather: bool = False,
    reduction: str = "mean",
    backend: str | None = None,
) -> Tensor:
    """The loss `−log softmax_j(cos(a_i, b_j) / temperature)[i]`, in fp32 (fp64 for fp64 inputs).

    Args:
        a, b: [N, d] for one loss, or [G, N, d] for G separate losses, which are computed together.
        temperature: a positive number, or a tensor of one such number, which gets its gradient.
        normalize: if it is off, the logits are dot products in place of cosines.
        symmetric: the mean of this loss and the one from b to a, as in CLIP.
        negatives: more rows like b, [M, d] or [G, M, d], for the loss from a to b. If a is [N, d] and `in_batch`
            is off, [N, M, d] gives each row its own.
        in_batch: whether the other rows of b are negatives.
        ids: integers [N] or [G, N]. Rows with equal ids are not used as each other's negatives.
        negative_ids: the same for `negatives`, in their shape without d. Needed if `ids` and `negatives` are given.
        valid: booleans [N] or [G, N]. Rows marked False are padding, and may even hold NaN.
        gather: add the rows of every other rank of torch.distributed to the batch. The ranks' mean losses then
            average to the joined batch's, as DistributedDataParallel averages their gradients.
        reduction: "mean" or "sum" over the valid rows (0 if there are none), or "none" for each row's loss.
        backend: "torch", "triton", or None for the fastest that can run.
    """
    number, tensor = (1.0, temperature) if isinstance(temperature, Tensor) else (temperature, None)
    inputs = Inputs(a, b, negatives, tensor, ids, valid, negative_ids)
    options = Options(number, normalize, symmetric, in_batch, reduction, backend)
    if not in_batch and (negatives is None or symmetric or gather):
        raise ValueError("in_batch=False needs negatives, and goes with neither symmetric nor gather")
    gather = gather and has_peers()
    if gather or (symmetric and negatives is not None):
        return _each_direction(inputs, options, gather)
    loss = OP(inputs, options)
    return loss.unflatten(-1, (2, a.shape[-2])).mean(-2) if symmetric and reduction == "none" else loss


class Options(NamedTuple):
    fixed_temperature: float
    normalize: bool
    symmetric: bool
    in_batch: bool
    reduction: str
    backend: str | None
    ranks: int = 1
    """How many ranks' rows `positives`, `ids` and `valid` hold."""


def _each_direction(inputs: Inputs, options: Options, gather: bool) -> Tensor:
    """With more negatives or more ranks, the two directions have different logits."""
    inputs = autocast_inputs(inputs, OP.autocast)
    options = OP.check(inputs, options)
    a, b, ids, valid = inputs.queries, inputs.positives, inputs.ids, inputs.valid
    ranks = torch.distributed.get_world_size() if gather else 1
    if gather:
        check_equal_rows(a)
        ids, valid = (x if x is None else gather_rows(x, x.ndim - 1) for x in (ids, valid))
    counts_all_ranks = gather and valid is not None and options.reduction == "mean"
    one_way = options._replace(symmetric=False, ranks=ranks, reduction="sum" if counts_all_ranks else options.reduction)

    def direction(queries: Tensor, keys: Tensor, negatives: Tensor | None, negative_ids: Tensor | None) -> Tensor:
        keys = gather_rows(keys, keys.ndim - 2) if gather else keys
        rows = Inputs(queries, keys, negatives, inputs.temperature, ids=ids, negative_ids=negative_ids, valid=valid)
        return OP(rows, one_way)

    loss = direction(a, b, inputs.negatives, inputs.negative_ids)
    if options.symmetric:
        loss = (loss + direction(b, a, None, None)) / 2
    return loss * ranks / valid.sum(-1).clamp(min=1) if counts_all_ranks and valid is not None else loss


class InfoNCE(ContrastLoss):
    name = "info_nce"
    options_type = Options

    def check(self, inputs: Inputs, options: Options) -> Options:
        a, negatives = inputs.queries, inputs.negatives
        check_pairs(inputs, options.ranks)
        if (inputs.negative_ids is not None) != (inputs.ids is not None and negatives is not None):
            raise ValueError("negative_ids go with ids and negatives: give all three, or leave negative_ids out")
        if negatives is not None:
            check_floats(a=a, negatives=negatives)
            tail = (negatives.shape[-2] if negatives.ndim > 1 else 1, a.shape[-1])
            if a.ndim == 2 and negatives.ndim == 3 and options.in_batch:
                raise ValueError(
                    f"negatives of shape {list(negatives.shape)} give each row its own, which needs in_batch=False"
                )
            per_query = [(a.shape[0], *tail)] if a.ndim == 2 and not options.in_batch else []
            check_shape("negatives", negatives, (*a.shape[:-2], *tail), *per_query)
            check_optional("negative_ids", inputs.negative_ids, INDICES, a.device, tail[:1], negatives.shape[:-1])
        return check_common(inputs, options)

    def contrast(self, inputs: Inputs, options: Options) -> Contrast:
        a, negatives = inputs.queries, inputs.negatives
        groups, n_rows = tuple(a.shape[:-2]), a.shape[-2]
        loss_shape = (*groups, n_rows * (2 if options.symmetric else 1)) if options.reduction == "none" else groups
        if negatives is not None and negatives.ndim > a.ndim:  # Each query is a group, with its own negatives.
            groups, n_rows = (n_rows,), 1
        return Contrast(
            n_groups=groups[0] if groups else 1,
            n_rows=n_rows,
            n_positives=n_rows * options.ranks,
            n_negatives=0 if negatives is None else negatives.shape[-2],
            temperature=options.fixed_temperature,
            reduction=options.reduction,
            loss_shape=loss_shape,
            normalize=options.normalize,
            in_batch=options.in_batch,
            both_ways=options.symmetric,
        )

    def sample(self, inputs: Inputs, options: Options, generator: torch.Generator) -> tuple[Inputs, Options]:
        sample, options = super().sample(inputs, options, generator)
        return sample, options._replace(ranks=1)

    def formula(self, inputs: Any, options: Options) -> tuple[Tensor]:
        a, b, negatives, _, ids, valid, negative_ids, *_ = inputs
        temperature = temperature_of(inputs, options)
        if negatives is not None and negatives.ndim > a.ndim:  # Each query is a group, with its own negatives.
            ids, valid = (x if x is None else x[:, None] for x in (ids, valid))
            grouped = Inputs(a[:, None], b[:, None], negatives, inputs.temperature, ids, valid, negative_ids)
            (losses,) = self.formula(grouped, options._replace(reduction="none"))
            return (reduced(losses[:, 0], inputs.valid, options.reduction),)

        if negatives is not None:
            if ids is not None:
                ids = torch.cat([ids.expand(b.shape[:-1]), negative_ids.expand(negatives.shape[:-1])], -1)
            valid = None if valid is None else F.pad(valid, (0, negatives.shape[-2]), value=True)
            b = torch.cat([b, negatives], -2)
        if options.symmetric and options.reduction == "none":  # The op gives each direction's losses.
            one_way = options._replace(symmetric=False)
            halves = [self.formula(inputs._replace(queries=x, positives=y), one_way)[0] for x, y in ((a, b), (b, a))]
            return (torch.cat(halves, -1),)
        loss = reference.info_nce(
            a,
            b,
            temperature,
            valid,
            ids,
            normalize=options.normalize,
            symmetric=options.symmetric,
            in_batch=options.in_batch,
            reduction=options.reduction,
        )
        return (loss,)


OP = InfoNCE()


class InfoNCELoss(TemperatureLoss):
    """`info_nce` as a layer. If `learnable`, the temperature is the exponential of its parameter `log_temperature`."""

    normalize = True  # For a layer that was pickled without it.

    def __init__(
        self,
        temperature: float = 0.2,
        *,
        learnable: bool = False,
        normalize: bool = True,
        symmetric: bool = False,
        in_batch: bool = True,
        gather: bool = False,
        reduction: str = "mean",
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(temperature, learnable, reduction, backend, device, dtype)
        self.normalize = normalize
        self.symmetric = symmetric
        self.in_batch = in_batch
        self.gather = gather

    def forward(
        self,
        a: Tensor,
        b: Tensor,
        valid: Tensor | None = None,
        *,
        negatives: Tensor | None = None,
        ids: Tensor | None = None,
        negative_ids: Tensor | None = None,
    ) -> Tensor:
        return info_nce(
            a,
            b,
            self.current_temperature(),
            normalize=self.normalize,
            symmetric=self.symmetric,
            negatives=negatives,
            in_batch=self.in_batch,
            ids=ids,
            negative_ids=negative_ids,
            valid=valid,
            gather=self.gather,
            reduction=self.reduction,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, symmetric={self.symmetric}"
