"""The error for anything that the user can put right."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class InputError(ValueError):
    """A ValueError that is raised for bad data, a bad setting or a bad model folder. The message names the cause."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> InputError:
    names = list(known)
    close = difflib.get_close_matches(str(name), names, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(names)}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f'This needs the `{extra}` extra: pip install ".[{extra}]" in the checkout.') from error
