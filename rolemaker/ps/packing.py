"""The arrays of a request or a reply, as one message.

Small arrays are joined in a block, so that many tables cost one transfer. Large ones are moved
from where they lie to where they are wanted.
"""

from collections.abc import Sequence

import numpy as np

from rolemaker.collectives.buffers import Array, as_bytes
from rolemaker.ps.memory import Pool
from rolemaker.transport.message import EAGER_BYTES, Address, Message, Outgoing
from rolemaker.transport.wire import Bytes

Spec = tuple[str, tuple[int, ...], int]  # dtype, shape, and offset in the block or _LARGE
Layout = tuple[list[Spec], int, int]  # with the bytes of the block, and of all the arrays

_LARGE = -1
_ALIGNMENT = 16


def pack(arrays: Sequence[Array]) -> tuple[Layout, bytes, list[Array]]:
    """Their layout, the block and the large ones. They must be contiguous."""
    specs, large, offset, total = [], [], 0, 0
    small: list[Array | bytes] = []
    for array in arrays:
        nbytes = array.nbytes
        total += nbytes
        if nbytes > EAGER_BYTES:
            specs.append((array.dtype.char, array.shape, _LARGE))
            large.append(array)
            continue
        if padding := -offset % _ALIGNMENT:
            small.append(bytes(padding))
        specs.append((array.dtype.char, array.shape, offset + padding))
        small.append(array)
        offset += padding + nbytes
    return (specs, offset, total), b"".join(small), large  # type: ignore[arg-type]


def outgoing(
    dest: int, address: Address, header: bytes, block: bytes, large: Sequence[Array]
) -> Outgoing:
    return Outgoing(dest, address, header, [np.frombuffer(block, np.uint8), *map(as_bytes, large)])


def unpack(
    message: Message, layout: Layout, pool: Pool, rooms: Sequence[Array] = ()
) -> tuple[list[Array], list[Bytes]]:
    """The arrays, and the buffers that a message with a payload must first be received into.

    A large array is the one at its place in ``rooms``, if those are given.
    """
    specs, block_bytes, _ = layout
    if not message.payload:
        eager = message.eager
        return [np.ndarray(shape, dtype, eager, offset) for dtype, shape, offset in specs], []
    arrays, buffers = [], [pool.empty((block_bytes,), "B")]
    for at, (dtype, shape, offset) in enumerate(specs):
        if offset == _LARGE:
            arrays.append(rooms[at] if rooms else pool.empty(shape, dtype))
            buffers.append(as_bytes(arrays[-1]))
        else:
            arrays.append(np.ndarray(shape, dtype, buffers[0], offset))
    return arrays, buffers
