"""What a run writes to its folder as it goes: checkpoints, and a TensorBoard log."""

import contextlib
from collections.abc import Iterator
from typing import Any

from .. import distributed
from ..errors import import_extra
from ..storage.run_folder import TENSORBOARD, Checkpoint, RunFolder
from .plan import Plan
from .trainer import Trainer


class Recorder:
    def __init__(self, folder: RunFolder, plan: Plan, log: Any) -> None:
        self.folder, self.plan, self.log = folder, plan, log

    def start(self, trainer: Trainer) -> None:
        """Restores the plan's checkpoint, or writes a first one."""
        if self.plan.checkpoint is None:
            self._save(trainer)
            return
        try:
            trainer.restore(self.plan.checkpoint.progress, self.plan.checkpoint.tensors)
        except (KeyError, TypeError, RuntimeError) as error:
            raise self.folder.damaged_checkpoint(error) from error

    def after_validation(self, trainer: Trainer) -> None:
        point = trainer.progress.curve[-1]
        if self.log:
            self.log.add_scalar("train/loss", point["loss"], point["step"])
            self.log.add_scalar("valid/recall@20", point["recall"], point["step"])
        # A validation that `max_steps` forced out of turn is not kept, since a longer run would not have had it.
        if point["step"] % trainer.settings.validate_every == 0:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        plan, (progress, tensors) = self.plan, trainer.state()
        given = plan.checkpoint.given if plan.checkpoint else list(plan.recipe.overrides)
        self.folder.save_checkpoint(Checkpoint(plan.identity, plan.fixed_settings, given, progress, tensors))


@contextlib.contextmanager
def recording(folder: RunFolder | None, plan: Plan, tensorboard: bool) -> Iterator[Recorder | None]:
    with contextlib.ExitStack() as stack:
        log = None
        if folder and tensorboard and distributed.rank == 0:
            writer_type = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
            log = stack.enter_context(writer_type(str(folder.path / TENSORBOARD)))
        yield Recorder(folder, plan, log) if folder else None
