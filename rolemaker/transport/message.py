"""What a message is, and how it is cut into packets and pieces.

A message is an address, a header and any number of buffers. The header and the small buffers travel
eagerly, in packets. Each large buffer is payload: MPI moves it in pieces, once the receiver has
said where it goes.
"""

from collections.abc import Collection, Iterable, Sequence

from rolemaker.transport.wire import Bytes, Request

Address = tuple[int, int]  # a group's id and a tag

# Ids that no group has. Control messages are about the job, and count as nobody's progress.
CONTROL, FRAGMENT, RECEIPT, SEAL = -1, -2, -3, -4

EAGER_BYTES = 64 << 10  # of a message's buffers in all
_ALWAYS_EAGER = 8 << 10  # for one buffer: copying this costs less than a transfer of its own
PIECE = 2 << 20  # far below the 2 GiB of an MPI without large counts, and small enough to pipeline


class Transfer:
    """MPI requests that are started together. It keeps their memory alive until they are done."""

    peers: Collection[int] = ()  # the death of any of these ends it
    later: Iterable[Request] | None = None  # lazy requests, to start once the others are done

    def __init__(self, buffers: Sequence[object] = ()) -> None:
        self.buffers = buffers
        self.requests: list[Request] = []
        self.finished = 0  # of the requests
        self.is_started = False
        self.is_done = False


class Outgoing(Transfer):
    """A message to send. It is done when the receiver has asked for its payload, and has it all.

    A *borrowed* payload is read from the caller's memory, which may change once the caller gives
    up. So its receiver waits for a *seal*: word that it did not, or else a copy to take instead.
    """

    def __init__(
        self,
        dest: int,
        address: Address,
        header: bytes,
        buffers: Sequence[Bytes],
        is_borrowed: bool = False,
    ) -> None:
        eager, self.payload = divide(buffers)
        super().__init__()
        self.dest, self.address, self.header, self.peers = dest, address, header, (dest,)
        self.eager = b"".join(eager)  # type: ignore[arg-type]
        self.tag = 0
        self.unsent: list[Bytes] = []  # pieces that are still being made, or are deferred
        self.is_deferred = False  # MPI gets the pieces only once the receiver has asked for them
        self.needs_seal = is_borrowed and bool(self.payload)
        self.seal: Outgoing | None = None
        self.is_taken: bool | None = None  # False if the receiver dropped it

    def copy_payload(self) -> None:
        """Before starting: the caller may then change its arrays at once."""
        self.payload = [buffer.copy() for buffer in self.payload]


class Incoming(Transfer):
    """The payload of a message that has come."""

    def __init__(self, source: int, tag: int, pieces: int, needs_seal: bool) -> None:
        super().__init__()
        self.source, self.tag, self.pieces, self.peers = source, tag, pieces, (source,)
        self.needs_seal = needs_seal
        self.seal: Message | None = None
        self.is_dropped = False


class Message:
    """``csrc/packets.c`` makes these too, and sets each field."""

    __slots__ = ("eager", "header", "is_delivered", "payload", "result", "source")

    def __init__(
        self, source: int, header: bytes, eager: bytearray, payload: Incoming | None
    ) -> None:
        self.source = source
        self.header = header
        self.eager = eager  # the small buffers, joined
        self.payload = payload
        self.is_delivered = False
        self.result: object = None  # what it is being received into


def divide(buffers: Sequence[Bytes]) -> tuple[list[Bytes], list[Bytes]]:
    """The eager buffers and the payload. The sizes alone decide, so both ends agree."""
    eager, payload, total = [], [], 0
    for buffer in buffers:
        if buffer.size <= _ALWAYS_EAGER or total + buffer.size <= EAGER_BYTES:
            eager.append(buffer)
            total += buffer.size
        else:
            payload.append(buffer)
    return eager, payload


def pieces_of(payload: Sequence[Bytes]) -> list[Bytes]:
    return [buffer[at : at + PIECE] for buffer in payload for at in range(0, buffer.size, PIECE)]
