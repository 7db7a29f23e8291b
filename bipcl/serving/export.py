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
from .fitted import Fitted
from .storage import replacing, write_atomically

MAX_ONNX_BYTES = 2**31 - 2**26


class UserEncoder(nn.Module):
    """Item rows [B, max_history], oldest first and filled up with -1 on the left, to user vectors [B, d]."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, history: Tensor) -> Tensor:
        newest_first = history.flip(1)
        return self.model.user_vectors(Histories(newest_first.clamp(min=0), newest_first >= 0))


def export(fitted: Fitted, folder: Path) -> None:
    import_extra("onnxscript", "onnx")
    model = copy.deepcopy(fitted.ranker.model).cpu()
    if model.item_vectors.nbytes > MAX_ONNX_BYTES:
        raise InputError(f"The {model.n_items:,} items do not fit the 2 GiB that an ONNX file can hold.")
    example = torch.zeros(2, model.settings.max_history, dtype=torch.int64)
    # The exporter remarks on its own internals, and on torchvision's absence.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            UserEncoder(model).eval(),
            (example,),
            dynamic_shapes=({0: "batch"},),
            verbose=False,
            input_names=["history"],
            output_names=["user_vector"],
        )
    assert program is not None
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / "user_encoder.onnx", program.model_proto.SerializeToString())
    write_atomically(folder / "item_ids.json", json.dumps(fitted.events.item_ids.tolist()).encode())
    with replacing(folder / "item_vectors.npy") as file:
        np.save(file, model.item_vectors.numpy(), allow_pickle=False)
