"""The processes that train one model together. Outside `process_group`, the world size is 1."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from bipcl_kernels.info_nce.gather import gather_rows

from .devices import choose_device

T = TypeVar("T")

rank, world_size = 0, 1


@contextlib.contextmanager
def process_group(device_name: str | None) -> Iterator[str]:
    """Joins the processes that torchrun has started, and yields the name of this one's device."""
    global rank, world_size
    device = _own_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store, own_rank, count = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart, and still holds the addresses of the processes that died.
    store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=own_rank, world_size=count)
    rank, world_size = own_rank, count
    try:
        yield str(device)
    finally:
        rank, world_size = 0, 1
        gc.collect()  # If a dead model still held the group, its threads would abort the process at exit.
        dist.destroy_process_group()


def _own_device(name: str | None) -> torch.device:
    """A process touches no GPU but its own. If that one fails, it raises: on the CPU, it would hang the others."""
    wants_gpu = torch.cuda.is_available() if name is None else str(name).startswith("cuda")
    return choose_device(f"cuda:{os.environ['LOCAL_RANK']}" if wants_gpu else name or "cpu")


def from_rank_0(compute: Callable[[], T]) -> T:
    """Only the first process computes; all get its result."""
    box: list[Any] = [compute() if rank == 0 else None]
    if world_size > 1:
        dist.broadcast_object_list(box)
    return box[0]


def all_gather(own: T) -> list[T]:
    values = [own] * world_size
    if world_size > 1:
        dist.all_gather_object(values, own)
    return values


def broadcast(x: Tensor) -> Tensor:
    """Overwrites x with that of rank 0."""
    if world_size > 1:
        dist.broadcast(x, 0)
    return x


def mean(x: Tensor) -> Tensor:
    return x if world_size == 1 else all_rows(x[None]).mean(0)


def all_rows(x: Tensor) -> Tensor:
    """Every process's rows, in the order of the processes. Gradients flow back to where a row came from."""
    return x if world_size == 1 else gather_rows(x).roll(rank * len(x), 0)


def own_rows(x: Tensor) -> Tensor:
    return x if world_size == 1 else x.chunk(world_size)[rank]
