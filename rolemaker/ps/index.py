"""Finding the row of an id, for whole batches at once. ``csrc/rows.c`` has the same loops."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rolemaker._util.compiled import core
from rolemaker.collectives.buffers import Array
from rolemaker.ps import hashing, memory

# A row's stamp is the step of its last use, plus one. A free row's is 0.
KEY = np.dtype([("id", np.int64), ("stamp", np.uint32)])
MOST_ROWS = LAST_STAMP = 2**32 - 2

_BATCH = 1 << 16  # bounds the temporary arrays of a pass over all rows
_FEWEST_SLOTS = 1024
_FULLEST = 0.7  # the share of slots in use, past which probes grow long

# The cache of the last ``find`` that found every id: a weak reference to the ids, their rows, and
# the stamp that they got.
_NOTHING_FOUND: tuple[Callable[[], Any], Any, int] = (lambda: None, None, 0)


def stamp_of(step: int) -> int:
    return step + 1 if step < LAST_STAMP else LAST_STAMP


class RowIndex:
    """A hash table with linear probing. Rows never move, and a freed one is given out again.

    An empty slot is 0. Any other has a row's number plus one in its low bits, and bits of the id's
    hash in the rest. A freed row's slot stays until the next rehash: the row's key shows that the
    slot is out of date.
    """

    def __init__(self) -> None:
        self.end = 0  # rows from here on have never been used
        self._keys = memory.Growing(KEY)
        self._slots = np.zeros(_FEWEST_SLOTS, np.uint32)
        self._filled = 0  # of the slots
        self._free: list[Array] = []  # a stack of batches of rows
        self._free_count = 0
        self._latest = _NOTHING_FOUND

    def __len__(self) -> int:
        return self.end - self._free_count

    @property
    def nbytes(self) -> int:
        return self.end * KEY.itemsize + self._slots.nbytes + 4 * self._free_count

    def keys(self) -> Array:
        """Each row's id and stamp."""
        return self._keys.view()

    def rows_in_use(self, start: int = 0, batch: int = _BATCH) -> Iterator[Array]:
        """In order, and at most ``batch`` at a time."""
        for at in range(start, self.end, batch):
            rows = at + np.flatnonzero(self.keys()["stamp"][at : min(at + batch, self.end)])
            if rows.size:
                yield rows

    def find(self, ids: Array, stamp: int = 0) -> tuple[Array, int]:
        """Each id's row, or -1, and how many are absent. A ``stamp`` is set on those found."""
        known, rows, its_stamp = self._latest
        if known() is ids:  # as when a pull follows a push
            if stamp > its_stamp:
                _stamp_rows(self.keys(), rows, stamp)
            return rows, 0
        rows = np.empty(ids.size, np.int64)
        absent = _find_rows(self._slots, self._keys.view(), ids, rows, stamp)
        if not absent:
            self._latest = weakref.ref(ids), rows, stamp
        return rows, absent

    def end_after_adding(self, count: int) -> int:
        return self.end + max(0, count - self._free_count)

    def reserve_keys(self, end: int) -> None:
        self._keys.reserve(end)

    def reserve_slots(self, count: int) -> None:
        """Make room for ``count`` more rows. A rehash adds a tenth, so that the next is far off."""
        if self._filled + count <= _FULLEST * self._slots.size:
            return
        size = max(self._slots.size, 1 << int(1.1 * (len(self) + count) / _FULLEST).bit_length())
        memory.check_available(4 * size)
        slots = np.frombuffer(memory.zeros(4 * size), np.uint32, size)
        for rows in self.rows_in_use():
            _insert_rows(slots, self.keys(), rows)
        self._slots, self._filled = slots, len(self)

    def unused_rows(self, count: int) -> Array:
        """Rows for ``add``. Their keys and slots must have been reserved."""
        reused: list[Array] = []
        while count and self._free:
            last = self._free.pop()
            reused.append(last[:count])
            self._free += [last[count:]] if last.size > count else []
            self._free_count, count = self._free_count - reused[-1].size, count - reused[-1].size
        self.end += count
        return np.concatenate([*reused, np.arange(self.end - count, self.end)])

    def add(self, ids: Array, rows: Array, stamps: int | Array) -> None:
        """The ids must be distinct, and absent."""
        keys, self._filled = self.keys(), self._filled + ids.size
        keys["id"][rows], keys["stamp"][rows] = ids, stamps
        _insert_rows(self._slots, keys, rows)

    def free(self, rows: Array) -> None:
        self._latest = _NOTHING_FOUND
        self.keys()["stamp"][rows] = 0
        self._free += [rows.astype(np.uint32)] if rows.size else []
        self._free_count += rows.size


def _homes_and_tags(slots: Array, ids: Array) -> tuple[Array, Array]:
    hashes, mask = hashing.mix(ids).view(np.int64), slots.size - 1
    return hashes & mask, (hashes & ~mask).astype(np.uint32)


def numpy_find_rows(slots: Array, keys: Array, ids: Array, rows: Array, stamp: int) -> int:
    places, tags = _homes_and_tags(slots, ids)
    rows[:], pending = -1, np.arange(ids.size)
    while pending.size:
        seen = slots.take(places, mode="wrap")
        marks, goes_on = (seen ^ tags).astype(np.int64), seen != 0
        tagged = np.flatnonzero(goes_on & (marks < slots.size))
        their_keys = keys.take(marks[tagged] - 1)
        hits = tagged[(their_keys["id"] == ids[pending[tagged]]) & (their_keys["stamp"] != 0)]
        rows[pending[hits]], goes_on[hits] = marks[hits] - 1, False
        pending, places, tags = pending[goes_on], places[goes_on] + 1, tags[goes_on]
    found = rows[rows >= 0]
    if stamp:
        numpy_stamp_rows(keys, found, stamp)
    return ids.size - found.size


def numpy_insert_rows(slots: Array, keys: Array, rows: Array) -> None:
    places, tags = _homes_and_tags(slots, keys["id"][rows])
    marks = tags | (rows + 1).astype(np.uint32)
    while marks.size:
        is_free = slots[places] == 0
        slots[places[is_free]] = marks[is_free]  # of several, one wins
        has_lost = slots[places] != marks
        places, marks = (places[has_lost] + 1) & (slots.size - 1), marks[has_lost]


def numpy_stamp_rows(keys: Array, rows: Array, stamp: int) -> None:
    keys["stamp"][rows] = stamp


_stamp_rows = core.stamp_rows if core else numpy_stamp_rows
_find_rows = core.find_rows if core else numpy_find_rows
_insert_rows = core.insert_rows if core else numpy_insert_rows
