"""The formula."""

import torch.nn.functional as F
from torch import Tensor


def indexed_scores(queries: Tensor, table: Tensor, ids: Tensor) -> Tensor:
    return (F.embedding(ids, table) @ queries.unsqueeze(-1)).squeeze(-1)
