"""The memory that calls are recorded in. csrc/call_log.c does the same where it was built.

It holds a header, a total for each kind of call, and a ring of the latest
events. All times are those of ``time.monotonic``.
"""

import threading
import time
from typing import Any, NamedTuple

import numpy as np

from rolemaker._util import compiled

Array = np.ndarray[Any, Any]

# How many events there have been. If a profile is wanted, also the processor time that was used
# outside calls, and the time for which the thread that connected was in calls.
HEADER = np.dtype([(name, float) for name in ("recorded", "own_cpu", "in_calls")])
TOTAL = np.dtype([(name, float) for name in ("count", "bytes", "time", "waited")])
# An event's ordinal is its number among the calls of its kind, from 1.
EVENT = np.dtype(
    [(name, float) for name in ("began", "ended", "waited", "bytes", "kind", "ordinal", "thread")]
)

_CPU_INTERVAL = 200e-6  # asking for the processor time is a system call, so do so no more often


class Memory(NamedTuple):
    header: Array
    totals: Array
    events: Array
    is_call: Array  # for each kind. Otherwise it is the process's own work, as a span is.

    @staticmethod
    def size(kinds: int, events: int) -> int:
        return HEADER.itemsize + kinds * TOTAL.itemsize + events * EVENT.itemsize + kinds

    @classmethod
    def on(cls, buffer: Any, kinds: int, events: int) -> "Memory":
        return cls(
            np.frombuffer(buffer, HEADER, 1),
            np.frombuffer(buffer, TOTAL, kinds, HEADER.itemsize),
            np.frombuffer(buffer, EVENT, events, cls.size(kinds, 0) - kinds),
            np.frombuffer(buffer, bool, kinds, cls.size(kinds, events) - kinds),
        )

    @property
    def recorded(self) -> int:
        return int(self.header["recorded"][0])

    def latest(self, most: int) -> Array:
        """A copy of the last events, in the order in which they ended."""
        stop, capacity = self.recorded, len(self.events)
        events = self.events[np.arange(max(0, stop - min(most, capacity)), stop) % capacity]
        # Another thread may have overwritten the oldest meanwhile.
        overwritten = self.recorded - stop - (capacity - len(events))
        return events[max(0, overwritten) :]


class _Waits(threading.local):
    total = recorded = 0.0  # seconds: all, and those that some call has been charged with
    until = 0.0  # when the latest ended


class _Cpu(threading.local):
    read_at = used = 0.0

    def used_since_asked(self, moment: float) -> float:
        before, self.read_at, self.used = self.used, moment, time.thread_time()
        return self.used - before if before else 0.0


class CallLog:
    def __init__(
        self, header: Array, totals: Array, events: Array, is_call: Array, is_profiled: bool
    ) -> None:
        # Plain memory views are several times as quick to update as arrays.
        self._header: Any = header.view(float).data
        self._totals: Any = totals.view(float).data
        self._is_call, self._thread = is_call, threading.get_ident()
        self._events, self._cpu = events, _Cpu() if is_profiled else None
        self._waits, self._lock, self._is_closed = _Waits(), threading.RLock(), False

    def begin(self) -> float:
        """A call begins, so the processor time until now was the program's. Returns the time."""
        began, cpu = time.monotonic(), self._cpu
        if cpu and began > cpu.read_at + _CPU_INTERVAL:
            self._header[1] += cpu.used_since_asked(began)
        return began

    def add(self, kind: int, began: float, nbytes: int, waited: float = -1.0, /) -> None:
        """A call has just ended. By default it is charged with this thread's waits within it."""
        if self._is_closed:
            return
        ended, waits, cpu = time.monotonic(), self._waits, self._cpu
        if cpu and self._is_call[kind]:
            if threading.get_ident() == self._thread:
                self._header[2] += ended - began
            if ended > cpu.read_at + _CPU_INTERVAL:
                cpu.used_since_asked(ended)
        if waited < 0:
            waited = waits.total - waits.recorded if waits.until > began else 0.0
            waits.recorded = waits.total
        waited, totals, at = min(waited, ended - began), self._totals, 4 * kind
        with self._lock:
            totals[at] += 1
            totals[at + 1] += nbytes
            totals[at + 2] += ended - began
            totals[at + 3] += waited
            event = began, ended, waited, nbytes, kind, totals[at], threading.get_ident()
            self._events[int(self._header[0]) % len(self._events)] = event
            self._header[0] += 1

    def note_wait(self, since: float, /) -> None:
        """This thread has waited for another process until now. Nested waits count once."""
        until, waits = time.monotonic(), self._waits
        waits.total += until - max(since, waits.until)
        waits.until = until

    def waited(self) -> float:
        """The seconds of all this thread's waits so far."""
        return self._waits.total

    def close(self) -> None:
        """Record nothing more."""
        self._is_closed, self._cpu = True, None


def open_log(memory: Memory, is_profiled: bool, is_trace: bool) -> CallLog:
    if not compiled.core:
        return CallLog(*memory, is_profiled)
    log: CallLog = compiled.core.CallLog(*memory, is_profiled, is_trace)
    return log
