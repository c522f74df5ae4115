"""One server's part of a table."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from rolemaker.collectives.buffers import Array, share_bounds
from rolemaker.ps import hashing
from rolemaker.ps.index import Growing, RowIndex
from rolemaker.ps.optimizers import ELEMENTWISE, Update
from rolemaker.ps.tables import Table, initial_values
from rolemaker.transport.message import PIECE, Transfer

Push = Sequence[Array]  # [values], or [ids, values]

_MOST_SPARES = 4
_BATCH = 1 << 18  # elements made or loaded at a time, which bounds the temporary arrays


class DenseShard:
    """A large update is put off until the next pull, so that each piece of the values can travel
    while the next is being updated."""

    def __init__(self, name: str, table: Table, server: int, servers: int) -> None:
        self.table = table
        self.updates = 0
        self._readers: list[Transfer] = []  # replies that MPI reads straight from the values
        self._spares: list[Array] = []  # fresh memory costs a page fault for every 4 KiB
        self.start, self.stop = share_bounds(math.prod(table.shape), servers, server)
        size, piece = self.stop - self.start, PIECE // table.dtype.itemsize
        self._pieces = [slice(at, at + piece) for at in range(0, size or 1, piece)]
        self._due: tuple[Array, float, Update] | None = None
        self._arrays = [np.zeros(size, table.dtype) for _ in range(1 + table.optimizer.slots)]
        for at in range(0, size, _BATCH):
            indexes = np.arange(self.start + at, min(self.start + at + _BATCH, self.stop))
            self._arrays[0][at : at + _BATCH] = initial_values(table, name, indexes)

    @property
    def values(self) -> Array:
        """Each piece is up to date once ``pull`` has given it."""
        return self._arrays[0]

    def rooms(self, is_push: bool, rows: int) -> list[Array]:
        """For the arrays that come with a request."""
        if not is_push:
            return []
        return [self._spares.pop() if self._spares else np.empty_like(self._arrays[0])]

    def pull(self, arrays: Sequence[Array]) -> Iterator[Array]:
        """The values, cut as the messenger cuts them. Take them all before any other call."""
        due, self._due = self._due, None
        for piece in self._pieces:
            if due:
                self._update(piece, *due)
            yield self._arrays[0][piece]

    def add_reader(self, reply: Transfer) -> None:
        self._readers = [*(reader for reader in self._readers if not reader.is_done), reply]

    def is_being_read(self) -> bool:
        return not all(reader.is_done for reader in self._readers)

    def merged(self, pushes: Sequence[Push]) -> Push:
        """The sum in the order given. It takes over the first push's memory."""
        (total,) = pushes[0]
        for (values,) in pushes[1:]:
            total += values
            self._spares.append(values)
        return [total]

    def apply(self, push: Push, weight: float, info: Update) -> None:
        self.settle()
        if self.is_being_read():  # cheaper than waiting for a client that is busy
            self._arrays[0] = self._arrays[0].copy()
        self._readers = []
        if len(self._pieces) > 1 and type(self.table.optimizer) in ELEMENTWISE:
            self._due = (push[0], weight, info)
        else:
            self._update(slice(0, self.stop), push[0], weight, info)

    def _update(self, piece: slice, gradient: Array, weight: float, info: Update) -> None:
        change, values, *state = (array[piece] for array in (gradient, *self._arrays))
        if weight != 1:
            change *= weight
        self.table.optimizer.update(values, change, state, info)
        if piece.stop >= gradient.size:
            self._spares.append(gradient)
            del self._spares[_MOST_SPARES:]

    def settle(self) -> None:
        """Make an update that was put off."""
        if self._due:
            list(self.pull(()))

    def saved(self) -> list[Array]:
        self.settle()
        return self._arrays

    def load(self, arrays: Sequence[Array], start: int) -> None:
        """Take what is ours from a saved shard that began at flat index ``start``."""
        low, high = max(start, self.start), min(start + len(arrays[0]), self.stop)
        for own, saved in zip(self._arrays, arrays, strict=True) if low < high else ():
            own[low - self.start : high - self.start] = saved[low - start : high - start]


class SparseShard:
    def __init__(self, name: str, table: Table, server: int, servers: int) -> None:
        self.table = table
        self.updates = 0
        self.index = RowIndex()
        self._name, self._server, self._servers = name, server, servers
        self._arrays = [Growing(table.dtype, table.shape) for _ in range(1 + table.optimizer.slots)]

    def rooms(self, is_push: bool, rows: int) -> list[Array]:
        values = [np.empty((rows, *self.table.shape), self.table.dtype)] if is_push else []
        return [np.empty(rows, np.int64), *values]

    def pull(self, arrays: Sequence[Array]) -> Iterable[Array]:
        rows = self._rows(arrays[0])
        return [self._arrays[0].take(rows)]

    def merged(self, pushes: Sequence[Push]) -> Push:
        """One row for each id. Repeats are added in the order given, whatever the other ids."""
        ids, values = (
            pushes[0] if len(pushes) == 1 else map(np.concatenate, zip(*pushes, strict=True))
        )
        order = ids.argsort()
        in_order = ids.take(order)
        repeats = np.flatnonzero(in_order[1:] == in_order[:-1])
        if not repeats.size:
            return [ids, values]
        places = np.unique(order.take(np.concatenate([repeats, repeats + 1])))
        _, firsts, groups = np.unique(ids[places], return_index=True, return_inverse=True)
        heads = places[firsts][groups]
        later = places != heads
        np.add.at(values, heads[later], values[places[later]])
        is_kept = np.ones(ids.size, bool)
        is_kept[places[later]] = False
        return [ids[is_kept], values.compress(is_kept, axis=0)]

    def apply(self, push: Push, weight: float, info: Update) -> None:
        ids, gradient = push
        if not ids.size:
            return
        rows = self._rows(ids)
        if weight != 1:
            gradient *= weight
        taken = [array.take(rows) for array in self._arrays]
        self.table.optimizer.update(taken[0], gradient, taken[1:], info)
        for array, values in zip(self._arrays, taken, strict=True):
            array.put(rows, values)

    def _rows(self, ids: Array) -> Array:
        rows, new = self.index.rows(ids)
        for array in self._arrays if new.size else ():
            array.reserve(self.index.size)
        first, batch = self.index.size - new.size, max(1, _BATCH // self.table.shape[0])
        for at in range(0, new.size, batch):
            part = new[at : at + batch]
            initial = initial_values(self.table, self._name, part)
            self._arrays[0].view()[first + at : first + at + part.size] = initial
        return rows

    def saved(self) -> list[Array]:
        return [self.index.ids(), *(array.view()[: self.index.size] for array in self._arrays)]

    def load(self, arrays: Sequence[Array], start: int) -> None:
        batch = max(1, _BATCH // self.table.shape[0])
        for at in range(0, len(arrays[0]), batch):
            ids, *saved = (array[at : at + batch] for array in arrays)
            ids = np.array(ids, np.int64)
            is_ours = hashing.owners(ids, self._servers) == self._server
            rows = self._rows(ids[is_ours])
            for own, values in zip(self._arrays, saved, strict=True):
                own.view()[rows] = values[is_ours]


Shard = DenseShard | SparseShard
