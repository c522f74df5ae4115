"""An all_reduce_many as one ``Op``, on shared memory, where its arrays fill a single bucket."""

from collections.abc import Callable
from typing import Any

from rolemaker.backends.executor import GIVES_LIST, Ending, Result
from rolemaker.backends.schedule import OUT, RESULTS, Combine, Span, Step, X
from rolemaker.collectives import buffers
from rolemaker.collectives.buffers import ARRAY
from rolemaker.collectives.communicator import Communicator, Scheduled
from rolemaker.collectives.fusion import Fusion


def schedule(comm: Communicator, fusion: Fusion, keys: tuple[str, ...] | None) -> Scheduled:
    """``keys`` are those of the dict to make, if any."""
    (bucket,) = fusion.buckets
    operands = {at: each for at, each in enumerate(fusion.operands) if each}
    assert comm.shm and bucket.staging is not None
    work, pack, unpack = bucket.rule.work, list[Step](), list[Step]()
    staged = Span(bucket.staging, 0, work)
    # An entry that is None has no result.
    result_of = {at: index for index, at in enumerate(operands)}
    for at, piece in zip(bucket.places, bucket.pieces, strict=True):
        recvbuf = Span(RESULTS + result_of[at], 0, bucket.rule.result)
        if fusion.out_specs:
            recvbuf = Span(OUT, 0, fusion.out_specs[at][1], at)
        source = Span(X, 0, operands[at].dtype, at)
        pack.append(Combine([source], [staged], piece.size, piece.size, work))
        unpack.append(Combine([staged], [recvbuf], piece.size, piece.size, work))
        staged = staged.at(piece.size)
    if fusion.out_specs:
        has_tensors = any(fusion.out_specs[at][0] != ARRAY for at in operands)
        ending = Ending(finish=_note_written if has_tensors else None)
    else:
        results = tuple(
            Result(each.shape, bucket.rule.result, None if each.form == ARRAY else each.finish)
            for each in operands.values()
        )
        ending = Ending(results, GIVES_LIST, _arranger(fusion, keys))
    op = comm.shm.packed_reduction_op(bucket.rule, bucket.staging, pack, unpack, ending)
    return Scheduled(op, fusion.signature)


def _arranger(fusion: Fusion, keys: tuple[str, ...] | None) -> Callable[[Any], Any] | None:
    """A function that makes the caller's list or dict from the results, if one is needed."""
    nones = [at for at, operand in enumerate(fusion.operands) if not operand]

    def arrange(values: list[Any]) -> Any:
        for at in nones:
            values.insert(at, None)
        return values if keys is None else dict(zip(keys, values, strict=True))

    return arrange if nones or keys is not None else None


def _note_written(out: Any) -> Any:
    for each in filter(buffers.is_tensor, out if isinstance(out, list | tuple) else out.values()):
        buffers.note_written(each)
    return out
