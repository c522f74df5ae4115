"""Turning what users pass into arrays and bytes, and back."""

import math
import operator
import pickle
import sys
from typing import Any

import numpy as np

from rolemaker._util import interrupts
from rolemaker._util.digests import digest
from rolemaker.backends.base import Array as Array
from rolemaker.backends.base import as_bytes as as_bytes
from rolemaker.backends.base import share_bounds as share_bounds
from rolemaker.errors import ConfigError, MismatchError
from rolemaker.transport.wire import Bytes

# The forms that a value can be given back in.
ARRAY, TENSOR, BFLOAT16, OBJECT = "array", "tensor", "bfloat16", "object"
NUMBER, SCALAR = "number", "scalar"  # Python's, and NumPy's

SMALL_INT = 1 << 36  # below this, the sum of a host's ints is exact even in a float64

Spec = tuple[str, Any, tuple[int, ...]]  # form, dtype, shape

# A pickle that travels with its spec. One spec for any length lets calls share a prepared op.
SMALL_OBJECT: Spec = (OBJECT, "|u1", (0,))

# What ``restore`` does for the forms that need no torch, as calls that need no Python.
PLAIN_WRAPS = {ARRAY: None, NUMBER: np.ndarray.item, SCALAR: operator.itemgetter(())}

# The classes that the warm path may view by itself, with their tables of DLPack's C functions.
DLPACK_APIS: dict[type, object] = {}

_BYTE = np.dtype(np.uint8)
_PLAIN = frozenset((type(None), bool, int, float, str, bytes, tuple, list, dict))


class Unusable(Exception):
    """This member's payload cannot take part. Its group turns that into an error on all."""


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # whoever has a tensor has imported torch
    return torch is not None and isinstance(value, torch.Tensor)


def is_plain_array(value: Any) -> bool:
    """Whether it travels as its bytes, and is not pickled."""
    if type(value) is np.ndarray or type(value) is np.memmap:
        return not value.dtype.hasobject and value.itemsize > 0
    return is_tensor(value)


def view(value: Any) -> tuple[Array, str]:
    """An array on the memory of an array or tensor, and its form. bfloat16 shows as int16."""
    if type(value) is np.ndarray:
        return value, ARRAY
    if not is_tensor(value):
        _refuse_lossy(value)
        return np.asarray(value), ARRAY
    if value.device.type != "cpu":
        raise Unusable(f"a tensor on {value.device}; move it with .cpu()")
    try:
        return _view_of_tensor(sys.modules["torch"], value.resolve_conj().resolve_neg())
    except (TypeError, RuntimeError) as error:
        raise Unusable(f"a tensor that NumPy cannot hold ({error})") from None


def view_tensor(value: Any) -> tuple[Array, str] | None:
    """For the warm path: ``view``, if this is a tensor whose own memory NumPy can use."""
    if not is_tensor(value):
        return None
    torch, kind = sys.modules["torch"], type(value)
    is_plain = kind is torch.Tensor or kind is torch.nn.Parameter  # others may have no memory
    if is_plain and (api := getattr(kind, "__dlpack_c_exchange_api__", None)):
        DLPACK_APIS[kind] = api
    try:
        return _view_of_tensor(torch, value)
    except (TypeError, RuntimeError):
        return None


def _view_of_tensor(torch: Any, tensor: Any) -> tuple[Array, str]:
    tensor = tensor.detach() if tensor.requires_grad else tensor
    is_bfloat16 = tensor.dtype is torch.bfloat16
    array = (tensor.view(torch.int16) if is_bfloat16 else tensor).numpy()
    if array.size and tensor.data_ptr() == tensor.storage_offset() * array.itemsize:
        raise TypeError("its storage has no memory")  # as after FSDP has freed it
    return array, BFLOAT16 if is_bfloat16 else TENSOR


def view_number(value: Any) -> tuple[Array, str] | None:
    """A number as an array, and its form, if it can be given back just as it is."""
    kind = type(value)
    if kind is float or kind is bool or (kind is int and abs(value) < SMALL_INT):
        return np.array(value), NUMBER
    if isinstance(value, np.generic) and kind is value.dtype.type and value.dtype.kind in "biufc":
        return np.array(value), SCALAR
    return None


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
    if form in PLAIN_WRAPS:
        return PLAIN_WRAPS[form](array)  # type: ignore[misc]
    import torch

    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if form == BFLOAT16 else tensor


def writable(out: Any) -> tuple[Array, str]:
    """The ``view`` of an ``out=`` argument."""
    if type(out) is np.ndarray and out.flags.writeable:
        return out, ARRAY
    if not (isinstance(out, np.ndarray) or is_tensor(out)):
        raise Unusable(f"out is a {type(out).__name__}; pass an array or a tensor")
    if is_tensor(out) and (out.is_conj() or out.is_neg()):
        raise Unusable("out is a conjugated or negated view; pass a plain tensor")
    array, form = view(note_written(out) if is_tensor(out) else out)
    if not array.flags.writeable:
        raise Unusable("out is read-only; pass an array that can be written")
    return array, form


def note_written(tensor: Any) -> Any:
    """Autograd does not see writes through NumPy, and would use the new values in backward()."""
    if not tensor.is_inference():
        getattr(sys.modules["torch"].autograd.graph, "increment_version", id)(tensor)
    return tensor


def pack(value: Any, most_small: int = 0) -> tuple[Spec, Any]:
    """Describe a value, and give its bytes in a contiguous array or, if pickled, as ``bytes``."""
    if type(value) is np.ndarray and value.dtype.kind in "biufc":  # the usual case, kept short
        return (ARRAY, value.dtype, value.shape), value.ravel()
    if type(value) not in _PLAIN and is_plain_array(value):
        array, form = view(value)
        return (form, array.dtype, array.shape), as_bytes(array)
    try:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        if not interrupts.is_repeatable(error, pickle.dumps, value, pickle.HIGHEST_PROTOCOL):
            raise
        raise Unusable(f"a {type(value).__name__} that cannot be pickled ({error})") from None
    return SMALL_OBJECT if len(data) <= most_small else (OBJECT, "|u1", (len(data),)), data


def flat(data: Any) -> Bytes:
    """What ``pack`` gave, as an array of bytes."""
    return np.frombuffer(data, _BYTE) if isinstance(data, bytes) else data.view(_BYTE)


def portable(spec: Spec) -> Spec:
    """For sending: text pickles smaller than a dtype."""
    dtype = np.dtype(spec[1])
    return spec[0], dtype if dtype.kind == "V" else dtype.str, spec[2]


def nbytes(spec: Spec) -> int:
    return int(np.dtype(spec[1]).itemsize) * math.prod(spec[2])


def layout(spec: Spec) -> int:
    """Equal, and not 0, where the bytes of one fit the other: arrays and tensors are alike."""
    return 1 + digest((spec[0] in (BFLOAT16, OBJECT) and spec[0], *portable(spec)[1:]))


def allocate(spec: Spec) -> Array:
    return np.empty(spec[2], spec[1])


def unpack(spec: Spec, data: Any) -> Any:
    """The value of ``spec``, from its bytes or from a filled ``allocate(spec)``."""
    form, dtype, shape = spec
    if form == OBJECT:
        return pickle.loads(data)
    if type(data) is not np.ndarray:
        data = np.ndarray(shape, dtype, data if type(data) is bytearray else bytearray(data))
    return data if form == ARRAY else restore(data, form)


def unreadable(label: str, sender: str, cause: Exception) -> MismatchError:
    return MismatchError(
        f"{label}: the value from {sender} cannot be rebuilt here ({cause!r}). "
        "Send only objects whose classes every process can import."
    )


def describe(spec: Spec) -> str:
    form, dtype, shape = spec
    if form == OBJECT:
        return "a Python object"
    return f"{BFLOAT16 if form == BFLOAT16 else np.dtype(dtype)} {shape}"


def check_rank(name: str, rank: Any, size: int) -> int:
    """A root or a peer: a rank in a group of ``size``."""
    if type(rank) is int and 0 <= rank < size:
        return rank
    if not isinstance(rank, (int, np.integer)) or not 0 <= rank < size:
        raise ConfigError(
            f"{name} is {rank!r}. Give a rank in the group, from 0 to {size - 1}; "
            "group.rank_of(role, index) finds one."
        )
    return int(rank)
