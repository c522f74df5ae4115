"""A schedule's ``Combine`` in NumPy: for rare dtypes, and for installs without a compiler."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rolemaker.backends.base import BFLOAT16_DTYPE, Array, from_bfloat16_bits, to_bfloat16_bits

if TYPE_CHECKING:
    from rolemaker.backends.schedule import Span

AREA = -1


class NumpyCombine:
    """Runs one ``Combine``, whose fields are the constructor's arguments."""

    def __init__(
        self,
        sources: "Sequence[Span]",
        targets: "Sequence[Span]",
        size: int,
        chunk: int,
        work: np.dtype,
        ufunc: Any,
        divides: bool,
    ) -> None:
        self._spans, self._sources = (*sources, *targets), len(sources)
        self._size, self._chunk = size, chunk
        self._work, self._ufunc, self._divides = work, ufunc, divides
        self._has_casts = any(span.dtype != work for span in self._spans)
        self._is_copy = len(self._spans) == 2 and not (divides or self._has_casts)

    def run(self, area: Array, arrays: Sequence[Any], window: int, divisor: float) -> None:
        done = window * self._chunk
        if (count := min(self._chunk, self._size - done)) <= 0:
            return
        views: list[Array] = []
        memory: Any
        for array, offset, dtype, item in self._spans:
            memory = array if type(array) is not int else area if array == AREA else arrays[array]
            if memory is not area:
                offset += done * dtype.itemsize
            memory = memory[item] if type(memory) is list else memory
            views.append(np.ndarray(count, dtype, memory, offset))
        if self._is_copy:
            views[1][...] = views[0]
        else:
            with np.errstate(all="ignore"):  # a warning that raised would strand the others
                self._reduce(views[: self._sources], views[self._sources :], divisor)

    def _reduce(self, sources: list[Array], targets: list[Array], divisor: float) -> None:
        work, into = self._work, None
        total, *terms = map(_widened, sources) if self._has_casts else sources
        total = total.astype(work, copy=False)
        for term in terms:
            if term is terms[-1] and targets[0].dtype == work:
                into = targets[0]
            total = into = self._ufunc(total, term, out=into, dtype=work, casting="unsafe")
        if self._divides:
            total = np.divide(total, divisor, out=into)
        for target in targets:
            if target is not total:
                target[...] = _narrowed(total) if target.dtype is BFLOAT16_DTYPE else total


def _widened(values: Array) -> Array:
    if values.dtype is not BFLOAT16_DTYPE:
        return values
    return from_bfloat16_bits(values.view(np.uint16))


def _narrowed(values: Array) -> Array:
    return to_bfloat16_bits(values).view(BFLOAT16_DTYPE)
