"""InfoNCE on cosine similarity, in memory linear in the batch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..checks import FLOATS, INDICES, check_shape, check_temperature, check_tensor, matching_floats
from ..contrast import Problem, contrast, contrast_privately
from ..contrast.problem import SMALLEST_NORM
from ..precision import sum_dtype
from .gather import check_equal_rows, gather_rows, has_peers


def info_nce(
    a: Tensor,
    b: Tensor,
    temperature: float | Tensor = 0.2,
    *,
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
        a, b: [N, d] for one loss, or [G, N, d] for one loss a group, all in the same launches.
        temperature: a positive number, or a tensor of one such number, which gets its gradient.
        symmetric: the mean of this loss and the one from b to a, as in CLIP.
        negatives: more rows like b, [M, d] or [G, M, d], for the loss from a to b. If a is [N, d] and `in_batch`
            is off, [N, M, d] gives each row its own.
        in_batch: whether the other rows of b are negatives.
        ids: integers [N] or [G, N]. Rows with equal ids are no negatives of each other.
        negative_ids: the same for `negatives`, in their shape without d. Needed if `ids` and `negatives` are given.
        valid: booleans [N] or [G, N]. Other rows are neither anchors nor negatives, whatever they hold.
        gather: add the rows of every other rank of torch.distributed to the batch. The ranks' mean losses then
            average to the joined batch's, as DistributedDataParallel averages their gradients.
        reduction: "mean" or "sum" over the valid rows (0 if there are none), or "none" for each row's loss.
        backend: "torch", "triton", or None for the fastest that can run.
    """
    a, b, *extra = matching_floats(a=a, b=b, **({} if negatives is None else {"negatives": negatives}))
    if a.ndim not in (2, 3) or a.shape[-1] == 0:
        raise ValueError(f"a must have shape [N, d] or [G, N, d] with d ≥ 1, got {list(a.shape)}")
    check_shape("b", b, a.shape)
    if isinstance(temperature, Tensor):
        check_tensor("temperature", temperature, FLOATS, a.device)
        check_shape("temperature", temperature, (), (1,))
    else:
        check_temperature(temperature)
    ids, valid = _for_each_row("ids", ids, INDICES, a), _for_each_row("valid", valid, (torch.bool,), a)
    if (negative_ids is not None) != (ids is not None and negatives is not None):
        raise ValueError("negative_ids go with ids and negatives: give all three, or leave negative_ids out")
    if not in_batch and (negatives is None or symmetric or gather):
        raise ValueError("in_batch=False needs negatives, and goes with neither symmetric nor gather")
    if extra:
        negatives = extra[0]
        _check_negatives(negatives, a, in_batch)
        negative_ids = _for_each_row("negative_ids", negative_ids, INDICES, negatives)
    if gather := gather and has_peers():
        check_equal_rows(a)

    def one_way(queries: Tensor, keys: Tensor, negatives: Tensor | None) -> Tensor:
        key_ids, key_valid, dim = ids, valid, a.ndim - 2
        if gather:
            keys = gather_rows(keys, dim)
            key_ids, key_valid = (x if x is None else gather_rows(x, dim) for x in (ids, valid))
        counted = key_valid
        if negatives is not None:
            if negatives.ndim > keys.ndim:
                keys, (key_ids, key_valid) = keys[:, None], (x if x is None else x[:, None] for x in (ids, valid))
            keys = torch.cat([keys, negatives], dim=-2)
            key_ids = None if key_ids is None or negative_ids is None else torch.cat([key_ids, negative_ids], dim=-1)
            key_valid = None if key_valid is None else F.pad(key_valid, (0, negatives.shape[-2]), value=True)
        first_negative = 0 if in_batch else queries.shape[-2]
        if isinstance(temperature, Tensor):  # Autograd takes the gradient of this scaling.
            queries, keys = _scaled_units(queries, valid, 1 / temperature), _scaled_units(keys, key_valid, 1.0)
            problem = Problem(key_ids, key_valid, 1.0, False, first_negative)
        else:
            problem = Problem(key_ids, key_valid, temperature, True, first_negative)
        if keys.ndim > queries.ndim:
            return contrast_privately(queries, keys, problem, reduction, backend)
        if gather and counted is not None and reduction == "mean":
            ranks = torch.distributed.get_world_size()
            return contrast(queries, keys, problem, "sum", backend) * ranks / counted.sum(-1).clamp(min=1)
        return contrast(queries, keys, problem, reduction, backend)

    loss = one_way(a, b, negatives)
    return (loss + one_way(b, a, None)) / 2 if symmetric else loss


def _for_each_row(name: str, values: Tensor | None, dtypes: tuple[torch.dtype, ...], rows: Tensor) -> Tensor | None:
    if values is None:
        return None
    check_tensor(name, values, dtypes, rows.device)
    check_shape(name, values, rows.shape[-2:-1], rows.shape[:-1])
    return values.expand(rows.shape[:-1])


def _check_negatives(negatives: Tensor, a: Tensor, in_batch: bool) -> None:
    tail = (negatives.shape[-2] if negatives.ndim > 1 else 1, a.shape[-1])
    private = [(a.shape[0], *tail)] if a.ndim == 2 and not in_batch else []
    check_shape("negatives", negatives, (*a.shape[:-2], *tail), *private)


def _scaled_units(x: Tensor, valid: Tensor | None, length: Tensor | float) -> Tensor:
    wide = x.to(sum_dtype(x)) if valid is None else x.to(sum_dtype(x)).where(valid.unsqueeze(-1), 0)
    norms = F.threshold(torch.linalg.vector_norm(wide, dim=-1, keepdim=True), SMALLEST_NORM, math.inf)
    return (wide * (length / norms)).to(x.dtype)


class InfoNCELoss(nn.Module):
    """`info_nce` as a layer. If `learnable`, the temperature is the exponential of its parameter `log_temperature`."""

    def __init__(
        self,
        temperature: float = 0.2,
        *,
        learnable: bool = False,
        symmetric: bool = False,
        in_batch: bool = True,
        gather: bool = False,
        reduction: str = "mean",
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_temperature(temperature)
        self.temperature, self.symmetric, self.in_batch, self.gather = temperature, symmetric, in_batch, gather
        self.reduction, self.backend = reduction, backend
        self.log_temperature = nn.Parameter(torch.empty((), device=device, dtype=dtype)) if learnable else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.log_temperature is not None:
            nn.init.constant_(self.log_temperature, math.log(self.temperature))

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
            self.temperature if self.log_temperature is None else self.log_temperature.exp(),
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
        return (
            f"temperature={self.temperature}, learnable={self.log_temperature is not None}, symmetric={self.symmetric}"
        )
