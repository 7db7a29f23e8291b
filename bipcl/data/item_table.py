"""What is known of the items apart from their events."""

import dataclasses
import hashlib
import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy.sparse import csr_array

from .ids import IdMap, as_texts
from .interactions import Interactions
from .reading.item_options import ItemOptions
from .reading.item_roles import TEXT_ROLES, Role
from .reading.items import read_item_rows
from .sequences import Integers
from .words import word_vectors

UNKNOWN = np.datetime64("NaT", "us")


@dataclass(frozen=True, eq=False)
class ItemTable:
    """A row for each item, with its name, category and other columns. Build one with `read`.

    Its `len` is the number of items.

    Attributes:
        ids: the items' ids, as a pandas Index. They are ordered by the items' text, and not as in the file.
        cells: the other columns, as an Arrow table.
        roles: what each of those is used for: "name", "category", "text", "on sale", "vector" or only "filter".
        listed: for each item, the date of the log's last event when a model first got its row, or NaT.
        reading: the options that it was read with, the title of its ids, and the rows that were left out.
    """

    ids: pd.Index
    cells: pa.Table
    roles: dict[str, Role]
    listed: NDArray[np.datetime64]
    reading: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, table: Any, **options: Any) -> "ItemTable":
        """Reads a file in any format of `Interactions.read`, a pandas DataFrame or an Arrow table.

        `fit` and `update` read a file or a table themselves. Call this to give them options, such as `id="sku"` or
        `on_sale="launched"`. docs/items.md lists all options.
        """
        return _read(table, options, usual_id=None)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"ItemTable({len(self):,} items, {self.roles})"

    def _take(self, rows: Integers) -> "ItemTable":
        return dataclasses.replace(self, ids=self.ids[rows], cells=self.cells.take(rows), listed=self.listed[rows])

    @cached_property
    def _word_vectors(self) -> tuple[csr_array, csr_array]:
        names, others = columns_of(self, "name"), [*columns_of(self, "category"), *columns_of(self, "text")]
        return word_vectors(names, len(self), has_pairs=True), word_vectors(others, len(self), has_pairs=False)


Items: TypeAlias = ItemTable | pd.DataFrame | str | os.PathLike[str]


def load_items(items: Items, log: Interactions, earlier: ItemTable | None = None, **options: Any) -> ItemTable:
    """A file is expected to have the encoding and the title for ids of the `earlier` table, or else of the log."""
    if isinstance(items, ItemTable):
        return items
    like: Mapping[str, Any] = log.reading if earlier is None else earlier.reading
    usual_id = like.get("columns", {}).get("item")
    inherited = {name: value for name, value in like.get("options", {}).items() if name == "encoding"}
    if earlier is not None:
        kept = earlier.reading["options"]
        inherited |= {name: kept[name] for name in kept if name == "time_format" or kept[name] is False}
        inherited.pop("header", None)
    return _read(items, inherited | options, usual_id)


def _read(table: Any, options: dict[str, Any], usual_id: str | None) -> ItemTable:
    source = Path(table) if isinstance(table, str | os.PathLike) else table
    rows = read_item_rows(source, ItemOptions.of(options), usual_id)
    reading = {"options": options, "columns": {"item": rows.id_column}, "left_out": rows.left_out}
    return in_order(ItemTable(rows.ids, rows.cells, rows.roles, np.full(len(rows.ids), UNKNOWN), reading))


def columns_of(table: ItemTable, role: Role) -> list[Any]:
    return [table.cells[title] for title, own in table.roles.items() if own == role]


def word_vectors_of(table: ItemTable) -> tuple[csr_array, csr_array]:
    """Those of the names, and those of all other text. They are computed once for a table."""
    return table._word_vectors


def text_ranks(table: ItemTable) -> Integers:
    """They rise with the rows, and are equal where the text is."""
    differs = np.zeros(len(table), bool)
    for column in _sort_keys(table):
        differs[1:] |= pc.not_equal(column[1:], column[:-1]).to_numpy()
    return differs.cumsum()


def table_fingerprint(table: ItemTable) -> str:
    digest = hashlib.sha256(repr((table.ids.tolist(), table.roles)).encode())
    for column in table.cells.columns:
        digest.update(repr(column.to_pylist()).encode())
    return digest.hexdigest()


def names_of(table: ItemTable) -> dict[Hashable, str]:
    names = pc.coalesce(*columns).to_pylist() if (columns := columns_of(table, "name")) else []
    return {item: name for item, name in zip(table.ids.tolist(), names, strict=False) if name}


def on_sale_dates(table: ItemTable) -> NDArray[np.datetime64]:
    """NaT where the table does not say."""
    columns = columns_of(table, "on sale")
    return pc.coalesce(*columns).to_numpy() if columns else np.full(len(table), UNKNOWN)


def listed_by(table: ItemTable, log: Interactions) -> ItemTable:
    """Rows that no model has had yet count as listed at the log's last date."""
    return dataclasses.replace(table, listed=np.where(np.isnat(table.listed), last_date(log), table.listed))


def last_date(log: Interactions) -> np.datetime64:
    dates = log.times.dates() if log.times else None
    return UNKNOWN if dates is None else dates.max()


def without_items(table: ItemTable, items: list[Hashable]) -> ItemTable:
    return table._take(np.setdiff1d(np.arange(len(table)), IdMap(table.ids).positions(items)))


def in_order(table: ItemTable) -> ItemTable:
    """By text, so that neither the file's order nor the ids' can reach a model, and alike items lie close together."""
    keys = [*_sort_keys(table), pd.util.hash_array(as_texts(table.ids).to_numpy(object))]
    titles = list(map(str, range(len(keys))))
    order = pc.sort_indices(pa.table(keys, titles), [(title, "ascending") for title in titles])
    return table._take(order.to_numpy().astype(np.int64))


def _sort_keys(table: ItemTable) -> list[Any]:
    return [column.fill_null("") for role in TEXT_ROLES for column in columns_of(table, role)]
