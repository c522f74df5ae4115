"""A trace as a picture: a row for each process, with its spans above and its calls below."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rolemaker.errors import ConfigError
from rolemaker.profiling.record import SPANS

_WAITING, _MOVING = "waiting for others", "moving data, or serving"
_COLOURS = {_WAITING: "#d1495b", _MOVING: "#1d3557"}
_SPAN_COLOURS = ("#8ecae6", "#95d5b2", "#ffd166", "#cdb4db", "#f4a261", "#b5c99a")
_OTHER_SPANS = "other spans"
_PIXELS = 1100  # across. Bars that fall within one are mixed, so a long trace shows true shares.
_MOST_LABELS = 48

Event = Mapping[str, Any]


def save(path: Path, events: Sequence[Event], between: Sequence[float] | None) -> None:
    try:
        figure = draw(events, between)
        figure.savefig(path, dpi=130)
    except ImportError:
        raise ConfigError("--plot needs matplotlib: pip install matplotlib") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"The picture cannot be written to {path}: {error}.") from None
    except (LookupError, TypeError):
        raise ConfigError("The trace has been changed, so it cannot be drawn.") from None


def draw(events: Sequence[Event], between: Sequence[float] | None) -> Any:
    """A matplotlib figure. ``between`` is in seconds."""
    from matplotlib.colors import to_rgb
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    calls = [event for event in events if event["ph"] == "X"]
    names = {
        e["pid"]: e["args"]["name"]
        for e in events
        if e["name"] == "process_name" and e["ph"] == "M"
    }
    first = min((event["ts"] for event in calls), default=0) / 1e6
    last = max((event["ts"] + event["dur"] for event in calls), default=1) / 1e6
    start, stop = between or (first, last)
    if not -np.inf < start < stop < np.inf:
        raise ConfigError(f"--between is {start:g} {stop:g}. Give a start, then a later stop.")
    colours = _span_colours(calls) | _COLOURS
    edges, rows = (
        np.linspace(start, stop, _PIXELS + 1),
        dict(zip(names, range(len(names)), strict=True)),
    )
    # Each process has three lines of pixels for spans, three for calls, and two for a gap.
    image, bars = np.ones((8 * len(names), _PIXELS, 3)), _bars(calls, colours)
    for (pid, label), intervals in sorted(
        bars.items(), key=lambda bar: list(colours).index(bar[0][1])
    ):
        top = 8 * rows[pid] + (4 if label in _COLOURS else 1)
        band, share = image[top : top + 3], _covered(np.array(intervals), edges)[:, None]
        # Waiting and moving share their pixels, while an inner span covers an outer one.
        band += share * (np.array(to_rgb(colours[label])) - (1 if label in _COLOURS else band))
    figure = Figure(figsize=(10, min(1.4 + 0.5 * len(names), 16)), layout="constrained")
    axes = figure.add_subplot()
    extent = start, stop, len(names) - 0.5, -0.5
    axes.imshow(image.clip(0, 1), aspect="auto", extent=extent, interpolation="nearest")
    step = -(-len(names) // _MOST_LABELS)
    axes.set_yticks(range(0, len(names), step), list(names.values())[::step], parse_math=False)
    axes.set_xlabel("seconds from connecting")
    patches = [Patch(color=colour) for colour in colours.values()]
    legend = figure.legend(patches, colours, loc="outside lower center", ncols=5, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _span_colours(calls: Sequence[Event]) -> dict[str, str]:
    """The longest first, so that inner spans are drawn over outer ones."""
    times = Counter[str]()
    for event in calls:
        if event["cat"] == SPANS:
            times[_span_label(event)] += event["dur"]
    labels = [label for label, _ in times.most_common(len(_SPAN_COLOURS))]
    rest = {_OTHER_SPANS: "#cccccc"} if len(times) > len(labels) else {}
    return rest | dict(zip(labels, _SPAN_COLOURS, strict=False))


def _span_label(event: Event) -> str:
    return f"span {event['name'][:30]!r}"


def _bars(
    calls: Sequence[Event], colours: Mapping[str, str]
) -> dict[tuple[int, str], list[tuple[float, float]]]:
    """By process and label, in seconds. A call's wait is drawn at its start."""
    bars: dict[tuple[int, str], list[tuple[float, float]]] = {}
    for event in calls:
        start, stop = event["ts"] / 1e6, (event["ts"] + event["dur"]) / 1e6
        if event["cat"] == SPANS:
            label = _span_label(event) if _span_label(event) in colours else _OTHER_SPANS
            parts = {label: (start, stop)}
        elif event["args"].get("background"):
            continue  # only a wait for it holds the process up
        else:
            middle = min(stop, start + event["args"].get("waited_us", event["dur"]) / 1e6)
            parts = {_WAITING: (start, middle), _MOVING: (middle, stop)}
        for label, interval in parts.items():
            bars.setdefault((event["pid"], label), []).append(interval)
    return bars


def _covered(intervals: Any, edges: Any) -> Any:
    """The share of each pixel that lies within the intervals."""

    def time_since(moments: Any) -> Any:
        """For each edge, the sum of the times since the moments before it."""
        moments = np.sort(moments)
        before = np.searchsorted(moments, edges)
        return before * edges - np.concatenate(([0], moments.cumsum()))[before]

    inside = time_since(intervals[:, 0]) - time_since(intervals[:, 1])
    return (np.diff(inside) / np.diff(edges)).clip(0, 1)
