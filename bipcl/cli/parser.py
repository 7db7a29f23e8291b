"""The command line's arguments."""

import argparse
import csv
import io
import json
import textwrap
from argparse import ArgumentParser, BooleanOptionalAction
from pathlib import Path
from typing import Any

from ..tools.bench.sizes import SIZE_NAMES, describe_sizes

READING_PREFIX, ITEMS_PREFIX = "read_", "items_"


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="bipcl", description="Sequential recommendation on fused kernels.")
    parser.set_defaults(quiet=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for add in (
        _inspect,
        _train,
        _evaluate,
        _recommend,
        _complete,
        _similar,
        _explain,
        _update,
        _forget,
        _export,
        _sweep,
        _plot,
        _bench,
        _doctor,
    ):
        add(commands.add_parser(add.__name__[1:], help=add.__doc__, description=add.__doc__))
    return parser


def _inspect(parser: ArgumentParser) -> None:
    """Show what is read from a log, and what is left out."""
    _add_data(parser)
    _add_item_table(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def _train(parser: ArgumentParser) -> None:
    """Train a model and save it."""
    _add_data(parser)
    _add_item_table(parser)
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="where to save the model")
    _add_recipe(parser)
    _add_cutoffs(parser, "-k")
    parser.add_argument("--resume", action="store_true", help="continue the run in DIR from its last checkpoint")
    parser.add_argument("--overwrite", action="store_true", help="replace a run that is already in DIR")
    parser.add_argument("--tensorboard", action="store_true", help="write a log to DIR/tensorboard")


def _evaluate(parser: ArgumentParser) -> None:
    """Evaluate a saved model on later events, or on those that its split holds out."""
    _add_model(parser)
    _add_later_data(parser)
    _add_cutoffs(parser, "-k")
    _add_filter_seen(parser)
    parser.add_argument("--all-users", action="store_true", help="test every user, where a large log takes a sample")
    parser.add_argument("--full", action="store_true", help="print every metric, at every cutoff")
    parser.add_argument("--by-activity", action="store_true", help="add the figures by length of history")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _recommend(parser: ArgumentParser) -> None:
    """Recommend items."""
    _add_model(parser)
    whom = parser.add_mutually_exclusive_group(required=True)
    whom.add_argument("--history", metavar="A,B,C", type=_ids, help="item ids, oldest first")
    whom.add_argument("--users", metavar="A,B,C", type=_ids, help="ids of known users")
    whom.add_argument("--histories", metavar="FILE", type=Path, help="an event log, for each of its users")
    whom.add_argument("--all-users", action="store_true", help="every known user; needs --out")
    _add_k(parser)
    _add_filter_seen(parser)
    _add_candidates(parser)
    effect = "what an unknown id in --users gets: an error (default), or what sells now"
    parser.add_argument("--unknown-users", choices=["error", "popular"], default="error", help=effect)
    parser.add_argument("--out", metavar="FILE", type=Path, help="write to a .parquet or .csv file")
    _add_reading(parser, has_where=False)


def _complete(parser: ArgumentParser) -> None:
    """List what goes with a basket, or with one item."""
    _add_model(parser)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--basket", metavar="A,B,C", type=_ids, help="item ids")
    what.add_argument("--all-items", action="store_true", help="a list for every item, as for product pages")
    _add_k(parser, default=10)
    _add_candidates(parser)
    parser.add_argument("--out", metavar="FILE", type=Path, help="write to a .parquet or .csv file")


def _similar(parser: ArgumentParser) -> None:
    """List the items that are closest to given ones."""
    _add_model(parser)
    parser.add_argument("items", metavar="A,B,C", type=_ids, help="item ids")
    _add_k(parser)
    _add_candidates(parser)


def _explain(parser: ArgumentParser) -> None:
    """Show which events and intents stand behind a recommendation."""
    _add_model(parser)
    whom = parser.add_mutually_exclusive_group(required=True)
    whom.add_argument("--history", metavar="A,B,C", type=_ids, help="item ids, oldest first")
    whom.add_argument("--user", metavar="ID", help="a known user")
    parser.add_argument("--item", metavar="ID", help="default: the first recommendation")


def _update(parser: ArgumentParser) -> None:
    """Go on training a saved model on a newer log, or give it newer items, or both."""
    _add_model(parser)
    _add_later_data(parser, is_optional=True)
    _add_item_table(parser)
    _add_quiet(parser)
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="where to save the updated model")
    parser.add_argument("--overwrite", action="store_true", help="replace a run that is already there")
    parser.add_argument("--steps", metavar="N", type=int, help="default: a tenth of the first training")


def _forget(parser: ArgumentParser) -> None:
    """Erase users or items from a saved model, in place."""
    _add_model(parser)
    _add_ids(parser, "users", "the users to erase")
    _add_ids(parser, "items", "the items to erase")


def _export(parser: ArgumentParser) -> None:
    """Write the item vectors, and the user encoder in ONNX."""
    _add_model(parser)
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="where to write them")


def _sweep(parser: ArgumentParser) -> None:
    """Compare values of any settings, or a model's ablations."""
    _add_data(parser)
    _add_item_table(parser)
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="keeps finished runs, and the table")
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "--vary", metavar="KEY=A,B,C", type=_choices, nargs="+", action="extend", help="several make a grid"
    )
    what.add_argument("--ablations", action="store_true", help="those of the model's paper")
    parser.add_argument("--seeds", metavar="N", type=int, default=1, help="runs of each variant (default: 1)")
    parser.add_argument("--jobs", metavar="N", type=int, default=1, help="runs at a time (default: 1)")
    parser.add_argument("-k", type=int, help="the cutoff to print (default: the first)")
    _add_recipe(parser)
    _add_cutoffs(parser)


def _plot(parser: ArgumentParser) -> None:
    """Draw what a model has learnt."""
    pictures = parser.add_subparsers(dest="picture", required=True, metavar="PICTURE")
    intents = pictures.add_parser("intents", help="how the items' intents spread by angle")
    intents.add_argument("folders", metavar="DIR", type=Path, nargs="+", help="saved models")
    user = pictures.add_parser("user", help="t-SNE of a user's history, targets and recommendations")
    user.add_argument("folder", metavar="DIR", type=Path, help="a saved model")
    user.add_argument("user", metavar="ID", help="a known user")
    _add_k(user)
    for picture in (intents, user):
        picture.add_argument("--out", metavar="FILE", type=Path, required=True, help="a .png, .svg or .pdf file")


def _bench(parser: ArgumentParser) -> None:
    """Time the ops and the training step against their rivals, on this machine."""
    parser.add_argument("names", metavar="NAME", nargs="*", help="an op, or `step` (default: all)")
    parser.add_argument(
        "--size",
        metavar="NAME=VALUE",
        nargs="+",
        action="extend",
        default=[],
        help="your own sizes, as in n=1024,4096 d=256; each op's names are listed below",
    )
    parser.add_argument(
        "--dtype",
        metavar="DTYPE",
        nargs="+",
        choices=["float32", "bfloat16", "float16"],
        default=[],
        help="the ops' dtypes: %(choices)s (default: float32, and bfloat16 where it is fast)",
    )
    parser.add_argument("--compile", action="store_true", help="add torch.compile as a rival")
    parser.add_argument("--full", action="store_true", help="add the large sizes, and torch.compile as a rival")
    parser.add_argument(
        "--data",
        nargs="+",
        default=[],
        help="for `step`: paths of data, or generated logs the size of beauty, yelp, retailrocket, gowalla or books",
    )
    parser.add_argument("--model", default="bipcl", help="for `step`: bipcl (default) or dsie")
    parser.add_argument("--preset", choices=["default", "paper"], default="default", help="for `step`: %(choices)s")
    parser.add_argument("--out", metavar="FILE", type=Path, help="also write the results as JSON")
    _add_device(parser)
    ops = (textwrap.fill(f"  {op:24}{describe_sizes(op)}", width=110, subsequent_indent=" " * 26) for op in SIZE_NAMES)
    parser.epilog = "\n".join(["the ops and their sizes, with the defaults:", *ops])
    parser.formatter_class = argparse.RawDescriptionHelpFormatter


def _doctor(parser: ArgumentParser) -> None:
    """Say which backend each op takes here and why, and check it against its formula."""
    _add_device(parser)


def _add_recipe(parser: ArgumentParser) -> None:
    parser.add_argument("--model", help="bipcl (default) or dsie")
    parser.add_argument("--preset", help="default or paper")
    parser.add_argument("--seed", metavar="N", type=int, help="default: 0")
    parser.add_argument("--max-steps", metavar="N", type=int, help="stop here at the latest")
    parser.add_argument("--config", metavar="FILE", type=Path, help="settings in TOML; the command line overrides them")
    parser.add_argument(
        "--set", metavar="KEY=VALUE", type=_setting, nargs="+", action="extend", default=[], help="settings"
    )
    _add_device(parser)
    _add_quiet(parser)


def _add_cutoffs(parser: ArgumentParser, *aliases: str) -> None:
    effect = "the list lengths of the metrics; the verdict is at the first (default: 20,50, or the saved model's)"
    parser.add_argument("--cutoffs", *aliases, metavar="K,K", type=_counts, help=effect)


def _add_quiet(parser: ArgumentParser) -> None:
    parser.add_argument("--quiet", "-q", action="store_true", help="print only warnings and errors")


def _add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def _add_model(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="a saved model")
    _add_device(parser)


def _add_candidates(parser: ArgumentParser) -> None:
    _add_ids(parser, "allow", "only these items")
    _add_ids(parser, "block", "never these items")
    effect = "only items whose row in the item table meets it, as in 'category=Shoes' or 'price<50'; repeatable"
    parser.add_argument("--where", metavar="CONDITION", action="append", default=[], help=effect)


def _add_ids(parser: ArgumentParser, name: str, effect: str) -> None:
    ids = parser.add_mutually_exclusive_group()
    ids.add_argument(f"--{name}", metavar="A,B,C", type=_ids, help=effect)
    ids.add_argument(f"--{name}-file", metavar="FILE", dest=name, type=_id_file, help="the same, one id a line")


def _add_k(parser: ArgumentParser, default: int = 20) -> None:
    parser.add_argument("-k", metavar="N", type=int, default=default, help="items in a list (default: %(default)s)")


def _add_filter_seen(parser: ArgumentParser) -> None:
    effect = "remove a history's own items from its list (default: as the model was validated)"
    parser.add_argument("--filter-seen", action=BooleanOptionalAction, help=effect)
    parser.add_argument("--max-repeats", metavar="N", type=int, help="at most N of a history's own items in its list")


def _add_data(parser: ArgumentParser, is_optional: bool = False) -> None:
    kinds = (
        "an event log, or a folder of its parts; a folder of train.txt, valid.txt and test.txt; or demo, beauty or yelp"
    )
    parser.add_argument("data", metavar="DATA", nargs="?" if is_optional else None, help=kinds)
    _add_reading(parser)


def _add_later_data(parser: ArgumentParser, is_optional: bool = False) -> None:
    _add_data(parser, is_optional)
    effect = "without times: whether DATA holds only new events. --no-append: it replaces the model's events"
    parser.add_argument("--append", action=BooleanOptionalAction, help=effect)
    effect = "take DATA even if it looks like known events with other times or ids, or would replace most of them"
    parser.add_argument("--force", action="store_true", help=effect)
    parser.add_argument("--no-saved-options", action="store_true", help="do not read DATA as the training log was read")


def _add_item_table(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("the item table", "Its columns are found by themselves; `inspect` shows how.")
    group.add_argument(
        "--items", metavar="FILE", type=Path, help="a row for each item, with its name, category and so on"
    )

    def add(name: str, **details: Any) -> None:
        group.add_argument(f"--items-{name}", dest=ITEMS_PREFIX + name.replace("-", "_"), **details)

    add("id", metavar="COLUMN", type=_column, help="the column of ids")
    for role, content in {"name": "names", "category": "categories", "on-sale": "days when items went on sale"}.items():
        add(
            role,
            metavar="COLUMN",
            type=lambda text: text != "" and _column(text),
            help=f"the {content}, or '' for none",
        )
    add(
        "text", metavar="A,B", type=lambda text: list(map(_column, _ids(text))), help="the other columns to use as text"
    )
    for name in ("time-format", "format", "quote", "sheet", "encoding"):
        add(name, metavar="TEXT", help=f"as --{name}")
    add("separator", metavar="TEXT", type=_separator, help="as --separator")
    add("header", action=BooleanOptionalAction, help="as --header")


def _add_reading(parser: ArgumentParser, has_where: bool = True) -> None:
    group = parser.add_argument_group("reading an event log", "A column is a name, or a position from 0.")

    def add(flag: str, name: str | None = None, **details: Any) -> None:
        group.add_argument(flag, dest=READING_PREFIX + (name or flag[2:].replace("-", "_")), default=None, **details)

    for role in ("user", "item", "event", "rating"):
        add(f"--{role}", metavar="COLUMN", type=_column, help=f"the {role} column")
    add("--time", metavar="COLUMN", type=_column, action="append", help="the time column; several are sort keys")
    add("--no-time", "time", action="store_false", help="keep the rows' order")
    add("--time-format", metavar="FORMAT", help="as in '%%d/%%m/%%Y %%H:%%M'")
    add("--keep-events", metavar="A,B", type=_ids, help="keep only these event types")
    add("--min-rating", metavar="X", type=float, help="keep only ratings of X or more")
    if has_where:
        add("--where", metavar="CONDITION", action="append", help="keep only such rows, as in 'Quantity>0'; repeatable")
    add("--item-name", metavar="COLUMN", type=_column, help="the column of the items' names")
    add("--names", metavar="FILE", help="a second file, with the items' names")
    add("--names-columns", metavar="ID,NAME", type=lambda text: list(map(_column, _ids(text))), help="its columns")
    add("--core", metavar="N", type=int, help="keep only users and items with N events or more")
    add("--format", metavar="KIND", help="table, sequences, json, parquet or spreadsheet (default: by name)")
    add("--separator", metavar="TEXT", type=_separator, help="default: found from the header")
    add("--header", action=BooleanOptionalAction, help="whether the first row names columns that are given by position")
    add("--quote", metavar="KIND", help="\", ', backslash or none (default: the one that fits)")
    add("--sheet", metavar="NAME", help="of a spreadsheet that has several")
    add(
        "--missing", metavar="A,B", type=_ids, help="the ids that mean none (default: markers such as NA among numbers)"
    )
    add("--whole-ids", action="store_true", help="item cells are ids, even if they look like lists")
    add("--encoding", metavar="NAME", help="default: utf-8")


def _column(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def _separator(text: str) -> str:
    return text.replace(r"\t", "\t")


def _setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    try:
        return key, _counts(value.strip("[]")) if key == "cutoffs" else json.loads(value.lower())
    except ValueError:
        return key, value


def _counts(text: str) -> list[int]:
    return [int(count) for count in text.split(",")]


def _choices(text: str) -> tuple[str, list[Any]]:
    key, _ = _setting(text)
    return key, [_setting(f"{key}={value.strip()}")[1] for value in text.partition("=")[2].split(",")]


def _ids(text: str) -> list[str]:
    """CSV, so that an id with a comma can be quoted. A line break separates ids too."""
    try:
        rows = csv.reader(io.StringIO(text, newline=None), skipinitialspace=True)
        return [cell.strip() for row in rows for cell in row if cell.strip()]
    except csv.Error as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _id_file(path: str) -> list[str]:
    try:
        return [line.strip() for line in Path(path).read_text("utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(str(error)) from error
