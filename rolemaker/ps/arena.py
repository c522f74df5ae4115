"""A client's memory that the servers on its host map too.

The client puts its large pushes there, and servers write pulled rows there. So MPI need not move
those arrays, and neither side has to be running for the other to reach them.
"""

import contextlib
import functools
import math
import mmap
import threading
import weakref
from collections import defaultdict

import numpy as np

from rolemaker.collectives.buffers import Array
from rolemaker.ps.memory import Pool
from rolemaker.transport import shared_memory

SIZE = 64 << 20  # only the pages in use take memory. What does not fit travels as between hosts.
FEWEST_BYTES = 6 << 10  # a smaller array is cheaper to send


class Arena(Pool):
    """Allocates blocks whose sizes are powers of two.

    A block is free again once nothing refers to its array.
    """

    def __init__(self, memory: mmap.mmap) -> None:
        super().__init__()
        self._memory = memory
        self._free: defaultdict[int, dict[int, object]] = defaultdict(dict)  # offsets, by size
        self._watchers: dict[int, weakref.ref[Array]] = {}  # by offset
        self._end, self._lock = 0, threading.RLock()

    def shareable(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        count = math.prod(shape)
        nbytes = count * dtype.itemsize
        if nbytes < FEWEST_BYTES:
            return np.empty(shape, dtype)
        size = 1 << (nbytes - 1).bit_length()
        free = self._free[size]
        with self._lock:
            if free:
                offset = free.popitem()[0]
            elif self._end + size <= SIZE:
                offset, self._end = self._end, self._end + size
            else:
                return self.empty(shape, dtype)
        array = np.frombuffer(self._memory, dtype, count, offset)  # the base of all its views
        # The callback runs no Python code, in which an interrupt would be lost.
        self._watchers[offset] = weakref.ref(array, functools.partial(free.__setitem__, offset))
        return array.reshape(shape)

    def offset_of(self, array: Array) -> int | None:
        """The array's offset in the arena, or None if it lies elsewhere.

        The offset is the argument of the callback on the weak reference to its base.
        """
        for watcher in () if array.base is None else weakref.getweakrefs(array.base):
            if isinstance(watcher.__callback__, functools.partial):
                return int(watcher.__callback__.args[0])
        return None


def offered(until_mapped: contextlib.ExitStack) -> tuple[Arena, tuple[str, str]] | None:
    """A new arena, and what a server needs to map it. None where the system refuses."""
    offer = shared_memory.offer_sparse(SIZE, until_mapped)
    memory = offer and shared_memory.accept(offer, SIZE)
    return (Arena(memory), (offer.path, offer.name)) if offer and memory else None


class MappedArena:
    """A server's view of a client's arena. The client reuses no block that the server holds."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._views: dict[int, weakref.ref[Array]] = {}

    def view(self, request: int) -> Array:
        """The whole arena, as a base for one request's arrays, which shows when they are gone."""
        whole = np.frombuffer(self._memory, np.uint8)
        self._views[request] = weakref.ref(whole)
        return whole

    def requests_in_use(self) -> list[int]:
        if self._views:
            self._views = {at: view for at, view in self._views.items() if view() is not None}
        return list(self._views)


def mapped(offer: tuple[str, str]) -> MappedArena | None:
    memory = shared_memory.accept(shared_memory.Offer(*offer), SIZE)
    return MappedArena(memory) if memory else None
