"""Shows how far some work is: a bar on a terminal, and a few lines anywhere else."""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Self, TypeVar

from tqdm import tqdm

T = TypeVar("T")

BAR_SECONDS, LINE_SECONDS = 2.0, 20.0
"""How long a loop runs before a terminal shows its bar, and how often a long phase prints a line anywhere else."""


@dataclass
class _ShownPhase:
    name: str
    last_line: float
    is_in_loop: bool = False


_shown: ContextVar[_ShownPhase | None] = ContextVar("shown", default=None)


def tracked(parts: Iterable[T], total: int) -> Iterator[T]:
    """The parts of a loop. Within a phase that is shown, the outermost loop says how far it is."""
    phase = _shown.get()
    if phase is None or phase.is_in_loop:
        yield from parts
        return
    phase.is_in_loop = True
    try:
        if _is_terminal():
            yield from tqdm(parts, phase.name, total, leave=False, unit="part", delay=BAR_SECONDS)
            return
        for done, part in enumerate(parts):
            if time.perf_counter() - phase.last_line > LINE_SECONDS:
                print(f"{phase.name}, part {done + 1:,} of {total:,}", file=sys.stderr, flush=True)
                phase.last_line = time.perf_counter()
            yield part
    finally:
        phase.is_in_loop = False


class Phases:
    """The seconds that each phase of a run takes. A terminal shows the phase's name while it lasts."""

    def __init__(self, show_progress: bool) -> None:
        self.show_progress = show_progress
        self.seconds: dict[str, float] = {}

    @contextlib.contextmanager
    def timed(self, name: str, has_own_bar: bool = False) -> Iterator[None]:
        """A phase may recur. One that lies within another is not counted for that too."""
        shows_name = self.show_progress and _is_terminal() and not has_own_bar
        started = self._uncounted_clock()
        outer = _shown.set(_ShownPhase(name, time.perf_counter()) if self.show_progress else None)
        try:
            with tqdm(desc=name, bar_format="{desc}…", leave=False, disable=not shows_name):
                yield
        finally:
            _shown.reset(outer)
        self.seconds[name] = self.seconds.get(name, 0.0) + self._uncounted_clock() - started

    def _uncounted_clock(self) -> float:
        return time.perf_counter() - sum(self.seconds.values())


class ProgressBar:
    def __init__(self, title: str, unit: str, total: int, done: int = 0, enabled: bool = True) -> None:
        self.title, self.unit, self.done = title, unit, done
        is_terminal = _is_terminal()
        self.prints_lines, self.last_printed = enabled and not is_terminal, 0
        self.bar = tqdm(
            total=total, initial=done, desc=title, unit=unit, disable=not (enabled and is_terminal), smoothing=0
        )
        self._print(f"{title}, from {unit} {done:,}" if done else title)

    def advance(self, count: int) -> None:
        self.done += count
        self.bar.update(count)

    def show(self, status: str) -> None:
        """Says beside the bar what is being done now. It prints no line."""
        self.bar.set_postfix_str(status)

    def report(self, total: int, status: str) -> None:
        """As a line, it is shown only if the work done has doubled since the last."""
        self.bar.total = total
        self.show(status)
        if self.done >= 2 * self.last_printed:
            self.last_printed = self.done
            self._print(f"{self.title}, {self.unit} {self.done:,}: {status}")

    def _print(self, line: str) -> None:
        if self.prints_lines:
            print(line, file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.bar.close()


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()
