"""The public face: fit, evaluate, recommend, save and load."""

import dataclasses
import json
import os
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from .data.sequences import Sequences
from .data.sources import Data, load_split
from .data.split import Holdout, Split
from .devices import choose_device
from .errors import InputError, unknown_name
from .evaluation.metrics import evaluate
from .models import MODELS
from .models.base import PRESETS, Model
from .serving.fitted import Fitted
from .serving.rankers import ModelRanker, PopularRanker, Ranker
from .serving.storage import write_atomically
from .training.trainer import Trainer

VALIDATION_USERS = 5000
"""Early stopping looks at no more users than this. Reported figures use all."""


class Recommender:
    """Learns which items follow which, and recommends from a history.

    Args:
        model: the model's name.
        preset: "default", or "paper" for the settings that its paper states.
        device: where to train and rank; by default a GPU if there is one.
        settings: departures from the preset, by name.
    """

    def __init__(
        self,
        model: str = "bipcl",
        preset: str = "default",
        *,
        seed: int = 0,
        device: str | None = None,
        **settings: Any,
    ) -> None:
        if model not in MODELS:
            raise unknown_name("model", model, MODELS)
        if preset not in PRESETS:
            raise unknown_name("preset", preset, PRESETS)
        if not isinstance(seed, int) or not 0 <= seed < 2**63:
            raise InputError(f"The seed must be a whole number from 0 to 2^63 − 1, got {seed!r}.")
        MODELS[model].settings_type.of(settings)
        self.model_name, self.preset, self.seed, self.overrides = model, preset, seed, settings
        self.device = choose_device(device)
        self._fitted: Fitted | None = None

    @property
    def fitted(self) -> Fitted:
        if self._fitted is None:
            raise InputError("This Recommender has not learnt anything yet: call fit, or use Recommender.load.")
        return self._fitted

    @property
    def metrics(self) -> dict[str, Any]:
        """The figures of the run that made this model; `save` writes them to metrics.json."""
        return self.fitted.metrics

    def fit(self, data: Data, *, progress: bool = True) -> Self:
        """Trains until validation stops improving. `data` is Interactions, a split folder or a data set's name."""
        split = load_split(data)
        split = split.in_catalogue(split.trained_items())
        n_items, model_type = len(split.events.item_ids), MODELS[self.model_name]
        settings = model_type.settings_type.of(model_type.preset(self.preset, n_items) | self.overrides)
        popular = PopularRanker.of(split.train, n_items)
        valid = split.valid.sample(VALIDATION_USERS)

        def validate(model: Model) -> float:
            choices = [False] if split.papers_protocol else _filter_choices(valid)
            return max(_recall(ModelRanker(model, popular), valid, choice) for choice in choices)

        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []), torch.enable_grad():
            torch.manual_seed(self.seed)
            trainer = Trainer(model_type(n_items, settings).to(self.device), split.train, validate)
            ranker = ModelRanker(trainer.run(progress), popular)
        filter_seen = max(_filter_choices(valid), key=lambda choice: _recall(ranker, valid, choice))
        self._fitted = Fitted(self.model_name, self.preset, self.seed, ranker, split.events, filter_seen, {})
        run = dataclasses.asdict(trainer.progress)
        run |= {"train_seconds": run.pop("seconds"), "precision": str(trainer.step.dtype).removeprefix("torch.")}
        self.metrics.update(self._judge(split) | run | {"device": str(self.device)})
        return self

    def evaluate(self, data: Data, *, filter_seen: bool | None = None) -> dict[str, Any]:
        """The `valid` and `test` metrics on `data`, split as `fit` splits it, and those of the `baselines`."""
        split = load_split(data).in_catalogue(self.fitted.events.item_ids)
        if len(split.events) == 0:
            raise InputError("The model knows none of the items in this data.")
        return self._judge(split, filter_seen)

    def recommend(
        self,
        users: Iterable[Hashable] | None = None,
        *,
        histories: Mapping[Any, Iterable[Hashable]] | None = None,
        k: int = 20,
        filter_seen: bool | None = None,
    ) -> pd.DataFrame:
        """The best `k` items for known `users`, or for `histories` of item ids, oldest first.

        Returns the columns user_id, item_id, score, rank (from 1) and source. Unknown items in a history are
        skipped; if none is left, the most popular items come back, with source "popular" in place of "model".
        `filter_seen` removes the history's own items, and by default does what was better on validation.
        """
        if (users is None) == (histories is None):
            raise InputError("Pass either users or histories.")
        if not isinstance(k, int | np.integer) or k < 1:
            raise InputError(f"k must be a whole number of at least 1, got {k!r}.")
        fitted = self.fitted
        names, sequences = fitted.known_users(users) if histories is None else fitted.encode(histories)
        scores, items = fitted.ranker.rank(
            sequences, int(k), fitted.filter_seen if filter_seen is None else filter_seen
        )
        return _as_frame(names, fitted.events.item_ids, sequences, scores, items)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the model and metrics.json. The folder includes every user's history."""
        self.fitted.save(Path(folder))
        write_atomically(Path(folder) / "metrics.json", json.dumps(self.metrics, indent=2).encode())

    @classmethod
    def load(cls, folder: str | os.PathLike[str], *, device: str | None = None) -> Self:
        fitted = Fitted.load(Path(folder), choose_device(device))
        settings = dataclasses.asdict(fitted.ranker.model.settings)
        recommender = cls(fitted.model_name, fitted.preset, seed=fitted.seed, device=device, **settings)
        recommender._fitted = fitted
        return recommender

    def _judge(self, split: Split, filter_seen: bool | None = None) -> dict[str, Any]:
        filtered = self.fitted.filter_seen and not split.papers_protocol if filter_seen is None else filter_seen

        def figures(ranker: Ranker) -> dict[str, dict[str, float]]:
            return {"valid": evaluate(ranker, split.valid, filtered), "test": evaluate(ranker, split.test, filtered)}

        ranker = self.fitted.ranker
        baselines = {"most popular": figures(ranker.popular)}
        return {"model": self.model_name, "filter_seen": filtered, **figures(ranker), "baselines": baselines}


def _filter_choices(valid: Holdout) -> list[bool]:
    """Removing seen items can only hurt where people come back to them."""
    return [True, False] if valid.repeats_history() else [True]


def _recall(ranker: Ranker, holdout: Holdout, filter_seen: bool) -> float:
    return evaluate(ranker, holdout, filter_seen, cutoffs=(20,))["recall@20"]


def _as_frame(names: pd.Index, item_ids: pd.Index, histories: Sequences, scores: Any, items: Any) -> pd.DataFrame:
    rows, places = np.nonzero(items >= 0)
    columns = {
        "user_id": names.take(rows),
        "item_id": item_ids.take(items[rows, places]),
        "score": scores[rows, places].astype(np.float32),
        "rank": places + 1,
        "source": _SOURCES.take((histories.lengths[rows] > 0).astype(np.intp)),
    }
    return pd.DataFrame(columns, copy=False)


_SOURCES = pd.Index(["popular", "model"])
