"""Runs schedules on a segment. csrc/executor.c does the same, and is used where it was built."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rolemaker._util import compiled
from rolemaker._util.digests import digest
from rolemaker.backends import tuning
from rolemaker.backends.base import Array
from rolemaker.backends.numpy_kernels import NumpyCombine
from rolemaker.backends.schedule import Code, Repeat, Schedule, Step, Wait, schedule
from rolemaker.backends.segment import FINGERPRINT, IS_WRITING, LENGTH, TAG, Segment, counter_for

GIVES_OUT, GIVES_ONE, GIVES_LIST = range(3)  # with no results, the last two give None


class Result(NamedTuple):
    """An array to allocate, and what makes the caller's value of it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    wrap: Callable[[Array], Any] | None = None


class Ending(NamedTuple):
    """What a call gives back."""

    results: tuple[Result, ...] = ()
    gives: int = GIVES_OUT
    finish: Callable[[Any], Any] | None = None  # takes that, and returns what the caller gets


class Tail(NamedTuple):
    """The part of a call that follows the check-in: a schedule, and then an ``Ending``'s fields."""

    schedule: Schedule
    results: tuple[Result, ...]
    gives: int
    finish: Callable[[Any], Any] | None


Fallback = Callable[[Any, Any, Any], Any]  # takes x, target and out, and finishes the call itself
Planner = Callable[[bool], tuple[Sequence[Step], Ending] | Fallback]
"""Plans a tail from the members' records. It is told whether every member runs an ``Op``."""


class _Tails(dict[object, Tail | Fallback]):
    """By all members' tags together, or by None if some member shows none."""

    def __init__(self, plan: Planner) -> None:
        self._plan = plan

    def __missing__(self, tags: object) -> Tail | Fallback:
        if len(self) >= tuning.TAILS:
            self.clear()
        planned = self._plan(tags is not None)
        tail = self[tags] = (
            planned if callable(planned) else Tail(schedule(planned[0]), *planned[1])
        )
        return tail


class Op(NamedTuple):
    """A whole call. Its head stages a record, and the member checks in. What follows depends on
    what the others announce in their records, and is planned once for each such combination."""

    head: Schedule
    tag: int  # stands for this member's announcement
    record_bytes: int
    tails: _Tails


def make_op(head: Sequence[Step], announcement: bytes, record_bytes: int, plan: Planner) -> Op:
    return Op(schedule(head), 1 + digest(announcement), record_bytes, _Tails(plan))


class Executor:
    """The executor in NumPy. It has no fences, so it relies on x86 to order loads and stores."""

    def __init__(self, segment: Segment) -> None:
        self._segment, self._words, self._lines = segment, segment.words, segment.lines
        self._own = segment.lines[segment.index]
        self._step = self._parity = 0

    def call(self, op: Op, fingerprint: int, x: Any, target: Any, out: Any, divisor: float) -> Any:
        """``x`` and ``target`` are plain arrays, lists of them, or None.

        Gives NotImplemented if fingerprints differ.
        """
        self._parity ^= 1
        self._run(op.head.steps, (x, target), divisor)
        if not self._arrive(fingerprint, op.tag, op.record_bytes):
            return NotImplemented
        tags = self._shown(TAG)
        tail = op.tails[tuple(tags) if all(tags) else None]
        if not isinstance(tail, Tail):
            return tail(x, target, out)
        if not tail.results and not tail.finish:
            self._run(tail.schedule.steps, (x, target), divisor)
            return out if tail.gives == GIVES_OUT else None
        arrays = [np.empty(shape, dtype) for shape, dtype, _ in tail.results]
        self._run(tail.schedule.steps, (x, target, *arrays), divisor)
        wraps = (result.wrap for result in tail.results)
        values = [wrap(each) if wrap else each for wrap, each in zip(wraps, arrays, strict=True)]
        value = values[0] if values and tail.gives == GIVES_ONE else values or None
        value = out if tail.gives == GIVES_OUT else value
        return tail.finish(value) if tail.finish else value

    def execute(self, steps: Schedule, arrays: tuple[Array | None, ...]) -> None:
        """Between members that have checked in."""
        self._run(steps.steps, arrays, 1)

    def check_in(self, fingerprint: int, record: bytes) -> list[bytes] | None:
        """Every member's record, or None if their fingerprints differ."""
        self._parity ^= 1
        start = self._segment.index * self._segment.slot_stride
        self._segment.areas[self._parity].data[start : start + len(record)] = record
        return self.records() if self._arrive(fingerprint, 0, len(record)) else None

    def records(self) -> list[bytes]:
        """Everyone's, straight after a check-in."""
        area, stride = self._segment.areas[self._parity].data, self._segment.slot_stride
        lengths = self._shown(LENGTH)
        return [bytes(area[at * stride : at * stride + size]) for at, size in enumerate(lengths)]

    def _arrive(self, fingerprint: int, tag: int, length: int) -> bool:
        words, own = self._words, self._own + counter_for(self._step + 1)
        words[own + FINGERPRINT], words[own + TAG], words[own + LENGTH] = fingerprint, tag, length
        words[own] = self._step = self._step + 1
        began = time.monotonic()
        try:
            self._wait_for_all()
        finally:
            self._segment.note_wait(began)
        self._segment.bell.ring()  # only now, or each arrival would wake every sleeper
        return self._shown(FINGERPRINT).count(fingerprint) == len(self._lines)

    def _shown(self, word: int) -> list[int]:
        """That word of every member's check-in."""
        lines, word = self._lines, counter_for(self._step) + word
        return self._words[lines.start + word : lines.stop : lines.step].tolist()

    def _run(
        self, steps: Sequence[Any], arrays: Sequence[Any], divisor: float, window: int = 0
    ) -> None:
        for step in steps:
            if type(step) is NumpyCombine:
                step.run(self._segment.areas[self._parity], arrays, window, divisor)
            elif type(step) is Repeat:
                for each in range(step.windows):
                    self._run(step.steps, arrays, divisor, each)
            elif type(step) is Wait:
                self._segment.wait(step.member, self._step + step.ahead)
            elif step is Code.ROUND:
                self._parity ^= 1
            elif step is Code.SIGNAL:
                self._step += 1
                self._words[self._own + counter_for(self._step)] = self._step
                self._segment.bell.ring()
            elif step is Code.WAIT_ALL:
                self._wait_for_all()
            elif step is Code.CONFIRM:
                self._segment.confirm()
            else:
                self._words[self._own + IS_WRITING] = step is Code.START_WRITING

    def _wait_for_all(self) -> None:
        counter = counter_for(self._step)
        for member, line in enumerate(self._lines):
            if self._words[line + counter] < self._step:
                self._segment.wait(member, self._step)


def open_executor(segment: Segment) -> Executor:
    if not compiled.core:
        return Executor(segment)
    executor: Executor = compiled.core.Executor(
        np.frombuffer(segment.words, np.uint8),
        segment.areas,
        segment.count,
        segment.index,
        segment.slot_stride,
        *segment.patience,
        segment,
        segment.messenger,
    )
    return executor
