"""The public face: fit, evaluate, recommend, complete, explain, update, forget, save and load."""

import contextlib
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np
import pandas as pd

from . import distributed
from .data.ids import as_list
from .data.interactions import Interactions
from .data.item_table import Items, ItemTable, load_items
from .data.sequences import Sequences
from .data.sources import Data, events_of, load_data, load_like
from .devices import choose_device
from .errors import InputError, unknown_name
from .evaluation.protocol import Asked, evaluate_saved
from .evaluation.report import render_report
from .models import MODELS
from .models.base import PRESETS
from .progress import Phases
from .scoring.fitted import Fitted
from .scoring.ranker import limited
from .serving.candidates import Shortlist, Shortlists, Where
from .serving.explain import Explanation, explain
from .serving.export import export
from .serving.similar import similar_items
from .serving.tables import Listing
from .settings import as_cutoffs
from .storage.model_file import load_model, save_model
from .storage.run_folder import ITEM_IDS, RunFolder
from .training.fit import fit
from .training.forget import forget
from .training.late_completer import with_completer
from .training.recipe import Recipe
from .training.update import update, update_items

Folder = str | os.PathLike[str]
Ids = Iterable[Hashable]
UnknownUsers = Literal["error", "popular"]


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
        self._shortlists: Shortlists | None = None

    @property
    def fitted(self) -> Fitted:
        """The trained network with its ids, events and metrics. It raises `InputError` before `fit` or `load`."""
        return self._served().fitted

    @property
    def events(self) -> Interactions:
        """Every event that the model holds, with its time if the log had times."""
        return self.fitted.events

    @property
    def items(self) -> ItemTable | None:
        """The model's item table, if it was given one."""
        return self.fitted.items

    @property
    def metrics(self) -> dict[str, Any]:
        """The metrics of the run that made this model. `save` writes them to metrics.json."""
        return self.fitted.metrics

    def fit(
        self,
        data: Data,
        *,
        items: Items | None = None,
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
            items: an `ItemTable`, a DataFrame or the path of a file, with a row for each item. Its text improves the
                lists, and lets them hold items that have no events yet.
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
        is_first = distributed.rank == 0
        phases = Phases(progress and is_first)
        with phases.timed("reading"):
            loaded = load_data(data, **reading)
            table = None if items is None else load_items(items, events_of(loaded))
        with folder.claimed() if folder else contextlib.nullcontext():
            self._serve(fit(self.recipe, loaded, folder, phases, tensorboard, table))
            if folder and is_first:
                self.save(folder.path)
        return self

    def update(
        self,
        data: Data | None = None,
        *,
        items: Items | None = None,
        append: bool | None = None,
        force: bool = False,
        steps: int | None = None,
        progress: bool = True,
        **reading: Any,
    ) -> Self:
        """Merges a newer log, a newer item table or both into the model, and returns this recommender.

        With a log it goes on training. Events are matched by user, item and time, so the log may overlap the known
        events in any way. Afterwards, `metrics["update"]` says what was new.

        Args:
            data: the newer log, in any form that `fit` takes.
            items: rows to add to the item table, or to replace there. Items and columns that it lacks stay as they are.
            append: True says that all events of a log without times are new. False replaces the known events.
            force: whether to take a log that looks like known events with other times or ids, or that would replace
                most of the model's events. By default such a log is refused.
            steps: how many steps to train. The default is a tenth of the first training.
            progress: whether to show progress on stderr.
            reading: the options of `Interactions.read` that differ from those of the training log.
        """
        table = None if items is None else load_items(items, self.events, self.items)
        if data is None:
            if table is None:
                raise InputError("Pass a newer log, a newer item table, or both.")
            if reading or steps is not None or append is not None:
                raise InputError("Without a log, update takes only the item table. For options, see ItemTable.read.")
            self._serve(update_items(self.fitted, table))
            return self
        if steps is not None:
            _check_count("steps", steps)
        log = events_of(load_like(self.events, data, **reading))
        self._serve(update(self.recipe, self.fitted, log, table, append, force, steps, progress))
        return self

    def forget(self, users: Ids = (), items: Ids = ()) -> Self:
        """Erases users or items with all their events, and returns this recommender.

        The counts and the item graph are rebuilt without them. The network's weights were trained with those events
        and stay, apart from the rows of erased items. Call `save` to erase them from the model's folder too, which also
        deletes its checkpoint. Afterwards, `metrics["forgotten"]` has the numbers of erased users, items and events.

        Args:
            users: the ids of users to erase. An id that the model does not hold gives a warning.
            items: the ids of items to erase, likewise. Their rows in the item table go too.
        """
        users, items = as_list(users, "users"), as_list(items, "items")
        if not users and not items:
            raise InputError("Pass the users or the items to forget.")
        self._serve(forget(self.recipe, self.fitted, users, items))
        return self

    def evaluate(
        self,
        data: Data,
        *,
        filter_seen: bool | None = None,
        max_repeats: int | None = None,
        cutoffs: int | Sequence[int] | None = None,
        all_users: bool = False,
        append: bool | None = None,
        force: bool = False,
        **reading: Any,
    ) -> dict[str, Any]:
        """Measures the model on the events in `data` that are later than those it holds.

        The result has the model's metrics under "test", those of the baselines under "baselines", and their
        comparison under "verdict". Data without later events is split as `fit` splits it, and the result then also has
        "valid". An event that the model was trained on is never a target.

        Args:
            data: a log, in any form that `fit` takes.
            filter_seen: whether to remove a history's own items from its list. The default is the model's own choice.
            max_repeats: the most items of a history that its list may hold, for the baselines too.
            cutoffs: the list lengths of the metrics. The default is those of training.
            all_users: whether to test every user, where a large log would be tested on a sample.
            append, force, reading: as for `update`.
        """
        chosen = None if cutoffs is None else as_cutoffs(cutoffs)
        _check_max_repeats(max_repeats)
        loaded = load_like(self.events, data, **reading)
        return evaluate_saved(self.fitted, loaded, Asked(filter_seen, chosen, max_repeats, all_users), append, force)

    def recommend(
        self,
        users: Ids | None = None,
        *,
        histories: Mapping[Any, Ids] | None = None,
        k: int = 20,
        filter_seen: bool | None = None,
        max_repeats: int | None = None,
        allow: Ids | None = None,
        block: Ids | None = None,
        where: Where = None,
        unknown_users: UnknownUsers = "error",
    ) -> pd.DataFrame:
        """Returns the best `k` items for each of `users`, or for each of `histories`.

        The columns are user_id, item_id, score, rank (from 1), source, and item_name if the model has names.
        Unknown items in a history are skipped. If none is left, the items that sell now come back, with source
        "popular" in place of "model".

        Args:
            users: the ids of users that the model knows.
            histories: in place of `users`, a mapping from any name to a list of item ids, oldest first.
            k: the length of each list.
            filter_seen: whether to remove a history's own items. The default is what did better on validation.
            max_repeats: the most items of a history that its list may hold. The rest of the list is new to the user.
            allow: the ids of the only items that may be returned.
            block: the ids of items that are never returned.
            where: conditions on the item table's columns that all returned items meet, as in `["price<50"]`.
            unknown_users: "error" to refuse an unknown user id, or "popular" to give that user what sells now.
        """
        if users is None and histories is None:
            raise InputError("Pass either users or histories.")
        listing = self._recommending(k, filter_seen, max_repeats, self._served().find(allow, block, where))
        return listing.frame(*self._whom(users, histories, unknown_users))

    def write_recommendations(
        self,
        path: Folder,
        users: Ids | None = None,
        *,
        histories: Mapping[Any, Ids] | None = None,
        k: int = 20,
        filter_seen: bool | None = None,
        max_repeats: int | None = None,
        allow: Ids | None = None,
        block: Ids | None = None,
        where: Where = None,
        unknown_users: UnknownUsers = "error",
    ) -> None:
        """Writes the table of `recommend` to a .parquet or .csv file, a part at a time, so that memory stays bounded.

        Without `users` or `histories`, it covers every known user.
        """
        listing = self._recommending(k, filter_seen, max_repeats, self._served().find(allow, block, where))
        listing.write(Path(path), *self._whom(users, histories, unknown_users))

    def complete(
        self,
        baskets: Mapping[Any, Ids],
        k: int = 10,
        *,
        allow: Ids | None = None,
        block: Ids | None = None,
        where: Where = None,
    ) -> pd.DataFrame:
        """Returns, for each of `baskets`, the `k` other items that best go with its own.

        A basket of one item gives a product page's "bought together". The columns are basket_id, item_id, score, rank
        (from 1), source, and item_name if the model has names. Unknown items are treated as by `recommend`.

        Args:
            baskets: a mapping from any name to a list of item ids.
            k: the length of each list.
            allow, block, where: as for `recommend`.
        """
        listing = self._completing(k, self._served_with_completer().find(allow, block, where))
        names, sequences = self.fitted.encode(baskets, "baskets")
        return listing.frame(names, sequences.distinct())

    def write_completions(
        self,
        path: Folder,
        baskets: Mapping[Any, Ids] | None = None,
        k: int = 10,
        *,
        allow: Ids | None = None,
        block: Ids | None = None,
        where: Where = None,
    ) -> None:
        """Writes the table of `complete` to a .parquet or .csv file, a part at a time.

        Without `baskets`, it writes a list for every item, with the item's id as basket_id.
        """
        listing, fitted = self._completing(k, self._served_with_completer().find(allow, block, where)), self.fitted
        if baskets is None:
            names, sequences = fitted.item_ids, Sequences.of_each(np.arange(len(fitted.item_ids)))
        else:
            names, sequences = fitted.encode(baskets, "baskets")
        listing.write(Path(path), names, sequences.distinct())

    def similar_items(
        self, items: Ids, k: int = 20, *, allow: Ids | None = None, block: Ids | None = None, where: Where = None
    ) -> pd.DataFrame:
        """Returns, for each of `items`, the `k` other items whose vectors are closest to its own.

        The columns are item_id, similar_id, score (the cosine), rank, and similar_name if the model has names.
        `allow`, `block` and `where` are those of `recommend`.
        """
        _check_count("k", k)
        codes = self.fitted.known_items(items)
        return similar_items(self._served().find(allow, block, where), codes, int(k))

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
        `popularity` is the part of the score that the item gets for every user, and `blend` what the blend adds.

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
        if "forgotten" in self.metrics and Path(folder, ITEM_IDS).exists():  # An export there has the erased ids.
            self.export(folder)

    @classmethod
    def load(cls, folder: Folder, *, device: str | None = None) -> Self:
        """Reads a model that `save`, `fit` or `bipcl train` wrote. By default it runs on a GPU if there is one."""
        fitted = load_model(Path(folder), choose_device(device))
        recommender = cls(fitted.model_name, fitted.preset, seed=fitted.seed, device=device, **vars(fitted.settings))
        recommender._serve(fitted)
        return recommender

    def _whom(
        self, users: Ids | None, histories: Mapping[Any, Ids] | None, unknown_users: UnknownUsers
    ) -> tuple[pd.Index, Sequences]:
        if unknown_users not in get_args(UnknownUsers):
            raise unknown_name("choice for unknown_users", unknown_users, get_args(UnknownUsers))
        if users is not None and histories is not None:
            raise InputError("Pass either users or histories.")
        if histories is not None:
            return self.fitted.encode(histories)
        if users is None:
            return self.events.user_ids, self.fitted.histories
        return self.fitted.known_users(users, allow_unknown=unknown_users == "popular")

    def _serve(self, fitted: Fitted) -> None:
        self._shortlists = Shortlists(fitted)

    def _served(self) -> Shortlists:
        if self._shortlists is None:
            raise InputError("This Recommender has not learnt anything yet: call fit, or use Recommender.load.")
        return self._shortlists

    def _recommending(self, k: int, filter_seen: bool | None, max_repeats: int | None, shortlist: Shortlist) -> Listing:
        _check_count("k", k)
        _check_max_repeats(max_repeats)
        filter_seen = self.fitted.filter_seen if filter_seen is None else filter_seen
        return Listing(self.fitted, limited(shortlist.scorer, max_repeats), int(k), filter_seen, "user_id")

    def _completing(self, k: int, shortlist: Shortlist) -> Listing:
        _check_count("k", k)
        return Listing(self.fitted, shortlist.completer, int(k), filter_seen=True, key="basket_id")

    def _served_with_completer(self) -> Shortlists:
        if self.fitted.completer is None:
            self._serve(with_completer(self.fitted))
        return self._served()


def _check_count(name: str, value: int, least: int = 1) -> None:
    if not isinstance(value, int | np.integer) or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, got {value!r}.")


def _check_max_repeats(value: int | None) -> None:
    if value is not None:
        _check_count("max_repeats", value, least=0)
