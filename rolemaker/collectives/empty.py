"""empty: each member gets an array that the others can reach."""

import contextlib
import math
import operator
from typing import Any

import numpy as np

from rolemaker.backends.base import Array
from rolemaker.backends.shared_arrays import Shortage
from rolemaker.collectives.buffers import Unusable
from rolemaker.collectives.communicator import Bound, Communicator
from rolemaker.collectives.signatures import Signature, signature
from rolemaker.errors import ConfigError


def bind(comm: Communicator, hint: None, shape: Any, dtype: Any) -> Bound:
    try:
        lengths = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
        dtype = np.dtype(dtype)
        np.empty((0,) * len(lengths), dtype)  # refuses too many axes
    except (TypeError, ValueError) as error:
        raise Unusable(f"{error}; pass a shape and a dtype as for np.empty") from None
    if min(lengths, default=0) < 0:
        raise Unusable(f"the shape {lengths}; pass lengths from 0 up")
    if dtype.hasobject:
        raise Unusable("a dtype of Python objects, which processes cannot share; use np.empty")
    return _run, (comm, lengths, dtype)


def _run(comm: Communicator, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    agreed, nbytes = signature("empty", f"{dtype} {shape}"), math.prod(shape) * dtype.itemsize
    if not comm.backend.barrier(agreed.fingerprint):
        comm.disagree(agreed)
    try:
        if comm.shm and comm.size > 1 and nbytes:
            comm.prepared.clear()  # some hold the addresses of arrays that are gone
            return comm.shm.arrays.empty(shape, dtype, lambda own: comm.gather_objects(agreed, own))
        return _private(comm, agreed, shape, dtype)
    except Shortage as shortage:
        raise ConfigError(
            f"{comm.work().label} needs {nbytes:,} bytes for each of {comm.size} members, "
            f"but {shortage}. Ask for less, or drop arrays that are no longer needed."
        ) from None


def _private(
    comm: Communicator, agreed: Signature, shape: tuple[int, ...], dtype: np.dtype
) -> Array:
    array = None
    with contextlib.suppress(MemoryError, ValueError):  # ValueError: too large for NumPy to address
        array = np.empty(shape, dtype)
    refused = comm.gather_objects(agreed, array is None)
    if array is None or any(refused):
        raise Shortage(f"{comm.name_of(refused.index(True))} could not get it")
    return array
