"""The formula."""

import torch
from torch import Tensor


def propagate(matrix: Tensor, x: Tensor, hops: int = 1, rows: Tensor | None = None, *, mean: bool = False) -> Tensor:
    layers = [x]
    for _ in range(hops):
        layers.append(matrix @ layers[-1])
    result = torch.stack(layers).mean(0) if mean else layers[-1]
    return result if rows is None else result[rows]
