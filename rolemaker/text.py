"""Reading values as people type them, and writing lists that stay short."""

import re
from collections.abc import Iterable

MOST_LISTED = 12
_PRIME = 0x6A09E667F3BCC91D


def clean(value: str) -> str:
    """Drop what editors and env files leave around a value: spaces, CR, a BOM, quotes."""
    value = value.lstrip("\ufeff").strip()
    if len(value) >= 2 and value[0] == value[-1] and value[0] in "'\"":
        value = value[1:-1].strip()
    return value


def split_list(value: str) -> list[str]:
    """The items of a list separated by commas or line ends, without the empty ones."""
    items = (clean(item) for line in clean(value).splitlines() for item in line.split(","))
    return [item for item in items if item]


def is_count(value: str) -> bool:
    """Whether ``value`` spells a whole number of a sane length."""
    return value.isascii() and value.isdigit() and len(value) < 19


def listed(items: Iterable[str]) -> str:
    """Join with commas, cutting a long list short."""
    items = list(items)
    extra = len(items) - MOST_LISTED
    return ", ".join(items[:MOST_LISTED]) + (f" and {extra} more" if extra > 0 else "")


def folded(numbers: Iterable[int]) -> str:
    """``0-61, 63``: sorted, with runs of three or more folded."""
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


def table(rows: Iterable[Iterable[str]], indent: str = "  ") -> str:
    """Rows with their columns aligned."""
    cells = [list(row) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)) for row in cells)
    return "\n".join(indent + line.rstrip() for line in lines)


def without_secrets(url: str) -> str:
    """A URL that is fit to print: no user, password or options."""
    return re.sub(r"(?<=://).*@", "", url).partition("?")[0]


def digest(value: object) -> int:
    """63 bits that stand for a value's repr. It tells slips apart, and need not resist attack,
    so a remainder does what hashlib would, without the time that importing it takes."""
    return int.from_bytes(ascii(value).encode(), "big") % _PRIME
