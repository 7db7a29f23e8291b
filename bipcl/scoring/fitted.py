"""A trained model together with the ids and histories that make it usable."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..data.interactions import Interactions, positions_in
from ..data.sequences import Integers, Sequences
from ..errors import InputError, unknown_name
from ..models import MODELS
from ..storage.files import damaged, load_model, save_model, with_prefix, without_prefix
from .bonus import Bonus
from .scorer import PopularRanker, Scorer


@dataclass(eq=False)
class Fitted:
    model_name: str
    preset: str
    seed: int
    scorer: Scorer
    events: Interactions
    """Every known user's history. Its item ids are the model's catalogue."""
    learnt_counts: Integers
    """How many of each user's first events the model has learnt from."""
    filter_seen: bool
    metrics: dict[str, Any]

    def learnt_events(self) -> Interactions:
        sequences = self.events.sequences.take(np.arange(len(self.learnt_counts)), 0, self.learnt_counts)
        return dataclasses.replace(self.events, sequences=sequences)

    def known_users(self, users: Iterable[Hashable] | None) -> tuple[pd.Index, Sequences]:
        """The users' ids, and their histories as item codes."""
        names = pd.Index(_as_list(users, "users"))
        return names, self.events.sequences.take(self.user_codes(names))

    def user_codes(self, names: pd.Index) -> Integers:
        codes = positions_in(self.events.user_ids, names)
        if (codes < 0).any():
            unknown, example = names[codes < 0].tolist(), self.events.user_ids[:1].tolist()[0]
            raise InputError(
                f"Unknown users: {_some(unknown)}. Known ids look like {example!r}. For a new user, pass a history."
            )
        return codes

    def encode(self, histories: Mapping[Any, Iterable[Hashable]]) -> tuple[pd.Index, Sequences]:
        """The histories' names, and their known items as codes."""
        if not isinstance(histories, Mapping):
            raise InputError('histories must map a name to item ids, as in {"guest": ["a", "b"]}.')
        coded = [self.item_codes(history, "A history") for history in histories.values()]
        sequences = Sequences.from_lengths([code for codes in coded for code in codes], list(map(len, coded)))
        return pd.Index(list(histories), tupleize_cols=False), sequences

    def item_codes(self, items: Iterable[Hashable], name: str) -> list[int]:
        """Of the known items among them."""
        code_of = self._code_of
        return [code for item in _as_list(items, name) if (code := code_of.get(str(item))) is not None]

    def known_items(self, items: Iterable[Hashable]) -> list[int]:
        """The codes of items that must all be known."""
        items = _as_list(items, "items")
        if unknown := [item for item in items if str(item) not in self._code_of]:
            raise InputError(f"Unknown items: {_some(unknown)}.")
        return self.item_codes(items, "items")

    @cached_property
    def _code_of(self) -> dict[str, int]:
        """By text, so that 7 finds the item read from a file as "7", and the command line finds the item 7."""
        return {str(item): code for code, item in enumerate(self.events.item_ids.tolist())}

    def save(self, folder: Path) -> None:
        model, sequences = self.scorer.model, self.events.sequences
        description = {
            "model": self.model_name,
            "preset": self.preset,
            "seed": self.seed,
            "settings": dataclasses.asdict(model.settings),
            "filter_seen": self.filter_seen,
            "metrics": self.metrics,
            "item_ids": self.events.item_ids.tolist(),
            "user_ids": self.events.user_ids.tolist(),
        }
        arrays = {
            "popularity": self.scorer.popular.counts,
            "items": sequences.items,
            "offsets": sequences.offsets,
            "learnt": self.learnt_counts,
        }
        tensors = with_prefix("events", {name: torch.as_tensor(array) for name, array in arrays.items()})
        if self.scorer.bonus is not None:
            tensors |= with_prefix("bonus", self.scorer.bonus.state_dict())
        save_model(folder, description, tensors | with_prefix("model", model.state_dict()))

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> "Fitted":
        saved, tensors = load_model(folder)
        try:
            if saved["model"] not in MODELS:
                raise unknown_name("model", saved["model"], MODELS)
            model_type = MODELS[saved["model"]]
            with torch.random.fork_rng([]):
                model = model_type(len(saved["item_ids"]), model_type.settings_type.of(saved["settings"]))
            model.load_state_dict(without_prefix("model", tensors))
            arrays = {name: tensor.numpy() for name, tensor in without_prefix("events", tensors).items()}
            sequences = Sequences(arrays["items"], arrays["offsets"])
            events = Interactions(pd.Index(saved["user_ids"]), pd.Index(saved["item_ids"]), sequences)
            bonus = Bonus(**without_prefix("bonus", tensors)).to(device) if model.settings.links else None
            parts = (Scorer(model, PopularRanker(arrays["popularity"]), bonus), events, arrays["learnt"])
            fitted = cls(saved["model"], saved["preset"], saved["seed"], *parts, saved["filter_seen"], saved["metrics"])
        except (KeyError, TypeError, RuntimeError) as error:
            raise damaged(folder, error) from error
        model.requires_grad_(False).eval().to(device)
        return fitted


def _some(ids: list[Hashable]) -> str:
    return ", ".join(map(repr, ids[:5])) + ", …" * (len(ids) > 5)


def _as_list(ids: Iterable[Hashable] | None, name: str) -> list[Hashable]:
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise InputError(f"{name} must be a list of ids, got {ids!r}.")
    return list(ids)
