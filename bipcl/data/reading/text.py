"""A file's text, and a plain copy of it for DuckDB, which refuses mixed line ends and most encodings."""

import contextlib
import glob
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from ...errors import InputError

PIECE_LENGTH = 1 << 20

Text = Callable[[], Iterator[str]]
"""Each call gives the text from its start, in pieces, with one kind of line end."""


def read_pieces(path: Path, encoding: str) -> Iterator[str]:
    from xopen import xopen

    try:
        with xopen(path, "rt", threads=0, encoding=encoding) as file:
            while piece := file.read(PIECE_LENGTH):
                yield piece
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"It is not {encoding.removesuffix('-sig')} text ({error}). Name its encoding with --encoding, "
            "or its kind with --format if it is a spreadsheet or Parquet."
        ) from error
    except Exception as error:  # Each decompressor has errors of its own. Only the system's have a number.
        if getattr(error, "errno", None) is not None:
            raise InputError(f"It cannot be read: {error}") from error
        raise InputError(f"The compressed file is damaged or cut short ({error}).") from error


class Copy:
    """A temporary file in UTF-8. The system removes it when the process ends, even if that is killed."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def path(self) -> Path:
        """For one pass from the start. Outside Windows the file has no name, so this goes by its descriptor."""
        os.lseek(self._file.fileno(), 0, os.SEEK_SET)  # On macOS, all who open it share one position.
        return Path(self._file.name if os.name == "nt" else f"/dev/fd/{self._file.fileno()}")

    def pattern(self) -> str:
        """The same for DuckDB, which takes any path for a pattern."""
        return glob.escape(str(self.path()))


@contextlib.contextmanager
def plain_copy(text: Text, ending: str = "") -> Iterator[Copy]:
    try:
        with tempfile.TemporaryFile() as file:
            file.writelines(piece.encode() for piece in text())
            file.write(ending.encode())
            file.flush()
            yield Copy(file)
    except OSError as error:
        raise InputError(f"It cannot be copied to the temporary folder {tempfile.gettempdir()}: {error}") from error
