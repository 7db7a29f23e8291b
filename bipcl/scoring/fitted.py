"""A trained scorer together with the ids and histories that make it usable."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ..data.ids import IdMap, as_list, example_id, extended, positions_in
from ..data.interactions import Interactions
from ..data.item_table import ItemTable, names_of
from ..data.sequences import Integers, Sequences
from ..errors import InputError
from ..settings import Settings
from .completer import Completer
from .scorer import Scorer


@dataclass(frozen=True, eq=False)
class Fitted:
    model_name: str
    preset: str
    seed: int
    scorer: Scorer
    completer: Completer | None
    """A model of an older format has none until it is needed."""
    events: Interactions
    """The whole log. Its first item ids are `trained_ids`; any others were only in held-out events."""
    learnt_counts: Integers
    """How many of each user's first events the model has learnt from."""
    filter_seen: bool
    metrics: dict[str, Any]
    removed_pairs: Integers = field(default_factory=lambda: np.zeros(0, np.int64))
    """The `pair_hashes` of learnt events that a replacing log has removed. They must never become targets."""
    items: ItemTable | None = None
    new_ids: pd.Index = field(default_factory=lambda: pd.Index([]))
    """The catalogue's last items, which the model knows only from its item table."""

    @property
    def settings(self) -> Settings:
        return self.scorer.model.settings

    @cached_property
    def trained_ids(self) -> pd.Index:
        """The items that the network has learnt."""
        return self.events.item_ids[: self.scorer.model.n_items]

    @cached_property
    def item_ids(self) -> pd.Index:
        """The catalogue."""
        return extended(self.trained_ids, self.new_ids)[0] if len(self.new_ids) else self.trained_ids

    @cached_property
    def item_names(self) -> pd.Index | None:
        """For each item of the catalogue, and empty where one has none."""
        sources = [self.events.item_names, {} if self.items is None else names_of(self.items)]
        names = np.full(len(self.item_ids) + 1, "", object)  # The last is for names of other items.
        for source in filter(None, sources):
            names[self.item_codes(list(source))] = list(source.values())
        return pd.Index(names[:-1].tolist()) if any(sources) else None

    @cached_property
    def histories(self) -> Sequences:
        """Each user's events within the catalogue."""
        n_trained, others = len(self.trained_ids), self.events.item_ids[len(self.trained_ids) :]
        if not len(others):
            return self.events.sequences
        codes = positions_in(self.item_ids[n_trained:], others)
        return self.events.sequences.recoded(
            np.append(np.arange(n_trained), np.where(codes < 0, -1, codes + n_trained))
        )

    def learnt_events(self) -> Interactions:
        return self.events.first(self.learnt_counts).in_catalogue(self.item_ids)

    def known_users(self, users: Iterable[Hashable], allow_unknown: bool = False) -> tuple[pd.Index, Sequences]:
        """The users' ids, and their histories as item codes. An unknown user, if allowed, has an empty one."""
        users = as_list(users, "users")
        codes = self._user_map.positions(users) if allow_unknown else self.user_codes(users)
        is_as_given = all(isinstance(user, str | int) for user in users) or (codes < 0).any()
        histories = self.histories.take(codes, 0, np.where(codes >= 0, self.histories.lengths[codes], 0))
        return pd.Index(users) if is_as_given else self.events.user_ids[codes], histories

    def user_codes(self, users: list[Hashable]) -> Integers:
        codes = self._user_map.positions(users)
        if unknown := [user for user, code in zip(users, codes, strict=True) if code < 0]:
            example = example_id(self.events.user_ids)
            raise InputError(
                f"Unknown users: {some_ids(unknown)}. Known ids look like {example!r}. For a new user, pass a history, "
                'or ask for popular items with --unknown-users popular (unknown_users="popular").'
            )
        return codes

    def encode(
        self, histories: Mapping[Any, Iterable[Hashable]], what: str = "histories"
    ) -> tuple[pd.Index, Sequences]:
        """The histories' names, and their known items as codes. `what` is the argument's name, for errors."""
        if not isinstance(histories, Mapping):
            raise InputError(f'{what} must map a name to item ids, as in {{"guest": ["a", "b"]}}.')
        lists = [as_list(history, f"Each of the {what}") for history in histories.values()]
        codes = self.item_codes([item for items in lists for item in items])
        sequences = Sequences.from_lengths(codes, [len(items) for items in lists])
        return pd.Index(list(histories), tupleize_cols=False), sequences.keep(codes >= 0)

    def item_codes(self, items: list[Hashable]) -> Integers:
        """-1 for an item outside the catalogue."""
        return self._item_map.positions(items)

    def known_items(self, items: Iterable[Hashable]) -> Integers:
        """The codes of items that must all be known."""
        codes = self.item_codes(items := as_list(items, "items"))
        if unknown := [item for item, code in zip(items, codes, strict=True) if code < 0]:
            raise InputError(f"Unknown items: {some_ids(unknown)}.")
        return codes

    @cached_property
    def _user_map(self) -> IdMap:
        return IdMap(self.events.user_ids)

    @cached_property
    def _item_map(self) -> IdMap:
        return IdMap(self.item_ids)


def some_ids(ids: list[Hashable]) -> str:
    return ", ".join(map(repr, ids[:5])) + ", …" * (len(ids) > 5)
