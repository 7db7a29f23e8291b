"""Settings and reading options, from a TOML file and the command line."""

import tomllib
from argparse import Namespace
from typing import Any

from ..data.reading.options import ReadOptions
from ..errors import InputError
from .parser import READING_PREFIX


def training_options(arguments: Namespace) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of `Recommender`, and those of `Interactions.read`, which the file has under [read]."""
    try:
        config = tomllib.loads(arguments.config.read_text("utf-8-sig")) if arguments.config else {}
    except ValueError as error:
        raise InputError(f"{arguments.config} is not valid TOML: {error}") from error
    reading = config.pop("read", {})
    if not isinstance(reading, dict):
        raise InputError(f"In {arguments.config}, `read` must be a table: [read].")
    flags = {name: getattr(arguments, name) for name in ("model", "preset", "seed", "device", "max_steps", "cutoffs")}
    return config | dict(arguments.set) | _given(flags), reading | reading_options(arguments)


def reading_options(arguments: Namespace) -> dict[str, Any]:
    options = {name: value for name, value in vars(arguments).items() if name.startswith(READING_PREFIX)}
    return {name.removeprefix(READING_PREFIX): value for name, value in _given(options).items()}


def later_reading_options(arguments: Namespace) -> dict[str, Any]:
    """For a log that is read as in training, unless the user has asked for the defaults."""
    return (ReadOptions.defaults() if arguments.no_saved_options else {}) | reading_options(arguments)


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
