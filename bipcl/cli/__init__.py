"""The `bipcl` command."""

import sys

from ..errors import InputError
from .parser import make_parser


def main(argv: list[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    try:
        from . import commands  # Imports torch, so only after --help and usage errors are out of the way.

        getattr(commands, arguments.command)(arguments)
    except (InputError, OSError) as error:
        print(f"bipcl: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("bipcl: interrupted", file=sys.stderr)
        return 130
    return 0
