"""How many bytes a call is counted with."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_NUMBER_BYTES = {type(None): 0, bool: 1, int: 8, float: 8, complex: 16}
_LONG_LIST = 64  # items. One of numbers that is longer is judged by its first.
_DEEPEST = 8  # a structure may contain itself


def payload_bytes(value: Any, depth: int = 0) -> int:
    """Of an array, tensor, number or pickle, or of a structure of those. Other objects count 0."""
    kind = type(value)
    if kind is np.ndarray:
        return value.nbytes  # type: ignore[no-any-return]
    if kind is bytes:
        return len(value)
    if kind in _NUMBER_BYTES:
        return _NUMBER_BYTES[kind]
    if hasattr(kind, "nbytes"):
        try:
            return int(value.nbytes)
        except Exception:  # as for a sparse tensor. Counting must not fail a call.
            return 0
    if not isinstance(value, list | tuple):
        value = list(value.values()) if isinstance(value, Mapping) else ()
    if len(value) > _LONG_LIST and type(value[0]) in (bool, int, float, complex):
        return _NUMBER_BYTES[type(value[0])] * len(value)
    total = 0
    for each in value if depth < _DEEPEST else ():
        total += each.nbytes if type(each) is np.ndarray else payload_bytes(each, depth + 1)
    return total
