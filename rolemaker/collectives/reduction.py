"""The prepared op of all_reduce, reduce and reduce_scatter, which differ in who keeps what."""

import functools
import math
from typing import Any

import numpy as np

from rolemaker.backends.base import BFLOAT16_DTYPE, Array, Share, Shares, share_bounds
from rolemaker.backends.executor import GIVES_ONE, Ending, Result
from rolemaker.backends.reducing import can_fill_piecewise, is_plain
from rolemaker.collectives import buffers, numbers
from rolemaker.collectives.buffers import ARRAY, BFLOAT16, Spec, Unusable
from rolemaker.collectives.communicator import Bound, Communicator, Scheduled
from rolemaker.collectives.operands import (
    NUMBERS,
    Operand,
    as_array,
    checked_weight,
    op_name,
    weighted,
)
from rolemaker.collectives.signatures import signature

_LIST = "list"  # as a form: an array whose dtype NumPy has guessed


def bind(
    comm: Communicator,
    dtype: np.dtype | None,
    x: Any,
    out: Any,
    op: str,
    weight: Any = None,
    call: str = "all_reduce",
    root: int | None = None,
) -> Bound:
    """``dtype`` is the common one, on a second try with lists."""
    if type(x) is np.ndarray:
        array, form = x, ARRAY
    elif isinstance(x, NUMBERS) and call != "reduce_scatter":
        return numbers.bind(comm, x, op_name(op), out, weight, root)
    elif dtype is not None:
        array, form = np.asarray(x, dtype), ARRAY
    else:
        array, form = as_array(x, widens=False)
        form = _LIST if isinstance(x, list | tuple) else form
    target = out_spec = None
    if type(out) is np.ndarray and out.flags.writeable:
        target, out_spec = out, (ARRAY, out.dtype, out.shape)
    elif out is not None:
        target, out_form = buffers.writable(out)
        out_spec = (out_form, target.dtype, target.shape)
    op = op if type(op) is str else op_name(op)
    spec = (form, array.dtype, array.shape)
    prepared: Reduction = comm.prepared[
        Reduction, call, spec, op, out_spec, root, weight is not None
    ]
    if comm.shm and weight is None and form != _LIST and _is_schedulable(array, target):
        places = comm.shm.arrays.place_of(array), comm.shm.arrays.place_of(target)
        scheduled = comm.prepared[_schedule, prepared, array.dtype, out_spec, places]
        return comm.bind_scheduled(scheduled, array, target, out)
    if form == BFLOAT16:
        array = as_array(x)[0]
    if weight is not None:
        rule = prepared.operand.rule
        weight = checked_weight(weight, rule.op)
        array = weighted(array, weight, rule.work)
    room = target if prepared.fills_out else np.empty(prepared.shape, prepared.dtype)
    return prepared.run, (array, weight, room, out, target)


def _is_schedulable(array: Array, target: Array | None) -> bool:
    return is_plain(array) and (target is None or can_fill_piecewise(array, target))


def _schedule(
    comm: Communicator,
    reduction: "Reduction",
    dtype: np.dtype,
    out_spec: Spec | None,
    places: tuple[int, int],
) -> Scheduled:
    """The same call as one ``Op``, in which bfloat16 needs no copy in float32."""
    assert comm.shm
    operand, result = reduction.operand, reduction.dtype
    if out_spec:
        result = BFLOAT16_DTYPE if out_spec[0] == BFLOAT16 else out_spec[1]
        ending = Ending(finish=None if out_spec[0] == ARRAY else buffers.note_written)
    elif not reduction.is_kept:
        ending = Ending((), GIVES_ONE)
    elif operand.form == BFLOAT16 and result.kind == "f":
        wrap = functools.partial(buffers.restore, form=BFLOAT16)
        result = BFLOAT16_DTYPE
        ending = Ending((Result(reduction.shape, np.dtype(np.int16), wrap),), GIVES_ONE)
    else:
        finish = None if operand.form == ARRAY else operand.finish
        ending = Ending((Result(reduction.shape, result, finish),), GIVES_ONE)
    dtypes = BFLOAT16_DTYPE if operand.form == BFLOAT16 else dtype, result
    size = math.prod(operand.shape)
    op = comm.shm.reduction_op(operand.rule, size, reduction.shares, dtypes, places, ending)
    return Scheduled(op, reduction.signature)


class Reduction:
    def __init__(
        self,
        comm: Communicator,
        call: str,
        spec: Spec,
        op: str,
        out_spec: Spec | None,
        root: int | None,
        is_weighted: bool,
    ) -> None:
        form, dtype, shape = spec
        spec = (ARRAY if form == _LIST else form, dtype, shape)
        self.operand = operand = Operand(spec, op, out_spec, out_sets_dtype=call == "all_reduce")
        self.shares, kept_shape = _shares(comm, call, shape, root)
        operand.check_out(kept_shape)
        self.fills_out, self.shape, self.dtype = operand.fills_out, kept_shape, operand.rule.result
        self._comm, self.is_kept = comm, root in (None, comm.rank)
        self._is_room_the_result = self.is_kept and spec[0] == ARRAY and not out_spec
        self._kernel = comm.backend.prepare_reduction(operand.rule, shape, self.shares)
        suffix = numbers.suffix(root, is_weighted)
        self.signature = signature(call, operand.text + suffix)
        if form == _LIST:
            untyped = ((call, shape, operand.rule.op, suffix), dtype)
            self.signature = self.signature._replace(untyped=untyped)

    def run(self, array: Array, weight: float | None, room: Array, out: Any, target: Any) -> Any:
        comm, agreed = self._comm, self.signature
        divisor: float = comm.size
        if weight is not None:
            divisor = numbers.total_weight(comm, comm.gather_objects(agreed, weight))
        if not self._kernel(agreed.fingerprint, array, room, divisor):
            comm.disagree(agreed)
        if self.fills_out:
            return out
        if self._is_room_the_result:
            return room
        comm.finish_communicating()
        return self.operand.finish(room, out, target) if self.is_kept else None


def _shares(
    comm: Communicator, call: str, shape: tuple[int, ...], root: int | None
) -> tuple[Shares, tuple[int, ...]]:
    """Who keeps which part of the result, and the shape of this member's."""
    if root is not None:
        return [Share(root, 0, math.prod(shape))], shape if root == comm.rank else (0,)
    if call == "all_reduce":
        return None, shape
    if not shape:
        raise Unusable("a single number, which cannot be split; pass an array")
    row = math.prod(shape[1:])
    rows = [share_bounds(shape[0], comm.size, member) for member in range(comm.size)]
    shares = [Share(member, first * row, last * row) for member, (first, last) in enumerate(rows)]
    first, last = rows[comm.rank]
    return shares, (last - first, *shape[1:])
