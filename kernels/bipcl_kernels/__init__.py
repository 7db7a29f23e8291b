"""Fused ops and drop-in layers for sequential recommendation. Needs only torch, and triton on a GPU."""

from .add_layer_norm import AddLayerNorm, add_layer_norm
from .indexed_scores import indexed_scores
from .info_nce import InfoNCELoss, info_nce
from .intent_fusion import IntentFusion, intent_fusion
from .linear_cross_entropy import LinearCrossEntropyLoss, linear_cross_entropy
from .nt_xent import NTXentLoss, nt_xent
from .perturb import perturb
from .propagate import CsrGraph, GraphPropagation, propagate
from .ragged_attention import ragged_attention
from .sampled_softmax import SampledSoftmaxLoss, sampled_softmax
from .supervised_contrastive import supervised_contrastive
from .topk_scores import topk_scores

__all__ = [
    "AddLayerNorm",
    "CsrGraph",
    "GraphPropagation",
    "InfoNCELoss",
    "IntentFusion",
    "LinearCrossEntropyLoss",
    "NTXentLoss",
    "SampledSoftmaxLoss",
    "add_layer_norm",
    "indexed_scores",
    "info_nce",
    "intent_fusion",
    "linear_cross_entropy",
    "nt_xent",
    "perturb",
    "propagate",
    "ragged_attention",
    "sampled_softmax",
    "supervised_contrastive",
    "topk_scores",
]
