"""Stand-ins for a GPU, which the test machines lack. They keep CUDA's rules that staging relies on.

- Device memory cannot be read from the host.
- Work waits in the current stream, and runs only when that very stream is synchronised.
- An asynchronous copy needs pinned memory, from a pool that reuses a block once nothing holds it.
"""

import sys
import threading
import types
import weakref

import numpy as np


class Stream:
    _current = threading.local()

    def __init__(self):
        self.queue, self.synchronisations = [], 0

    @classmethod
    def current(cls, device=None):
        return cls._current.__dict__.setdefault("stream", cls())

    def synchronize(self):
        self.synchronisations += 1
        while self.queue:
            self.queue.pop(0)()

    def __enter__(self):
        self._outer, self._current.stream = self.current(), self
        return self

    def __exit__(self, *_):
        self._current.stream = self._outer


class PinnedPool:
    def __init__(self):
        self._blocks, self._lent = [], set()  # any thread may end a loan

    def take(self, nbytes):
        """Bytes that are spoilt as soon as they are let go, so that a late use shows."""
        free = (each for each in self._blocks if id(each) not in self._lent)
        block = next((each for each in free if len(each) == nbytes), None)
        if block is None:
            self._blocks.append(block := bytearray(b"\xff" * nbytes))
        self._lent.add(id(block))
        loan = np.frombuffer(block, np.uint8)
        weakref.finalize(loan, self._release, block)
        return loan

    def _release(self, block):
        block[:] = b"\xff" * len(block)
        self._lent.remove(id(block))

    def has_all_back(self):
        return bool(self._blocks) and not self._lent

    def holds(self, address):
        return any(np.frombuffer(each, np.uint8).ctypes.data == address for each in self._blocks)


def install_in_torch():
    """Patch torch in this process. Gives a class of tensors on "cuda", and the pinned pool."""
    import torch

    pool, plain_empty, plain_copy = PinnedPool(), torch.empty, torch.Tensor.copy_

    class OnGpu(torch.Tensor):
        __torch_function__ = torch.nn.Parameter.__torch_function__
        is_cpu = False

        def __new__(cls, values, index=1):
            self = torch.zeros_like(values).as_subclass(cls)  # what a direct read would see
            self.memory, self.index = values.clone(), index
            return self

        @property
        def device(self):
            return torch.device("cuda", self.index)

        def detach(self):
            return self

        def numpy(self):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")

        def new_empty(self, shape, dtype):
            return OnGpu(torch.zeros(shape, dtype=dtype), self.index)

        def add_later(self, amount):
            Stream.current().queue.append(lambda: self.memory.add_(amount))
            return self

        def read(self):
            Stream.current().synchronize()
            return self.memory

    def empty(*shape, pin_memory=False, **options):
        made = plain_empty(*shape, **options)
        if not (pin_memory and made.numel()):
            return made
        return torch.from_numpy(pool.take(made.nbytes)).view(made.dtype).view(made.shape)

    def copy(to, source, non_blocking=False):
        if OnGpu not in (type(to), type(source)):
            return plain_copy(to, source)
        host = source if type(to) is OnGpu else to
        assert non_blocking and (host.is_pinned() or not host.numel())
        ends = [getattr(each, "memory", each) for each in (to, source)]
        Stream.current().queue.append(lambda: plain_copy(*ends))
        return to

    torch.empty, torch.Tensor.copy_, torch.cuda.current_stream = empty, copy, Stream.current
    torch.Tensor.is_pinned = lambda self: pool.holds(self.data_ptr())
    return OnGpu, pool


def install_as_cupy():
    """Put the few calls of CuPy that staging uses in ``sys.modules``. Gives it, and the pool."""
    cupy, cupyx, pool, current = *map(types.ModuleType, ("cupy", "cupyx")), PinnedPool(), [0]

    class Device(int):
        def __enter__(self):
            current.append(int(self))

        def __exit__(self, *_):
            current.pop()

    class ndarray:
        __module__ = "cupy"

        def __init__(self, values):
            self.memory, self.device = np.array(values), Device(current[-1])
            self.shape, self.dtype = self.memory.shape, self.memory.dtype

        def __dlpack__(self, **_):
            raise BufferError("this would not go through pinned memory")

        def __dlpack_device__(self):
            return 2, self.device

        def get(self, out):
            assert pool.holds(out.ctypes.data)
            out[...] = self.memory
            return out

        def __setitem__(self, where, other):
            assert self.device == other.device == current[-1]
            self.memory[where] = other.memory

    def empty_pinned(shape, dtype):
        return np.ndarray(shape, dtype, pool.take(np.empty(shape, dtype).nbytes))

    cupy.ndarray = cupy.asarray = cupy.from_dlpack = ndarray
    cupy.Device, cupyx.empty_pinned = Device, empty_pinned
    sys.modules.update(cupy=cupy, cupyx=cupyx)
    return cupy, pool


class OnlyDLPack:
    """It has no namespace, and no other way to its values. With ``device`` 2 it is on a GPU."""

    def __init__(self, values, device=1):
        self._values, self._device = np.array(values), device

    def __dlpack__(self, **options):
        if self._device != 1 and options.get("dl_device") != (1, 0):
            raise BufferError("it is on a GPU")
        return (self._values if self._device == 1 else self._values.copy()).__dlpack__(**options)

    def __dlpack_device__(self):
        return self._device, 0
