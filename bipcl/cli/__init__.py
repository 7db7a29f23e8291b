"""The `bipcl` command."""

import contextlib
import importlib
import io
import sys
import warnings
from argparse import Namespace

from ..errors import InputError
from .launch import is_one_of_several
from .output import complain, escape_what_the_console_lacks
from .parser import make_parser

HOMES = {"inspect": ".inspection", "sweep": ".studies", "plot": ".studies"}


def main(argv: list[str] | None = None) -> int:
    escape_what_the_console_lacks()
    arguments = make_parser().parse_args(argv)
    try:
        if is_one_of_several() and not _can_be_shared(arguments):
            raise InputError(
                "Only `train`, `recommend --all-users` and `complete --all-items` run under torchrun; "
                f"run this `{arguments.command}` by itself."
            )
        # Imported late, so that --help and usage errors do not wait for torch.
        home = importlib.import_module(HOMES.get(arguments.command, ".commands"), __name__)
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO() if arguments.quiet else sys.stdout):
            warnings.showwarning = _show_warning
            getattr(home, arguments.command)(arguments)
    except (InputError, OSError) as error:
        complain(error)
        return 2
    except KeyboardInterrupt:
        complain("interrupted" + "; --resume continues" * (arguments.command == "train"))
        return 130
    return 0


def _can_be_shared(arguments: Namespace) -> bool:
    is_for_all = {"recommend": "all_users", "complete": "all_items"}.get(arguments.command)
    return getattr(arguments, is_for_all) if is_for_all else arguments.command == "train"


def _show_warning(message: Warning | str, *origin: object, **details: object) -> None:
    complain(message)
