"""Measuring a case, to give one row of the report."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rolemaker.bench import cases, gloo, point_to_point, timing
from rolemaker.bench.options import POINT_TO_POINT, Options
from rolemaker.collectives.group import Group

Row = dict[str, Any]
OURS, RAW, COPY, GLOO = "rolemaker", "mpi4py", "copy", "gloo"


def points(names: Sequence[str], sizes: Sequence[int]) -> list[tuple[str, int]]:
    return [(name, size) for name in names for size in ([0] if name == "barrier" else sizes)]


class Sweep(NamedTuple):
    group: Group
    options: Options
    everyone: Group | None = None  # the members of all the groups that are measured at once
    dist: Any = None  # ``torch.distributed``, started over the group
    copy_rate: float | None = None

    def measure(self, name: str, size: int) -> Row:
        """Time one call at one size. Every member must call this.

        The row's times are in microseconds, and its bandwidths in GB/s.
        """
        if name not in POINT_TO_POINT:
            return self.row(name, cases.make_case(self.group, name, size, self.options))
        case = point_to_point.make_case(self.group, name, size, self.options)
        color, row = point_to_point.takes_part(self.group) or None, {}
        with contextlib.ExitStack() as stack:
            # The other members sleep in the broadcast, which leaves the cores to each pair.
            pair, pairs = (
                each and stack.enter_context(each)
                for each in (self.group.split(color), self.everyone and self.everyone.split(color))
            )
            if pair:
                row = self._replace(group=pair, everyone=pairs).row(name, case)
            return self.group.broadcast(row)

    def row(self, name: str, case: cases.Case) -> Row:
        """Measure a case that every member takes part in."""
        group, options = self.group, self.options
        raws = {f"{RAW} {at}": call for at, call in enumerate(case.raw)}
        calls = {OURS: case.ours, **raws}
        if self.dist and (call := gloo.statement(self.dist, name, case.size, options)):
            calls[GLOO] = call
        timings = timing.interleaved(
            group, calls, options.seconds, options.iterations, options.warmup, self.everyone
        )
        ours, scale = timings[OURS], 1e6 / case.messages
        time, median, p99 = ours.typical * scale, None, None
        if options.percentiles:
            count = ours.iterations * timing.BATCHES
            singles = timing.single_calls(group, case.ours, count, self.everyone)
            median, p99 = np.percentile(singles * scale, [50, 99]).tolist()
        bandwidth = case.algorithm_bytes / time / 1e3
        row: Row = {
            "collective": name,
            "ranks": group.size,
            "bytes": case.size,
            "time_us": time,
            "min_us": float(ours.means.min()) * scale,
            "mean_us": float(ours.means.mean()) * scale,
            "max_us": float(ours.means.max()) * scale,
            "median_us": median,
            "p99_us": p99,
            "algbw_gbs": bandwidth,
            "busbw_gbs": bandwidth * case.bus_factor,
            "wrong": group.all_reduce(case.count_wrong()),
        }
        baselines = {
            RAW: min((timings[key].typical * scale for key in raws), default=None),
            COPY: self._copy_limit(case),
            GLOO: timings[GLOO].typical * scale if GLOO in timings else None,
        }
        for baseline, theirs in baselines.items():
            row |= {f"{baseline}_us": theirs, f"{baseline}_ratio": theirs and theirs / time}
        return row | {"iterations": ours.iterations, "spread": ours.spread}

    def _copy_limit(self, case: cases.Case) -> float | None:
        is_idle = self.group.size == 1 and self.options.out == "in-place"
        if is_idle or not (self.copy_rate and case.written_bytes):
            return None
        return case.written_bytes / self.copy_rate * 1e6
