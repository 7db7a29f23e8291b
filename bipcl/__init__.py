"""Sequential recommendation on fused kernels."""

import importlib
from typing import TYPE_CHECKING

from .errors import InputError

if TYPE_CHECKING:
    from .data.interactions import Interactions
    from .data.item_table import ItemTable
    from .recommender import Recommender

__all__ = ["InputError", "Interactions", "ItemTable", "Recommender"]

_HOMES = {"Interactions": ".data.interactions", "ItemTable": ".data.item_table", "Recommender": ".recommender"}


def __getattr__(name: str) -> type:
    """Imports on first use, so that `bipcl --help` does not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'bipcl' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
