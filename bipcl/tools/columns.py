"""Aligns a table for the terminal."""

from collections.abc import Container, Mapping, Sequence


def aligned(rows: Sequence[Mapping[str, str]], left: Container[str]) -> list[str]:
    """A line of titles, then a line for each row. The columns that `left` does not name are aligned to the right."""
    lines = [{title: title for title in rows[0]}, *rows]
    widths = {title: max(len(line[title]) for line in lines) for title in rows[0]}

    def padded(title: str, cell: str) -> str:
        return cell.ljust(widths[title]) if title in left else cell.rjust(widths[title])

    return ["  ".join(padded(title, cell) for title, cell in line.items()).rstrip() for line in lines]
