"""What the title of a column says about it. Titles match whole or by whole words, never by a part of a word."""

import re
import unicodedata
from collections.abc import Sequence

from ...errors import InputError
from .options import Column, UnknownColumnsError

USUAL_NAMES = {
    "user": [
        "userid visitorid reviewerid customerid clientid memberid accountid uid",
        "user visitor customer",
        "sessionid",
    ],
    "item": ["itemid movieid productid businessid articleid parentasin iid", "asin sku", "item product"],
    "time": [
        "timestamp unixreviewtime",
        "datetime eventtime eventtimestamp createdat ts",
        "time date orderdate eventdate",
    ],
    "event": ["event eventtype behavior behaviour behaviortype action"],
    "rating": ["rating overall stars"],
    "name": ["title itemname productname", "name", "description"],
}
"""For each role, groups of names. An earlier group beats a later one; two names of one group are ambiguous."""
USUAL_NAMES["named item"] = USUAL_NAMES["items id"] = [*USUAL_NAMES["item"], "id"]
USUAL_NAMES["items name"] = ["title itemname productname producttitle itemtitle", "name"]
USUAL_NAMES["items category"] = [
    "category categories categorypath categoryname productcategory",
    "genre genres producttype department categoryid",
]
USUAL_NAMES["items on sale"] = [
    "onsale onsaleat onsalefrom onsalesince onsaledate availablefrom availablesince availableat datefirstavailable",
    "releasedate released releasedat launchdate launched launchedat",
    "publishedat listedat listeddate",
    "createdat dateadded addedat",
]

TIME_WORDS = {"time", "timestamp", "date", "datetime", "clock", "epoch", "ts", "at"}
COUNTERS = {"seq", "sequence", "step", "position", "ordernumber", "hour", "timeframe"}


def plain(name: str) -> str:
    """Without case, spaces, punctuation or RecBole's `:type`."""
    name = re.sub(r":(token|float)(_seq)?\s*$", "", unicodedata.normalize("NFKC", name).casefold())
    return re.sub(r"[\W_]", "", name)


def matches(names: Sequence[str], role: str, given: Column | None) -> list[int]:
    """The columns that could have the role. Only a name counts here, not a position."""
    if isinstance(given, str) and given in names:
        return [at for at, name in enumerate(names) if name == given]
    groups = [[plain(given)]] if isinstance(given, str) else [group.split() for group in USUAL_NAMES[role]]
    found = ([at for at, name in enumerate(names) if name and plain(name) in group] for group in groups)
    return next(filter(None, found), [])


def find_column(names: Sequence[str], role: str, given: Column | None) -> int:
    if isinstance(given, int) and 0 <= given < len(names):
        return given
    found = [] if isinstance(given, int) else matches(names, role, given)
    if len(found) > 1:
        rivals = " and ".join(f"{names[at]!r} (position {at})" for at in found)
        raise InputError(f"The {role} column could be {rivals}. Choose with {option_for(role)}.")
    if not found:
        problem = f"no {role} column that I recognise" if given is None else f"no column {given!r}"
        listing = ", ".join(f"{at}: {name!r}" if name else str(at) for at, name in enumerate(names))
        raise (UnknownColumnsError if role in ("user", "item", "items id") else InputError)(
            f"There is {problem}. Give its name or position with {option_for(role)}. Columns: {listing}."
        )
    return found[0]


def mentions_time(name: str) -> bool:
    """As `time_ms` and `shippedAt` do, and `sentiment` does not."""
    return bool(TIME_WORDS.intersection(words_of(name)) or matches([name], "time", None))


def is_counter(name: str) -> bool:
    return bool(COUNTERS.intersection([plain(name), *words_of(name)[-1:]]))


def option_for(role: str) -> str:
    if role.startswith("items "):
        return f"--{role.replace(' ', '-')} (ItemTable.read's {role.removeprefix('items ').replace(' ', '_')}=)"
    option = "names_columns" if role in ("named item", "name") else role
    return f"--{option.replace('_', '-')} ({option}=)"


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name.partition(":")[0])]
