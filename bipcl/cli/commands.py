"""What each command does: a few calls to `Recommender`, and printing."""

import json
import sys
import tempfile
from argparse import Namespace

from ..data.demo import TERMS, demo_titles
from ..data.sources import load_split
from ..devices import choose_device
from ..errors import InputError
from ..evaluation.table import format_table
from ..recommender import Recommender
from ..serving.storage import DESCRIPTION


def train(arguments: Namespace) -> None:
    settings = dict(arguments.set)
    if arguments.max_steps is not None:
        settings["max_steps"] = arguments.max_steps
    for name in settings.keys() & {"model", "preset", "seed", "device"}:
        raise InputError(f"Use --{name}, not --set {name}=….")
    recommender = Recommender(
        arguments.model, arguments.preset, seed=arguments.seed, device=arguments.device, **settings
    )
    if (arguments.out / DESCRIPTION).exists() and not arguments.overwrite:
        raise InputError(f"{arguments.out} already holds a model. Choose another --out, or pass --overwrite.")
    split = load_split(arguments.data)
    arguments.out.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=arguments.out).close()  # A folder that cannot be written fails now, not after training.

    print(f"{TERMS}\n{split.events}" if arguments.data == "demo" else split.events)
    recommender.fit(split).save(arguments.out)
    metrics = recommender.metrics
    print(format_table(metrics))
    print(f"{metrics['steps']:,} steps of {metrics['step_ms']:.1f} ms in {metrics['train_seconds']:.0f} s.")
    print(f"Saved in {arguments.out}.")
    if arguments.data == "demo":
        _show_demo_example(recommender)


def evaluate(arguments: Namespace) -> None:
    recommender = Recommender.load(arguments.folder, device=arguments.device)
    metrics = recommender.evaluate(arguments.data, filter_seen=arguments.filter_seen)
    print(json.dumps(metrics, indent=2) if arguments.json else format_table(metrics))


def recommend(arguments: Namespace) -> None:
    recommender = Recommender.load(arguments.folder, device=arguments.device)
    histories = None
    if arguments.history is not None:
        histories = {"guest": arguments.history}
        if skipped := len(arguments.history) - len(recommender.fitted.encode(histories)[1].items):
            print(f"bipcl: the model does not know {skipped} of the history's items", file=sys.stderr)
    table = recommender.recommend(
        arguments.users, histories=histories, k=arguments.k, filter_seen=arguments.filter_seen
    )
    print(table.to_string(index=False) if len(table) else "No item is left to recommend.")


def bench(arguments: Namespace) -> None:
    from ..bench import suite

    suite.run(arguments.names, arguments.data, choose_device(arguments.device), arguments.full, arguments.out)


def _show_demo_example(recommender: Recommender) -> None:
    titles, events = demo_titles(), recommender.fitted.events
    user = events.user_ids[1]
    print(f"\nUser {user} last watched:")
    for item in events.item_ids[events.sequences[1][-8:]]:
        print(f"    {titles[item]}")
    print("Recommended next:")
    for row in recommender.recommend([user], k=8).itertuples():
        print(f"{row.rank:2}. {titles[row.item_id]}")
