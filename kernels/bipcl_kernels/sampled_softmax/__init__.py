"""Softmax cross-entropy of a positive against negatives, without stored logits."""

import torch
from torch import Tensor

from ..checks import INDICES, check_shape, check_temperature, check_tensor, matching_floats
from ..contrast import Problem, contrast, contrast_privately


def sampled_softmax(
    queries: Tensor,
    positives: Tensor,
    negatives: Tensor,
    temperature: float = 1.0,
    *,
    positive_ids: Tensor | None = None,
    negative_ids: Tensor | None = None,
    reduction: str = "mean",
    backend: str | None = None,
) -> Tensor:
    """The loss `−log softmax([q·positive, q·negative_1, …] / temperature)[0]`, in fp32 (fp64 for fp64 inputs).

    For the full softmax, pass the whole catalogue as `negatives` and the targets as `positive_ids`.

    Args:
        queries, positives: [N, d].
        negatives: [M, d], shared by all queries, or [N, M, d], private to each.
        positive_ids: integers [N]. A negative with its query's positive id is an accidental hit and is left out.
        negative_ids: integers [M] or [N, M]. Shared negatives without them are numbered 0 to M − 1.
        reduction: "mean", "sum", or "none" for each query's loss.
        backend: "torch", "triton", or None for the fastest that can run.
    """
    queries, positives, negatives = matching_floats(queries=queries, positives=positives, negatives=negatives)
    if queries.ndim != 2 or queries.shape[1] == 0:
        raise ValueError(f"queries must have shape [N, d] with d ≥ 1, got {list(queries.shape)}")
    count, dim = queries.shape
    check_shape("positives", positives, queries.shape)
    shared = negatives.ndim == 2
    if negatives.shape[:-2] not in ((), (count,)) or negatives.ndim < 2 or negatives.shape[-1] != dim:
        raise ValueError(f"negatives must have shape [M, {dim}] or [{count}, M, {dim}], got {list(negatives.shape)}")
    check_temperature(temperature)

    ids = None
    if positive_ids is not None:
        if negative_ids is None and shared:
            negative_ids = torch.arange(negatives.shape[0], device=queries.device)
        if negative_ids is None:
            raise ValueError("private negatives need negative_ids to go with positive_ids")
        check_tensor("positive_ids", positive_ids, INDICES, queries.device)
        check_tensor("negative_ids", negative_ids, INDICES, queries.device)
        check_shape("positive_ids", positive_ids, (count,))
        check_shape("negative_ids", negative_ids, negatives.shape[:-1])
        ids = torch.cat([positive_ids if shared else positive_ids[:, None], negative_ids], dim=-1)
    elif negative_ids is not None:
        raise ValueError("negative_ids were given without positive_ids")

    problem = Problem(ids, None, temperature, False, count)
    if shared:
        return contrast(queries, torch.cat([positives, negatives]), problem, reduction, backend)
    return contrast_privately(queries, torch.cat([positives[:, None], negatives], dim=1), problem, reduction, backend)
