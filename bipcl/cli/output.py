"""Printing that is safe for any id, on any console."""

import io
import re
import sys

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
"""What a terminal would obey rather than show, with the marks that reverse the direction of text."""


def printable(text: object) -> str:
    """One line, in which control characters are written as escapes."""
    return _CONTROLS.sub(lambda control: control[0].encode("unicode_escape").decode(), str(text))


def complain(message: object) -> None:
    print("bipcl:", "\n".join(map(printable, str(message).split("\n"))), file=sys.stderr)


def escape_what_the_console_lacks() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
