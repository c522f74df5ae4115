"""The arrays of a request or a reply, as one message.

Small arrays are joined in a block, so that many tables cost one transfer. Large ones are sent from
their own memory, and received in place. Those in a client's arena are not sent at all.
"""

import marshal
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rolemaker.collectives.buffers import Array, as_bytes
from rolemaker.ps.memory import Pool
from rolemaker.transport.message import EAGER_BYTES, Address, Outgoing
from rolemaker.transport.wire import Bytes

# A request's id, its client's step and seconds of computing, and whether it is a prepared one.
REQUEST_HEAD = struct.Struct("<qqd?")
REPLY_HEAD = struct.Struct("<qq")  # the request's id, and the server's step

IN_BLOCK, IN_PAYLOAD, IN_ARENA = range(3)

Spec = tuple[str, tuple[int, ...], int, int, int]  # dtype, shape, where it is, its offset, bytes
Layout = tuple[list[Spec], int, int]  # specs, bytes of the block, bytes of all the arrays
Packed = tuple[bytes, bytes, Sequence[Array], int]  # body, block, large arrays, bytes of all arrays


def encode(body: Any) -> bytes:
    """Encode what follows a head. Bodies hold only plain values, for which marshal beats pickle."""
    return marshal.dumps(body, 2)


decode = marshal.loads


def pack(arrays: Sequence[Any]) -> tuple[Layout, bytes, list[Array]]:
    """The layout, the block and the large arrays.

    Each of ``arrays`` is a contiguous array, or the ``Spec`` of one in the arena.
    """
    specs, small, large, offset, total = [], [], [], 0, 0
    for array in arrays:
        if type(array) is tuple:
            specs.append(array)
            total += array[-1]
            continue
        nbytes = array.nbytes
        total += nbytes
        if nbytes > EAGER_BYTES:
            specs.append((array.dtype.char, array.shape, IN_PAYLOAD, 0, nbytes))
            large.append(array)
            continue
        if padding := -offset % array.itemsize:
            small.append(bytes(padding))
            offset += padding
        specs.append((array.dtype.char, array.shape, IN_BLOCK, offset, nbytes))
        small.append(array)
        offset += nbytes
    return (specs, offset, total), b"".join(small), large


def outgoing(
    dest: int, address: Address, header: bytes, block: bytes, large: Sequence[Array]
) -> Outgoing:
    return Outgoing(dest, address, header, [np.frombuffer(block, np.uint8), *map(as_bytes, large)])


def unpack(
    specs: Sequence[Spec], block: Any, large: Mapping[int, Array], arena: Array | None = None
) -> list[Any]:
    """The arrays that ``specs`` describe. With no ``arena``, those in the arena are None."""
    arrays: list[Any] = []
    for dtype, shape, where, offset, _ in specs:
        if where == IN_BLOCK:
            arrays.append(np.ndarray(shape, dtype, block, offset))
        elif where == IN_PAYLOAD:
            arrays.append(large[len(arrays)])
        else:
            arrays.append(None if arena is None else np.ndarray(shape, dtype, arena, offset))
    return arrays


def recvbufs_for_payload(
    layout: Layout, pool: Pool, recvbufs: Mapping[int, Array]
) -> tuple[list[Bytes], dict[int, Array]]:
    """The buffers to receive a message into, its block first; and its large arrays, by index.

    A large array is taken from ``recvbufs`` if its index is there, and otherwise from the pool.
    """
    specs, block_bytes, _ = layout
    large = {}
    for at, (dtype, shape, where, _, _) in enumerate(specs):
        if where == IN_PAYLOAD:
            large[at] = recvbufs[at] if at in recvbufs else pool.empty(shape, dtype)
    return [pool.empty((block_bytes,), "B"), *map(as_bytes, large.values())], large
