"""The formula."""

from torch import Tensor


def propagate(matrix: Tensor, x: Tensor, hops: int = 1, rows: Tensor | None = None) -> Tensor:
    for _ in range(hops):
        x = matrix @ x
    return x if rows is None else x[rows]
