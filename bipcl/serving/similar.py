"""The items whose vectors are closest to given ones."""

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

import bipcl_kernels as bk

from ..data.sequences import Integers
from ..scoring.fitted import Fitted
from ..scoring.ranker import places_in
from .tables import as_frame


def similar_items(fitted: Fitted, items: Integers, k: int, candidates: Integers | None) -> pd.DataFrame:
    vectors = F.normalize(fitted.scorer.model.item_vectors, dim=1)

    def on_device(array: Integers) -> torch.Tensor:
        return torch.as_tensor(array, device=vectors.device)

    listed = vectors if candidates is None else vectors[on_device(candidates)]
    candidates = np.arange(len(vectors)) if candidates is None else candidates
    own_places = places_in(candidates, len(vectors))[items]
    rows = np.flatnonzero(own_places >= 0)
    exclude = on_device(rows), on_device(own_places[rows])
    scores, best = bk.topk_scores(vectors[on_device(items)], listed, k, exclude=exclude)
    ranking = scores.cpu().numpy(), np.append(candidates, -1)[best.cpu().numpy()]
    table = as_frame(fitted.item_ids[items], fitted, ranking, np.ones(len(items), bool)).drop(columns="source")
    return table.rename(columns={"user_id": "item_id", "item_id": "similar_id", "item_name": "similar_name"})
