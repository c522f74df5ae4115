"""Schedules: the steps that one member takes in a collective on shared memory.

An algorithm is written once, as a function that lists steps. Either executor can then run them, so
members with and without the compiled core work together, and get the same bits.
"""

import enum
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rolemaker._util import compiled
from rolemaker.backends import tuning
from rolemaker.backends.base import BFLOAT16_DTYPE, Array
from rolemaker.backends.numpy_kernels import AREA as AREA
from rolemaker.backends.numpy_kernels import NumpyCombine

BYTE = np.dtype(np.uint8)

# What a span can lie in: the round's area of the segment (AREA), or one of the call's arrays.
X, OUT, RESULTS = 0, 1, 2
_ABSOLUTE = -2


class Code(enum.IntEnum):
    END = 0  # of a Repeat, or of the schedule
    REPEAT = 1
    ROUND = 2  # change to the other area; only after a wait for all, so nobody still reads it
    SIGNAL = 3  # raise this member's counter
    WAIT = 4
    WAIT_ALL = 5  # until every counter has reached this member's
    COMBINE = 6
    NUMPY = 7  # a Combine that has no compiled kernel
    PULL = 8
    # For schedules that use other members' own arrays; see ``Segment.give_up``.
    CONFIRM = 9  # go on only if nobody has given the call up
    START_WRITING = 10
    STOP_WRITING = 11


SYNCHRONIZE = (Code.SIGNAL, Code.WAIT_ALL)


class Span(NamedTuple):
    """Where a run of elements starts. Unless it is in the area, it advances with each window."""

    array: int | Array  # AREA, X, OUT or RESULTS + n; or the memory itself
    offset: int  # in bytes
    dtype: np.dtype = BYTE
    item: int = 0  # which one, if that argument is a list of arrays

    def at(self, index: int) -> "Span":
        return Span(self.array, self.offset + index * self.dtype.itemsize, self.dtype, self.item)


class Combine(NamedTuple):
    """Reduce the sources, in their order, and store the result in each target.

    With one source it is a copy. Each window handles the next ``chunk`` of ``size`` elements.
    """

    sources: Sequence[Span]
    targets: Sequence[Span]
    size: int
    chunk: int
    work: np.dtype = BYTE
    ufunc: np.ufunc | None = None
    divides: bool = False  # by the call's divisor


def copy(source: Span, target: Span, count: int, chunk: int = 0) -> Combine:
    """A step that copies ``count`` bytes."""
    return Combine([source], [target], count, chunk or count)


class Pull(NamedTuple):
    """Copy bytes of another member's x by ``process_vm_readv``. Needs the compiled executor."""

    member: int
    pid: int
    offset: int
    target: Span  # in one of the call's arrays
    size: int
    chunk: int


class Wait(NamedTuple):
    """Wait until ``member``'s counter is at least ``ahead`` past this member's."""

    member: int
    ahead: int


class Repeat(NamedTuple):
    windows: int
    steps: Sequence["Step"]  # none is a Repeat


Step = Code | Combine | Pull | Wait | Repeat


class Schedule(NamedTuple):
    code: Array | None  # the steps, for the compiled executor
    numpy_steps: tuple[NumpyCombine, ...]  # the steps that ``code`` hands back to NumPy
    is_long: bool  # worth releasing the GIL for
    steps: Sequence[Step | NumpyCombine]  # they also keep alive what ``code`` points to


def schedule(steps: Sequence[Step]) -> Schedule:
    if not compiled.core:
        return Schedule(None, (), False, _for_numpy(steps))
    numpy_steps: list[NumpyCombine] = []
    combines = list(_combines(steps))
    read = sum(step.size * step.work.itemsize * len(step.sources) for step in combines)
    out_bytes = sum(
        step.size * span.dtype.itemsize
        for step in combines
        for span in step.targets
        if _kind(span) == OUT
    )
    code = np.array(_encode(steps, numpy_steps, out_bytes), np.int64)
    return Schedule(code, tuple(numpy_steps), read >= tuning.LONG_KERNEL_BYTES, steps)


def _for_numpy(steps: Sequence[Step]) -> list[Any]:
    prepared: list[Any] = list(steps)
    for at, step in enumerate(steps):
        if isinstance(step, Combine):
            prepared[at] = NumpyCombine(*step)
        elif isinstance(step, Repeat):
            prepared[at] = Repeat(step.windows, _for_numpy(step.steps))
    return prepared


def _combines(steps: Sequence[Step]) -> Iterator[Combine]:
    for step in steps:
        if isinstance(step, Combine):
            yield step
        elif isinstance(step, Repeat):
            yield from _combines(step.steps)


def _kind(span: Span) -> int:
    return span.array if isinstance(span.array, int) else _ABSOLUTE


def _encode(steps: Sequence[Step], numpy_steps: list[NumpyCombine], out_bytes: int) -> list[int]:
    """``out_bytes`` is what the whole schedule writes to the caller's ``out``."""
    code: list[int] = []
    for step in steps:
        if isinstance(step, Combine):
            try:
                code += _encode_combine(step, out_bytes)
            except KeyError:
                code += Code.NUMPY, len(numpy_steps)
                numpy_steps.append(NumpyCombine(*step))
        elif isinstance(step, Pull):
            array, offset, *_ = step.target
            assert isinstance(array, int)
            code += Code.PULL, step.member, step.pid, step.offset, array, offset
            code += step.size, step.chunk
        elif isinstance(step, Wait):
            code += Code.WAIT, *step
        elif isinstance(step, Repeat):
            code += Code.REPEAT, step.windows, *_encode(step.steps, numpy_steps, out_bytes)
        else:
            code.append(step)
    return [*code, Code.END]


def _encode_combine(step: Combine, out_bytes: int) -> list[int]:
    """Encode a step as the ``Combine`` of core.h. Raises KeyError if it has no compiled kernel."""
    kernels, work = compiled.core.KERNELS, step.work
    code = [Code.COMBINE, step.size, step.chunk, work.itemsize]
    code += len(step.sources), len(step.targets)
    code.append(kernels[f"{step.ufunc.__name__} {short_name(work)}"] if step.ufunc else 0)
    code.append(kernels[f"divide {short_name(work)}"] if step.divides else 0)
    written = [span.offset for span in step.targets if _kind(span) == AREA]
    for at, span in enumerate((*step.sources, *step.targets)):
        (array, offset, dtype, item), kind = span, _kind(span)
        is_staged_input = kind == AREA and offset not in written
        caching = tuning.caching(
            step.chunk * dtype.itemsize if is_staged_input else 0,
            out_bytes if kind == OUT else 0,
            is_shared=kind == _ABSOLUTE,
        )
        cast = (dtype, work) if at < len(step.sources) else (work, dtype)
        kernel = 0 if dtype == work else kernels[" ".join(map(short_name, cast))]
        offset += 0 if isinstance(array, int) else array.ctypes.data
        code += kind, offset, item, dtype.itemsize, caching, kernel
    return code


def short_name(dtype: np.dtype) -> str:
    """The name of a dtype in ``core.KERNELS``. The dtype must be in the machine's byte order."""
    return "h2" if dtype is BFLOAT16_DTYPE else dtype.str[1:]


def named_dtype(name: str) -> np.dtype:
    return BFLOAT16_DTYPE if name == "h2" else np.dtype(name)
