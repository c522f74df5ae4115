"""Finding the row of an id, for whole batches at once."""

import contextlib
import mmap

import numpy as np

from rolemaker.collectives.buffers import Array
from rolemaker.ps import hashing

_BATCH = 1 << 16  # bounds the temporary arrays of a rehash


class Growing:
    """An array that grows without being copied, and whose unused end takes no memory."""

    def __init__(self, dtype: np.dtype, row_shape: tuple[int, ...] = ()) -> None:
        self._dtype, self._row_shape = dtype, row_shape
        self._row = np.dtype((np.void, dtype.itemsize * int(np.prod(row_shape))))
        self._memory = mmap.mmap(-1, self._row.itemsize, mmap.MAP_PRIVATE)

    def reserve(self, rows: int) -> None:
        """Make room, filled with zeros. No ``view`` may be alive."""
        if rows * self._row.itemsize > len(self._memory):
            self._memory.resize(2 * rows * self._row.itemsize)
            with contextlib.suppress(AttributeError, OSError):  # makes random access cheaper
                self._memory.madvise(mmap.MADV_HUGEPAGE)

    def view(self) -> Array:
        return np.frombuffer(self._memory, self._dtype).reshape(-1, *self._row_shape)

    def take(self, rows: Array) -> Array:
        return self.view().take(rows, axis=0)

    def put(self, rows: Array, values: Array) -> None:
        """As ``view()[rows] = values`` for a contiguous array, but a row at a time: faster."""
        np.frombuffer(self._memory, self._row).put(rows, values.view(self._row).reshape(-1))


class RowIndex:
    """A hash table with linear probing. A slot holds a row's number plus one, or 0 if free."""

    def __init__(self) -> None:
        self.size = 0
        self._ids = Growing(np.dtype(np.int64))
        self._slots = np.zeros(1024, np.uint32)

    def ids(self) -> Array:
        """By row."""
        return self._ids.view()[: self.size]

    def rows(self, ids: Array) -> tuple[Array, Array]:
        """Each id's row, and the new ids, which have been given the next rows in their order."""
        rows = self._find(ids)
        absent = np.flatnonzero(rows < 0)
        if not absent.size:
            return rows, ids[:0]
        new, places = np.unique(ids[absent], return_inverse=True)
        rows[absent] = self.size + places
        self._add(new)
        return rows, new

    def _home(self, ids: Array) -> Array:
        return hashing.mix(ids).view(np.int64) & (self._slots.size - 1)

    def _find(self, ids: Array) -> Array:
        known, slots = self._ids.view(), self._home(ids)
        rows = self._slots.take(slots).astype(np.int64) - 1
        pending = np.flatnonzero((known.take(np.maximum(rows, 0)) != ids) & (rows >= 0))
        slots, wanted = slots[pending], ids[pending]
        while pending.size:
            slots += 1
            rows[pending] = found = self._slots.take(slots, mode="wrap").astype(np.int64) - 1
            is_other = (known.take(np.maximum(found, 0)) != wanted) & (found >= 0)
            pending, slots, wanted = pending[is_other], slots[is_other], wanted[is_other]
        return rows

    def _add(self, new: Array) -> None:
        first, self.size = self.size, self.size + new.size
        if self.size >= 2**32 - 1:
            raise MemoryError("A server holds fewer than 2**32 rows of a table. Add servers.")
        self._ids.reserve(self.size)
        self.ids()[first:] = new
        if 3 * self.size > self._slots.size:  # a third full at most, so that probes stay few
            first, self._slots = 0, np.zeros(1 << (3 * self.size).bit_length(), np.uint32)
        for start in range(first, self.size, _BATCH):
            slots = self._home(self.ids()[start : start + _BATCH])
            marks = np.arange(start + 1, start + 1 + slots.size, dtype=np.uint32)
            while marks.size:
                is_free = self._slots[slots] == 0
                self._slots[slots[is_free]] = marks[is_free]  # of several, one wins
                has_lost = self._slots[slots] != marks
                slots, marks = (slots[has_lost] + 1) & (self._slots.size - 1), marks[has_lost]
