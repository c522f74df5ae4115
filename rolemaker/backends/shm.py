"""Collectives among the members of one host. A "local" group, of one, has a private segment."""

import functools
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rolemaker.backends import reducing, shm_moves
from rolemaker.backends.base import Array, Move, ReduceKernel, Rule, Shares
from rolemaker.backends.executor import Ending, Op, Planner, make_op, open_executor
from rolemaker.backends.schedule import (
    AREA,
    OUT,
    RESULTS,
    SYNCHRONIZE,
    Schedule,
    Span,
    Step,
    X,
    copy,
    named_dtype,
    schedule,
    short_name,
)
from rolemaker.backends.segment import Segment
from rolemaker.backends.shared_arrays import SharedArrays
from rolemaker.backends.shm_moves import Part, Traffic
from rolemaker.backends.shm_reductions import Reducer

_PLACES = struct.Struct("<qq4p")  # the places of a reduction's x and out, and out's dtype


class ShmBackend:
    """A backend that also makes ``Op``s: whole calls, which an executor runs from start to end."""

    def __init__(self, segment: Segment) -> None:
        self.name = "shm" if segment.count > 1 else "local"
        self.record_bytes = segment.slot_bytes
        self.executor = open_executor(segment)
        self.check_in = self.executor.check_in
        self.arrays = SharedArrays(segment.count, segment.index)
        self.pids = shm_moves.readable_pids(self.executor)
        self.give_up = segment.give_up
        self._segment = segment
        self._move_schedule = functools.lru_cache(64)(functools.partial(_move_schedule, segment))

    def close(self) -> None:
        """Nothing to do: the memory is freed with the last reference to it."""

    def barrier(self, fingerprint: int) -> bool:
        return self.check_in(fingerprint, b"") is not None

    def record_op(self, announcement: bytes, nbytes: int, plan: Planner) -> Op:
        """An op whose record is ``announcement``, followed by ``nbytes`` of x."""
        slot, fixed = self.record_of(self._segment.index), np.frombuffer(announcement, np.uint8)
        head = [
            copy(Span(fixed, 0), slot, fixed.size),
            copy(Span(X, 0), slot.at(fixed.size), nbytes),
        ]
        steps = [step for step in head if step.size]
        return make_op(steps, announcement, fixed.size + nbytes, plan)

    def record_of(self, member: int) -> Span:
        """Where ``member``'s record lies. Only a tail's first steps may read it."""
        return Span(AREA, member * self._segment.slot_stride)

    # Reducing

    def reduction_op(
        self,
        rule: Rule,
        size: int,
        shares: Shares,
        dtypes: tuple[np.dtype, np.dtype],
        places: tuple[int, int],
        ending: Ending,
    ) -> Op:
        """``dtypes`` and ``places`` are those of x, and of the array for what this member keeps."""
        out = Span(RESULTS if ending.results else OUT, 0, dtypes[1])
        reducer = Reducer(self._segment, rule, size, shares, Span(X, 0, dtypes[0]), out)
        staging, tail = reducer.through_blocks()

        def plan(_: bool) -> tuple[Sequence[Step], Ending]:
            records = self.executor.records()
            if all(records):
                return reducer.direct(*self._shared_spans(records, dtypes[0])), ending
            if any(records):  # members with shared arrays have not staged their input yet
                return [*(staging if places[0] else ()), *SYNCHRONIZE, *tail], ending
            return tail, ending

        if places[0]:
            return self.record_op(_PLACES.pack(*places, short_name(out.dtype).encode()), 0, plan)
        return make_op(staging, b"", 0, plan)

    def scan_op(
        self,
        rule: Rule,
        size: int,
        is_exclusive: bool,
        dtypes: tuple[np.dtype, np.dtype],
        ending: Ending,
    ) -> Op:
        out = Span(RESULTS if ending.results else OUT, 0, dtypes[1])
        reducer = Reducer(self._segment, rule, size, None, Span(X, 0, dtypes[0]), out)
        head, tail = reducer.scan(self._segment.index + (not is_exclusive))
        return make_op(head, b"", 0, lambda _: (tail, ending))

    def packed_reduction_op(
        self, rule: Rule, staging: Array, pack: list[Step], unpack: list[Step], ending: Ending
    ) -> Op:
        """An all-reduce of ``staging`` in place, between steps that fill and empty it."""
        span = Span(staging, 0, rule.work)
        head, tail = Reducer(self._segment, rule, staging.size, None, span, span).through_blocks()
        return make_op(pack + head, b"", 0, lambda _: (tail + unpack, ending))

    def _shared_spans(
        self, records: Sequence[bytes], dtype: np.dtype
    ) -> tuple[list[Span], list[Span | None]]:
        xs, outs, span_at = [], [], self.arrays.span_at
        for x, out, name in map(_PLACES.unpack, records):
            xs.append(span_at(x, dtype))
            outs.append(span_at(out, named_dtype(name.decode())) if out else None)
        return xs, outs

    def prepare_reduction(self, rule: Rule, shape: tuple[int, ...], shares: Shares) -> ReduceKernel:
        size = math.prod(shape)
        return self._kernel(
            lambda dtypes, places: self.reduction_op(rule, size, shares, dtypes, places, Ending())
        )

    def prepare_scan(self, rule: Rule, shape: tuple[int, ...], is_exclusive: bool) -> ReduceKernel:
        size = math.prod(shape)
        return self._kernel(
            lambda dtypes, _: self.scan_op(rule, size, is_exclusive, dtypes, Ending())
        )

    def _kernel(self, make: Callable[[Any, Any], Op]) -> ReduceKernel:
        """A kernel that runs ``make(dtypes, places)``; both pairs are for x and the result."""
        place_of, ops = self.arrays.place_of, dict[object, Op]()  # only the latest is kept

        def kernel(fingerprint: int, x: Array, recvbuf: Array, divisor: float) -> bool:
            x, target = reducing.plain(x), reducing.piecewise_target(x, recvbuf)
            key = (x.dtype, target.dtype), (place_of(x), place_of(target))
            if (op := ops.get(key)) is None:
                ops.clear()
                op = ops[key] = make(*key)
            if self.executor.call(op, fingerprint, x, target, None, divisor) is NotImplemented:
                return False
            if target is not recvbuf:
                recvbuf[...] = target
            return True

        return kernel

    # Moving

    def move_steps(self, traffic: Traffic) -> list[Step]:
        return shm_moves.through_blocks(self._segment, traffic)

    def all_gather(self, move: Move) -> None:
        self._move(move, is_for_all=True)

    def all_to_all(self, move: Move) -> None:
        self._move(move, is_for_all=False)

    def _move(self, move: Move, is_for_all: bool) -> None:
        sends = tuple((dest, data.size) for dest, data in move.sends)
        reads = tuple((source, offset, into.size) for source, offset, into in move.reads)
        arrays = (*(data for _, data in move.sends), *(read.into for read in move.reads))
        steps = self._move_schedule(tuple(move.lengths), sends, reads, is_for_all)
        self.executor.execute(steps, (None, None, *arrays))


def _move_schedule(
    segment: Segment,
    lengths: Sequence[int],
    sends: Sequence[tuple[int, int]],
    reads: Sequence[tuple[int, int, int]],
    is_for_all: bool,
) -> Schedule:
    """A schedule with no x or out. Its arrays are one for each send, then one for each read."""
    spans = (Span(at, 0) for at in itertools.count(RESULTS))
    offsets = itertools.accumulate((nbytes for _, nbytes in sends), initial=0)
    sent = [Part(dest, next(offsets), nbytes, next(spans)) for dest, nbytes in sends]
    read = [Part(*each, next(spans)) for each in reads]
    return schedule(shm_moves.through_blocks(segment, Traffic(lengths, sent, read, is_for_all)))
