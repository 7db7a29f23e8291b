"""Shows how far some work is: a bar on a terminal, and a few lines anywhere else."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Self

from tqdm import tqdm


class Phases:
    """The seconds that each phase of a run takes. A terminal shows the phase's name while it lasts."""

    def __init__(self, show_progress: bool) -> None:
        self.show_progress = show_progress
        self.seconds: dict[str, float] = {}

    @contextlib.contextmanager
    def timed(self, name: str, has_own_bar: bool = False) -> Iterator[None]:
        """A phase may recur. One that lies within another is not counted for that too."""
        is_shown = self.show_progress and _is_terminal() and not has_own_bar
        started = self._uncounted_clock()
        with tqdm(desc=name, bar_format="{desc}…", leave=False, disable=not is_shown):
            yield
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
