"""How many bytes a call is counted with."""

from typing import Any

import numpy as np

_NUMBER_BYTES = {type(None): 0, bool: 1, int: 8, float: 8, complex: 16}
_LONG_LIST = 64  # items. A longer list that starts with a number is taken to hold only numbers.
_MOST_BYTES = 1 << 53


def payload_bytes(value: Any, seen: set[int] | None = None) -> int:
    """Of an array, tensor, number or pickle, or of lists and dicts of those. Others count 0."""
    kind = type(value)
    if kind is np.ndarray:
        return value.nbytes  # type: ignore[no-any-return]
    if kind is bytes:
        return len(value)
    if kind in _NUMBER_BYTES:
        return _NUMBER_BYTES[kind]
    try:
        if not isinstance(value, list | tuple | dict):
            return min(int(value.nbytes), _MOST_BYTES) if hasattr(kind, "nbytes") else 0
        seen = seen or set()
        if id(value) in seen:  # a structure may contain itself
            return 0
        seen.add(id(value))
        items = list(dict.values(value)) if isinstance(value, dict) else value
        if len(items) > _LONG_LIST and type(items[0]) in (bool, int, float, complex):
            return _NUMBER_BYTES[type(items[0])] * len(items)
        return sum([x.nbytes if type(x) is np.ndarray else payload_bytes(x, seen) for x in items])
    except (ArithmeticError, RuntimeError, TypeError, ValueError):  # as for a sparse tensor
        return 0
