"""The paper's encoder: a history, newest first, gives one state, and each of its events sees all the others."""

import torch
from torch import Tensor, nn

from ..base import Batch, Histories
from ..layout import Layout, LengthStatistics, distinct_items, lay_out, token_capacity
from .encoder import Block, Encoded, Encoder
from .settings import BipclSettings
from .views import Views


class PaperEncoder(Encoder):
    def __init__(self, settings: BipclSettings) -> None:
        positions = nn.Parameter(0.02 * torch.randn(settings.max_history, settings.dim))
        super().__init__(settings, Block)
        self.positions = positions

    def encode_batch(self, batch: Batch, views: Views, viewed: int, lengths: LengthStatistics | None) -> Encoded:
        (items, present), structure = batch.histories, views.structure
        # Each distinct item's row is computed once. A history's target takes the first of its slots in that table.
        rows, slots = distinct_items(torch.cat([batch.targets[:, None], items * present], 1), len(structure.embeddings))
        negatives, table = structure.rows(torch.cat([batch.negatives, rows])).split([len(batch.negatives), len(rows)])
        target_slots, history_slots = slots[:, 0], slots[:, 1:]
        if viewed:
            table, first_slots = torch.cat([table, *views.rows(table, rows)]), (len(rows), 2 * len(rows))
            target_slots = torch.cat([target_slots, *(target_slots[:viewed] + first for first in first_slots)])
            seen = [views.histories(history_slots[:viewed], present[:viewed], first) for first in first_slots]
            history_slots, present = map(torch.cat, zip((history_slots, present), *seen, strict=True))

        layout = lay_out(present, token_capacity(present, lengths, {3: viewed, 1: len(batch.targets) - viewed}))
        picked = table.index_select(0, torch.cat([target_slots, layout.tokens(history_slots)]))
        targets, tokens = picked.split([len(target_slots), len(picked) - len(target_slots)])
        scored = torch.cat([targets, negatives])
        return Encoded(users=self._encode(tokens, layout), items=scored, item_slots=None)

    def encode_histories(self, histories: Histories, structure: Tensor) -> Tensor:
        layout = lay_out(histories.present)
        return self._encode(structure.index_select(0, layout.tokens(histories.items)), layout)

    def _encode(self, tokens: Tensor, layout: Layout) -> Tensor:
        states = self(tokens + self.positions.index_select(0, layout.places).to(tokens.dtype), layout)  # (7)
        return self.pool(states, layout, newest=0)  # (8)
