"""One ordered stream of eager messages between each pair of processes.

So once "I have left" is read, so is everything sent before it. The Messenger's lock guards all of
this. A packet that an interrupt leaves half handled is read again, and known by its serial number.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable

from rolemaker._util.interrupts import END
from rolemaker.transport.message import (
    CONTROL,
    FRAGMENT,
    NO_PAYLOAD,
    PACKET,
    Address,
    Incoming,
    Message,
    Transfer,
)
from rolemaker.transport.wire import PACKET_TAG, Request, Wire

_MOST_POSTED = 64  # receives kept posted; past this, one is posted when a probe finds its packet
_HEAD, _pack, _unpack = PACKET.size, PACKET.pack, PACKET.unpack_from
_ONE_READ = 7 << 10  # UCX reads 8 KiB from a socket in one call
_ALWAYS_PACKET_TAG = itertools.repeat(PACKET_TAG)


class Streams:
    def __init__(
        self,
        wire: Wire,
        deliver: Callable[[Address, Message], None],
        on_fragment: Callable[[], None],
        with_bells: Container[int],
    ) -> None:
        """``deliver`` must set the message's ``is_delivered``. Until then it is called again."""
        # By peer, the serial number of the last message that was not a control message.
        self.sent: dict[int, int] = {}
        self.received: dict[int, int] = {}
        self.sending: dict[int, list[Request]] = defaultdict(list)  # has every peer ever sent to
        self.backlog: set[int] = set()  # peers with packets that MPI has not taken yet
        self._wire, self._deliver, self._on_fragment = wire, deliver, on_fragment
        self._with_bells = with_bells
        self._capacity = wire.packet_bytes - _HEAD
        self._most_at_once = min(self._capacity, _ONE_READ)
        self._serials = itertools.count(1)
        self._uncounted: dict[int, int] = {}
        # One receive for each peer. MPICH 5.0 over TCP loses messages to one posted for any source.
        self._posted: dict[int, Request] = {}
        self._is_read: dict[int, bool] = {}  # then the next poll posts again, while it waits anyway
        self._buffers: dict[int, bytearray] = {}
        self._latest: dict[int, Message | None] = {}  # while it is being read
        self._fragments: dict[int, dict[int, bytearray]] = {}

    def send(
        self,
        dest: int,
        address: Address,
        header: bytes,
        eager: bytes,
        payload: tuple[int, int, bool] = NO_PAYLOAD,
        transfer: Transfer | None = None,
        sends: Iterable[Request] = (),
    ) -> bool:
        """Send a message, and start the lazy ``sends`` of its payload, in one step.

        True if MPI has taken its packets already.
        """
        serial, (group, tag), split = next(self._serials), address, len(header)
        packets: list[bytes] = []
        if split + len(eager) > self._most_at_once:
            packets, header, eager = self._leading_fragments(header, eager, dest)
        head = _pack(serial, group, tag, len(header) + len(eager), split, len(packets), *payload)
        packets.append(b"".join((head, header, eager)))
        queue, counted = self.sending[dest], self._uncounted if group == CONTROL else self.sent
        new = map(self._wire.isend, packets, (dest,) * len(packets), _ALWAYS_PACKET_TAG)
        if transfer is None:
            queue[END], counted[dest] = new, serial
        else:
            pieces = transfer.requests
            queue[END], pieces[END], transfer.is_started, counted[dest] = new, sends, True, serial
        if len(queue) == 1 and queue[0].Test():
            if queue and not queue[-1]:  # unless a signal handler has just sent another
                del queue[:]
            return True
        self.backlog.add(dest)
        return False

    def _leading_fragments(
        self, header: bytes, eager: bytes, dest: int
    ) -> tuple[list[bytes], bytes, bytes]:
        """The packets before a message's last, and the two parts that are left for that.

        MPI reads a long packet over several calls, and shows nothing until the last. So an empty
        fragment goes first, which keeps awake a receiver that no bell can wake.
        """
        size, parts = self._capacity, [] if dest in self._with_bells else [memoryview(b"")]
        if len(header) + len(eager) > size:
            body = memoryview(header + eager)
            parts += (body[at : at + size] for at in range(0, len(body), size))
            header, eager = b"", bytes(parts.pop())
        fragments = [
            _pack(0, FRAGMENT, at, len(part), 0, 0, *NO_PAYLOAD) + part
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
            queue = self.sending[peer]
            while queue and queue[0].Test():
                del queue[0]
                has_moved = True
            if not queue:
                self.backlog.discard(peer)
        return has_moved

    def read_from(self, source: int, polls: range) -> None:
        """Read one packet from ``source``, if one comes within so many polls."""
        if self._is_read.get(source, True):
            self._post_receive(source)
        test = self._posted[source].Test
        for _ in polls:
            if test():
                self._read(source)
                return

    def read_all(self) -> None:
        posted, wire = self._posted, self._wire
        while True:
            wire.test_some(list(posted.values()))
            if not all(posted.values()):
                for source in [source for source, request in posted.items() if not request]:
                    if not self._is_read[source]:
                        self._read(source)
                    if len(posted) <= _MOST_POSTED:
                        self._post_receive(source)
                    else:
                        del posted[source], self._buffers[source]
            elif (source := wire.probe()) is None or source in posted:  # type: ignore[assignment]
                return
            else:
                self._post_receive(source)

    def close(self) -> None:
        for request in filter(None, self._posted.values()):
            request.Cancel()
            request.Test()

    def _post_receive(self, source: int) -> None:
        buffer = self._buffers.get(source)
        if buffer is None:
            buffer = self._buffers[source] = bytearray(self._wire.packet_bytes)
        receive = map(self._wire.irecv, (buffer,), (source,), _ALWAYS_PACKET_TAG)
        (self._posted[source],), self._is_read[source] = receive, False

    def _read(self, source: int) -> None:
        buffer = self._buffers[source]
        serial, group, tag, length, split, fragments, mpi_tag, pieces, needs_seal = _unpack(buffer)
        end, message = _HEAD + length, self._latest.get(source)
        if group == FRAGMENT:
            self._fragments.setdefault(source, {})[tag] = buffer[_HEAD:end]
            self._on_fragment()
        else:
            if message is None or message.serial != serial:
                if fragments and any(self._fragments[source].values()):
                    parts = map(self._fragments[source].get, range(fragments))
                    buffer = bytearray().join([buffer[:_HEAD], *parts, buffer[_HEAD:end]])  # type: ignore[list-item]
                    end = len(buffer)
                header, eager = bytes(buffer[_HEAD : _HEAD + split]), buffer[_HEAD + split : end]
                payload = Incoming(source, mpi_tag, pieces, needs_seal) if pieces else None
                message = self._latest[source] = Message(source, serial, header, eager, payload)
            if not message.is_delivered:
                self._deliver((group, tag), message)
            if group != CONTROL:
                self.received[source] = serial
            if fragments:
                self._fragments.pop(source, None)
        self._is_read[source], self._latest[source] = True, None
