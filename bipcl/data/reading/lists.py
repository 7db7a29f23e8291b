"""Cells that hold a list of items, which must not pass for the id of one item."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError

BRACKETED = r"^[\[{][^\[\]]*(,|\d +\d|' ')[^\[\]]*[\]}]$"
SEPARATORS = ",;| "
CODE = r"^(\S*\d\S*)?$"
"""Or nothing, as after a last separator."""
LEAST_SHARE = 0.25
"""Of the distinct cells, for lists without brackets. A few odd ids are no lists."""


def refuse_lists(header: list[str], item: int, item_ids: pd.Index) -> None:
    remedy = (
        "Write one row for each event, as pandas' `explode` does, or lines of `user item item …`. "
        "If each row is one event already, pass --whole-ids (whole_ids=True)."
    )
    if (history := header[item].removesuffix(":token") + "_list:token_seq") in header:  # RecBole's name for it.
        raise InputError(f"Column {history!r} holds a list of the earlier items of each row. {remedy}")
    if not pd.api.types.is_string_dtype(item_ids):
        return
    if example := _a_list(pa.table({"id": item_ids})["id"].cast(pa.large_string()).combine_chunks()):
        raise InputError(f"The item column holds lists, such as {example[:80]!r}. {remedy}")


def _a_list(cells: Any) -> str | None:
    """One of the distinct cells that is a list, if any is."""
    if (row := pc.index(pc.match_substring_regex(cells, BRACKETED), True).as_py()) >= 0:
        return cells[row].as_py()
    for separator in SEPARATORS:
        if _may_separate_items(cells, separator) and (example := _a_bare_list(cells, separator)):
            return example
    return None


def _may_separate_items(cells: Any, separator: str) -> bool:
    """A quick look at each cell's first piece, which spares a catalogue of names from being split."""
    candidates = cells.filter(pc.match_substring(cells, separator))
    if not candidates:
        return False
    firsts = pc.utf8_trim_whitespace(pc.list_element(pc.split_pattern(candidates, separator, max_splits=1), 0))
    is_piece = pc.or_(pc.match_substring_regex(firsts, CODE), pc.is_in(firsts, cells))
    return is_piece.true_count > LEAST_SHARE * len(cells)


def _a_bare_list(cells: Any, separator: str) -> str | None:
    """Such as `N5 N7 N2`. Unlike the words of a name, all its pieces are codes, or items of other rows."""
    split = pc.split_pattern(cells, separator)
    texts = pc.utf8_trim_whitespace(pc.list_flatten(split)).dictionary_encode()
    pieces = pd.DataFrame({"cell": pc.list_parent_indices(split), "text": texts.indices})
    pieces["length"] = np.bincount(pieces.cell)[pieces.cell]
    is_code = np.asarray(pc.match_substring_regex(texts.dictionary, CODE))[pieces.text]
    is_item = np.asarray(pc.is_in(texts.dictionary, cells))[pieces.text] & (pieces.length > 1)
    has_word = np.bincount(pieces.cell, ~is_code & ~is_item) > 0
    pieces = pieces[~has_word[pieces.cell]]

    lists = pieces.cell[pieces.length > 1].unique()
    # An id such as `store|article`, or a part number in groups of digits, has each piece in one place.
    are_pairs = (pieces.length == 2).all()
    placed = pieces.assign(place=pieces.groupby("cell").cumcount())
    pieces_move = placed.drop_duplicates(["text", "place", "length"]).text.duplicated().any()
    if len(lists) > LEAST_SHARE * len(cells) and pieces_move and not are_pairs:
        return cells[lists[0]].as_py()
    return None
