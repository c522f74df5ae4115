"""Putting every host's times on the first host's clock.

Nobody leaves a collective before everyone has entered it. So each collective bounds the offset
between two members' clocks from both sides, whatever the network's delay.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rolemaker.profiling.call_log import Array

ROUNDS = 16  # at connecting; the quickest in each direction counts

Round = Mapping[int, tuple[float, float]]  # by rank, when it entered a collective and left it


class Clock(NamedTuple):
    """One host's, as compared with the first host's."""

    offset: float = 0.0
    error: float = 0.0  # the most by which ``offset`` can be wrong
    measured_at: float = 0.0
    drift: float = 0.0  # seconds for each second since

    def aligned(self, times: Array) -> Array:
        aligned: Array = times - self.offset - self.drift * (times - self.measured_at)
        return aligned


def measure(rounds: Sequence[Round], hosts: Sequence[int]) -> list[Clock]:
    """Each rank's clock. ``hosts`` has each rank's host, and every round has every rank."""
    clocks = {}
    for host, (low, high, at) in _bounds(rounds, hosts).items():
        clocks[host] = Clock((low + high) / 2, (high - low) / 2, at)
    return [clocks.get(host, Clock()) for host in hosts]


def with_drift(
    clocks: Sequence[Clock], rounds: Sequence[Round], hosts: Sequence[int]
) -> list[Clock]:
    """Clocks run at different rates. Correct each that the latest rounds show to have drifted."""
    corrected, bounds = list(clocks), _bounds(rounds, hosts)
    for rank, clock in enumerate(clocks):
        low, high, at = bounds.get(hosts[rank], (-math.inf, math.inf, 0.0))
        if at > clock.measured_at and not low - clock.error <= clock.offset <= high + clock.error:
            gained = (low + high) / 2 - clock.offset
            corrected[rank] = clock._replace(drift=gained / (at - clock.measured_at))
    return corrected


def _bounds(rounds: Iterable[Round], hosts: Sequence[int]) -> dict[int, tuple[float, float, float]]:
    """For each other host: the least and the greatest offset, and its time in the last round."""
    bounds: dict[int, tuple[float, float, float]] = {}
    for times in rounds:
        windows: dict[int, tuple[float, float]] = {}  # a host's last entry, and its first exit
        for rank, (entered, left) in times.items():
            last, first = windows.get(hosts[rank], (-math.inf, math.inf))
            windows[hosts[rank]] = max(last, entered), min(first, left)
        if reference := windows.pop(hosts[0], None):
            for host, (entered, left) in windows.items():
                low, high, at = bounds.get(host, (-math.inf, math.inf, -math.inf))
                low, high = max(low, entered - reference[1]), min(high, left - reference[0])
                bounds[host] = low, high, max(at, left)
    return bounds
