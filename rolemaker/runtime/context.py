"""The connection between the processes of one role maker, from connecting to freeing."""

import contextlib
import functools
import itertools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

from rolemaker._util import cpus, interrupts
from rolemaker.health import frames, reports
from rolemaker.health.agreement import Agreement
from rolemaker.health.membership import Membership
from rolemaker.health.shutdown import Shutdown
from rolemaker.health.stalls import StallDetector
from rolemaker.health.work import Work
from rolemaker.mpi import exit_note
from rolemaker.profiling.recorder import Recorder
from rolemaker.roles.roster import Roster
from rolemaker.runtime.connection import Connection
from rolemaker.runtime.status_server import StatusServer
from rolemaker.settings import Profile, Settings, seconds
from rolemaker.transport import backoff
from rolemaker.transport.doorbell import Doorbell
from rolemaker.transport.message import Address, Message
from rolemaker.transport.messenger import Messenger
from rolemaker.transport.packets import ONCE

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

    from rolemaker.runtime.collector import Collector

TICK = 0.1  # how soon a process that computes or sleeps answers its peers
BUSY_TICK = 0.005  # while it has sends or receives pending, and no wait drives them
_FIRST_TICK = 100e-6  # just after such a request, when the peer is most likely to answer
LOAN_PATIENCE = 5.0  # for which an interrupt is held while MPI writes to the caller's array
_QUICK_POLLS = 128  # in one hold of the messenger's lock: 10 µs or more
_SHARED_POLLS = 16  # for a message, where processes share cores: about as long as one yield
_QUICK_WAIT = 100e-6  # most messages that are expected come within this
_SWEEPS = range(64)  # over the sources of ``take_soon``
_MOST_POLLED = 16  # sources; for more, one test of them all is cheaper
_LAST_POLLS = 256  # several times the fragments that an MPI's queue in shared memory holds

_kept_for_mpi: list[object] = []  # memory that abandoned requests may still use


class Runner(Protocol):
    """Makes one group's non-blocking collectives."""

    def drain(self) -> object: ...

    def stop(self) -> None: ...


class Context:
    """The messenger, what is known of the peers, the one way to wait, and a thread that answers."""

    __slots__ = ("__dict__", "__weakref__", "refusal")  # the warm path goes straight to the last

    def __init__(self, settings: Settings, connection: Connection | None = None) -> None:
        """With no ``connection`` the process stands alone, without MPI."""
        self.connection = connection = connection or Connection()
        self.settings = settings
        self.refusal: str | None = None  # why the groups can no longer be used
        self.drives_users_mpi = False  # the user may have sends pending, which move only then
        facts = connection.facts
        self.rank, self.size = connection.wire.rank, len(facts)
        self.world_ranks = [fact.world_rank for fact in facts]
        self.places = [fact.place for fact in facts]
        self.roster = Roster([fact.host_name for fact in facts])
        self.has_shared_memory = all(fact.allows_shared_memory for fact in facts)
        local = [fact for fact in facts if fact.place.host == self.places[self.rank].host]
        self.cores = cpus.count([fact.allowance for fact in local])
        self.is_oversubscribed = len(local) > self.cores  # so spinning would hold up a peer
        wishes = [fact.profile for fact in facts] if self.size > 1 else [settings.profile]
        self.profile = Profile.of_job(wishes)
        self.recorder = recorder = Recorder(self.profile.trace_events, self.profile.is_wanted)
        self.note_wait = recorder.note_wait
        self.collector: Collector | None = None  # once connected, if a profile is to be written
        self.messenger = messenger = Messenger(connection.wire, connection.bells)
        self.continues = settings.continues and self.size > 1
        self.membership = membership = Membership(
            messenger, connection.may_exit_early, self.continues
        )
        self.shutdown = Shutdown(messenger, membership, connection.may_exit_early)
        self.stalls = StallDetector(
            messenger, membership, self.roster, recorder, settings.warn_after, settings.host_timeout
        )
        self.agreement = Agreement(messenger, membership)
        self.bulk_tags = itertools.count()  # see ``backends/pairwise.py``
        self._spin = 0.0 if self.is_oversubscribed else backoff.SPIN
        self.quick_polls = range(1 if self.is_oversubscribed else _QUICK_POLLS)
        self.message_polls = range(_SHARED_POLLS if self.is_oversubscribed else _QUICK_POLLS)
        self.allows_threads = connection.allows_threads
        self.runners: set[Runner] = set()  # those that may have calls queued
        self._is_freed, self._monitor_woken_at = False, 0.0
        self._alarm = threading.Lock()  # the monitor sleeps on it; an Event is not interrupt-safe
        self._monitor: threading.Thread | None = None
        self._status_server: StatusServer | None = None
        if self.size > 1 and connection.allows_threads:
            name = frames.OWN_THREAD_PREFIX + "monitor"
            self._monitor = threading.Thread(target=self._answer_peers, name=name, daemon=True)
            self._monitor.start()
            with contextlib.suppress(OSError):  # a sandbox may forbid the socket
                self._status_server = StatusServer(self)

    def new_comm(self, members: Sequence[int], tag: int) -> "Intracomm | None":
        """It spins with no deadline, so all members must have just arrived."""
        return self.connection.new_comm(members, tag)

    def spans(self, comm: "Intracomm") -> bool:
        """Whether ``comm`` has exactly this context's processes."""
        return self.connection.spans(comm)

    def time_limit(self, timeout: float | None) -> float:
        return self.settings.timeout if timeout is None else seconds(timeout)

    # Waiting

    def wait(
        self,
        work: Work,
        is_ready: Callable[[], object],
        peers: Collection[int],
        is_moving_data: bool = False,
        bell: Doorbell | None = None,
        longest_sleep: float = backoff.SHORT_SLEEP,
    ) -> None:
        """Return once ``is_ready()``, or raise an error that says why it never will be.

        ``bell`` rings when it is; by default a message does that, if ``peers`` are on this host.
        ``longest_sleep`` applies where nothing will ring.
        """
        messenger, bells = self.messenger, self.messenger.bells
        will_ring = bell is not None or (not is_moving_data and all(map(bells.__contains__, peers)))
        if will_ring and not (self.drives_users_mpi or messenger.has_sends_pending()):
            longest_sleep = backoff.LONG_SLEEP
        sleeps_early = work.sleeps_early and will_ring and self.is_oversubscribed

        def check() -> None:
            if work.brief:
                work.brief(work)
            work.line = work.line or frames.user_line(sys._getframe()) or "?"
            self.stalls.check(work)

        began = time.monotonic()
        try:
            work.is_ready, work.peers, work.is_moving_data = is_ready, peers, is_moving_data
            work.is_waiting, work.bell = True, bell
            backoff.wait_until(
                is_ready,
                check,
                messenger,
                self.rank if bell else next(iter(peers)) if len(peers) == 1 else None,
                bell or bells.get(self.rank),
                self._spin,
                backoff.BRIEFLY_AWAKE if sleeps_early else backoff.AWAKE,
                longest_sleep,
                will_ring,
            )
        finally:
            work.is_waiting, work.is_ready = False, bool  # frees their arrays
            work.arrived = work.bell = None
            if not (is_moving_data or bell):  # in a segment, only the executor can tell
                self.note_wait(began)

    def waits(self) -> dict[Work, int]:
        """The waits that are under way in this process, each with its thread."""
        return self.stalls.prober.waits()

    def take_message(
        self,
        address: Address,
        sources: Collection[int],
        taken: list[Message],
        get_work: Callable[[], Work],
    ) -> None:
        """Wait for a message from any of ``sources``, and move it to ``taken``."""
        messenger, began = self.messenger, time.monotonic()
        if len(sources) == 1 and not messenger.expected:  # a poll would overtake a posted receive
            (source,) = sources
            poll, polls = messenger.poll, self.message_polls
            if poll(address, source, taken, polls):
                return
            has_come_soon = _succeeds_soon(poll, address, source, taken, polls)
            self.note_wait(began)
            if has_come_soon:
                return
        work, has_come = get_work(), functools.partial(messenger.peek, address, sources)
        while not messenger.take(address, sources, taken):
            self.wait(work, has_come, sources)

    def take_soon(
        self,
        address: Address,
        sources: Collection[int],
        taken: list[Message],
        is_ready: Callable[[], object] = bool,
    ) -> bool:
        """Poll a few ``sources`` for a moment, which costs far less to begin than a wait.

        True once any has sent a message, and the next of each is in ``taken``, or if ``is_ready``.
        """
        messenger, until = self.messenger, time.monotonic() + backoff.AWAKE
        polls = self.message_polls if len(sources) == 1 else ONCE
        for _ in _SWEEPS if len(sources) <= _MOST_POLLED else ():
            if messenger.awake_until or messenger.expected:
                messenger.progress()
            for source in sources:
                messenger.poll(address, source, taken, polls)
            if taken or is_ready():
                return True
            if time.monotonic() > until:
                break
            os.sched_yield()
        return False

    def flushes_soon(self, peer: int) -> bool:
        """Whether MPI takes the packets for ``peer`` within a few polls, so no wait is needed."""
        flush, polls = self.messenger.flush, self.quick_polls
        return flush(peer, polls) or _succeeds_soon(flush, peer, polls)

    def see_through(self, work: Work, is_done: Callable[[], object], nbytes: int) -> bool:
        """With an exception on its way out: first let MPI finish with the caller's array.

        Only a peer that has frozen keeps it from finishing, and then a warning says so.
        """
        until = time.monotonic() + loan_patience(nbytes)

        def is_over() -> bool:
            return bool(is_done()) or time.monotonic() > until

        interrupts.shielded(lambda: backoff.wait_until(is_over, None, self.messenger))
        if not (is_through := bool(is_done())):
            reports.warn(
                f"{work.label} was given up while a transfer stood still. If that resumes, it "
                "will write to the array passed as out, so do not use that array again."
            )
        return is_through

    def agree_on_survivors(self, work: Work) -> tuple[int, ...]:
        """Those left of the work's group. Each of them calls this, and gets the same answer."""
        agreement, group = self.agreement, work.group

        def has_news() -> bool:
            return agreement.state(group) != seen

        while True:
            seen = agreement.state(group)
            if not (awaited := agreement.advance(group)):
                self.wake_monitor()  # it may have a decision left to send
                return agreement.survivors(group)
            self.wait(work, has_news, awaited)

    def failed(self) -> tuple[int, ...]:
        return tuple(sorted(self.membership.failed))

    @contextlib.contextmanager
    def connecting_anew(self) -> Iterator[None]:
        """Show peers that this thread waits for all of them in another role maker's connect.

        Those that wait for it here then report a deadlock, as when one rank skips to the next test.
        """
        group = self.membership.group("connect")
        group.name, group.members = "maker", tuple(range(self.size))
        group.entered += 1
        work = Work(group, "connect", math.inf, group.entered)
        work.line, work.is_ready = frames.user_line(sys._getframe()), bool
        self.stalls.prober.show(work)
        try:
            work.is_waiting = True
            yield
        finally:
            work.is_waiting = False

    def wake_monitor(self) -> None:
        """A call is returning with requests pending, and only the monitor may be left to drive."""
        with self.messenger.lock:
            self._monitor_woken_at = time.monotonic()
            if self._alarm.locked():
                self._alarm.release()

    def _monitor_pause(self) -> float:
        if not (self.messenger.has_sends_pending() or self.messenger.expected):
            return TICK
        longest = backoff.SHORT_SLEEP if self.waits() else BUSY_TICK
        return min(_FIRST_TICK + (time.monotonic() - self._monitor_woken_at) / 8, longest)

    def _answer_peers(self) -> None:
        messenger, prober = self.messenger, self.stalls.prober
        while not self._is_freed:
            self._alarm.acquire(timeout=self._monitor_pause())
            messenger.progress()
            prober.idle_time()
            polls = messenger.polls
            while messenger.is_transferring() and messenger.polls == polls:  # else a wait drives it
                messenger.progress()
                polls += 1
                os.sched_yield()

    # Ending

    def finish_requests(self) -> None:
        """At an orderly exit: the peers may need this process's part in a collective."""
        for runner in list(self.runners) if self.refusal is None else ():
            runner.drain()

    def leave(self, how: str, failure: str = "") -> None:
        """Tell the others not to wait for this process. Waits for nobody."""
        if self.refusal is None:
            for runner in list(self.runners):
                runner.stop()
            self.refusal = "its role maker is closed. Make the call before close()"
            self.membership.leave(None, how, failure)
            self.messenger.close()
            if self.collector and self.size == 1:
                self.collector.write()
            if self.continues:
                exit_note.write_left()

    def note_death(self, rank: int, how: str, may_poll: bool = True) -> None:
        """A process is gone without a goodbye. Any thread may call this."""
        messenger = self.messenger
        with messenger.lock:
            if self._is_freed:
                return
            if may_poll and self.allows_threads:
                self._take_last_words(rank)
            self.membership.note_death(rank, how)
            self.shutdown.note_exit(rank)
            messenger.alerts += 1
            messenger.ring(self.rank)
            for work in self.waits():
                if bell := work.bell:
                    bell.ring()

    def _take_last_words(self, rank: int) -> None:
        """Deliver what it sent, and leave nothing in shared memory for MPI to write out later."""
        self.messenger.progress()
        for _ in range(_LAST_POLLS) if rank in self.messenger.bells else ():
            if not self.messenger.is_moving_with(rank):
                break
            self.messenger.progress()

    def is_drained(self) -> bool:
        """Whether nothing more can arrive, so that no stray message outlives the communicator."""
        self.messenger.progress()
        return self.shutdown.is_complete()

    def disown(self) -> None:
        """In a forked child."""
        self.refusal = "this is a forked child of a rank. Make the call in the parent"
        self.recorder.close()
        if self._status_server:
            self._status_server.disown()

    def free(self) -> None:
        if self._status_server:
            self._status_server.stop()
        _kept_for_mpi.extend(self.messenger.detach())
        with self.messenger.lock:
            self._is_freed = True
            if self._alarm.locked():
                self._alarm.release()
        if self._monitor:
            self._monitor.join()
        self.connection.free()


def _succeeds_soon(poll: Callable[..., bool], *arguments: object) -> bool:
    """Keep polling for a moment, which costs far less to begin than a wait."""
    until = time.monotonic() + _QUICK_WAIT
    while time.monotonic() < until:
        os.sched_yield()  # the peer may be waiting for this core
        if poll(*arguments):
            return True
    return False


def loan_patience(nbytes: int) -> float:
    """Long enough for a transfer at 10 MB/s."""
    return LOAN_PATIENCE + nbytes / 10e6
