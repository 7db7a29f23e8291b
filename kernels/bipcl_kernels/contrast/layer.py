"""What the contrastive layers share."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..checks import check_temperature


class TemperatureLoss(nn.Module):
    """If `learnable`, the temperature is the exponential of the parameter `log_temperature`."""

    def __init__(
        self,
        temperature: float,
        learnable: bool,
        reduction: str,
        backend: str | None,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.temperature = check_temperature(temperature)
        self.reduction = reduction
        self.backend = backend
        # It has one dimension, since FSDP2 refuses a parameter that has none.
        self.log_temperature = nn.Parameter(torch.empty(1, device=device, dtype=dtype)) if learnable else None
        self.register_load_state_dict_pre_hook(_reshape_scalar_temperature)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.log_temperature is not None:
            nn.init.constant_(self.log_temperature, math.log(self.temperature))

    def current_temperature(self) -> float | Tensor:
        log_temperature = self.log_temperature
        return self.temperature if log_temperature is None else log_temperature.exp().reshape(())

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}, learnable={self.log_temperature is not None}"


def _reshape_scalar_temperature(layer: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Up to version 0.4, `log_temperature` was saved without a dimension."""
    key = f"{prefix}log_temperature"
    if key in state_dict and state_dict[key].ndim == 0:
        state_dict[key] = state_dict[key].reshape(1)
