"""Files that appear whole or not at all, and the lock that gives a folder one writer."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import filelock

from ..errors import InputError

LOCK = ".lock"
PARTIAL = f".*.{'[0-9a-f]' * 12}.bipcl-partial"
"""Matches the files that are still being written."""


@contextlib.contextmanager
def locked(folder: Path, patience: float) -> Iterator[None]:
    """Waits up to `patience` seconds for another writer. A thread may nest it, and a killed process lets go."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock((folder / LOCK).resolve(), is_singleton=True)
    try:
        lock.acquire(timeout=patience, poll_interval=0.01)
    except filelock.Timeout:
        raise InputError(f"Another run is writing to {folder}.") from None
    try:
        yield
    finally:
        lock.release()


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write. `path` keeps its old content until the new one is wholly on disk."""
    with partial_of(path) as partial:
        with durable(partial) as file:
            yield file
        partial.replace(path)


@contextlib.contextmanager
def partial_of(path: Path) -> Iterator[Path]:
    """A name beside `path` that no other writer has. Errors that concern it name `path`."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(6)}.bipcl-partial")
    try:
        yield partial
    except OSError as error:
        if error.filename not in (None, str(partial)):
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def durable(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
