"""What one server's parts of dense and sparse tables have in common."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rolemaker.collectives.buffers import Array
from rolemaker.ps import optimizers
from rolemaker.ps.memory import Pool
from rolemaker.ps.optimizers import Update
from rolemaker.ps.routing import COMPILED_DTYPES
from rolemaker.ps.tables import Table

BATCH = 1 << 18  # elements made, listed or loaded at a time, which bounds the temporary arrays

Push = tuple[Array, Any]  # values, and distinct ids or, for a dense table, None


class Column(NamedTuple):
    """One array of a checkpoint, in batches along its first axis."""

    dtype: np.dtype
    shape: tuple[int, ...]
    batches: Iterable[Array]


class Shard:
    start = 0  # of a dense part, in the flat table

    def __init__(self, name: str, table: Table, pool: Pool) -> None:
        self.name, self.table = name, table
        self.updates = 0
        self.busy = 0.0
        self.pulled_at: dict[int, int] = {}  # by client, the updates at its latest pull
        self.held: dict[int, list[Push]] = {}  # by client, until a synchronous step ends
        self._pool = pool
        self._rule = optimizers.rule_of(table.optimizer)
        self._compiled_rule = self._rule if table.dtype in COMPILED_DTYPES else None

    def _update_in_numpy(
        self, arrays: Sequence[Array], gradient: Array, weight: float, info: Update
    ) -> None:
        if weight != 1:
            gradient *= weight
        values, *state = arrays
        update: Callable[..., object] = self.table.optimizer.update
        result = update(values, gradient, state, info)
        if isinstance(result, np.ndarray) and not np.array_equal(result, values, equal_nan=True):
            warnings.warn(
                f"The optimizer of {self.name!r} returned an array, which is not used. "
                "Have it change the values in place, as in values -= change.",
                stacklevel=1,
            )
        for own, assigned in zip(arrays[1:], list(map(_detached, state, arrays[1:])), strict=False):
            if assigned is not own:
                own[...] = assigned


def _detached(assigned: Array, own: Array) -> Array:
    """Copy an array that the optimizer assigned to a slot, since it may be another slot's array."""
    return own if assigned is own else np.array(assigned)
