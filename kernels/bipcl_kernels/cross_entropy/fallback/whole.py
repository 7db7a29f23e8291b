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


class Whole(Method):
    def forward(self, operands: Operands, scale: Scale) -> Sequence[Any]:
        problem, work, wide = self.setting.problem, self.setting.product_dtype, self.setting.sum_dtype
        ids, bias = operands.query_ids, operands.key_bias
        scaled = operands.queries if problem.pairing is Pairing.TARGETS else operands.queries.to(wide) * scale
        bias = None if bias is None else bias.to(work)
        logits = product(scaled.to(work), operands.keys.to(work).mT, bias).to(wide)

        if operands.positives is not None:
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
        targets: Any = ids.long().unsqueeze(1) if problem.pairing is Pairing.TARGETS and ids is not None else None
        if problem.pairing is Pairing.SEPARATE:
            own = log_probabilities.select(-1, 0)
        elif problem.pairing is Pairing.IN_BATCH:
            own = log_probabilities.diagonal(0, -2, -1)
        else:
            own = log_probabilities.gather(1, targets).squeeze_(1)
        losses = own.lerp(log_probabilities.mean(-1), problem.smoothing).neg_() if problem.smoothing else own.neg()
        if not self.setting.is_training:
            return (losses,)

        # The logits' gradient for a weight of 1. Subtracting 1 from a probability near 1 would leave only rounding.
        grad_own = own.expm1()
        if problem.pairing is Pairing.SEPARATE:
            grad_logits = log_probabilities.narrow(-1, 1, problem.n_negatives).mul(LOG2_E).exp2_()
        else:
            grad_logits = log_probabilities.mul_(LOG2_E).exp2_()  # Twice as fast as exp.
        if problem.pairing is Pairing.IN_BATCH:
            own.copy_(grad_own)
        elif problem.smoothing:
            grad_logits.scatter_(1, targets, grad_own.unsqueeze(1) + problem.smoothing)
            grad_logits -= problem.smoothing / problem.n_negatives
        elif problem.pairing is Pairing.TARGETS:
            grad_logits.scatter_(1, targets, grad_own.unsqueeze(1))
        return losses, grad_logits.to(work), grad_own

    def backward(self, operands: Operands, scale: Scale, saved: Sequence[Any], weights: Tensor) -> OperandGradients:
        setting, work, wide = self.setting, self.setting.product_dtype, self.setting.sum_dtype
        grad_logits, grad_own = saved
        weights = valid_weights(weights, operands.valid)
        if setting.problem.pairing is not Pairing.TARGETS:
            weights = weights * scale
        weighted_queries = operands.queries.to(wide) * weights

        grad_queries = product(grad_logits, operands.keys.to(work)).to(wide)
        grad_keys = product(grad_logits.mT, weighted_queries.to(work)) if setting.keys_need_gradient else None
        grad_positives = grad_bias = None
        if operands.positives is not None:
            grad_own = grad_own.unsqueeze(-1)
            grad_queries.addcmul_(grad_own, operands.positives)
            grad_positives = weighted_queries.mul_(grad_own)
        if setting.bias_needs_gradient:
            grad_bias = weights.expand(len(grad_logits), 1).T @ grad_logits.to(wide)
        return OperandGradients(grad_queries.mul_(weights), grad_keys, grad_positives, grad_bias)
