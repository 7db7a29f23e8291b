"""RecTools' Transformer layers on packed tokens. They use the stock modules' weights, and skip the padding."""

from typing import Any

import torch
import torch.nn.functional as F
from rectools.models.nn.transformers.net_blocks import LearnableInversePositionalEncoding, PreLNTransformerLayers
from rectools.models.nn.transformers.sasrec import SASRecTransformerLayers
from torch import Tensor, nn

from ...add_layer_norm import add_layer_norm
from ...dropout import DRAW_LEVELS, ByteDropout, dropout
from ...linear import linear
from ...products import size_unit
from ...ragged_attention import ragged_attention

PADDING = 0


def encode(backbone: Any, batch: dict[str, Tensor], items: Tensor, is_wanted: Tensor) -> Tensor:
    """`backbone.encode_sessions(batch, items)[is_wanted]`, for a stock backbone."""
    if not _can_pack(backbone) or (is_wanted & (batch["x"] == PADDING)).any():
        return backbone.encode_sessions(batch, items)[is_wanted]
    tokens = Tokens(backbone, batch["x"], is_wanted)
    x = F.embedding(tokens.ids, items)
    encoding = backbone.pos_encoding_layer
    if encoding.use_scale_factor:
        x = x * x.shape[1] ** 0.5
    if encoding.pos_emb is not None:
        x = x + encoding.pos_emb(tokens.places_from_end)
    x = dropout(x, _rate(backbone.emb_dropout))
    layers = backbone.transformer_layers
    return (_sasrec_layers if type(layers) is SASRecTransformerLayers else _pre_norm_layers)(layers, x, tokens)


def _can_pack(backbone: Any) -> bool:
    """SASRec's layers zero the padding. In the others it has states of its own, so it must be masked."""
    layers = type(backbone.transformer_layers)
    return (
        type(backbone.pos_encoding_layer) is LearnableInversePositionalEncoding
        and (layers is SASRecTransformerLayers or (layers is PreLNTransformerLayers and backbone.use_key_padding_mask))
        and len(backbone.transformer_layers.transformer_blocks) > 0
    )


class Tokens:
    """The real tokens of sessions [B, T], end to end. Filler rounds their number, so that products see few shapes."""

    def __init__(self, backbone: Any, sessions: Tensor, is_wanted: Tensor) -> None:
        self.heads, self.causal, self.max_length = backbone.n_heads, backbone.use_causal_attn, sessions.shape[1]
        is_real = sessions != PADDING
        self.offsets = F.pad(is_real.sum(1).cumsum(0), (1, 0))
        cells = _rounded(is_real.flatten().nonzero()[:, 0])
        self.ids = sessions.flatten()[cells]
        self.places_from_end = self.max_length - 1 - cells % self.max_length

        wanted = is_wanted[is_real].nonzero()[:, 0]
        self.n_wanted = len(wanted)
        self.wanted = None if self.n_wanted == self.offsets[-1] else _rounded(wanted)

        self.visible_padding = None
        """How many places of padding each token attends to."""
        if not backbone.use_key_padding_mask:
            counts = (~is_real).cumsum(1) if self.causal else (~is_real).sum(1, keepdim=True).expand_as(sessions)
            self.visible_padding = counts.flatten()[cells]

    def only_wanted(self, x: Tensor) -> Tensor:
        """After the last attention, the other tokens reach no result."""
        return x if self.wanted is None else x.index_select(0, self.wanted)

    def attend(self, attention: nn.MultiheadAttention, for_queries: Tensor, for_keys: Tensor) -> Tensor:
        """Multi-head attention without its last projection."""
        query_weight, key_weight, value_weight = attention.in_proj_weight.chunk(3)
        query_bias, _, value_bias = attention.in_proj_bias.chunk(3)
        q, k, v = (
            x.unflatten(1, (self.heads, -1))
            for x in (
                linear(for_queries, query_weight, query_bias),
                linear(for_keys, key_weight, None),  # The keys' bias moves all of a query's scores alike.
                linear(for_keys, value_weight, value_bias),
            )
        )
        rate = attention.dropout if attention.training else 0.0
        options: dict[str, Any] = {"causal": self.causal, "dropout": rate}
        if self.visible_padding is None:
            return ragged_attention(q, k, v, self.offsets, self.max_length, **options).flatten(1)
        mixed, lse = ragged_attention(q, k, v, self.offsets, self.max_length, return_lse=True, **options)
        return _with_padding(mixed, lse, self.visible_padding, value_bias.view(self.heads, -1), rate).flatten(1)


def _with_padding(mixed: Tensor, lse: Tensor, count: Tensor, value: Tensor, rate: float) -> Tensor:
    """Adds the padding to the attention. Its keys all score 0 and have one value, so they make one term."""
    count = count[:, None].to(lse.dtype).expand_as(lse)
    padding_share = torch.sigmoid(count.log() - lse)
    real_share = 1 - padding_share
    if rate:  # Dropout would keep or drop each of those keys by itself.
        by_bytes = ByteDropout(rate)
        chance = torch.full_like(count, 1 - by_bytes.threshold / DRAW_LEVELS)
        kept = torch.distributions.Binomial(count, chance, validate_args=False).sample()
        padding_share = padding_share * (kept * by_bytes.scale / count.clamp(min=1))
    return torch.addcmul(mixed * real_share[..., None], padding_share[..., None], value).to(mixed.dtype)


def _sasrec_layers(layers: Any, x: Tensor, tokens: Tokens) -> Tensor:
    blocks = list(layers.transformer_blocks)
    next_norms = [*(block.q_layer_norm for block in blocks[1:]), layers.last_layernorm]
    normed = blocks[0].q_layer_norm(x)
    for block, next_norm in zip(blocks, next_norms, strict=True):
        mixed = tokens.attend(block.multi_head_attn, normed, x)
        if block is blocks[-1]:
            mixed, normed = tokens.only_wanted(mixed), tokens.only_wanted(normed)
        normed, _ = _add_and_norm(_apply(block.multi_head_attn.out_proj, mixed), normed, block.ff_layer_norm, 0.0)
        normed, x = _add_and_norm(_feed_forward(block.feed_forward, normed), normed, next_norm, _rate(block.dropout))
    return normed[: tokens.n_wanted]


def _pre_norm_layers(layers: Any, x: Tensor, tokens: Tokens) -> Tensor:
    for block in layers.transformer_blocks:
        normed = block.layer_norm_1(x)
        mixed = tokens.attend(block.multi_head_attn, normed, normed)
        if block is layers.transformer_blocks[-1]:
            mixed, x = tokens.only_wanted(mixed), tokens.only_wanted(x)
        attended = _apply(block.multi_head_attn.out_proj, mixed)
        normed, x = _add_and_norm(attended, x, block.layer_norm_2, _rate(block.dropout_1))
        x = x + dropout(_feed_forward(block.feed_forward, normed), _rate(block.dropout_2))
        x = dropout(x, _rate(block.dropout_3))
    return x[: tokens.n_wanted]


def _feed_forward(layer: Any, x: Tensor) -> Tensor:
    hidden = layer.ff_activation(_apply(layer.ff_linear_1, x))
    return _apply(layer.ff_linear_2, dropout(hidden, _rate(layer.ff_dropout_1)))


def _apply(layer: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias)


def _add_and_norm(x: Tensor, residual: Tensor, norm: nn.LayerNorm, rate: float) -> tuple[Tensor, Tensor]:
    return add_layer_norm(x, residual, norm.weight, norm.bias, dropout=rate, eps=norm.eps)


def _rate(layer: nn.Dropout) -> float:
    return layer.p if layer.training else 0.0


def _rounded(indices: Tensor) -> Tensor:
    """With zeros at the end."""
    return F.pad(indices, (0, -len(indices) % size_unit(len(indices), sizes_per_octave=16)))
