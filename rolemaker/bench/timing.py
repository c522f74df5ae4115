"""The one timing method."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from rolemaker.collectives.group import Group

BATCHES = 5
_MOST_CALLS = 2000  # in a batch


class Timing(NamedTuple):
    """In seconds for one call."""

    batches: list[float]  # for each batch, the mean on its slowest member
    by_member: list[float]  # means over all batches
    median: float  # of single calls, on any member
    p99: float

    @property
    def typical(self) -> float:
        """What ratios are taken of."""
        return float(np.median(self.batches))


def interleaved(
    group: Group, calls: Mapping[str, Callable[[], object]], seconds: float
) -> dict[str, Timing]:
    """Time each of ``calls`` for about ``seconds``, in batches that take turns, so that all meet
    the same noise. A warm-up decides the length of a batch. Every member must call this."""
    counts = {}
    for name, call in calls.items():
        call()
        each = group.all_reduce(float(_batch(group, call, 2).min()), "max")
        counts[name] = max(1, min(_MOST_CALLS, int(seconds / BATCHES / max(each, 1e-7))))
    samples: dict[str, list[np.ndarray]] = {name: [] for name in calls}
    for _ in range(BATCHES):
        for name, call in calls.items():
            samples[name].append(_batch(group, call, counts[name]))
    timings = {}
    for name, own in samples.items():
        every = np.array(group.all_gather(np.array(own)))  # by member, batch and call
        batches, by_member = every.mean(axis=2).max(axis=0), every.mean(axis=(1, 2))
        median, p99 = np.percentile(every, [50, 99]).tolist()
        timings[name] = Timing(batches.tolist(), by_member.tolist(), median, p99)
    return timings


def _batch(group: Group, call: Callable[[], object], count: int) -> np.ndarray:
    clock = time.perf_counter
    group.barrier()
    moments = [clock()]
    for _ in range(count):
        call()
        moments.append(clock())
    return np.diff(moments)
