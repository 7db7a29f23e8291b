"""A benchmark's own split: train.txt, valid.txt and test.txt, each with one user a line: `user item item …`."""

import dataclasses
from pathlib import Path

import numpy as np

from ..errors import InputError
from .holdout import Holdout
from .interactions import Interactions
from .reading.events import Reading
from .split import Split, split_by_users

PARTS = ("train.txt", "valid.txt", "test.txt")

Lines = dict[str, list[str]]
"""Each user's items."""


def read_split_folder(folder: Path) -> Split:
    """Files of different users are a split by user. Files of the same users are a split by events."""
    train, test = _read_lines(folder / "train.txt"), _read_lines(folder / "test.txt")
    is_by_events = 2 * len(train.keys() & test.keys()) > len(test)
    valid = {} if is_by_events and not (folder / "valid.txt").exists() else _read_lines(folder / "valid.txt")
    parts = [{user: items for user, items in lines.items() if items} for lines in (train, valid, test)]
    split = _by_events(*parts) if is_by_events else _by_users(folder, parts)
    n_empty = len(train) + len(valid) + len(test) - sum(map(len, parts))
    reading = Reading(left_out={"no item": n_empty} if n_empty else {})
    return dataclasses.replace(split, events=dataclasses.replace(split.events, reading=reading))


def _by_users(folder: Path, parts: list[Lines]) -> Split:
    homes: dict[str, str] = {}
    for name, lines in zip(PARTS, parts, strict=True):
        for user in lines.keys() & homes.keys():
            raise InputError(
                f"{folder / name}: user {user} already has a line in {homes[user]}. "
                "In a split folder, the files have either different users or, mostly, the same ones."
            )
        homes |= dict.fromkeys(lines, name)
    _, valid_users, test_users = np.split(np.arange(len(homes)), np.cumsum([len(lines) for lines in parts[:2]]))
    return split_by_users(_events(parts), valid_users, test_users)


def _by_events(train: Lines, valid: Lines, test: Lines) -> Split:
    if all(
        len(items) > len(train.get(user, ())) > 0 and items[: len(train[user])] == train[user]
        for user, items in test.items()
    ):
        raise InputError("The lines of test.txt begin with those of train.txt. They must hold only the later items.")
    events = _events([train, valid, test])
    n_train, n_valid = (np.array([len(lines.get(user, ())) for user in events.user_ids]) for lines in (train, valid))
    valid_stops = n_train + n_valid
    if not valid:
        n_train -= n_train >= 3  # Early stopping needs targets of its own: each user's last training event.
    parts = (
        Holdout.cut(events.sequences, n_train, valid_stops),
        Holdout.cut(events.sequences, valid_stops, events.sequences.lengths),
    )
    held_out = f"Held out for the test: the events of {len(parts[1]):,} users in test.txt."
    return Split.of(events, "given events", n_train, valid_stops, *parts, held_out)


def _events(parts: list[Lines]) -> Interactions:
    users = [user for lines in parts for user, items in lines.items() for _ in items]
    return Interactions.from_columns(users, [item for lines in parts for items in lines.values() for item in items])


def _read_lines(path: Path) -> Lines:
    if not path.is_file():
        raise InputError(f"{path} is missing. A split folder holds {', '.join(PARTS)}.")
    try:
        rows = [row for row in map(str.split, path.read_text("utf-8-sig").splitlines()) if row]
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: {error}") from error
    lines: Lines = {}
    for user, *items in rows:
        if user in lines:
            raise InputError(f"{path}: user {user} already has a line. A split folder has one for each user.")
        lines[user] = items
    if not any(lines.values()):
        raise InputError(f"{path} has no line of the form `user item item …`.")
    return lines
