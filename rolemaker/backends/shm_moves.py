"""The algorithms that move bytes between the members on one host. Each lists one member's steps."""

import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rolemaker._util import compiled
from rolemaker.backends import tuning
from rolemaker.backends.executor import Executor
from rolemaker.backends.schedule import (
    AREA,
    SYNCHRONIZE,
    Code,
    Combine,
    Pull,
    Repeat,
    Span,
    Step,
    copy,
)
from rolemaker.backends.segment import LINE, Segment

_PROBE = struct.Struct("<qqq")  # a process id, an address in that process, and the word there


class Part(NamedTuple):
    """Bytes that this member sends or reads."""

    peer: int  # the destination, or the source
    offset: int  # within the sender's sends, laid end to end
    nbytes: int
    span: Span  # where the bytes are read from, or written to


class Traffic(NamedTuple):
    lengths: Sequence[int]  # by member, the total bytes that it sends
    sends: Sequence[Part]  # in the order of their destinations
    reads: Sequence[Part]
    is_for_all: bool  # each member has at most one send, which all the others read
    own: Sequence[tuple[Span, Span, int]] = ()  # local copies: source, target and bytes


def through_blocks(segment: Segment, traffic: Traffic) -> list[Step]:
    """Two copies, in windows: senders fill one block while readers empty the other.

    Each window takes an equal fraction of every send, so that all readers have work at all times.
    """
    lengths, count = traffic.lengths, segment.count
    senders = [member for member, length in enumerate(lengths) if length]
    # Each send's cell is rounded up to a whole unit, and so may need one more.
    spare_units = 1 if traffic.is_for_all else count
    unit = LINE if len(senders) * spare_units * LINE <= tuning.BLOCK_BYTES // 8 else 1
    free_bytes = tuning.BLOCK_BYTES - len(senders) * spare_units * unit
    window = min(
        free_bytes, tuning.move_window_bytes(sum(lengths), len(senders), segment.has_cores)
    )
    windows = -(-sum(lengths) // window)
    starts, end = {}, segment.block
    for sender in senders:
        starts[sender] = end
        end += (lengths[sender] // (windows * unit) + spare_units) * unit

    def cell(source: int, dest: int, part: Part) -> Span:
        units = part.offset // (windows * unit) + (0 if traffic.is_for_all else dest)
        return Span(AREA, starts[source] + units * unit)

    def chunk(nbytes: int) -> int:
        return -(-nbytes // (windows * unit)) * unit

    rank = segment.index
    fill = [
        copy(part.span, cell(rank, part.peer, part), part.nbytes, chunk(part.nbytes))
        for part in traffic.sends
        if part.nbytes
    ]
    own = [copy(source, target, nbytes, chunk(nbytes)) for source, target, nbytes in traffic.own]
    empty = [
        copy(cell(part.peer, rank, part), part.span, part.nbytes, chunk(part.nbytes))
        for part in traffic.reads
        if part.nbytes
    ]
    return [Repeat(windows, [Code.ROUND, *fill, Code.SIGNAL, *own, Code.WAIT_ALL, *empty])]


def direct(steps: Sequence[Combine | Pull]) -> list[Step]:
    """One copy, straight from the senders' arrays, so the senders wait until all have read."""
    windows = max([1, *(-(-step.size // tuning.BLOCK_BYTES) for step in steps)])
    chunked = [step._replace(chunk=tuning.BLOCK_BYTES) for step in steps]
    return [Repeat(windows, chunked), *SYNCHRONIZE, Code.CONFIRM]


def readable_pids(executor: Executor) -> list[int] | None:
    """The members' process ids, or None unless all can ``Pull`` from all. A collective.

    Each member tries a read, since the system may forbid it, and an id from another pid namespace
    names some other process.
    """
    token = np.frombuffer(os.urandom(8), np.int64)
    own = _PROBE.pack(os.getpid(), token.ctypes.data, token[0])
    probes = list(map(_PROBE.unpack, executor.check_in(0, own) or ()))
    can_read = compiled.core and all(
        compiled.core.peek_word(pid, address) == word for pid, address, word in probes
    )
    answers = executor.check_in(0, b"yes" if can_read else b"")
    return [pid for pid, _, _ in probes] if answers and all(answers) else None
