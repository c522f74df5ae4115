"""all_reduce_many: many arrays in few rounds."""

import itertools
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from types import NoneType
from typing import Any

import numpy as np

from rolemaker._util.wording import listed
from rolemaker.collectives import tuning
from rolemaker.collectives.buffers import Array, Unusable
from rolemaker.collectives.communicator import Communicator
from rolemaker.collectives.operands import (
    NUMBERS,
    Operand,
    checked_weight,
    combine_numbers,
    op_name,
    weighted,
)
from rolemaker.collectives.reducer import reducer_for
from rolemaker.collectives.reductions import total_weight
from rolemaker.collectives.signatures import Signature, signature
from rolemaker.health.state import Work

_FORM = operator.attrgetter("dtype", "shape")
_IS_WRITABLE = operator.attrgetter("flags.writeable")


def reduce_many(
    rounds: Communicator, timeout: float | None, xs: Any, op: str, out: Any, weight: Any
) -> Any:
    """Reduce a list or dict of arrays after one arrival round, small ones packed together."""
    call = "all_reduce_many"
    likeness = _likeness(xs, op, out) if weight is None else None
    if likeness and (known := rounds.remembered.get(likeness)):
        return known.run(timeout, xs, out)
    try:
        keys = _keys(xs, out)
        op = op_name(op)
        numbers = {key: xs[key] for key in keys if out is None and isinstance(xs[key], NUMBERS)}
        operands = {key: _operand(key, xs, op, out) for key in keys if key not in numbers}
        parts = (
            f"[{key!r}] {operands[key].text if key in operands else 'a number'}" for key in keys
        )
        named = f" ({listed(map(repr, keys))})" if isinstance(xs, Mapping) else ""
        head = f"{len(keys)} values{named} {op}" + " weighted" * (weight is not None)
        agreed = signature(call, head, *parts)
        if weight is not None:
            weight = checked_weight(weight, op)
            numbers = {key: weighted(x, weight) for key, x in numbers.items()}
            for operand in operands.values():
                operand.array = weighted(operand.array, weight, operand.rule.work)
        buckets = _buckets(operands.values())
        if out is not None and len(buckets) > 1:
            _copy_inputs_that_others_overwrite(list(operands.values()))
    except Exception as error:
        rounds.reject(call, timeout, error)
    results: dict[Any, Any] = {}
    # An overflow that raised between two buckets would put this member out of step.
    with rounds.call(call, timeout) as wait, np.errstate(all="ignore"):
        divisor: float = rounds.size
        if numbers or weight is not None or not buckets:
            shared = rounds.gather_objects(wait, agreed, (list(numbers.values()), weight))
            gathered, weights = zip(*shared, strict=True)
            divisor = divisor if weight is None else total_weight(rounds, wait, weights)
        for bucket in buckets:
            results |= _reduce_bucket(rounds, wait, agreed, bucket, divisor)
    if likeness and len(buckets) == 1 and len(buckets[0]) > 1:
        rounds.remember(likeness, _Repeat(rounds, agreed, keys, buckets[0]))
    if out is not None:
        return out
    by_key = {key: results[operand] for key, operand in operands.items()}
    for at, key in enumerate(numbers):
        by_key[key] = combine_numbers(op, [values[at] for values in gathered], divisor)
    return (
        {key: by_key[key] for key in xs}
        if isinstance(xs, Mapping)
        else [by_key[key] for key in keys]
    )


def _operand(key: Any, xs: Any, op: str, out: Any) -> Operand:
    try:
        operand = Operand(xs[key], op, None if out is None else out[key])
        operand.check_out(operand.array.shape)
    except Unusable as error:
        raise Unusable(f"[{key!r}] {error}") from None
    return operand


def _likeness(xs: Any, op: Any, out: Any) -> Hashable:
    """Equal for calls on plain arrays that can be made in the same way; None for others."""
    if type(xs) not in (list, dict) or type(op) is not str or type(out) not in (type(xs), NoneType):
        return None
    sides = []
    for values in (xs, out) if out is not None and out is not xs else (xs,):
        arrays = values.values() if type(values) is dict else values
        if set(map(type, arrays)) != {np.ndarray}:
            return None
        if values is out and not all(map(_IS_WRITABLE, arrays)):
            return None
        sides.append((tuple(values) if type(values) is dict else None, *map(_FORM, arrays)))
    return "many", op, out is None, *sides


class _Repeat:
    """A call of one bucket, made again with what was worked out the first time."""

    def __init__(
        self,
        rounds: Communicator,
        agreed: Signature,
        keys: Sequence[Any],
        bucket: Sequence[Operand],
    ) -> None:
        self._rounds, self._agreed = rounds, agreed
        self._in_order = operator.itemgetter(*keys)
        self._keys, self._rule = keys, bucket[0].rule
        stops = list(itertools.accumulate(operand.array.size for operand in bucket))
        self._cuts = list(map(slice, [0, *stops], stops))
        self._shapes = [operand.array.shape for operand in bucket]
        self._reducer = reducer_for(rounds, self._rule, (stops[-1],))
        self._staging = rounds.scratch(stops[-1], self._rule.work)
        self._pieces = self._pieces_of(self._staging)

    def _pieces_of(self, flat: Array) -> list[Array]:
        return list(map(np.ndarray.reshape, map(flat.__getitem__, self._cuts), self._shapes))

    def run(self, timeout: float | None, xs: Any, out: Any) -> Any:
        rounds, room = self._rounds, self._staging
        if out is None or self._rule.work != self._rule.result:
            room = np.empty(room.size, self._rule.result)
        with rounds.call("all_reduce_many", timeout) as wait, np.errstate(all="ignore"):
            _copy_each(self._pieces, self._in_order(xs))
            self._reducer.run(wait, self._agreed, self._staging, room, rounds.size, 0)
            pieces = self._pieces if room is self._staging else self._pieces_of(room)
            if out is not None:
                _copy_each(self._in_order(out), pieces)
                return out
        by_key = dict(zip(self._keys, pieces, strict=True))
        return {key: by_key[key] for key in xs} if type(xs) is dict else pieces


def _copy_each(rooms: Iterable[Array], arrays: Iterable[Array]) -> None:
    for room, array in zip(rooms, arrays, strict=True):
        room[...] = array


def _reduce_bucket(
    rounds: Communicator, wait: Work, agreed: Signature, bucket: Sequence[Operand], divisor: float
) -> dict[Operand, Any]:
    first = bucket[0]
    source, room = first.array, first.target
    if len(bucket) > 1:
        source, room = np.concatenate([operand.array for operand in bucket], axis=None), None
    if room is None:
        room = np.empty(source.shape, first.rule.result)
    reducer_for(rounds, first.rule, source.shape).run(wait, agreed, source, room, divisor, 0)
    if len(bucket) == 1:
        return {first: first.finish(room)}
    results, offset = {}, 0
    for operand in bucket:
        size = operand.array.size
        results[operand] = operand.finish(room[offset : offset + size].reshape(operand.array.shape))
        offset += size
    return results


def _keys(xs: Any, out: Any) -> Sequence[Any]:
    """Indexes, or a dict's keys in an order that does not depend on how it was filled."""
    if isinstance(xs, Mapping):
        if out is not None and not (isinstance(out, Mapping) and out.keys() == xs.keys()):
            raise Unusable("out does not match; pass a dict with the same keys")
        return sorted(xs, key=repr)
    if not isinstance(xs, list | tuple):
        raise Unusable(f"a {type(xs).__name__}; pass a list or a dict of arrays")
    if out is not None and not (isinstance(out, list | tuple) and len(out) == len(xs)):
        raise Unusable("out does not match; pass a list of the same length")
    return range(len(xs))


def _buckets(operands: Iterable[Operand]) -> list[list[Operand]]:
    buckets: list[list[Operand]] = []
    filling: dict[object, tuple[list[Operand], int]] = {}
    for operand in operands:
        kind, size = (
            (operand.rule, operand.array.dtype.newbyteorder("=")),
            operand.array.size * operand.rule.work.itemsize,
        )
        bucket, filled = filling.get(kind, (None, 0))
        if bucket is None or filled + size > tuning.BUCKET_BYTES:
            bucket, filled = [], 0
            buckets.append(bucket)
        bucket.append(operand)
        filling[kind] = (bucket, filled + size)
    return buckets


def _copy_inputs_that_others_overwrite(operands: Sequence[Operand]) -> None:
    """Tied weights put one array in a list twice; its second use must not see the first's sum."""
    spans = [
        (*_byte_range(array), at)
        for at, operand in enumerate(operands)
        for array in (operand.array, operand.target)
        if array is not None and array.size
    ]
    reach, owner = 0, -1
    for low, high, at in sorted(spans):
        if low < reach and at != owner:
            for operand in (operands[at], operands[owner]):
                operand.array = operand.array.copy()
        if high > reach:
            reach, owner = high, at


def _byte_range(array: Array) -> tuple[int, int]:
    start = array.ctypes.data
    steps = [(length - 1) * step for length, step in zip(array.shape, array.strides, strict=True)]
    backward = sum(step for step in steps if step < 0)
    return start + backward, start + sum(steps) - backward + array.itemsize
