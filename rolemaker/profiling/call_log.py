"""The memory that calls are recorded in. csrc/call_log.c does the same where it was built.

It holds a count of the calls so far, a total for each kind of call, and a ring of the latest
events. All times are those of ``time.monotonic``.
"""

import threading
import time
from typing import Any, NamedTuple

import numpy as np

from rolemaker._util import compiled

Array = np.ndarray[Any, Any]

TOTAL = np.dtype([(name, float) for name in ("count", "bytes", "time", "waited")])
# An event's ordinal is its number among the calls of its kind, from 1.
EVENT = np.dtype(
    [(name, float) for name in ("began", "ended", "waited", "bytes", "kind", "ordinal", "thread")]
)


class Memory(NamedTuple):
    recorded: Array
    totals: Array
    events: Array

    @staticmethod
    def size(kinds: int, events: int) -> int:
        return 8 + kinds * TOTAL.itemsize + events * EVENT.itemsize

    @classmethod
    def on(cls, buffer: Any, kinds: int, events: int) -> "Memory":
        return cls(
            np.frombuffer(buffer, float, 1),
            np.frombuffer(buffer, TOTAL, kinds, 8),
            np.frombuffer(buffer, EVENT, events, cls.size(kinds, 0)),
        )

    def latest(self, most: int) -> Array:
        """A copy of the last events, in the order in which they ended."""
        stop, capacity = int(self.recorded[0]), len(self.events)
        events = self.events[np.arange(max(0, stop - min(most, capacity)), stop) % capacity]
        # Another thread may have overwritten the oldest meanwhile.
        overwritten = int(self.recorded[0]) - stop - (capacity - len(events))
        return events[max(0, overwritten) :]


class _Waits(threading.local):
    total = recorded = 0.0  # seconds: all, and those that some call has been charged with
    until = 0.0  # when the latest ended


class CallLog:
    def __init__(self, recorded: Array, totals: Array, events: Array) -> None:
        self._recorded, self._totals = recorded.data, totals.view(float).data
        self._events = events
        self._waits, self._lock, self._is_closed = _Waits(), threading.RLock(), False

    def add(self, kind: int, began: float, nbytes: int, waited: float = -1.0, /) -> None:
        """A call has just ended. By default it is charged with this thread's waits within it."""
        if self._is_closed:
            return
        ended, waits = time.monotonic(), self._waits
        if waited < 0:
            waited = waits.total - waits.recorded if waits.until > began else 0.0
            waits.recorded = waits.total
        waited, totals, at = min(waited, ended - began), self._totals, 4 * kind
        with self._lock:
            totals[at] += 1
            totals[at + 1] += nbytes
            totals[at + 2] += ended - began  # type: ignore[call-overload]
            totals[at + 3] += waited  # type: ignore[call-overload]
            event = began, ended, waited, nbytes, kind, totals[at], threading.get_ident()
            self._events[int(self._recorded[0]) % len(self._events)] = event
            self._recorded[0] += 1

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
        self._is_closed = True


def open_log(memory: Memory, is_trace: bool) -> CallLog:
    log: CallLog = compiled.core.CallLog(*memory, is_trace) if compiled.core else CallLog(*memory)
    return log
