"""How many bytes a call is counted with."""

from collections.abc import Mapping
from typing import Any

_NUMBER_BYTES = {bool: 1, int: 8, float: 8, complex: 16}
_DEEPEST = 32  # a structure may contain itself


def payload_bytes(value: Any, depth: int = 0) -> int:
    """Of an array, tensor, number or pickle, or of a structure of those. Other objects count 0."""
    nbytes = getattr(type(value), "nbytes", None) and value.nbytes
    if type(nbytes) is int:
        return nbytes
    if type(value) is bytes:
        return len(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    if not isinstance(value, list | tuple) or not value or depth > _DEEPEST:
        return _NUMBER_BYTES.get(type(value), 0)
    if type(value[0]) in _NUMBER_BYTES and type(value[-1]) is type(value[0]) and len(value) > 64:
        return _NUMBER_BYTES[type(value[0])] * len(value)  # too long to go through
    return sum([payload_bytes(each, depth + 1) for each in value])
