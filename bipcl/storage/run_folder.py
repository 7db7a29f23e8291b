"""The folder of a run: who may write to it, its checkpoint, and its TensorBoard log.

With several processes, only the first process touches the folder.
"""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from .. import distributed
from ..errors import InputError, import_extra
from ..settings import Settings
from ..training.trainer import Trainer
from .files import DESCRIPTION, FORMAT_VERSION, damaged, load_description, load_model, save_model

EXTENDABLE = {"max_steps", "patience", "refit", "cuda_graph"}
"""The settings that a resumed run may change, since the steps so far did not depend on them."""


class RunFolder:
    def __init__(self, path: Path, resume: bool = False, overwrite: bool = False, tensorboard: bool = False) -> None:
        self.path, self.resume, self.overwrite = path, resume, overwrite
        self.checkpoint = path / "checkpoint"
        self.log_type = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter if tensorboard else None
        self.log: Any = None
        self.begun_in = FORMAT_VERSION
        self.identity: dict[str, Any] = {}

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder for this run. Whatever forbids that shows now, not after training."""
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as held:
            try:
                held.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
            except filelock.Timeout:
                raise InputError(f"Another run is writing to {self.path}.") from None
            resumable = (self.checkpoint / DESCRIPTION).exists()
            occupied = resumable or any(
                (self.path / name).exists() for name in (DESCRIPTION, "metrics.json", "report.html")
            )
            if occupied and not (self.overwrite or (self.resume and resumable)):
                resume = "--resume to continue it, " * resumable
                raise InputError(
                    f"{self.path} already holds a run. Pass {resume}--overwrite to replace it, or another --out."
                )
            if self.log_type:
                self.log = held.enter_context(self.log_type(str(self.path / "tensorboard")))
            yield

    def inherited_settings(self, settings_type: type[Settings]) -> dict[str, Any]:
        """Presets change between formats, so a run begun under an earlier one goes on with the settings it had."""
        saved = distributed.from_rank_0(lambda: load_description(self.checkpoint) if self._is_resuming() else {})
        if (begun_in := saved.get("begun_in_format", saved.get("format_version"))) in (None, FORMAT_VERSION):
            return {}
        self.begun_in, began, defaults = begun_in, saved.get("identity", {}), vars(settings_type())
        return {name: began.get(name, default) for name, default in defaults.items() if name not in EXTENDABLE}

    def _is_resuming(self) -> bool:
        return self.resume and (self.checkpoint / DESCRIPTION).exists()

    def start(self, trainer: Trainer, identity: dict[str, Any]) -> None:
        """Restores the checkpoint, or writes a first one. `identity` is all that tells one run from another."""
        self.identity = {name: value for name, value in identity.items() if name not in EXTENDABLE}
        checkpoint = distributed.from_rank_0(lambda: load_model(self.checkpoint) if self._is_resuming() else None)
        if checkpoint is None:
            self._save(trainer)
            return
        saved, tensors = checkpoint
        try:
            began = {"processes": 1} | saved["identity"]
            changed = [name for name, value in began.items() if self.identity.get(name) != value]
            if not changed:
                trainer.restore(saved["progress"], tensors)
        except (KeyError, TypeError, RuntimeError) as error:
            raise damaged(self.checkpoint, error) from error
        if changed and self.overwrite:
            self._save(trainer)
        elif changed:
            before = ", ".join(
                "other data" if name in ("data", "held_out") else f"{name}={began[name]}" for name in changed
            )
            raise InputError(f"The run in {self.path} cannot be resumed this way: it was started with {before}.")

    def after_validation(self, trainer: Trainer) -> None:
        point = trainer.progress.curve[-1]
        if self.log:
            self.log.add_scalar("train/loss", point["loss"], point["step"])
            self.log.add_scalar("valid/recall@20", point["recall"], point["step"])
        # A validation that `max_steps` forced out of turn is not kept, since a longer run would not have had it.
        if point["step"] % trainer.settings.validate_every == 0:
            self._save(trainer)

    def forget_checkpoint(self) -> None:
        """Once a newer model has replaced the run, resuming it would undo that."""
        if (self.checkpoint / DESCRIPTION).exists():
            shutil.rmtree(self.checkpoint)

    def _save(self, trainer: Trainer) -> None:
        progress, tensors = trainer.state()
        description = {"begun_in_format": self.begun_in, "identity": self.identity, "progress": progress}
        if distributed.rank == 0:
            save_model(self.checkpoint, description, tensors)
