"""all_reduce, reduce, reduce_scatter and all_reduce_many."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rolemaker.collectives import tuning
from rolemaker.collectives.operands import (
    NUMBERS,
    Operand,
    Rule,
    checked_weight,
    combine_numbers,
    op_name,
)
from rolemaker.collectives.payload import Array, Unusable, check_rank, share_bounds
from rolemaker.collectives.rounds import DIGEST_BYTES, Promote, Rounds, signature
from rolemaker.control.state import Wait

_WEIGHT = struct.Struct("d")


def reduce(
    rounds: Rounds,
    call: str,
    timeout: float | None,
    x: Any,
    op: str,
    out: Any,
    weight: Any = None,
    root: int | None = None,
) -> Any:
    """One reduction. ``call`` decides how much of the result this member keeps."""
    if out is None and isinstance(x, NUMBERS) and call != "reduce_scatter":
        return _reduce_number(rounds, call, timeout, x, op, weight, root)
    try:
        suffix = _suffix(rounds, call, weight, root)
        is_kept = root is None or root == rounds.rank
        operand = Operand(x, op, out if is_kept else None, call == "all_reduce")
        array, rule = operand.array, operand.rule
        shape, start = array.shape, 0
        if call == "reduce_scatter":
            shape, start = _own_share(rounds, shape)
        operand.check_out(shape)
        agreed = signature(call, operand.text + suffix)
        if isinstance(x, (list, tuple, *NUMBERS)):
            agreed = agreed._replace(untyped=((call, array.shape, rule.op, suffix), array.dtype))
        data = b""
        if weight is not None:
            weight = checked_weight(weight, rule.op)
            data = _WEIGHT.pack(weight)
            array = np.asarray(np.multiply(array, weight, dtype=rule.work))
    except Exception as error:
        rounds.reject(call, timeout, error)

    try:
        with rounds.call(call, timeout) as wait:
            is_inline = array.nbytes <= rounds.transport.inline_bytes
            if is_inline:
                array = array if array.dtype.isnative else array.astype(array.dtype.name)
            records = rounds.agree(wait, agreed, data + array.tobytes() if is_inline else data)
            divisor: float = rounds.size
            if data:
                weights = [_WEIGHT.unpack_from(record, DIGEST_BYTES)[0] for record in records]
                divisor = _total_weight(rounds, wait, weights)
            if not is_inline:
                result = _room_for(operand, array, shape if is_kept else (0,))
                _reduce_bulk(rounds, wait, rule, array, result, start, divisor)
    except Promote as promotion:
        return reduce(
            rounds, call, timeout, np.asarray(x, promotion.args[0]), op, out, weight, root
        )
    if not is_kept:
        return None
    if is_inline:
        offset = DIGEST_BYTES + len(data) + start * array.itemsize
        result = _reduce_records(rule, records, array.dtype, offset, shape, divisor)
    return operand.finish(result)


def _suffix(rounds: Rounds, call: str, weight: Any, root: Any) -> str:
    if call == "reduce":
        return f" to {check_rank('root', root, rounds.size)}"
    return "" if weight is None else " weighted"


def _own_share(rounds: Rounds, shape: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    """The shape of this member's rows, and the flat index at which they start."""
    if not shape:
        raise Unusable("a single number, which cannot be split; pass an array")
    first, last = share_bounds(shape[0], rounds.size, rounds.rank)
    return (last - first, *shape[1:]), first * math.prod(shape[1:])


def _total_weight(rounds: Rounds, wait: Wait, weights: Sequence[float]) -> float:
    if not any(weights):
        fix = "Give at least one member a weight above 0."
        raise rounds.mismatch(wait, ["weight 0"] * rounds.size, "there is nothing to average", fix)
    return math.fsum(weights)


def _reduce_number(
    rounds: Rounds, call: str, timeout: float | None, x: Any, op: str, weight: Any, root: int | None
) -> Any:
    try:
        op = op_name(op)
        agreed = signature(call, f"a number {op}{_suffix(rounds, call, weight, root)}")
        if isinstance(x, np.timedelta64):  # NumPy counts it as an integer
            raise Unusable("a timedelta64; pass a number")
        if weight is not None:
            weight = checked_weight(weight, op)
            x = x * (np.float32(weight) if isinstance(x, np.float16) else weight)
    except Exception as error:
        rounds.reject(call, timeout, error)
    with rounds.call(call, timeout) as wait:
        values, weights = zip(*rounds.gather_objects(wait, agreed, (x, weight)), strict=True)
        divisor = rounds.size if weight is None else _total_weight(rounds, wait, weights)
    return combine_numbers(op, list(values), divisor) if root in (None, rounds.rank) else None


def _reduce_records(
    rule: Rule,
    records: list[bytes],
    dtype: np.dtype,
    offset: int,
    shape: tuple[int, ...],
    divisor: float,
) -> Array:
    """Reduce the payloads that rode in the arrival round, each at ``offset`` in its record."""
    size, strides = (len(records), math.prod(shape)), (len(records[0]), dtype.itemsize)
    stack = np.ndarray(size, dtype, b"".join(records), offset, strides)
    result: Array = rule.combine.reduce(stack, 0, rule.work)
    if rule.op == "mean":
        result /= divisor
    return result.astype(rule.result, copy=False).reshape(shape)


def _room_for(operand: Operand, source: Array, shape: tuple[int, ...]) -> Array:
    """``out`` itself, if it can be filled block by block while ``source`` is still read."""
    target = operand.target
    if target is not None and target.flags.c_contiguous:
        if target is source or not np.may_share_memory(target, source):
            return target
        if target.__array_interface__ == source.__array_interface__:
            return target
    return np.empty(shape, operand.rule.result)


def _reduce_bulk(
    rounds: Rounds, wait: Wait, rule: Rule, source: Array, room: Array, start: int, divisor: float
) -> None:
    """Fill ``room`` with the flat result from index ``start`` on."""
    flat = room.reshape(-1)

    def deliver(block: Array, offset: int) -> None:
        low, high = max(offset, start), min(offset + block.size, start + flat.size)
        if low < high:
            values, into = block[low - offset : high - offset], flat[low - start : high - start]
            if rule.op == "mean":
                np.divide(values, divisor, out=into, casting="unsafe")
            else:
                into[...] = values

    # An overflow that raised on one member would strand the others.
    with np.errstate(all="ignore"):
        rounds.transport.reduce(wait, source.reshape(-1), rule.combine, rule.work, deliver)


def reduce_many(rounds: Rounds, timeout: float | None, xs: Any, op: str, out: Any) -> Any:
    """Reduce a list or dict of arrays after one arrival round, small ones packed together."""
    call = "all_reduce_many"
    try:
        keys = _keys(xs, out)
        operands = [Operand(xs[key], op, None if out is None else out[key]) for key in keys]
        for operand in operands:
            operand.check_out(operand.array.shape)
        parts = (f"[{key!r}] {operand.text}" for key, operand in zip(keys, operands, strict=True))
        agreed = signature(call, f"{len(keys)} arrays {op_name(op)}", *parts)
        buckets = _buckets(operands)
        if out is not None and len(buckets) > 1:
            _copy_inputs_that_others_overwrite(operands)
    except Exception as error:
        rounds.reject(call, timeout, error)
    results: dict[Operand, Any] = {}
    with rounds.call(call, timeout) as wait:
        rounds.agree(wait, agreed)
        for bucket in buckets:
            rule = bucket[0].rule
            if len(bucket) == 1:
                source = bucket[0].array
                room = _room_for(bucket[0], source, source.shape)
            else:
                source = np.concatenate([operand.array for operand in bucket], axis=None)
                room = np.empty(source.size, rule.result)
            _reduce_bulk(rounds, wait, rule, source, room, 0, rounds.size)
            offset = 0
            for operand in bucket:
                array = operand.array
                piece = room
                if len(bucket) > 1:
                    piece = room[offset : offset + array.size].reshape(array.shape)
                results[operand] = operand.finish(piece)
                offset += array.size
    if out is not None:
        return out
    by_key = dict(zip(keys, map(results.get, operands), strict=True))
    return {key: by_key[key] for key in xs} if isinstance(xs, Mapping) else list(by_key.values())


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


def _buckets(operands: Sequence[Operand]) -> list[list[Operand]]:
    buckets: list[list[Operand]] = []
    filling: dict[object, tuple[list[Operand], int]] = {}
    for operand in operands:
        kind, size = (operand.rule, operand.array.dtype.newbyteorder("=")), operand.array.nbytes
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
