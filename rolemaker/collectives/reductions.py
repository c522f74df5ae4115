"""all_reduce, reduce and reduce_scatter: from the caller's arguments to a Reducer and back."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rolemaker.collectives.buffers import Unusable, check_rank, share_bounds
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
from rolemaker.collectives.signatures import Retry, signature
from rolemaker.errors import MismatchError
from rolemaker.health.state import Work


def reduce(
    rounds: Communicator,
    call: str,
    timeout: float | None,
    x: Any,
    op: str,
    out: Any,
    weight: Any = None,
    root: int | None = None,
) -> Any:
    """One reduction. ``call`` decides how much of the result this member keeps."""
    if isinstance(x, NUMBERS) and call != "reduce_scatter":
        return _reduce_number(rounds, call, timeout, x, op, out, weight, root)
    try:
        suffix = _suffix(rounds, call, weight, root)
        is_kept = root is None or root == rounds.rank
        operand = Operand(x, op, out if is_kept else None, call == "all_reduce")
        array, rule = operand.array, operand.rule
        shape, start = array.shape if is_kept else (0,), 0
        if call == "reduce_scatter":
            shape, start = _own_share(rounds, shape)
        operand.check_out(shape)
        agreed = signature(call, operand.text + suffix)
        if isinstance(x, list | tuple):
            agreed = agreed._replace(untyped=((call, array.shape, rule.op, suffix), array.dtype))
        if weight is not None:
            weight = checked_weight(weight, rule.op)
            array = weighted(array, weight, rule.work)
        room = np.empty(shape, rule.result) if operand.target is None else operand.target
    except Exception as error:
        rounds.reject(call, timeout, error)
    try:
        with rounds.call(call, timeout) as wait:
            divisor: float = rounds.size
            if weight is not None:
                divisor = total_weight(rounds, wait, rounds.gather_objects(wait, agreed, weight))
            reducer = reducer_for(rounds, rule, array.shape)
            reducer.run(wait, agreed, array, room, divisor, start)
    except Retry as retry:
        x = np.asarray(x, retry.args[0])
        return reduce(rounds, call, timeout, x, op, out, weight, root)
    if call == "all_reduce" and weight is None and x is array and operand.target is out:
        key = (array.dtype, shape, op, None if out is None else (out.dtype, shape))
        rounds.remember(key, (reducer, agreed))
    return operand.finish(room) if is_kept else None


def all_reduce(
    rounds: Communicator, timeout: float | None, x: Any, op: str, out: Any, weight: Any
) -> Any:
    """``reduce``, by a short cut if plain arrays like these have been through it before."""
    known = None
    if type(x) is np.ndarray and weight is None and type(op) is str:
        if out is None:
            known = rounds.remembered.get((x.dtype, x.shape, op, None))
        elif type(out) is np.ndarray and out.flags.writeable:
            known = rounds.remembered.get((x.dtype, x.shape, op, (out.dtype, out.shape)))
    if known is None:
        return reduce(rounds, "all_reduce", timeout, x, op, out, weight)
    reducer, agreed = known
    if out is None:
        out = np.empty(x.shape, reducer.rule.result)
    with rounds.call("all_reduce", timeout) as wait:
        reducer.run(wait, agreed, x, out, rounds.size, 0)
    return out


def _suffix(rounds: Communicator, call: str, weight: Any, root: Any) -> str:
    if call == "reduce":
        return f" to {check_rank('root', root, rounds.size)}"
    return "" if weight is None else " weighted"


def _own_share(rounds: Communicator, shape: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    """The shape of this member's rows, and the flat index at which they start."""
    if not shape:
        raise Unusable("a single number, which cannot be split; pass an array")
    first, last = share_bounds(shape[0], rounds.size, rounds.rank)
    return (last - first, *shape[1:]), first * math.prod(shape[1:])


def total_weight(rounds: Communicator, wait: Work, weights: Sequence[float]) -> float:
    if not any(weights):
        fix = "Give at least one member a weight above 0."
        raise rounds.mismatch(wait, ["weight 0"] * rounds.size, "there is nothing to average", fix)
    return math.fsum(weights)


def _reduce_number(
    rounds: Communicator,
    call: str,
    timeout: float | None,
    x: Any,
    op: str,
    out: Any,
    weight: Any,
    root: int | None,
) -> Any:
    try:
        op = op_name(op)
        agreed = signature(call, f"a number {op}{_suffix(rounds, call, weight, root)}")
        is_kept = root in (None, rounds.rank)
        if is_kept and out is not None:
            Operand(x, op, out).check_out(())
        if isinstance(x, np.timedelta64):  # NumPy counts it as an integer
            raise Unusable("a timedelta64; pass a number")
        if weight is not None:
            weight = checked_weight(weight, op)
            x = weighted(x, weight)
    except Exception as error:
        rounds.reject(call, timeout, error)
    with rounds.call(call, timeout) as wait:
        values, weights = zip(*rounds.gather_objects(wait, agreed, (x, weight)), strict=True)
        divisor = rounds.size if weight is None else total_weight(rounds, wait, weights)
    if not is_kept:
        return None
    result = combine_numbers(op, values, divisor)
    if out is None:
        return result
    try:
        return Operand(result, op, out).finish(np.asarray(result))
    except Unusable as error:  # another member's number made the result a float
        raise MismatchError(f"{wait.label}: {error}.") from None
