"""The models, by name."""

from .base import Model
from .bipcl.model import Bipcl
from .dsie.model import Dsie

__all__ = ["MODELS", "Model"]

MODELS: dict[str, type[Model]] = {"bipcl": Bipcl, "dsie": Dsie}
