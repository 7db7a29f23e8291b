"""In-batch InfoNCE on cosine similarity, in memory linear in the batch."""

import torch
from torch import Tensor, nn

from ..checks import check_shape, check_temperature, check_tensor, matching_floats
from ..contrast import Problem, contrast


def info_nce(
    a: Tensor,
    b: Tensor,
    temperature: float = 0.2,
    *,
    valid: Tensor | None = None,
    reduction: str = "mean",
    backend: str | None = None,
) -> Tensor:
    """The loss `−log softmax_j(cos(a_i, b_j) / temperature)[i]`, in fp32 (fp64 for fp64 inputs).

    Args:
        a, b: [N, d] for one loss, or [G, N, d] for one loss a group, all in the same launches.
        valid: booleans [N] or [G, N]. Other rows are neither anchors nor negatives, whatever they hold.
        reduction: "mean" or "sum" over the valid rows (0 if there are none), or "none" for each row's loss.
        backend: "torch", "triton", or None for the fastest that can run.
    """
    a, b = matching_floats(a=a, b=b)
    if a.ndim not in (2, 3) or a.shape[-1] == 0:
        raise ValueError(f"a must have shape [N, d] or [G, N, d] with d ≥ 1, got {list(a.shape)}")
    check_shape("b", b, a.shape)
    check_temperature(temperature)
    grouped = a.ndim == 3
    if valid is not None:
        check_tensor("valid", valid, (torch.bool,), a.device)
        check_shape("valid", valid, a.shape[-2:-1], a.shape[:-1])
        valid = valid.expand(len(a) if grouped else 1, -1).contiguous()
    problem = Problem(temperature, normalize=True, valid=valid)
    if grouped:
        return contrast(a, b, problem, reduction, backend)
    return contrast(a.unsqueeze(0), b.unsqueeze(0), problem, reduction, backend).squeeze(0)


class InfoNCELoss(nn.Module):
    """`info_nce` as a layer."""

    def __init__(self, temperature: float = 0.2, *, reduction: str = "mean", backend: str | None = None) -> None:
        super().__init__()
        check_temperature(temperature)
        self.temperature, self.reduction, self.backend = temperature, reduction, backend

    def forward(self, a: Tensor, b: Tensor, valid: Tensor | None = None) -> Tensor:
        return info_nce(a, b, self.temperature, valid=valid, reduction=self.reduction, backend=self.backend)

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}"
