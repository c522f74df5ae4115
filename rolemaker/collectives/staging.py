"""The boundary for GPU tensors, DLPack arrays and NumPy's bfloat16.

A call on such arrays is made on host arrays, and its result is converted back. The warm path has
no key for any of them, so it never stores or repeats a staged call.
"""

import operator
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rolemaker._util import interrupts
from rolemaker.collectives import buffers, ops
from rolemaker.collectives.buffers import Tagged, Unusable
from rolemaker.collectives.kinds import DeviceTensor, DLPackArray, Kind, NumPyBfloat16, kind_of
from rolemaker.errors import MismatchError

# What a call does with x: computes on it, moves it, or moves each of its items.
REDUCES, MOVES, SPLITS = "reduces", "moves", "splits"
USES = {
    **dict.fromkeys(("all_reduce", "all_reduce_many", "reduce", "reduce_scatter", "scan"), REDUCES),
    "push": REDUCES,  # of the parameter server
    **dict.fromkeys(("all_gather", "broadcast", "gather", "send", "recv", "sendrecv"), MOVES),
    **dict.fromkeys(("scatter", "all_to_all"), SPLITS),
}

# By call: how many levels of lists and dicts to look into.
_LEVELS = {
    call: {REDUCES: buffers.MOST_DEPTH, MOVES: 0, SPLITS: 1}[use] for call, use in USES.items()
}

_NEVER_FOREIGN = frozenset((type(None), bool, int, float, complex, str, bytes))
_NO_ARRAYS = _NEVER_FOREIGN | {list, tuple, dict}
_ONLY_ARRAYS = {np.ndarray}
MOVED_AS_THEY_ARE = _NO_ARRAYS | _ONLY_ARRAYS  # a quick test for callers
_SEQUENCES = (list, tuple)
_NESTS = (*_SEQUENCES, Mapping)
_KEEP_A_FLOATS_DTYPE = ("sum", "mean", "prod", "min", "max")
_DTYPE = operator.attrgetter("dtype")
_IS_CPU = operator.attrgetter("is_cpu")


class Like(NamedTuple):
    """Stands for an x that is not sent, but still shows what kind of result the caller wants."""

    kind: Kind


def unsent(x: Any) -> Like | None:
    """What to keep of an x that the call ignores: its kind, if it needs staging."""
    kind = kind_of(x) if _is_foreign(x) else None
    return Like(kind) if kind else None


def received_like(x: Any, value: Any, out: Any) -> Any:
    """For sendrecv: convert the received value to the kind of x, unless it went to ``out``."""
    if out is not None or type(x) in MOVED_AS_THEY_ARE or not (like := unsent(x)):
        return value
    return Staged("sendrecv", like, None, None).finish(value)


def stage(
    call: str, x: Any = None, out: Any = None, op: Any = None, _: Any = None
) -> "Staged | None":
    """Stage x and out, or return None if the core takes them as they are.

    Raises only ``Unusable``, or an interrupt.
    """
    if call not in _LEVELS:
        return None
    levels, kind = _LEVELS[call], type(x)
    # Every call that is not warm comes here, so the usual values are judged without a call.
    if kind is np.ndarray:
        is_plain = x.dtype.kind != "V"
    elif levels == 1 and kind is list:
        is_plain = _NO_ARRAYS.issuperset(map(type, x))
    else:
        is_plain = kind in (_NEVER_FOREIGN if levels else _NO_ARRAYS)
    if (is_plain or not _is_foreign(x, levels)) and (
        out is None or out is x or not _is_foreign(out, levels)
    ):
        return None
    try:
        return Staged(call, x, out, op)
    except Unusable:
        raise
    except Exception as error:
        if not interrupts.is_repeatable(error, Staged, call, x, out, op):
            raise
        raise Unusable(f"an array that cannot be copied to the host ({error!r:.300})") from error


def _is_foreign(value: Any, levels: int = 0, seen: set[int] | None = None) -> bool:
    """Whether the value needs staging, or holds an array that does within ``levels`` levels."""
    kind = type(value)
    if kind is np.ndarray:
        return value.dtype.kind == "V" and buffers.is_bfloat16(value.dtype)
    if kind in _NEVER_FOREIGN:
        return False
    if kind is dict or kind is list or kind is tuple:
        return levels > 0 and _holds_foreign(value, levels, seen)
    if kind in buffers.PLAIN_TENSORS:
        return not value.is_cpu
    if kind is Like or kind_of(value) is not None:
        return True
    return levels > 0 and isinstance(value, _NESTS) and _holds_foreign(value, levels, seen)


def _holds_foreign(nest: Any, levels: int, seen: set[int] | None) -> bool:
    items = nest if isinstance(nest, _SEQUENCES) else nest.values()
    if (_NEVER_FOREIGN if levels > 1 else _NO_ARRAYS).issuperset(map(type, items)):
        return False
    kinds = set(map(type, items))
    if kinds == _ONLY_ARRAYS:
        return any(map(buffers.is_bfloat16, set(map(_DTYPE, items))))
    if kinds <= buffers.PLAIN_TENSORS:
        return not all(map(_IS_CPU, items))
    seen = seen or set()
    if id(nest) in seen:  # it may hold itself
        return False
    seen.add(id(nest))
    return any(_is_foreign(item, levels - 1, seen) for item in items)


class Staged:
    """The host arrays that stand in for one call's x and out.

    Their memory is not reused while anything refers to them.
    """

    def __init__(self, call: str, x: Any, out: Any, op: Any) -> None:
        self._call, self._use, self._given_x, self._given_out = call, USES[call], x, out
        self._inputs: dict[int, tuple[Kind, Any]] = {}  # by the id of the caller's array
        self._outputs: dict[int, tuple[Kind, Any]] = {}
        self._keeps_structure = call == "all_reduce_many" or callable(op)
        self._widens = self._use == REDUCES and not ops.is_function(op)
        self.x: Any = None
        if type(x) is not Like:
            is_whole = self._use == SPLITS and not isinstance(x, list | tuple)
            self.x = _mapped(self._input, x, 0 if is_whole else _LEVELS[call])
        self.out = _mapped(self._output, out, _LEVELS[call] if self._use == REDUCES else 0)
        for stream in {kind.stream() for kind, _ in self._inputs.values()} - {None}:
            stream.synchronize()
        kinds = (kind for kind, _ in (*self._inputs.values(), *self._outputs.values()))
        self._kind = x.kind if type(x) is Like else next(kinds, None)
        is_tensor = isinstance(self._kind, DeviceTensor) and buffers.is_tensor(self.x)
        keeps_dtype = is_tensor and type(op) is str and op in _KEEP_A_FLOATS_DTYPE
        if call == "all_reduce" and out is None and keeps_dtype and self.x.is_floating_point():
            self.out = self.x  # so that the result is in pinned memory already

    @property
    def fills_out(self) -> bool:
        """Whether the caller's ``out`` lacks the result until ``finish``."""
        return self._given_out is not None

    def _input(self, value: Any) -> Any:
        if id(value) not in self._inputs:
            kind = kind_of(value)
            if kind is None:
                return value
            host = kind.download() if self._use == REDUCES else self._for_move(kind)
            if host is None:
                return value
            host = _widened(host) if self._widens else host
            self._inputs[id(value)] = kind, host
        return self._inputs[id(value)][1]

    def _for_move(self, kind: Kind) -> Any:
        """The host array to send.

        None means that the value is sent as it is, pickled unless it is NumPy's.
        """
        if not isinstance(kind, DLPackArray):
            return None if isinstance(kind, NumPyBfloat16) else kind.download()
        pickles_itself = any("__reduce__" in vars(each) for each in type(kind.value).__mro__[:-1])
        may_pickle = pickles_itself and self._given_out is None
        if may_pickle and kind.library is None:
            return None
        try:
            host = kind.download()
        except (BufferError, NotImplementedError, RuntimeError, TypeError):
            if may_pickle:  # as JAX's random keys are
                return None
            raise
        return Tagged.of(host, buffers.LIBRARY + kind.module) if kind.module else host

    def _output(self, value: Any) -> Any:
        if id(value) not in self._outputs:
            kind = kind_of(value)
            if kind is None or (isinstance(kind, NumPyBfloat16) and self._use != REDUCES):
                return value
            if isinstance(kind, DeviceTensor) and id(value) in self._inputs:
                host = self._inputs[id(value)][1]
            else:
                host = _widened(kind.host_buffer()) if self._use == REDUCES else kind.host_buffer()
            self._outputs[id(value)] = kind, host
        return self._outputs[id(value)][1]

    def finish(self, result: Any) -> Any:
        """Convert the result to the caller's kind. Copies go on this thread's current stream."""
        if result is None:
            return None
        try:
            if self._given_out is not None and self._call == "all_reduce_many":
                return self._merged(self._given_x, self._given_out, result)
            if self._given_out is not None:
                for kind, host in self._outputs.values():
                    kind.fill(host)
                return self._given_out
            if self._use == REDUCES:
                return self._paired(self._given_x, result)
            gives_list = self._call in ("all_gather", "gather", "all_to_all")
            return _mapped(partial(as_kind, self._kind), result, int(gives_list))
        except OverflowError as error:
            raise MismatchError(f"The result of {self._call} is lost: {error}.") from None

    def _paired(self, x: Any, result: Any) -> Any:
        """Each part of a reduction's result takes the kind of the same part of x."""
        if isinstance(x, Mapping) and isinstance(result, dict):
            return {key: self._paired(x.get(key), each) for key, each in result.items()}
        if isinstance(x, list | tuple) and isinstance(result, list | tuple):
            if not self._keeps_structure:
                return result
            entries = x if len(x) == len(result) else [None] * len(result)
            return _rebuilt(result, list(map(self._paired, entries, result)))
        if x is not None and id(x) not in self._inputs:
            return result
        kind = self._kind if x is None else self._inputs[id(x)][0]
        return _mapped(partial(as_kind, kind), result, buffers.MOST_DEPTH)  # minloc gives a pair

    def _merged(self, x: Any, out: Any, result: Any) -> Any:
        """Fill a nested ``out``. In the host copy, the call may have added or replaced a None."""
        kind, host = self._outputs.get(id(out), (None, out))
        if result is host:
            if kind:
                kind.fill(host)
            return out
        if not (isinstance(out, _NESTS) and isinstance(result, _NESTS)):
            return self._paired(x, result)
        keys: Any = list(out) if isinstance(out, Mapping) else range(len(out))
        merged = {
            key: self._merged(None if x is None else x[key], out[key], result[key]) for key in keys
        }
        changed = {key: each for key, each in merged.items() if each is not out[key]}
        if isinstance(out, list | MutableMapping):
            for key, each in changed.items():
                out[key] = each
        elif changed:
            return merged if isinstance(out, Mapping) else _rebuilt(out, list(merged.values()))
        return out


def _widened(host: Any) -> Any:
    if isinstance(host, np.ndarray) and buffers.is_bfloat16(host.dtype):
        return Tagged.of(host.astype(np.float32), buffers.WIDENED)
    return host


def as_kind(kind: Kind | None, value: Any) -> Any:
    """Convert an array of numbers to ``kind``. Any other value stays as it is."""
    if type(value) is Tagged:  # zeros that stood in for a None
        value = buffers.restore(np.asarray(value), value.form)
    if isinstance(value, np.ndarray):
        is_numeric = value.dtype.kind in "biufc" or buffers.is_bfloat16(value.dtype)
        is_array = is_numeric and buffers.is_plain_array(value)
    elif isinstance(other := kind_of(value), DLPackArray):
        is_array = other.library is not None
    else:
        is_array = buffers.is_plain_array(value)
    return kind.like(value) if kind and is_array else value


def _mapped(function: Callable[[Any], Any], value: Any, depth: int) -> Any:
    """Apply ``function`` to the items of lists and dicts, at most ``depth`` levels down."""
    if depth and isinstance(value, Mapping):
        return {key: _mapped(function, item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return _rebuilt(value, [_mapped(function, item, depth - 1) for item in value])
    return function(value)


def _rebuilt(like: Any, items: list[Any]) -> Any:
    return getattr(like, "_make", tuple)(items) if isinstance(like, tuple) else items
