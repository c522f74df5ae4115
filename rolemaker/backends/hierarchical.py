"""Collectives over several hosts: shared memory within each, and MPI between their leaders.

A large payload passes in windows through three blocks. While one window is between the hosts, the
members fill the next and empty the one before.
"""

import functools
import itertools
import marshal
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rolemaker.backends import reducing, scanning, tuning
from rolemaker.backends.arrival import DISAGREED, Arrival
from rolemaker.backends.base import (
    Array,
    Member,
    Move,
    ReduceKernel,
    Rule,
    Shares,
    as_bytes,
    share_bounds,
)
from rolemaker.backends.executor import open_executor
from rolemaker.backends.mpi import MpiBackend
from rolemaker.backends.nonblocking import Incomplete, Nonblocking, Step
from rolemaker.backends.schedule import OUT, SYNCHRONIZE, Schedule, Span, X, schedule
from rolemaker.backends.segment import Segment
from rolemaker.backends.shm_reductions import Reducer
from rolemaker.transport.wire import Bytes

_BLOCKS = 3
SPARE_BYTES = _BLOCKS * tuning.BLOCK_BYTES + (1 << 20)  # and room for the records of a check-in


class _Window(NamedTuple):
    start: int
    stop: int
    host: int | None  # the only one that needs these totals


class HierarchicalBackend:
    name = "shm+mpi"

    def __init__(
        self,
        member: Member,
        hosts: Sequence[Sequence[int]],
        segment: Segment,
        direct: MpiBackend,
        bulk: Nonblocking | None,
    ) -> None:
        """``hosts`` lists ranks in the group. The first on each leads, and has ``bulk``."""
        self.record_bytes = segment.slot_bytes
        # Each of these bytes crosses the network once anyway, so a leader would only add copies.
        self.all_to_all = direct.all_to_all
        self._hosts, self._segment, self._direct = hosts, segment, direct
        self._host_of = {rank: at for at, host in enumerate(hosts) for rank in host}
        self._index = member.group.members.index(member.context.rank)
        by_host = list(itertools.chain(*hosts))
        self._places = sorted(range(len(by_host)), key=by_host.__getitem__)
        self._executor = open_executor(segment)
        self._synchronize = functools.partial(self._executor.execute, schedule(SYNCHRONIZE), ())
        *self._blocks, records = np.split(
            segment.spare, [tuning.BLOCK_BYTES * (1 + at) for at in range(_BLOCKS)]
        )
        self._records = records.data
        leaders = [member.group.members[host[0]] for host in hosts]
        self._arrival = Arrival(member, leaders) if bulk else None
        self._leaders = bulk

    def close(self) -> None:
        self._direct.close()
        if self._leaders:
            self._leaders.free()

    def barrier(self, fingerprint: int) -> bool:
        return self.check_in(fingerprint, b"") is not None

    def check_in(self, fingerprint: int, record: bytes) -> list[bytes] | None:
        local, records = self._executor.check_in(fingerprint, record), None
        if self._arrival:
            fingerprint = fingerprint if local else DISAGREED
            if gathered := self._arrival.check_in(fingerprint, marshal.dumps(local, 2)):
                by_host = list(itertools.chain(*map(marshal.loads, gathered)))
                records = [by_host[place] for place in self._places]
            data = marshal.dumps(records, 2)
            self._records[: len(data)] = data
        began = time.monotonic()
        self._synchronize()
        if self._arrival:
            return records
        self._segment.note_wait(began)  # the leader was waiting for the other hosts
        return marshal.loads(self._records)  # type: ignore[no-any-return]

    def all_gather(self, move: Move) -> None:
        leaders = self._leaders
        window = tuning.BLOCK_BYTES // sum(map(bool, move.lengths))
        step: Step | None = None
        to_empty: list[tuple[Bytes, Bytes]] = []
        for turn, passed in enumerate(range(0, move.longest + window, window)):
            block, places, totals, end = self._blocks[turn % _BLOCKS], {}, [], 0
            for host in self._hosts:
                start = end
                for rank in host:
                    length = max(0, min(window, move.lengths[rank] - passed))
                    places[rank], end = block[end : end + length], end + length
                totals.append(end - start)
            for _, data in move.sends:
                places[self._index][:] = data[passed : passed + window]
            if leaders and step:
                leaders.wait(step)
            self._synchronize()
            if leaders and end:
                step = leaders.start(leaders.all_gather(block[:end], totals))
            for into, data in to_empty:
                into[:] = data
            to_empty = [(into[passed : passed + window], places[at]) for at, _, into in move.reads]

    def prepare_reduction(self, rule: Rule, shape: tuple[int, ...], shares: Shares) -> ReduceKernel:
        size, start = math.prod(shape), reducing.own_start(shares, self._index)
        if size * rule.work.itemsize <= self.record_bytes:
            return reducing.in_records(self, rule, shape, start)
        leaders, windows = self._leaders, self._windows(size, rule.work.itemsize, shares)
        blocks = [block.view(rule.work) for block in self._blocks]

        @functools.cache
        def accumulation(length: int, dtype: np.dtype) -> Schedule:
            spans = Span(X, 0, dtype), Span(OUT, 0, rule.work)
            summing = rule._replace(op="sum") if rule.op == "mean" else rule
            return schedule(Reducer(self._segment, summing, length, None, *spans).accumulate())

        def kernel(fingerprint: int, x: Array, recvbuf: Array, divisor: float) -> bool:
            target = reducing.piecewise_target(x, recvbuf)
            if not self.barrier(fingerprint):
                return False
            source, result = reducing.plain(x).ravel(), target.ravel()

            def finish(window: _Window, totals: Array, incomplete: Incomplete | None) -> None:
                if incomplete:
                    self._finish_between_hosts(rule, window, totals, incomplete)
                self._synchronize()
                reducing.deliver_overlap(rule, totals, window.start, result, start, divisor)

            last = None
            with np.errstate(all="ignore"):  # an overflow that raised would strand the others
                for turn, window in enumerate(windows):
                    part = source[window.start : window.stop]
                    block = blocks[turn % _BLOCKS][: part.size]
                    self._executor.execute(accumulation(part.size, part.dtype), (part, block))
                    cuts = self._cuts(window)
                    incomplete = leaders.start_reduction(rule, block, cuts) if leaders else None
                    if last:
                        finish(*last)
                    last = window, block, incomplete
                if last:
                    finish(*last)
            if target is not recvbuf:
                recvbuf[...] = target
            return True

        return kernel

    def prepare_scan(self, rule: Rule, shape: tuple[int, ...], is_exclusive: bool) -> ReduceKernel:
        return scanning.prepare(self, len(self._places), self._index, rule, shape, is_exclusive)

    def _windows(self, size: int, itemsize: int, shares: Shares) -> list[_Window]:
        """Those of different hosts take turns, so that the links are busy both ways."""
        length, runs = tuning.BLOCK_BYTES // itemsize, list[_Window]()
        for host, run in itertools.groupby(shares or (), lambda share: self._host_of[share.member]):
            its = list(run)
            runs.append(_Window(its[0].start, its[-1].stop, host))
        if not runs or (len(runs) > 1 and size * itemsize < len(runs) * tuning.OWN_WINDOW_BYTES):
            runs = [_Window(0, size, None)]
        by_run = [
            [_Window(at, min(at + length, stop), host) for at in range(start, stop, length)]
            for start, stop, host in runs
        ]
        return list(filter(None, itertools.chain(*itertools.zip_longest(*by_run))))

    def _cuts(self, window: _Window) -> list[slice]:
        """What each host's leader combines. Of two hosts, one that needs it all takes it all."""
        length, count = window.stop - window.start, len(self._hosts)
        if count == 2 and window.host is not None:
            return [slice(0, length * (host == window.host)) for host in range(count)]
        return [slice(*share_bounds(length, count, host)) for host in range(count)]

    def _finish_between_hosts(
        self, rule: Rule, window: _Window, totals: Array, incomplete: Incomplete
    ) -> None:
        leaders = self._leaders
        assert leaders
        leaders.finish_reduction(rule, incomplete, incomplete.own)
        shares = dict(enumerate(as_bytes(totals[cut]) for cut in self._cuts(window)))
        if window.host is None:
            lengths = [share.size for share in shares.values()]
            leaders.run([leaders.all_gather(as_bytes(totals), lengths)])
        elif leaders.count > 2:
            own = shares.pop(leaders.index)
            is_needed_here = window.host == leaders.index
            sends, recvbufs = ({}, shares) if is_needed_here else ({window.host: own}, {})
            leaders.run([leaders.all_to_all(sends, recvbufs)])
