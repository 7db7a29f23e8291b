"""The default preset's encoder: events, oldest first, each see the earlier ones, so every position has a target."""

import torch
from torch import Tensor, nn

from ..base import Histories, Windows
from ..layout import Layout, LengthStatistics, WindowLayout, distinct_items, lay_out
from .encoder import Block, Encoded, Encoder
from .settings import BipclSettings
from .views import Views


class CausalBlock(Block):
    def __init__(self, settings: BipclSettings) -> None:
        super().__init__(settings)
        self.log_slopes = nn.Parameter(torch.linspace(0, -4, settings.heads))

    def mix(self, qkv: Tensor, layout: Layout | WindowLayout) -> Tensor:
        # A head's logits fall by its slope for each event of distance. A softmax ignores the query's own place, so the
        # slope times the key's place does the same, and fits in one coordinate of the queries and the keys.
        qkv[:, 0, :, 0] = self.log_slopes.exp() * qkv.shape[3] ** 0.5
        qkv[:, 1, :, 0] = layout.places[:, None]
        return layout.attend(qkv, causal=True)


class CausalEncoder(Encoder):
    def __init__(self, settings: BipclSettings) -> None:
        super().__init__(settings, CausalBlock)

    def encode_batch(self, batch: Windows, views: Views, viewed: int, lengths: LengthStatistics | None) -> Encoded:
        """The views are of the first `viewed` tokens, which see no later ones."""
        size, structure = len(batch.items), views.structure
        # Each distinct item's row is computed once, and a slot is a place in that table.
        rows, slots = distinct_items(
            torch.cat([batch.items, batch.targets, batch.negatives]), len(structure.embeddings)
        )
        table = structure.rows(rows)
        clean_tokens, clean_targets, negative_slots = slots.split([size, size, len(batch.negatives)])
        token_slots, target_slots, offsets = [clean_tokens], [clean_targets], [batch.offsets]
        if viewed:
            shown, view_slots = distinct_items(torch.stack([clean_tokens[:viewed], clean_targets[:viewed]]), len(rows))
            table = torch.cat([table, *views.rows(table.index_select(0, shown), rows.index_select(0, shown))])
            for view in range(2):
                view_tokens, view_targets = view_slots + len(rows) + view * len(shown)
                token_slots.append(views.windows(view_tokens, batch.offsets))
                target_slots.append(view_targets)
                offsets.append(batch.offsets[1 : viewed + 1].clamp(max=viewed) + size + view * viewed)

        n_tokens = size + 2 * viewed
        picked = table.index_select(0, torch.cat([*token_slots, *target_slots, negative_slots]))
        tokens, items = picked.split([n_tokens, len(picked) - n_tokens])
        layout = WindowLayout(torch.cat(offsets), n_tokens, self.settings.max_history)
        states = self(tokens, layout)  # (7)
        users = (states + layout.running_mean(states)) / 2 if self.settings.pooling else states  # (8)
        return Encoded(users, items)

    def encode_histories(self, histories: Histories, structure: Tensor) -> Tensor:
        (items, present), layout = histories, lay_out(histories.present)
        newest = present.sum(1, keepdim=True) - 1
        oldest_first = items.gather(1, (newest - torch.arange(items.shape[1], device=items.device)).clamp(min=0))
        states = self(structure.index_select(0, layout.tokens(oldest_first)), layout)  # (7)
        return self.pool(states, layout, newest)  # (8)
