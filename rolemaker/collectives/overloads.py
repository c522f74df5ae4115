"""The typed overloads of each collective. Only type checkers read this; see ``typed_as``.

Where one overload takes arrays, no other takes ``object`` with the same arguments. Most array types
contain an ``Any``, and mypy infers ``Any`` when such an argument matches two overloads.
"""

# mypy: disable-error-code="overload-overlap"

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, TypeVar, overload

import numpy as np

from rolemaker.collectives.buffers import Array
from rolemaker.collectives.group import Group
from rolemaker.collectives.ops import Function, LocatedOp, Op, ReduceOp, TorchOp


class Tensor(Protocol):
    """Enough to tell torch's tensors without importing it."""

    def detach(self) -> Any: ...


class JaxArray(Protocol):
    def block_until_ready(self) -> Any: ...


class HasArray(Protocol):
    def __array__(self) -> Any: ...


ArrayLike = HasArray | Sequence[Any]
Opaque = Tensor | JaxArray | np.generic  # these keep their kind, but maybe not their class
ExactOp = Literal["sum", "prod", "min", "max", "any", "all"]  # ints stay ints
Seconds = float | None
Roles = Group | str | int | Sequence[str | int]

T = TypeVar("T")
Number = TypeVar("Number", float, complex)
Out = TypeVar("Out", bound=Array | Tensor)
Outs = TypeVar("Outs", bound=Sequence[Any] | Mapping[Any, Any])


class GroupCalls(Protocol):
    @overload
    def all_reduce(
        self: Any,
        x: Opaque,
        op: ReduceOp = ...,
        out: None = ...,
        weight: float | None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> Any: ...
    @overload
    def all_reduce(
        self: Any,
        x: int,
        op: ExactOp = ...,
        out: None = ...,
        weight: float | None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> int: ...
    @overload
    def all_reduce(
        self: Any,
        x: Number,
        op: ReduceOp = ...,
        out: None = ...,
        weight: float | None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> Number: ...
    @overload
    def all_reduce(
        self: Any,
        x: ArrayLike,
        op: ReduceOp = ...,
        out: None = ...,
        weight: float | None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> Array: ...
    @overload
    def all_reduce(
        self: Any,
        x: object,
        op: LocatedOp,
        out: None = ...,
        weight: float | None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> tuple[Any, Any]: ...
    @overload
    def all_reduce(
        self: Any,
        x: object,
        op: Function | TorchOp,
        out: None = ...,
        weight: float | None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> Any: ...
    @overload
    def all_reduce(
        self: Any,
        x: object,
        op: Op = ...,
        *,
        out: Out,
        weight: float | None = ...,
        timeout: Seconds = ...,
        name: str | None = ...,
    ) -> Out: ...
    @overload
    def all_reduce(
        self: Any,
        x: object,
        op: Op,
        out: Out,
        weight: float | None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> Out: ...

    @overload
    def all_reduce_many(
        self: Any,
        xs: Mapping[T, Any],
        op: Op = ...,
        out: None = ...,
        weight: float | None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> dict[T, Any]: ...
    @overload
    def all_reduce_many(
        self: Any,
        xs: Sequence[Any],
        op: Op = ...,
        out: None = ...,
        weight: float | None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> list[Any]: ...
    @overload
    def all_reduce_many(
        self: Any,
        xs: object,
        op: Op = ...,
        *,
        out: Outs,
        weight: float | None = ...,
        timeout: Seconds = ...,
        name: str | None = ...,
    ) -> Outs: ...
    @overload
    def all_reduce_many(
        self: Any,
        xs: object,
        op: Op,
        out: Outs,
        weight: float | None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> Outs: ...

    @overload
    def reduce(
        self: Any,
        x: Opaque,
        op: ReduceOp = ...,
        root: int = ...,
        out: None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> Any: ...
    @overload
    def reduce(
        self: Any,
        x: int,
        op: ExactOp = ...,
        root: int = ...,
        out: None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> int | None: ...
    @overload
    def reduce(
        self: Any,
        x: Number,
        op: ReduceOp = ...,
        root: int = ...,
        out: None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> Number | None: ...
    @overload
    def reduce(
        self: Any,
        x: ArrayLike,
        op: ReduceOp = ...,
        root: int = ...,
        out: None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> Array | None: ...
    @overload
    def reduce(
        self: Any,
        x: object,
        op: LocatedOp,
        root: int = ...,
        out: None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> tuple[Any, Any] | None: ...
    @overload
    def reduce(
        self: Any,
        x: object,
        op: Function | TorchOp,
        root: int = ...,
        out: None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> Any: ...
    @overload
    def reduce(
        self: Any,
        x: object,
        op: Op = ...,
        root: int = ...,
        *,
        out: Out,
        timeout: Seconds = ...,
        name: str | None = ...,
    ) -> Out | None: ...
    @overload
    def reduce(
        self: Any,
        x: object,
        op: Op,
        root: int,
        out: Out,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> Out | None: ...

    @overload
    def reduce_scatter(
        self: Any,
        x: Tensor,
        op: ReduceOp = ...,
        out: None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> Any: ...
    @overload
    def reduce_scatter(
        self: Any,
        x: ArrayLike,
        op: ReduceOp = ...,
        out: None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> Array: ...
    @overload
    def reduce_scatter(
        self: Any,
        x: object,
        op: LocatedOp,
        out: None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> tuple[Any, Any]: ...
    @overload
    def reduce_scatter(
        self: Any,
        x: object,
        op: Function | TorchOp,
        out: None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> Any: ...
    @overload
    def reduce_scatter(
        self: Any,
        x: object,
        op: Op = ...,
        *,
        out: Out,
        timeout: Seconds = ...,
        name: str | None = ...,
    ) -> Out: ...
    @overload
    def reduce_scatter(
        self: Any,
        x: object,
        op: Op,
        out: Out,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> Out: ...

    @overload
    def scan(
        self: Any,
        x: Opaque,
        op: ReduceOp = ...,
        exclusive: bool = ...,
        out: None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> Any: ...
    @overload
    def scan(
        self: Any,
        x: int,
        op: ExactOp = ...,
        exclusive: bool = ...,
        out: None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> int: ...
    @overload
    def scan(
        self: Any,
        x: Number,
        op: ReduceOp = ...,
        exclusive: bool = ...,
        out: None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> Number: ...
    @overload
    def scan(
        self: Any,
        x: ArrayLike,
        op: ReduceOp = ...,
        exclusive: bool = ...,
        out: None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> Array: ...
    @overload
    def scan(
        self: Any,
        x: object,
        op: LocatedOp,
        exclusive: bool = ...,
        out: None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> tuple[Any, Any]: ...
    @overload
    def scan(
        self: Any,
        x: object,
        op: Function | TorchOp,
        exclusive: bool = ...,
        out: None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> Any: ...
    @overload
    def scan(
        self: Any,
        x: object,
        op: Op = ...,
        exclusive: bool = ...,
        *,
        out: Out,
        timeout: Seconds = ...,
        name: str | None = ...,
    ) -> Out: ...
    @overload
    def scan(
        self: Any,
        x: object,
        op: Op,
        exclusive: bool,
        out: Out,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> Out: ...

    @overload
    def all_gather(
        self: Any, x: T, out: None = ..., timeout: Seconds = ..., *, name: str | None = ...
    ) -> list[T]: ...
    @overload
    def all_gather(
        self: Any, x: object, out: Out, timeout: Seconds = ..., *, name: str | None = ...
    ) -> Out: ...

    @overload
    def broadcast(
        self: Any,
        x: None = ...,
        root: int = ...,
        out: None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> Any: ...
    @overload
    def broadcast(
        self: Any,
        x: T | None,
        root: int = ...,
        out: None = ...,
        timeout: Seconds = ...,
        *,
        name: str | None = ...,
    ) -> T: ...
    @overload
    def broadcast(
        self: Any,
        x: object = ...,
        root: int = ...,
        *,
        out: Out,
        timeout: Seconds = ...,
        name: str | None = ...,
    ) -> Out: ...
    @overload
    def broadcast(
        self: Any, x: object, root: int, out: Out, timeout: Seconds = ..., *, name: str | None = ...
    ) -> Out: ...

    @overload
    def gather(
        self: Any,
        x: T,
        root: int = ...,
        timeout: Seconds = ...,
        *,
        out: None = ...,
        name: str | None = ...,
    ) -> list[T] | None: ...
    @overload
    def gather(
        self: Any,
        x: object,
        root: int = ...,
        timeout: Seconds = ...,
        *,
        out: Out,
        name: str | None = ...,
    ) -> Out | None: ...

    @overload
    def scatter(
        self: Any,
        x: object = ...,
        root: int = ...,
        timeout: Seconds = ...,
        *,
        out: None = ...,
        name: str | None = ...,
    ) -> Any: ...
    @overload
    def scatter(
        self: Any,
        x: object = ...,
        root: int = ...,
        timeout: Seconds = ...,
        *,
        out: Out,
        name: str | None = ...,
    ) -> Out: ...

    @overload
    def all_to_all(
        self: Any, x: object, timeout: Seconds = ..., *, out: None = ..., name: str | None = ...
    ) -> list[Any]: ...
    @overload
    def all_to_all(
        self: Any, x: object, timeout: Seconds = ..., *, out: Out, name: str | None = ...
    ) -> Out: ...


class RoleMakerCalls(Protocol):
    @overload
    def all_reduce(
        self: Any, x: Opaque, op: ReduceOp = ..., group: Roles = ..., timeout: Seconds = ...
    ) -> Any: ...
    @overload
    def all_reduce(
        self: Any, x: int, op: ExactOp = ..., group: Roles = ..., timeout: Seconds = ...
    ) -> int: ...
    @overload
    def all_reduce(
        self: Any, x: Number, op: ReduceOp = ..., group: Roles = ..., timeout: Seconds = ...
    ) -> Number: ...
    @overload
    def all_reduce(
        self: Any, x: ArrayLike, op: ReduceOp = ..., group: Roles = ..., timeout: Seconds = ...
    ) -> Array: ...
