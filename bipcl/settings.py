"""The settings that every model shares. A model adds its own in a subclass."""

import dataclasses
import math
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from .errors import InputError, unknown_name

LARGEST_CUTOFF = 1000


def bounded(default: Any, least: float = 0, below: float = math.inf) -> Any:
    """A number in [least, below)."""
    return dataclasses.field(default=default, metadata={"least": least, "below": below})


@dataclass(frozen=True)
class Settings:
    """docs/settings.md explains each."""

    split: Literal["auto", "last", "users", "time"] = "auto"
    baskets: bool = True
    cutoffs: tuple[int, ...] = (20, 50)
    all_users: bool = False
    seen: Literal["auto", "keep", "remove"] = "auto"
    refit: bool = True
    max_history: int = bounded(20, 1, 513)
    batch_size: int = bounded(256, 1)
    negatives: float = bounded(10.0, 1e-3)
    horizon: int = bounded(1, 1)
    links: int = bounded(0, 0, 1025)
    lags: int = bounded(32, 1, 513)
    repeats: int = bounded(100_000, 1)
    text: bool = True
    blend: bool = True
    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: float = bounded(0.01, 1e-12)
    weight_decay: float = bounded(0.0)
    averaging: float = bounded(0.99, 0, 1)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    cuda_graph: bool = True
    max_steps: int = bounded(1_000_000, 1)
    validate_every: int = bounded(100, 1)
    patience: int = bounded(10, 1)
    least_gain: float = bounded(0.0)

    def __post_init__(self) -> None:
        object.__setattr__(self, "cutoffs", as_cutoffs(self.cutoffs))
        for field in dataclasses.fields(self):
            if field.name != "cutoffs":
                _check(field, getattr(self, field.name))

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in values:
            if name not in known:
                raise unknown_name("setting", name, known)
        return cls(**values)


def as_cutoffs(value: Any) -> tuple[int, ...]:
    """From one number or several."""
    cutoffs = tuple(value) if isinstance(value, list | tuple | range) else (value,)
    if not cutoffs or not all(type(k) is int and 1 <= k <= LARGEST_CUTOFF for k in cutoffs):
        raise InputError(f"cutoffs must be whole numbers from 1 to {LARGEST_CUTOFF}, as in [5, 10], got {value!r}.")
    return tuple(dict.fromkeys(cutoffs))


def _check(field: "dataclasses.Field[Any]", value: Any) -> None:
    if choices := typing.get_args(field.type):
        valid, wanted = value in choices, f"one of {', '.join(choices)}"
    elif field.type is bool:
        valid, wanted = isinstance(value, bool), "true or false"
    else:
        least, below = field.metadata["least"], field.metadata["below"]
        kinds = (int,) if field.type is int else (int, float)
        valid = isinstance(value, kinds) and not isinstance(value, bool) and least <= value < below
        wanted = f"{'a whole' if field.type is int else 'a'} number of at least {least:g}"
        wanted += f" and below {below:g}" if below < math.inf else ""
    if not valid:
        raise InputError(f"The setting {field.name} must be {wanted}, got {value!r}.")
