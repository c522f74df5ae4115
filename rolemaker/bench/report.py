"""The rows of a sweep as a table, as files and as a plot."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

from rolemaker.bench.cases import COPY, GLOO, OURS, RAW
from rolemaker.bench.sweep import Row

# Each column's key, title and width.
_COLUMNS = (
    ("bytes", "bytes", 10),
    *((f"{key}_us", key, 9) for key in ("time", "min", "mean", "max", "median", "p99")),
    ("algbw_gbs", "algbw", 7),
    ("busbw_gbs", "busbw", 7),
    ("wrong", "wrong", 6),
    *(
        each
        for key in (RAW, COPY, GLOO)
        for each in ((f"{key}_us", key, 10), (f"{key}_ratio", "x", 7))
    ),
)


def header(facts: Mapping[str, Any]) -> str:
    shown = {**facts, "oversubscribed": "yes" if facts["oversubscribed"] else "no"}
    lines = [f"{name + ':':16}{value}" for name, value in shown.items()]
    lines += [
        "Times are in µs, and bandwidths in GB/s. bytes is what each rank passes.",
        "time is the slowest rank's in a typical batch; min, mean and max are over ranks;",
        "median and p99 are over single calls. x is a baseline's time divided by ours.",
    ]
    return "\n".join(f"# {line}" for line in lines)


def titles(collective: str) -> str:
    return f"\n# {collective}\n" + "".join(title.rjust(width) for _, title, width in _COLUMNS)


def line(row: Row) -> str:
    def cell(value: float | None) -> str:
        if value is None:
            return "-"
        return str(value) if isinstance(value, int) else f"{value:.{2 if value < 100 else 0}f}"

    return "".join(f" {cell(row[key])}".rjust(width) for key, _, width in _COLUMNS)


def as_json(facts: Mapping[str, Any], rows: Sequence[Row]) -> str:
    return json.dumps({**facts, "rows": rows}, indent=1) + "\n"


def as_csv(facts: Mapping[str, Any], rows: Sequence[Row]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def plot(facts: Mapping[str, Any], rows: Sequence[Row], path: str) -> None:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(row["collective"] for row in rows))
    names = [name for name in names if name != "barrier"] or names
    figure = Figure(figsize=(1 + 3 * len(names), 3.6), layout="constrained")
    figure.suptitle(f"{facts['library']}, {facts['placement']}")
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    for axes, name in zip(panels, names, strict=True):
        for colour, label in enumerate((OURS, RAW, COPY, GLOO)):
            key = "time_us" if label == OURS else f"{label}_us"
            own = [(max(1, r["bytes"]), r[key]) for r in rows if r["collective"] == name and r[key]]
            if own:
                style = f"C{colour}" + (":" if label == COPY else "o-")
                axes.loglog(*zip(*own, strict=True), style, label=label, markersize=3)
        axes.set(title=name, xlabel="bytes from each rank")
    panels[0].set_ylabel("µs (lower is better)")
    panels[0].legend()
    figure.savefig(path)
