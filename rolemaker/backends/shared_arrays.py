"""The arrays of ``Group.empty``: each member's own, in memory that all members map.

A member's part is freed with its array. The mapping stays until every member's array is gone,
since a call may read any array that is left.
"""

import bisect
import functools
import itertools
import math
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rolemaker._util import memory
from rolemaker.backends import tuning
from rolemaker.backends.base import Array
from rolemaker.backends.schedule import Span
from rolemaker.backends.segment import LINE
from rolemaker.transport import shared_memory

_watched: dict[int, weakref.ref[Array]] = {}  # an array may outlive its group


class Shortage(Exception):
    """The shared memory cannot be had. Raised on every member."""


class _Allocation(NamedTuple):
    memory: Array  # starts with a flag for each member, which it sets when its array is gone
    address: int
    place: int


class SharedArrays:
    """A group's shared allocations.

    A *place* is an address in them that means the same on every member. Places are never reused,
    and never 0.
    """

    def __init__(self, count: int, index: int) -> None:
        # The warm path holds this list, so change it only in place.
        self.allocations: list[_Allocation] = []
        self._count, self._index = count, index
        self._next_place = mmap.PAGESIZE

    def empty(
        self, shape: tuple[int, ...], dtype: np.dtype, all_gather: Callable[[Any], Sequence[Any]]
    ) -> Array:
        """Allocate an array, collectively. Ops prepared before this call must not be used again."""
        self.allocations[:] = (a for a in self.allocations if not a.memory[: self._count].all())
        flags = _whole_pages(self._count)
        part = _whole_pages(math.prod(shape) * dtype.itemsize + mmap.PAGESIZE)
        size = flags + self._count * part
        # Past the available memory, the kernel would kill a process rather than refuse.
        if size > (available := min(all_gather(memory.available()))):
            raise Shortage(f"only {available:,} are free")
        mapping = shared_memory.share(size, 0, self._index == 0, all_gather)
        if mapping is None:
            raise Shortage(
                "the system refused (see ulimit -v, -f and -n, and the room in /dev/shm)"
            )
        whole, start = np.frombuffer(mapping, np.uint8), flags + self._index * part
        self.allocations.append(_Allocation(whole, whole.ctypes.data, self._next_place))
        self._next_place += size
        # Arrays that all start on a page would compete for the same sets of a first-level cache.
        stagger = mmap.PAGESIZE * self._index // self._count // LINE * LINE
        array: Array = np.ndarray(shape, dtype, mapping, start + stagger)  # its views' base
        _free_with(array, mapping, start, part, self._index)
        return array

    def place_of(self, array: Array | None) -> int:
        """The array's place; 0 if it is not shared, or is so small that copying it is faster."""
        if self.allocations and array is not None and array.nbytes >= tuning.SHARED_FROM_BYTES:
            own = array.ctypes.data
            for whole, address, place in self.allocations:
                if 0 <= own - address < whole.size:
                    return place + own - address
        return 0

    def span_at(self, place: int, dtype: np.dtype) -> Span:
        at = bisect.bisect(self.allocations, place, key=lambda each: each.place) - 1
        return Span(self.allocations[at].memory, place - self.allocations[at].place, dtype)


def _whole_pages(nbytes: int) -> int:
    return -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE


def _free_with(array: Array, mapping: mmap.mmap, start: int, length: int, member: int) -> None:
    """Once ``array`` is gone, free its pages and set its flag, except in a forked child.

    The callback is a lazy chain of C calls. Freeing takes milliseconds, and Python would drop a
    Ctrl-C that landed in a finalizer written in Python.
    """
    pid_at_that_time = itertools.islice(iter(os.getpid, None), 1)
    steps = zip(
        filter(os.getpid().__eq__, pid_at_that_time),
        map(mapping.madvise, [mmap.MADV_REMOVE], [start], [length]),
        map(mapping.__setitem__, [member], [1]),
        map(_watched.pop, [id(array)]),
        strict=False,
    )
    _watched[id(array)] = weakref.ref(array, functools.partial(next, steps))
