"""One process's statistics, last calls and trace. It is always on; a trace only keeps more."""

import contextlib
import itertools
import json
import mmap
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypedDict

import numpy as np

from rolemaker.errors import ConfigError
from rolemaker.profiling.call_log import Memory, open_log
from rolemaker.profiling.record import SPANS, Category, Kind, Record, Unfinished

MOST_KINDS = 16_384
MOST_NAMED = MOST_KINDS // 2  # past this many kinds, a new span or name= gets none of its own
OTHER_NAMES = "(other names)"
HISTORY = 64  # events that are kept when there is no trace
_RUNS_SHOWN = 5
_LONGEST_NAME = 200
# For all further kinds, once there are MOST_KINDS.
_OVERFLOW = {each: Kind(each, "(other groups)", each.name.lower()) for each in Category}


class CallStats(TypedDict):
    count: int
    bytes: int
    time: float  # seconds, of which some were ``waited`` for other processes
    waited: float


class Recorder:
    """A call is recorded by ``began = begin()``, and then ``add(index, began, nbytes)``.

    The index is that of its kind. A span, or other work of the process's own, needs no ``begin``.
    """

    def __init__(self, trace_events: int = 0, is_profiled: bool = False) -> None:
        self.began, self._is_profiled, self._queued = time.monotonic(), is_profiled, 0.0
        self.capacity = max(trace_events, HISTORY)
        size = Memory.size(MOST_KINDS, self.capacity)
        # A profile lies in a file with no name, followed by its kinds, so that it outlives a kill.
        self.file = _temporary_file(size) if is_profiled else None
        buffer = mmap.mmap(self.file.fileno(), size) if self.file else np.zeros(size, np.uint8)
        self._memory = Memory.on(buffer, MOST_KINDS, self.capacity)
        self._memory.events.fill(0)  # so that no call pays for a page fault
        self.log = log = open_log(self._memory, is_profiled, bool(trace_events))
        self.begin, self.add, self.note_wait = log.begin, log.add, log.note_wait
        self._indexes: dict[Kind, int] = {}
        self._lock = threading.RLock()
        self._spans = self.indexes(lambda name: self.named(Kind(Category.WORK, SPANS, ""), name))
        self._open_spans: dict[object, Unfinished] = {}

    def start(self) -> None:
        """The process has connected. Its run counts from now."""
        self.began = self.begin()
        self._memory.header["own_cpu"] = 0
        self._queued = _seconds_queued() if self._is_profiled else 0.0

    def close(self) -> None:
        """In a forked child, which must not write to its parent's memory or file."""
        file, self.file = self.file, None
        self.log.close()
        if file:
            file.close()

    def index(self, kind: Kind) -> int:
        with self._lock:
            if kind not in self._indexes and len(self._indexes) >= MOST_KINDS - len(_OVERFLOW):
                kind = _OVERFLOW[kind.category]
            if kind not in self._indexes:
                if self.file:
                    self.file.write(json.dumps([len(self._indexes), *kind]).encode() + b"\n")
                    self._memory.is_call[len(self._indexes)] = kind.category != Category.WORK
                self._indexes[kind] = len(self._indexes)
            return self._indexes[kind]

    def indexes(self, kind_for: Callable[[Any], Kind]) -> "Indexes":
        return Indexes(self, kind_for)

    def named(self, kind: Kind, name: str) -> Kind:
        """That kind under a user's name. Names may change at every step, so they are limited."""
        name = str.__str__(name)[:_LONGEST_NAME]
        for each in (name, OTHER_NAMES):
            named = kind._replace(call=f"{kind.call}(name={each!r})" if kind.call else each)
            if named in self._indexes or len(self._indexes) < MOST_NAMED:
                break
        return named

    @contextlib.contextmanager
    def span(self, name: str) -> Iterator[None]:
        index, key, waited = self._spans[name], object(), self.log.waited()
        began = time.monotonic()
        try:
            self._open_spans[key] = Unfinished(SPANS, name, began, threading.get_ident())
            yield
        finally:
            self._open_spans.pop(key, None)
            self.add(index, began, 0, max(0.0, self.log.waited() - waited))

    def open_spans(self) -> list[Unfinished]:
        return list(self._open_spans.values())

    def stats(self) -> dict[str, dict[str, CallStats]]:
        kinds, by_group = list(self._indexes), dict[str, dict[str, CallStats]]()
        for kind, total in zip(kinds, self._memory.totals[: len(kinds)].tolist(), strict=True):
            count, nbytes, seconds, waited = total
            if count:
                calls = by_group.setdefault(kind.group, {})
                stats = calls.setdefault(kind.call, CallStats(count=0, bytes=0, time=0, waited=0))
                stats["count"] += int(count)
                stats["bytes"] += int(nbytes)
                stats["time"] += seconds
                stats["waited"] += waited
        return by_group

    def waiting_share(self) -> float:
        """Of the time since connecting, the share that finished calls have waited for others."""
        waits = zip(list(self._indexes), self._memory.totals["waited"], strict=False)
        waited = sum(seconds for kind, seconds in waits if kind.holds_up_caller)
        return min(1.0, float(waited) / (time.monotonic() - self.began))

    def history(self) -> str:
        """``workers.all_reduce #1-40, world.barrier #1``: the last calls, each with its number."""
        indexes = self._memory.latest(HISTORY)["kind"].astype(int).tolist()
        kinds, counts = list(self._indexes), Counter[tuple[str, str]]()
        for kind, count in zip(kinds, self._memory.totals["count"][: len(kinds)], strict=True):
            counts[kind.group, kind.call] += int(count)
        latest_first = (kinds[at] for at in reversed(indexes) if not kinds[at].is_only_a_wait)
        runs = []
        for _, run in itertools.groupby(latest_first, lambda kind: kind.label):
            kind, *rest = run
            last = counts[kind.group, kind.call]
            counts[kind.group, kind.call] -= 1 + len(rest)
            runs.append(f"{kind.label} #" + (f"{last - len(rest)}-{last}" if rest else str(last)))
        return ", ".join(reversed(runs[:_RUNS_SHOWN]))

    def record(self, waits: Iterable[Unfinished]) -> Record:
        events, unfinished = self._memory.latest(self.capacity), [*self.open_spans(), *waits]
        kinds = list(self._indexes)  # after the events, so that it covers them
        return Record(
            began=self.began,
            taken=time.monotonic(),
            main_thread=threading.main_thread().ident or 0,
            kinds=kinds,
            totals=self._memory.totals[: len(kinds)].copy(),
            events=events,
            dropped=max(0, self._memory.recorded - self.capacity),
            unfinished=unfinished,
            own_cpu=float(self._memory.header["own_cpu"][0]),
            in_calls=float(self._memory.header["in_calls"][0]),
            queued=_seconds_queued() - self._queued,
        )


class Indexes(dict[Hashable, int]):
    """The indexes of one caller's kinds, by a key that is quick to look up."""

    def __init__(self, recorder: Recorder, kind_for: Callable[[Any], Kind]) -> None:
        self._recorder, self._kind_for = recorder, kind_for

    def __missing__(self, key: Hashable) -> int:
        index = self._recorder.index(self._kind_for(key))
        if len(self) < MOST_KINDS:
            self[key] = index
        return index


def _temporary_file(size: int) -> BinaryIO:
    import tempfile  # slow to import

    try:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        os.posix_fallocate(file.fileno(), 0, file.seek(size))  # or a full disk would be SIGBUS
    except OSError as error:
        raise ConfigError(
            f"A profile needs a temporary file of {size:,} bytes ({error.strerror}). Point "
            "TMPDIR at a local folder with room, or lower ROLEMAKER_TRACE_EVENTS."
        ) from None
    return file


def _seconds_queued() -> float:
    try:
        return int(Path("/proc/self/schedstat").read_text().split()[1]) / 1e9
    except OSError:  # some sandboxes have no such file
        return 0.0


def read_file(data: bytes, capacity: int, began: float, main_thread: int) -> Record:
    """The record in the ``Recorder.file`` of a process that has died."""
    memory, by_index = Memory.on(data, MOST_KINDS, capacity), {}
    for line in data[Memory.size(MOST_KINDS, capacity) :].split(b"\n")[:-1]:
        index, category, group, call, peers, peer_name = json.loads(line)
        by_index[index] = Kind(Category(category), group, call, tuple(peers), peer_name)
    # The process may have died while it was overwriting the oldest event.
    kinds, events = list(by_index.values()), memory.latest(capacity - 1)
    dropped = memory.recorded - len(events)
    totals, (_, own_cpu, in_calls) = memory.totals[: len(kinds)], memory.header[0].tolist()
    return Record(began, began, main_thread, kinds, totals, events, dropped, [], own_cpu, in_calls)
