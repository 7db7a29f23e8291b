"""The names of items, from a column of the log or from a second file."""

import warnings
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from ..ids import IdMap
from ..sequences import Integers
from .cells import encode_ids, trimmed
from .files import open_file
from .options import ReadOptions
from .titles import find_column, matches


def most_frequent_names(items: Integers, item_ids: pd.Index, cells: Any) -> dict[Hashable, str]:
    """A log may have notes such as "damaged" in some of an item's rows."""
    encoded = trimmed(cells.cast(pa.large_string())).fill_null("").dictionary_encode().combine_chunks()
    texts = encoded.dictionary.to_pylist()
    counted = pd.DataFrame({"item": items, "name": encoded.indices.to_numpy()}).value_counts(sort=False)
    ids, pairs = item_ids.tolist(), counted.sort_values(kind="stable").index
    return {ids[item]: texts[name] for item, name in pairs if item >= 0 and texts[name]}


def given_names(item_ids: pd.Index, options: ReadOptions) -> dict[Hashable, str]:
    if options.names is None:
        return {}
    names = options.names if isinstance(options.names, Mapping) else _read_names(Path(options.names), options)
    ids, positions = item_ids.tolist(), IdMap(item_ids).positions(names)
    if (positions < 0).all():
        warnings.warn(f"None of the {len(names):,} named items is in the log.", stacklevel=1)
    return {ids[at]: str(name) for at, name in zip(positions, names.values(), strict=True) if at >= 0}


def _read_names(path: Path, options: ReadOptions) -> dict[Hashable, str]:
    item, name = options.names_columns or (None, None)
    log_title = options.item if isinstance(options.item, str) and item is None else None
    keys = {"named item": item, "name": name}
    with open_file(path, ReadOptions(encoding=options.encoding), keys) as source:
        if log_title and matches(source.names, "item", log_title):
            keys["named item"] = log_title
        id_at, name_at = (find_column(source.names, role, given) for role, given in keys.items())
        cells = source.read([id_at, name_at])
        return most_frequent_names(*encode_ids(cells[id_at]), cells[name_at])
