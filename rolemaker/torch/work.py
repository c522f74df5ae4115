"""torch's handles for a call: under way, or complete."""

import datetime
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch._C import fork
from torch._C._distributed_c10d import _create_work_from_future

from rolemaker.collectives.group import Group
from rolemaker.errors import RoleMakerError
from rolemaker.health import reports

Finish = Callable[[Any], object]  # takes a call's result, and puts it in the caller's tensors


class Pending(Protocol):
    """What ``Work`` needs of a ``Request``."""

    def test(self) -> bool: ...

    def wait(self, timeout: float | None) -> Any: ...


class ReceiveFromAnyone:
    """A receive from any source. ``irecv`` needs a source, so this receives only in ``wait``."""

    def __init__(self, group: Group, tag: int, out: Any) -> None:
        self._group, self._tag, self._out = group, tag, out

    def test(self) -> bool:
        return self._group.probe(None, self._tag) is not None

    def wait(self, timeout: float | None) -> int:
        """The sender."""
        return self._group.recv_any(self._tag, timeout, out=self._out)[1]


class Work(dist.Work):
    """A ``Request`` in torch's terms. It waits through the request, so stalls are detected."""

    def __init__(
        self,
        request: Pending,
        tensors: list[Any],
        finish: Finish | None,
        timeout: float | None,
        source: int | None = None,
    ) -> None:
        super().__init__()
        self._request: Pending | None = request  # until it has succeeded
        self._tensors, self._finish, self._timeout, self._source = tensors, finish, timeout, source

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if request := self._request:
            result = request.wait(timeout.total_seconds() if timeout else self._timeout)
            if self._finish:
                self._finish(result)
            if isinstance(request, ReceiveFromAnyone):
                self._source = result
            self._request = self._finish = None
        return True

    def is_completed(self) -> bool:
        """Raises the error of a failed call, which a loop that polls this would otherwise miss."""
        return self._request is None or (self._request.test() and self.wait())

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> RoleMakerError | None:
        try:
            self.is_completed()
        except RoleMakerError as error:
            return error
        return None

    def get_future(self) -> Any:
        """Blocks, since torch would wait for the future in C++, where no deadlock is reported."""
        self.wait()
        return _future_of(self._tensors)

    def result(self) -> list[Any]:
        self.wait()
        return self._tensors

    def synchronize(self) -> None:
        self.wait()

    def source_rank(self) -> int | None:
        self.wait()
        return self._source

    _source_rank = source_rank


class Collective(Work):
    """An asynchronous collective. Waiting for one also completes those before it, since scripts
    often wait only for the last."""

    _unseen_error = ""

    def __init__(self, queue: "Queue", *arguments: Any) -> None:
        super().__init__(*arguments)
        self._queue = queue
        queue[self] = None

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        try:
            return super().wait(timeout)
        finally:
            self._queue.deliver()
            self._unseen_error = ""

    def is_over(self) -> bool:
        request = self._request
        return request is None or request.test()

    def deliver(self) -> None:
        """Put the result in the caller's tensors. An error is kept for this call's own ``wait``,
        and not raised from the later call that got here."""
        try:
            super().wait()
        except RoleMakerError as error:
            # A traceback would keep this object alive, and so put off the warning in __del__.
            self._unseen_error = str(error.with_traceback(None))

    def __del__(self) -> None:
        if self._unseen_error and not sys.is_finalizing():
            reports.warn(
                f"A call with async_op=True failed, and nobody waited: {self._unseen_error}"
            )


class Queue(dict[Collective, None]):
    """A group's asynchronous collectives whose results are not yet in the caller's tensors."""

    def deliver(self) -> None:
        while (first := next(iter(self), None)) and first.is_over():
            self.pop(first, None)
            first.deliver()


def completed(tensors: list[Any]) -> Any:
    """A finished handle that is pure C++, since DDP's join() would not keep a Python one alive."""
    return _create_work_from_future(_future_of(tensors))


def _future_of(tensors: list[Any]) -> Any:
    if tensors:  # torch's C++ hooks need a future that is typed as a list of tensors
        return fork(lambda: tensors)
    future = torch.futures.Future()
    future.set_result(tensors)
    return future


def may_be_left_pending() -> bool:
    """Whether the call under way is the user's own, through a function of ``torch.distributed``.

    DDP's reducer, hooks and join() also ask for asynchronous calls. But they would wait in C++,
    where no deadline or deadlock check reaches, so their calls are made at once.
    """
    frame: FrameType | None = sys._getframe()
    is_through_function = False
    while frame:
        module = frame.f_globals.get("__name__") or ""
        if module.startswith(("torch.distributed.algorithms.", "torch.nn.parallel.")):
            return False
        if module == "torch.distributed.distributed_c10d":
            is_through_function = True
        elif not module.startswith(("torch.", "rolemaker.torch.")):
            break
        frame = frame.f_back
    return is_through_function
