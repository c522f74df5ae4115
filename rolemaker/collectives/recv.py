"""recv, recv_any and probe."""

import functools
import pickle
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from rolemaker._util import interrupts
from rolemaker.collectives import buffers, staging
from rolemaker.collectives.buffers import Array, Spec, Unusable, as_bytes, check_rank
from rolemaker.collectives.communicator import Communicator
from rolemaker.collectives.credits import Credits
from rolemaker.collectives.irecv import Posted, Receipt
from rolemaker.collectives.point_to_point import PointToPoint, Work, check_tag
from rolemaker.errors import ConfigError, MismatchError, PeerError, StallError
from rolemaker.health import threads
from rolemaker.transport.message import Address, Message

_PICKLE_START = pickle.PROTO + bytes([pickle.HIGHEST_PROTOCOL]) + pickle.FRAME


class Inbox(NamedTuple):
    address: Address
    senders: Collection[int]
    label: str


class Probed(NamedTuple):
    """A message that has come, and is not yet received."""

    source: int
    nbytes: int  # of the array, or of an object's pickle


Sources = int | frozenset[int] | None  # one member, some, or all


class Receiver:
    def __init__(self, comm: Communicator, peers: PointToPoint, credits: Credits) -> None:
        self._comm, self._peers, self._credits = comm, peers, credits
        self._messenger = peers.messenger
        self._indexes = {rank: index for index, rank in enumerate(peers.members)}
        self._ahead_of_departure: dict[tuple[Address, int], int] = {}
        self.posted = Posted(self, peers)

    def receive(
        self,
        source: Sources,
        tag: int | str,
        timeout: float | None,
        out: Any,
        then: Callable[[Work], None] | None = None,
        sent: tuple[float, int] | None = None,
    ) -> tuple[Any, int]:
        """The next value from ``source``, and its sender's rank in the group.

        Whatever is raised, also by ``then``, the message is left for the next call, unless it
        cannot be unpickled. In a sendrecv, ``sent`` has the start and the bytes of the send.
        """
        comm, peers = self._comm, self._peers
        is_from_one, (began, nbytes) = type(source) is int, sent or (peers.begin(), 0)
        call = "recv" if is_from_one else "recv_any"
        comm.check_usable(call, False)
        if type(tag) is not int:
            check_tag(tag)
        inbox: Inbox = comm.prepared[self._inbox, source, tag]
        if timeout is not None:
            peers.time_limit(timeout)
        target, out_spec, staged = (
            (None, None, None) if out is None else self.target(inbox.label, out)
        )
        if self.posted.withdrawn:
            self.posted.tidy()
        taken: list[Message] = []
        work: list[Work] = []

        def get_work() -> Work:
            work[:] = work or [peers.work(inbox.label, timeout)]
            work[0].needs_every_peer = type(source) is frozenset
            return work[0]

        if not is_from_one:
            if source is not None:
                self._check_none_has_left(inbox, get_work)
            elif comm.size == 1:
                self._check_not_hopeless(inbox.label, inbox.address)
        peer = None
        try:
            peers.take_message(inbox.address, inbox.senders, taken, get_work)
            message = taken[0]
            peer, sender = message.source, self._indexes[message.source]
            nbytes += self.nbytes(message) if message.payload else len(message.eager)
            value = self.read(taken, get_work, out, target, out_spec, staged)
            if then:
                then(get_work())
            peers.record(peers.kinds["sendrecv" if sent else call, peer], began, nbytes)
            return value, sender
        except BaseException as error:
            interrupts.shielded(lambda: self._put_back(get_work(), inbox.address, taken, target))
            was_unmatched = peer is None
            peer = peers.members[source] if isinstance(source, int) else peer
            peers.record(peers.kinds["sendrecv" if sent else call, peer], began, 0)
            if was_unmatched:
                self.explain_other_tags(error, inbox)
            raise

    def explain_other_tags(self, error: BaseException, inbox: Inbox) -> None:
        """If no message came, add to ``error`` which senders used another tag."""
        if not isinstance(error, StallError | PeerError):
            return
        queued = self._messenger.queued_beside(inbox.address, inbox.senders)
        if senders := {message.source for message in queued if _is_from_send(message)}:
            error.args = (
                f"{error}\nA message from {self._peers.roster.name(*sorted(senders))} is queued "
                "under another tag. If that is the one, pass its tag: no tag matches every "
                "message, not even MPI.ANY_TAG.",
            )

    def read(
        self,
        taken: list[Message],
        get_work: Callable[[], Work],
        out: Any,
        target: Array | None,
        out_spec: Spec | None,
        staged: staging.Staged | None,
    ) -> Any:
        """The value of the message in ``taken``. ``target`` views ``out``."""
        message = taken[0]
        spec, fits = self._comm.prepared[_decode, message.header, out_spec]
        if out_spec and not fits:
            raise self._misfit(get_work(), message, spec, out_spec)
        if message.payload:
            data: Any = self._receive_payload(get_work(), message, spec, target)
        else:
            data = message.eager
            if message.result is None:  # else ``fetch`` has counted it
                self._credits[message.source].note_taken(len(data))
        self._peers.heard_from(message.source)
        if target is None:
            try:
                return buffers.unpack(spec, data)
            except Exception as error:
                self._check_is_readable(get_work, taken, spec, data, error)
                raise
        if data is not target:
            target[...] = np.ndarray(spec[2], spec[1], data)
        return staged.finish(out) if staged else out

    def irecv(self, source: int, tag: int | str, out: Any) -> Receipt:
        inbox = self._usable_inbox("irecv", check_rank("source", source, self._comm.size), tag)
        return Receipt(self, self._peers, inbox, out)

    def fetch(self, message: Message) -> None:
        """Let its sender go on: start to receive it, into memory of its own."""
        with self._messenger.lock:
            if not message.payload:
                if message.result is None:
                    self._credits[message.source].note_taken(len(message.eager))
                    message.result = message.eager
            elif not message.payload.is_started:
                message.result = recvbuf = buffers.allocate(self._spec(message))
                self._messenger.receive_into(message, [as_bytes(recvbuf)])

    def probe(self, source: int | None, tag: int | str) -> Probed | None:
        if not (source is None or type(source) is int):
            source = check_rank("source", source, self._comm.size)
        address, senders, _ = self._usable_inbox("probe", source, tag)
        if (message := self._messenger.probe(address, senders)) is None:
            return None
        return Probed(self._indexes[message.source], self.nbytes(message))

    def nbytes(self, message: Message) -> int:
        return buffers.nbytes(self._spec(message)) if message.payload else len(message.eager)

    def checked_sources(self, sources: Iterable[int]) -> frozenset[int]:
        listed = list(sources) if isinstance(sources, Iterable) else []
        if not listed:
            raise ConfigError(
                f"sources is {sources!r}. Give a list of one or more ranks, or None for all."
            )
        return frozenset(check_rank("a source", each, self._comm.size) for each in listed)

    def _usable_inbox(self, call: str, source: Sources, tag: int | str) -> Inbox:
        self._comm.check_usable(call, False)
        if type(tag) is not int:
            check_tag(tag)
        inbox: Inbox = self._comm.prepared[self._inbox, source, tag]
        return inbox

    def _inbox(self, comm: Communicator, source: Sources, tag: int | str) -> Inbox:
        call, members = "recv_any", self._peers.members
        senders: Collection[int] = self._indexes.keys()
        if isinstance(source, frozenset):
            senders = {members[each] for each in source}
            self._peers.follow(senders)
        elif source is not None:
            call, senders = "recv", (members[check_rank("source", source, comm.size)],)
        label = call if tag == 0 else f"{comm.group.name}.{call}(tag={tag!r:.40})"
        return Inbox(self._peers.address_of_tag(tag), senders, label)

    def _spec(self, message: Message) -> Spec:
        spec: Spec = self._comm.prepared[_decode, message.header, None][0]
        return spec

    def _check_none_has_left(self, inbox: Inbox, get_work: Callable[[], Work]) -> None:
        """The messages that had come by then go first. Later ones must not put the error off."""
        address, senders, _ = inbox
        for peer in sorted(self._peers.departures().keys() & senders):
            if not self._messenger.peek(address, (peer,)):
                count = self._messenger.count(address, senders)
                ahead = min(count, self._ahead_of_departure.get((address, peer), count))
                self._ahead_of_departure[address, peer] = max(0, ahead - 1)
                if not ahead:
                    self._peers.raise_if_left(get_work, peer)

    def _receive_payload(
        self, work: Work, message: Message, spec: Spec, target: Array | None
    ) -> object:
        assert message.payload
        if not message.payload.is_started:  # else an earlier call began it
            recvbuf, may_lend = target, self._peers.may_lend(work, message.source)
            if recvbuf is None or not (recvbuf.flags.c_contiguous and may_lend):
                recvbuf = buffers.allocate(spec)
            message.result = recvbuf
            self._messenger.receive_into(message, [as_bytes(recvbuf)])
        self._peers.await_received(work, message)
        return message.result

    def _put_back(
        self, work: Work, address: Address, taken: list[Message], target: Array | None
    ) -> None:
        """A value that is in ``out`` must be copied, since the caller may change that now."""
        payload = taken[0].payload if taken else None
        if payload and payload.is_started and target is not None and taken[0].result is target:
            is_lost = functools.partial(self._messenger.is_lost, taken[0])
            self._peers.see_through(work, lambda: payload.is_done or is_lost(), target.nbytes)
            if payload.is_done:
                (taken[0].result,) = map(np.copy, (target,))  # in one step; see ``interrupts``
        sources = [message.source for message in taken]
        self._messenger.put_back(address, taken)
        for source in sources:  # another thread may have posted a receive meanwhile
            self.posted.match(address, source)

    def _check_is_readable(
        self,
        get_work: Callable[[], Work],
        taken: list[Message],
        spec: Spec,
        data: Any,
        error: Exception,
    ) -> None:
        """Unless ``error`` was an interrupt, drop the message and say who sent it."""
        if interrupts.is_repeatable(error, buffers.unpack, spec, data):
            sender = self._peers.roster.name(taken.pop().source)
            raise buffers.unreadable(get_work().label, sender, error) from error

    def target(
        self, label: str, out: Any
    ) -> tuple[Array | None, Spec | None, staging.Staged | None]:
        """The view of ``out``, or of the host array that stands in for it, and its spec."""
        if out is None:
            return None, None, None
        try:
            if type(out) is np.ndarray and out.flags.writeable:  # the usual case, kept short
                return out, (buffers.ARRAY, out.dtype, out.shape), None
            staged = staging.stage("recv", None, out)
            target, form = buffers.writable(staged.out if staged else out)
        except Unusable as error:
            raise MismatchError(f"{self._peers.work(label, 0).label}: {error}.") from None
        return target, (form, target.dtype, target.shape), staged

    def _misfit(self, work: Work, message: Message, spec: Spec, out_spec: Spec) -> MismatchError:
        return MismatchError(
            f"{work.label}: {self._peers.roster.name(message.source)} sent "
            f"{buffers.describe(spec)}, but out is {buffers.describe(out_spec)}. The message is "
            "still there: receive it with an out that fits, or with none."
        )

    def _check_not_hopeless(self, label: str, address: Address) -> None:
        has_come = functools.partial(self._messenger.peek, address, self._indexes)
        # Look again last, since a thread may send just before it ends.
        if not has_come() and len(threads.active_threads()) == 1 and not has_come():
            shown = self._peers.work(label, 0).label
            raise PeerError(f"{shown} has nobody to hear from. Start more processes.")


def _is_from_send(message: Message) -> bool:
    """Whether its header is a spec. Collectives and servers queue messages on the group too."""
    if not message.header.startswith(_PICKLE_START):
        return False
    try:
        form, _, shape = pickle.loads(message.header)
    except Exception:
        return False
    return isinstance(form, str) and isinstance(shape, tuple)


def _decode(comm: Communicator, header: bytes, out_spec: Spec | None) -> tuple[Spec, bool]:
    """What a message holds, and whether that fits ``out``."""
    form, dtype, shape = pickle.loads(header)
    spec = (form, np.dtype(dtype), shape)
    return spec, out_spec is not None and buffers.layout(spec) == buffers.layout(out_spec)
