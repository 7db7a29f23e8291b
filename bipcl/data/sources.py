"""What a DATA argument can be."""

import os
from pathlib import Path
from typing import Any

from ..errors import InputError
from .demo import demo_events
from .download import CHECKSUMS, fetch_split_folder
from .folder import PARTS, read_split_folder
from .interactions import Interactions
from .split import Split, split_log

Data = Interactions | Split | str | os.PathLike[str]


def load_data(data: Data, **options: Any) -> Interactions | Split:
    """A log, or a benchmark's own split. `options` are those of `Interactions.read`."""
    if isinstance(data, Interactions | Split):
        return data
    if not isinstance(data, str | os.PathLike):
        raise InputError(
            f"The data must be Interactions, a path or a name, got {type(data).__name__}. "
            "For a table, use Interactions.from_frame."
        )
    path = Path(data)
    is_local = path.is_file() or (path / PARTS[0]).exists()
    if data == "demo" and not is_local:
        return demo_events(**options)
    if data in CHECKSUMS and not is_local:
        path = fetch_split_folder(str(data))
    if not path.exists():
        raise InputError(f"{data} is no file or folder, and none of the names demo, {', '.join(CHECKSUMS)}.")
    if not path.is_dir():
        return Interactions.read(path, **options)
    if options:
        raise InputError(f"A split folder is read as it is, so it takes no option {next(iter(options))}.")
    return read_split_folder(path)


def load_split(data: Data, kind: str = "last") -> Split:
    loaded = load_data(data)
    return loaded if isinstance(loaded, Split) else split_log(loaded, kind)


def events_of(loaded: Interactions | Split) -> Interactions:
    return loaded.events if isinstance(loaded, Split) else loaded
