"""What each column of an item table is used for."""

from typing import Any, Literal

import pyarrow.compute as pc

from ..arrow import is_text
from .item_options import ItemOptions
from .titles import find_column, matches, mentions_time, words_of

Role = Literal["name", "category", "text", "on sale", "vector", "filter"]
"""Every column but a vector can filter lists. Those with the role "filter" do nothing else."""

TEXT_ROLES: tuple[Role, ...] = ("category", "name", "text")
GROUP_WORDS = {
    *("category", "categories", "subcategory", "genre", "genres", "tag", "tags", "attribute", "attributes"),
    *("brand", "vendor", "manufacturer", "author", "artist", "department", "aisle", "type", "group", "series"),
}
"""A column with one of these in its title groups the items, even if its cells are numbers."""
STATE_WORDS = {"status", "stock", "availability", "active", "rank", "rating", "price", "url", "link", "image"}
"""A column with one of these says how an item fares or where it is shown, and not what it is."""
SAMPLED_CELLS = 10_000


def choose_roles(names: list[str], cells: dict[int, Any], options: ItemOptions) -> dict[int, Role]:
    """`cells` has each column but the ids, as text with nulls, or as vectors."""
    roles: dict[int, Role] = {at: _role_by_content(names[at], column) for at, column in cells.items()}
    if options.text is not None:
        chosen = {find_column(names, "items text", column) for column in options.text}
        roles = {at: "text" if at in chosen else "filter" if role == "text" else role for at, role in roles.items()}

    given: dict[Role, Any] = {"on sale": options.on_sale, "category": options.category, "name": options.name}
    for role, column in given.items():
        if column is None:
            found = [at for at in matches(names, f"items {role}", None) if roles.get(at) in ("text", "filter")]
        else:
            found = [] if column is False else [find_column(names, f"items {role}", column)]
        if role == "name" and column is None and not found:
            found = [at for at in roles if roles[at] == "text" and _distinct_share(cells[at]) > 0.5]
        roles |= {at: role for at in found[:1] if at in cells and is_text(cells[at])}
    return roles


def _role_by_content(title: str, column: Any) -> Role:
    if not is_text(column):
        return "vector"
    words, filled = set(words_of(title)), column.drop_null()
    if not len(filled) or words & STATE_WORDS or mentions_time(title):
        return "filter"
    if words & GROUP_WORDS:
        return "text"
    # The cells that sort first would all be alike, and the first rows depend on the file's order.
    values = pc.unique(filled).sort()
    sample = values[:: max(1, len(values) // SAMPLED_CELLS)]
    is_flag = len(values) <= 2 < len(filled)
    is_address = _share_matching(sample, r"^(https?://|www\.)|\.(jpe?g|png|webp|gif)$") > 0.5
    is_code = _distinct_share(column) > 0.9 and _share_matching(sample, r"^[!-~]*\d[!-~]*$") > 0.5
    has_words = _share_matching(sample, r"\p{L}") > 0.5
    return "text" if has_words and not (is_flag or is_address or is_code) else "filter"


def _share_matching(texts: Any, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(texts, pattern)).as_py()


def _distinct_share(column: Any) -> float:
    return pc.count_distinct(column).as_py() / max(len(column) - column.null_count, 1)
