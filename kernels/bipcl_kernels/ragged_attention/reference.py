"""The formula: pad the sequences, attend, and take the real tokens back."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def attention(q: Tensor, k: Tensor, v: Tensor, may_attend: Tensor) -> Tensor:
    """torch's attention written out, which has gradients of every order."""
    return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~may_attend, -math.inf).softmax(-1) @ v


def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    max_length: int,
    *,
    causal: bool = False,
    attend: Callable[..., Tensor] = F.scaled_dot_product_attention,
) -> Tensor:
    places = torch.arange(max_length, device=q.device)
    tokens = offsets[:-1, None] + places  # [B, max_length]
    is_real = tokens < offsets[1:, None]
    tokens = tokens.where(is_real, len(q))  # Padding reads a row of zeros, and writes to it.
    padded = [F.pad(x, (0, 0, 0, 0, 0, 1))[tokens].transpose(1, 2) for x in (q, k, v)]
    may_attend = places[:, None] >= places if causal else (is_real | (places == 0))[:, None, None]
    mixed = attend(padded[0], padded[1], padded[2], may_attend).transpose(1, 2)
    return q.new_zeros(len(q) + 1, *q.shape[1:]).index_add(0, tokens.flatten(), mixed.flatten(0, 1))[:-1]
