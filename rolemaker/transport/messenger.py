"""All point-to-point traffic of one process: for ``send``, collectives, servers and control.

No call here waits, since the peer may be stopped. MPI moves data only while it is called, so every
wait calls ``progress``, and does not sleep while ``is_transferring``.
"""

import functools
import itertools
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np

from rolemaker._util.interrupts import END, Section
from rolemaker.transport.doorbell import Doorbell
from rolemaker.transport.message import (
    CONTROL,
    PIECE,
    RECEIPT,
    SEAL,
    Address,
    Incoming,
    Message,
    Outgoing,
    Transfer,
    divide,
    pieces_of,
)
from rolemaker.transport.packets import take_packet
from rolemaker.transport.streams import Streams
from rolemaker.transport.wire import Bytes, MemoryNetwork, Request, Wire

# A transfer that has not moved for this long is taken to wait for its peer, and sleep is allowed.
_PAYLOAD_STILLNESS, _PACKET_STILLNESS = 1.0, 0.02
_DROPPED = b"dropped"  # a receipt's header
_PROGRESS = "A call of rolemaker"

Handler = Callable[[Message], None]


class Messenger:
    def __init__(self, wire: Wire, bells: Mapping[int, Doorbell]) -> None:
        self.rank, self.size = wire.rank, wire.size
        self.bells = bells  # of the processes on this host
        self.awake_until = 0.0  # 0 while nothing is in flight
        self.activity = 0  # messages that this process chose to send or take
        self.polls = 0
        self._section = Section()
        self.lock = self._section.lock  # handlers run under it, so it guards their state too
        self._wire = wire
        self._streams = self._new_streams()
        self._queues: dict[Address, OrderedDict[int, list[Message]]] = defaultdict(OrderedDict)
        self._handlers: dict[Address, Handler] = {}
        self._closed_groups: set[int] = set()
        self._is_closed = False
        self._unreachable: set[int] = set()
        self._dead: set[int] = set()
        self._tags = itertools.count()
        self._outgoing: dict[int, Outgoing] = {}  # by tag, until done
        self._unsealed: dict[tuple[int, int], Incoming] = {}  # by source and tag
        self._moving: dict[Transfer, None] = {}  # both ends have started these
        self._abandoned: list[object] = []  # MPI may use this memory for as long as it runs

    def _new_streams(self) -> Streams:
        on_fragment = functools.partial(self._stay_awake, _PACKET_STILLNESS)
        return Streams(self._wire, self._deliver, on_fragment, self.bells)

    # Sending

    def post(self, dest: int, address: Address, header: bytes, eager: bytes = b"") -> bool:
        """Send a message that has no payload. True if it is out of this process's hands."""
        with self.lock:
            if dest in self._unreachable and address[0] != RECEIPT:
                return True
            self.activity += address[0] != CONTROL
            if dest == self.rank:
                self._deliver(address, Message(dest, header, bytearray(eager), None))
                return True
            is_out = self._streams.post(dest, address, header, eager)
            if not is_out:
                self._stay_awake(_PACKET_STILLNESS)
        if bell := self.bells.get(dest):
            bell.ring()
        return is_out

    def start(self, message: Outgoing, is_paced: bool = False) -> None:
        """Send a message to another process, unless that has been done.

        If it ``is_paced``, each piece of its payload waits for a call of ``send_piece``.
        """
        dest = message.dest
        with self.lock:
            if not message.is_started and dest not in self._unreachable:
                pieces = pieces_of(message.payload)
                if pieces:
                    message.tag = message.tag or 1 + next(self._tags) % self._wire.tag_limit
                    self._outgoing[message.tag] = message
                self.activity += 1
                payload = (message.tag, len(pieces), message.needs_seal)
                if is_paced:
                    message.unsent, pieces = pieces, []
                sends = map(self._wire.isend, pieces, *map(itertools.repeat, (dest, message.tag)))
                if not self._streams.send(
                    dest, message.address, message.header, message.eager, payload, message, sends
                ):
                    self._stay_awake(_PACKET_STILLNESS)
            if not message.payload:
                message.is_done = True
        self._ring(dest)

    def send_piece(self, message: Outgoing) -> None:
        with self.lock:
            if message.unsent:
                piece = message.unsent.pop(0)
                message.requests.append(self._wire.isend(piece, message.dest, message.tag))
        self._ring(message.dest)

    def give_back(self, message: Outgoing) -> None:
        """End the loan of a borrowed payload. If it is not all sent, a copy follows it."""
        with self.lock:
            if message.is_started and message.needs_seal:
                if message.seal is None:
                    seal = Outgoing(message.dest, (SEAL, message.tag), b"", ())
                    if message.finished < len(message.requests):
                        seal.payload = message.payload
                        seal.copy_payload()
                    message.seal = seal
                self.start(message.seal)

    def backlog(self, dest: int) -> int:
        """About how many packets for ``dest`` MPI has not taken yet."""
        stream = self._streams.outbound.get(dest)
        return len(stream.requests) if stream else 0

    def flush(self, dest: int, polls: range) -> bool:
        """Whether MPI takes all those packets within so many polls."""
        with self.lock, self._section.entry(_PROGRESS):
            self.polls += 1
            is_out = self._streams.flush_to(dest, polls)
            if is_out and not (self._moving or self._streams.is_busy()):
                self.awake_until = 0.0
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

    def take(self, address: Address, sources: Collection[int], taken: list[Message]) -> bool:
        """Move that message to ``taken``, in one step, so that an interrupt cannot lose it."""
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

    def poll(self, address: Address, source: int, taken: list[Message], polls: range) -> bool:
        """As ``take``, but it also polls for the next packet, and takes that if it fits."""
        with self.lock:
            if address in self._queues and self.take(address, (source,), taken):
                return True
            if self._is_closed:
                return False
            with self._section.entry(_PROGRESS):
                self.polls += 1
                stream = self._streams.inbound[source]
                if take_packet(stream, address, taken, polls):
                    self.activity += 1
                    return True
                if stream.request:
                    return False
                self._streams.read(stream)
            return self.take(address, (source,), taken)

    def put_back(self, address: Address, taken: list[Message]) -> None:
        """Undo ``take``."""
        with self.lock:
            if taken:
                queue = self._queues[address].setdefault(taken[0].source, [])
                queue[:0], taken[:] = taken, ()

    def receive_into(self, message: Message, buffers: Sequence[Bytes]) -> None:
        """Fill buffers of the sizes that were sent. Wait for ``message.payload`` to be done."""
        eager, payload = divide(buffers)
        data, at = np.frombuffer(message.eager, np.uint8), 0
        for buffer in eager:
            buffer[:] = data[at : at + buffer.size]
            at += buffer.size
        if message.payload:
            self._receive(message.payload, pieces_of(payload))

    def drop(self, message: Message) -> None:
        """Accept a payload that nobody wants, so that its sender's requests end."""
        with self.lock:
            if incoming := message.payload:
                incoming.is_dropped = True
                if not incoming.is_started:
                    self._receive(incoming, [np.empty(PIECE, np.uint8)] * incoming.pieces)
                if incoming.seal:
                    self.drop(incoming.seal)

    def _receive(self, incoming: Incoming, pieces: Sequence[object]) -> None:
        with self.lock:
            if not incoming.is_started and incoming.source not in self._dead:
                receipt = _DROPPED if incoming.is_dropped else b""
                self.post(incoming.source, (RECEIPT, incoming.tag), receipt)
                where = map(itertools.repeat, (incoming.source, incoming.tag))
                self.start_requests(incoming, map(self._wire.irecv, pieces, *where), pieces)

    def _deliver(self, address: Address, message: Message) -> None:
        group, tag = address
        if (incoming := message.payload) and incoming.needs_seal:
            self._unsealed[message.source, incoming.tag] = incoming
        if group == RECEIPT:
            if outgoing := self._outgoing.get(tag):
                outgoing.is_taken, self._moving[outgoing] = message.header != _DROPPED, None
                self._stay_awake(_PAYLOAD_STILLNESS)
        elif group == SEAL:
            if sealed := self._unsealed.get((message.source, tag)):
                sealed.seal = message
            if not sealed or sealed.is_dropped:
                self.drop(message)
        elif group != CONTROL and (self._is_closed or group in self._closed_groups):
            self.drop(message)
        elif handler := self._handlers.get(address):
            handler(message)
        else:
            queue = self._queues[address].setdefault(message.source, [])
            queue[END], message.is_delivered = (message,), True
        message.is_delivered = True
        if group != CONTROL:
            self._ring(self.rank)  # the message may be for another thread

    # Progress

    def start_requests(
        self, transfer: Transfer, requests: Iterable[Request], buffers: Sequence[object]
    ) -> None:
        """Start the lazy ``requests``, unless that has been done, and drive them from now on."""
        with self.lock:
            if not transfer.is_started:
                transfer.buffers, moving = buffers, self._moving
                transfer.requests[END], transfer.is_started, moving[transfer] = requests, True, None
                self._stay_awake(_PAYLOAD_STILLNESS)

    def progress(self, source: int | None = None) -> None:
        """Drive MPI, and sort the messages that have come: all, or the next from ``source``."""
        with self.lock, self._section.entry(_PROGRESS):
            self.polls += 1
            streams = self._streams
            if source is None:
                streams.read_all()
            else:
                streams.read_from(source)
            if streams.backlog and streams.flush(streams.backlog):
                self._stay_awake(_PACKET_STILLNESS)
            if self._moving:
                for transfer in list(self._moving):
                    self._advance(transfer)
            elif self.awake_until and not streams.is_busy():
                self.awake_until = 0.0

    def poll_transfer(self, transfer: Transfer, polls: range) -> None:
        """Drive only this transfer, for so many polls at most."""
        with self.lock, self._section.entry(_PROGRESS):
            self.polls += 1
            if transfer in self._moving:
                test = transfer.requests[-1].Test
                for _ in polls:
                    if test():
                        self._advance(transfer)
                        return

    def is_transferring(self) -> bool:
        """Whether data is on its way to or from this process, which therefore must not sleep."""
        return self.awake_until > 0 and time.monotonic() < self.awake_until

    def has_sends_pending(self) -> bool:
        return bool(self._outgoing or self._streams.backlog)

    def _ring(self, rank: int) -> None:
        if bell := self.bells.get(rank):
            bell.ring()

    def _stay_awake(self, seconds: float) -> None:
        self.awake_until = max(self.awake_until, time.monotonic() + seconds)

    def _advance(self, transfer: Transfer) -> None:
        requests = transfer.requests
        while transfer.finished < len(requests):
            if not requests[transfer.finished].Test():
                return
            transfer.finished += 1
            self._stay_awake(_PAYLOAD_STILLNESS)
        if isinstance(transfer, Outgoing):
            if transfer.unsent:
                return
            self.give_back(transfer)
            self._outgoing.pop(transfer.tag, None)
        elif isinstance(transfer, Incoming) and transfer.needs_seal:
            if not (transfer.is_dropped or self._is_sealed(transfer)):
                return
            self._unsealed.pop((transfer.source, transfer.tag), None)
        transfer.is_done, transfer.buffers = True, ()
        del self._moving[transfer]
        if not (self._moving or self._streams.is_busy()):
            self.awake_until = 0.0
        self._ring(self.rank)

    def _is_sealed(self, incoming: Incoming) -> bool:
        if incoming.seal and (copy := incoming.seal.payload):
            self._receive(copy, incoming.buffers)
            return copy.is_done
        return incoming.seal is not None

    # What the peers have got

    def positions(self) -> tuple[dict[int, int], dict[int, int]]:
        """By peer, how many messages were sent and received, control messages apart."""
        with self.lock:
            return self._streams.counts()

    def contacts(self) -> set[int]:
        """Every process that this one has sent to."""
        return set(self._streams.outbound) - self._dead

    # Ending

    def close_group(self, group: int) -> None:
        """Free a group's messages, and drop those that come later."""
        with self.lock:
            self._closed_groups.add(group)
            self._handlers = {at: each for at, each in self._handlers.items() if at[0] != group}
            self._drop_queued([address for address in self._queues if address[0] == group])

    def forget_group(self, group: int) -> None:
        """Every member has closed it, so nothing more can come."""
        self._closed_groups.discard(group)

    def close(self) -> None:
        """From now on drop all but control messages, so that no peer's send stays pending."""
        with self.lock:
            self._is_closed = True
            self._drop_queued(list(self._queues))
            for incoming in list(self._unsealed.values()):
                self.drop(Message(incoming.source, b"", bytearray(), incoming))

    def _drop_queued(self, addresses: Iterable[Address]) -> None:
        for address in addresses:
            for message in itertools.chain(*self._queues[address].values()):
                self.drop(message)
            del self._queues[address]

    def stop_sending_to(self, peer: int) -> None:
        """It is about to exit. It still gets receipts, since it waits for those."""
        self._unreachable.add(peer)

    def abandon(self, peer: int) -> None:
        """It is dead, so wait for no transfer to or from it."""
        with self.lock:
            self._unreachable.add(peer)
            self._dead.add(peer)
            self._streams.backlog.discard(peer)
            lost: list[Transfer] = [out for out in self._outgoing.values() if out.dest == peer]
            lost += [t for t in self._moving if isinstance(t, Incoming) and t.source == peer]
            stream = self._streams.outbound[peer]
            self._abandoned += [lost, stream.requests]
            stream.requests = []
            self._outgoing = {tag: out for tag, out in self._outgoing.items() if out.dest != peer}
            self._moving = {transfer: None for transfer in self._moving if transfer not in lost}

    def is_idle(self) -> bool:
        """Whether every message is through. A collective that was given up may never be."""
        with self.lock, self._section.entry(_PROGRESS):
            self._streams.flush(self._streams.outbound)
            return not (
                any(map(self.backlog, list(self._streams.outbound)))
                or any(outgoing.is_started for outgoing in self._outgoing.values())
                or any(isinstance(transfer, Incoming) for transfer in self._moving)
            )

    def detach(self) -> list[object]:
        """Touch MPI no more: daemon threads may still call in after it has ended.

        Returns what must stay alive for as long as MPI runs.
        """
        with self.lock:
            self._streams.close()
            kept = [*self._abandoned, *self._moving]
            self._wire = MemoryNetwork(1).wires[0]
            self._streams = self._new_streams()
            self._unreachable, self._moving, self.bells = set(range(self.size)), {}, {}
            self.awake_until = 0.0
            return kept
