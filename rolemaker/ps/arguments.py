"""Checking the arrays that users give for a table."""

import operator
from typing import Any

import numpy as np

from rolemaker.collectives import buffers, staging
from rolemaker.collectives.buffers import Array
from rolemaker.errors import ConfigError

INT64 = np.dtype(np.int64)

_WORDS = {  # by call: how an error begins, and how its advice does
    "push": ("The push to", "Push"),
    "assign": ("The assignment to", "Assign"),
    "warm_start": ("The warm start of", "Give"),
}


def as_array(value: Any) -> Array:
    """The value as a NumPy array on the host. It may share the caller's memory."""
    if is_sparse_tensor(value):
        value = value.to_dense()
    try:
        if staged := staging.stage("push", value, None):
            value = staged.x
        array, form = buffers.view(value)
    except buffers.Unusable as error:
        raise ConfigError(f"An array was expected, not {error}.") from None
    except ValueError:
        raise ConfigError(
            f"An array was expected, not the uneven {value!r:.60}. Values and ids go in a tuple."
        ) from None
    return value.detach().float().numpy() if form == buffers.BFLOAT16 else array


def as_dtype(dtype: Any) -> np.dtype:
    """The NumPy dtype for a dtype of NumPy or torch."""
    name = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
    if isinstance(name, str) and name == "bfloat16":
        raise ConfigError("A table cannot be bfloat16. Use float32, with wire='bfloat16'.")
    try:
        return np.dtype(np.dtype(name).type)  # in this machine's byte order
    except TypeError:
        raise ConfigError(f"dtype is {dtype!r:.60}. Give one of NumPy's or torch's.") from None


def as_ids(name: str, ids: Any) -> Array:
    if type(ids) is np.ndarray and ids.dtype is INT64:
        return ids
    array = as_array(ids)
    kind = array.dtype.kind
    if array.size and not (kind == "i" or (kind == "u" and array.max() < 2**63)):
        raise ConfigError(
            f"The ids for {name!r} are {array.dtype}. Give a list or array of integers that fit "
            "int64."
        )
    return array.astype(INT64, copy=False)


def as_values(call: str, name: str, values: Any, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Flat, contiguous and of ``dtype``."""
    if not (type(values) is np.ndarray and values.dtype is dtype and values.shape == shape):
        values = as_array(values)
        check_fits(call, name, values, shape, dtype)
        values = values.astype(dtype, copy=False)
    flat: Array = values.ravel()
    return flat


def check_fits(
    call: str, name: str, values: Array, shape: tuple[int, ...], dtype: np.dtype
) -> None:
    subject, verb = _WORDS[call]
    if values.shape != shape and not (values.shape == (0,) and 0 in shape):  # [] for no ids
        raise ConfigError(f"{subject} {name!r} has shape {values.shape}. {verb} {shape}.")
    if values.dtype.kind in "iu" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if int(values.min(initial=0)) < limits.min or int(values.max(initial=0)) > limits.max:
            raise ConfigError(f"{subject} {name!r} does not fit {dtype}. Widen the table.")
    elif values.size and not np.can_cast(values.dtype, dtype, "same_kind"):
        raise ConfigError(f"{subject} {name!r} is {values.dtype}. {verb} {dtype}.")


def is_sparse_tensor(value: Any) -> bool:
    return buffers.is_tensor(value) and value.is_sparse


def rows_and_ids(name: str, gradient: Any) -> tuple[Any, Any]:
    """The rows and ascending ids of the sparse gradient that torch gives an embedding."""
    if gradient.sparse_dim() != 1:
        raise ConfigError(f"The sparse tensor for {name!r} is not one of rows. Give rows and ids.")
    gradient = gradient.detach().coalesce()
    return gradient.values(), gradient.indices()[0]


def is_count(value: Any) -> bool:
    try:
        return operator.index(value) >= 0
    except TypeError:
        return False


def needs_staging(value: Any) -> bool:
    """Whether the value is on a GPU, or of another kind that the result must be converted to."""
    if value is None or (type(value) is np.ndarray and value.dtype.kind != "V"):
        return False
    return staging.unsent(value) is not None
