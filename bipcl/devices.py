"""Which device a name means."""

import torch

from .errors import InputError


def choose_device(name: str | None) -> torch.device:
    """Without a name, a GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if (name := str(name)) not in devices and not (name == "cuda" and len(devices) > 1):
        raise InputError(f"The device {name!r} is not available. This machine has: {', '.join(devices)}.")
    return torch.device(name)
