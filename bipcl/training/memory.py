"""Refuses, before anything is allocated, a run that cannot fit in memory."""

from pathlib import Path

import psutil
import torch

from ..data.interactions import Interactions
from ..errors import InputError
from ..models.base import Model
from ..settings import Settings

WEIGHT_COPIES = 12
"""Weights, gradients, two moments, the average and the best, the buffers, and a checkpoint on its way to disk."""

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_memory(model_type: type[Model], settings: Settings, events: Interactions, device: torch.device) -> None:
    n_items = len(events.item_ids)
    with torch.device("meta"):
        model = model_type(n_items, settings)
    weight_bytes, link_bytes = sum(weight.nbytes for weight in model.parameters()), 50 * n_items * settings.links
    length = (
        min(settings.max_history, int(events.sequences.lengths.max())) if device.type == "cpu" else settings.max_history
    )
    needs = {
        f"The catalogue of {n_items:,} items": WEIGHT_COPIES * weight_bytes + link_bytes,
        f"The log of {len(events):,} events": (300 if settings.links else 150) * len(events),
        f"A batch with histories of {length} events": model.batch_bytes(length),
    }
    free = free_bytes(device)
    if sum(needs.values()) > free:
        largest = max(needs, key=needs.__getitem__)
        raise InputError(
            f"{largest} is too large: training needs about {sum(needs.values()) / 2**30:,.1f} "
            f"GiB of memory, and {free / 2**30:,.1f} GiB are free on {device}. Leave out rare items and users with "
            "--core, or lower dim, batch_size or max_history."
        )


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free, limit = psutil.virtual_memory().available, CONTAINER_LIMIT.read_text() if CONTAINER_LIMIT.exists() else ""
    return min(free, int(limit) - psutil.Process().memory_info().rss) if limit.strip().isdigit() else free
