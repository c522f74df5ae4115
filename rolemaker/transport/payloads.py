"""Moving large buffers: a message's payload, with its receipt and seal, or a collective's.

The Messenger's lock guards all state here, and ``Messenger.progress`` drives the transfers.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from rolemaker._util.interrupts import END
from rolemaker.transport.message import (
    PIECE,
    RECEIPT,
    SEAL,
    Incoming,
    Message,
    Outgoing,
    Transfer,
    divide,
    pieces_of,
)
from rolemaker.transport.packets import completes
from rolemaker.transport.wire import Bytes, Request, Wire

if TYPE_CHECKING:
    from rolemaker.transport.messenger import Messenger

_AWAKE_AFTER_PIECE = 1.0  # seconds; if no transfer has moved for so long, a wait may sleep
_DROPPED = b"dropped"  # a receipt's header


class Payloads:
    def __init__(self, messenger: "Messenger", wire: Wire) -> None:
        self.outgoing: dict[int, Outgoing] = {}  # by tag, until done
        self.moving: dict[Transfer, None] = {}  # the transfers that both ends have started
        self._messenger, self._lock, self._wire = messenger, messenger.lock, wire
        self._tags = itertools.count()
        self._unsealed: dict[tuple[int, int], Incoming] = {}  # by source and tag
        self.dead: set[int] = set()
        self._abandoned: list[Transfer] = []  # MPI may use their memory for as long as it runs

    # Sending

    def prepare(
        self, message: Outgoing, is_paced: bool
    ) -> tuple[tuple[int, int, bool], Iterable[Request]]:
        """The payload's fields for the packet's head, and lazy sends of its pieces."""
        pieces = pieces_of(message.payload)
        if pieces:
            message.tag = message.tag or 1 + next(self._tags) % self._wire.tag_limit
            self.outgoing[message.tag] = message
        summary = (message.tag, len(pieces), message.needs_seal)
        if is_paced or message.is_deferred:
            message.unsent, pieces = pieces, []
        return summary, self._sends(message, pieces)

    def _sends(self, message: Outgoing, pieces: Iterable[Bytes]) -> Iterable[Request]:
        return map(self._wire.isend, pieces, *map(itertools.repeat, (message.dest, message.tag)))

    def send_piece(self, message: Outgoing) -> None:
        with self._lock:
            if message.unsent and message.dest not in self.dead:
                piece = message.unsent.pop(0)
                try:
                    message.requests.append(self._wire.isend(piece, message.dest, message.tag))
                except self._wire.faults as error:
                    self._fail(message, error)
        self._messenger.ring(message.dest)

    def give_back(self, message: Outgoing) -> None:
        """Seal a borrowed payload, so that the caller may change its arrays again.

        If the payload is not all sent yet, the seal carries a copy.
        """
        with self._lock:
            if message.is_started and message.needs_seal:
                if message.seal is None:
                    seal = Outgoing(message.dest, (SEAL, message.tag), b"", ())
                    if message.finished < len(message.requests):
                        seal.payload = message.payload
                        seal.copy_payload()
                    message.seal = seal
                self._messenger.start(message.seal)

    def note_receipt(self, tag: int, receipt: Message) -> None:
        if outgoing := self.outgoing.get(tag):
            outgoing.is_taken, self.moving[outgoing] = receipt.header != _DROPPED, None
            self._messenger.stay_awake(_AWAKE_AFTER_PIECE)

    # Receiving

    def expect_seal(self, incoming: Incoming) -> None:
        self._unsealed[incoming.source, incoming.tag] = incoming

    def note_seal(self, tag: int, seal: Message) -> None:
        if sealed := self._unsealed.get((seal.source, tag)):
            sealed.seal = seal
        if not sealed or sealed.is_dropped:
            self.drop(seal)

    def receive_into(self, message: Message, buffers: Sequence[Bytes]) -> None:
        """Start filling buffers of the sizes that were sent.

        The caller must then wait until ``message.payload``, if any, is done.
        """
        eager, payload = divide(buffers)
        data, at = np.frombuffer(message.eager, np.uint8), 0
        for buffer in eager:
            buffer[:] = data[at : at + buffer.size]
            at += buffer.size
        if message.payload:
            self._receive(message.payload, pieces_of(payload))

    def drop(self, message: Message) -> None:
        """Accept a payload that nobody wants, so that its sender's requests end."""
        with self._lock:
            if incoming := message.payload:
                incoming.is_dropped = True
                if not incoming.is_started:
                    self._receive(incoming, [np.empty(PIECE, np.uint8)] * incoming.pieces)
                if incoming.seal:
                    self.drop(incoming.seal)

    def drop_unsealed(self) -> None:
        for incoming in list(self._unsealed.values()):
            self.drop(Message(incoming.source, b"", bytearray(), incoming))

    def _receive(self, incoming: Incoming, pieces: Sequence[object]) -> None:
        with self._lock:
            if not incoming.is_started and incoming.source not in self.dead:
                receipt = _DROPPED if incoming.is_dropped else b""
                self._messenger.post(incoming.source, (RECEIPT, incoming.tag), receipt)
                where = map(itertools.repeat, (incoming.source, incoming.tag))
                self.start_requests(incoming, map(self._wire.irecv, pieces, *where), pieces)

    # Progress

    def start_requests(
        self, transfer: Transfer, requests: Iterable[Request], buffers: Sequence[object]
    ) -> None:
        """Start the lazy ``requests``, and drive them from now on. Safe to repeat."""
        with self._lock:
            if transfer.is_started or (self.dead and not self.dead.isdisjoint(transfer.peers)):
                return
            transfer.buffers, moving = buffers, self.moving
            try:
                transfer.requests[END], transfer.is_started, moving[transfer] = requests, True, None
            except self._wire.faults as error:
                self._fail(transfer, error)
            else:
                self._messenger.stay_awake(_AWAKE_AFTER_PIECE)

    def advance(self, transfer: Transfer, polls: range | None = None) -> None:
        """Test the transfer's requests. With ``polls``, first poll for its last request."""
        try:
            if transfer in self.moving and (
                not (polls and transfer.requests) or completes(transfer.requests[-1].Test, polls)
            ):
                self._advance(transfer)
        except self._wire.faults as error:
            tested = transfer.requests[transfer.finished :]
            if tested and tested[0] and tested[-1]:  # the error was about some other request
                self._messenger.note_fault(None, error)
            else:
                self._fail(transfer, error)

    def _fail(self, transfer: Transfer, error: Exception) -> None:
        """Abandon a transfer. It is never tested again, since a failed request looks done."""
        self.moving.pop(transfer, None)
        transfer.is_started = True
        self._abandoned.append(transfer)
        self._messenger.note_broken_transfer(transfer.peers, error)

    def _advance(self, transfer: Transfer) -> None:
        requests, messenger = transfer.requests, self._messenger
        while transfer.finished < len(requests):
            if not requests[transfer.finished].Test():
                return
            transfer.finished += 1
            messenger.stay_awake(_AWAKE_AFTER_PIECE)
        if isinstance(transfer, Outgoing):
            if transfer.unsent:
                if transfer.is_deferred:
                    requests[END], transfer.unsent = self._sends(transfer, transfer.unsent), []
                return
            self.give_back(transfer)
            self.outgoing.pop(transfer.tag, None)
        elif isinstance(transfer, Incoming) and transfer.needs_seal:
            if not (transfer.is_dropped or self._is_sealed(transfer)):
                return
            self._unsealed.pop((transfer.source, transfer.tag), None)
        elif transfer.later:
            requests[END], transfer.later = transfer.later, None
            return
        transfer.is_done, transfer.buffers = True, ()
        self.moving.pop(transfer, None)
        messenger.allow_sleep_if_idle()
        messenger.ring(messenger.rank)

    def _is_sealed(self, incoming: Incoming) -> bool:
        if incoming.seal and (copy := incoming.seal.payload):
            self._receive(copy, incoming.buffers)
            return copy.is_done
        return incoming.seal is not None

    # Ending

    def is_idle(self) -> bool:
        """Whether all messages' payloads are complete. Collectives' transfers do not count."""
        return not (
            any(outgoing.is_started for outgoing in self.outgoing.values())
            or any(isinstance(transfer, Incoming) for transfer in self.moving)
        )

    def abandon(self, peer: int) -> None:
        """Forget the transfers that need a dead peer."""
        self.dead.add(peer)
        self._abandoned += [t for t in (*self.outgoing.values(), *self.moving) if peer in t.peers]
        self.outgoing = {tag: out for tag, out in self.outgoing.items() if out.dest != peer}
        self.moving = {transfer: None for transfer in self.moving if peer not in transfer.peers}

    def detach(self, stand_in: Wire) -> list[Transfer]:
        """Use ``stand_in`` in place of MPI. Returns the transfers that never ended."""
        lost, self.moving, self._wire = [*self._abandoned, *self.moving], {}, stand_in
        return lost
