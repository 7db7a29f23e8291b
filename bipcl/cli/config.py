"""Settings and reading options, from a TOML file and the command line."""

import tomllib
from argparse import Namespace
from typing import Any

from ..data.interactions import Interactions
from ..data.item_table import ItemTable, load_items
from ..data.reading.options import ReadOptions
from ..errors import InputError
from .parser import ITEMS_PREFIX, READING_PREFIX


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
    return _given_with(READING_PREFIX, arguments)


def item_table(arguments: Namespace, log: Interactions, earlier: ItemTable | None = None) -> ItemTable | None:
    options = _given_with(ITEMS_PREFIX, arguments)
    if arguments.items is not None:
        return load_items(arguments.items, log, earlier, **options)
    if options:
        raise InputError(f"--items-{next(iter(options)).replace('_', '-')} needs --items FILE.")
    return None


def later_reading_options(arguments: Namespace) -> dict[str, Any]:
    """For a log that is read as in training, unless the user has asked for the defaults."""
    return (ReadOptions.defaults() if arguments.no_saved_options else {}) | reading_options(arguments)


def _given_with(prefix: str, arguments: Namespace) -> dict[str, Any]:
    given = _given(vars(arguments))
    return {name.removeprefix(prefix): value for name, value in given.items() if name.startswith(prefix)}


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
