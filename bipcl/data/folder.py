"""A folder of train.txt, valid.txt and test.txt, each with one user a line: `user item item …`."""

from pathlib import Path

import numpy as np

from ..errors import InputError
from .interactions import Interactions
from .split import Split, split_by_users

PARTS = ("train.txt", "valid.txt", "test.txt")


def read_split_folder(folder: Path) -> Split:
    users: list[str] = []
    items: list[str] = []
    homes: dict[str, str] = {}
    parts = []
    for name in PARTS:
        first = len(homes)
        for number, line in enumerate(_read_lines(folder / name), 1):
            user, *history = line.split() or [""]
            if not history:
                continue
            if user in homes:
                raise InputError(
                    f"{folder / name}, line {number}: user {user} already has a line in {homes[user]}. "
                    "A split folder has one line for each user, in one of its three files."
                )
            homes[user] = name
            users += [user] * len(history)
            items += history
        if len(homes) == first:
            raise InputError(f"{folder / name} has no line of the form `user item item …`.")
        parts.append(np.arange(first, len(homes)))
    return split_by_users(Interactions.from_columns(users, items), valid_users=parts[1], test_users=parts[2])


def _read_lines(path: Path) -> list[str]:
    if not path.is_file():
        raise InputError(f"{path} is missing. A split folder holds {', '.join(PARTS)}.")
    try:
        return path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: {error}") from error
