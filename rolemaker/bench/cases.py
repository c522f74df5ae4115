"""One call at one size: our statement, raw mpi4py's, and the right answer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rolemaker.bench import checks
from rolemaker.bench.arrays import allocate
from rolemaker.bench.checks import Pattern
from rolemaker.bench.options import Options
from rolemaker.bench.timing import Statement
from rolemaker.collectives.buffers import Array, share_bounds
from rolemaker.collectives.group import Group

MANY = 32  # arrays in an all_reduce_many
_REDUCTIONS = ("all_reduce", "all_reduce_many", "reduce", "reduce_scatter")

# Each call in rolemaker, and in mpi4py. Our rooted calls wait for every member and MPI's need not,
# so MPI's get a barrier.
_CODE = {
    "all_reduce": ("group.all_reduce(x, op, out=out)", "comm.Allreduce(x, out, op)"),
    "all_reduce_many": (
        "group.all_reduce_many(x, op, out=out)",
        "for a, b in pairs: comm.Allreduce(a, b, op)",
    ),
    "reduce": ("group.reduce(x, op, out=out)", "comm.Reduce(x, out, op); comm.Barrier()"),
    "reduce_scatter": (
        "group.reduce_scatter(x, op, out=out)",
        "comm.Reduce_scatter_block(x, out, op)",
    ),
    "all_gather": ("group.all_gather(x, out=out)", "comm.Allgather(x, out)"),
    "broadcast": ("group.broadcast(x, out=out)", "comm.Bcast(out); comm.Barrier()"),
    "gather": ("group.gather(x, out=out)", "comm.Gather(x, out); comm.Barrier()"),
    "scatter": ("group.scatter(x, out=out)", "comm.Scatter(x, out); comm.Barrier()"),
    "all_to_all": ("group.all_to_all(x, out=out)", "comm.Alltoall(x, out)"),
}
_UNEVEN_REDUCE_SCATTER = "comm.Reduce_scatter(x, out, counts, op)"
_PACKED_ALL_REDUCE = """\
concatenate(xs, out=packed)
comm.Allreduce(IN_PLACE, packed, op)
for a, b in unpacking: b[...] = a"""


class Case(NamedTuple):
    ours: Statement
    raw: list[Statement]  # ways to do the same in mpi4py, of which the fastest counts
    count_wrong: Callable[[], int]  # makes one more call of ours, and checks every value
    size: int = 0  # bytes that a member passes
    algorithm_bytes: int = 0
    bus_factor: float = 0.0  # as in nccl-tests: it makes bandwidths comparable across group sizes
    written_bytes: int = 0  # the results of all members together
    messages: int = 1  # how many one statement sends; its time is divided by this


def make_case(group: Group, name: str, size: int, options: Options) -> Case:
    """Prepare the call ``name`` on inputs of ``size`` bytes, with rank 0 as any root. Every member
    must call this."""
    if name == "barrier":
        ours = Statement("group.barrier()", {"group": group})
        raw = Statement("comm.Barrier()", {"comm": group.comm})
        return Case(ours, [raw], lambda: checks.count_early_exits(group))
    n, rank, length = group.size, group.rank, max(1, size // np.dtype(options.dtype).itemsize)
    if name in ("scatter", "all_to_all"):
        length = max(1, length // n) * n
    own = (checks.to_reduce if name in _REDUCTIONS else checks.to_move)(rank, length)
    expected = _expected(name, options.op, n, rank, length)
    is_in_place = options.out == "in-place" and name in ("all_reduce", "all_reduce_many")

    x = allocate(group, length, options)
    # All members must allocate alike, and the root's result is the longest.
    longest = sum(part.length for part in _expected(name, options.op, n, 0, length))
    out = allocate(group, longest, options._replace(arrays="numpy") if is_in_place else options)
    out = out.head(sum(part.length for part in expected))
    if name == "broadcast" and rank == 0:  # the root works in place, as MPI's does
        out = x
    target = x if is_in_place else out
    for array in (x.values, x.raw):
        if is_in_place:
            array.fill(0)  # zeros stay finite however often they are added
        else:
            own.fill(array)

    is_sender = rank == 0 or name not in ("broadcast", "scatter")
    has_out = bool(expected) and options.out != "none"
    names = {"group": group, "op": options.op, "x": x.ours if is_sender else None}
    names["out"] = target.ours if has_out else None
    if name == "all_reduce_many":
        names["x"] = _pieces(x.ours)
        names["out"] = names["x"] if is_in_place else _pieces(out.ours) if has_out else None
    ours = Statement(_CODE[name][0], names)
    raws = _raw_statements(
        group, name, options, x.raw if is_sender else None, out.raw if expected else None
    )

    def count_wrong() -> int:
        target.values.fill(checks.UNWRITTEN)
        own.fill(x.values)
        result = eval(ours.code, dict(ours.names))
        return checks.count_wrong(target.values if has_out else result, expected)

    size = x.raw.nbytes
    return Case(ours, raws, count_wrong, size, *_traffic(name, n, size))


def _expected(name: str, op: str, n: int, rank: int, length: int) -> list[Pattern]:
    """The parts of a member's result, in order."""
    share = share_bounds(length, n, rank)
    if rank != 0 and name in ("reduce", "gather"):
        return []
    if name in _REDUCTIONS:
        total = checks.reduced(op, n, length)
        return [total.part(*share) if name == "reduce_scatter" else total]
    sources = range(1 if name in ("broadcast", "scatter") else n)
    inputs = [checks.to_move(source, length) for source in sources]
    return [each.part(*share) for each in inputs] if name in ("scatter", "all_to_all") else inputs


def _traffic(name: str, n: int, size: int) -> tuple[int, float, int]:
    """``algorithm_bytes``, ``bus_factor`` and ``written_bytes``."""
    others = (n - 1) / n
    return {
        "all_reduce": (size, 2 * others, n * size),
        "all_reduce_many": (size, 2 * others, n * size),
        "reduce": (size, 1.0, size),
        "reduce_scatter": (size, others, size),
        "all_gather": (n * size, others, n * n * size),
        "broadcast": (size, 1.0, (n - 1) * size),
        "gather": (n * size, others, n * size),
        "scatter": (size, others, size),
        "all_to_all": (size, others, n * size),
    }[name]


def least_memory(name: str, n: int, size: int) -> int:
    """The bytes of all members' inputs and results together. MPI and Gloo take more."""
    return n * size + (_traffic(name, n, size)[2] if name in _CODE else 0)


def _pieces(array: Any) -> list[Any]:
    count = min(MANY, len(array))
    return [array[slice(*share_bounds(len(array), count, at))] for at in range(count)]


def raw_buffer(array: Array | None) -> Any:
    """An array with its MPI datatype, which saves mpi4py looking that up in every call."""
    from mpi4py import MPI

    return None if array is None else (array, MPI.Datatype.fromcode(array.dtype.char))


def _raw_statements(group: Group, name: str, options: Options, x: Any, out: Any) -> list[Statement]:
    from mpi4py import MPI

    if options.dtype == "float16" or (name in _REDUCTIONS and options.op == "mean"):
        return []  # MPI has no float16 and no mean
    code, op = _CODE[name][1], getattr(MPI, options.op.upper(), None)
    names = {"comm": group.comm, "op": op, "x": raw_buffer(x), "out": raw_buffer(out)}
    variants = [(code, names)]
    if name == "reduce_scatter" and x.size % group.size:
        counts = [part.size for part in np.array_split(x, group.size)]
        variants = [(_UNEVEN_REDUCE_SCATTER, names | {"counts": counts})]
    elif name == "all_reduce" and options.out == "in-place":
        variants.append((code, names | {"x": MPI.IN_PLACE, "out": names["x"]}))
    elif name == "all_reduce_many":
        xs, outs, packed = _pieces(x), _pieces(out), np.empty_like(x)
        names["pairs"] = list(zip(map(raw_buffer, xs), map(raw_buffer, outs), strict=True))
        packing = {"concatenate": np.concatenate, "IN_PLACE": MPI.IN_PLACE, "xs": xs}
        packing |= {"packed": packed, "unpacking": list(zip(_pieces(packed), outs, strict=True))}
        variants.append((_PACKED_ALL_REDUCE, names | packing))
    return [Statement(*variant) for variant in variants]
