"""The formula: pad the sequences, attend, and take the real tokens back."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


class Padding:
    """Moves rows between [tokens, heads, ...] and a padded batch [B, heads, max_length, ...]."""

    def __init__(self, offsets: Tensor, n_tokens: int, max_length: int, causal: bool) -> None:
        places = torch.arange(max_length, device=offsets.device)
        tokens = offsets[:-1, None] + places  # [B, max_length]
        is_real = tokens < offsets[1:, None]
        self.n_tokens = n_tokens
        self.tokens = tokens.where(is_real, n_tokens)  # Padding reads a row of zeros, and writes to it.
        self.may_attend = places[:, None] >= places if causal else (is_real | (places == 0))[:, None, None]

    def pad(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, 0, 0, 0, 0, 1))[self.tokens].transpose(1, 2)

    def unpad(self, x: Tensor) -> Tensor:
        rows = x.transpose(1, 2).flatten(0, 1)
        return rows.new_zeros(self.n_tokens + 1, *rows.shape[1:]).index_add(0, self.tokens.flatten(), rows)[:-1]


def ragged_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, max_length: int, *, causal: bool = False, dropout: float = 0.0
) -> Tensor:
    padding = Padding(offsets, len(q), max_length, causal)
    q, k, v = map(padding.pad, (q, k, v))
    return padding.unpad(F.scaled_dot_product_attention(q, k, v, padding.may_attend, dropout))


def written_out(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    max_length: int,
    *,
    causal: bool = False,
    factors: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The same with gradients of every order, and each query's log-sum-exp [tokens, heads] as well.

    `factors` [tokens, heads, max_length] stand in for dropout's draw, by query and by the key's place in its sequence.
    """
    padding = Padding(offsets, len(q), max_length, causal)
    q, k, v = map(padding.pad, (q, k, v))
    scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~padding.may_attend, -math.inf)
    weights = scores.softmax(-1) if factors is None else scores.softmax(-1) * padding.pad(factors)
    return padding.unpad(weights @ v), padding.unpad(scores.logsumexp(-1))
