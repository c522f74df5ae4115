"""Sending each id once, to its server. ``csrc/rows.c`` has the same loops."""

import itertools

import numpy as np

from rolemaker._util.compiled import core
from rolemaker.collectives.buffers import Array
from rolemaker.ps import hashing
from rolemaker.ps.arguments import INT64
from rolemaker.ps.memory import Pool

COMPILED_DTYPES = frozenset(map(np.dtype, ("float32", "float64") if core else ()))


class Route:
    """The distinct ids of a flat, contiguous array, grouped by server."""

    def __init__(self, given: Array, servers: int, pool: Pool) -> None:
        distinct, self.places = pool.shareable(given.shape, INT64), np.empty(given.size, INT64)
        bounds = np.zeros(servers + 1, np.int64)
        _route(given, distinct, self.places, bounds)  # so that distinct[places] == given
        self.cuts = list(itertools.starmap(slice, itertools.pairwise(bounds.tolist())))
        self.ids: Array = distinct[: self.cuts[-1].stop]
        self.has_repeats = self.ids.size < given.size
        self._pool = pool

    def summed(self, rows: Array) -> Array:
        """A row for each distinct id. Repeats are added in the order given."""
        totals = self._pool.shareable((self.ids.size, rows.shape[1]), rows.dtype)
        if rows.dtype in COMPILED_DTYPES:
            core.sum_rows(totals, rows, self.places)
            return totals
        if not self.has_repeats:
            totals[self.places] = rows
            return totals
        firsts = np.unique(self.places, return_index=True)[1]
        take_rows(totals, rows, firsts)
        repeats = np.flatnonzero(firsts[self.places] != np.arange(self.places.size))
        np.add.at(totals, self.places[repeats], rows[repeats])
        return totals

    def last(self, rows: Array) -> Array:
        """A row for each distinct id: the last that was given."""
        lasts = np.zeros(self.ids.size, np.int64)
        np.maximum.at(lasts, self.places, np.arange(self.places.size))
        return rows.take(lasts, axis=0)


def numpy_route(ids: Array, distinct: Array, places: Array, bounds: Array) -> None:
    ascending, firsts, inverse = np.unique(ids, return_index=True, return_inverse=True)
    owners = hashing.owners(ascending, bounds.size - 1)
    order = np.lexsort((firsts, owners))
    distinct[: order.size], places[:] = ascending[order], order.argsort()[inverse]
    bounds[1:] = np.bincount(owners, minlength=bounds.size - 1).cumsum()


def numpy_take_rows(into: Array, table: Array, rows: Array) -> None:
    table.take(rows, axis=0, out=into.reshape(rows.size, table.shape[1]), mode="clip")


_route = core.route if core else numpy_route
take_rows = core.take_rows if core else numpy_take_rows
