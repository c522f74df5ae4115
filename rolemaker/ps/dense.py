"""One server's part of a dense table."""

import math
import operator
from collections.abc import Iterator, Sequence
from time import perf_counter

import numpy as np

from rolemaker._util.compiled import core
from rolemaker.collectives.buffers import Array, share_bounds
from rolemaker.errors import ConfigError
from rolemaker.ps import memory
from rolemaker.ps.optimizers import Update
from rolemaker.ps.shard import BATCH, Column, Push, Shard
from rolemaker.ps.stats import TableStats
from rolemaker.ps.tables import Table, initial_values
from rolemaker.transport.message import PIECE, Transfer

_VALUES = operator.itemgetter(0)  # of a push
_Change = tuple[list[Array], list[Array], float, Update]  # arrays, gradients, weight, info


class DenseShard(Shard):
    """MPI sends large values straight from the shard. While it does, updates go to new memory.

    A large update is put off until the next pull, so that each piece of the values can travel while
    the next is being updated.
    """

    def __init__(
        self, name: str, table: Table, pool: memory.Pool, server: int, servers: int
    ) -> None:
        super().__init__(name, table, pool)
        self.start, self.stop = share_bounds(math.prod(table.shape), servers, server)
        size, piece = self.stop - self.start, PIECE // table.dtype.itemsize
        self.due: _Change | None = None
        self._readers: list[Transfer] = []
        try:
            memory.check_available(size * table.dtype.itemsize * (1 + table.optimizer.slots))
            self.values: Array = np.zeros(size, table.dtype)  # up to date unless an update is due
            self._state = [np.zeros(size, table.dtype) for _ in range(table.optimizer.slots)]
        except MemoryError as error:
            raise ConfigError(
                f"The table {name!r} does not fit in memory, with {size:,} values on server "
                f"{server} ({error}). Add servers, or use an optimizer with less state."
            ) from None
        self._pieces = [slice(at, at + piece) for at in range(0, size, piece)]
        self._is_put_off = len(self._pieces) > 1 and self._rule is not None
        for at in range(0, size, BATCH):
            indexes = np.arange(self.start + at, min(self.start + at + BATCH, self.stop))
            self.values[at : at + BATCH] = initial_values(table, name, indexes)

    def stats(self) -> TableStats:
        return TableStats(self.values.size, self.values.nbytes * (1 + len(self._state)), self.busy)

    def add_reader(self, reply: Transfer) -> None:
        self._readers = [*(reader for reader in self._readers if not reader.is_done), reply]

    def _release_readers(self) -> bool:
        """Forget the readers.

        True if any is still reading, so the values must not be overwritten.
        """
        readers, self._readers = self._readers, []
        return not all(reader.is_done for reader in readers)

    def merged(self, pushes: Sequence[Push]) -> Push:
        """The sum of the pushes, in the order given. It overwrites the first push's memory."""
        total = pushes[0][0]
        for values, _ in pushes[1:]:
            total += values
        return pushes[0]

    def apply(self, pushes: Sequence[Push], weight: float, info: Update, now: int) -> None:
        if self.due:
            self.settle()
        gradients = list(map(_VALUES, pushes)) if self._compiled_rule else [self.merged(pushes)[0]]
        arrays = [self.values, *self._state]
        if self._readers and self._release_readers():
            self.values = self._pool.empty(self.values.shape, self.values.dtype)
            if not self._compiled_rule:  # the core reads one array and writes another
                self.values[...], arrays[0] = arrays[0], self.values
        if self._is_put_off:
            self.due = (arrays, gradients, weight, info)
        else:
            self._update(self.values, arrays, gradients, weight, info)

    def _update(
        self, into: Array, arrays: list[Array], gradients: list[Array], weight: float, info: Update
    ) -> None:
        if self._compiled_rule:
            function, coefficients = self._compiled_rule(info)
            core.apply_rule(function.__name__, coefficients, weight, gradients, arrays, into, None)
        else:
            self._update_in_numpy(arrays, gradients[0], weight, info)

    def updated_pieces(self) -> Iterator[slice]:
        """Make the due update one message piece at a time, yielding each.

        Callers must exhaust the iterator.
        """
        due, self.due = self.due, None
        for piece in self._pieces:
            if due:
                began, (arrays, gradients, weight, info) = perf_counter(), due
                old, changes = ([array[piece] for array in each] for each in (arrays, gradients))
                self._update(self.values[piece], old, changes, weight, info)
                self.busy += perf_counter() - began
            yield piece

    def settle(self) -> None:
        if self.due:
            list(self.updated_pieces())

    def assign(self, values: Array) -> None:
        self.settle()
        if self._release_readers():
            self.values = values.copy()
        else:
            self.values[...] = values

    def columns(self) -> list[Column]:
        self.settle()
        cuts = [slice(at, at + BATCH) for at in range(0, self.values.size, BATCH)]
        arrays = (self.values, *self._state)
        return [Column(each.dtype, each.shape, map(each.__getitem__, cuts)) for each in arrays]

    def load(self, arrays: Sequence[Array], start: int) -> None:
        """Copy in this shard's part of the values, and perhaps state, that begin at ``start``."""
        low, high = max(start, self.start), min(start + len(arrays[0]), self.stop)
        for own, saved in zip((self.values, *self._state), arrays, strict=False):
            if low < high:
                own[low - self.start : high - self.start] = saved[low - start : high - start]
