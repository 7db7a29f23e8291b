"""The items whose vectors are closest to given ones."""

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

import bipcl_kernels as bk

from ..data.sequences import Integers, Sequences
from .candidates import Shortlist
from .tables import as_frame


def similar_items(shortlist: Shortlist, items: Integers, k: int) -> pd.DataFrame:
    fitted, catalogue = shortlist.fitted, shortlist.directions
    vectors = fitted.scorer.item_vectors
    queries = F.normalize(vectors[torch.as_tensor(items, device=vectors.device)], dim=1)
    themselves = catalogue.own_pairs(Sequences.of_each(items))
    ranking = catalogue.ranking(
        *bk.topk_scores(queries, catalogue.vectors, k, bias=catalogue.gains, exclude=themselves)
    )
    table = as_frame(fitted.item_ids[items], fitted, ranking, np.ones(len(items), bool)).drop(columns="source")
    return table.rename(columns={"user_id": "item_id", "item_id": "similar_id", "item_name": "similar_name"})
