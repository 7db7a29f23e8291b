"""The public face: fit, evaluate, recommend, explain, save and load."""

import contextlib
import json
import os
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

import bipcl_kernels as bk

from . import distributed
from .data.sequences import Sequences
from .data.sources import Data, events_of, load_data
from .devices import choose_device
from .errors import InputError, unknown_name
from .evaluation.protocol import judge_saved
from .evaluation.report import render_report
from .models import MODELS
from .models.base import PRESETS
from .scoring.fitted import Fitted
from .scoring.scorer import Scorer
from .serving.explain import Explanation, explain
from .serving.export import export
from .serving.tables import as_frame, write_frames
from .storage.files import write_atomically
from .storage.run_folder import RunFolder
from .training import fit as fitting

Folder = str | os.PathLike[str]
Ids = Iterable[Hashable]

WRITTEN_ROWS = 1 << 19
"""How many rows of recommendations are held at a time on their way to a file."""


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
        if model not in list(MODELS):
            raise unknown_name("model", model, MODELS)
        if preset not in PRESETS:
            raise unknown_name("preset", preset, PRESETS)
        if not isinstance(seed, int) or not 0 <= seed < 2**63:
            raise InputError(f"The seed must be a whole number from 0 to 2^63 − 1, got {seed!r}.")
        MODELS[model].settings_type.of(settings)
        self.recipe = fitting.Recipe(model, preset, seed, choose_device(device), settings)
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

    def fit(
        self,
        data: Data,
        *,
        out: Folder | None = None,
        resume: bool = False,
        overwrite: bool = False,
        tensorboard: bool = False,
        progress: bool = True,
    ) -> Self:
        """Trains until validation stops improving. `data` is Interactions, a file, a split folder or a name.

        With `out`, a checkpoint is kept there at each validation and the model is saved there. A run that is
        already there is continued with `resume`, replaced with `overwrite`, and otherwise left alone.
        """
        if out is None and (resume or tensorboard):
            raise InputError("resume and tensorboard need a folder: pass out.")
        folder = None if out is None else RunFolder(Path(out), resume, overwrite, tensorboard)
        loaded = load_data(data)
        with folder.claimed() if folder and distributed.rank == 0 else contextlib.nullcontext():
            self._fitted = fitting.fit(self.recipe, loaded, folder, progress and distributed.rank == 0)
            if out is not None and distributed.rank == 0:
                self.save(out)
        return self

    def update(
        self, data: Data, *, append: bool | None = None, steps: int | None = None, progress: bool = True
    ) -> Self:
        """Goes on training on a newer log, which may bring new users and items.

        `append` says whether the log holds only new events or is the whole log again; by default its overlap with
        the known events decides. `steps` defaults to a tenth of the first training.
        """
        if steps is not None:
            _check_count("steps", steps)
        self._fitted = fitting.update(self.recipe, self.fitted, events_of(load_data(data)), append, steps, progress)
        return self

    def evaluate(self, data: Data, *, filter_seen: bool | None = None) -> dict[str, Any]:
        """`valid`, `test` and `baselines` on `data`, split as `fit` splits it. Learnt events are never targets."""
        return judge_saved(self.fitted, load_data(data), filter_seen)

    def recommend(
        self,
        users: Ids | None = None,
        *,
        histories: Mapping[Any, Ids] | None = None,
        k: int = 20,
        filter_seen: bool | None = None,
        allow: Ids | None = None,
        block: Ids | None = None,
    ) -> pd.DataFrame:
        """The best `k` items for known `users`, or for `histories` of item ids, oldest first.

        Returns the columns user_id, item_id, score, rank (from 1) and source. Unknown items in a history are
        skipped; if none is left, the most popular items come back, with source "popular" in place of "model".
        `filter_seen` removes the history's own items, and by default does what was better on validation.
        Only items in `allow`, and none in `block`, are returned.
        """
        if users is None and histories is None:
            raise InputError("Pass either users or histories.")
        return self._table(self._ranker(allow, block), *self._whom(users, histories), k, filter_seen)

    def write_recommendations(
        self,
        path: Folder,
        users: Ids | None = None,
        *,
        histories: Mapping[Any, Ids] | None = None,
        k: int = 20,
        filter_seen: bool | None = None,
        allow: Ids | None = None,
        block: Ids | None = None,
    ) -> None:
        """The same table, by default for all known users, to a .parquet or .csv file in bounded memory."""
        _check_count("k", k)
        ranker, (names, sequences) = self._ranker(allow, block), self._whom(users, histories)
        chunks = sequences.chunks(max(1, WRITTEN_ROWS // min(k, ranker.model.n_items)))
        write_frames(Path(path), (self._table(ranker, names[at], sequences.take(at), k, filter_seen) for at in chunks))

    def similar_items(self, items: Ids, k: int = 20) -> pd.DataFrame:
        """For each item, the `k` others with the closest vectors: item_id, similar_id, score (the cosine), rank."""
        _check_count("k", k)
        item_ids, vectors = self.fitted.events.item_ids, F.normalize(self.fitted.scorer.model.item_vectors, dim=1)
        codes = self.fitted.known_items(items)
        own = torch.tensor(codes, dtype=torch.int64, device=vectors.device)
        scores, best = bk.topk_scores(vectors[own], vectors, int(k), exclude=(torch.arange(len(own)).to(own), own))
        table = as_frame(item_ids[codes], item_ids, (scores.cpu().numpy(), best.cpu().numpy()), np.ones(len(own), bool))
        return table.drop(columns="source").rename(columns={"user_id": "item_id", "item_id": "similar_id"})

    def explain(
        self,
        item: Hashable | None = None,
        *,
        user: Hashable | None = None,
        history: Ids | None = None,
        intents: int = 5,
    ) -> Explanation:
        """Which events and intents stand behind the score of `item`, by default the first recommendation."""
        if (user is None) == (history is None):
            raise InputError("Pass either user or history.")
        _check_count("intents", intents)
        fitted = self.fitted
        _, sequences = fitted.known_users([user]) if history is None else fitted.encode({"": history})
        if not len(sequences.items):
            raise InputError("The model knows no item of this history, so it would recommend popular items.")
        code = (
            fitted.scorer.rank(sequences, 1, fitted.filter_seen)[1][0, 0]
            if item is None
            else fitted.known_items([item])[0]
        )
        if code < 0:
            raise InputError("This history has seen every item. Name the item to explain.")
        return explain(fitted, sequences.items.tolist(), code, intents)

    def export(self, folder: Folder) -> None:
        """Writes item_vectors.npy, item_ids.json and user_encoder.onnx."""
        export(self.fitted, Path(folder))

    def save(self, folder: Folder) -> None:
        """Writes the model, metrics.json and report.html. The folder includes every user's history."""
        self.fitted.save(Path(folder))
        write_atomically(Path(folder) / "metrics.json", json.dumps(self.metrics, indent=2).encode())
        write_atomically(Path(folder) / "report.html", render_report(self.fitted).encode())

    @classmethod
    def load(cls, folder: Folder, *, device: str | None = None) -> Self:
        fitted = Fitted.load(Path(folder), choose_device(device))
        settings = vars(fitted.scorer.model.settings)
        recommender = cls(fitted.model_name, fitted.preset, seed=fitted.seed, device=device, **settings)
        recommender._fitted = fitted
        return recommender

    def _whom(self, users: Ids | None, histories: Mapping[Any, Ids] | None) -> tuple[pd.Index, Sequences]:
        if users is not None and histories is not None:
            raise InputError("Pass either users or histories.")
        if histories is not None:
            return self.fitted.encode(histories)
        return (
            (self.fitted.events.user_ids, self.fitted.events.sequences)
            if users is None
            else self.fitted.known_users(users)
        )

    def _ranker(self, allow: Ids | None, block: Ids | None) -> Scorer:
        fitted = self.fitted
        if allow is None and block is None:
            return fitted.scorer
        allowed = np.full(len(fitted.events.item_ids), allow is None)
        allowed[fitted.item_codes(() if allow is None else allow, "allow")] = True
        allowed[fitted.item_codes(() if block is None else block, "block")] = False
        return fitted.scorer.among(np.flatnonzero(allowed))

    def _table(
        self, ranker: Scorer, names: pd.Index, histories: Sequences, k: int, filter_seen: bool | None
    ) -> pd.DataFrame:
        _check_count("k", k)
        ranking = ranker.rank(histories, int(k), self.fitted.filter_seen if filter_seen is None else filter_seen)
        return as_frame(names, self.fitted.events.item_ids, ranking, histories.lengths > 0)


def _check_count(name: str, value: int) -> None:
    if not isinstance(value, int | np.integer) or value < 1:
        raise InputError(f"{name} must be a whole number of at least 1, got {value!r}.")
