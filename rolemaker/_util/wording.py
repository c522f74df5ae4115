"""Writing lists, counts and tables that stay short."""

import re
from collections.abc import Iterable

MOST_LISTED = 12


def listed(items: Iterable[str]) -> str:
    """Join with commas, cutting a long list short."""
    items = list(items)
    extra = len(items) - MOST_LISTED
    return ", ".join(items[:MOST_LISTED]) + (f" and {extra} more" if extra > 0 else "")


def folded(numbers: Iterable[int]) -> str:
    """Numbers in order, with runs of three or more written as ranges: ``0-61, 63``."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    parts: list[str] = []
    for run in runs:
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    return listed(parts)


def counted(noun: str, count: int) -> str:
    """``1 worker``, ``2 workers``."""
    return f"{count} {plural(noun, count)}"


def plural(noun: str, count: int = 2) -> str:
    return noun if count == 1 or noun.endswith("s") else noun + "s"


def table(rows: Iterable[Iterable[str]], indent: str = "  ", right_from: int | None = None) -> str:
    """Rows with their columns aligned: to the left, or from column ``right_from`` on, the right."""
    cells = [list(row) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    left = len(widths) if right_from is None else right_from
    formats = [f"{'<' if at < left else '>'}{width}" for at, width in enumerate(widths)]
    lines = ("  ".join(map(format, row, formats)) for row in cells)
    return "\n".join(indent + line.rstrip() for line in lines)


def without_secrets(url: str) -> str:
    """A URL that is fit to print: no user, password or options."""
    return re.sub(r"^(.*?://)?.*@", r"\1", url).partition("?")[0]
