"""Reductions of single numbers, whose types may differ: each member gets all and combines them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rolemaker.backends.base import Rule
from rolemaker.backends.executor import GIVES_ONE, Ending, Fallback, Result
from rolemaker.backends.schedule import RESULTS, Combine, Span, Step
from rolemaker.collectives import buffers, ops
from rolemaker.collectives.buffers import NUMBER, PLAIN_WRAPS, Unusable
from rolemaker.collectives.communicator import Bound, Communicator, Scheduled
from rolemaker.collectives.operands import (
    SCAN,
    Operand,
    as_array,
    call_signature,
    checked_weight,
    rule_for,
    terms_of,
    weighted,
)
from rolemaker.errors import MismatchError

_ANNOUNCEMENT_BYTES = 16  # so that the number behind it is aligned

_ON_INTS: dict[str, Callable[[Sequence[int]], Any]] = {
    "sum": sum,
    "prod": math.prod,
    "min": min,
    "max": max,
    "mean": sum,
    "any": any,
    "all": all,
}


def bind(
    comm: Communicator, x: Any, op: str, out: Any, weight: Any, call: str, root: int | None
) -> Bound:
    prepared = comm.prepared[_NumberReduction, call, op, root, weight is not None]
    if comm.shm and weight is None and out is None and (viewed := buffers.view_number(x)):
        array, form = viewed
        scheduled = comm.prepared[_schedule, prepared, form, array.dtype]
        return comm.bind_scheduled(scheduled, array, None, None)
    if out is not None:
        _into(out, x, op, is_trial=True)
    if isinstance(x, np.timedelta64):  # NumPy counts it as an integer
        raise Unusable("a timedelta64; pass a number")
    if weight is not None:
        weight = checked_weight(weight, prepared.op)
        x = weighted(x, weight)
    return prepared.run, (x, weight, out)


class _NumberReduction:
    def __init__(
        self, comm: Communicator, call: str, op: str, root: int | None, is_weighted: bool
    ) -> None:
        self.call, self.op, self.terms = call, op, terms_of(comm, call)
        self._comm, self.is_kept = comm, root in (None, comm.rank)
        self.signature = call_signature(call, f"a number {op}", root, is_weighted)

    def run(self, x: Any, weight: float | None, out: Any) -> Any:
        comm = self._comm
        # Members with plain numbers check in once before they gather, so this member must too.
        if comm.shm and weight is None and not comm.backend.barrier(self.signature.fingerprint):
            comm.disagree(self.signature)
        return self.gather_and_combine(x, weight, out)

    def gather_and_combine(self, x: Any, weight: float | None = None, out: Any = None) -> Any:
        comm = self._comm
        values, weights = zip(*comm.gather_objects(self.signature, (x, weight)), strict=True)
        divisor = self.terms if weight is None else total_weight(comm, weights)
        comm.finish_communicating()
        if not self.is_kept:
            return None
        terms = values[: self.terms]
        result = combine(comm, self.op, terms, divisor) if terms else identity(self.op, values)
        try:
            return result if out is None else _into(out, result, self.op)
        except Unusable as error:  # another member's number made the result a float
            raise MismatchError(f"{comm.work().label}: {error}.") from None


def _schedule(
    comm: Communicator, reduction: _NumberReduction, form: str, dtype: np.dtype
) -> Scheduled:
    """Numbers that are all of one type are reduced like arrays. Otherwise all are gathered."""
    shm, rule = comm.shm, rule_for(reduction.op, dtype, None)
    assert shm
    announcement = f"{form} {dtype.str}".encode().ljust(_ANNOUNCEMENT_BYTES)
    may_overflow = form == NUMBER and dtype.kind == "i" and rule.op == "prod"
    has_own_divisor = reduction.call == SCAN and rule.op == "mean"

    def plan(_: bool) -> tuple[list[Step], Ending] | Fallback:
        is_uniform = all(record.startswith(announcement) for record in shm.executor.records())
        if may_overflow or has_own_divisor or not is_uniform:
            return lambda x, *_: reduction.gather_and_combine(buffers.restore(x, form))
        if not reduction.is_kept:
            return [], Ending((), GIVES_ONE)
        if not reduction.terms:
            neutral = buffers.restore(np.array(ops.identity(rule.op, rule.result)), form)
            return [], Ending((), GIVES_ONE, lambda _: neutral)
        values = [shm.record_of(at).at(len(announcement)) for at in range(reduction.terms)]
        sources = [each._replace(dtype=dtype) for each in values]
        total = Span(RESULTS, 0, rule.result)
        step = Combine(sources, [total], 1, 1, rule.work, rule.combine, rule.op == "mean")
        return [step], Ending((Result((), rule.result, PLAIN_WRAPS[form]),), GIVES_ONE)

    return Scheduled(shm.record_op(announcement, dtype.itemsize, plan), reduction.signature)


def _into(out: Any, number: Any, op: str, is_trial: bool = False) -> Any:
    (array, form), (target, out_form) = as_array(number), buffers.writable(out)
    operand = Operand((form, array.dtype, ()), op, (out_form, target.dtype, target.shape))
    operand.check_out(())
    return out if is_trial else operand.finish(array, out, target)


def identity(op: str, values: Sequence[Any]) -> Any:
    """The op's identity, in the type that combining ``values`` would give.

    A Python int counts as an int64.
    """
    stack = np.array([0 if type(value) is int else value for value in values])
    neutral = ops.identity(op, rule_for(op, stack.dtype, None).result)
    return neutral if any(isinstance(value, np.generic) for value in values) else neutral.item()


def total_weight(comm: Communicator, weights: Sequence[float]) -> float:
    if not any(weights):
        fix = "Give at least one member a weight above 0."
        raise comm.mismatch(["weight 0"] * comm.size, "there is nothing to average", fix)
    return math.fsum(weights)


def combine(comm: Communicator, op: str, values: Sequence[Any], divisor: float) -> Any:
    """Python's ints stay exact at any size. One NumPy scalar makes the result a NumPy scalar."""
    kinds = set(map(type, values))
    if all(issubclass(kind, int) for kind in kinds):
        result = _ON_INTS[op](values)
        return result / divisor if op == "mean" else result
    stack = np.array(values)
    if stack.dtype.kind in "fO" and all(issubclass(kind, int | np.integer) for kind in kinds):
        return combine(comm, op, list(map(int, values)), divisor)  # NumPy would round them
    if stack.dtype.hasobject:  # a huge int among other numbers
        stack = np.array([value + 0.0 for value in values])
    rule = comm.prepared[_rule, op, stack.dtype]
    result = rule.combine.reduce(stack, dtype=rule.work)
    result = rule.result.type(result / divisor if op == "mean" else result)
    return result if any(issubclass(kind, np.generic) for kind in kinds) else result.item()


def _rule(comm: Communicator, op: str, dtype: np.dtype) -> Rule:
    return rule_for(op, dtype, None)
