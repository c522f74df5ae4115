"""A group's non-blocking collectives. ``background`` runs them."""

import abc
import time
from functools import partial
from typing import Any

from rolemaker.collectives import (
    all_gather,
    all_reduce,
    all_reduce_many,
    all_to_all,
    barrier,
    broadcast,
    gather,
    named,
    reduce,
    reduce_scatter,
    scan,
    scatter,
    staging,
)
from rolemaker.collectives.buffers import Unusable
from rolemaker.collectives.communicator import Bind, Communicator, bind_error
from rolemaker.collectives.ops import Op
from rolemaker.collectives.requests import Request
from rolemaker.collectives.staged_request import StagedRequest


class NonblockingCalls(abc.ABC):
    """Each takes the arguments of its blocking call, and counts as that call among the members.

    Until its request is done, leave ``x`` unchanged, and neither read nor change ``out``.
    """

    def ibarrier(self, timeout: float | None = None, *, name: str | None = None) -> Request[None]:
        """Start a ``barrier``."""
        return self._start(name, "barrier", timeout, barrier.bind)

    def iall_reduce(
        self,
        x: Any,
        op: Op = "sum",
        out: Any = None,
        weight: float | None = None,
        timeout: float | None = None,
        *,
        name: str | None = None,
    ) -> Request[Any]:
        """Start an ``all_reduce``."""
        return self._start(name, "all_reduce", timeout, all_reduce.bind, x, out, op, weight)

    def iall_reduce_many(
        self,
        xs: Any,
        op: Op = "sum",
        out: Any = None,
        weight: float | None = None,
        timeout: float | None = None,
        *,
        name: str | None = None,
    ) -> Request[Any]:
        """Start an ``all_reduce_many``."""
        return self._start(
            name, "all_reduce_many", timeout, all_reduce_many.bind, xs, out, op, weight
        )

    def ireduce(
        self,
        x: Any,
        op: Op = "sum",
        root: int = 0,
        out: Any = None,
        timeout: float | None = None,
        *,
        name: str | None = None,
    ) -> Request[Any]:
        """Start a ``reduce``."""
        return self._start(name, "reduce", timeout, reduce.bind, x, self._at(root, out), op, root)

    def ireduce_scatter(
        self,
        x: Any,
        op: Op = "sum",
        out: Any = None,
        timeout: float | None = None,
        *,
        name: str | None = None,
    ) -> Request[Any]:
        """Start a ``reduce_scatter``."""
        return self._start(name, "reduce_scatter", timeout, reduce_scatter.bind, x, out, op)

    def iscan(
        self,
        x: Any,
        op: Op = "sum",
        exclusive: bool = False,
        out: Any = None,
        timeout: float | None = None,
        *,
        name: str | None = None,
    ) -> Request[Any]:
        """Start a ``scan``."""
        return self._start(name, "scan", timeout, scan.bind, x, out, op, exclusive)

    def iall_gather(
        self, x: Any, out: Any = None, timeout: float | None = None, *, name: str | None = None
    ) -> Request[Any]:
        """Start an ``all_gather``."""
        return self._start(name, "all_gather", timeout, all_gather.bind, x, out)

    def ibroadcast(
        self,
        x: Any = None,
        root: int = 0,
        out: Any = None,
        timeout: float | None = None,
        *,
        name: str | None = None,
    ) -> Request[Any]:
        """Start a ``broadcast``."""
        return self._start(
            name, "broadcast", timeout, broadcast.bind, self._sent_by(root, x), out, root
        )

    def igather(
        self,
        x: Any,
        root: int = 0,
        timeout: float | None = None,
        *,
        out: Any = None,
        name: str | None = None,
    ) -> Request[Any]:
        """Start a ``gather``."""
        return self._start(name, "gather", timeout, gather.bind, x, self._at(root, out), root)

    def iscatter(
        self,
        x: Any = None,
        root: int = 0,
        timeout: float | None = None,
        *,
        out: Any = None,
        name: str | None = None,
    ) -> Request[Any]:
        """Start a ``scatter``."""
        return self._start(
            name, "scatter", timeout, scatter.bind, self._sent_by(root, x), out, root
        )

    def iall_to_all(
        self, x: Any, timeout: float | None = None, *, out: Any = None, name: str | None = None
    ) -> Request[Any]:
        """Start an ``all_to_all``."""
        return self._start(name, "all_to_all", timeout, all_to_all.bind, x, out)

    def _start(
        self, name: str | None, call: str, timeout: float | None, bind: Bind, *arguments: Any
    ) -> Request[Any]:
        comm = self._join("i" + call)
        try:  # here, since the runner's thread does not have the caller's stream
            if staged := staging.stage(call, *arguments):
                arguments = (staged.x, staged.out, *arguments[2:])
        except Unusable as error:
            staged, bind, arguments = None, bind_error, (error,)
        make = partial(_make, comm, name, call, timeout, bind, *arguments)
        request = comm.runner.start(call, make, timeout)
        return StagedRequest(request, staged, f"{comm.group.name}.i{call}") if staged else request

    @abc.abstractmethod
    def _join(self, call: str) -> Communicator: ...

    @abc.abstractmethod
    def _at(self, root: int, argument: Any) -> Any: ...

    @abc.abstractmethod
    def _sent_by(self, root: int, x: Any) -> Any: ...


def _make(comm: Communicator, name: str | None, call: str, *arguments: Any) -> Any:
    """``arguments`` are the timeout, the ``bind`` function, and then the caller's."""
    make = partial(comm.call_now, call, *arguments)
    if name is not None:
        make = partial(named.rounds, comm, name, time.monotonic(), call, *arguments)
    return comm.record_as_one("i" + call, name, make, arguments[2:])
