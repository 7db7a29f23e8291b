"""A model or a checkpoint on disk: `model.json`, and the safetensors file that it names. Nothing is pickled.

`model.json` holds its own checksum and the tensor file's. That file's name holds its checksum too, so a new one never
replaces the old. A save takes effect in one step, when `model.json` is renamed into place; until then the previous
model opens as before. A writer must hold the folder's lock. A reader needs none, and so no right to write.
"""

import contextlib
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from ..errors import InputError
from .files import PARTIAL, durable, partial_of, replacing

FORMAT_VERSION = 5
DESCRIPTION = "model.json"
TENSOR_FILES = f"tensors-{'[0-9a-f]' * 16}.safetensors"
FIRST_SEALED_VERSION = 4
UNSEALED = "0" * 64
"""Stands in the place of the description's own checksum while that is computed."""


class Archive(NamedTuple):
    description: dict[str, Any]
    tensors: dict[str, Tensor]


def write_archive(
    folder: Path,
    archive: Archive,
    companions: dict[str, str] | None = None,
    before_commit: Callable[[], None] = lambda: None,
) -> None:
    """`companions` are text files that describe the archive. None is ever seen beside another archive.

    `before_commit` runs once every byte is on disk.
    """
    folder.mkdir(parents=True, exist_ok=True)
    pieces, digest = _safetensors_pieces(archive.tensors), hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    checksum = digest.hexdigest()
    header = {"sha256": UNSEALED, "format_version": FORMAT_VERSION, "tensors_sha256": checksum}
    texts = {DESCRIPTION: _sealed(json.dumps(header | archive.description))} | (companions or {})
    with replacing(_tensor_file(folder, checksum)) as file:
        file.writelines(pieces)
    with contextlib.ExitStack() as stack:
        staged = {}
        for name, text in texts.items():
            staged[folder / name] = stack.enter_context(partial_of(folder / name))
            with durable(staged[folder / name]) as file:
                file.write(text.encode())
        before_commit()
        _commit(folder / DESCRIPTION, staged, stack)
    _delete_leftovers(folder, keep=_tensor_file(folder, checksum))


def read_archive(folder: Path) -> Archive:
    while True:
        description = read_description(folder)
        try:
            tensor_file = _tensor_file(folder, description["tensors_sha256"])
            content = tensor_file.read_bytes()
            break
        except (KeyError, TypeError, FileNotFoundError) as error:
            # A writer may have replaced the model between our two reads, and even have put this one back since.
            was_replaced = isinstance(error, FileNotFoundError) and (
                read_description(folder)["tensors_sha256"] != description["tensors_sha256"] or tensor_file.exists()
            )
            if not was_replaced:
                raise damaged(folder, error) from error
    if hashlib.sha256(content).hexdigest() != description["tensors_sha256"]:
        raise damaged(folder, f"{tensor_file.name} does not match its checksum")
    return Archive(description, safetensors.torch.load(content))


def read_description(folder: Path) -> dict[str, Any]:
    if not (folder / DESCRIPTION).is_file():
        raise InputError(f"{folder} holds no saved model: it has no {DESCRIPTION}.")
    try:
        text = (folder / DESCRIPTION).read_bytes().decode()
        description = json.loads(text)
        version = description["format_version"]
        is_sealed = version >= FIRST_SEALED_VERSION or "sha256" in description
        is_intact = not is_sealed or text == _sealed(text.replace(description["sha256"], UNSEALED, 1))
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(folder, error) from error
    if version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {version}; this bipcl reads up to {FORMAT_VERSION}. Upgrade bipcl. "
            "If no later release wrote it, it is damaged."
        )
    if not is_intact:
        raise damaged(folder, f"{DESCRIPTION} does not match its checksum")
    return description


def delete_archive(folder: Path) -> None:
    """Anything else in the folder stays, and the folder with it."""
    if (folder / DESCRIPTION).exists():
        (folder / DESCRIPTION).unlink()
        _delete_leftovers(folder, keep=None)
        with contextlib.suppress(OSError):
            folder.rmdir()


def damaged(folder: Path, cause: object) -> InputError:
    return InputError(
        f"The model in {folder} is damaged: {f'it lacks {cause}' if isinstance(cause, KeyError) else cause}."
    )


def with_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def without_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name[len(prefix) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}.")}


def _sealed(text: str) -> str:
    return text.replace(UNSEALED, hashlib.sha256(text.encode()).hexdigest(), 1)


def _safetensors_pieces(tensors: dict[str, Tensor]) -> list[memoryview]:
    """The file's header, and then the tensors' own memory. The library's writer would copy all of that twice."""
    header, pieces, size = {}, [], 0
    for name, x in sorted(tensors.items(), key=lambda named: -named[1].element_size()):  # That keeps each aligned.
        kind = json.loads(safetensors.torch.save({"x": torch.empty(0, dtype=x.dtype)})[8:])["x"]["dtype"]
        header[name] = {"dtype": kind, "shape": list(x.shape), "data_offsets": [size, size := size + x.nbytes]}
        pieces += [x.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data] if x.numel() else []
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return [memoryview(len(text).to_bytes(8, "little") + text), *pieces]


def _commit(description: Path, staged: dict[Path, Path], stack: contextlib.ExitStack) -> None:
    """No system renames several files at once, so the companions are absent for the moment of the change."""
    new = {path: partial for path, partial in staged.items() if path != description}
    old = {path: stack.enter_context(partial_of(path)) for path in new if path.exists()}
    try:
        for path, partial in old.items():
            path.replace(partial)
        staged[description].replace(description)
    finally:
        has_changed = not staged[description].exists()
        for path, partial in (new if has_changed else old).items():
            if partial.exists():
                partial.replace(path)


def _delete_leftovers(folder: Path, keep: Path | None) -> None:
    """Earlier tensor files, and what killed writers left. A tensor file is ours if its name holds its checksum."""
    for path in {*folder.glob(TENSOR_FILES)} - {keep}:
        with contextlib.suppress(OSError):  # On Windows a reader may have it open. The next save tries again.
            with path.open("rb") as file:
                checksum = hashlib.file_digest(file, "sha256").hexdigest()
            if path == _tensor_file(folder, checksum):
                path.unlink()
    for path in folder.glob(PARTIAL):
        if path.name.startswith((".tensors-", f".{DESCRIPTION}.", ".metrics.json.", ".report.html.")):
            path.unlink()


def _tensor_file(folder: Path, checksum: str) -> Path:
    return folder / f"tensors-{checksum[:16]}.safetensors"
