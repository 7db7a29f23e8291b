"""What the contrastive layers share."""

import math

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
        self.log_temperature = nn.Parameter(torch.empty((), device=device, dtype=dtype)) if learnable else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.log_temperature is not None:
            nn.init.constant_(self.log_temperature, math.log(self.temperature))

    def current_temperature(self) -> float | Tensor:
        log_temperature = self.log_temperature
        return self.temperature if log_temperature is None else log_temperature.exp()

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}, learnable={self.log_temperature is not None}"
