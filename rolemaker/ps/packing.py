"""The arrays of a request or a reply, as one message.

Small arrays are joined in a block, so that many tables cost one transfer. Large ones are moved
from where they lie to where they are wanted. Those in a client's arena stay there.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rolemaker.collectives.buffers import Array, as_bytes
from rolemaker.ps.memory import Pool
from rolemaker.transport.message import EAGER_BYTES, Address, Outgoing
from rolemaker.transport.wire import Bytes

# Headers hold only plain values, and for those marshal takes a third of pickle's time.
MARSHAL_VERSION = 2

IN_BLOCK, IN_PAYLOAD, IN_ARENA = range(3)

Spec = tuple[str, tuple[int, ...], int, int, int]  # dtype, shape, where it is, its offset, bytes
Layout = tuple[list[Spec], int, int]  # with the bytes of the block, and of all the arrays

_ALIGNMENT = 16


def pack(arrays: Sequence[Any]) -> tuple[Layout, bytes, list[Array]]:
    """Their layout, the block and the large ones. Each is contiguous, or a spec in the arena."""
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
        if padding := -offset % _ALIGNMENT:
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


def unpack(specs: Sequence[Spec], block: Any, arena: Array | None = None) -> list[Any]:
    """The arrays in the block, and in the ``arena`` if that is given. None stands for any other."""
    arrays: list[Any] = []
    for dtype, shape, where, offset, _ in specs:
        memory = block if where == IN_BLOCK else arena if where == IN_ARENA else None
        arrays.append(None if memory is None else np.ndarray(shape, dtype, memory, offset))
    return arrays


def unpack_payload(
    layout: Layout, pool: Pool, rooms: Mapping[int, Array], arena: Array | None = None
) -> tuple[list[Any], list[Bytes]]:
    """The arrays of a message that has a payload, and the buffers to receive that into.

    A large array is the one for its place in ``rooms``, if there is one.
    """
    specs, block_bytes, _ = layout
    buffers = [pool.empty((block_bytes,), "B")]
    arrays = unpack(specs, buffers[0], arena)
    for at, (dtype, shape, where, _, _) in enumerate(specs):
        if where == IN_PAYLOAD:
            arrays[at] = rooms[at] if at in rooms else pool.empty(shape, dtype)
            buffers.append(as_bytes(arrays[at]))
    return arrays, buffers
