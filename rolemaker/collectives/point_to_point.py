"""One member's messages on one group. ``send``, ``recv`` and the parameter server use it."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping
from numbers import Integral

from rolemaker._util import interrupts
from rolemaker._util.digests import digest
from rolemaker.collectives.communicator import Communicator
from rolemaker.errors import ConfigError
from rolemaker.health import reports
from rolemaker.health.exit_reason import failure_of as failure_of
from rolemaker.health.membership import FAILURE_GRACE as FAILURE_GRACE
from rolemaker.health.reports import warn as warn
from rolemaker.health.work import Departure, Waiter
from rolemaker.health.work import Work as Work
from rolemaker.profiling.record import Category as Category
from rolemaker.profiling.record import Kind as Kind
from rolemaker.transport import backoff
from rolemaker.transport.message import Address, Message, Outgoing


class PointToPoint:
    """Peers are known by their ranks in the job."""

    def __init__(self, comm: Communicator) -> None:
        context = comm.context
        self.messenger, self.roster = context.messenger, context.roster
        self.rank, self.members = context.rank, comm.group.members
        self.warn_after = context.settings.warn_after
        self.take_message, self.see_through = context.take_message, context.see_through
        self.wait, self.time_limit = context.wait, context.time_limit
        self.wake_monitor, self.flushes_soon = context.wake_monitor, context.flushes_soon
        self.take_soon, self.message_polls = context.take_soon, context.message_polls
        self.is_oversubscribed, self.continues = context.is_oversubscribed, context.continues
        self.heard_from = context.membership.note_message_from
        self.recorder = context.recorder
        self.begin, self.record = context.recorder.begin, context.recorder.add
        self.kinds = context.recorder.indexes(self._kind)  # by call, and its peer's rank in the job
        self._comm, self._context, self._group = comm, context, comm.group

    def _kind(self, key: tuple[str, int | None]) -> Kind:
        call, peer = key
        if peer is None:
            return Kind(Category.MESSAGE, self._group.name, call)
        return Kind(Category.MESSAGE, self._group.name, call, (peer,), self.roster.roles([peer]))

    def record_wait_any(self, peer: int, began: float) -> None:
        self.recorder.note_wait(began)
        self.record(self.kinds["wait_any", peer], began, 0)

    def address(self, *name: Hashable) -> Address:
        """The same on every member for the same name."""
        return self._group.id, digest(name)

    def address_of_tag(self, tag: int | str) -> Address:
        """An enum's member or a NumPy scalar counts as the plain value that it equals."""
        return self.address("message", str.__str__(tag) if isinstance(tag, str) else int(tag))

    def check_usable(self, call: str) -> None:
        self._comm.check_usable(call, needs_everyone=False)

    def is_closed(self) -> bool:
        return bool(self._context.refusal or self._group.is_closed)

    def work(
        self, call: str, timeout: float | None, is_watchful: bool = False, started: float = 0.0
    ) -> Work:
        """One deadline for all the waits of a call.

        If it ``is_watchful`` and nobody chose a timeout, it gives up on a peer that is silent.
        """
        settings = self._context.settings
        work = Work(self._group, call, self.time_limit(timeout), 0, started)
        if is_watchful and timeout is None and not settings.is_timeout_chosen:
            work.silence_limit = settings.host_timeout
        return work

    def watch(
        self,
        waiter: Waiter,
        request: object,
        new_work: Callable[[float | None, float], Work],
        is_ready: Callable[[], object],
        peers: Collection[int],
        is_moving_data: bool,
    ) -> None:
        """One check of ``wait``, for one of several requests that ``waiter`` waits for."""
        if (work := waiter.works.get(request)) is None:
            work = waiter.works[request] = new_work(waiter.timeout, waiter.started)
            work.waiters, work.line, work.is_waiting = (waiter,), waiter.line, True
        work.is_ready, work.peers, work.is_moving_data = is_ready, peers, is_moving_data
        self._context.stalls.check(work)

    def is_hopeless(self, peers: Collection[int], is_moving_data: bool) -> bool:
        """Whether a wait for ``peers`` would raise at once."""
        if self.is_closed():
            return True
        if not self.departures():
            return False
        work = Work(self._group, "", 0.0)
        work.peers, work.is_moving_data = peers, is_moving_data
        return bool(self._context.membership.ruinous_departures(work))

    def departures(self) -> Mapping[int, Departure]:
        """The members that have left. All that they sent before has come."""
        membership = self._context.membership
        if not (membership.departures or self._group.departures):
            return {}
        return membership.left(self._group)

    def follow(self, peers: Collection[int]) -> None:
        """Have ``departures`` include these, even if no wait is for them."""
        self._context.membership.follow(self._group, peers)

    def raise_if_left(self, work: Callable[[], Work], peer: int) -> None:
        if departure := self.departures().get(peer):
            backoff.sleep_until(departure.takes_effect)
            raise reports.departed(self.roster, work(), {peer: departure}, self.continues)

    def await_sent(self, work: Work, message: Outgoing) -> None:
        """Wait until the receiver has asked for the payload, and then drive it across."""
        if message.payload:
            peers = (message.dest,)
            if not message.is_taken:
                self.wait(work, lambda: message.is_taken, peers)
            if not message.is_done:
                self.wait(work, lambda: message.is_done, peers, is_moving_data=True)

    def await_received(self, work: Work, message: Message) -> None:
        """After ``messenger.receive_into``."""
        payload = message.payload
        if payload and not payload.is_done:
            self.wait(work, lambda: payload.is_done, (message.source,), is_moving_data=True)

    def give_back(self, messages: Collection[Outgoing]) -> None:
        """With an exception on its way out: end the loan of the caller's arrays."""
        interrupts.shielded(lambda: list(map(self.messenger.give_back, messages)))

    def may_lend(self, work: Work, source: int) -> bool:
        """Whether MPI may write straight to the caller's array, which nothing can then stop.

        Data from a process that was lost can still come over the network, long after.
        """
        is_near = source in self.messenger.bells and self._context.allows_threads
        return work.timeout == math.inf and (is_near or not self.continues)


def check_tag(tag: object) -> None:
    if not isinstance(tag, str | Integral):
        raise ConfigError(f"tag is {tag!r}. Give a whole number or a string.")
