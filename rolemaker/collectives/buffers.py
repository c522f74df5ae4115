"""Turning what users pass into arrays and bytes, and back."""

import pickle
import sys
from typing import Any

import numpy as np

from rolemaker.errors import ConfigError
from rolemaker.transport.messenger import Bytes

Array = np.ndarray[Any, Any]

# The forms that a value can be given back in.
ARRAY, TENSOR, BFLOAT16, OBJECT = "array", "tensor", "bfloat16", "object"

Spec = tuple[str, Any, tuple[int, ...]]  # form, dtype, shape


class Unusable(Exception):
    """This member's payload cannot take part. Its group turns that into an error on all."""


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # whoever has a tensor has imported torch
    return torch is not None and isinstance(value, torch.Tensor)


def view(value: Any) -> tuple[Array, str]:
    """An array on the memory of an array or tensor, and its form. bfloat16 shows as int16."""
    if not is_tensor(value):
        if type(value) is not np.ndarray:
            _refuse_lossy(value)
        return np.asarray(value), ARRAY
    if value.device.type != "cpu":
        raise Unusable(f"a tensor on {value.device}; move it with .cpu()")
    torch = sys.modules["torch"]
    tensor = value.detach().resolve_conj().resolve_neg()
    try:
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy(), BFLOAT16
        return tensor.numpy(), TENSOR
    except (TypeError, RuntimeError) as error:
        raise Unusable(f"a tensor that NumPy cannot hold ({error})") from None


def _refuse_lossy(value: Any) -> None:
    """For a value that is about to become a plain array."""
    for kind in set(map(type, value)) if isinstance(value, list | tuple) else [type(value)]:
        if issubclass(kind, np.ndarray) and hasattr(kind, "mask"):
            raise Unusable("a masked array, whose mask would be lost; pass x.filled(...)")
        if hasattr(kind, "iloc"):  # pandas
            raise Unusable(
                f"a {kind.__name__}, whose labels would be ignored; align it, and pass x.values"
            )


def restore(array: Array, form: str) -> Any:
    """The inverse of ``view``. A process that has not imported torch does so for a tensor."""
    if form == ARRAY:
        return array
    import torch

    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if form == BFLOAT16 else tensor


def writable(out: Any) -> tuple[Array, str]:
    """The ``view`` of an ``out=`` argument."""
    if not (isinstance(out, np.ndarray) or is_tensor(out)):
        raise Unusable(f"out is a {type(out).__name__}; pass an array or a tensor")
    if is_tensor(out) and (out.is_conj() or out.is_neg()):
        raise Unusable("out is a conjugated or negated view; pass a plain tensor")
    if is_tensor(out) and not out.is_inference():
        # Autograd does not see writes through NumPy, and would use the new values in backward().
        getattr(sys.modules["torch"].autograd.graph, "increment_version", id)(out)
    array, form = view(out)
    if not array.flags.writeable:
        raise Unusable("out is read-only; pass an array that can be written")
    return array, form


def as_bytes(array: Array) -> Bytes:
    """The bytes of an array in C order: its own memory where that is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def spec_of(array: Array, form: str) -> Spec:
    dtype = array.dtype
    return form, dtype if dtype.kind == "V" else dtype.str, array.shape  # text pickles faster


def pack(value: Any) -> tuple[Spec, Bytes]:
    """Describe a value and give its bytes. Plain arrays and tensors are not pickled."""
    if type(value) in (np.ndarray, np.memmap) or is_tensor(value):
        array, form = view(value)
        if not array.dtype.hasobject and array.itemsize:
            return spec_of(array, form), as_bytes(array)
    return pack_pickled(pickled(value))


def pickled(value: Any) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise Unusable(f"a {type(value).__name__} that cannot be pickled ({error})") from None


def pack_pickled(data: bytes) -> tuple[Spec, Bytes]:
    return (OBJECT, "|u1", (len(data),)), np.frombuffer(data, np.uint8)


def allocate(spec: Spec) -> Array:
    return np.empty(spec[2], spec[1])


def unpack(spec: Spec, data: Array | bytes) -> Any:
    """The value of ``spec``, from its bytes or from a filled ``allocate(spec)``."""
    form, dtype, shape = spec
    if form == OBJECT:
        return pickle.loads(data)  # type: ignore[arg-type]
    if isinstance(data, bytes):
        data = np.ndarray(shape, dtype, bytearray(data))
    return restore(data, form)


def describe(spec: Spec) -> str:
    form, dtype, shape = spec
    if form == OBJECT:
        return "a Python object"
    return f"{BFLOAT16 if form == BFLOAT16 else np.dtype(dtype)} {shape}"


def share_bounds(length: int, parts: int, index: int) -> tuple[int, int]:
    """Where share ``index`` starts and stops, as ``np.array_split`` cuts."""
    each, extra = divmod(length, parts)
    start = index * each + min(index, extra)
    return start, start + each + (index < extra)


def check_rank(name: str, rank: Any, size: int) -> int:
    """A root or a peer: a rank in a group of ``size``."""
    if not isinstance(rank, (int, np.integer)) or not 0 <= rank < size:
        raise ConfigError(
            f"{name} is {rank!r}. Give a rank in the group, from 0 to {size - 1}; "
            "group.rank_of(role, index) finds one."
        )
    return int(rank)
