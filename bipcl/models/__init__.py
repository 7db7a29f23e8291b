"""The models, by name."""

from .base import Model
from .bipcl import Bipcl

MODELS: dict[str, type[Model]] = {"bipcl": Bipcl}
