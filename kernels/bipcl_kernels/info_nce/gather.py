"""Joins the rows of all processes."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def gather_rows(x: Tensor, dim: int = 0) -> Tensor:
    """This rank's rows, then those of the ranks after it, going round. Each rank's gradient is summed into its rows."""
    return _Gather.apply(x).movedim(0, dim).flatten(dim, dim + 1)


def check_equal_rows(x: Tensor) -> None:
    """Unequal shapes would hang or abort the exchange. The check waits for the device, so graphs go without it."""
    if torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    counts = gather_rows(torch.tensor(x.shape[-2:-1], device=x.device)).roll(dist.get_rank()).tolist()
    if len(set(counts)) > 1:
        raise ValueError(f"every rank must pass the same number of rows, got {counts}; pad them and pass `valid`")


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        parts = [x.new_empty(x.shape) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, x.contiguous())
        return torch.stack(parts[dist.get_rank() :] + parts[: dist.get_rank()])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        total = gradient.roll(dist.get_rank(), 0).contiguous()
        dist.all_reduce(total)
        return total[dist.get_rank()]
