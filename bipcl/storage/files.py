"""A model or a checkpoint on disk: `model.json`, and the safetensors file that it names. Nothing is pickled.

The tensor file's name holds its checksum, so a new one never replaces the old. A save takes effect in one step,
when `model.json` is renamed into place; until then the previous model opens as before.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
from torch import Tensor

from ..errors import InputError

FORMAT_VERSION = 2
DESCRIPTION = "model.json"


def save_model(folder: Path, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    content = safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
    checksum = hashlib.sha256(content).hexdigest()
    tensor_file = _tensor_file(folder, checksum)
    header = {"format_version": FORMAT_VERSION, "tensors_sha256": checksum}
    text = json.dumps(header | description)
    write_atomically(tensor_file, content)
    write_atomically(folder / DESCRIPTION, text.encode())
    pattern = f"tensors-{'[0-9a-f]' * 16}.safetensors"
    for old in {*folder.glob(pattern), *folder.glob(f".{pattern}.partial")} - {tensor_file}:
        old.unlink()


def load_description(folder: Path) -> dict[str, Any]:
    if not (folder / DESCRIPTION).is_file():
        raise InputError(f"{folder} holds no saved model: it has no {DESCRIPTION}.")
    try:
        description = json.loads((folder / DESCRIPTION).read_bytes())
        is_newer = (version := description["format_version"]) > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(folder, error) from error
    if is_newer:
        raise InputError(
            f"{folder} has format version {version}; this bipcl reads up to {FORMAT_VERSION}. Upgrade bipcl."
        )
    return description


def load_model(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    description = load_description(folder)
    try:
        tensor_file = _tensor_file(folder, description["tensors_sha256"])
        content = tensor_file.read_bytes()
    except (KeyError, TypeError, FileNotFoundError) as error:
        raise damaged(folder, error) from error
    if hashlib.sha256(content).hexdigest() != description["tensors_sha256"]:
        raise damaged(folder, f"{tensor_file.name} does not match its checksum")
    return description, safetensors.torch.load(content)


def damaged(folder: Path, cause: object) -> InputError:
    return InputError(
        f"The model in {folder} is damaged: {f'it lacks {cause}' if isinstance(cause, KeyError) else cause}."
    )


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write. `path` keeps its old content until the new one is wholly on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def with_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def without_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name[len(prefix) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}.")}


def _tensor_file(folder: Path, checksum: str) -> Path:
    return folder / f"tensors-{checksum[:16]}.safetensors"
