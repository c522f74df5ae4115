"""A scan among members that share no memory.

A large array passes in windows, each cut into one lane for each member. A lane's owner gets that
part of every input, and sends each member the total of those before it. So a member sends and
receives its payload's size twice at most, and holds one window, however many members there are.
"""

import itertools
import math
from collections.abc import Mapping

import numpy as np

from rolemaker.backends import reducing, tuning
from rolemaker.backends.base import Array, Backend, Move, Read, ReduceKernel, Rule, as_bytes


def prepare(
    backend: Backend, count: int, rank: int, rule: Rule, shape: tuple[int, ...], is_exclusive: bool
) -> ReduceKernel:
    size, work = math.prod(shape), rule.work
    terms = rank + (not is_exclusive)
    if size * work.itemsize <= backend.record_bytes:
        return reducing.in_records(backend, rule, shape, 0, terms)
    length = min(size, tuning.SCAN_WINDOW_BYTES // work.itemsize)
    lane = -(-length // count)

    def exchange(sends: Mapping[int, Array], recvbufs: Mapping[int, Array]) -> None:
        """The MPI backends need no offsets, and only an upper bound for the lengths."""
        sent = [(dest, as_bytes(part)) for dest, part in sends.items() if dest != rank]
        reads = [Read(at, 0, as_bytes(recvbuf)) for at, recvbuf in recvbufs.items() if at != rank]
        backend.all_to_all(
            Move([length * work.itemsize] * count, lane * work.itemsize, sent, reads)
        )
        if rank in sends and rank in recvbufs:
            recvbufs[rank][...] = sends[rank]

    def total_before(part: Array, rows: Array, before: Array) -> None:
        """Fill ``before`` with the total of the earlier members' ``part``.

        The first member gets no such total, and the last member's input is in nobody's.
        """
        cuts = [slice(at * lane, (at + 1) * lane) for at in range(count)]
        rows = rows[:, : part[cuts[rank]].size]
        sends = {at: part[cut] for at, cut in enumerate(cuts) if rank < count - 1}
        exchange(sends, dict(enumerate(rows)))
        for earlier, row in itertools.pairwise(rows):
            rule.combine(earlier, row, out=row)
        exchange(dict(enumerate(rows, 1)), {at: before[cut] for at, cut in enumerate(cuts) if rank})

    def kernel(fingerprint: int, x: Array, recvbuf: Array, divisor: float) -> bool:
        target = reducing.piecewise_target(x, recvbuf)
        source, result = x.ravel(), target.ravel()
        rows, scratch = np.empty((count - 1, lane), work), np.empty(length, work)
        if not backend.barrier(fingerprint):
            return False
        with np.errstate(all="ignore"):  # an overflow that raised would strand the others
            for at in range(0, size, length):
                part = source[at : at + length].astype(work, copy=False)
                totals = scratch[: part.size]
                total_before(part, rows, totals)
                if not is_exclusive:
                    totals = rule.combine(totals, part, out=totals) if rank else part
                if terms:
                    reducing.deliver(rule, totals, result[at : at + length], divisor)
        if target is not recvbuf:
            recvbuf[...] = target
        return True

    return kernel
