"""What a DATA argument can be."""

import os
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from ..errors import InputError
from .demo import demo_ratings
from .download import CHECKSUMS, fetch_split_folder
from .folder import PARTS, read_split_folder
from .interactions import Interactions, read_interactions
from .reading import ReadOptions
from .reading.events import Reading
from .reading.options import FILTERS, LAYOUT, UnknownColumnsError
from .split import Split, split_log

Data: TypeAlias = Interactions | Split | pd.DataFrame | str | os.PathLike[str]


def load_data(data: Data, **options: Any) -> Interactions | Split:
    """A log, or a benchmark's own split. `options` are those of `Interactions.read`."""
    return _load(data, options, Reading())


def load_like(earlier: Interactions, data: Data, **options: Any) -> Interactions | Split:
    """Reads `data` as `earlier` was read, except where `options` say otherwise."""
    if isinstance(data, Interactions):
        _check_filtered_alike(earlier.reading, data.reading)
    return _load(data, options, earlier.reading)


def load_split(data: Data, kind: str = "last", baskets: bool = True) -> Split:
    loaded = load_data(data)
    return loaded if isinstance(loaded, Split) else split_log(loaded, kind, baskets)


def events_of(loaded: Interactions | Split) -> Interactions:
    return loaded.events if isinstance(loaded, Split) else loaded


def _load(data: Data, options: dict[str, Any], earlier: Reading) -> Interactions | Split:
    if isinstance(data, Interactions | Split):
        _refuse_options(options, "Interactions have been read already, so they take")
        return data
    if not isinstance(data, str | os.PathLike):
        return _read(data, options, earlier)
    path = Path(data)
    is_local = path.is_file() or _is_split_folder(path)
    if data == "demo" and not is_local:
        return _read(demo_ratings(), options, earlier)
    if data in CHECKSUMS and not is_local:
        path = fetch_split_folder(str(data))
    if not path.exists():
        raise InputError(f"{data} is no file or folder, and none of the names demo, {', '.join(CHECKSUMS)}.")
    if not _is_split_folder(path):
        return _read(path, options, earlier)
    _refuse_options(options, "A split folder is read as it is, so it takes")
    return read_split_folder(path)


def _is_split_folder(path: Path) -> bool:
    return any((path / name).exists() for name in PARTS)


def _read(source: Any, options: dict[str, Any], earlier: Reading) -> Interactions:
    # A day's events have no core of their own, so merging applies that to the whole.
    inherited = {name: value for name, value in earlier.get("options", {}).items() if name != "core"}
    try:
        return read_interactions(source, inherited | options, earlier)
    except UnknownColumnsError:
        if not inherited.keys() & LAYOUT:
            raise
    # This log is laid out differently. The filters still hold.
    filters = {name: value for name, value in inherited.items() if name not in LAYOUT}
    return read_interactions(source, filters | options, earlier)


def _refuse_options(options: dict[str, Any], reason: str) -> None:
    for name in ReadOptions.of(options).given:
        if options[name] != ReadOptions.defaults()[name]:
            raise InputError(f"{reason} no option {name}.")


def _check_filtered_alike(earlier: Reading, later: Reading) -> None:
    """Interactions can no longer be filtered. If they had a column that training filtered by, they must have been."""
    trained, given = earlier.get("options", {}), later.get("options", {})
    for name in FILTERS:
        has_column = set(earlier.get("filter_columns", {}).get(name, [])) & set(later.get("header", []))
        if has_column and name not in given:
            raise InputError(
                f"The model's log was read with {name}={trained[name]!r}, and these Interactions were not. Pass the "
                f"file or the table itself, which is read as in training, or read it with {name}=None to keep all rows."
            )
