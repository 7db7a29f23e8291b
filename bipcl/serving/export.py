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
from ..scoring.blend import LIFTED, Best, Blend, Layers, blend_features
from ..scoring.bonus import Events, Weights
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
        self.model, self.bonus, self.blend = scorer.model, scorer.bonus, scorer.blend
        self.vectors, self.gains, self.stand_ins = scorer.item_vectors, scorer.item_gains, scorer.stand_ins

    def forward(self, history: Tensor) -> tuple[Tensor, ...]:
        settings, bonus, newest_first = self.model.settings, self.bonus, history.flip(1)
        fed = _newest(newest_first, settings.max_history)
        rows = fed.clamp(min=0) if self.stand_ins is None else self.stand_ins[fed.clamp(min=0)]
        user = self.model.user_vectors(Histories(rows, fed >= 0))
        served_user = user if self.gains is None else F.pad(user, (0, 1), value=1.0)
        if bonus is None:
            return (served_user,)
        newest = _newest(newest_first, settings.lags)
        recent, record = Events.of_grid(newest, settings.lags), Events.of_grid(newest_first, settings.repeats)
        targets, link_gains = (x.unflatten(0, newest.shape).flatten(1) for x in bonus.link_gains(recent))
        items = torch.cat([targets, newest_first.clamp(min=0).int()], 1)
        gains = torch.cat([link_gains, bonus.repeat_gains(record).view_as(history)], 1)
        if self.blend is None:
            return served_user, items, gains
        best = self._best(user, items, gains, history.where(torch.tensor(self.blend.skips_seen), -1))
        lifts = self.blend.layers.lifts(blend_features(bonus, recent, record, best)) * (best.items >= 0)
        return served_user, torch.cat([items, best.items.clamp(min=0).int()], 1), torch.cat([gains, lifts], 1)

    def _best(self, user: Tensor, items: Tensor, gains: Tensor, skipped: Tensor) -> Best:
        """The items that the blend looks at. Finding them takes the scores of the whole catalogue."""
        n_items, users = len(self.vectors), user if user.ndim == 3 else user[:, None]
        dots = (users @ self.vectors.T).amax(1)
        scores = (dots if self.gains is None else dots + self.gains).scatter_add(1, items.long(), gains)
        scores = F.pad(scores, (0, 1)).scatter(1, skipped.where(skipped >= 0, n_items), -torch.inf)[:, :n_items]
        scores, best = scores.topk(min(LIFTED, n_items))
        return Best(best.where(scores > -torch.inf, -1), scores, dots.gather(1, best))


def _newest(newest_first: Tensor, count: int) -> Tensor:
    return F.pad(newest_first, (0, count), value=-1).index_select(1, torch.arange(count))


def _on_cpu(scorer: Scorer) -> Scorer:
    bonus, blend = scorer.bonus, scorer.blend
    if bonus:
        bonus = bonus.mapped(Tensor.cpu).weighted(Weights(*(x.cpu() for x in bonus.weights)))
    if blend:
        blend = Blend(Layers(*(x.cpu() for x in blend.layers)), blend.skips_seen)
    return Scorer(copy.deepcopy(scorer.model).cpu(), scorer.popular, bonus, blend=blend)


def export(fitted: Fitted, folder: Path) -> None:
    import_extra("onnxscript", "onnx")
    scorer = _on_cpu(fitted.scorer)
    item_vectors, bonus = scorer.item_vectors, scorer.bonus
    if scorer.item_gains is not None:  # An index of vectors has no bias, so that is one more coordinate.
        item_vectors = torch.cat([item_vectors, scorer.item_gains[:, None]], dim=1)
    tables = [*(x for table in (bonus.tables if bonus else ()) for x in table), *[item_vectors] * bool(scorer.blend)]
    if item_vectors.nbytes + sum(x.nbytes for x in tables) > MAX_ONNX_BYTES:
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
