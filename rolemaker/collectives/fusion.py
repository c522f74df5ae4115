"""The prepared op of all_reduce_many, which packs small arrays together."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rolemaker.backends import tuning
from rolemaker.backends.base import Array, ReduceKernel, Rule
from rolemaker.collectives import buffers, numbers
from rolemaker.collectives.buffers import ARRAY, BFLOAT16, NUMBER, Unusable
from rolemaker.collectives.communicator import Communicator
from rolemaker.collectives.operands import Operand
from rolemaker.collectives.signatures import NONE, agreed_order, of_entries

# Stands for the outputs' ``Side`` if that is the inputs', to save a comparison.
IN_PLACE = "in place"


class Side(NamedTuple):
    """The inputs or the outputs of a call, as far as its prepared op depends on them."""

    forms: tuple[str, ...] | None  # None if all are NumPy arrays
    layouts: tuple[Any, ...]  # each one's dtype and shape

    def spec(self, at: int) -> buffers.Spec:
        dtype, shape = self.layouts[at]
        return self.forms[at] if self.forms else ARRAY, dtype, shape


class _Bucket(NamedTuple):
    """Arrays that are reduced together. A lone array is not copied, and has no ``staging``."""

    places: list[int]  # the arrays' indexes among the call's values
    pick: Callable[[Sequence[Array]], Any]  # selects the items at those indexes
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
        side: Side,
        op: str,
        out_side: Any,
        is_weighted: bool,
        is_filled: bool,
    ) -> None:
        """``is_filled`` says that zeros have replaced the Nones for which others have a value."""
        self._comm, self.op, count = comm, op, len(side.layouts)
        out_side = side if out_side == IN_PLACE else out_side
        order = agreed_order(names, count)
        self.operands: list[Operand | None] = [None] * count
        self._numbers, texts = [], [NONE] * count
        for at in order:
            if side.spec(at)[0] == NUMBER:
                self._numbers.append(at)
                texts[at] = "a number"
            elif side.spec(at)[0] != NONE:
                try:
                    operand = Operand(side.spec(at), op, out_side and out_side.spec(at))
                    operand.check_out(operand.shape)
                except Unusable as error:
                    raise Unusable(f"[{names[at] if names else at}] {error}") from None
                self.operands[at], texts[at] = operand, operand.text
        self.signature = of_entries(op, names, texts, is_weighted)
        if op in ("sum", "mean"):
            self.signature = self.signature._replace(
                has_none=NONE in texts and not is_filled, can_fill=True
            )
        operands = {at: each for at in order if (each := self.operands[at])}
        self.buckets = [_prepare_bucket(comm, each, operands) for each in _packed(operands)]
        self._fills_out = out_side is not None and all(o.fills_out for o in operands.values())
        self.out_specs = [out_side.spec(at) for at in range(count)] if out_side else []
        forms = {*(side.forms or ()), *(spec[0] for spec in self.out_specs)}
        self.is_one_bucket = (
            len(self.buckets) == 1 and len(operands) > 1 and not forms & {NUMBER, BFLOAT16}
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
            recvbuf = targets[places[0]] if self._fills_out else np.empty(source.shape, rule.result)
            pieces = [recvbuf]
        else:
            _copy_each(pieces, pick(inputs))
            recvbuf = source
            if not targets or rule.work != rule.result:
                recvbuf = np.empty(source.size, rule.result)
                pieces = _cut(recvbuf, [piece.shape for piece in pieces])
        if not kernel(self.signature.fingerprint, source, recvbuf, divisor):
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
    """The staging memory that all of a group's buckets share. No data stays between uses."""
    return np.empty(tuning.BUCKET_BYTES, np.uint8)


def _cut(flat: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    stops = list(itertools.accumulate(map(math.prod, shapes)))
    return list(
        map(np.ndarray.reshape, map(flat.__getitem__, map(slice, [0, *stops], stops)), shapes)
    )


def _copy_each(recvbufs: Iterable[Array], arrays: Iterable[Array]) -> None:
    for recvbuf, array in zip(recvbufs, arrays, strict=True):
        recvbuf[...] = array


def apart_from_other_targets(inputs: Sequence[Array], targets: Sequence[Array]) -> list[Array]:
    """The inputs, with copies of those that overlap another entry's input or target.

    Tied weights put one array in a list twice, and its second use must not see the first's sum.
    """
    spans = {
        (*_byte_range(array), at)
        for at, (x, target) in enumerate(zip(inputs, targets, strict=True))
        for array in ((x,) if x is target else (x, target))
        if array is not None and array.size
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
