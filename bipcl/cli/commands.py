"""What each command does: a few calls to `Recommender`, and printing."""

import contextlib
import io
import json
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import pandas as pd

from .. import distributed
from ..data.demo import TERMS, demo_titles
from ..data.interactions import Interactions
from ..data.item_filters import has_column
from ..data.reading.conditions import Condition
from ..data.sources import events_of, load_data, load_like
from ..devices import choose_device
from ..errors import InputError
from ..evaluation.table import describe_catalogue, describe_changes, describe_time, format_by_activity, format_results
from ..progress import Phases
from ..recommender import Recommender
from ..storage.archive import read_description
from ..storage.run_folder import EXPORTED, REPORT, RunFolder
from ..training.forget import WHAT_REMAINS
from .config import item_table, later_reading_options, reading_options, training_options
from .inspection import describe, describe_item_table
from .launch import is_one_of_several
from .output import complain, printable

DEMO_STEPS = 1000
"""Keeps the demo to about a minute on two cores."""


@contextlib.contextmanager
def _among_processes(device: str | None) -> Iterator[str | None]:
    """Joins the others that torchrun may have started, and yields this one's device. Only the first one prints."""
    with contextlib.ExitStack() as context:
        if is_one_of_several():
            device = context.enter_context(distributed.process_group(device))
        if distributed.rank:
            context.enter_context(contextlib.redirect_stdout(io.StringIO()))
        yield device


def train(arguments: Namespace) -> None:
    options, reading = training_options(arguments)
    with _among_processes(options.get("device")) as device:
        _train(arguments, options | {"device": device}, reading)


def _train(arguments: Namespace, options: dict[str, Any], reading: dict[str, Any]) -> None:
    if arguments.data == "demo":
        print(TERMS)
        options.setdefault("max_steps", DEMO_STEPS)
        reading.setdefault("names", demo_titles())
    recommender, phases = Recommender(**options), Phases(not arguments.quiet and distributed.rank == 0)
    with phases.timed("reading"):
        data = load_data(arguments.data, **reading)
        items = item_table(arguments, events_of(data))
    print(describe(events_of(data)), flush=True)
    if items is not None:
        print(describe_item_table(items, events_of(data)), flush=True)
    folder = {name: getattr(arguments, name) for name in ("out", "resume", "overwrite", "tensorboard")}
    with phases.timed("fit", has_own_bar=True):
        within = recommender.fit(data, items=items, **folder, progress=not arguments.quiet).metrics["seconds"]
    seconds = within | {"reading": phases.seconds["reading"], "saving": phases.seconds["fit"] - sum(within.values())}
    _show_run(recommender, arguments, seconds)
    if arguments.data == "demo":
        _show_demo_example(recommender)


def update(arguments: Namespace) -> None:
    # The model is loaded under the claim, so that two updates of one folder cannot lose each other's events.
    with RunFolder(arguments.out, overwrite=arguments.overwrite).claimed():
        recommender = _load(arguments)
        data, items = None, item_table(arguments, recommender.events, recommender.items)
        if arguments.data is not None:
            data = load_like(recommender.events, arguments.data, **later_reading_options(arguments))
            print(describe(events_of(data)), flush=True)
        options = {name: getattr(arguments, name) for name in ("append", "force", "steps")}
        recommender.update(data, items=items, **options, progress=not arguments.quiet)
        recommender.save(arguments.out)
    print(describe_changes(recommender.metrics["update"]))
    if recommender.metrics["update"]["steps"]:
        _show_run(recommender, arguments, {})
    elif items is not None:
        print(*describe_catalogue(recommender.metrics), f"The model is saved in {arguments.out}.", sep="\n")
    else:
        print(f"There was nothing to learn. The model is saved in {arguments.out}.")


def forget(arguments: Namespace) -> None:
    read_description(arguments.folder)  # Claiming a mistyped folder would create it.
    folder = RunFolder(arguments.folder, overwrite=True)
    with folder.claimed():
        recommender = _load(arguments).forget(arguments.users or (), arguments.items or ())
        recommender.save(folder.path)
    print("Erased users: {users:,}; items: {items:,}; events: {events:,}.".format(**recommender.metrics["forgotten"]))
    print(WHAT_REMAINS)
    if others := folder.foreign_files():
        print(printable(f"These are not part of the model, and were not changed: {', '.join(others)}."))


def evaluate(arguments: Namespace) -> None:
    options = {
        name: getattr(arguments, name)
        for name in ("filter_seen", "max_repeats", "cutoffs", "all_users", "append", "force")
    }
    metrics = _load(arguments).evaluate(arguments.data, **options, **later_reading_options(arguments))
    print(json.dumps(metrics, indent=2) if arguments.json else format_results(metrics, arguments.full))
    if arguments.by_activity and not arguments.json:
        print(f"\n{format_by_activity(metrics)}")


def recommend(arguments: Namespace) -> None:
    if arguments.all_users and not arguments.out:
        raise InputError("--all-users needs --out FILE.")
    with _among_processes(arguments.device) as device:
        _recommend(Recommender.load(arguments.folder, device=device), arguments)


def _recommend(recommender: Recommender, arguments: Namespace) -> None:
    names = ("users", "k", "filter_seen", "max_repeats", "allow", "block", "where", "unknown_users")
    options = {name: getattr(arguments, name) for name in names}
    if arguments.histories:
        # A condition is about the items if their table has its column, and otherwise about the file's rows.
        table, conditions = recommender.items, arguments.where
        options["where"] = [
            text for text in conditions if table is not None and has_column(table, Condition.parse(text))
        ]
        of_rows = [text for text in conditions if text not in options["where"]]
        log = Interactions.read(arguments.histories, **reading_options(arguments), where=of_rows or None)
        for reason, count in log.reading["left_out"].items():
            complain(f"rows left out, {reason}: {count:,}")
        ids = log.item_ids.to_numpy()
        options["histories"] = {user: ids[log.sequences[at]] for at, user in enumerate(log.user_ids)}
        _report_unknown(recommender, ids.tolist(), "log's")
    elif arguments.history is not None:
        options["histories"] = {"guest": arguments.history}
        _report_unknown(recommender, arguments.history, "history's")
    if arguments.out:
        with _ranking_phase(arguments):
            recommender.write_recommendations(arguments.out, **options)
    else:
        _show(recommender.recommend(**options))


def complete(arguments: Namespace) -> None:
    if arguments.all_items and not arguments.out:
        raise InputError("--all-items needs --out FILE.")
    with _among_processes(arguments.device) as device:
        _complete(Recommender.load(arguments.folder, device=device), arguments)


def _complete(recommender: Recommender, arguments: Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("k", "allow", "block", "where")}
    if arguments.basket is not None:
        options["baskets"] = {"basket": arguments.basket}
        _report_unknown(recommender, arguments.basket, "basket's")
    if arguments.out:
        with _ranking_phase(arguments):
            recommender.write_completions(arguments.out, **options)
    else:
        _show(recommender.complete(**options))


def similar(arguments: Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("k", "allow", "block", "where")}
    _show(_load(arguments).similar_items(arguments.items, **options))


def explain(arguments: Namespace) -> None:
    recommender = _load(arguments)
    explanation = recommender.explain(arguments.item, user=arguments.user, history=arguments.history)
    names = recommender.fitted.item_names
    name = "" if names is None else names[recommender.fitted.item_codes([explanation.item_id])[0]]
    print(printable(f"Item {explanation.item_id}{f' ({name})' if name else ''} scores {explanation.score:.4f}."))
    if explanation.popularity:
        print(f"Its popularity gives {explanation.popularity:+.4f} of that.")
    if explanation.blend:
        print(f"The blend of its terms gives {explanation.blend:+.4f}.")
    print("\nWithout each event it would be lower by:")
    _show(explanation.history)
    if len(explanation.intents):
        print("\nThe intents that add most:")
        _show(explanation.intents)


def export(arguments: Namespace) -> None:
    _load(arguments).export(arguments.out)
    print(f"Wrote {', '.join(EXPORTED)} to {arguments.out}.")


def bench(arguments: Namespace) -> None:
    from ..tools.bench import suite

    request = suite.Request(
        names=arguments.names,
        device=choose_device(arguments.device),
        size=arguments.size,
        dtypes=arguments.dtype,
        compiled=arguments.compile or arguments.full,
        full=arguments.full,
        model=arguments.model,
        preset=arguments.preset,
        data=arguments.data,
    )
    suite.run(request, arguments.out)


def doctor(arguments: Namespace) -> None:
    from ..tools.doctor import examine

    if not examine(choose_device(arguments.device)):
        raise SystemExit(1)


def _ranking_phase(arguments: Namespace) -> contextlib.AbstractContextManager[None]:
    return Phases(not arguments.quiet and distributed.rank == 0).timed("ranking", has_own_bar=True)


def _load(arguments: Namespace) -> Recommender:
    return Recommender.load(arguments.folder, device=arguments.device)


def _report_unknown(recommender: Recommender, items: list[Any], whose: str) -> None:
    if unknown := (recommender.fitted.item_codes(items) < 0).sum():
        complain(f"the model does not know {unknown:,} of the {whose} {len(items):,} items")


def _show(table: pd.DataFrame) -> None:
    texts = table.select_dtypes(exclude="number")
    table = table.assign(**{name: [printable(cell) for cell in texts[name]] for name in texts})
    print(table.to_string(index=False) if len(table) else "No item is left to recommend.")


def _show_run(recommender: Recommender, arguments: Namespace, seconds: dict[str, float]) -> None:
    metrics = recommender.metrics
    print(f"\n{format_results(metrics)}")
    for sentence in describe_catalogue(metrics):
        print(sentence)
    print(f"Recommendations will {'leave out' if recommender.fitted.filter_seen else 'include'} seen items by default.")
    print(describe_time(metrics, seconds))
    print(f"Saved in {arguments.out}. All figures are in {arguments.out / REPORT}.")


def _show_demo_example(recommender: Recommender) -> None:
    events, titles = recommender.events, recommender.events.item_names
    user = events.user_ids[1]
    print(f"\nUser {user} last watched:")
    for item in events.item_ids[events.sequences[1][-8:]]:
        print(f"    {titles.get(item, item)}")
    print("Recommended next:")
    for row in recommender.recommend([user], k=8).itertuples():
        print(f"{row.rank:2}. {titles.get(row.item_id, row.item_id)}")
