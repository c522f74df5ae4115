"""The embedded store: a server for all queries of torch's TCPStore but its queues and barrier."""

import asyncio
import socket
from collections.abc import Sequence

from rolemaker.net import serving
from rolemaker.net.serving import Refused
from rolemaker.store import c10d_wire as wire

MOST_BYTES = 256 << 20  # stored, and being received
_BYTES_PER_KEY = 200  # what Python spends on an entry
_MOST_KEYS_IN_A_QUERY = 4096
_MOST_KEY_BYTES_IN_A_QUERY = 256 << 10


class StoreServer(serving.Server):
    def __init__(self, listeners: Sequence[socket.socket], secret: str | None) -> None:
        super().__init__(listeners, secret)
        self._values: dict[bytes, bytes] = {}
        self._bytes = 0
        # By key, the clients that wait for it, with the keys that each still lacks.
        self._waiting: dict[bytes, dict[asyncio.StreamWriter, set[bytes]]] = {}

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        greeting = wire.VALIDATE + wire.MAGIC
        lacking: set[bytes] = set()
        limit = self._loop.call_later(serving.SILENCE_LIMIT, writer.transport.abort)
        try:
            for byte in greeting:
                if (await reader.readexactly(1))[0] != byte:
                    raise Refused
            while True:
                limit.cancel()
                query = await reader.readexactly(1)
                limit = self._loop.call_later(serving.SILENCE_LIMIT, writer.transport.abort)
                writer.write(await self._answer(query, reader, writer, lacking))
                await writer.drain()
        finally:
            limit.cancel()
            self._stop_waiting(writer, lacking)

    async def _answer(
        self,
        query: bytes,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        lacking: set[bytes],
    ) -> bytes:
        values = self._values
        match query:
            case wire.PING:
                return await reader.readexactly(4)
            case wire.CANCEL_WAIT:
                self._stop_waiting(writer, lacking)
                return wire.WAIT_CANCELED
            case wire.CHECK | wire.WAIT:
                absent = {key for key in await self._keys(reader) if key not in values}
                if query == wire.CHECK or not absent:
                    return wire.NOT_READY if absent else wire.READY
                self._stop_waiting(writer, lacking)
                lacking |= absent
                for key in absent:
                    self._waiting.setdefault(key, {})[writer] = lacking
            case wire.GET | wire.MULTI_GET:
                keys = [await self._key(reader)] if query == wire.GET else await self._keys(reader)
                for value in [values.get(key, b"") for key in keys]:
                    writer.write(wire.frame(value))
                    await writer.drain()  # so that only one value at a time is copied
            case wire.SET | wire.MULTI_SET:
                count = (
                    1 if query == wire.SET else await self._length(reader, _MOST_KEYS_IN_A_QUERY)
                )
                for _ in range(count):
                    self._put(await self._key(reader), await self._value(reader))
            case wire.APPEND:
                key, value = await self._key(reader), await self._value(reader)
                self._put(key, values.get(key, b"") + value)
            case wire.ADD:
                key = await self._key(reader)
                (step,) = wire.NUMBER.unpack(await reader.readexactly(wire.NUMBER.size))
                total = int(values.get(key, b"0")[:40]) + step
                if not -(2**63) <= total < 2**63:
                    raise Refused
                self._put(key, b"%d" % total)
                return wire.NUMBER.pack(total)
            case wire.COMPARE_SET:
                key, expected = await self._key(reader), await self._value(reader)
                value = await self._value(reader, held=len(expected))
                if values.get(key, b"") == expected:
                    self._put(key, value)
                return wire.frame(values.get(key, expected))  # torch answers so for an absent key
            case wire.DELETE_KEY:
                key = await self._key(reader)
                if (old := values.pop(key, None)) is not None:
                    self._bytes -= len(old) + len(key) + _BYTES_PER_KEY
                return wire.NUMBER.pack(old is not None)
            case wire.NUM_KEYS:
                return wire.NUMBER.pack(len(values))
            case wire.LIST_KEYS:
                return wire.NUMBER.pack(len(values)) + b"".join(map(wire.frame, values))
            case _:
                raise Refused
        return b""

    async def _key(self, reader: asyncio.StreamReader) -> bytes:
        return await self._frame(reader, wire.MOST_KEY_BYTES)

    async def _value(self, reader: asyncio.StreamReader, held: int = 0) -> bytes:
        return await self._frame(reader, wire.MOST_VALUE_BYTES, held)

    async def _keys(self, reader: asyncio.StreamReader) -> list[bytes]:
        keys, room = [], _MOST_KEY_BYTES_IN_A_QUERY
        for _ in range(await self._length(reader, _MOST_KEYS_IN_A_QUERY)):
            keys.append(await self._frame(reader, min(room, wire.MOST_KEY_BYTES)))
            room -= len(keys[-1])
        return keys

    async def _length(self, reader: asyncio.StreamReader, limit: int) -> int:
        length: int = wire.LENGTH.unpack(await reader.readexactly(wire.LENGTH.size))[0]
        if length > limit:
            raise Refused
        return length

    async def _frame(self, reader: asyncio.StreamReader, limit: int, held: int = 0) -> bytes:
        length = await self._length(reader, limit)
        self._charge(length + held)
        try:
            return await reader.readexactly(length)
        finally:
            self._bytes -= length + held

    def _charge(self, count: int) -> None:
        if self._bytes + count > MOST_BYTES:
            raise Refused
        self._bytes += count

    def _put(self, key: bytes, value: bytes) -> None:
        if len(value) > wire.MOST_VALUE_BYTES:
            raise Refused
        old = self._values.get(key)
        self._charge(len(value) + (len(key) + _BYTES_PER_KEY if old is None else -len(old)))
        self._values[key] = value
        for writer, lacking in self._waiting.pop(key, {}).items():
            lacking.discard(key)
            if not lacking:
                writer.write(wire.STOP_WAITING)

    def _stop_waiting(self, writer: asyncio.StreamWriter, lacking: set[bytes]) -> None:
        while lacking:
            key = lacking.pop()
            del self._waiting[key][writer]
            if not self._waiting[key]:
                del self._waiting[key]
