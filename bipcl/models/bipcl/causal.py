"""The default preset's encoder: events, oldest first, each see the earlier ones, so every position has a target."""

import torch
from torch import Tensor, nn

from ..base import Histories, Windows
from ..layout import Layout, LengthStatistics, WindowLayout, distinct_items, lay_out, rows_in_use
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
        shape, width = (qkv.shape[0], self.heads), qkv.shape[1] // (3 * self.heads)
        slopes, places = self.log_slopes.exp() * width**0.5, layout.places[:, None]
        firsts = torch.arange(0, 2 * self.heads * width, width, device=qkv.device)
        qkv.index_copy_(1, firsts, torch.cat([x.to(qkv.dtype).expand(shape) for x in (slopes, places)], dim=1))
        return layout.attend(qkv.unflatten(1, (3, self.heads, width)), causal=True)


class CausalEncoder(Encoder):
    def __init__(self, settings: BipclSettings) -> None:
        super().__init__(settings, CausalBlock)

    def encode_batch(self, batch: Windows, views: Views, viewed: int, lengths: LengthStatistics | None) -> Encoded:
        """The views are of the first `viewed` tokens, which see no later ones."""
        size, structure, n_scored = len(batch.items), views.structure, len(batch.targets) + len(batch.negatives)
        # Each distinct item's row is computed once, and a slot is a place in that table. The scored items come first.
        rows, slots = distinct_items(
            torch.cat([batch.targets, batch.negatives, batch.items]), len(structure.embeddings)
        )
        table = structure.rows(rows)
        target_slots, negative_slots, token_slots = slots.split([size, len(batch.negatives), size])
        tokens = [table.index_select(0, token_slots)]
        items = [table[: rows_in_use(slots[:n_scored])]]
        item_slots, offsets = [target_slots], [batch.offsets]
        if viewed:
            shown, view_slots = distinct_items(torch.stack([token_slots[:viewed], target_slots[:viewed]]), len(rows))
            view_table = torch.cat(views.rows(table.index_select(0, shown), rows.index_select(0, shown)))
            for view in range(2):
                view_tokens, view_targets = view_slots + view * len(shown)
                tokens.append(view_table.index_select(0, views.windows(view_tokens, batch.offsets)))
                item_slots.append(view_targets + len(items[0]))
                offsets.append(batch.offsets[1 : viewed + 1].clamp(max=viewed) + size + view * viewed)
            items.append(view_table)

        layout = WindowLayout(torch.cat(offsets), size + 2 * viewed, self.settings.max_history)
        states = self(torch.cat(tokens), layout)  # (7)
        users = (states + layout.running_mean(states)) / 2 if self.settings.pooling else states  # (8)
        return Encoded(users, torch.cat(items), torch.cat([*item_slots, negative_slots]))

    def encode_histories(self, histories: Histories, structure: Tensor) -> Tensor:
        (items, present), layout = histories, lay_out(histories.present)
        newest = present.sum(1, keepdim=True) - 1
        oldest_first = items.gather(1, (newest - torch.arange(items.shape[1], device=items.device)).clamp(min=0))
        states = self(structure.index_select(0, layout.tokens(oldest_first)), layout)  # (7)
        return self.pool(states, layout, newest)  # (8)
