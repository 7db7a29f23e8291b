"""One-way losses whose logits are small enough to keep, in as few calls as possible."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...precision import LOG2_E
from ...products import product
from ..problem import Pairing
from .method import Method, Scale, exclude_equal_ids, valid_weights
from .operands import OperandGradients, Operands

EXP_ELEMENTS = 1 << 13
"""Past this, a multiplication and `exp2` are faster than `exp`."""


class Whole(Method):
    def forward(self, operands: Operands, scale: Scale) -> Sequence[Any]:
        problem, work, wide = self.setting.problem, self.setting.product_dtype, self.setting.sum_dtype
        ids, bias = operands.query_ids, operands.key_bias
        scaled = operands.queries if problem.pairing is Pairing.TARGETS else operands.queries.to(wide) * scale
        bias = None if bias is None else bias.to(work)
        logits = product(scaled.to(work), operands.keys.to(work).mT, bias).to(wide)

        if problem.pairing is Pairing.SEPARATE:
            if ids is not None:
                exclude_equal_ids(logits, ids, operands.key_ids)
            own = (scaled * operands.positives).sum(-1, keepdim=True)
            if operands.positive_bias is not None:
                own += operands.positive_bias.unsqueeze(-1)
            logits = torch.cat([own, logits], -1)
        elif problem.pairing is Pairing.IN_BATCH and ids is not None:
            own = logits.diagonal(0, -2, -1).clone()
            exclude_equal_ids(logits, ids, operands.key_ids)
            logits.diagonal(0, -2, -1).copy_(own)

        log_probabilities = torch.log_softmax(logits, -1, out=logits)
        if problem.pairing is Pairing.SEPARATE:
            own = log_probabilities.select(-1, 0)
        elif problem.pairing is Pairing.IN_BATCH:
            own = log_probabilities.diagonal(0, -2, -1)
        else:
            own = log_probabilities.gather(1, ids.long().unsqueeze(1)).squeeze_(1)  # type: ignore[union-attr]
        losses = own.lerp(log_probabilities.mean(-1), problem.smoothing).neg_() if problem.smoothing else own.neg()
        return losses, log_probabilities, own

    def backward(self, operands: Operands, scale: Scale, saved: Sequence[Any], weights: Tensor) -> OperandGradients:
        setting, problem, work = self.setting, self.setting.problem, self.setting.product_dtype
        log_probabilities, own = saved
        if problem.pairing is Pairing.SEPARATE:
            log_probabilities = log_probabilities.narrow(-1, 1, problem.n_negatives)
        is_small = log_probabilities.numel() <= EXP_ELEMENTS
        grad_logits = log_probabilities.exp() if is_small else log_probabilities.mul(LOG2_E).exp2_()

        grad_own = own.expm1()  # Subtracting 1 from a probability near 1 would leave only rounding error.
        if problem.pairing is Pairing.IN_BATCH:
            grad_logits.diagonal(0, -2, -1).copy_(grad_own)
        elif problem.pairing is Pairing.TARGETS:
            if problem.smoothing:
                grad_own += problem.smoothing
            grad_logits.scatter_(1, operands.query_ids.long().unsqueeze(1), grad_own.unsqueeze_(1))  # type: ignore[union-attr]
            if problem.smoothing:
                grad_logits -= problem.smoothing / problem.n_negatives
        weights = valid_weights(weights, operands.valid)
        if problem.pairing is not Pairing.TARGETS:
            weights = weights * scale
        grad_logits *= weights

        grad_bias = grad_logits.sum(0) if setting.bias_needs_gradient else None
        grad_logits = grad_logits.to(work)
        grad_queries = product(grad_logits, operands.keys.to(work))
        grad_keys = product(grad_logits.mT, operands.queries.to(work)) if setting.keys_need_gradient else None
        grad_positives = None
        if operands.positives is not None:
            grad_own = grad_own.unsqueeze_(-1).mul_(weights)
            grad_queries = grad_queries.to(setting.sum_dtype).addcmul_(grad_own, operands.positives)
            grad_positives = grad_own * operands.queries
        return OperandGradients(grad_queries, grad_keys, grad_positives, grad_bias)
