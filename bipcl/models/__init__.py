"""The models, by name."""

from .base import Model
from .bipcl import Bipcl
from .dsie import Dsie

__all__ = ["MODELS", "Model"]

MODELS: dict[str, type[Model]] = {"bipcl": Bipcl, "dsie": Dsie}
