"""The results as they are printed in a terminal."""

import itertools
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ..columns import aligned
from .cases import OURS
from .memory import TOO_LARGE
from .tables import best_rival, op_cells, short, size_of, step_cells

WIDTH = 110
TEXT_COLUMNS = ("op", "size", "dtype", "pass", "best rival")
LEGEND = (
    "A speed-up below 1 means that the rival is faster. Roofline is the share of this machine's limit that we reach. "
    "MiB is the peak memory beyond inputs, outputs and gradients."
)
GPU_LEGEND = "Busy counts only the GPU's kernels, without Python's time, and has its own best rival."


def format_ops(rows: list[dict[str, Any]], compiled: bool) -> str:
    """One table, and notes on how to read it and on the rivals that did not run."""
    notes = [LEGEND, *[GPU_LEGEND] * bool(rows[0]["busy_ms"]), *_absences(rows), *_on_compiling(rows, compiled)]
    return "\n".join([*_table(list(map(_cells, rows))), "", *(textwrap.fill(note, WIDTH) for note in notes)])


def format_step(row: dict[str, Any]) -> str:
    """A step's figures are too wide for one line, so each gets its own."""
    cells = step_cells(row)
    title = f"{cells.pop('model')} on {cells.pop('data')}"
    lines = [{"training step": name, title: cell} for name, cell in cells.items()]
    return "\n".join(aligned(lines, left=lines[0]))


def _cells(row: dict[str, Any]) -> dict[str, str]:
    published, rival = op_cells(row), best_rival(row)
    return {
        "op": row["op"],
        "size": size_of(row),
        "dtype": row["dtype"],
        "pass": "fwd+bwd" if row["backward"] else "forward",
        "our ms": published["ms"],
        "best rival": rival[0] if rival else "none ran",
        "its ms": short(row["ms"][rival[0]]) if rival else "–",
        "speed-up": published["speed-up"],
        **({"busy ms": published["busy ms"], "busy gain": published["busy speed-up"]} if row["busy_ms"] else {}),
        "roofline": published["roofline"],
        "our MiB": f"{row['extra_mib'][OURS]:,.1f}",
        "its MiB": f"{row['extra_mib'][rival[0]]:,.1f}" if rival else "–",
    }


def _table(rows: list[dict[str, str]]) -> list[str]:
    """If the lines would be too wide, each op and size stands as a heading above its rows."""
    lines = aligned(rows, TEXT_COLUMNS)
    if max(map(len, lines)) <= WIDTH:
        return lines
    headings = [f"{row.pop('op')} {row.pop('size')}" for row in rows]
    titles, *body = (f"  {line}" for line in aligned(rows, TEXT_COLUMNS))
    lines = ["op and size", titles]
    for heading, group in itertools.groupby(zip(headings, body, strict=True), key=lambda pair: pair[0]):
        lines += [heading, *(line for _, line in group)]
    return lines


def _absences(rows: list[dict[str, Any]]) -> Iterator[str]:
    """A sentence for each rival and reason. It names the sizes only where they are the reason."""
    places = defaultdict(list)
    for row in rows:
        for name, reason in row["absent"].items():
            case = f"{row['op']} {size_of(row)}" if reason == TOO_LARGE else row["op"]
            places[name, reason].append(f"{case} in {row['dtype']}")
    for (name, reason), cases in places.items():
        yield f"The rival {name!r} is absent from rows of {', '.join(dict.fromkeys(cases))}: {reason.rstrip('.')}."


def _on_compiling(rows: list[dict[str, Any]], compiled: bool) -> Iterator[str]:
    ops = {row["op"] for row in rows}
    if not compiled and ops != {"propagate"}:
        yield "torch.compile was not among the rivals. Add --compile to race it at these sizes, or at your own --size."
    if "propagate" in ops:
        yield "torch.compile is never among propagate's rivals, because it takes no sparse tensors."
