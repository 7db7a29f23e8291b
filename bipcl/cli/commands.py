"""What each command does: a few calls to `Recommender`, and printing."""

import contextlib
import io
import json
import sys
from argparse import Namespace
from typing import Any

import pandas as pd

from .. import distributed
from ..data.demo import TERMS, demo_titles
from ..data.interactions import Interactions
from ..data.sources import Data, events_of, load_data
from ..devices import choose_device
from ..errors import InputError
from ..evaluation.table import format_by_activity, format_table
from ..recommender import Recommender
from ..storage.run_folder import RunFolder
from .config import is_one_of_several, reading_options, training_options
from .inspection import describe

DEMO_STEPS = 1000
"""Keeps the demo to about a minute on two cores."""


def train(arguments: Namespace) -> None:
    options, reading = training_options(arguments)
    with contextlib.ExitStack() as context:
        if is_one_of_several():
            options["device"] = context.enter_context(distributed.process_group(options.get("device")))
        if distributed.rank:
            context.enter_context(contextlib.redirect_stdout(io.StringIO()))
        _train(arguments, options, reading)


def _train(arguments: Namespace, options: dict[str, Any], reading: dict[str, Any]) -> None:
    if arguments.data == "demo":
        print(TERMS)
        options.setdefault("max_steps", DEMO_STEPS)
    recommender = Recommender(**options)
    folder = {name: getattr(arguments, name) for name in ("out", "resume", "overwrite", "tensorboard")}
    _show_run(recommender.fit(_announced(arguments.data, reading), **folder), arguments)
    if arguments.data == "demo":
        _show_demo_example(recommender)


def update(arguments: Namespace) -> None:
    recommender, data = _load(arguments), _announced(arguments.data, reading_options(arguments))
    folder = RunFolder(arguments.out, overwrite=arguments.overwrite)
    with folder.claimed():
        recommender.update(data, append=arguments.append, steps=arguments.steps).save(arguments.out)
        folder.forget_checkpoint()
    _show_run(recommender, arguments)


def evaluate(arguments: Namespace) -> None:
    recommender = _load(arguments)
    metrics = recommender.evaluate(
        load_data(arguments.data, **reading_options(arguments)), filter_seen=arguments.filter_seen
    )
    print(json.dumps(metrics, indent=2) if arguments.json else format_table(metrics))
    if arguments.by_activity and not arguments.json:
        print(f"\n{format_by_activity(metrics)}")


def recommend(arguments: Namespace) -> None:
    if arguments.all_users and not arguments.out:
        raise InputError("--all-users needs --out FILE.")
    recommender = _load(arguments)
    options = {name: getattr(arguments, name) for name in ("users", "k", "filter_seen", "allow", "block")}
    if arguments.histories:
        log = Interactions.read(arguments.histories, **reading_options(arguments))
        ids = log.item_ids.to_numpy()
        options["histories"] = {user: ids[log.sequences[at]] for at, user in enumerate(log.user_ids)}
    elif arguments.history is not None:
        options["histories"] = {"guest": arguments.history}
        if skipped := len(arguments.history) - len(recommender.fitted.item_codes(arguments.history, "--history")):
            print(f"bipcl: the model does not know {skipped} of the history's items", file=sys.stderr)
    if arguments.out:
        recommender.write_recommendations(arguments.out, **options)
    else:
        _show(recommender.recommend(**options))


def similar(arguments: Namespace) -> None:
    _show(_load(arguments).similar_items(arguments.items, arguments.k))


def explain(arguments: Namespace) -> None:
    explanation = _load(arguments).explain(arguments.item, user=arguments.user, history=arguments.history)
    print(f"Item {explanation.item_id} scores {explanation.score:.4f}.\n\nWithout each event it would be lower by:")
    _show(explanation.history)
    if len(explanation.intents):
        print("\nThe intents that add most:")
        _show(explanation.intents)


def export(arguments: Namespace) -> None:
    _load(arguments).export(arguments.out)
    print(f"Wrote item_vectors.npy, item_ids.json and user_encoder.onnx to {arguments.out}.")


def bench(arguments: Namespace) -> None:
    from ..tools.bench import suite

    suite.run(
        arguments.names, arguments.model, arguments.data, choose_device(arguments.device), arguments.full, arguments.out
    )


def doctor(arguments: Namespace) -> None:
    from ..tools.doctor import examine

    if not examine(choose_device(arguments.device)):
        raise SystemExit(1)


def _load(arguments: Namespace) -> Recommender:
    return Recommender.load(arguments.folder, device=arguments.device)


def _announced(data: str, reading: dict[str, Any]) -> Data:
    loaded = load_data(data, **reading)
    print(describe(events_of(loaded)), flush=True)
    return loaded


def _show(table: pd.DataFrame) -> None:
    print(table.to_string(index=False) if len(table) else "No item is left to recommend.")


def _show_run(recommender: Recommender, arguments: Namespace) -> None:
    metrics = recommender.metrics
    print(format_table(metrics))
    print(f"Recommendations will {'leave out' if recommender.fitted.filter_seen else 'include'} seen items by default.")
    print(f"{metrics['steps']:,} steps of {metrics['step_ms']:.1f} ms in {metrics['train_seconds']:.0f} s.")
    print(f"Saved in {arguments.out}; the report is {arguments.out / 'report.html'}.")


def _show_demo_example(recommender: Recommender) -> None:
    titles, events = demo_titles(), recommender.fitted.events
    user = events.user_ids[1]
    print(f"\nUser {user} last watched:")
    for item in events.item_ids[events.sequences[1][-8:]]:
        print(f"    {titles[item]}")
    print("Recommended next:")
    for row in recommender.recommend([user], k=8).itertuples():
        print(f"{row.rank:2}. {titles[row.item_id]}")
