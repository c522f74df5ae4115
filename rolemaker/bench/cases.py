"""One collective at one size: our call, the baselines' calls, and the right answer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rolemaker.collectives.buffers import Array, share_bounds
from rolemaker.collectives.group import Group, ReduceOp

COLLECTIVES = ("barrier", "all_reduce", "all_gather", "broadcast", "reduce_scatter")
OURS, RAW, COPY, GLOO = "rolemaker", "mpi4py", "copy", "gloo"
_PERIOD = 7  # of the inputs' pattern


class Case(NamedTuple):
    calls: dict[str, Callable[[], object]]
    count_wrong: Callable[[], int]  # makes one more call of ours, and checks every value
    size: int  # bytes that each member passes
    algorithm_bytes: int
    bus_factor: float  # as in nccl-tests: it makes bandwidths comparable across group sizes


def _pattern(rank: int, dtype: np.dtype) -> Array:
    """Small whole numbers that differ by rank and place, so every right result is exact."""
    return np.array([((at + rank) % _PERIOD % 3 == 0) + rank % 2 for at in range(_PERIOD)], dtype)


def _repeated(pattern: Array, length: int) -> Array:
    return np.tile(pattern, -(-length // pattern.size))[:length]


def make_case(group: Group, name: str, size: int, dtype: np.dtype, op: ReduceOp, gloo: Any) -> Case:
    """``gloo`` is ``torch.distributed``, started over the group, or None."""
    n, rank, comm = group.size, group.rank, group.comm
    if name == "barrier":
        barriers = {OURS: group.barrier, RAW: comm.Barrier} | ({GLOO: gloo.barrier} if gloo else {})
        return Case(dict(barriers), lambda: 0, 0, 0, 0.0)
    length = max(1, size // dtype.itemsize)
    x, patterns = _repeated(_pattern(rank, dtype), length), [_pattern(at, dtype) for at in range(n)]
    bounds = [share_bounds(length, n, at) for at in range(n)]
    if name == "all_gather":
        expected = np.stack([_repeated(pattern, length) for pattern in patterns])
    elif name == "broadcast":
        expected = _repeated(patterns[0], length)
    else:
        total = getattr(np, op)(patterns, axis=0)
        expected = _repeated(total if op == "mean" else total.astype(dtype), length)
        expected = expected[slice(*bounds[rank])] if name == "reduce_scatter" else expected
    # A broadcast's root works in place, as MPI's does.
    out = x if name == "broadcast" and rank == 0 else np.zeros_like(expected)
    spare, counts, mpi_op = np.zeros_like(x), [stop - start for start, stop in bounds], _mpi_op(op)
    pairs: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "all_reduce": (
            lambda: group.all_reduce(x, op, out),
            lambda: comm.Allreduce(x, out, mpi_op),
        ),
        "all_gather": (lambda: group.all_gather(x, out), lambda: comm.Allgather(x, out)),
        "broadcast": (lambda: group.broadcast(x, 0, out), lambda: comm.Bcast(out)),
        "reduce_scatter": (
            lambda: group.reduce_scatter(x, op, out),
            lambda: comm.Reduce_scatter(x, out, counts, mpi_op),
        ),
    }
    ours, raw = pairs[name]
    calls: dict[str, Callable[[], object]] = {OURS: ours}
    if dtype != np.float16 and (mpi_op or name in ("all_gather", "broadcast")):
        calls[RAW] = raw
    calls[COPY] = lambda: np.copyto(spare, x)
    if gloo and (call := _gloo_call(gloo, name, op, x, n)):
        calls[GLOO] = call

    def count_wrong() -> int:
        if out is not x:
            out.fill(99)
        ours()
        return int(np.count_nonzero(out != expected))

    moved = x.nbytes * (n if name == "all_gather" else 1)
    factor = {"all_reduce": 2 * (n - 1) / n, "broadcast": 1.0}.get(name, (n - 1) / n)
    return Case(calls, count_wrong, x.nbytes, moved, factor)


def _mpi_op(op: str) -> Any:
    """MPI's equal of an op, if it has one."""
    from mpi4py import MPI

    return getattr(MPI, op.upper()) if op in ("sum", "prod", "min", "max") else None


def _gloo_call(dist: Any, name: str, op: str, x: Array, n: int) -> Callable[[], object] | None:
    import torch

    # Gloo reduces in place, so zeros, which stay finite however often they are added.
    tensor = torch.from_numpy(np.zeros_like(x))
    reduce_op = getattr(dist.ReduceOp, {"prod": "PRODUCT"}.get(op, op.upper()), None)
    if name == "broadcast":
        return lambda: dist.broadcast(tensor, 0)
    if name == "all_gather":
        rooms = [torch.zeros_like(tensor) for _ in range(n)]
        return lambda: dist.all_gather(rooms, tensor)
    if name == "all_reduce" and reduce_op is not None:
        return lambda: dist.all_reduce(tensor, reduce_op)
    return None  # Gloo has no reduce-scatter of its own
