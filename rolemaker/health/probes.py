"""Asking processes where they are, and answering for this one."""

import itertools
import math
import threading
import time
import weakref
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from rolemaker._util.wording import MOST_LISTED
from rolemaker.health import control, frames, threads
from rolemaker.health.membership import Membership
from rolemaker.health.status import Status, WaitStatus, bits_of
from rolemaker.health.work import Work
from rolemaker.profiling.recorder import Recorder
from rolemaker.transport.messenger import Messenger

WITH_STACKS = "with stacks"  # as the purpose of a probe


class Probe:
    """One round of questions."""

    def __init__(self, asked: set[int], closes: float) -> None:
        self.asked, self.closes = asked, closes
        self.answers: dict[int, Status] = {}


class _Question(NamedTuple):
    serial: int
    purpose: Hashable


class _Answer(NamedTuple):
    serial: int
    status: Status


class Prober:
    def __init__(self, messenger: Messenger, membership: Membership, recorder: Recorder) -> None:
        self.asked_at: dict[Hashable, float] = {}  # when another process last asked, by purpose
        self._messenger, self._membership, self._recorder = messenger, membership, recorder
        self._topic = control.Topic(messenger, control.PROBES, self._handle)
        # Not a WeakValueDictionary: Python drops a Ctrl-C that lands in that one's callback.
        self._probes: dict[int, weakref.ref[Probe]] = {}
        self._shown: dict[Work, int] = {}  # with the thread that checks each
        self._serials = itertools.count()
        self._activity = (0, time.monotonic())

    def show(self, work: Work) -> None:
        """Tell those who ask of this thread's wait, for as long as it lasts."""
        if work not in self._shown:
            self._shown = self.waits() | {work: threading.get_ident()}

    def waits(self) -> dict[Work, int]:
        return {work: thread for work, thread in self._shown.items() if work.is_awaited}

    def ask(self, ranks: Iterable[int], patience: float, purpose: Hashable = None) -> Probe:
        serial = next(self._serials)
        probe = Probe(set(ranks) - self._membership.departures.keys(), time.monotonic() + patience)
        alive = {number: held for number, held in self._probes.items() if held()}
        self._probes = alive | {serial: weakref.ref(probe)}
        self._topic.tell(probe.asked, _Question(serial, purpose))
        return probe

    def silent(self, probe: Probe) -> set[int]:
        return probe.asked - probe.answers.keys() - self._membership.departures.keys()

    def is_over(self, probe: Probe) -> bool:
        return time.monotonic() >= probe.closes or not self.silent(probe)

    def _handle(self, source: int, news: object) -> None:
        match news:
            case _Question() if self._membership.has_left:
                self._membership.repeat_farewell(source)
            case _Question(serial, purpose):
                if source != self._membership.rank:
                    self.asked_at[purpose] = time.monotonic()
                self._topic.tell([source], _Answer(serial, self._status(purpose == WITH_STACKS)))
            case _Answer(serial, status) if (held := self._probes.get(serial)) and (
                probe := held()
            ):
                probe.answers[source] = status

    def idle_time(self) -> float:
        """Seconds since this process was last seen to do something. Sampled, to cost calls nil."""
        groups = list(self._membership.groups.values())
        count = sum(group.entered for group in groups) + self._messenger.activity
        if count != self._activity[0]:
            self._activity = (count, time.monotonic())
        return time.monotonic() - self._activity[1]

    def _status(self, has_stacks: bool) -> Status:
        active = threads.active_threads()
        waits, main = self.waits(), threading.main_thread().ident or 0
        since: dict[int, float] = {}  # by thread, for those that wait
        for work, thread in waits.items():
            for ident in [w.thread for w in work.waiters or () if w.is_waiting] or [thread]:
                since[ident] = work.started
        # Another thread's heartbeats are no progress while the main one sits in a single wait.
        main_waited = time.monotonic() - since[main] if main in since else 0.0
        sent, received = self._messenger.message_counts()
        groups = list(self._membership.groups.values())
        queued = frozenset(group.key for group in groups if group.queued)  # read before ``entered``
        spans = [each.call for each in self._recorder.open_spans() if each.thread == main]
        return Status(
            waits=tuple(map(self.describe, waits)),
            is_all_waiting=bool(waits) and active.keys() <= since.keys(),
            entered={group.key: group.entered for group in groups},
            sent=sent,
            received=received,
            idle=max(self.idle_time(), main_waited),
            line=frames.user_line(threads.user_threads().get(main)),
            is_main_waiting=bool(waits) and (main in since or main not in active),
            queued=queued,
            history=self._recorder.history(),
            waiting_share=self._recorder.waiting_share(),
            span=spans[-1] if spans else "",
            stacks=frames.format_stacks(threads.user_threads()) if has_stacks else "",
        )

    def describe(self, work: Work) -> WaitStatus:
        left = self._membership.left(work.group)
        peers = work.group.members if work.number else work.peers
        may_end_alone = (
            work.timeout < math.inf
            or bool(work.is_ready() or self._membership.ruinous_departures(work))
            or (work.group.revocation is not None if work.number else work.is_moving_data)
        )
        departed = [(peer, left[peer].how) for peer in peers if peer in left]
        return WaitStatus(
            started=work.started,
            waited=time.monotonic() - work.started,
            key=work.group.key,
            label=work.label,
            number=work.number,
            peer_bits=bits_of(peer for peer in peers if peer not in left),
            may_end_alone=may_end_alone,
            warnings=work.warnings,
            line=work.line,
            arrived_bits=bits_of(work.arrived()) if work.arrived else 0,
            departed=tuple(departed[:MOST_LISTED]),
        )
