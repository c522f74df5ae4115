"""The nested dicts, lists and tuples of all_reduce_many, and their entries that are None."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rolemaker.collectives import buffers
from rolemaker.collectives.buffers import Spec, Tagged, Unusable
from rolemaker.collectives.operands import as_array
from rolemaker.collectives.ops import NUMBERS


class Entries(NamedTuple):
    """The arrays, numbers and Nones of a structure, depth first."""

    names: list[str]  # to be shown in brackets
    values: list[Any]
    outs: list[Any]


def key_names(keys: Sequence[Any]) -> tuple[str, ...]:
    """The names by which members match dict keys. 1 and True get different names."""
    return tuple(map(repr, keys if set(map(type, keys)) <= {str, int} else map(_plain, keys)))


def _plain(key: Any) -> Any:
    if type(key) is tuple:
        return tuple(map(_plain, key))
    return key.item() if isinstance(key, np.number | np.bool_ | np.character) else key


@functools.lru_cache(64)
def may_nest(kind: type) -> bool:
    return issubclass(kind, list | tuple | Mapping)


def is_container(value: Any, out: Any = None) -> bool:
    """Whether the value holds entries, rather than being one.

    A list counts as one array if its ``out`` is an array or, with no ``out``, if it holds only
    numbers.
    """
    if not may_nest(type(value)):  # type: ignore[arg-type]
        return False
    if isinstance(value, Mapping):
        return True
    return _shape_of_numbers(value) is None if out is None else isinstance(out, list | tuple)


def _shape_of_numbers(value: Any) -> tuple[int, ...] | None:
    if not isinstance(value, list | tuple):
        return None
    if all(issubclass(kind, NUMBERS) for kind in set(map(type, value))):
        return (len(value),)
    shape = _shape_of_numbers(value[0])
    if shape is None or any(_shape_of_numbers(row) != shape for row in value[1:]):
        return None
    return len(value), *shape


def children(xs: Any, out: Any) -> tuple[Sequence[Any] | None, Sequence[Any], Sequence[Any]]:
    """The keys (None for a list), and the values of ``xs`` and of ``out`` in the same order."""
    if isinstance(xs, list | tuple):
        if out is not None and not (isinstance(out, list | tuple) and len(out) == len(xs)):
            raise Unusable("out does not match; pass a list of the same length")
        return None, xs, out or ()
    if not isinstance(xs, Mapping):
        raise Unusable(f"a {type(xs).__name__}; pass a list or a dict of arrays")
    if out is not None and not (isinstance(out, Mapping) and out.keys() == xs.keys()):
        raise Unusable("out does not match; pass a dict with the same keys")
    return list(xs), list(xs.values()), () if out is None else list(map(out.__getitem__, xs))


def _like(container: Any, values: Sequence[Any]) -> Any:
    if isinstance(container, Mapping):
        return dict(zip(container, values, strict=True))
    if isinstance(container, list):
        return list(values)
    return getattr(container, "_make", tuple)(values)


def flatten(xs: Any, out: Any, entries: Entries, prefix: str = "") -> Any:
    """Append the leaves to ``entries``.

    Returns the structure with each leaf's index in its place.
    """
    try:
        keys, values, outs = children(xs, out)
    except Unusable as error:
        raise Unusable(f"[{prefix[:-2]}] {error}" if prefix else str(error)) from None
    places = []
    for at, name in enumerate(key_names(range(len(values)) if keys is None else keys)):
        value, its_out = values[at], outs[at] if outs else None
        if is_container(value, its_out):
            places.append(flatten(value, its_out, entries, f"{prefix}{name}]["))
        else:
            places.append(len(entries.values))
            entries.names.append(prefix + name)
            entries.values.append(value)
            entries.outs.append(its_out)
    return _like(xs, places)


def _items(container: Any) -> Iterator[tuple[Any, Any]]:
    return iter(container.items()) if isinstance(container, Mapping) else enumerate(container)


def leaves(xs: Any) -> Iterator[Any]:
    """Every value in the structure that is neither a container nor None."""
    for _, value in _items(xs):
        if isinstance(value, list | tuple | Mapping):
            yield from leaves(value)
        elif value is not None:
            yield value


def rebuild(places: Any, results: Sequence[Any], out: Any = None) -> Any:
    """Put the results in the structure of ``places``, reusing ``out`` where it is mutable."""
    if type(places) is int:
        return results[places]
    if out is None:
        return _like(places, [rebuild(place, results) for _, place in _items(places)])
    values = [rebuild(places[key], results, old) for key, old in _items(out)]
    changes = [
        (key, new) for (key, old), new in zip(_items(out), values, strict=True) if new is not old
    ]
    if changes and not isinstance(out, list | MutableMapping):
        return _like(out, values)
    for key, value in changes:
        out[key] = value
    return out


# Entries that are None on some members only


@dataclasses.dataclass
class _Blank:
    """What a member needs to make zeros in place of an array that only others have."""

    spec: Spec
    out_spec: Spec | None


def outline(places: Any, entries: Entries) -> Any:
    """The structure in plain containers, with a ``_Blank`` for each array and 0 for each number."""
    if isinstance(places, Mapping):
        return {key: outline(place, entries) for key, place in places.items()}
    if type(places) is not int:
        described = [outline(place, entries) for place in places]
        return described if isinstance(places, list) else tuple(described)
    value, out = entries.values[places], entries.outs[places]
    if value is None:
        return None
    if out is None and isinstance(value, (*NUMBERS, list, tuple)):
        return _zeroed(value)
    return _Blank(_spec(value), None if out is None else _spec(out))


def _zeroed(numbers: Any) -> Any:
    """The numbers as zeros. A list stays a list, since another member's may hold a None."""
    if isinstance(numbers, list | tuple):
        return list(map(_zeroed, numbers))
    return np.zeros_like(numbers)[()] if isinstance(numbers, np.generic) else type(numbers * 1)(0)


def _spec(value: Any) -> Spec:
    array, form = as_array(value, widens=False)
    return form, array.dtype, array.shape


def zeros_like(value: Any) -> Any:
    return _zeros(_spec(value))


def _zeros(spec: Spec) -> Any:
    zeros, form = np.zeros(spec[2], spec[1]), spec[0]
    return Tagged.of(zeros, form) if form == buffers.WIDENED else buffers.restore(zeros, form)


def _other(other: Any, key: Any) -> Any:
    """``other[key]``, or None if the structures differ; the call's error then names the entry."""
    if isinstance(other, list | tuple):
        return other[key] if type(key) is int and key in range(len(other)) else None
    return other.get(key) if isinstance(other, Mapping) else None


def merge(one: Any, other: Any) -> Any:
    """The first outline, with its Nones replaced from the second."""
    if isinstance(one, dict | list | tuple):
        return _like(one, [merge(each, _other(other, key)) for key, each in _items(one)])
    return other if one is None else one


def fill(xs: Any, out: Any, merged: Any, has_out: bool) -> tuple[Any, Any]:
    """Copies of both structures, with zeros where only other members have a value."""
    if xs is None and isinstance(merged, _Blank):
        zeros = _zeros(merged.spec)
        if has_out and out is None:
            out = zeros if merged.out_spec in (None, merged.spec) else _zeros(merged.out_spec)
        return zeros, out
    if not isinstance(merged, dict | list | tuple):
        return merged if xs is None else xs, out
    if xs is None:
        xs = _like(merged, [None] * len(merged))
    elif not isinstance(xs, list | tuple | Mapping):
        return xs, out
    keys, values, outs = children(xs, out)
    pairs = [
        fill(values[at], outs[at] if outs else None, _other(merged, key), has_out)
        for at, key in enumerate(keys or range(len(values)))
    ]
    return _like(xs, [x for x, _ in pairs]), _like(xs, [o for _, o in pairs]) if has_out else None
