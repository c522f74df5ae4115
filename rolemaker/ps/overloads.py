"""The typed overloads of the pulls. Only type checkers read this; see ``typed_as``."""

# mypy: disable-error-code="overload-overlap"

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, overload

from rolemaker.collectives.buffers import Array
from rolemaker.collectives.overloads import Out, Seconds
from rolemaker.ps.served import Names

Pushed = str | Mapping[str, Any]


class ClientCalls(Protocol):
    @overload
    def pull(
        self: Any,
        names: str,
        ids: Any = ...,
        *,
        out: None = ...,
        timeout: Seconds = ...,
        create: bool = ...,
    ) -> Array: ...
    @overload
    def pull(
        self: Any,
        names: str,
        ids: Any = ...,
        *,
        out: Out,
        timeout: Seconds = ...,
        create: bool = ...,
    ) -> Out: ...
    @overload
    def pull(
        self: Any, names: Sequence[str], *, timeout: Seconds = ..., create: bool = ...
    ) -> list[Array]: ...
    @overload
    def pull(
        self: Any, names: Mapping[str, Any], *, timeout: Seconds = ..., create: bool = ...
    ) -> dict[str, Array]: ...

    @overload
    def push_pull(
        self: Any,
        name: str,
        values: Any = ...,
        ids: Any = ...,
        *,
        step: bool = ...,
        pull: None = ...,
        out: None = ...,
        timeout: Seconds = ...,
        create: bool = ...,
    ) -> Array: ...
    @overload
    def push_pull(
        self: Any,
        name: Mapping[str, Any],
        *,
        step: bool = ...,
        pull: None = ...,
        timeout: Seconds = ...,
        create: bool = ...,
    ) -> dict[str, Array]: ...
    @overload
    def push_pull(
        self: Any,
        name: Pushed,
        values: Any = ...,
        ids: Any = ...,
        *,
        step: bool = ...,
        pull: Names,
        out: None = ...,
        timeout: Seconds = ...,
        create: bool = ...,
    ) -> Any: ...
    @overload
    def push_pull(
        self: Any,
        name: Pushed,
        values: Any = ...,
        ids: Any = ...,
        *,
        step: bool = ...,
        pull: str | None = ...,
        out: Out,
        timeout: Seconds = ...,
        create: bool = ...,
    ) -> Out: ...
