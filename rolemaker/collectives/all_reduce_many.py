"""all_reduce_many: many arrays in few rounds.

A member cannot describe an entry that it has as None. If others have a value there, the call is
tried twice more: once to exchange outlines of the structures, and once with zeros filled in.
"""

import functools
import operator
import pickle
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, NoReturn

import numpy as np

from rolemaker.backends.base import Array
from rolemaker.backends.reducing import is_plain
from rolemaker.collectives import buffers, nesting, ops, scheduled_many, unfused_many
from rolemaker.collectives.buffers import NUMBER, Unusable
from rolemaker.collectives.communicator import Bound, Communicator
from rolemaker.collectives.fusion import IN_PLACE, Fusion, Side, apart_from_other_targets
from rolemaker.collectives.operands import as_array, checked_weight, weighted
from rolemaker.collectives.ops import NUMBERS, UFUNCS
from rolemaker.collectives.signatures import COMPARE_OUTLINES, NONE, Retry, signature

_DTYPE_AND_SHAPE = operator.attrgetter("dtype", "shape")
_IS_WRITABLE = operator.attrgetter("flags.writeable")
_ONLY_ARRAYS = {np.ndarray}
_OUTLINES = signature("all_reduce_many", COMPARE_OUTLINES)


def bind(comm: Communicator, hint: Any, xs: Any, out: Any, op: Any, weight: Any) -> Bound:
    keys, values, outs = nesting.children(xs, out)
    if type(op) is not str or op not in UFUNCS:
        op = ops.resolve(op, nesting.leaves(xs))
    kinds = set(map(type, values))
    out_kinds = kinds if out is xs else set(map(type, outs))
    is_fused = type(op) is str and op in UFUNCS
    if hint is not None or not is_fused or not _is_flat(values, kinds, outs, out_kinds):
        return _bind_structure(comm, hint, xs, out, op, weight)
    names = None if keys is None else nesting.key_names(keys)
    inputs, side = _viewed(names, values, kinds, is_out=False, has_numbers=out is None)
    targets: Sequence[Array] = ()
    out_side: Side | str | None = None
    if out is xs and side.forms is None and all(map(_IS_WRITABLE, inputs)):
        targets, out_side = inputs, IN_PLACE
    elif out is not None:
        targets, out_side = _viewed(names, outs, out_kinds, is_out=True)
    prepared = comm.prepared[Fusion, names, side, op, out_side, weight is not None, False]
    is_in_order = keys is None or out is None or list(out) == keys
    # NumPy's executor would only pack the arrays more slowly than ``Fusion.run`` does.
    is_packed = comm.has_warm_path and weight is None and prepared.is_one_bucket and is_in_order
    if is_packed and all(is_plain(each) for each in (*inputs, *targets) if each is not None):
        own_keys = None if keys is None or out is not None else tuple(keys)
        if all(type(key) is str for key in own_keys or ()):
            scheduled = comm.prepared[scheduled_many.schedule, prepared, own_keys]
            return comm.bind_scheduled(scheduled, list(inputs), list(targets), out)
    inputs, weight = _weighted_and_apart(prepared, inputs, weight, targets)
    return prepared.run, (keys, inputs, weight, out, outs, targets)


def _is_flat(
    values: Sequence[Any], kinds: set[type], outs: Sequence[Any], out_kinds: set[type]
) -> bool:
    """Whether nothing is nested, and any ``out`` is None exactly where the value is."""
    if kinds == _ONLY_ARRAYS:
        return NoneType not in out_kinds
    may_nest = any(map(nesting.may_nest, kinds))
    if may_nest and any(map(nesting.is_container, values, outs or [None] * len(values))):
        return False
    if not outs or (NoneType not in kinds and NoneType not in out_kinds):
        return True
    return [each is None for each in values] == [each is None for each in outs]


def _viewed(
    names: Sequence[str] | None,
    values: Sequence[Any],
    kinds: set[type],
    is_out: bool,
    has_numbers: bool = False,
) -> tuple[Sequence[Any], Side]:
    if kinds == _ONLY_ARRAYS and (not is_out or all(map(_IS_WRITABLE, values))):
        return values, Side(None, tuple(map(_DTYPE_AND_SHAPE, values)))
    arrays, forms, layouts = [], [], []
    array: Any
    view = buffers.writable if is_out else as_array
    for name, value in zip(names or range(len(values)), values, strict=True):
        if value is None or (has_numbers and isinstance(value, NUMBERS)):
            array, form, layout = value, NONE if value is None else NUMBER, (None, ())
        else:
            try:
                array, form = view(value)
            except Unusable as error:
                raise Unusable(f"[{name}] {error}") from None
            layout = _DTYPE_AND_SHAPE(array)
        arrays.append(array)
        forms.append(form)
        layouts.append(layout)
    return arrays, Side(tuple(forms), tuple(layouts))


def _weighted_and_apart(
    prepared: Fusion, inputs: Sequence[Any], weight: Any, targets: Sequence[Array]
) -> tuple[Sequence[Any], float | None]:
    if weight is not None:
        weight = checked_weight(weight, prepared.op)
        inputs = [
            x if x is None else weighted(x, weight, operand.rule.work if operand else None)
            for x, operand in zip(inputs, prepared.operands, strict=True)
        ]
    if targets and len(prepared.buckets) > 1:
        inputs = apart_from_other_targets(inputs, targets)
    return inputs, weight


def _bind_structure(
    comm: Communicator, hint: Any, xs: Any, out: Any, op: Any, weight: Any
) -> Bound:
    """Any call, as one on the flat list of its entries. The warm path must not repeat these."""
    given, is_filled = out, hint not in (None, COMPARE_OUTLINES)
    if is_filled:
        xs, out = nesting.fill(xs, out, hint, out is not None)
    entries = nesting.Entries([], [], [])
    # At the top a tuple gives a list.
    places = nesting.flatten(list(xs) if isinstance(xs, tuple) else xs, out, entries)
    if hint == COMPARE_OUTLINES:
        return _merge_outlines, (comm, buffers.pack(nesting.outline(places, entries))[1])
    is_plain_list = isinstance(places, list) and all(type(place) is int for place in places)
    names, values = None if is_plain_list else tuple(entries.names), entries.values
    outs = (
        None
        if out is None
        else [None if x is None else o for x, o in zip(values, entries.outs, strict=True)]
    )
    if type(op) is str and op in UFUNCS:
        bound = _bind_fused(comm, names, values, outs, op, weight, is_filled)
    else:
        if weight is not None:
            checked_weight(weight, op)
        bound = unfused_many.bind(comm, names, values, outs, op)
    return _run_and_rebuild, (comm, *bound, places, given)


def _bind_fused(
    comm: Communicator,
    names: tuple[str, ...] | None,
    values: list[Any],
    outs: list[Any] | None,
    op: str,
    weight: Any,
    is_filled: bool,
) -> Bound:
    inputs, side = _viewed(names, values, set(map(type, values)), False, has_numbers=outs is None)
    targets: Sequence[Array] = ()
    out_side = None
    if outs is not None:
        outs = [
            nesting.zeros_like(x) if its_out is None and x is not None else its_out
            for x, its_out in zip(values, outs, strict=True)
        ]
        targets, out_side = _viewed(names, outs, set(map(type, outs)), is_out=True)
    prepared = comm.prepared[Fusion, names, side, op, out_side, weight is not None, is_filled]
    inputs, weight = _weighted_and_apart(prepared, inputs, weight, targets)
    return prepared.run, (None, inputs, weight, outs, outs or (), targets)


def _run_and_rebuild(
    comm: Communicator, run: Callable[..., Any], operands: tuple[Any, ...], places: Any, out: Any
) -> Any:
    results = run(*operands)
    comm.finish_communicating()
    return nesting.rebuild(places, results, out)


def _merge_outlines(comm: Communicator, own: bytes) -> NoReturn:
    pickles = comm.gather_objects(_OUTLINES, own)
    outlines = map(pickle.loads, dict.fromkeys([own, *pickles]))
    comm.group.retries += 1
    raise Retry(functools.reduce(nesting.merge, outlines))
