"""What a reduction computes: its op, its dtypes, and the form of its result."""

import functools
import math
import sys
from typing import Any

import numpy as np

from rolemaker.backends.base import Rule, Share, Shares, share_bounds
from rolemaker.collectives import buffers
from rolemaker.collectives.buffers import BFLOAT16, TENSOR, Array, Spec, Unusable
from rolemaker.collectives.communicator import Communicator
from rolemaker.collectives.ops import UFUNCS, Function
from rolemaker.collectives.signatures import Signature, signature
from rolemaker.errors import ConfigError

# The values of ``call`` for scans. Other reductions use their method's name.
SCANS = SCAN, EXSCAN = "scan", "exclusive scan"


@functools.lru_cache(256)
def rule_for(op: str, dtype: np.dtype, out: np.dtype | None) -> Rule:
    """NumPy's choice of dtypes, except that float16 is added up in float32."""
    if dtype.kind not in "biufc":
        raise Unusable(f"dtype {dtype} cannot be reduced; pass numbers")
    dtype = dtype.newbyteorder("=")
    combine = UFUNCS[op]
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
    """How arrays of one spec are reduced, and how the result is given back."""

    def __init__(
        self, spec: Spec, op: str, out_spec: Spec | None, out_sets_dtype: bool = True
    ) -> None:
        self.form, dtype, self.shape = spec
        self.dtype = np.dtype(np.float32) if self.form == BFLOAT16 else dtype
        self._out_spec = out_spec
        self.fills_out = out_spec is not None and out_spec[0] != BFLOAT16  # NumPy can write it
        out_dtype = out_spec and (out_spec[1] if self.fills_out else np.dtype(np.float32))
        self.rule = rule_for(op, self.dtype, out_dtype)
        if not out_sets_dtype:
            self.rule = rule_for(op, self.dtype, None)
        name = BFLOAT16 if self.form in (BFLOAT16, buffers.WIDENED) else self.dtype.name
        self.text = f"{name} {self.shape} {self.rule.text}"

    def check_out(self, shape: tuple[int, ...]) -> None:
        if self._out_spec and self._out_spec[2] != shape:
            raise Unusable(f"out has shape {self._out_spec[2]}; the result has {shape}")

    def finish(self, result: Array, out: Any = None, target: Any = None) -> Any:
        """Give ``result`` back in the form that the caller chose. ``target`` views ``out``."""
        if self.fills_out:
            if result is not target:
                target[...] = result
            return out
        if self._out_spec:
            out.detach().copy_(buffers.restore(result, TENSOR))
            return out
        if self.form == BFLOAT16:
            tensor = buffers.restore(result, TENSOR)
            return tensor.to(sys.modules["torch"].bfloat16) if result.dtype.kind == "f" else tensor
        if self.form == TENSOR and result.dtype == np.uint64 != self.dtype:
            result = result.view(np.int64)  # torch widens to int64, and hardly supports uint64
        return buffers.restore(result, self.form)


def as_array(x: Any, widens: bool = True) -> tuple[Array, str]:
    """x as an array, and its form. With ``widens`` bfloat16 becomes float32, else int16 bits."""
    try:
        array, form = buffers.view(x)
    except ValueError:  # a ragged list
        array, form = np.empty(0, object), buffers.ARRAY
    if array.dtype.hasobject and not isinstance(x, np.ndarray):
        is_several = isinstance(x, dict | list | tuple)
        fix = "for several arrays, call all_reduce_many" if is_several else "pass numbers"
        raise Unusable(f"the type {type(x).__name__} does not make one array of numbers; {fix}")
    return (x.detach().float().numpy() if form == BFLOAT16 and widens else array), form


def call_signature(call: str, text: str, root: int | None, is_weighted: bool = False) -> Signature:
    if call == EXSCAN:
        return signature(SCAN, f"{text} exclusive")
    suffix = f" to {root}" if root is not None else " weighted" if is_weighted else ""
    return signature(call, text + suffix)


def terms_of(comm: Communicator, call: str) -> int:
    """How many members' values, from the first on, are in this member's result."""
    return comm.rank + (call == SCAN) if call in SCANS else comm.size


def shares_of(
    comm: Communicator, call: str, shape: tuple[int, ...], root: int | None
) -> tuple[Shares, tuple[int, ...]]:
    """Who keeps which part of the result, and the shape of this member's."""
    if root is not None:
        return [Share(root, 0, math.prod(shape))], shape if root == comm.rank else (0,)
    if call != "reduce_scatter":
        return None, shape
    if not shape:
        raise Unusable("a single number, which cannot be split; pass an array")
    row = math.prod(shape[1:])
    rows = [share_bounds(shape[0], comm.size, member) for member in range(comm.size)]
    shares = [Share(member, first * row, last * row) for member, (first, last) in enumerate(rows)]
    first, last = rows[comm.rank]
    return shares, (last - first, *shape[1:])


def checked_weight(weight: Any, op: str | Function) -> float:
    if op != "mean":
        shown = repr(op) if isinstance(op, str) else "a function"
        raise ConfigError(f"weight= is for op='mean', not {shown}. Drop one of them.")
    if isinstance(weight, str) or not 0 <= float(weight) < math.inf:
        raise Unusable(f"the weight {weight!r}; pass a finite number from 0 up")
    return float(weight)


def weighted(x: Any, weight: float, dtype: np.dtype | None = None) -> Any:
    """x times its weight: a number, or an array in ``dtype``.

    A weight of 0 gives zeros even for NaN, such as the mean of an empty share.
    """
    if dtype is not None:
        return np.asarray(np.multiply(x if weight else np.zeros_like(x), weight, dtype=dtype))
    return (x if weight else type(x)(0)) * (
        np.float32(weight) if isinstance(x, np.float16) else weight
    )
