"""Memory for rows that keep coming, and for large arrays that come and go."""

import contextlib
import math
import mmap
import time
import weakref
from typing import NamedTuple

import numpy as np

from rolemaker._util import memory
from rolemaker.collectives.buffers import Array
from rolemaker.transport.message import EAGER_BYTES

_HUGE_PAGE = 2 << 20
_MOST_KEPT = 64  # the most blocks that a pool keeps
_KEPT_FOR = 2.0  # seconds that a block is kept after its last use


def zeros(nbytes: int) -> mmap.mmap:
    """Zeroed memory whose pages are allocated at first use, and freed with the mapping."""
    return _with_huge_pages(mmap.mmap(-1, _rounded(nbytes), mmap.MAP_PRIVATE))


def _rounded(nbytes: int) -> int:
    unit = _HUGE_PAGE if nbytes > _HUGE_PAGE else mmap.PAGESIZE
    return -(-max(1, nbytes) // unit) * unit


def _with_huge_pages(mapping: mmap.mmap) -> mmap.mmap:
    with contextlib.suppress(AttributeError, OSError):  # makes random access cheaper
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def check_available(nbytes: int) -> None:
    """Raise MemoryError if there is too little, since the kernel would kill a process instead."""
    if nbytes >= _HUGE_PAGE and nbytes > (available := memory.available()):
        raise MemoryError(f"{nbytes:,} more bytes are needed, and {available:,} are free")


class Growing:
    """An array that grows without being copied, and whose unused end takes no memory."""

    def __init__(self, dtype: np.dtype, row_shape: tuple[int, ...] = ()) -> None:
        self._dtype, self._row_shape = dtype, row_shape
        self.row_bytes = dtype.itemsize * math.prod(row_shape)
        self._memory = zeros(self.row_bytes)
        self._view: Array | None = None

    def reserve(self, rows: int) -> None:
        """Make room, filled with zeros."""
        if (nbytes := _rounded(rows * self.row_bytes)) > len(self._memory):
            self._view = None
            try:
                self._memory.resize(nbytes)
            except BufferError:  # a view is alive, as in the traceback of an interrupt
                old, new = self._memory, zeros(nbytes)
                new[: len(old)], self._memory = old, new
            _with_huge_pages(self._memory)

    def view(self) -> Array:
        if self._view is None:
            shape = (len(self._memory) // self.row_bytes, *self._row_shape)
            self._view = np.frombuffer(self._memory, self._dtype, math.prod(shape)).reshape(shape)
        return self._view


class _Block(NamedTuple):
    memory: Array
    user: weakref.ref[Array]
    used_at: float


class Pool:
    """Arrays whose memory is used again once nothing refers to them.

    Fresh memory costs a page fault for every 4 KiB, which takes longer than filling the page.
    """

    def __init__(self) -> None:
        self._blocks: dict[int, _Block] = {}  # by id(), least recently used first

    def empty(self, shape: tuple[int, ...], dtype: np.dtype | str) -> Array:
        dtype = np.dtype(dtype)
        count = math.prod(shape)
        nbytes = count * dtype.itemsize
        if nbytes <= EAGER_BYTES:
            return np.empty(shape, dtype)
        block = self._free_block(nbytes)
        # Through a memoryview, so that all further views have this one as their base.
        array = np.frombuffer(block.data, dtype, count)
        if len(self._blocks) < _MOST_KEPT:
            self._blocks[id(block)] = _Block(block, weakref.ref(array), time.monotonic())
        return array.reshape(shape)

    def shareable(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        """For an array that a server will read or fill. See ``Arena``."""
        return self.empty(shape, dtype)

    def offset_of(self, array: Array) -> int | None:
        """The arena offset of a ``shareable`` array or its first rows; None if it is not there."""
        return None

    def _free_block(self, nbytes: int) -> Array:
        """Reuse the newest free block that fits, as it is likeliest to be cached, or make one.

        Taking a block is a single step, so that two threads cannot get the same.
        """
        for key, (block, user, _) in reversed(list(self._blocks.items())):
            fits = nbytes <= block.size <= 2 * nbytes and user() is None
            if fits and (taken := self._blocks.pop(key, None)) and taken.user() is None:
                return block
        return np.empty(nbytes + nbytes // 8, np.uint8)  # a sparse request's size varies

    def trim(self) -> None:
        """Let go of the blocks that have not been needed lately. Call it for each request."""
        for key, block in list(self._blocks.items()) if self._blocks else ():
            if time.monotonic() < block.used_at + _KEPT_FOR:
                break
            self._blocks.pop(key, None)
