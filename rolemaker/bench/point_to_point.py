"""Latency and bandwidth between a group's first and last member, as osu_latency and osu_bw."""

import numpy as np

from rolemaker.bench import checks
from rolemaker.bench.arrays import allocate
from rolemaker.bench.cases import Case, raw_buffer
from rolemaker.bench.options import Options
from rolemaker.bench.timing import Statement
from rolemaker.collectives.group import Group

WINDOW = 64  # messages between two acknowledgements
_WINDOW_BYTES = 64 << 20  # fewer messages beyond this, to keep a batch short

# What the first member runs, and what the last one does.
_SEND, _RECV = "group.send(x, peer)", "got = group.recv(peer, out=out)"
_OURS = {
    "latency": (f"{_SEND}; {_RECV}", f"{_RECV}; {_SEND}"),
    "bandwidth": (
        f"for _ in window: {_SEND}\ngroup.recv(peer, out=ack)",
        f"for _ in window: {_RECV}\ngroup.send(ack, peer)",
    ),
}
_RAW = {
    "latency": [
        ("comm.Send(x, peer); comm.Recv(out, peer)", "comm.Recv(out, peer); comm.Send(x, peer)")
    ],
    "bandwidth": [
        (
            "for _ in window: comm.Send(x, peer)\ncomm.Recv(ack, peer)",
            "for _ in window: comm.Recv(out, peer)\ncomm.Send(ack, peer)",
        ),
        (
            "Waitall([comm.Isend(x, peer) for _ in window]); comm.Recv(ack, peer)",
            "Waitall([comm.Irecv(out, peer) for _ in window]); comm.Send(ack, peer)",
        ),
    ],
}


def takes_part(group: Group) -> bool:
    return group.rank in (0, group.size - 1)


def make_case(group: Group, name: str, size: int, options: Options) -> Case:
    """Prepare a case. Every member must call this, but only the first and the last may run it."""
    from mpi4py import MPI

    length = max(1, size // np.dtype(options.dtype).itemsize)
    x, out = allocate(group, length, options), allocate(group, length, options)
    size, ack = x.raw.nbytes, np.zeros(1, np.int32)
    side, peer = (0, group.size - 1) if group.rank == 0 else (1, 0)
    for array in (x.values, x.raw):
        checks.to_move(group.rank, length).fill(array)
    messages = 2 if name == "latency" else max(1, min(WINDOW, _WINDOW_BYTES // size))
    both = {"peer": peer, "window": range(messages)}
    names = {"group": group, "x": x.ours, "out": None if options.out == "none" else out.ours}
    ours = Statement(_OURS[name][side], both | names | {"ack": ack})
    raws = []
    if options.dtype != "float16":  # which MPI lacks
        both |= {"comm": group.comm, "Waitall": MPI.Request.Waitall}
        both |= {"x": raw_buffer(x.raw), "out": raw_buffer(out.raw), "ack": raw_buffer(ack)}
        raws = [Statement(sides[side], both) for sides in _RAW[name]]

    def count_wrong() -> int:
        out.values.fill(checks.UNWRITTEN)
        after = dict(ours.names)
        exec(ours.code, after)
        expected = [checks.to_move(peer, length)] if name == "latency" or side else []
        return checks.count_wrong(after.get("got"), expected)

    return Case(ours, raws, count_wrong, size, size, 1.0, size, messages)
