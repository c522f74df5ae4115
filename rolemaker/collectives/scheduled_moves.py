"""A ``Movement`` as one ``Op``, for a member on shared memory that sends one array or none.

The op checks in with the same record as the Python path, and moves bytes by the same algorithm. So
it works together with members that send lists or objects.
"""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from rolemaker.backends import shm_moves, tuning
from rolemaker.backends.base import Array
from rolemaker.backends.executor import GIVES_LIST, GIVES_ONE, Ending, Fallback, Result
from rolemaker.backends.schedule import BYTE, OUT, RESULTS, Combine, Pull, Span, Step, X, copy
from rolemaker.backends.shm_moves import Part, Traffic
from rolemaker.collectives import buffers
from rolemaker.collectives.announcements import Piece, Plan
from rolemaker.collectives.buffers import ARRAY, PLAIN_WRAPS
from rolemaker.collectives.communicator import Communicator, Scheduled

if TYPE_CHECKING:
    from rolemaker.backends.shm import ShmBackend
    from rolemaker.collectives.movement import Movement


def can_fill(movement: "Movement", rank: int, x: Array | None, target: Array | None) -> bool:
    """Whether results can be written straight to ``target``.

    It may overlap x only if this member's own part lands where it already is, as in an all-gather
    in place.
    """
    if target is None or not target.flags.c_contiguous:
        return target is None
    if x is None or not np.may_share_memory(x, target):
        return True
    own = movement.cuts[movement.own]
    length = own.stop - own.start
    address = target.ctypes.data + (0 if movement.gives_one else rank * length)
    return movement.call != "all_to_all" and address == x.ctypes.data + own.start


def schedule(comm: Communicator, movement: "Movement") -> Scheduled:
    shm, announced = comm.shm, movement.announced
    assert shm

    def fallback(x: Array | None, target: Array | None, out: Any) -> Any:
        data = (x.ravel(),) if x is not None and announced.lengths else ()
        # Without a spec, this member's out is ignored.
        target = target if movement.out_spec else None
        if target is not None and buffers.is_tensor(out):
            buffers.note_written(out)
        return movement.finish(shm.executor.records(), data, out, target)

    def plan_tail(is_all_scheduled: bool) -> tuple[list[Step], Ending] | Fallback:
        if not is_all_scheduled:
            return fallback
        plan = movement.plan_for(shm.executor.records())
        if plan.untabled or plan.may_not_fit:
            return fallback
        return _steps(shm, comm.rank, movement, plan), _ending(movement, plan.pieces)

    riding = sum(announced.lengths) if announced.has_bytes else 0
    return Scheduled(shm.record_op(announced.start, riding, plan_tail), movement.signature)


def _steps(shm: "ShmBackend", rank: int, movement: "Movement", plan: Plan) -> list[Step]:
    steps: list[Step] = []
    own, reads = [], []
    for at, piece in enumerate(plan.pieces):
        nbytes = buffers.nbytes(piece.spec)
        recvbuf = Span(OUT, at * nbytes) if movement.out_spec else Span(RESULTS + at, 0)
        if piece.source == rank:
            own.append((Span(X, movement.cuts[movement.own].start), recvbuf, nbytes))
        elif piece.is_in_record:
            steps.append(copy(shm.record_of(piece.source).at(piece.cut.start), recvbuf, nbytes))
        else:
            reads.append(Part(piece.source, piece.cut.start, nbytes, recvbuf))
    if not plan.longest or len(plan.heads) == 1:
        return steps + [copy(*each) for each in own]
    is_pulled = tuning.is_pulled(movement.call, plan.longest, len(plan.heads))
    if plan.is_all_shared or (is_pulled and shm.pids):
        copies: list[Combine | Pull] = [copy(*each) for each in own]
        for source, offset, nbytes, recvbuf in filter(lambda part: part.nbytes, reads):
            head = plan.heads[source]
            offset += head.own_bytes if source < rank else 0  # now from the start of its x
            if head.place:
                copies.append(copy(shm.arrays.span_at(head.place + offset, BYTE), recvbuf, nbytes))
            else:
                assert shm.pids
                copies.append(Pull(source, shm.pids[source], offset, recvbuf, nbytes, nbytes))
        return steps + shm_moves.direct(copies)
    sends, offset = [], 0
    for at, dest in movement.announced.sends:
        nbytes = movement.announced.lengths[at]
        sends.append(Part(dest, offset, nbytes, Span(X, movement.cuts[at].start)))
        offset += nbytes
    return steps + shm.move_steps(Traffic(plan.lengths, sends, reads, movement.is_for_all, own))


def _ending(movement: "Movement", pieces: list[Piece]) -> Ending:
    if movement.out_spec:
        return Ending(finish=None if movement.out_spec[0] == ARRAY else buffers.note_written)
    results = []
    for piece in pieces:
        form, dtype, shape = piece.spec
        wrap = PLAIN_WRAPS.get(form, functools.partial(movement.load, piece))
        results.append(Result(shape, dtype, wrap))
    return Ending(tuple(results), GIVES_ONE if movement.gives_one else GIVES_LIST)
