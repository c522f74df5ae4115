"""minloc and maxloc: the extreme values, and the lowest rank that holds each."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rolemaker.backends.base import Array, ReduceKernel
from rolemaker.collectives import buffers, numbers, ops
from rolemaker.collectives.buffers import ARRAY, BFLOAT16, TENSOR, Spec, Unusable
from rolemaker.collectives.communicator import Bound, Communicator
from rolemaker.collectives.operands import (
    EXSCAN,
    SCANS,
    Operand,
    as_array,
    call_signature,
    rule_for,
    shares_of,
    terms_of,
)
from rolemaker.collectives.signatures import Signature
from rolemaker.errors import ConfigError

NOBODY = -1  # the rank that the first member of an exclusive scan gets
_RANK = np.dtype(np.int32)  # as ranks travel


def bind(
    comm: Communicator, dtype: Any, x: Any, out: Any, op: str, call: str, root: int | None
) -> Bound:
    if out is not None:
        raise ConfigError(f"op={op!r} gives values and ranks, so it has no out=. Drop that.")
    prepared, operand = prepare(comm, dtype, x, op, call, root)
    return prepared.run, (operand,)


def prepare(
    comm: Communicator, dtype: Any, x: Any, op: str, call: str, root: int | None
) -> tuple["_OfNumbers | _OfArrays", Any]:
    """The op, and what its ``run`` takes. ``dtype`` is the common one, on a second try."""
    if isinstance(x, ops.NUMBERS) and call != "reduce_scatter":
        if isinstance(x, complex | np.complexfloating | np.timedelta64):
            raise Unusable(f"a {type(x).__name__}; {op} needs real numbers")
        return comm.prepared[_OfNumbers, call, op, root], x
    array, form = as_array(x) if dtype is None else (np.asarray(x, dtype), ARRAY)
    if array.dtype.kind == "c":
        raise Unusable(f"dtype {array.dtype}; {op} needs real numbers")
    is_list = dtype is None and isinstance(x, list | tuple)
    spec = form, array.dtype, array.shape
    return comm.prepared[_OfArrays, call, spec, op, root, is_list], array


class _OfNumbers:
    def __init__(self, comm: Communicator, call: str, op: str, root: int | None) -> None:
        self._comm, self._op, self._is_kept = comm, ops.LOCATED[op], root in (None, comm.rank)
        self._terms = terms_of(comm, call)
        self.signature = call_signature(call, f"a number {op}", root)

    def run(self, x: Any) -> tuple[Any, int] | None:
        everyone = self._comm.gather_objects(self.signature, x)
        if not self._is_kept:
            return None
        if not (values := everyone[: self._terms]):
            return numbers.identity(self._op, everyone), NOBODY
        return numbers.combine(self._comm, self._op, values, 1), self._first_extreme(values)

    def _first_extreme(self, values: Sequence[Any]) -> int:
        exact = [value.item() if isinstance(value, np.generic) else value for value in values]
        nans = [at for at, value in enumerate(exact) if value != value]
        return nans[0] if nans else exact.index((min if self._op == "min" else max)(exact))


class _OfArrays:
    """Two reductions: one of the values, and one of the ranks that hold the result."""

    def __init__(
        self, comm: Communicator, call: str, spec: Spec, op: str, root: int | None, is_list: bool
    ) -> None:
        form, dtype, shape = spec
        self._comm, self._call, self._is_kept = comm, call, root in (None, comm.rank)
        self._operand = Operand(spec, ops.LOCATED[op], None)
        self._rule = rule = self._operand.rule
        self._ranks_form = TENSOR if form == BFLOAT16 else form
        self._shares, self._kept_shape = shares_of(comm, call, shape, root)
        if call in SCANS:
            self._values = comm.backend.prepare_scan(rule, shape, True)
            self._ranks = comm.backend.prepare_scan(
                rule_for("max", _RANK, None), shape, call == EXSCAN
            )
        else:
            self._values = comm.backend.prepare_reduction(rule, shape, None)
            self._ranks = comm.backend.prepare_reduction(
                rule_for("min", _RANK, None), shape, self._shares
            )
        self.signature: Signature = call_signature(call, f"{self._operand.text}loc", root)
        if is_list:
            self.signature = self.signature._replace(untyped=((call, shape, op, root), dtype))

    def run(self, x: Array) -> tuple[Any, Any] | None:
        comm, values = self._comm, np.empty(x.shape, self._rule.result)
        ranks = np.empty(self._kept_shape, _RANK)
        self._reduce(self._values, x, values)
        with np.errstate(all="ignore"):  # a warning that raised would strand the others
            if self._call in SCANS:
                claims = self._claims_in_scan(x, values)
            else:
                is_held = (x == values) | (x != x)
                claims = np.where(is_held, np.int32(comm.rank), np.int32(comm.size))
        self._reduce(self._ranks, claims, ranks)
        if not self._is_kept:
            return None
        if self._call == EXSCAN and not comm.rank:
            ranks[...] = NOBODY
        if self._call == "reduce_scatter":
            values = values[slice(*buffers.share_bounds(len(x), comm.size, comm.rank))].copy()
        return self._operand.finish(values), buffers.restore(ranks.astype(int), self._ranks_form)

    def _claims_in_scan(self, x: Array, before: Array) -> Array:
        """This member's rank where it beats all before it. Turns ``before`` into the values."""
        rule, rank = self._rule, self._comm.rank
        if not rank:
            before[...] = ops.identity(rule.op, rule.result)
        is_better = (x < before) if rule.op == "min" else (x > before)
        is_better = is_better | ((x != x) & (before == before))
        if self._call != EXSCAN:
            rule.combine(before, x, out=before)
        return np.where(is_better, np.int32(rank), np.int32(0))

    def _reduce(self, kernel: ReduceKernel, x: Array, recvbuf: Array) -> None:
        if not kernel(self.signature.fingerprint, x, recvbuf, 1):
            self._comm.disagree(self.signature)
