"""All point-to-point traffic of one process: for ``send``, collectives, servers and control.

No call here waits, since the peer may be stopped. MPI moves data only while it is called, so every
wait calls ``progress``, and does not sleep while ``is_transferring``. This file matches messages
to their addresses; ``streams`` carries their packets, and ``payloads`` their large buffers.
"""

import functools
import itertools
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from types import MethodType

from rolemaker._util.compiled import core
from rolemaker._util.interrupts import END, Section
from rolemaker.transport.doorbell import Doorbell
from rolemaker.transport.message import CONTROL, RECEIPT, SEAL, Address, Message, Outgoing, Transfer
from rolemaker.transport.packets import ONCE, Inbound, Outbound, take_packet
from rolemaker.transport.payloads import Payloads
from rolemaker.transport.streams import Streams
from rolemaker.transport.wire import MemoryNetwork, Wire

_AWAKE_AFTER_PACKET = 0.02  # seconds; if no packet has moved for so long, a wait may sleep
_PROGRESS = "A call of rolemaker"

Handler = Callable[[Message], None]


class Messenger:
    """``post`` and ``poll`` run in C if the core is built, and hand unusual cases to Python."""

    # ``csrc/packets.c`` accesses these slots directly.
    __slots__ = (
        *("__dict__", "activity", "bells", "lock", "polls", "_faults"),
        *("_in_progress", "_is_closed", "_queues", "_streams", "_unreachable"),
    )

    def __init__(self, wire: Wire, bells: Mapping[int, Doorbell]) -> None:
        self.rank, self.size = wire.rank, wire.size
        self.bells = dict(bells)  # of the processes on this host
        self.awake_until = 0.0  # no wait sleeps before this time; 0 if nothing is in flight
        self.activity = 0  # messages that this process chose to send or take
        self.polls = 0
        self.alerts = 0  # goes up with news that makes every wait run its check at once
        # By peers: when MPI failed in a transfer with them, and the error. News of a death should
        # soon explain it.
        self.broken: dict[Collection[int], tuple[float, str]] = {}
        self.on_fault: Callable[[], None] | None = None  # runs under the lock
        self._faults = wire.faults
        self._section = Section()
        self.lock = self._section.lock  # handlers run under it, so it guards their state too
        self._in_progress = self._section.entry(_PROGRESS)
        self.post, self.poll = self._post, self._poll
        if core:
            self.post = MethodType(core.messenger_post, self)
            self.poll = MethodType(core.messenger_poll, self)
        self._streams = self._new_streams(wire)
        self._payloads = payloads = Payloads(self, wire)
        self.send_piece, self.give_back = payloads.send_piece, payloads.give_back
        self.receive_into, self.drop = payloads.receive_into, payloads.drop
        self.start_requests, self.dead = payloads.start_requests, payloads.dead
        self._queues: dict[Address, OrderedDict[int, list[Message]]] = defaultdict(OrderedDict)
        # By address and source: the posted receive's callback for a newly queued message.
        self.expected: dict[tuple[Address, int], Callable[[Address, int], None]] = {}
        # Tasks for the next ``progress``, left by code that must not take the lock.
        self.chores: list[Callable[[], None]] = []
        self._handlers: dict[Address, Handler] = {}
        self._closed_groups: set[int] = set()
        self._is_closed = False
        self._unreachable: set[int] = set()
        self._abandoned: list[object] = []  # MPI may use this memory for as long as it runs

    def _new_streams(self, wire: Wire) -> Streams:
        on_fragment = functools.partial(self.stay_awake, _AWAKE_AFTER_PACKET)
        return Streams(wire, self._deliver, on_fragment, self.bells, self.note_fault)

    # Sending

    def _post(
        self, dest: int, address: Address, header: bytes, eager: bytes = b"", polls: range = ONCE
    ) -> bool:
        """Send a message that has no payload. True if nothing of it is left to send.

        That may take several ``polls``: Open MPI completes most sends only once the peer has read
        them.
        """
        with self.lock:
            if dest in self._unreachable and address[0] != RECEIPT:
                return True
            self.activity += address[0] != CONTROL
            if dest == self.rank:
                self._deliver(address, Message(dest, header, bytearray(eager), None))
                return True
            try:
                is_out = self._streams.post(dest, address, header, eager, polls)
            except self._faults as error:
                return self._post_failed(dest, error)
            if not is_out:
                self._note_backlog(dest)
        if bell := self.bells.get(dest):
            bell.ring()
        return is_out

    def _post_failed(self, dest: int, error: Exception) -> bool:
        self._streams.note_send_fault(dest, error)
        if is_pending := bool(self.backlog(dest)):
            self._note_backlog(dest)
        return not is_pending

    def start(self, message: Outgoing, is_paced: bool = False) -> None:
        """Start sending a message to another process. Safe to repeat.

        With ``is_paced``, each piece of the payload waits for a call of ``send_piece``.
        """
        dest = message.dest
        with self.lock:
            if not message.is_started and dest not in self._unreachable:
                payload, sends = self._payloads.prepare(message, is_paced)
                self.activity += 1
                head = dest, message.address, message.header, message.eager
                try:
                    if not self._streams.send(*head, payload, message, sends):
                        self._note_backlog(dest)
                except self._faults as error:
                    if message.is_started:
                        self._post_failed(dest, error)
                    else:
                        self.note_fault(dest, error)
            if not message.payload:
                message.is_done = True
        self.ring(dest)

    def _note_backlog(self, dest: int) -> None:
        with self.lock:
            self._streams.backlog.add(dest)
            self.stay_awake(_AWAKE_AFTER_PACKET)

    def backlog(self, dest: int) -> int:
        """About how many packets for ``dest`` MPI has not taken yet."""
        stream = self._streams.outbound.get(dest)
        return len(stream.requests) if stream else 0

    def flush(self, dest: int, polls: range) -> bool:
        """Poll until MPI has taken every packet for ``dest``. False if the ``polls`` run out."""
        with self.lock, self._section.entry(_PROGRESS):
            self.polls += 1
            is_out = self._streams.flush_to(dest, polls)
            self.allow_sleep_if_idle()
            return is_out

    # Receiving

    def subscribe(self, address: Address, handler: Handler) -> None:
        """Handle messages as they come. After an interrupt, one may be handled a second time."""
        with self.lock:
            self._handlers[address] = handler

    def unsubscribe(self, address: Address) -> None:
        self.subscribe(address, self.drop)

    def peek(self, address: Address, sources: Collection[int]) -> Message | None:
        """The next message at ``address`` from any of ``sources``, who are served in turn."""
        with self.lock:
            if by_source := self._queues.get(address):
                for source, queue in by_source.items():
                    if queue and source in sources:
                        return queue[0]
        return None

    def probe(self, address: Address, sources: Collection[int]) -> Message | None:
        """``progress`` followed by ``peek``, at half the cost when there is no traffic."""
        with self.lock:
            streams, is_busy = self._streams, self.chores or self._payloads.moving
            if is_busy or streams.backlog or streams.may_have_news():
                self.progress()
            return self.peek(address, sources) if address in self._queues else None

    def count(self, address: Address, sources: Collection[int]) -> int:
        """How many messages from ``sources`` have come, and are not taken."""
        with self.lock:
            by_source = self._queues.get(address, OrderedDict())
            return sum(len(queue) for source, queue in by_source.items() if source in sources)

    def queued_beside(self, address: Address, sources: Collection[int]) -> list[Message]:
        """The next message of each of ``sources`` under each other tag of the address's group."""
        with self.lock:
            return [
                queue[0]
                for (group, tag), by_source in self._queues.items()
                if group == address[0] and tag != address[1]
                for source, queue in by_source.items()
                if queue and source in sources
            ]

    def take(self, address: Address, sources: Collection[int], taken: list[Message]) -> bool:
        """Move the next message to ``taken``, in one step, so that no interrupt can lose it."""
        with self.lock:
            message = self.peek(address, sources)
            if message is None:
                return False
            by_source, source = self._queues[address], message.source
            queue = by_source[source]
            queue[:1], taken[END] = (), (message,)
            self.activity += 1
            if queue:
                by_source.move_to_end(source)
            elif len(by_source) == 1:
                del self._queues[address]
            else:
                del by_source[source]
            return True

    def _poll(self, address: Address, source: int, taken: list[Message], polls: range) -> bool:
        """As ``take``, but also poll for the next packet, and take it if it is for ``address``."""
        with self.lock:
            if address in self._queues and self.take(address, (source,), taken):
                return True
            if self._is_closed:
                return False
            with self._section.entry(_PROGRESS):
                self.polls += 1
                stream = self._streams.inbound[source]
                try:
                    if take_packet(stream, address, taken, polls):
                        self.activity += 1
                        return True
                except self._faults as error:
                    return self._poll_failed(source, error)
                if stream.request:
                    return False
                self._streams.read(stream)
            return self.take(address, (source,), taken)

    def _poll_failed(self, source: int, error: Exception) -> bool:
        self._streams.note_receive_fault(source, error)
        return False

    def put_back(self, address: Address, taken: list[Message]) -> None:
        """Undo ``take``."""
        with self.lock:
            if taken and self.is_lost(taken[0]):
                # Its sender's later messages go too, so that none is received out of order.
                self._queues.get(address, OrderedDict()).pop(taken[0].source, None)
                del taken[:]
            elif taken:
                queue = self._queues[address].setdefault(taken[0].source, [])
                queue[:0], taken[:] = taken, ()

    def _deliver(self, address: Address, message: Message) -> None:
        group, tag = address
        if (incoming := message.payload) and incoming.needs_seal:
            self._payloads.expect_seal(incoming)
        if group == RECEIPT:
            self._payloads.note_receipt(tag, message)
        elif group == SEAL:
            self._payloads.note_seal(tag, message)
        elif group != CONTROL and (self._is_closed or group in self._closed_groups):
            self.drop(message)
        elif handler := self._handlers.get(address):
            handler(message)
        else:
            queue = self._queues[address].setdefault(message.source, [])
            queue[END], message.is_delivered = (message,), True
            if self.expected and (match := self.expected.get((address, message.source))):
                match(address, message.source)
        message.is_delivered = True
        if group != CONTROL:
            self.ring(self.rank)  # the message may be for another thread

    # Progress

    def progress(self, source: int | None = None) -> None:
        """Drive MPI, and sort the messages that have come: all, or the next from ``source``."""
        with self.lock, self._section.entry(_PROGRESS):
            self.polls += 1
            while self.chores:
                self.chores[-1]()
                self.chores.pop()
            streams = self._streams
            if source is None:
                streams.read_all()
            else:
                streams.read_from(source)
            if streams.backlog and streams.flush(streams.backlog):
                self.stay_awake(_AWAKE_AFTER_PACKET)
            if moving := self._payloads.moving:
                for transfer in list(moving):
                    self._payloads.advance(transfer)
            elif self.awake_until:
                self.allow_sleep_if_idle()

    def poll_transfer(self, transfer: Transfer, polls: range) -> None:
        """Drive only this transfer, for at most ``polls``."""
        with self.lock, self._section.entry(_PROGRESS):
            self.polls += 1
            self._payloads.advance(transfer, polls)

    def is_transferring(self) -> bool:
        """Whether data is on its way to or from this process, which therefore must not sleep."""
        return self.awake_until > 0 and time.monotonic() < self.awake_until

    def has_sends_pending(self) -> bool:
        return bool(self._payloads.outgoing or self._streams.backlog)

    def stay_awake(self, seconds: float) -> None:
        self.awake_until = max(self.awake_until, time.monotonic() + seconds)

    def allow_sleep_if_idle(self) -> None:
        if not (self._payloads.moving or self._streams.is_busy()):
            self.awake_until = 0.0

    def ring(self, rank: int) -> None:
        """Wake that process, if it sleeps on this host."""
        if bell := self.bells.get(rank):
            bell.ring()

    # Message counts and contacts

    def message_counts(self) -> tuple[dict[int, int], dict[int, int]]:
        """How many messages were sent to and received from each peer, not counting control."""
        with self.lock:
            return self._streams.counts()

    def contacts(self) -> set[int]:
        """Every process that this one has sent to."""
        return set(self._streams.outbound)

    # Dead peers

    def note_fault(self, peer: int | None, error: Exception) -> None:
        """Record an error from MPI. A ``peer`` is given if its stream broke, and is abandoned."""
        if peer is not None:
            self.abandon(peer)
            self.broken.setdefault((peer,), (time.monotonic(), str(error)))
        if self.on_fault:
            self.on_fault()

    def note_broken_transfer(self, peers: Collection[int], error: Exception) -> None:
        self.broken.setdefault(peers, (time.monotonic(), str(error)))
        self.note_fault(next(iter(peers)) if len(peers) == 1 else None, error)

    def abandon(self, peer: int) -> None:
        """Give up all transfers with ``peer``, and read no more from it even if it comes back."""
        with self.lock:
            self._abandoned += self._streams.abandon(peer)
            self._unreachable.add(peer)
            self._payloads.abandon(peer)
            for by_source in self._queues.values():
                if queue := by_source.get(peer):
                    queue[:] = itertools.takewhile(lambda each: not self.is_lost(each), queue)

    def is_lost(self, message: Message) -> bool:
        """Whether the sender died before the whole payload had arrived."""
        payload = message.payload
        return payload is not None and not payload.is_done and message.source in self.dead

    def is_moving_with(self, peer: int) -> bool:
        with self.lock:
            return any(peer in transfer.peers for transfer in self._payloads.moving)

    # Ending

    def close_group(self, group: int) -> None:
        """Free a group's messages, and drop those that come later."""
        with self.lock:
            self._closed_groups.add(group)
            self._handlers = {at: each for at, each in self._handlers.items() if at[0] != group}
            self.expected = {at: each for at, each in self.expected.items() if at[0][0] != group}
            self._drop_queued([address for address in self._queues if address[0] == group])

    def forget_group(self, group: int) -> None:
        """Forget a group that every member has closed, since no more messages can come for it."""
        self._closed_groups.discard(group)

    def close(self) -> None:
        """From now on drop all but control messages, so that no peer's send stays pending."""
        with self.lock:
            self._is_closed, self.expected = True, {}
            self._drop_queued(list(self._queues))
            self._payloads.drop_unsealed()

    def _drop_queued(self, addresses: Iterable[Address]) -> None:
        for address in addresses:
            for message in itertools.chain(*self._queues[address].values()):
                self.drop(message)
            del self._queues[address]

    def stop_sending_to(self, peer: int) -> None:
        """Send ``peer``, which is about to exit, nothing more but the receipts it waits for."""
        self._unreachable.add(peer)

    def is_idle(self) -> bool:
        """Whether all messages are complete.

        Collectives do not count: one that was given up may never end.
        """
        with self.lock, self._section.entry(_PROGRESS):
            peers = self.contacts()
            self._streams.flush(peers)
            return not any(map(self.backlog, peers)) and self._payloads.is_idle()

    def detach(self) -> list[object]:
        """Stop using MPI, since daemon threads may still call the messenger after MPI has ended.

        Returns the objects that must stay alive for as long as MPI runs.
        """
        with self.lock:
            self._streams.close()
            stand_in = MemoryNetwork(1).wires[0]
            kept = [*self._abandoned, *self._payloads.detach(stand_in)]
            self._streams = self._new_streams(stand_in)
            self._unreachable, self.awake_until = set(range(self.size)), 0.0
            self.bells.clear()  # so that their memory does not wait for the garbage collector
            return kept


if core:
    core.bind_messenger(Messenger, Streams, Outbound, Inbound, Message)
