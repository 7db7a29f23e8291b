"""The model for other runtimes: item vectors, their ids, and the user encoder in ONNX."""

import copy
import json
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError, import_extra
from ..models.base import Histories
from ..scoring.bonus import Bonus, Events, Weights
from ..scoring.counts import Counts
from ..scoring.fitted import Fitted
from ..scoring.scorer import Scorer
from ..storage.files import replacing, write_atomically
from ..storage.run_folder import ENCODER, ITEM_IDS, ITEM_VECTORS

MAX_ONNX_BYTES = 2**31 - 2**26
OUTPUTS = ("user_vector", "bonus_items", "bonus_scores")


class UserEncoder(nn.Module):
    """From item rows [B, any width], oldest first and filled up with -1 on the left, to the OUTPUTS."""

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.model, self.scorer = scorer.model, scorer

    def forward(self, history: Tensor) -> tuple[Tensor, ...]:
        settings, bonus, newest_first = self.model.settings, self.scorer.bonus, history.flip(1)
        fed = _newest(newest_first, settings.max_history)
        user = self.model.user_vectors(Histories(fed.clamp(min=0), fed >= 0))
        if self.scorer.item_gains is not None:
            user = F.pad(user, (0, 1), value=1.0)
        if bonus is None:
            return (user,)
        recent = _newest(newest_first, settings.lags)
        linked = [
            x.unflatten(0, recent.shape).flatten(1) for x in bonus.link_gains(Events.of_grid(recent, settings.lags))
        ]
        repeats = bonus.repeat_gains(Events.of_grid(newest_first, settings.repeats)).view_as(history)
        return user, torch.cat([linked[0], newest_first.clamp(min=0).int()], 1), torch.cat([linked[1], repeats], 1)


def _newest(newest_first: Tensor, count: int) -> Tensor:
    return F.pad(newest_first, (0, count), value=-1).index_select(1, torch.arange(count))


def _on_cpu(scorer: Scorer) -> Scorer:
    bonus = scorer.bonus
    if bonus:
        bonus = Bonus(
            Counts(*(x.cpu() for x in bonus.counts)), Weights(*(x.cpu() for x in bonus.weights)), bonus.settings
        )
    return Scorer(copy.deepcopy(scorer.model).cpu(), scorer.popular, bonus)


def export(fitted: Fitted, folder: Path) -> None:
    import_extra("onnxscript", "onnx")
    scorer = _on_cpu(fitted.scorer)
    item_vectors, bonus = scorer.model.item_vectors, scorer.bonus
    if scorer.item_gains is not None:  # An index of vectors has no bias, so that is one more coordinate.
        item_vectors = torch.cat([item_vectors, scorer.item_gains[:, None]], dim=1)
    if item_vectors.nbytes + sum(table.nbytes for table in (bonus.counts if bonus else ())) > MAX_ONNX_BYTES:
        raise InputError(f"The {len(item_vectors):,} items do not fit the 2 GiB that an ONNX file can hold.")
    example = torch.zeros(2, 3, dtype=torch.int64)
    # The exporter remarks on its own internals, and on torchvision's absence.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            UserEncoder(scorer).eval(),
            (example,),
            dynamic_shapes=({0: "batch", 1: "width"},),
            verbose=False,
            input_names=["history"],
            output_names=OUTPUTS if bonus else OUTPUTS[:1],
        )
    assert program is not None
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / ENCODER, program.model_proto.SerializeToString())
    write_atomically(folder / ITEM_IDS, json.dumps(fitted.item_ids.tolist()).encode())
    with replacing(folder / ITEM_VECTORS) as file:
        np.save(file, item_vectors.numpy(), allow_pickle=False)
