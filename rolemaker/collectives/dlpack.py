"""Reading an array of any library that speaks DLPack, and making one of its kind."""

import contextlib
import importlib
import sys
from typing import Any

import numpy as np

from rolemaker.backends.base import Array

_HOST_DEVICES = (1, 3, 11)  # DLPack's codes for ordinary memory, and CUDA's and ROCm's pinned


def view(value: Any) -> Array | None:
    """A NumPy view of the value's memory, or None if NumPy cannot reach it. May be read-only."""
    with contextlib.suppress(BufferError, RuntimeError, TypeError, ValueError):
        if value.__dlpack_device__()[0] in _HOST_DEVICES:
            return np.from_dlpack(value)
    return None


def read(value: Any) -> Array:
    """The array's values on the host. Any copy is made by its library, in stream order."""
    if (array := view(value)) is not None:
        return array
    try:
        return np.from_dlpack(value, device="cpu")
    except Exception:  # an older NumPy or library, or a dtype that NumPy's DLPack lacks
        if not hasattr(value, "__array__"):
            raise
    array = np.asarray(value)
    if array.dtype.name not in str(getattr(value, "dtype", array.dtype)).lower():
        raise TypeError(f"NumPy would read its {value.dtype} as {array.dtype}")
    return array


def library_of(value: Any) -> Any:
    """What can make arrays like this one: its namespace, class or package, or else None."""
    if hasattr(value, "__array_namespace__"):
        return value.__array_namespace__()
    package = sys.modules.get(type(value).__module__.partition(".")[0])
    return next((each for each in (type(value), package) if hasattr(each, "from_dlpack")), None)


def build(library: Any, array: Array, device: Any = None) -> Any:
    """Convert ``array`` to the library's type, by default on the library's preferred device."""
    if not hasattr(library, "asarray"):
        return library.from_dlpack(array)
    built = library.asarray(array) if device is None else library.asarray(array, device=device)
    # JAX by default wraps 64-bit integers to 32 bits, in silence.
    is_narrowed = array.dtype.kind in "iu" and getattr(built, "itemsize", 8) < array.itemsize
    if is_narrowed and not np.array_equal(read(built), array):
        raise OverflowError(f"it does not fit {built.dtype}; enable 64-bit types in that library")
    return built


def build_by_name(module: str, array: Array) -> Any:
    """``build`` for an array that a peer sent. If the library is missing here, it stays NumPy's."""
    try:
        library = importlib.import_module(module)
    except ImportError:
        return array
    return build(library, array)
