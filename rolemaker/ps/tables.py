"""The descriptions of tables."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from rolemaker._util.digests import digest
from rolemaker.collectives import buffers
from rolemaker.collectives.buffers import Array
from rolemaker.errors import ConfigError
from rolemaker.ps import arguments, hashing
from rolemaker.ps.optimizers import FTRL, Adagrad, Adam, Add, Optimizer
from rolemaker.ps.wire import KERNEL_NAMES

Wire = Literal["float16", "bfloat16"] | None


@dataclass(frozen=True)
class Uniform:
    """Initial values drawn evenly from ``low`` to ``high``."""

    low: float
    high: float


@dataclass(frozen=True)
class Normal:
    """Initial values drawn from a normal distribution."""

    std: float = 1.0
    mean: float = 0.0


class TableSpec(NamedTuple):
    """What clients and checkpoints know of a table."""

    is_sparse: bool
    shape: tuple[int, ...]  # for a sparse table, of one row
    dtype: str
    optimizer: str
    slots: int

    def __str__(self) -> str:
        kind = f"Sparse({self.shape[0]})" if self.is_sparse else f"Dense({self.shape})"
        return f"{kind} of {self.dtype} with {self.optimizer} ({self.slots} slots)"


class Table:
    def __init__(
        self,
        shape: Sequence[int],
        optimizer: Optimizer | None,
        dtype: Any,
        init: Any,
        seed: int,
        wire: Wire = None,
    ) -> None:
        if not all(isinstance(length, int | np.integer) and length > 0 for length in shape):
            raise ConfigError(f"A table's size is {shape!r}. Give whole numbers from 1 up.")
        self.shape = tuple(map(int, shape))
        self.dtype = arguments.as_dtype(dtype)
        self.optimizer: Optimizer = Add() if optimizer is None else optimizer
        self.seed = int(seed)
        if isinstance(optimizer, type):
            raise ConfigError(f"optimizer is the class {optimizer.__name__}. Call it to make one.")
        slots = getattr(self.optimizer, "slots", None)
        if not (isinstance(slots, int) and slots >= 0 and hasattr(self.optimizer, "update")):
            raise ConfigError(f"{optimizer!r} is no optimizer. Give it 'slots' and 'update'.")
        is_random = isinstance(init, Normal | Uniform)
        if self.dtype.kind not in ("f" if optimizer is not None or is_random else "fiu"):
            raise ConfigError(
                f"A table cannot be {self.dtype}. Use a float, or an integer for plain counting."
            )
        if self.dtype == np.float16 and isinstance(optimizer, Adagrad | Adam | FTRL):
            raise ConfigError(f"{type(optimizer).__name__} underflows in float16. Use float32.")
        self.wire = _checked_wire(wire, self.dtype)
        if buffers.is_tensor(init):
            init = arguments.as_array(init)
        try:
            if init is None:  # NumPy would take it for NaN
                raise TypeError
            self.init = (
                init if is_random else np.broadcast_to(np.array(init, self.dtype), self.shape)
            )
        except (ValueError, TypeError):
            raise ConfigError(
                f"init is {init!r:.60}. Give a number, an array of shape {self.shape}, "
                "ps.Normal(...) or ps.Uniform(...)."
            ) from None

    def __repr__(self) -> str:
        return f"<{spec_of(self)}>"


def _checked_wire(wire: object, dtype: np.dtype) -> str | None:
    if wire is None:
        return None
    name = str(getattr(wire, "__name__", wire)).removeprefix("torch.")  # np.float16 has a name
    if name not in KERNEL_NAMES:
        raise ConfigError(f"wire is {wire!r:.60}. Use 'float16', 'bfloat16' or None.")
    if dtype.kind != "f":
        raise ConfigError(f"A table of {dtype} cannot travel as {name}. Give no wire.")
    return None if name == dtype.name else name


class Dense(Table):
    """An array of ``shape``, split evenly over the servers.

    With no ``optimizer``, pushes are added. ``init`` is a number, an array, ``Normal`` or
    ``Uniform``; random values depend only on ``seed`` and the table's name. ``wire`` rounds
    pushes and pulls to 16 bits in transit.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        optimizer: Optimizer | None = None,
        *,
        dtype: Any = np.float32,
        init: Any = 0,
        seed: int = 0,
        wire: Wire = None,
    ) -> None:
        lengths = shape if isinstance(shape, Sequence) else [shape]
        super().__init__(lengths, optimizer, dtype, init, seed, wire)


class Sparse(Table):
    """Rows of ``width`` values for any int64 ids, made on first use. Otherwise as ``Dense``."""

    def __init__(
        self,
        width: int,
        optimizer: Optimizer | None = None,
        *,
        dtype: Any = np.float32,
        init: Any = 0,
        seed: int = 0,
        wire: Wire = None,
    ) -> None:
        super().__init__([width], optimizer, dtype, init, seed, wire)


def spec_of(table: Table) -> TableSpec:
    name, slots = type(table.optimizer).__name__, table.optimizer.slots
    return TableSpec(isinstance(table, Sparse), table.shape, table.dtype.name, name, slots)


def initial_values(table: Table, name: str, ids: Array) -> Array:
    """Rows of a sparse table, or elements of a dense one by their flat index."""
    is_sparse = isinstance(table, Sparse)
    if isinstance(table.init, Normal | Uniform):
        width = math.prod(table.shape) if is_sparse else 1
        drawn = _draw(table.init, ids, width, digest((name, table.seed)))
        return drawn if is_sparse else drawn[:, 0]
    return table.init if is_sparse else table.init.flat[ids]


def _draw(init: Normal | Uniform, ids: Array, width: int, seed: int) -> Array:
    if isinstance(init, Uniform):
        return init.low + (init.high - init.low) * hashing.uniform(ids, width, seed)
    radius, angle = (hashing.uniform(ids, width, seed + part) for part in (0, 1))
    standard: Array = np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle)  # Box-Muller
    return init.mean + init.std * standard
