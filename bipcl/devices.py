"""Which device a name means."""

import functools
import warnings

import torch

from .errors import InputError


def choose_device(name: str | None) -> torch.device:
    """Without a name, a GPU if there is one that works."""
    if name is None:
        if not torch.cuda.is_available():
            return torch.device("cpu")
        if failure := _failure_on("cuda"):
            warnings.warn(f"Using the CPU, because torch cannot run on this GPU: {failure}", stacklevel=1)
        return torch.device("cpu" if failure else "cuda")
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if (name := str(name)) not in devices and not (name == "cuda" and len(devices) > 1):
        raise InputError(f"The device {name!r} is not available. This machine has: {', '.join(devices)}.")
    if name != "cpu" and (failure := _failure_on(name)):
        raise InputError(f"torch cannot run on the device {name!r}: {failure}")
    return torch.device(name)


@functools.cache
def _failure_on(device: str) -> str | None:
    """A GPU counts as available even if this build of torch has no code for it, so only running something tells."""
    try:
        torch.ones(2, device=device).sum().item()
    except torch.OutOfMemoryError:  # That is for the user to see, and says nothing about the next try.
        raise
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0]
    return None
