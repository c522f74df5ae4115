"""The rows of a sweep as a picture: time above and bandwidth below, for each call."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from rolemaker.bench import copy_limit, report, sizes
from rolemaker.bench.sweep import COPY, GLOO, OURS, RAW, Row

_MOST_COLUMNS = 4
_STYLES = {OURS: "C0o-", RAW: "C1s-", GLOO: "C2^-", COPY: "k:"}
_SPREAD = "min to max"


def draw(facts: Mapping[str, Any], rows: Sequence[Row]) -> Any:
    """A matplotlib figure."""
    from matplotlib.figure import Figure

    by_label: dict[str, list[Row]] = {}
    # A barrier has no size to plot against, so it is drawn only if there is nothing else.
    for row in [row for row in rows if row["bytes"]] or rows:
        by_label.setdefault(report.label(row), []).append(row)
    lines = math.ceil(len(by_label) / _MOST_COLUMNS)
    columns = math.ceil(len(by_label) / lines)
    figure = Figure(figsize=(max(7, 3.4 * columns), 0.9 + 4.8 * lines), layout="constrained")
    title = f"{facts['library']}, {facts['placement']}, {facts['transport']}, {facts['dtype']}"
    figure.suptitle(textwrap.fill(title, 35 * max(2, columns)), parse_math=False)
    grid = figure.add_gridspec(2 * lines, columns)
    for at, (label, own) in enumerate(by_label.items()):
        line, column = divmod(at, columns)
        times = figure.add_subplot(grid[2 * line, column])
        bandwidths = figure.add_subplot(grid[2 * line + 1, column], sharex=times)
        times.set_title(label, parse_math=False)
        own = sorted(own, key=lambda row: row["bytes"])
        _draw_series(times, bandwidths, own)
        _label_axes(times, bandwidths, own, is_first=column == 0)
    handles: dict[str, Any] = {}
    for axes in figure.axes:
        artists, labels = axes.get_legend_handles_labels()
        handles.update(zip(labels, artists, strict=True))
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=5, frameon=False)
    return figure


def _draw_series(times: Any, bandwidths: Any, rows: Sequence[Row]) -> None:
    for name, style in _STYLES.items():
        key = "time_us" if name == OURS else f"{name}_us"
        smallest = copy_limit.SHOWN_FROM if name == COPY else 0
        own = [row for row in rows if row[key] and row["bytes"] >= smallest]
        if not own:
            continue
        x = [max(1, row["bytes"]) for row in own]
        label = "copy limit" if name == COPY else name
        times.plot(x, [row[key] for row in own], style, label=label, markersize=3)
        if name != COPY:  # on a linear scale it would flatten the rest
            bandwidths.plot(x, _bus_bandwidths(own, key), style, markersize=3)
        if name == OURS:
            band = {"color": "C0", "alpha": 0.2, "linewidth": 0}
            ends = ("min_us", "max_us")
            times.fill_between(
                x, *([row[end] for row in own] for end in ends), label=_SPREAD, **band
            )
            bandwidths.fill_between(x, *(_bus_bandwidths(own, end) for end in ends), **band)


def _bus_bandwidths(rows: Sequence[Row], key: str) -> list[float]:
    return [row["busbw_gbs"] * row["time_us"] / row[key] for row in rows]


def _label_axes(times: Any, bandwidths: Any, rows: Sequence[Row], is_first: bool) -> None:
    times.set_xscale("log", base=2)
    times.set_yscale("log")
    times.tick_params(labelbottom=False)
    ticks = _ticks(max(1, rows[0]["bytes"]), max(1, rows[-1]["bytes"]))
    bandwidths.set_xticks(ticks, [sizes.name(tick) if rows[-1]["bytes"] else "" for tick in ticks])
    bandwidths.set_xticks([], minor=True)
    bandwidths.tick_params(axis="x", labelsize=8)
    bandwidths.set_ylim(bottom=0)
    for axes in (times, bandwidths):
        axes.grid(alpha=0.3)
    if is_first:
        times.set_ylabel("time, µs")
        bandwidths.set_ylabel("bus bandwidth, GB/s")


def _ticks(smallest: int, largest: int) -> list[int]:
    """At most five powers of two, or the ends of a range that holds fewer than two."""
    low, high = math.ceil(math.log2(smallest)), math.floor(math.log2(largest))
    if high <= low:
        return sorted({smallest, largest})
    step = math.ceil((high - low + 1) / 5)
    return [1 << power for power in range(low, high + 1) if power % step == 0]
