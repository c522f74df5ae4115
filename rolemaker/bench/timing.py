"""How the benchmarks time a call: in batches, taking turns with its baselines."""

import time
import timeit
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rolemaker.collectives.buffers import Array
from rolemaker.collectives.group import Group

BATCHES = 5  # odd, so that the median is a batch that really ran
_MOST_SINGLE_CALLS = 2000
_LONGEST_PAUSE = 0.05  # seconds for which the scheduler may well pause a process


class Statement(NamedTuple):
    """Code for ``timeit`` to put straight into its loop. Wrapping a call in a function would add
    a good part of what the fastest ones take."""

    code: str
    names: Mapping[str, Any]


class Timing(NamedTuple):
    """The measured times of a statement, in seconds per call."""

    means: Array  # by member and batch
    iterations: int  # in each batch

    @property
    def typical(self) -> float:
        """The slowest member's mean in the median batch. Ratios are taken of this."""
        return float(np.median(self.means.max(axis=0)))

    @property
    def spread(self) -> float:
        """The batches' interquartile range, as a share of ``typical``."""
        low, high = np.percentile(self.means.max(axis=0), [25, 75])
        return float(high - low) / self.typical


def interleaved(
    group: Group,
    calls: Mapping[str, Statement | Callable[[], object]],
    seconds: float,
    iterations: int | None = None,
    warmup: int = 3,
    everyone: Group | None = None,
) -> dict[str, Timing]:
    """Time each of ``calls`` in batches that take turns, so that all meet the same noise.

    A batch has ``iterations`` calls, or else as many as make all batches last ``seconds``. Every
    member must call this. If several groups are timed at once, ``everyone`` holds all their
    members, who then start each batch together.
    """
    timers, counts = {name: _timer(call) for name, call in calls.items()}, {}
    for name, timer in timers.items():
        timer.timeit(warmup)
        counts[name] = iterations or _calls_lasting(group, timer, seconds / BATCHES)
    means = np.empty((len(calls), BATCHES))
    for batch in range(BATCHES):
        for at, (name, timer) in enumerate(timers.items()):
            _line_up(everyone or group)
            means[at, batch] = timer.timeit(counts[name]) / counts[name]
    every = np.array(group.all_gather(means))
    return {name: Timing(every[:, at], counts[name]) for at, name in enumerate(calls)}


def single_calls(group: Group, call: Statement, count: int, everyone: Group | None = None) -> Array:
    """Time single calls: seconds, by member and call. Each includes one reading of the clock."""
    moments: list[float] = []
    names = {**call.names, "note": moments.append, "clock": time.perf_counter}
    timer = timeit.Timer(f"{call.code}\nnote(clock())", "note(clock())", globals=names)
    _line_up(everyone or group)
    timer.timeit(min(count, _MOST_SINGLE_CALLS))
    return np.array(group.all_gather(np.diff(moments)))


def _timer(call: Statement | Callable[[], object]) -> timeit.Timer:
    if isinstance(call, Statement):
        return timeit.Timer(call.code, globals=dict(call.names))
    return timeit.Timer(call)


def _line_up(group: Group) -> None:
    group.barrier()
    group.barrier()  # a member that slept in the first barrier is late to leave it


def _calls_lasting(group: Group, timer: timeit.Timer, seconds: float) -> int:
    def trial(count: int) -> float:
        _line_up(group)
        return group.all_reduce(timer.timeit(count), "max")

    count = 1
    while True:
        took = trial(count)
        if seconds / 8 <= took < _LONGEST_PAUSE:  # a member may just have been descheduled
            took = min(took, trial(count))
        if took >= seconds / 8:
            return max(1, round(count * seconds / took))
        count *= 4
