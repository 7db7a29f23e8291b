"""The `bipcl` command."""

import importlib
import sys

from ..errors import InputError
from .config import is_one_of_several
from .parser import make_parser

HOMES = {"inspect": ".inspection", "sweep": ".studies", "plot": ".studies"}


def main(argv: list[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    try:
        if is_one_of_several() and arguments.command != "train":
            raise InputError(f"Only `train` runs under torchrun; run `{arguments.command}` by itself.")
        # Imported late, so that --help and usage errors do not wait for torch.
        home = importlib.import_module(HOMES.get(arguments.command, ".commands"), __name__)
        getattr(home, arguments.command)(arguments)
    except (InputError, OSError) as error:
        print(f"bipcl: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("bipcl: interrupted" + "; --resume continues" * (arguments.command == "train"), file=sys.stderr)
        return 130
    return 0
