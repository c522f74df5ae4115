"""all_reduce_many: many arrays in few rounds."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rolemaker._util.wording import listed
from rolemaker.backends import tuning
from rolemaker.backends.base import Array, ReduceKernel, Rule
from rolemaker.backends.reducing import is_plain
from rolemaker.collectives import buffers, numbers, scheduled_many
from rolemaker.collectives.buffers import ARRAY, BFLOAT16, Unusable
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

_DTYPE_AND_SHAPE = operator.attrgetter("dtype", "shape")
_IS_WRITABLE = operator.attrgetter("flags.writeable")
_NUMBER = "number"  # as a form
_IN_PLACE = "in place"  # as the outputs' side, which saves comparing them too


class _Side(NamedTuple):
    """The inputs or the outputs of a call, as far as its prepared op depends on them."""

    forms: tuple[str, ...] | None  # None if all are NumPy arrays
    layouts: tuple[Any, ...]  # each one's dtype and shape

    def spec(self, at: int) -> buffers.Spec:
        dtype, shape = self.layouts[at]
        return self.forms[at] if self.forms else ARRAY, dtype, shape


def bind(comm: Communicator, hint: None, xs: Any, out: Any, op: str, weight: Any) -> Bound:
    keys, values, outs = _in_order(xs, out)
    inputs, side = _viewed(keys, values, is_out=False, has_numbers=out is None)
    targets: Sequence[Array] = ()
    out_side: _Side | str | None = None
    if out is xs and side.forms is None and all(map(_IS_WRITABLE, inputs)):
        targets, out_side = inputs, _IN_PLACE
    elif out is not None:
        targets, out_side = _viewed(keys, outs, is_out=True)
    names = None if keys is None else tuple(map(repr, keys))  # 1 == True, but they are shown apart
    op = op if type(op) is str else op_name(op)
    prepared = comm.prepared[Fusion, names, side, op, out_side, weight is not None]
    is_in_order = keys is None or out is None or list(out) == keys
    # NumPy's executor would only pack the arrays more slowly than ``Fusion.run`` does.
    is_packed = comm.has_warm_path and weight is None and prepared.is_one_bucket and is_in_order
    if is_packed and all(map(is_plain, (*inputs, *targets))):
        own_keys = None if keys is None or out is not None else tuple(keys)
        if all(type(key) is str for key in own_keys or ()):
            scheduled = comm.prepared[scheduled_many.schedule, prepared, own_keys]
            return comm.bind_scheduled(scheduled, list(inputs), list(targets), out)
    if weight is not None:
        weight = checked_weight(weight, prepared.op)
        works = [each.rule.work if each else None for each in prepared.operands]
        inputs = list(map(weighted, inputs, itertools.repeat(weight), works))
    if out is not None and len(prepared.buckets) > 1:
        inputs = _apart_from_other_targets(inputs, targets)
    return prepared.run, (keys, inputs, weight, out, outs, targets)


def _in_order(xs: Any, out: Any) -> tuple[Sequence[Any] | None, Sequence[Any], Sequence[Any]]:
    """A dict's keys, and the values of both in one order."""
    if isinstance(xs, list | tuple):
        if out is not None and not (isinstance(out, list | tuple) and len(out) == len(xs)):
            raise Unusable("out does not match; pass a list of the same length")
        return None, xs, out or ()
    if not isinstance(xs, Mapping):
        raise Unusable(f"a {type(xs).__name__}; pass a list or a dict of arrays")
    if out is not None and not (isinstance(out, Mapping) and out.keys() == xs.keys()):
        raise Unusable("out does not match; pass a dict with the same keys")
    return list(xs), list(xs.values()), () if out is None else list(map(out.__getitem__, xs))


def _viewed(
    keys: Sequence[Any] | None, values: Sequence[Any], is_out: bool, has_numbers: bool = False
) -> tuple[Sequence[Any], _Side]:
    if set(map(type, values)) == {np.ndarray} and (not is_out or all(map(_IS_WRITABLE, values))):
        return values, _Side(None, tuple(map(_DTYPE_AND_SHAPE, values)))
    arrays, forms, layouts = [], [], []
    for key, value in zip(keys or range(len(values)), values, strict=True):
        is_number = has_numbers and isinstance(value, NUMBERS)
        try:
            view = buffers.writable if is_out else as_array
            array, form = (value, _NUMBER) if is_number else view(value)
        except Unusable as error:
            raise Unusable(f"[{key!r}] {error}") from None
        arrays.append(array)
        forms.append(form)
        layouts.append((None, ()) if is_number else _DTYPE_AND_SHAPE(array))
    return arrays, _Side(tuple(forms), tuple(layouts))


class _Bucket(NamedTuple):
    """Arrays that are reduced as one. One that is alone is not copied, and has no ``staging``."""

    places: list[int]  # among the call's values
    pick: Callable[[Sequence[Array]], Any]  # gives those
    rule: Rule
    kernel: ReduceKernel
    staging: Array | None
    pieces: list[Array]  # of ``staging``, in the arrays' shapes


class Fusion:
    """Reduces a list or dict of arrays in few rounds, the small ones packed together."""

    def __init__(
        self,
        comm: Communicator,
        names: Sequence[str] | None,
        side: _Side,
        op: str,
        out_side: Any,
        is_weighted: bool,
    ) -> None:
        self._comm, self.op, count = comm, op_name(op), len(side.layouts)
        out_side = side if out_side == _IN_PLACE else out_side
        # A dict's order must not depend on how each member filled it.
        order = sorted(range(count), key=names.__getitem__) if names else range(count)
        shown = names or list(map(str, range(count)))
        self.operands: list[Operand | None] = [None] * count
        self._numbers, parts = [], []
        for at in order:
            if side.spec(at)[0] == _NUMBER:
                self._numbers.append(at)
                parts.append(f"[{shown[at]}] a number")
                continue
            try:
                operand = Operand(side.spec(at), op, out_side and out_side.spec(at))
                operand.check_out(operand.shape)
            except Unusable as error:
                raise Unusable(f"[{shown[at]}] {error}") from None
            self.operands[at] = operand
            parts.append(f"[{shown[at]}] {operand.text}")
        named = "" if names is None else f" ({listed(sorted(names))})"
        head = f"{count} values{named} {self.op}{numbers.suffix(None, is_weighted)}"
        self.signature = signature("all_reduce_many", head, *parts)
        operands = {at: each for at in order if (each := self.operands[at])}
        self.buckets = [_prepare_bucket(comm, each, operands) for each in _packed(operands)]
        self._fills_out = out_side is not None and all(o.fills_out for o in operands.values())
        self.out_specs = [out_side.spec(at) for at in range(count)] if out_side else []
        forms = {*(side.forms or ()), *(spec[0] for spec in self.out_specs)}
        self.is_one_bucket = (
            len(self.buckets) == 1 and count > 1 and not forms & {_NUMBER, BFLOAT16}
        )

    def run(
        self,
        keys: Sequence[Any] | None,
        inputs: Sequence[Any],
        weight: float | None,
        out: Any,
        outs: Sequence[Any],
        targets: Sequence[Array],
    ) -> Any:
        comm, results = self._comm, list[Any]([None] * len(inputs))
        divisor: float = comm.size
        if self._numbers or weight is not None or not self.buckets:
            own = [inputs[at] for at in self._numbers]
            gathered, weights = zip(
                *comm.gather_objects(self.signature, (own, weight)), strict=True
            )
            divisor = divisor if weight is None else numbers.total_weight(comm, weights)
        with np.errstate(all="ignore"):  # an overflow that raised would leave buckets undone
            for bucket in self.buckets:
                totals = self._reduce(bucket, inputs, targets, divisor)
                if self._fills_out:
                    if bucket.staging is not None:
                        _copy_each(bucket.pick(targets), totals)
                    continue
                for at, total in zip(bucket.places, totals, strict=True):
                    given = (outs[at], targets[at]) if outs else (None, None)
                    results[at] = self.operands[at].finish(total, *given)  # type: ignore[union-attr]
        if out is not None:
            return out
        comm.finish_communicating()
        for column, at in enumerate(self._numbers):
            results[at] = numbers.combine(comm, self.op, [row[column] for row in gathered], divisor)
        return results if keys is None else dict(zip(keys, results, strict=True))

    def _reduce(
        self, bucket: _Bucket, inputs: Sequence[Array], targets: Sequence[Array], divisor: float
    ) -> list[Array]:
        places, pick, rule, kernel, source, pieces = bucket
        if source is None:
            source = inputs[places[0]]
            room = targets[places[0]] if self._fills_out else np.empty(source.shape, rule.result)
            pieces = [room]
        else:
            _copy_each(pieces, pick(inputs))
            room = source
            if not targets or rule.work != rule.result:
                room = np.empty(source.size, rule.result)
                pieces = _cut(room, [piece.shape for piece in pieces])
        if not kernel(self.signature.fingerprint, source, room, divisor):
            self._comm.disagree(self.signature)
        return pieces


def _packed(operands: Mapping[int, Operand]) -> list[list[int]]:
    buckets: list[list[int]] = []
    filling: dict[object, tuple[list[int], int]] = {}
    for at, operand in operands.items():
        kind = (operand.rule, operand.dtype.newbyteorder("="))
        size = math.prod(operand.shape) * operand.rule.work.itemsize
        bucket, filled = filling.get(kind, (None, 0))
        if bucket is None or filled + size > tuning.BUCKET_BYTES:
            bucket, filled = [], 0
            buckets.append(bucket)
        bucket.append(at)
        filling[kind] = (bucket, filled + size)
    return buckets


def _prepare_bucket(
    comm: Communicator, places: list[int], operands: Mapping[int, Operand]
) -> _Bucket:
    rule, shapes = operands[places[0]].rule, [operands[at].shape for at in places]
    pick, size = operator.itemgetter(*places), sum(map(math.prod, shapes))
    if len(places) == 1:
        kernel = comm.backend.prepare_reduction(rule, shapes[0], None)
        return _Bucket(places, pick, rule, kernel, None, [])
    staging = comm.prepared[(_scratch,)][: size * rule.work.itemsize].view(rule.work)
    kernel = comm.backend.prepare_reduction(rule, (size,), None)
    return _Bucket(places, pick, rule, kernel, staging, _cut(staging, shapes))


def _scratch(comm: Communicator) -> Array:
    """One private bucket for all of a group's calls. It holds nothing from one use to the next."""
    return np.empty(tuning.BUCKET_BYTES, np.uint8)


def _cut(flat: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    stops = list(itertools.accumulate(map(math.prod, shapes)))
    return list(
        map(np.ndarray.reshape, map(flat.__getitem__, map(slice, [0, *stops], stops)), shapes)
    )


def _copy_each(rooms: Iterable[Array], arrays: Iterable[Array]) -> None:
    for room, array in zip(rooms, arrays, strict=True):
        room[...] = array


def _apart_from_other_targets(inputs: Sequence[Array], targets: Sequence[Array]) -> list[Array]:
    """Tied weights put one array in a list twice; its second use must not see the first's sum."""
    spans = {
        (*_byte_range(array), at)
        for at, (x, target) in enumerate(zip(inputs, targets, strict=True))
        for array in ((x,) if x is target else (x, target))
        if array.size
    }
    apart, reach, owner = list(inputs), 0, -1
    for low, high, at in sorted(spans):
        if low < reach and at != owner:
            apart[at], apart[owner] = apart[at].copy(), apart[owner].copy()
        if high > reach:
            reach, owner = high, at
    return apart


def _byte_range(array: Array) -> tuple[int, int]:
    start = array.ctypes.data
    steps = [(length - 1) * step for length, step in zip(array.shape, array.strides, strict=True)]
    backward = sum(step for step in steps if step < 0)
    return start + backward, start + sum(steps) - backward + array.itemsize
