"""The folder of a run: who may write to it, and its checkpoint. With several processes, only rank 0 touches it."""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from .. import distributed
from ..errors import InputError
from .archive import DESCRIPTION, TENSOR_FILES, Archive, damaged, read_archive, write_archive
from .files import LOCK, locked
from .migrations import migrate_checkpoint

CHECKPOINT, METRICS, REPORT, TENSORBOARD = "checkpoint", "metrics.json", "report.html", "tensorboard"
ITEM_VECTORS, ITEM_IDS, ENCODER = EXPORTED = ("item_vectors.npy", "item_ids.json", "user_encoder.onnx")

CLAIM_PATIENCE = 2
"""Seconds that a run waits for another writer: enough for a small save to end."""


class Checkpoint(NamedTuple):
    identity: dict[str, Any]
    """All that tells one run from another, besides its settings."""
    settings: dict[str, Any]
    """Those that the steps so far depend on."""
    given: list[str]
    """The settings that the user chose. The others came from the preset of the day."""
    progress: dict[str, Any]
    tensors: dict[str, Tensor]


@dataclass(frozen=True)
class RunFolder:
    path: Path
    resume: bool = False
    overwrite: bool = False

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder for this run. Whatever forbids that shows now, not after training."""
        if distributed.rank:
            yield
            return
        is_new = not self.path.exists()
        with locked(self.path, CLAIM_PATIENCE):
            self._refuse_if_occupied()
            try:
                yield
            finally:
                if is_new and {path.name for path in self.path.iterdir()} <= {LOCK}:  # The run was refused.
                    shutil.rmtree(self.path, ignore_errors=True)

    def checkpoint_to_resume(self) -> Checkpoint | None:
        return distributed.from_rank_0(lambda: self._read() if self.resume and self._has_checkpoint() else None)

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        description = checkpoint._asdict()
        tensors = description.pop("tensors")
        if distributed.rank == 0:
            write_archive(self.path / CHECKPOINT, Archive(description, tensors))

    def foreign_files(self) -> list[str]:
        """The names in the folder that no run or export has written."""
        ours = (DESCRIPTION, TENSOR_FILES, METRICS, REPORT, CHECKPOINT, TENSORBOARD, LOCK, *EXPORTED)
        return sorted(path.name for path in self.path.iterdir() if not any(map(path.match, ours)))

    def damaged_checkpoint(self, cause: object) -> InputError:
        return damaged(self.path / CHECKPOINT, cause)

    def _read(self) -> Checkpoint:
        archive = read_archive(self.path / CHECKPOINT)
        try:
            saved, tensors = migrate_checkpoint(archive)
            return Checkpoint(saved["identity"], saved["settings"], saved["given"], saved["progress"], tensors)
        except (KeyError, TypeError) as error:
            raise self.damaged_checkpoint(error) from error

    def _has_checkpoint(self) -> bool:
        return (self.path / CHECKPOINT / DESCRIPTION).exists()

    def _refuse_if_occupied(self) -> None:
        is_resumable = self._has_checkpoint()
        is_occupied = is_resumable or any((self.path / name).exists() for name in (DESCRIPTION, METRICS, REPORT))
        if is_occupied and not self.overwrite and not (self.resume and is_resumable):
            resume = "--resume to continue it, " if is_resumable else ""
            raise InputError(
                f"{self.path} already holds a run. Pass {resume}--overwrite to replace it, or another --out."
            )
