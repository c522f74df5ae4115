"""The rows of a sweep as a table, as JSON and as CSV."""

import csv
import io
import itertools
import json
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from rolemaker.bench import copy_limit
from rolemaker.bench.sweep import Row

WIDTH = 100
# Each column's key, title and width.
_COLUMNS = (
    ("bytes", "bytes", 10),
    *((f"{key}_us", key, 8) for key in ("time", "min", "max", "median", "p99")),
    ("algbw_gbs", "algbw", 7),
    ("busbw_gbs", "busbw", 7),
    ("wrong", "wrong", 6),
    ("mpi4py_us", "mpi4py", 8),
    ("mpi4py_ratio", "x", 7),
    ("gloo_ratio", "gloo x", 7),
    ("copy_us", "limit", 8),
)
_LEGEND = """\
Times are in µs, and bandwidths in GB/s. bytes is the size of a rank's input.
time is the slowest rank's mean in the median batch. min and max are over all ranks and batches.
median and p99 are over single calls. x is a baseline's time divided by ours: above 1, we win.
limit is the time to write the results at the best rate that these cores can copy."""


def header(facts: Mapping[str, Any]) -> str:
    lines = []
    for name, value in facts.items():
        if value is not None:
            text = f"{name + ':':16}{word(value)}"
            lines += textwrap.wrap(text, WIDTH - 2, subsequent_indent=" " * 16)
    return "\n".join(f"# {line}" for line in lines + _LEGEND.splitlines())


def word(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value is None else str(value)


def label(row: Row) -> str:
    """The title of a row's block in the table: its call and its subgroup."""
    return ", ".join(filter(None, (row["collective"], row.get("subgroup"))))


class Table:
    """One block for each call and subgroup. The first subgroup's lines come as they are measured,
    and the others' once the call is done."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._blocks: dict[str, list[str]] = {}  # lines that are still to be shown

    def add(self, rows: Sequence[Row], is_last: bool) -> str:
        """Add each subgroup's row for one size, and return the text to print now. ``is_last`` says
        that this is the call's last size."""
        self.rows += rows
        titles = "".join(title.rjust(width) for _, title, width in _COLUMNS)
        for row in rows:
            self._blocks.setdefault(label(row), ["", f"# {label(row)}", titles]).append(line(row))
        shown, self._blocks[label(rows[0])] = self._blocks[label(rows[0])], []
        if is_last:
            shown += itertools.chain(*self._blocks.values())
            self._blocks.clear()
        return "\n".join(shown)


def line(row: Row) -> str:
    if row["bytes"] < copy_limit.SHOWN_FROM:
        row = row | {"copy_us": None}
    return "".join(cell(row[key], width) for key, _, width in _COLUMNS)


def cell(value: float | None, width: int) -> str:
    """A number, right-aligned in ``width`` columns. In a narrow column, one that would touch its
    neighbour is written with an exponent."""
    if value is None:
        return "-".rjust(width)
    text = str(value) if isinstance(value, int) else f"{value:.{2 if value < 100 else 0}f}"
    if len(text) >= width and width < 10:
        text = f"{value:.0e}"
    return text.rjust(width)


def as_json(facts: Mapping[str, Any], rows: Sequence[Row]) -> str:
    return json.dumps({**facts, "rows": rows}, indent=1) + "\n"


def as_csv(facts: Mapping[str, Any], rows: Sequence[Row]) -> str:
    """CSV has no comments, so the run's facts are repeated as further columns of every row."""
    text = io.StringIO()
    writer = csv.DictWriter(text, [*rows[0], *facts], lineterminator="\n")
    writer.writeheader()
    writer.writerows(
        {key: _inert(value) for key, value in (row | {**facts}).items()} for row in rows
    )
    return text.getvalue()


def _inert(value: object) -> object:
    """Text that a spreadsheet will not run as a formula, and that stays in its row."""
    if not isinstance(value, str):
        return value
    text = " ".join(value.splitlines())
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
