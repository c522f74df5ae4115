"""Inputs whose results are known exactly, and counting what comes out wrong."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rolemaker.collectives.buffers import Array
from rolemaker.collectives.group import Group

UNWRITTEN = 99  # what a result holds before the call that is checked
_CHUNK = 1 << 16  # in elements; a check must not need as much memory again as the arrays
_LATE_MEMBERS, _LATE_SECONDS = 8, 0.01
_ENTERING, _LEFT = 1, 2  # tags


class Pattern(NamedTuple):
    """``period``, repeated up to ``length``."""

    period: Array
    length: int

    def part(self, start: int, stop: int) -> "Pattern":
        return Pattern(np.roll(self.period, -start), stop - start)

    def fill(self, array: Array) -> None:
        for chunk, values in self._chunks(array):
            chunk[:] = values

    def count_wrong(self, array: Array) -> int:
        return sum(int(np.count_nonzero(chunk != values)) for chunk, values in self._chunks(array))

    def _chunks(self, array: Array) -> Iterator[tuple[Array, Array]]:
        repeats = min(self.length, _CHUNK) // self.period.size + 1
        values = np.tile(self.period, repeats).astype(array.dtype)
        for start in range(0, self.length, values.size):
            chunk = array[start : start + values.size]
            yield chunk, values[: chunk.size]


def to_move(rank: int, length: int) -> Pattern:
    """Values that differ by rank and place, and that every dtype holds."""
    return Pattern((np.arange(97) + 13 * rank) % 97, length)


def to_reduce(rank: int, length: int) -> Pattern:
    """Values so small that the result is exact in any order of adding."""
    return Pattern(((np.arange(7) + rank) % 7 % 3 == 0) + rank % 2, length)


def reduced(op: str, members: int, length: int) -> Pattern:
    periods = [to_reduce(rank, length).period for rank in range(members)]
    return Pattern(getattr(np, op)(periods, axis=0), length)


def count_wrong(result: Any, expected: Sequence[Pattern]) -> int:
    """Compare an array, a tensor or a list of them with ``expected``, its parts in order."""
    if not expected:
        return 0
    values = np.concatenate(result) if isinstance(result, list) else np.asarray(result)
    stops = np.cumsum([pattern.length for pattern in expected])
    if values.shape != (stops[-1],):
        return max(1, int(stops[-1]))
    return sum(map(Pattern.count_wrong, expected, np.split(values, stops[:-1])))


def count_early_exits(group: Group) -> int:
    """Count the times that a member leaves a barrier before another has entered it.

    Members take turns at coming late, and the others send a message on leaving. If the late member
    gets one before it enters, the barrier is broken. This needs no clock that hosts share.
    """
    from mpi4py import MPI

    comm, nothing, early = group.comm, bytearray(), 0
    for late in np.linspace(0, group.size - 1, min(group.size, _LATE_MEMBERS), dtype=int).tolist():
        if group.rank != late:
            comm.Send(nothing, late, _ENTERING)
            group.barrier()
            comm.Send(nothing, late, _LEFT)
            continue
        others = [rank for rank in range(group.size) if rank != late]
        exits = [comm.Irecv(nothing, rank, _LEFT) for rank in others]
        for rank in others:
            comm.Recv(nothing, rank, _ENTERING)
        for _ in range(10):  # MPI may need several calls to show a message
            time.sleep(_LATE_SECONDS / 10)
            early += len(MPI.Request.Testsome(exits) or ())
        group.barrier()
        MPI.Request.Waitall(exits)
    return early
