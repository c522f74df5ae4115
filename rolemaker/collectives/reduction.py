"""The prepared op of all_reduce, reduce, reduce_scatter and scan: they differ in who keeps what."""

import functools
import math
from typing import Any

import numpy as np

from rolemaker.backends.base import BFLOAT16_DTYPE, Array
from rolemaker.backends.executor import GIVES_ONE, Ending, Result
from rolemaker.backends.reducing import can_fill_piecewise, is_plain
from rolemaker.collectives import buffers, folding, located, numbers, ops
from rolemaker.collectives.buffers import ARRAY, BFLOAT16, Spec
from rolemaker.collectives.communicator import Bound, Communicator, Scheduled
from rolemaker.collectives.operands import (
    EXSCAN,
    SCANS,
    Operand,
    as_array,
    call_signature,
    checked_weight,
    shares_of,
    terms_of,
    weighted,
)
from rolemaker.collectives.ops import NUMBERS, UFUNCS

_LIST = "list"  # as a form: an array whose dtype NumPy has guessed


def bind(
    comm: Communicator,
    dtype: np.dtype | None,
    x: Any,
    out: Any,
    op: Any,
    weight: Any = None,
    call: str = "all_reduce",
    root: int | None = None,
) -> Bound:
    """``dtype`` is the common one, on a second try with lists."""
    if type(op) is not str or op not in UFUNCS:
        op = ops.resolve(op, [x])
        if weight is not None:
            checked_weight(weight, op)
        if not isinstance(op, str):
            return folding.bind(comm, x, out, op, call, root)
        if op in ops.LOCATED:
            return located.bind(comm, dtype, x, out, op, call, root)
    if type(x) is np.ndarray:
        array, form = x, ARRAY
    elif isinstance(x, NUMBERS) and call != "reduce_scatter":
        return numbers.bind(comm, x, op, out, weight, call, root)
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
    spec = (form, array.dtype, array.shape)
    prepared: Reduction = comm.prepared[
        Reduction, call, spec, op, out_spec, root, weight is not None
    ]
    if comm.shm and prepared.has_schedule and _is_schedulable(array, target):
        places = comm.shm.arrays.place_of(array), comm.shm.arrays.place_of(target)
        scheduled = comm.prepared[_schedule, prepared, array.dtype, out_spec, places]
        return comm.bind_scheduled(scheduled, array, target, out)
    if form == BFLOAT16:
        array = as_array(x)[0]
    if weight is not None:
        rule = prepared.operand.rule
        weight = checked_weight(weight, rule.op)
        array = weighted(array, weight, rule.work)
    recvbuf = target if prepared.fills_out else np.empty(prepared.shape, prepared.dtype)
    return prepared.run, (array, weight, recvbuf, out, target)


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
        is_tensor = out_spec[0] in (buffers.TENSOR, BFLOAT16)
        ending = Ending(finish=buffers.note_written if is_tensor else None)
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
    if reduction.call in SCANS:
        ending = ending if reduction.terms else _with_identity(reduction, ending)
        op = comm.shm.scan_op(operand.rule, size, reduction.call == EXSCAN, dtypes, ending)
    else:
        op = comm.shm.reduction_op(operand.rule, size, reduction.shares, dtypes, places, ending)
    return Scheduled(op, reduction.signature)


def _with_identity(reduction: "Reduction", ending: Ending) -> Ending:
    """For the first member of an exclusive scan, whose result no step writes."""
    identity, then = ops.identity(reduction.operand.rule.op, reduction.dtype), ending.finish

    def finish(result: Any) -> Any:
        array, form = buffers.view(result)
        array[...] = np.float32(identity).view(np.int32) >> 16 if form == BFLOAT16 else identity
        return then(result) if then else result

    return ending._replace(finish=finish)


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
        self.operand = operand = Operand(spec, op, out_spec, call == "all_reduce" or call in SCANS)
        self.shares, kept_shape = shares_of(comm, call, shape, root)
        operand.check_out(kept_shape)
        self.fills_out, self.shape, self.dtype = operand.fills_out, kept_shape, operand.rule.result
        self._comm, self.is_kept = comm, root in (None, comm.rank)
        self._is_recvbuf_the_result = self.is_kept and spec[0] == ARRAY and not out_spec
        self.call, self.terms = call, terms_of(comm, call)
        if call in SCANS:
            self._kernel = comm.backend.prepare_scan(operand.rule, shape, call == EXSCAN)
        else:
            self._kernel = comm.backend.prepare_reduction(operand.rule, shape, self.shares)
        # A scheduled mean divides by the size of the group.
        self.has_schedule = not (is_weighted or form == _LIST or (call in SCANS and op == "mean"))
        self.signature = call_signature(call, operand.text, root, is_weighted)
        if form == _LIST:
            untyped = ((call, shape, op, root, is_weighted), dtype)
            self.signature = self.signature._replace(untyped=untyped)

    def run(self, array: Array, weight: float | None, recvbuf: Array, out: Any, target: Any) -> Any:
        comm, agreed = self._comm, self.signature
        divisor: float = self.terms
        if weight is not None:
            divisor = numbers.total_weight(comm, comm.gather_objects(agreed, weight))
        if not self._kernel(agreed.fingerprint, array, recvbuf, divisor):
            comm.disagree(agreed)
        if not self.terms:
            recvbuf[...] = ops.identity(self.operand.rule.op, self.dtype)
        if self.fills_out:
            return out
        if self._is_recvbuf_the_result:
            return recvbuf
        comm.finish_communicating()
        return self.operand.finish(recvbuf, out, target) if self.is_kept else None
