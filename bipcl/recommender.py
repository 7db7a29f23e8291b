"""The public face: fit, evaluate, recommend, explain, save and load."""

import contextlib
import os
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

import bipcl_kernels as bk

from . import distributed
from .data.ids import as_list
from .data.interactions import Interactions
from .data.sequences import Integers, Sequences
from .data.sources import Data, events_of, load_data, load_like
from .devices import choose_device
from .errors import InputError, unknown_name
from .evaluation.protocol import evaluate_saved
from .evaluation.report import render_report
from .models import MODELS
from .models.base import PRESETS
from .scoring.fitted import Fitted
from .scoring.scorer import Scorer
from .serving.explain import Explanation, explain
from .serving.export import export
from .serving.tables import as_frame, write_frames
from .settings import as_cutoffs
from .storage.model_file import load_model, save_model
from .storage.run_folder import RunFolder
from .training.fit import fit
from .training.recipe import Recipe
from .training.update import update

Folder = str | os.PathLike[str]
Ids = Iterable[Hashable]

WRITTEN_ROWS = 1 << 19
"""How many rows of recommendations are held at a time on their way to a file."""


class Recommender:
    """Learns from an event log which items follow which, and recommends items for a history.

    Args:
        model: "bipcl", "dsie", or the name of a model that you have registered.
        preset: "default", or "paper" for the settings that the model's paper states.
        seed: the seed of every random choice in training.
        device: where to train and rank, such as "cpu" or "cuda:0". By default it is a GPU if there is one.
        settings: any settings that differ from the preset, such as `dim=128`. docs/settings.md lists them.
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
        self.recipe = Recipe(model, preset, seed, choose_device(device), settings)
        self._fitted: Fitted | None = None

    @property
    def fitted(self) -> Fitted:
        """The trained network with its ids, events and metrics. It raises `InputError` before `fit` or `load`."""
        if self._fitted is None:
            raise InputError("This Recommender has not learnt anything yet: call fit, or use Recommender.load.")
        return self._fitted

    @property
    def events(self) -> Interactions:
        """Every event that the model holds, with its time if the log had times."""
        return self.fitted.events

    @property
    def metrics(self) -> dict[str, Any]:
        """The metrics of the run that made this model. `save` writes them to metrics.json."""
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
        **reading: Any,
    ) -> Self:
        """Trains until the validation metric stops improving, and returns this recommender.

        Args:
            data: `Interactions`, a DataFrame, the path of an event log, a folder with train.txt, valid.txt and
                test.txt, or one of the names "demo", "beauty" and "yelp".
            out: a folder, which gets a checkpoint at each validation and the model at the end. A run that is already
                there is left alone unless you pass `resume` or `overwrite`.
            resume: whether to continue the run in `out` from its last checkpoint.
            overwrite: whether to replace the run in `out`.
            tensorboard: whether to write a TensorBoard log into `out`.
            progress: whether to show progress on stderr.
            reading: the options of `Interactions.read`, for a file or a DataFrame.
        """
        if out is None and (resume or tensorboard):
            raise InputError("resume and tensorboard need a folder: pass out.")
        folder = None if out is None else RunFolder(Path(out), resume, overwrite)
        loaded, is_first = load_data(data, **reading), distributed.rank == 0
        with folder.claimed() if folder else contextlib.nullcontext():
            self._fitted = fit(self.recipe, loaded, folder, progress and is_first, tensorboard)
            if folder and is_first:
                self.save(folder.path)
        return self

    def update(
        self,
        data: Data,
        *,
        append: bool | None = None,
        steps: int | None = None,
        progress: bool = True,
        **reading: Any,
    ) -> Self:
        """Merges a newer log into the model's events, goes on training, and returns this recommender.

        Events are matched by user, item and time, so the log may overlap the known events in any way. Afterwards,
        `metrics["update"]` says what was new.

        Args:
            data: the newer log, in any form that `fit` takes.
            append: True says that all events of a log without times are new. False replaces the known events.
            steps: how many steps to train. The default is a tenth of the first training.
            progress: whether to show progress on stderr.
            reading: the options of `Interactions.read` that differ from those of the training log.
        """
        if steps is not None:
            _check_count("steps", steps)
        log = events_of(load_like(self.events, data, **reading))
        self._fitted = update(self.recipe, self.fitted, log, append, steps, progress)
        return self

    def evaluate(
        self,
        data: Data,
        *,
        filter_seen: bool | None = None,
        cutoffs: int | Sequence[int] | None = None,
        append: bool | None = None,
        **reading: Any,
    ) -> dict[str, Any]:
        """Measures the model on the events in `data` that are later than those it holds.

        The result has the model's metrics under "test", those of the baselines under "baselines", and their
        comparison under "verdict". Data without later events is split as `fit` splits it, and the result then also has
        "valid". An event that the model was trained on is never a target.

        Args:
            data: a log, in any form that `fit` takes.
            filter_seen: whether to remove a history's own items from its list. The default is the model's own choice.
            cutoffs: the list lengths of the metrics. The default is those of training.
            append, reading: as for `update`.
        """
        chosen = None if cutoffs is None else as_cutoffs(cutoffs)
        return evaluate_saved(self.fitted, load_like(self.events, data, **reading), filter_seen, chosen, append)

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
        """Returns the best `k` items for each of `users`, or for each of `histories`.

        The columns are user_id, item_id, score, rank (from 1), source, and item_name if the model has names.
        Unknown items in a history are skipped. If none is left, the most popular items come back, with source
        "popular" in place of "model".

        Args:
            users: the ids of users that the model knows.
            histories: in place of `users`, a mapping from any name to a list of item ids, oldest first.
            k: the length of each list.
            filter_seen: whether to remove a history's own items. The default is what did better on validation.
            allow: the ids of the only items that may be returned.
            block: the ids of items that are never returned.
        """
        if users is None and histories is None:
            raise InputError("Pass either users or histories.")
        return self._table(self._scorer(allow, block), *self._whom(users, histories), k, filter_seen)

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
        """Writes the table of `recommend` to a .parquet or .csv file, a part at a time, so that memory stays bounded.

        Without `users` or `histories`, it covers every known user.
        """
        _check_count("k", k)
        scorer, (names, sequences) = self._scorer(allow, block), self._whom(users, histories)
        chunks = sequences.chunks(max(1, WRITTEN_ROWS // min(k, scorer.model.n_items)))
        write_frames(Path(path), (self._table(scorer, names[at], sequences.take(at), k, filter_seen) for at in chunks))

    def similar_items(self, items: Ids, k: int = 20) -> pd.DataFrame:
        """Returns, for each of `items`, the `k` other items whose vectors are closest to its own.

        The columns are item_id, similar_id, score (the cosine), rank, and similar_name if the model has names.
        """
        _check_count("k", k)
        fitted, codes = self.fitted, self.fitted.known_items(items)
        vectors = F.normalize(fitted.scorer.model.item_vectors, dim=1)
        own = torch.as_tensor(codes, device=vectors.device)
        scores, best = bk.topk_scores(vectors[own], vectors, int(k), exclude=(torch.arange(len(own)).to(own), own))
        ranking = scores.cpu().numpy(), best.cpu().numpy()
        table = as_frame(fitted.item_ids[codes], fitted, ranking, np.ones(len(own), bool)).drop(columns="source")
        return table.rename(columns={"user_id": "item_id", "item_id": "similar_id", "item_name": "similar_name"})

    def explain(
        self,
        item: Hashable | None = None,
        *,
        user: Hashable | None = None,
        history: Ids | None = None,
        intents: int = 5,
    ) -> Explanation:
        """Says which events and intents stand behind the score of an item.

        The result is a named tuple. `item_id` and `score` are what is explained. `history` is a table of events, with
        how much lower the score would be without each. `intents` is a table of the intents that add most to the score.
        `popularity` is the part of the score that the item gets for every user.

        Args:
            item: the item's id. The default is the first recommendation.
            user: the id of a user that the model knows.
            history: in place of `user`, a list of item ids, oldest first.
            intents: how many intents to list.
        """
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
        """Writes item_vectors.npy, item_ids.json and user_encoder.onnx to `folder`, for serving without torch."""
        export(self.fitted, Path(folder))

    def save(self, folder: Folder) -> None:
        """Writes the model, metrics.json and report.html to `folder`. The model holds every user's history."""
        save_model(Path(folder), self.fitted, render_report(self.fitted))

    @classmethod
    def load(cls, folder: Folder, *, device: str | None = None) -> Self:
        """Reads a model that `save`, `fit` or `bipcl train` wrote. By default it runs on a GPU if there is one."""
        fitted = load_model(Path(folder), choose_device(device))
        recommender = cls(fitted.model_name, fitted.preset, seed=fitted.seed, device=device, **vars(fitted.settings))
        recommender._fitted = fitted
        return recommender

    def _whom(self, users: Ids | None, histories: Mapping[Any, Ids] | None) -> tuple[pd.Index, Sequences]:
        if users is not None and histories is not None:
            raise InputError("Pass either users or histories.")
        if histories is not None:
            return self.fitted.encode(histories)
        return (self.events.user_ids, self.fitted.histories) if users is None else self.fitted.known_users(users)

    def _scorer(self, allow: Ids | None, block: Ids | None) -> Scorer:
        if allow is None and block is None:
            return self.fitted.scorer
        is_allowed = np.full(len(self.fitted.item_ids), allow is None)
        is_allowed[self._listed_items(allow, "allow")] = True
        is_allowed[self._listed_items(block, "block")] = False
        return self.fitted.scorer.among(np.flatnonzero(is_allowed))

    def _listed_items(self, items: Ids | None, name: str) -> Integers:
        """Unknown items are no error, since the stock may be newer than the model. That all are is suspicious."""
        listed = [] if items is None else as_list(items, name)
        codes = self.fitted.item_codes(listed)
        if listed and (codes < 0).all():
            known = self.fitted.item_ids[:1].tolist()[0]
            warnings.warn(
                f"No id in {name} matches an item that the model knows. They look like {listed[0]!r}, "
                f"and its own like {known!r}.",
                stacklevel=4,
            )
        return codes[codes >= 0]

    def _table(
        self, scorer: Scorer, names: pd.Index, histories: Sequences, k: int, filter_seen: bool | None
    ) -> pd.DataFrame:
        _check_count("k", k)
        ranking = scorer.rank(histories, int(k), self.fitted.filter_seen if filter_seen is None else filter_seen)
        return as_frame(names, self.fitted, ranking, histories.lengths > 0)


def _check_count(name: str, value: int) -> None:
    if not isinstance(value, int | np.integer) or value < 1:
        raise InputError(f"{name} must be a whole number of at least 1, got {value!r}.")
