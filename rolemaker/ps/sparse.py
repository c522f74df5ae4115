"""One server's part of a sparse table."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from rolemaker._util.compiled import core
from rolemaker.collectives.buffers import Array
from rolemaker.errors import RoleMakerError
from rolemaker.ps import hashing, memory
from rolemaker.ps.index import KEY, LAST_STAMP, MOST_ROWS, RowIndex, stamp_of
from rolemaker.ps.optimizers import Update
from rolemaker.ps.routing import Route, take_rows
from rolemaker.ps.shard import BATCH, Column, Push, Shard
from rolemaker.ps.stats import TableStats
from rolemaker.ps.tables import Table, initial_values

_MOST_GROWTH = 16 << 20  # bytes at a time, so that a table can use nearly all the memory there is


class TableFull(RoleMakerError, MemoryError):
    """A sparse table cannot take another row. It is left as it was."""


class RepeatedIds(Exception):
    """The rows to be loaded have an id twice."""


class SparseShard(Shard):
    """In every method the ids must be distinct, and ``now`` is the step that uses them."""

    def __init__(
        self, name: str, table: Table, pool: memory.Pool, server: int, servers: int
    ) -> None:
        super().__init__(name, table, pool)
        self.index = RowIndex()
        self._server, self._servers = server, servers
        self._arrays = [
            memory.Growing(table.dtype, table.shape) for _ in range(1 + table.optimizer.slots)
        ]
        self._row_bytes = sum(array.row_bytes for array in self._arrays)
        self._capacity = 0
        self._batch = max(1, BATCH // table.shape[0])

    def stats(self) -> TableStats:
        nbytes = self.index.end * self._row_bytes + self.index.nbytes
        return TableStats(len(self.index), nbytes, self.busy)

    # Reading

    def pull(self, ids: Array, now: int, into: Array | None) -> Array:
        rows = self._rows(ids, now)
        return self._take(self._arrays[0], rows, into)

    def look_up(self, ids: Array, into: Array | None) -> Array:
        """As ``pull``, but it creates no row, and counts as no use."""
        rows, absent = self.index.find(ids)
        values = self._take(self._arrays[0], np.maximum(rows, 0) if absent else rows, into)
        for places in self._batches(np.flatnonzero(rows < 0)) if absent else ():
            values[places] = initial_values(self.table, self.name, ids[places])
        return values

    def items(self, start: int) -> tuple[Array, Array, int] | None:
        """The next ids and values from row ``start`` on, and where to go on from."""
        for rows in self.index.rows_in_use(start, self._batch):
            return self._ids_of(rows), self._take(self._arrays[0], rows), int(rows[-1]) + 1
        return None

    def _ids_of(self, rows: Array) -> Array:
        ids: Array = self.index.keys()["id"][rows]
        return ids

    def _take(self, array: memory.Growing, rows: Array, into: Array | None = None) -> Array:
        if into is None:
            into = self._pool.empty((rows.size, *self.table.shape), self.table.dtype)
        take_rows(into, array.view(), rows)
        return into

    def _batches(self, array: Array) -> Iterator[Array]:
        return (array[at : at + self._batch] for at in range(0, len(array), self._batch))

    # Changing

    def merged(self, pushes: Sequence[Push]) -> Push:
        """One row for each id. Repeats are added in the order given, whatever the other ids."""
        if len(pushes) == 1:
            return pushes[0]
        values, ids = zip(*pushes, strict=True)
        route = Route(np.concatenate(ids), 1, self._pool)
        joined = self._pool.empty((route.places.size, *self.table.shape), self.table.dtype)
        return route.summed(np.concatenate(values, out=joined)), route.ids

    def apply(self, pushes: Sequence[Push], weight: float, info: Update, now: int) -> None:
        gradient, ids = self.merged(pushes)
        if not ids.size:
            return
        rows = self._rows(ids, now)
        if self._compiled_rule:
            function, coefficients = self._compiled_rule(info)
            views = [array.view() for array in self._arrays]
            name = function.__name__
            core.apply_rule(name, coefficients, weight, [gradient], views, views[0], rows)
            return
        taken = [self._take(array, rows) for array in self._arrays]
        self._update_in_numpy(taken, gradient, weight, info)
        for array, values in zip(self._arrays, taken, strict=True):
            row = np.dtype((np.void, array.row_bytes))  # moving whole rows is faster
            array.view().view(row).put(rows, values.view(row))

    def assign(self, ids: Array, values: Array, now: int) -> None:
        rows = self._rows(ids, now)
        self._arrays[0].view()[rows] = values

    def remove(self, ids: Array) -> None:
        rows, _ = self.index.find(ids)
        self.index.free(rows[rows >= 0])

    def touch(self, ids: Array, now: int) -> None:
        self.index.find(ids, stamp_of(now))

    def unused_since(self, step: int, now: int) -> Iterator[Array]:
        """The rows whose last use was before that step. A push that is held counts as a use."""
        for _, ids in itertools.chain(*self.held.values()):
            self.touch(ids, now)
        for rows in self.index.rows_in_use() if step > 0 else ():
            yield rows[self.index.keys()["stamp"][rows] < stamp_of(step)]

    def _rows(self, ids: Array, now: int) -> Array:
        """The rows of ``ids``, creating those that are absent."""
        rows, absent = self.index.find(ids, stamp_of(now))
        if absent:
            self._reserve(absent)
            for places in self._batches(np.flatnonzero(rows < 0)):
                new = ids[places]
                initial = initial_values(self.table, self.name, new)
                rows[places] = self._add(new, [initial], stamp_of(now))
        return rows

    def _add(self, ids: Array, given: Sequence[Array], stamps: int | Array) -> Array:
        """New rows, from their values and perhaps their state. A reused row's state is cleared."""
        rows = self.index.unused_rows(ids.size)
        for at, array in enumerate(self._arrays):
            array.view()[rows] = given[at] if at < len(given) else 0
        self.index.add(ids, rows, stamps)
        return rows

    def _reserve(self, count: int) -> None:
        """Make sure that so many rows can be added."""
        end, row_bytes = self.index.end_after_adding(count), self._row_bytes + KEY.itemsize
        try:
            if end > MOST_ROWS:
                raise MemoryError("a server holds fewer than 2**32 rows of a table")
            if end > self._capacity:
                capacity = end + min(end, _MOST_GROWTH // row_bytes)
                memory.check_available((capacity - self._capacity) * row_bytes)
                for array in self._arrays:
                    array.reserve(capacity)
                self.index.reserve_keys(capacity)
                self._capacity = capacity
            self.index.reserve_slots(count)
        except (MemoryError, OSError) as error:
            raise TableFull(
                f"The table {self.name!r} cannot grow by {count:,} rows on server {self._server}, "
                f"where it has {len(self.index):,} rows in {self.stats().bytes:,} bytes ({error}). "
                "Add servers or memory, free rows with evict(), or pull rare ids with create=False."
            ) from None

    # Checkpoints

    def columns(self) -> list[Column]:
        """The ids, the values, each array of state, and the steps of last use."""
        count, dtype = len(self.index), self.table.dtype
        rows = functools.partial(self.index.rows_in_use, 0, self._batch)
        arrays = [
            Column(dtype, (count, *self.table.shape), map(functools.partial(self._take, a), rows()))
            for a in self._arrays
        ]
        last_uses = (self.index.keys()["stamp"][each] - np.uint32(1) for each in rows())
        ids = Column(KEY["id"], (count,), map(self._ids_of, rows()))
        return [ids, *arrays, Column(KEY["stamp"], (count,), last_uses)]

    def load(self, ids: Array, arrays: Sequence[Array], last_use: int | Array) -> None:
        """Add those of ``ids`` that belong to this server, with their values and perhaps state."""
        last_uses = np.broadcast_to(last_use, ids.shape)
        batches = map(self._batches, (ids, last_uses, *arrays))
        for its_ids, steps, *given in zip(*batches, strict=True):
            is_ours = hashing.owners(its_ids.astype(np.int64), self._servers) == self._server
            new = its_ids[is_ours].astype(np.int64)
            if self.index.find(new)[1] < new.size or Route(new, 1, self._pool).has_repeats:
                raise RepeatedIds
            self._reserve(new.size)
            stamps = np.minimum(steps[is_ours].astype(np.int64) + 1, LAST_STAMP)
            self._add(new, [array[is_ours] for array in given], stamps)
