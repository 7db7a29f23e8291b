"""The command line's arguments."""

import argparse
import csv
import json
from pathlib import Path
from typing import Any

DATA_HELP = "a folder of train.txt, valid.txt and test.txt, or `demo`"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="bipcl", description="Sequential recommendation on fused kernels.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, *, opens_model: bool = False) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
        if opens_model:
            added.add_argument("folder", metavar="DIR", type=Path, help="a saved model")
            added.add_argument(
                "--filter-seen",
                action=argparse.BooleanOptionalAction,
                help="remove a history's own items from its list (default: as the model was validated)",
            )
        return added

    train = command("train", "Train a model and save it.")
    train.add_argument("data", metavar="DATA", help=DATA_HELP)
    train.add_argument("--out", metavar="DIR", type=Path, required=True, help="where to save the model")
    train.add_argument("--model", default="bipcl", help="default: %(default)s")
    train.add_argument("--preset", default="default", help="default or paper")
    train.add_argument("--seed", metavar="N", type=int, default=0)
    train.add_argument("--max-steps", metavar="N", type=int, help="stop here at the latest")
    train.add_argument(
        "--set", metavar="KEY=VALUE", type=_setting, nargs="+", action="extend", default=[], help="change settings"
    )
    train.add_argument("--overwrite", action="store_true", help="replace a model that is already in DIR")

    evaluate = command("evaluate", "Judge a saved model on held-out events.", opens_model=True)
    evaluate.add_argument("data", metavar="DATA", help=DATA_HELP)
    evaluate.add_argument("--json", action="store_true", help="print JSON in place of a table")

    recommend = command("recommend", "Recommend items.", opens_model=True)
    whom = recommend.add_mutually_exclusive_group(required=True)
    whom.add_argument("--history", metavar="A,B,C", type=_ids, help="item ids, oldest first")
    whom.add_argument("--users", metavar="A,B,C", type=_ids, help="ids of known users")
    recommend.add_argument("-k", metavar="N", type=int, default=20, help="items in a list (default: %(default)s)")

    bench = command("bench", "Time the ops and the training step against their rivals, on this machine.")
    bench.add_argument("names", metavar="NAME", nargs="*", help="an op, or `step` (default: all)")
    bench.add_argument("--full", action="store_true", help="add the large sizes, and torch.compile as a rival")
    bench.add_argument(
        "--data",
        nargs="+",
        default=[],
        help="for `step`: split folders, or generated logs the size of beauty, yelp, retailrocket, gowalla or books",
    )
    bench.add_argument("--out", metavar="FILE", type=Path, help="also write the results as JSON")
    return parser


def _setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    try:
        return key, json.loads(value.lower())
    except ValueError:
        return key, value


def _ids(text: str) -> list[str]:
    """One CSV row, so that an id with a comma can be quoted."""
    return next(csv.reader([text], skipinitialspace=True))
