"""What a reduction computes: its op, its dtypes, and the form of its result."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rolemaker.collectives import buffers
from rolemaker.collectives.buffers import BFLOAT16, TENSOR, Array, Unusable
from rolemaker.errors import ConfigError

NUMBERS = (int, float, complex, np.number, np.bool_)

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "mean": np.add,
    "any": np.logical_or,
    "all": np.logical_and,
}
_ON_INTS: dict[str, Callable[[Sequence[int]], Any]] = {
    "sum": sum,
    "prod": math.prod,
    "min": min,
    "max": max,
    "mean": sum,
    "any": any,
    "all": all,
}


def op_name(op: object) -> str:
    name = op.strip().lower() if isinstance(op, str) else ""
    if name not in _UFUNCS:
        raise ConfigError(f"{op!r} is not an op. Use one of: {', '.join(_UFUNCS)}.")
    return name


class Rule(NamedTuple):
    """How arrays of one dtype are reduced."""

    op: str
    combine: np.ufunc
    work: np.dtype
    result: np.dtype
    text: str


@functools.lru_cache(maxsize=512)
def rule_for(op: str, dtype: np.dtype, out: np.dtype | None) -> Rule:
    """NumPy's choice of dtypes, except that float16 is added up in float32."""
    op = op_name(op)
    if dtype.kind not in "biufc":
        raise Unusable(f"dtype {dtype} cannot be reduced; pass numbers")
    dtype = dtype.newbyteorder("=")
    combine = _UFUNCS[op]
    probe = np.ones(1, dtype)
    natural = (probe.mean() if op == "mean" else combine.reduce(probe)).dtype
    result = natural if out is None else out.newbyteorder("=")
    is_in_place = result == dtype and op != "mean"
    if result.kind not in "biufc" or not (is_in_place or np.can_cast(natural, result, "same_kind")):
        raise Unusable(f"out is {result}, which cannot hold a {op} of {dtype}; make it {natural}")
    if op not in ("sum", "prod", "mean"):
        work = natural
    elif result.kind in "iu":
        work = result  # wrapping early or late gives the same integer
    else:
        work = np.result_type(natural, result, np.float32 if natural.kind == "f" else natural)
    return Rule(op, combine, work, result, op if result == natural else f"{op} into {result}")


class Operand:
    """One array of a reduction, and where its result goes."""

    __slots__ = ("array", "form", "out", "rule", "target")

    def __init__(self, x: Any, op: str, out: Any, out_sets_dtype: bool = True) -> None:
        self.array: Array
        self.array, self.form = (x, buffers.ARRAY) if type(x) is np.ndarray else _as_array(x)
        self.out = out
        self.target: Array | None = None  # the memory of ``out``, if NumPy can write it
        out_dtype = None
        if out is not None:
            target, form = buffers.writable(out)
            self.target = None if form == BFLOAT16 else target
            out_dtype = np.dtype(np.float32) if form == BFLOAT16 else target.dtype
        self.rule = rule_for(
            op if isinstance(op, str) else op_name(op), self.array.dtype, out_dtype
        )
        if not out_sets_dtype:
            self.rule = rule_for(op, self.array.dtype, None)

    def check_out(self, shape: tuple[int, ...]) -> None:
        if self.out is not None and self.out.shape != shape:
            raise Unusable(f"out has shape {tuple(self.out.shape)}; the result has {shape}")

    @property
    def text(self) -> str:
        return _text(self.array.dtype, self.form == BFLOAT16, self.array.shape, self.rule.text)

    def finish(self, result: Array) -> Any:
        """Give ``result`` back in the form that the caller chose."""
        if self.target is not None:
            if result is not self.target:
                self.target[...] = result
            return self.out
        if self.out is not None:
            self.out.detach().copy_(buffers.restore(result, TENSOR))
            return self.out
        if self.form == BFLOAT16:
            tensor = buffers.restore(result, TENSOR)
            return tensor.to(sys.modules["torch"].bfloat16) if result.dtype.kind == "f" else tensor
        if self.form == TENSOR and result.dtype == np.uint64 != self.array.dtype:
            result = result.view(np.int64)  # as torch widens; it can hardly compute with uint64
        return buffers.restore(result, self.form)


@functools.lru_cache(maxsize=1024)
def _text(dtype: np.dtype, is_bfloat16: bool, shape: tuple[int, ...], rule: str) -> str:
    return f"{BFLOAT16 if is_bfloat16 else dtype.name} {shape} {rule}"


def _as_array(x: Any) -> tuple[Array, str]:
    try:
        array, form = buffers.view(x)
    except ValueError:  # a ragged list
        array, form = np.empty(0, object), buffers.ARRAY
    if array.dtype.hasobject and not isinstance(x, np.ndarray):
        is_several = isinstance(x, dict | list | tuple)
        fix = "for several arrays, call all_reduce_many" if is_several else "pass numbers"
        raise Unusable(f"the type {type(x).__name__} does not make one array of numbers; {fix}")
    return (x.detach().float().numpy() if form == BFLOAT16 else array), form


def checked_weight(weight: Any, op: str) -> float:
    if op != "mean":
        raise ConfigError(f"weight= is for op='mean', not {op!r}. Drop one of them.")
    if isinstance(weight, str) or not 0 <= float(weight) < math.inf:
        raise Unusable(f"the weight {weight!r}; pass a finite number from 0 up")
    return float(weight)


def weighted(x: Any, weight: float, dtype: np.dtype | None = None) -> Any:
    """A number, or an array in ``dtype``. A weight of 0 leaves out even an empty share's NaN."""
    if dtype is not None:
        return np.asarray(np.multiply(x if weight else np.zeros_like(x), weight, dtype=dtype))
    return (x if weight else type(x)(0)) * (
        np.float32(weight) if isinstance(x, np.float16) else weight
    )


def combine_numbers(op: str, values: Sequence[Any], divisor: float) -> Any:
    """Python's ints stay exact at any size. One NumPy scalar makes the result a NumPy scalar."""
    if all(isinstance(value, int) for value in values):
        result = _ON_INTS[op](values)
        return result / divisor if op == "mean" else result
    stack = np.array(values)
    if stack.dtype.kind in "fO" and all(isinstance(value, int | np.integer) for value in values):
        return combine_numbers(op, list(map(int, values)), divisor)  # NumPy would round them
    if stack.dtype.hasobject:  # a huge int among other numbers
        stack = np.array([value + 0.0 for value in values])
    rule = rule_for(op, stack.dtype, None)
    result = rule.combine.reduce(stack, dtype=rule.work)
    result = rule.result.type(result / divisor if op == "mean" else result)
    return result if any(isinstance(value, np.generic) for value in values) else result.item()
