"""Two sweeps side by side, from their JSON files."""

import json
import math
import statistics
import textwrap
from pathlib import Path
from typing import Any

from rolemaker._util.wording import counted
from rolemaker.bench import report
from rolemaker.bench.sweep import Row
from rolemaker.errors import ConfigError

_LEAST_CHANGE = 0.05
_TITLES = ("bytes", "a, µs", "b, µs", "a / b")


def load(path: str) -> dict[str, Any]:
    """The facts and rows in a file from ``--json``, of this release or an earlier one."""
    fix = "Name a file that 'rolemaker bench --json FILE' wrote."
    try:
        sweep = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise ConfigError(f"{path} cannot be read ({error.strerror}). {fix}") from None
    except ValueError as error:
        raise ConfigError(f"{path} is not JSON ({error}). {fix}") from None
    rows = sweep.get("rows") if isinstance(sweep, dict) else None
    if not (isinstance(rows, list) and rows and all(map(_is_row, rows))):
        raise ConfigError(f"{path} has no valid rows of times. {fix}")
    return dict(sweep)


def _is_row(row: Any) -> bool:
    match row:
        case {"collective": str(), "bytes": int(), "time_us": int() | float() as time}:
            return (
                0 < time < math.inf
                and isinstance(row.get("spread", 0), int | float)
                and isinstance(row.get("subgroup"), str | None)
            )
    return False


def table(a: dict[str, Any], b: dict[str, Any]) -> str:
    before, after = (
        {(report.label(row), row["bytes"]): row for row in sweep["rows"]} for sweep in (a, b)
    )
    common = [key for key in before if key in after]
    if not common:
        raise ConfigError(
            "The two files have no call and size in common. Run both with the same --collectives, "
            "--sizes and --split."
        )
    lines, ratios, last_label = _differences(a, b), [], None
    for label, size in common:
        old, new = before[label, size], after[label, size]
        if label != last_label:
            lines += ["", f"# {label}", "".join(title.rjust(12) for title in _TITLES)]
        ratios.append(old["time_us"] / new["time_us"])
        cells = (report.cell(x, 12) for x in (size, old["time_us"], new["time_us"], ratios[-1]))
        lines.append(f"{''.join(cells)}  {_verdict(old, new)}".rstrip())
        last_label = label
    mean = statistics.geometric_mean(ratios)
    speed = f"{mean:.2f} times as fast" if mean >= 1 else f"{1 / mean:.2f} times as slow"
    lines += ["", f"# b is {speed} as a (geometric mean of {len(ratios)})."]
    if noisy := [name for name, sweep in (("a", a), ("b", b)) if sweep.get("noise")]:
        lines.append(
            f"# The times of {' and '.join(noisy)} were noisy, so measure again to be sure."
        )
    for name, rows in (("a", before), ("b", after)):
        if extra := len(rows) - len(common):
            lines.append(f"# Left out: {counted('row', extra)} that only {name} has.")
    return "\n".join(lines)


def _differences(a: dict[str, Any], b: dict[str, Any]) -> list[str]:
    """The facts in which the runs differ, and any warning that either has."""
    lines = []
    for fact in {**a, **b}:
        is_different = fact in a and fact in b and a[fact] != b[fact]
        if fact != "rows" and (is_different or (fact == "noise" and (a.get(fact) or b.get(fact)))):
            for title, name, sweep in ((f"{fact}:", "a", a), ("", "b", b)):
                text = f"{title:16}{name}: {report.word(sweep.get(fact))}"
                lines += textwrap.wrap(text, report.WIDTH - 2, subsequent_indent=" " * 19)
    return [f"# {line}" for line in lines]


def _verdict(old: Row, new: Row) -> str:
    if wrong := [name for name, row in (("a", old), ("b", new)) if row.get("wrong")]:
        return f"wrong values in {' and '.join(wrong)}"
    margin = 1 + max(_LEAST_CHANGE, old.get("spread", 0) + new.get("spread", 0))
    if new["time_us"] > old["time_us"] * margin:
        return "b is slower"
    return "b is faster" if old["time_us"] > new["time_us"] * margin else ""
