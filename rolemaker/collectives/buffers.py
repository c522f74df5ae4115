"""Turning what users pass into arrays and bytes, and back."""

import functools
import importlib
import math
import operator
import pickle
import sys
from collections import deque
from collections.abc import Callable
from inspect import getattr_static
from typing import Any

import numpy as np

from rolemaker._util import interrupts
from rolemaker._util.digests import digest
from rolemaker.backends.base import Array as Array
from rolemaker.backends.base import as_bytes as as_bytes
from rolemaker.backends.base import from_bfloat16_bits as from_bfloat16_bits
from rolemaker.backends.base import share_bounds as share_bounds
from rolemaker.backends.base import to_bfloat16_bits as to_bfloat16_bits
from rolemaker.collectives import dlpack
from rolemaker.errors import ConfigError, MismatchError
from rolemaker.transport.wire import Bytes

# A value's *form* is the kind of object that it came as, and is given back as.
ARRAY, TENSOR, BFLOAT16, OBJECT = "array", "tensor", "bfloat16", "object"
NUMBER, SCALAR = "number", "scalar"  # a Python number, and a NumPy scalar
WIDENED = "widened"  # NumPy's bfloat16, which staging has made float32. ``restore`` rounds it.
LIBRARY = "library "  # followed by the name of the module that makes such arrays

MOST_DEPTH = 64  # of lists in lists. No array has more axes.

SMALL_INT = 1 << 36  # below this, the sum of a host's ints is exact even in a float64

Spec = tuple[str, Any, tuple[int, ...]]  # form, dtype, shape

# A pickle that travels with its spec. One spec for any length lets calls share a prepared op.
SMALL_OBJECT: Spec = (OBJECT, "|u1", (0,))

# What ``restore`` does for the forms that need no torch, as callables written in C.
PLAIN_WRAPS = {ARRAY: None, NUMBER: np.ndarray.item, SCALAR: operator.itemgetter(())}

# The classes that the warm path may view by itself, with their tables of DLPack's C functions.
DLPACK_APIS: dict[type, object] = {}

PLAIN_TENSORS: set[type] = set()  # Tensor and Parameter, once either has been seen

_BYTE = np.dtype(np.uint8)
_NESTS = (list, tuple, deque)
_PLAIN = frozenset((type(None), bool, int, float, str, bytes, tuple, list, dict))


class Unusable(Exception):
    """This member's argument cannot be used. The group turns this into an error on every member."""


class Tagged(np.ndarray):
    """A host copy that staging has made, with the form of its original."""

    form = ARRAY

    @classmethod
    def of(cls, array: Array, form: str) -> "Tagged":
        tagged = array.view(cls)
        tagged.form = form
        return tagged


def is_bfloat16(dtype: np.dtype) -> bool:
    """Whether this is the bfloat16 of ``ml_dtypes``, which JAX uses. NumPy has none of its own."""
    return dtype.kind == "V" and dtype.type.__name__ == BFLOAT16


def bfloat16() -> np.dtype:
    dtype: np.dtype = np.dtype(importlib.import_module("ml_dtypes").bfloat16)
    return dtype


def _has_own_arithmetic(kind: type) -> bool:
    """Whether arrays of this class mean more than their values, as with units, labels or a mask.

    Such a class has to redefine addition. A class that does not, such as ``np.memmap`` or
    ``Parameter``, adds its values by position, just as a reduction does.
    """
    torch = sys.modules.get("torch")
    plain: tuple[type, ...]
    if torch and issubclass(kind, torch.Tensor):
        plain = (torch.Tensor, torch.nn.Parameter)
        hooks = ["__add__", "__torch_function__", "__torch_dispatch__"]
        if kind in plain:
            PLAIN_TENSORS.update(plain)
    elif issubclass(kind, np.ndarray):
        plain, hooks = (np.ndarray,), ["__add__", "__array_ufunc__"]
    elif issubclass(kind, np.generic) or hasattr(kind, "__dlpack__"):
        return False
    else:
        return hasattr(kind, "__array_ufunc__") or (
            hasattr(kind, "__array__") and hasattr(kind, "__add__")
        )
    return any(
        all(getattr_static(kind, hook) is not getattr_static(each, hook) for each in plain)
        for hook in hooks
    )


has_own_arithmetic: Callable[[type], bool] = functools.lru_cache(256)(_has_own_arithmetic)


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # whoever has a tensor has imported torch
    return torch is not None and isinstance(value, torch.Tensor)


def is_plain_array(value: Any) -> bool:
    """Whether the value travels as raw bytes rather than as a pickle."""
    if type(value) in (np.ndarray, np.memmap, Tagged):
        return not value.dtype.hasobject and value.itemsize > 0
    return is_tensor(value) and not has_own_arithmetic(type(value))


def view(value: Any) -> tuple[Array, str]:
    """An array on the memory of an array or tensor, and its form. bfloat16 shows as int16."""
    if type(value) is np.ndarray:
        return value, ARRAY
    if type(value) not in PLAIN_TENSORS:
        _refuse_lossy(value)
        if not is_tensor(value):
            return np.asarray(value), value.form if type(value) is Tagged else ARRAY
    if not value.is_cpu:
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
    if not value.is_cpu or (not is_plain and has_own_arithmetic(kind)):
        return None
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


def _refuse_lossy(value: Any, depth: int = 0) -> None:
    """Raise ``Unusable`` if turning the value into a plain array would lose part of its meaning."""
    is_nest = isinstance(value, _NESTS)
    kinds = set(map(type, value)) if is_nest else {type(value)}
    for kind in filter(has_own_arithmetic, kinds):
        raise Unusable(
            f"a {kind.__name__}, whose labels, units, mask or other rules of arithmetic would be "
            "ignored; bring the members' values into one form, and pass them as a plain array"
        )
    if is_nest and any(issubclass(kind, _NESTS) for kind in kinds):
        if depth > MOST_DEPTH:
            raise Unusable("a list that holds itself, or is nested too deeply; pass an array")
        for item in value:
            _refuse_lossy(item, depth + 1)


def restore(array: Array, form: str) -> Any:
    """The inverse of ``view``. Restoring a tensor imports torch, if that has not been done."""
    if form == ARRAY:
        return array
    if form == WIDENED:  # "any" gives booleans and minloc gives ranks, which are not rounded
        return array.astype(bfloat16()) if array.dtype.kind == "f" else array
    if form in PLAIN_WRAPS:
        return PLAIN_WRAPS[form](array)  # type: ignore[misc]
    if form.startswith(LIBRARY):
        return dlpack.build_by_name(form.removeprefix(LIBRARY), array)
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
    """Tell autograd of a write through NumPy, or backward() would silently use the new values."""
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
    """The spec with its dtype as text where possible, since text makes a smaller pickle."""
    dtype = np.dtype(spec[1])
    return spec[0], dtype if dtype.kind == "V" else dtype.str, spec[2]


def nbytes(spec: Spec) -> int:
    return int(np.dtype(spec[1]).itemsize) * math.prod(spec[2])


def layout(spec: Spec) -> int:
    """A non-zero hash of dtype and shape.

    It is equal for two specs if the bytes of one fit the other, as an array's fit a tensor.
    """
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
        fix = "group.rank_of(role, index) finds one."
        if name == "source" and isinstance(rank, (int, np.integer)) and rank < 0:
            fix = "in place of MPI.ANY_SOURCE, call recv_any(), or probe() with no source."
        raise ConfigError(
            f"{name} is {rank!r}. Give a rank in the group, from 0 to {size - 1}; {fix}"
        )
    return int(rank)
