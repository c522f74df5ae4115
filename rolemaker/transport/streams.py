"""One ordered stream of eager messages between each pair of processes.

Because of the order, a process that has read a peer's "I have left" has read all its earlier
messages. The Messenger's lock guards all state here. A packet that an interrupt leaves half handled
is read again.
"""

import contextlib
from collections.abc import Callable, Container, Iterable
from typing import TypeVar

from rolemaker._util.interrupts import END
from rolemaker.transport.message import CONTROL, FRAGMENT, Address, Incoming, Message, Transfer
from rolemaker.transport.packets import (
    ALWAYS_PACKET_TAG,
    HEAD,
    NO_PAYLOAD,
    ONCE,
    Inbound,
    Outbound,
    completes,
    is_flushed,
    send_packet,
)
from rolemaker.transport.wire import PACKET_TAG, MemoryNetwork, Request, Wire

_MOST_POSTED = 64  # the most receives kept posted; other peers are found by a probe
_HEAD, _pack, _unpack = HEAD.size, HEAD.pack, HEAD.unpack_from
_ONE_READ = 7 << 10  # UCX reads 8 KiB from a socket in one call
_Stream = TypeVar("_Stream")


class _ByPeer(dict[int, _Stream]):
    """Makes a peer's stream when it is first used."""

    def __init__(self, make: Callable[[int], _Stream]) -> None:
        self._make = make
        self.stand_ins: dict[int, _Stream] = {}  # for dead peers; these never call MPI

    def __missing__(self, peer: int) -> _Stream:
        return self.stand_ins.get(peer) or self.setdefault(peer, self._make(peer))


class Streams:
    # ``csrc/packets.c`` accesses these slots directly.
    __slots__ = ("__dict__", "_most_at_once", "inbound", "outbound")

    def __init__(
        self,
        wire: Wire,
        deliver: Callable[[Address, Message], None],
        on_fragment: Callable[[], None],
        with_bells: Container[int],
        on_fault: Callable[[int | None, Exception], None],
    ) -> None:
        """``deliver`` is called again for a message until it sets ``is_delivered``.

        ``on_fault`` gets the peer whose stream an MPI error has broken, if any, and the error.
        """
        counts: dict[int, int] = {}
        self.outbound = _ByPeer(lambda dest: Outbound(wire, dest))
        self.inbound = _ByPeer(lambda source: Inbound(wire, source, counts.get(source, 0)))
        self.backlog: set[int] = set()  # peers with packets that MPI has not taken yet
        self._evicted_counts = counts  # of inbound streams that were freed for their memory
        self._wire, self._deliver, self._on_fragment = wire, deliver, on_fragment
        self._with_bells, self._on_fault = with_bells, on_fault
        self._discarded: list[Request] = []  # receives of what dead peers had sent
        self._capacity = wire.packet_bytes - _HEAD
        self._most_at_once = min(self._capacity, _ONE_READ)
        self._fragments: dict[int, dict[int, bytearray]] = {}

    def counts(self) -> tuple[dict[int, int], dict[int, int]]:
        """How many messages were sent to and received from each peer, not counting control."""
        sent = {peer: stream.count for peer, stream in list(self.outbound.items())}
        received = self._evicted_counts | {peer: each.count for peer, each in self.inbound.items()}
        return _without_zeros(sent), _without_zeros(received)

    # Sending

    def post(self, dest: int, address: Address, header: bytes, eager: bytes, polls: range) -> bool:
        """Send a message that has no payload. True if MPI has taken all its packets.

        Otherwise the caller must add ``dest`` to the ``backlog``.
        """
        if len(header) + len(eager) > self._most_at_once:
            return self.send(dest, address, header, eager, NO_PAYLOAD, Transfer(), ())
        return send_packet(self.outbound[dest], address, header, eager, polls)

    def send(
        self,
        dest: int,
        address: Address,
        header: bytes,
        eager: bytes,
        payload: tuple[int, int, bool],
        transfer: Transfer,
        sends: Iterable[Request],
    ) -> bool:
        """As ``post``, and start the lazy ``sends`` of the message's payload in the same step."""
        (group, tag), split, stream = address, len(header), self.outbound[dest]
        packets: list[bytes] = []
        if split + len(eager) > self._most_at_once:
            packets, header, eager = self._leading_fragments(header, eager, dest)
        head = _pack(group, tag, len(header) + len(eager), split, len(packets), *payload)
        packets.append(b"".join((head, header, eager)))
        queue, pieces, step = stream.requests, transfer.requests, group != CONTROL
        new = map(stream.isend, packets, (dest,) * len(packets), ALWAYS_PACKET_TAG)
        start = new, sends, True
        (queue[END], pieces[END], transfer.is_started), stream.count = start, stream.count + step
        return is_flushed(queue, ONCE)

    def _leading_fragments(
        self, header: bytes, eager: bytes, dest: int
    ) -> tuple[list[bytes], bytes, bytes]:
        """All of a message's packets but the last, and the header and eager bytes left over.

        MPI reads a long packet over several calls, and reports nothing until the last. So a
        receiver that no bell can wake first gets an empty fragment, which keeps it awake.
        """
        size, parts = self._capacity, [] if dest in self._with_bells else [memoryview(b"")]
        if len(header) + len(eager) > size:
            body = memoryview(header + eager)
            parts += (body[at : at + size] for at in range(0, len(body), size))
            header, eager = b"", bytes(parts.pop())
        fragments = [
            _pack(FRAGMENT, at, len(part), 0, 0, *NO_PAYLOAD) + part
            for at, part in enumerate(parts)
        ]
        return fragments, header, eager

    def is_busy(self) -> bool:
        """Whether some message is partly sent or partly received."""
        return bool(self.backlog or self._fragments)

    def flush(self, peers: Iterable[int]) -> bool:
        """Forget the packets that MPI has taken. True if there were any."""
        has_moved = False
        for peer in list(peers):
            queue = self.outbound[peer].requests
            try:
                while queue and queue[0].Test():
                    del queue[0]
                    has_moved = True
            except self._wire.faults as error:
                self.note_send_fault(peer, error)
            if not queue:
                self.backlog.discard(peer)
        return has_moved

    def flush_to(self, dest: int, polls: range) -> bool:
        """Poll until MPI has taken every packet for ``dest``. False if the ``polls`` run out."""
        queue = self.outbound[dest].requests
        inbound = self.inbound[dest]
        if inbound.is_read:  # the peer may be flushing too, and waiting for our receive
            self._post_receive(inbound)

        def is_out() -> bool:
            self.flush([dest])
            return not queue or dest not in self.outbound

        return completes(is_out, polls)

    def note_send_fault(self, dest: int, error: Exception) -> None:
        """Report an error from a send.

        The stream is intact if all its requests are still active, since MPI may raise another
        request's error from any call.
        """
        queue = self.outbound[dest].requests
        self._on_fault(None if len(queue) and all(queue) else dest, error)

    # Receiving

    def read_from(self, source: int) -> None:
        """Read one packet from ``source``, if one has come."""
        stream = self.inbound[source]
        try:
            if stream.is_read:
                stream.post_receive()
            has_come = stream.request.Test()
        except self._wire.faults as error:
            self.note_receive_fault(source, error)
            return
        if has_come:
            self.read(stream)

    def note_receive_fault(self, source: int, error: Exception) -> None:
        stream = self.inbound[source]
        self._on_fault(source if stream.is_read or not stream.request else None, error)

    def _post_receive(self, stream: Inbound) -> bool:
        try:
            stream.post_receive()
        except self._wire.faults as error:
            self._on_fault(stream.source, error)
        return not stream.is_read

    def _are_pending(self, requests: list[Request]) -> bool:
        """Whether all the posted receives are still pending."""
        if all(requests):
            try:
                self._wire.test_some(requests)
            except self._wire.faults as error:
                ended = (each.source for each in self.inbound.values() if not each.request)
                self._on_fault(next(ended, None), error)
        return all(requests)

    def _probe(self) -> int | None:
        try:
            return self._wire.probe()
        except self._wire.faults as error:
            self._on_fault(None, error)
            return None

    def may_have_news(self) -> bool:
        """Whether ``read_all`` could have anything to do."""
        inbound, wire, requests = self.inbound, self._wire, []
        for stream in inbound.values():
            if stream.is_read:
                return True
            requests.append(stream.request)
        # Over TCP each MPI call is a system call, so probe only if some peer has no stream.
        has_strangers = len(inbound) - (wire.rank in inbound) < wire.size - 1
        return not self._are_pending(requests) or (has_strangers and self._probe() is not None)

    def read_all(self) -> None:
        inbound = self.inbound
        while True:
            requests = []
            for stream in list(inbound.values()):
                if stream.is_read:
                    if len(inbound) > _MOST_POSTED:
                        self._evicted_counts[stream.source] = stream.count
                        del inbound[stream.source]
                        continue
                    if not self._post_receive(stream):
                        continue
                requests.append(stream.request)
            if not self._are_pending(requests):
                for stream in [stream for stream in inbound.values() if not stream.request]:
                    self.read(stream)
            elif (source := self._probe()) is None or source in inbound:
                return
            elif source not in inbound.stand_ins:
                self._post_receive(inbound[source])
            else:  # left unread, this packet would hide all others from the probe
                self._discard_packet(source)
                return

    def _discard_packet(self, source: int) -> None:
        with contextlib.suppress(*self._wire.faults):
            recvbuf = bytearray(self._wire.packet_bytes)
            self._discarded[END] = map(self._wire.irecv, [recvbuf], [source], [PACKET_TAG])

    def read(self, stream: Inbound) -> None:
        """Handle the packet that has come."""
        source, buffer, message = stream.source, stream.buffer, stream.latest
        group, tag, length, split, fragments, mpi_tag, pieces, needs_seal = _unpack(buffer)
        end = _HEAD + length
        if group == FRAGMENT:
            self._fragments.setdefault(source, {})[tag] = buffer[_HEAD:end]
            self._on_fragment()
            stream.is_read = True
            return
        if message is None:
            if fragments and any(self._fragments[source].values()):
                parts = map(self._fragments[source].get, range(fragments))
                buffer = bytearray().join([buffer[:_HEAD], *parts, buffer[_HEAD:end]])  # type: ignore[list-item]
                end = len(buffer)
            header, eager = bytes(buffer[_HEAD : _HEAD + split]), buffer[_HEAD + split : end]
            payload = Incoming(source, mpi_tag, pieces, needs_seal) if pieces else None
            message = stream.latest = Message(source, header, eager, payload)
        if not message.is_delivered:
            self._deliver((group, tag), message)
        if fragments:
            self._fragments.pop(source, None)
        stream.count, stream.is_read, stream.latest = stream.count + (group != CONTROL), True, None

    # Ending

    def abandon(self, peer: int) -> list[object]:
        """Forget the streams to and from a dead peer. Returns memory that MPI may still use."""
        streams = self.inbound.pop(peer, None), self.outbound.pop(peer, None)
        nowhere = MemoryNetwork(1).wires[0]
        self.inbound.stand_ins[peer] = Inbound(nowhere, peer, 0)
        self.outbound.stand_ins[peer] = Outbound(nowhere, 0)
        self.backlog.discard(peer)
        self._fragments.pop(peer, None)
        return [streams, self._discarded]

    def close(self) -> None:
        for stream in self.inbound.values():
            if not stream.is_read and stream.request:
                with contextlib.suppress(*self._wire.faults):
                    stream.request.Cancel()
                    stream.request.Test()


def _without_zeros(counts: dict[int, int]) -> dict[int, int]:
    """Leave out the streams that carried only control messages, which are not progress."""
    return {peer: count for peer, count in counts.items() if count}
