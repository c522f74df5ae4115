"""The prepared op of all_reduce, reduce and reduce_scatter, which differ in who keeps what."""

import math
from typing import Any

import numpy as np

from rolemaker.backends.base import Array, Share, Shares, share_bounds
from rolemaker.collectives import buffers, numbers
from rolemaker.collectives.buffers import ARRAY, Spec, Unusable
from rolemaker.collectives.communicator import Bound, Communicator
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
    op: str,
    out: Any,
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
        array, form = as_array(x)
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
    if weight is not None:
        rule = prepared.operand.rule
        weight = checked_weight(weight, rule.op)
        array = weighted(array, weight, rule.work)
    room = target if prepared.fills_out else np.empty(prepared.shape, prepared.dtype)
    return prepared.run, (array, weight, room, out, target)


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
        shares, kept_shape = _shares(comm, call, shape, root)
        operand.check_out(kept_shape)
        self.fills_out, self.shape, self.dtype = operand.fills_out, kept_shape, operand.rule.result
        self._comm, self._is_kept = comm, root in (None, comm.rank)
        self._is_room_the_result = self._is_kept and spec[0] == ARRAY and not out_spec
        self._kernel = comm.backend.prepare_reduction(operand.rule, shape, shares)
        suffix = numbers.suffix(root, is_weighted)
        self._signature = signature(call, operand.text + suffix)
        if form == _LIST:
            untyped = ((call, shape, operand.rule.op, suffix), dtype)
            self._signature = self._signature._replace(untyped=untyped)

    def run(self, array: Array, weight: float | None, room: Array, out: Any, target: Any) -> Any:
        comm, agreed = self._comm, self._signature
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
        return self.operand.finish(room, out, target) if self._is_kept else None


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
