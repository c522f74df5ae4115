"""The kinds of array that the core cannot use as they are, and how each reaches the host."""

import importlib
import sys
from types import ModuleType
from typing import Any

import numpy as np

from rolemaker.collectives import buffers, dlpack
from rolemaker.collectives.buffers import Array, Unusable


class Kind:
    """Wraps one of the caller's arrays. A *host array* is NumPy's, or a tensor on the CPU."""

    library: Any = None  # what makes more arrays of this kind

    def __init__(self, value: Any) -> None:
        self.value = value

    def download(self) -> Any:
        """A host array that holds the values once ``stream()`` has been synchronised."""
        raise NotImplementedError

    def stream(self) -> Any:
        """The stream on which ``download`` is queued, if any, so that arrays can share one wait."""
        return None

    def host_buffer(self) -> Any:
        """A host array to stand in for the caller's array as ``out``."""
        raise NotImplementedError

    def fill(self, host: Any) -> None:
        """Copy a host array back into the caller's array."""
        raise NotImplementedError

    def like(self, result: Any) -> Any:
        """Convert an array of any kind to this kind, on this device."""
        raise NotImplementedError


class NumPyBfloat16(Kind):
    """Already on the host. Only arithmetic on it needs staging."""

    def download(self) -> Any:
        return self.value

    def host_buffer(self) -> Any:
        return buffers.writable(self.value)[0]

    def fill(self, host: Any) -> None:
        self.value[...] = host

    def like(self, result: Any) -> Any:
        return _as_numpy(result)


class DeviceTensor(Kind):
    """A torch tensor that is not on the CPU.

    Pinned memory comes from torch's pool, which reuses a block only when nothing refers to it and
    the copies queued on it have run.
    """

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._torch = sys.modules["torch"]
        self._is_cuda = value.device.type == "cuda"  # other devices get plain, blocking copies

    def download(self) -> Any:
        return self.host_buffer().copy_(self.value.detach(), non_blocking=self._is_cuda)

    def stream(self) -> Any:
        return self._torch.cuda.current_stream(self.value.device) if self._is_cuda else None

    def host_buffer(self) -> Any:
        if self.value.is_meta or self.value.layout != self._torch.strided:
            what = "on meta, which has no data" if self.value.is_meta else "that is not dense"
            raise Unusable(f"a tensor {what}; pass a dense one on the CPU or a GPU")
        return self._pinned_like(self.value)

    def fill(self, host: Any) -> None:
        with self._torch.inference_mode(self.value.is_inference()):
            self.value.detach().copy_(host, non_blocking=self._is_cuda)

    def like(self, result: Any) -> Any:
        if not buffers.is_tensor(result):
            array = np.require(_as_numpy(result), requirements="W")
            if buffers.is_bfloat16(array.dtype):
                result = buffers.restore(array.view(np.int16), buffers.BFLOAT16)
            else:
                result = buffers.restore(array, buffers.TENSOR)
        if self._is_cuda and not result.is_pinned():
            result = self._pinned_like(result).copy_(result)
        made = self.value.detach().new_empty(result.shape, dtype=result.dtype)
        return made.copy_(result, non_blocking=self._is_cuda)

    def _pinned_like(self, tensor: Any) -> Any:
        empty = self._torch.empty
        return empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=self._is_cuda)


class DLPackArray(Kind):
    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.library = dlpack.library_of(value)
        self._view: Array | None = None  # a view of the array's own memory, if that is writable

    @property
    def module(self) -> str | None:
        """The name by which a peer can import the library."""
        return self.library.__name__ if isinstance(self.library, ModuleType) else None

    def download(self) -> Any:
        return dlpack.read(self.value)

    def host_buffer(self) -> Any:
        view = dlpack.view(self.value)
        if view is not None and view.flags.writeable:
            self._view = view
            return view
        try:
            self.value[...] = self.value  # to fail now, while the others can still be told
        except Exception:
            name = type(self.value).__name__
            raise Unusable(f"out is a read-only {name}; drop out, and use the result") from None
        return np.array(self.download())

    def fill(self, host: Any) -> None:
        if self._view is None:
            self.value[...] = self.like(host)
        elif host is not self._view:
            self._view[...] = host

    def like(self, result: Any) -> Any:
        device = getattr(self.value, "device", None)
        if type(result) is type(self.value) and getattr(result, "device", None) == device:
            return result
        array = _as_numpy(result)
        return array if self.library is None else self._upload(array, device)

    def _upload(self, array: Array, device: Any) -> Any:
        return dlpack.build(self.library, array, device)


class CuPyArray(DLPackArray):
    """DLPack cannot copy into given memory, so CuPy's own calls and its pinned pool are used."""

    def download(self) -> Any:
        with self.value.device:  # each device has its own current stream
            return self.value.get(out=self.host_buffer())

    def host_buffer(self) -> Any:
        return importlib.import_module("cupyx").empty_pinned(self.value.shape, self.value.dtype)

    def fill(self, host: Any) -> None:
        with self.value.device:
            super().fill(host)

    def _upload(self, array: Array, device: Any) -> Any:
        with device:
            return sys.modules["cupy"].asarray(array)


def kind_of(value: Any) -> Kind | None:
    """The value's ``Kind``, or None if the core accepts or refuses it without staging."""
    if isinstance(value, np.ndarray):
        is_ours = buffers.is_bfloat16(value.dtype) and not buffers.has_own_arithmetic(type(value))
        return NumPyBfloat16(value) if is_ours else None
    if not hasattr(type(value), "__dlpack__"):
        return None
    if buffers.is_tensor(value):
        is_ours = not (value.is_cpu or buffers.has_own_arithmetic(type(value)))
        return DeviceTensor(value) if is_ours else None
    is_cupy = isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))
    return CuPyArray(value) if is_cupy else DLPackArray(value)


def _as_numpy(result: Any) -> Array:
    if isinstance(result, np.ndarray | np.generic):
        return np.asarray(result)
    if not buffers.is_tensor(result):
        array: Array = kind.download() if (kind := kind_of(result)) else result
        return array
    array, form = buffers.view(result)
    if form == buffers.BFLOAT16:
        array = array.view(buffers.bfloat16())
    return array
