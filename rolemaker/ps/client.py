"""The calls of workers and evaluators."""

import functools
import math
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from rolemaker.collectives import requests
from rolemaker.collectives.buffers import Array
from rolemaker.collectives.group import typed_as
from rolemaker.collectives.point_to_point import Work, failure_of
from rolemaker.errors import ConfigError
from rolemaker.ps import saving
from rolemaker.ps.checkpoint_folder import as_folder
from rolemaker.ps.dispatch import Dispatcher
from rolemaker.ps.extra import Extra
from rolemaker.ps.local import Local
from rolemaker.ps.prepared import PreparedRequests
from rolemaker.ps.request import Request
from rolemaker.ps.served import Names, Pulls, Pushes, ServedTables
from rolemaker.ps.splitting import Splitter
from rolemaker.ps.stats import ClientStats, ServerStats

if TYPE_CHECKING:
    from rolemaker.ps.overloads import ClientCalls


class Pending(requests.Request[Any]):
    """The request of a client's call that starts with ``i``. It outlasts a timeout."""

    def __init__(self, dispatcher: Dispatcher, request: Request, recorded: int) -> None:
        self._dispatcher, self._connection = dispatcher, dispatcher.connection
        self._request, self._recorded = request, recorded  # the latter of its bytes
        self._results: list[Any] = []  # once it is known

    def test(self) -> bool:
        """Whether ``wait`` would return at once."""
        return self._connection.test(self._request)

    def _work(self, timeout: float | None, started: float) -> Work:
        self._connection.check_usable("wait")
        work = self._connection.new_work("wait", timeout)
        work.started = started or work.started
        return work

    def _watch(self, waiter: requests.Waiter) -> None:
        self._connection.watch(waiter, self._request, self._work)

    def _record_wait(self, began: float) -> None:
        self._dispatcher.record(self._dispatcher.kinds["wait_any"], began, 0, math.inf)

    def _finish(self, timeout: float | None, started: float) -> Any:
        request, began = self._request, self._dispatcher.begin()
        try:
            self._connection.wait(request, self._work(timeout, started))
        finally:
            nbytes, self._recorded = request.nbytes - self._recorded, request.nbytes
            self._dispatcher.record(self._dispatcher.kinds["wait"], began, nbytes)
        if not self._results:
            self._dispatcher.note_replies(self._request)
            self._results.append(self._request.result())
        return self._results[0]


class Client:
    """One process's connection to the tables, which threads may share. A context manager.

    Several tables travel in one round trip: ``pull(["w", "b"])`` gives a list,
    ``pull({"w": None, "emb": ids})`` a dict, and ``push`` takes ``{"w": g, "emb": (rows, ids)}``.
    """

    def __init__(self, dispatcher: Dispatcher, greeting: Mapping[str, Any]) -> None:
        """``greeting`` is the first server's answer to its hello."""
        self._dispatcher, self._connection = dispatcher, dispatcher.connection
        connection = self._connection
        self._tables = ServedTables(greeting["tables"], connection.pool, connection.maps_arena)
        self._prepared = None if isinstance(connection, Local) else PreparedRequests(self._tables)
        self._connection.steps = greeting["step"]
        dispatcher.is_synchronous = greeting["options"]["staleness"] == 0
        dispatcher.has_quorum = bool(greeting["options"]["quorum"])

    @property
    def steps(self) -> int:
        """How many steps this worker has ended, counting those of a restored checkpoint.

        For a read-only client, the steps that were complete at its latest pull.
        """
        return self._connection.steps

    @property
    def readonly(self) -> bool:
        """As it was given to ``connect``."""
        return self._dispatcher.is_readonly

    @property
    def stats(self) -> ClientStats:
        """This client's measurements so far."""
        return self._connection.stats

    # Training

    @typed_as(lambda: ClientCalls.pull)
    def pull(
        self,
        names: Names,
        ids: Any = None,
        *,
        out: Any = None,
        timeout: float | None = None,
        create: bool = True,
    ) -> Any:
        """A dense table, or the rows for ``ids`` in their order and shape.

        With ``create=False`` an unseen id gives its initial row, and is not stored.
        """
        return self._call("pull", timeout, None, False, (names, ids, out, create))

    def push(
        self,
        name: str | Mapping[str, Any],
        values: Any = None,
        ids: Any = None,
        *,
        timeout: float | None = None,
    ) -> None:
        """Send a gradient, or values to add. Returns once the arrays may be reused."""
        self._call("push", timeout, self._tables.pushes(name, values, ids), False, None)

    @typed_as(lambda: ClientCalls.push_pull)
    def push_pull(
        self,
        name: str | Mapping[str, Any],
        values: Any = None,
        ids: Any = None,
        *,
        step: bool = False,
        pull: Names | None = None,
        out: Any = None,
        timeout: float | None = None,
        create: bool = True,
    ) -> Any:
        """``push``, then ``step()`` if asked, then ``pull``, in one round trip.

        It pulls what it pushed, or else what ``pull`` names.
        """
        pushes = self._tables.pushes(name, values, ids)
        pulls = _pulls_after(name, pushes, pull, out, create)
        return self._call("push_pull", timeout, pushes, step, pulls)

    def ipull(self, names: Names, ids: Any = None, *, create: bool = True) -> Pending:
        """Start a ``pull``."""
        return self._start("ipull", None, False, (names, ids, None, create))

    def ipush(self, name: str | Mapping[str, Any], values: Any = None, ids: Any = None) -> Pending:
        """Start a ``push`` of copies of the arrays."""
        return self._start("ipush", self._tables.pushes(name, values, ids), False, None)

    def ipush_pull(
        self,
        name: str | Mapping[str, Any],
        values: Any = None,
        ids: Any = None,
        *,
        step: bool = False,
        pull: Names | None = None,
        create: bool = True,
    ) -> Pending:
        """Start a ``push_pull`` of copies of the arrays."""
        pushes = self._tables.pushes(name, values, ids)
        pulls = _pulls_after(name, pushes, pull, None, create)
        return self._start("ipush_pull", pushes, step, pulls)

    def step(self, timeout: float | None = None) -> None:
        """End this worker's iteration. It is the next pull that waits for the other workers."""
        self._call("step", timeout, {}, True, None)

    def sync(self, timeout: float | None = None) -> None:
        """Wait until every worker has called this or left, and all their pushes are applied."""
        synced = self._dispatcher.ask("sync", timeout, ("sync", None), ("synced", None))
        self._connection.steps = synced.answers()[0]
        self._dispatcher.check_steps(False, True, False)

    def _call(
        self,
        call: str,
        timeout: float | None,
        pushes: Pushes | None,
        step: bool,
        pulls: Pulls | None,
    ) -> Any:
        dispatcher, began = self._dispatcher, self._dispatcher.begin()
        request = self._request(call, timeout, pushes, step, pulls)
        try:
            dispatcher.run(request, request.pulls)
            dispatcher.check_steps(request.pushes, step, request.pulls)
            return request.result()
        finally:
            dispatcher.record(dispatcher.kinds[call], began, request.nbytes)

    def _start(self, call: str, pushes: Pushes | None, step: bool, pulls: Pulls | None) -> Pending:
        began = self._dispatcher.begin()
        request = self._request(call, None, pushes, step, pulls)
        self._dispatcher.start(request)
        self._connection.leave_to_monitor()
        self._dispatcher.check_steps(request.pushes, step, request.pulls)
        nbytes = request.nbytes
        self._dispatcher.record(self._dispatcher.kinds[call], began, nbytes)
        return Pending(self._dispatcher, request, nbytes)

    def _request(
        self,
        call: str,
        timeout: float | None,
        pushes: Pushes | None,
        step: bool,
        pulls: Pulls | None,
    ) -> Request:
        is_change, pushes = pushes is not None, pushes or {}
        self._dispatcher.check_usable(call, timeout, is_change)
        request: Request | None = None
        if self._prepared is not None:
            request = self._prepared.request(call, timeout, pushes, step, pulls)
        if request is None:
            request = self._splitter(call, timeout).fill(pushes, step, pulls)
        request.is_change = is_change
        return request

    def _splitter(self, call: str, timeout: float | None) -> Splitter:
        request = Splitter(call, timeout, self._tables)
        request.is_untimed = self._connection.time_limit(timeout) == math.inf
        return request

    def _edit(self, call: str, timeout: float | None) -> Splitter:
        self._dispatcher.check_usable(call, timeout, is_change=True)
        request = self._splitter(call, timeout)
        request.is_change = True
        return request

    def _run_edit(self, request: Request) -> None:
        with self._dispatcher.recorded(request.call, request):
            self._dispatcher.run(request, needs_reply=True)

    # A table's rows

    def assign(
        self, name: str, values: Any, ids: Any = None, *, timeout: float | None = None
    ) -> None:
        """Overwrite a dense table, or some rows, exactly. The optimizer's state stays as it is.

        In a synchronous run, other workers see an assignment, removal or eviction once the step
        has closed, or after ``sync``.
        """
        request = self._edit("assign", timeout)
        request.assign(name, values, ids)
        self._run_edit(request)

    def remove(self, name: str, ids: Any, *, timeout: float | None = None) -> None:
        """Free these rows and their state, for reuse. An id that has no row is passed over."""
        request = self._edit("remove", timeout)
        request.remove(name, ids)
        self._run_edit(request)

    def evict(self, name: str, unused_for: int, *, timeout: float | None = None) -> int:
        """Free the rows that were used neither in this step, nor in the last ``unused_for`` steps.

        Returns how many there are.
        """
        request = self._edit("evict", timeout)
        request.evict(name, unused_for)
        self._run_edit(request)
        return sum(request.answers())

    def items(self, name: str, *, timeout: float | None = None) -> Iterator[tuple[Array, Array]]:
        """A sparse table's ``(ids, rows)``, in batches of bounded size, in no order.

        A row that exists throughout comes exactly once. ``timeout`` is for each batch.
        """
        return self._batches(self._tables.sparse("items", name).name, timeout)

    def _batches(self, name: str, timeout: float | None) -> Iterator[tuple[Array, Array]]:
        for server in self._dispatcher.servers:
            ask, start = functools.partial(self._dispatcher.ask, "items", timeout, to=server), 0
            while batch := ask(("items", (name, start))).answers()[0]:
                ids, rows, start = batch
                yield ids, rows

    # The run

    def is_training(self, timeout: float | None = None) -> bool:
        """For a read-only client: whether any worker is still connected. Updates ``steps``."""
        if not self.readonly:
            raise ConfigError(
                "is_training was called by a client that counts as a worker, so the others would "
                "wait for its steps. Connect it with readonly=True."
            )
        progress = self._dispatcher.ask("is_training", timeout, ("progress", None))
        self._connection.steps = progress.replies[0].step
        return bool(progress.answers()[0])

    def server_stats(self, timeout: float | None = None) -> list[ServerStats]:
        """What each server has measured so far. It comes after this client's earlier calls."""
        return self._dispatcher.ask("server_stats", timeout, ("stats", None)).answers()

    def save(
        self,
        path: str | os.PathLike[str],
        timeout: float | None = None,
        *,
        extra: Mapping[str, Any] | None = None,
    ) -> None:
        """Write a checkpoint to the folder ``path``, which the servers and this client must share.

        It replaces the folder's last one atomically. One client's call is enough. Of several
        saves at once, the last to finish stays. ``extra`` is a dict of JSON values and arrays,
        which ``ps.load`` gives back.
        """
        work = self._dispatcher.work("save", timeout)
        with self._dispatcher.recorded("save"):
            saving.save(self._dispatcher, work, as_folder(path), Extra(extra))

    def close(self, timeout: float | None = None) -> None:
        """Tell the servers that this client is done, and wait until they have all its pushes."""
        self._dispatcher.close(timeout)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.close()
        else:
            self._dispatcher.close_at_once(failure_of(error))


def _pulls_after(name: Any, pushes: Pushes, pull: Names | None, out: Any, create: bool) -> Pulls:
    if pull is not None:
        return pull, None, out, create
    if isinstance(name, str):
        return name, pushes[name][1], out, create
    return {key: ids for key, (_, ids) in pushes.items()}, None, out, create
