"""What a DATA argument can be."""

import os
from pathlib import Path

from ..errors import InputError
from .demo import demo_events
from .folder import read_split_folder
from .interactions import Interactions
from .split import Split, split_last_events

Data = Interactions | Split | str | os.PathLike[str]


def load_split(data: Data) -> Split:
    if isinstance(data, Split):
        return data
    if isinstance(data, Interactions):
        return split_last_events(data)
    if not isinstance(data, str | os.PathLike):
        raise InputError(f"The data must be Interactions, a path or a name, got {type(data).__name__}.")
    if data == "demo":
        return split_last_events(demo_events())
    if not Path(data).is_dir():
        raise InputError(f"{data} is neither `demo` nor a folder of train.txt, valid.txt and test.txt.")
    return read_split_folder(Path(data))
