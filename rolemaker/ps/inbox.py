"""The requests that come to a server: reading them, receiving their arrays, and replying."""

import pickle
from collections.abc import Sequence
from typing import Any

from rolemaker.collectives.buffers import Array
from rolemaker.ps import arena, packing
from rolemaker.ps.dense import DenseShard
from rolemaker.ps.engine import Engine, Op
from rolemaker.ps.packing import REPLY_HEAD, REQUEST_HEAD, Packed
from rolemaker.ps.session import Session
from rolemaker.transport.message import EAGER_BYTES, Message, Outgoing, pieces_of

_MOST_PREPARED = 1024


class Body:
    """What a request asks for.

    For a prepared request, the body is decoded once and the reply's body encoded once.
    """

    is_prepared = False
    of_reply: bytes | None = None

    def __init__(self, ops: Sequence[Op], layout: packing.Layout, recvbufs: Any) -> None:
        """``recvbufs`` has, by index, where in the arena each pulled array goes.

        It is None if the request does not use the arena.
        """
        self.ops, self.layout, self.recvbufs = ops, layout, recvbufs
        last: Op = ops[-1] if ops else ("", None)
        self.last_kind, self.last_detail = last  # a pull is always last


class Received:
    """One request."""

    arrays: Sequence[Array] = ()
    is_fetched = False  # its payload has been asked for
    blocked_at = 0.0  # when an op was not allowed, if it is still waiting
    idle_clock_when_blocked = 0.0  # that moment, on a clock that stops while the server is busy

    def __init__(self, message: Message, number: int, step: int, body: Body) -> None:
        self.message, self.id, self.step, self.body = message, number, step, body
        self.ops = body.ops  # those that remain

    @classmethod
    def close_for(cls, client: int, failure: str | None) -> "Received":
        """A close request on behalf of a client that left without sending one."""
        body = Body([("close", failure)], ([], 0, 0), None)
        return cls(Message(client, b"", bytearray(), None), -1, 0, body)

    @property
    def is_arriving(self) -> bool:
        return not (self.message.payload is None or self.message.payload.is_done)


class Inbox:
    def __init__(self, session: Session, engine: Engine) -> None:
        self._engine, self._stats, self._address = engine, engine.stats, session.replies
        self._messenger, self._polls = session.peers.messenger, session.peers.message_polls
        self._latest: dict[int, int] = {}  # by client, the id of its last request
        self._arenas: dict[int, arena.MappedArena] = {}  # by client
        self._prepared: dict[bytes, Body] = {}

    def read(self, message: Message) -> Received | None:
        """Decode a request. Returns None for the duplicate that an interrupted client may send."""
        client, header = message.source, message.header
        number, step, self._engine.computing[client], is_prepared = REQUEST_HEAD.unpack_from(header)
        if self._latest.get(client) == number:
            return None
        self._latest[client], encoded = number, header[REQUEST_HEAD.size :]
        body = (is_prepared and self._prepared.get(encoded)) or self._decoded(encoded, is_prepared)
        request = Received(message, number, step, body)
        self._stats.requests += 1
        self._stats.bytes_received += body.layout[2]
        if message.payload is None:
            shared = None if body.recvbufs is None else self._arena_for(request)
            request.arrays = packing.unpack(body.layout[0], message.eager, {}, shared)
        return request

    def _decoded(self, encoded: bytes, is_prepared: bool) -> Body:
        body = Body(*packing.decode(encoded))
        if is_prepared:
            if len(self._prepared) >= _MOST_PREPARED:
                self._prepared.clear()
            self._prepared[encoded], body.is_prepared = body, True
        return body

    def _arena_for(self, request: Received) -> Array | None:
        """The client's arena, if it is mapped here. Also tells the pull where to write its rows."""
        body, mapped = request.body, self._arenas.get(request.message.source)
        shared = mapped.view(request.id) if mapped and body.recvbufs is not None else None
        if body.recvbufs:
            recvbufs = packing.unpack(list(body.recvbufs.values()), None, {}, shared)
            body.last_detail["recvbufs"] = dict(zip(body.recvbufs, recvbufs, strict=True))
        return shared

    def fetch(self, request: Received) -> None:
        """Start receiving the request's payload.

        Until then, a large request takes no memory here.
        """
        layout, request.is_fetched = request.body.layout, True
        buffers, large = packing.recvbufs_for_payload(layout, self._engine.shards.pool, {})
        request.arrays = packing.unpack(layout[0], buffers[0], large, self._arena_for(request))
        self._messenger.receive_into(request.message, buffers)

    def forget(self, client: int) -> None:
        self._arenas.pop(client, None)

    # Replying

    def reply(self, request: Received, result: Any) -> None:
        """``result`` is the result of the request's last op."""
        client, body = request.message.source, request.body
        large: Sequence[Array] = ()
        if body.of_reply is None:
            encoded, block, large, nbytes = self._packed(request, result)
        else:
            encoded, block = body.of_reply, b"".join(result or ())
            nbytes = len(block)
        header = REPLY_HEAD.pack(request.id, self._engine.step) + encoded
        if large or len(block) > EAGER_BYTES:
            message = packing.outgoing(client, self._address, header, block, large)
            self._send_payload(message, self._owners(large, body))
        else:
            self._messenger.post(client, self._address, header, block, self._polls)
        self._stats.bytes_sent += nbytes

    def _packed(self, request: Received, result: Any) -> Packed:
        client, body, in_use = request.message.source, request.body, None
        pulled: list[Any] = result if body.last_kind == "pull" else []
        if body.last_kind == "hello":
            result |= {"maps_arena": self._map_arena(client, body.last_detail["arena"])}
        answer = None if result is None or result is pulled else pickle.dumps(result)
        request.arrays = ()  # drop the views of the arena, so that the client may reuse it at once
        for place, spec in (body.recvbufs or {}).items():
            pulled[place], body.last_detail["recvbufs"] = spec, None
        if client in self._arenas and not body.is_prepared:
            in_use = self._arenas[client].requests_in_use()
        layout, block, large = packing.pack(pulled)
        encoded = packing.encode((answer, layout, in_use))
        if body.is_prepared:
            body.of_reply = encoded
        return encoded, block, large, layout[2]

    def _map_arena(self, client: int, offer: tuple[str, str] | None) -> bool:
        if offer and client in self._messenger.bells and (mapped := arena.mapped(offer)):
            self._arenas[client] = mapped
        return client in self._arenas

    def _owners(self, large: Sequence[Array], body: Body) -> list[DenseShard | None]:
        """For each large array, the dense shard whose ``values`` it is, if any."""
        by_name = self._engine.shards.by_name
        shards = (by_name[name] for name, _, _ in body.last_detail["entries"]) if large else ()
        dense = {id(each.values): each for each in shards if isinstance(each, DenseShard)}
        return [dense.get(id(array)) for array in large]

    def _send_payload(self, message: Outgoing, owners: list[DenseShard | None]) -> None:
        """Each piece of a shard's values travels while the next is being updated."""
        is_paced = any(shard and shard.due for shard in owners)
        self._messenger.start(message, is_paced)
        if not message.is_started:
            return
        owners[:0] = [None] * (len(message.payload) - len(owners))  # the block may be payload too
        for buffer, shard in zip(message.payload, owners, strict=True):
            if is_paced:
                for _ in shard.updated_pieces() if shard else pieces_of([buffer]):
                    self._messenger.send_piece(message)
            if shard:
                shard.add_reader(message)
