"""The model for other runtimes: item vectors, their ids, and the user encoder in ONNX."""

import copy
import json
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import InputError, import_extra
from ..models.base import Histories, Model
from ..scoring.bonus import Bonus
from ..scoring.fitted import Fitted
from ..storage.files import replacing, write_atomically

MAX_ONNX_BYTES = 2**31 - 2**26
OUTPUTS = ("user_vector", "bonus_items", "bonus_scores")


class UserEncoder(nn.Module):
    """From item rows [B, max_history], oldest first and filled up with -1 on the left, to the OUTPUTS."""

    def __init__(self, model: Model, bonus: Bonus | None) -> None:
        super().__init__()
        self.model, self.bonus = model, bonus

    def forward(self, history: Tensor) -> tuple[Tensor, ...]:
        newest_first = history.flip(1)
        histories = Histories(newest_first.clamp(min=0), newest_first >= 0)
        bonus = () if self.bonus is None else self.bonus(histories)
        return self.model.user_vectors(histories), *(x.unflatten(0, history.shape).flatten(1) for x in bonus)


def export(fitted: Fitted, folder: Path) -> None:
    import_extra("onnxscript", "onnx")
    model, bonus = fitted.scorer.model, fitted.scorer.bonus
    if model.item_vectors.nbytes + sum(table.nbytes for table in (bonus.buffers() if bonus else ())) > MAX_ONNX_BYTES:
        raise InputError(f"The {model.n_items:,} items do not fit the 2 GiB that an ONNX file can hold.")
    example = torch.zeros(2, model.settings.max_history, dtype=torch.int64)
    # The exporter remarks on its own internals, and on torchvision's absence.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            copy.deepcopy(UserEncoder(model, bonus)).cpu().eval(),
            (example,),
            dynamic_shapes=({0: "batch"},),
            verbose=False,
            input_names=["history"],
            output_names=OUTPUTS if bonus else OUTPUTS[:1],
        )
    assert program is not None
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / "user_encoder.onnx", program.model_proto.SerializeToString())
    write_atomically(folder / "item_ids.json", json.dumps(fitted.item_ids.tolist()).encode())
    with replacing(folder / "item_vectors.npy") as file:
        np.save(file, model.item_vectors.cpu().numpy(), allow_pickle=False)
