"""The workers' side."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal, cast

from rolemaker._util import interrupts
from rolemaker._util.wording import table
from rolemaker.collectives import requests
from rolemaker.collectives.group import typed_as
from rolemaker.collectives.point_to_point import PointToPoint, Work, failure_of
from rolemaker.errors import ConfigError, RoleMakerError
from rolemaker.makers.base import RoleMakerBase
from rolemaker.makers.maker import GroupSpec
from rolemaker.ps import checkpoint_folder
from rolemaker.ps.checkpoint import Manifest
from rolemaker.ps.connection import ClientStats as ClientStats
from rolemaker.ps.connection import Local, Part, Remote, Request
from rolemaker.ps.engine import Engine, Op
from rolemaker.ps.session import Session
from rolemaker.ps.splitting import Names, Pulls, Splitter, named_pushes, pulls_after, split_pulls
from rolemaker.ps.tables import Dense, Sparse, Table, spec_of

if TYPE_CHECKING:
    from rolemaker.ps.overloads import ClientCalls

_MOST_BLIND_PULLS = 20  # more than a step that accumulates gradients is likely to make


def connect(
    job: RoleMakerBase,
    tables: Mapping[str, Dense | Sparse] | None = None,
    readonly: bool = False,
    *,
    group: GroupSpec = "all",
    timeout: float | None = None,
    staleness: int | EllipsisType | None = ...,
    combine: Literal["sum", "mean"] | None = None,
    restore: str | os.PathLike[str] | None = None,
) -> "Client":
    """Connect to the servers of ``group``. A ``readonly`` client only pulls, and counts in no step.

    A process that is alone keeps ``tables`` itself, with ``staleness``, ``combine`` and ``restore``
    as for ``serve``. Where there are servers, whichever of these are given must agree with theirs.
    """
    session = Session(job, group, "connect")
    if job.is_server():
        raise ConfigError(f"server {job.role_rank} called connect. Servers call serve.")
    given: dict[str, Any] = {} if staleness is ... else {"staleness": staleness}
    given |= {} if combine is None else {"combine": combine}
    if session.servers:
        session.begin()
        given |= {} if restore is None else {"restore": True}
        return Client(Remote(session), readonly, timeout, tables, given)
    if tables is None or len(session.clients) > 1:
        raise ConfigError(
            f"There is no server among {job.plan.summary()}. Use a layout such as "
            "'server:1,worker:*', or, in a process that runs alone, pass tables to connect."
        )
    engine = Engine(tables, [job.rank], (0, 1), restore=restore, **given)
    return Client(Local(engine, session), readonly, timeout)


def _disagreement(answers: list[dict[str, Any]], folders: list[Path | None]) -> str | None:
    """How the servers' answers to a client's hello differ, if they do."""
    odd = next((at for at, answer in enumerate(answers) if answer != answers[0]), None)
    if odd is None:
        return None
    if answers[0]["restored"] != answers[odd]["restored"]:
        rows = table(
            (f"server {at}", answers[at]["restored"], str(folders[at] or "")) for at in (0, odd)
        )
        return (
            f"Servers 0 and {odd} disagree, since they restored different checkpoints:\n{rows}\n"
            "Give every server the same restore= folder, on a file system that all share."
        )
    return (
        f"Servers 0 and {odd} disagree:\n  {answers[0]}\n  {answers[odd]}\n"
        "Pass the same tables and options to serve on every server."
    )


class Pending(requests.Request[Any]):
    """The request of a client's call that starts with ``i``. It outlasts a timeout."""

    def __init__(
        self, connection: Remote | Local, request: Request, result: Callable[[], Any]
    ) -> None:
        self._connection, self._request, self._result = connection, request, result

    def test(self) -> bool:
        """Whether ``wait`` would return at once."""
        return self._connection.test(self._request)

    def _work(self, timeout: float | None, started: float) -> Work:
        work = self._connection.work("wait", timeout)
        work.started = started or work.started
        return work

    def _watch(self, waiter: requests.Waiter) -> None:
        self._connection.watch(waiter, self._request, self._work)

    def _finish(self, timeout: float | None, started: float) -> Any:
        self._connection.wait(self._work(timeout, started), self._request)
        return self._result()


class Client:
    """One process's connection to the tables, which threads may share. A context manager.

    Several tables travel in one round trip: ``pull(["w", "b"])`` gives a list,
    ``pull({"w": None, "emb": ids})`` a dict, and ``push`` takes ``{"w": g, "emb": (rows, ids)}``.
    """

    def __init__(
        self,
        connection: Remote | Local,
        readonly: bool,
        timeout: float | None,
        tables: Mapping[str, Dense | Sparse] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """``tables`` and ``options`` must agree with the servers'."""
        # Every server must get this client's requests in one order, whichever threads make them.
        self._issuing = interrupts.Section()
        self._connection, self._is_readonly, self._is_closed = connection, readonly, False
        hello = Op("hello", detail={"readonly": readonly})
        answers = self._ask("connect", timeout, hello)
        folders = [answer.pop("folder") for answer in answers]  # may differ, if the data is equal
        if disagreement := _disagreement(answers, folders):
            self.close()
            raise ConfigError(disagreement)
        self._splitter = Splitter(answers[0]["forms"], connection.count)
        connection.steps = answers[0]["step"]
        self._options = answers[0]["options"]
        self._has_held_push = False
        self._blind_pulls = 0  # in a row, after a push that only a step would apply
        self._require(tables, options or {})

    def _require(
        self, tables: Mapping[str, Dense | Sparse] | None, given: Mapping[str, Any]
    ) -> None:
        """A script that was tried alone must not quietly train in another way on servers."""
        odd = [name for name, value in given.items() if value != self._options[name]]
        odd += [
            f"the table {name!r}"
            for name, each in (tables or {}).items()
            if not isinstance(each, Table) or spec_of(each) != self._splitter.forms.get(name)
        ]
        if odd:
            self.close()
            raise ConfigError(
                f"connect and serve differ in {', '.join(odd)}. Pass the same to both."
            )

    @property
    def steps(self) -> int:
        """How many steps this worker has ended, counting those of a restored checkpoint."""
        return self._connection.steps

    @property
    def stats(self) -> ClientStats:
        """This client's measurements so far."""
        return self._connection.stats

    @typed_as(lambda: ClientCalls.pull)
    def pull(
        self, names: Names, ids: Any = None, *, out: Any = None, timeout: float | None = None
    ) -> Any:
        """A dense table, or the rows for ``ids`` in their order and shape."""
        return self._request("pull", timeout, None, False, (names, ids, out), is_blocking=True)

    def push(
        self,
        name: str | Mapping[str, Any],
        values: Any = None,
        ids: Any = None,
        *,
        timeout: float | None = None,
    ) -> None:
        """Send a gradient, or values to add. Returns once the arrays may be reused."""
        self._request(
            "push", timeout, named_pushes(name, values, ids), False, None, is_blocking=True
        )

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
    ) -> Any:
        """``push``, then ``step()`` if asked, then ``pull``, in one round trip.

        It pulls what it pushed, or else what ``pull`` names.
        """
        pushes = named_pushes(name, values, ids)
        pulls = pulls_after(name, ids, pushes, pull, out)
        return self._request("push_pull", timeout, pushes, step, pulls, is_blocking=True)

    def ipull(self, names: Names, ids: Any = None) -> Pending:
        """Start a ``pull``."""
        return cast(Pending, self._request("ipull", None, None, False, (names, ids, None)))

    def ipush(self, name: str | Mapping[str, Any], values: Any = None, ids: Any = None) -> Pending:
        """Start a ``push`` of copies of the arrays."""
        return cast(
            Pending, self._request("ipush", None, named_pushes(name, values, ids), False, None)
        )

    def ipush_pull(
        self,
        name: str | Mapping[str, Any],
        values: Any = None,
        ids: Any = None,
        *,
        step: bool = False,
        pull: Names | None = None,
    ) -> Pending:
        """Start a ``push_pull`` of copies of the arrays."""
        pushes = named_pushes(name, values, ids)
        pulls = pulls_after(name, ids, pushes, pull, None)
        return cast(Pending, self._request("ipush_pull", None, pushes, step, pulls))

    def step(self, timeout: float | None = None) -> None:
        """End this worker's iteration. It is the next pull that waits for the other workers."""
        self._request("step", timeout, {}, True, None, is_blocking=True)

    def sync(self, timeout: float | None = None) -> None:
        """Wait until every worker has called this or left, and all their pushes are applied."""
        self._connection.steps = self._ask("sync", timeout, Op("sync"), Op("synced"))[0]
        self._has_held_push, self._blind_pulls = False, 0

    def is_training(self, timeout: float | None = None) -> bool:
        """For a read-only client: whether any worker is still connected. Updates ``steps``."""
        if not self._is_readonly:
            raise ConfigError(
                "is_training was called by a client that counts as a worker, so the others would "
                "wait for its steps. Connect it with readonly=True."
            )
        self._connection.steps, is_training = self._ask("is_training", timeout, Op("progress"))[0]
        return bool(is_training)

    def save(self, path: str | os.PathLike[str], timeout: float | None = None) -> None:
        """Write a checkpoint to the folder ``path``, which the servers and this client must share.

        It replaces the folder's last one atomically. One client's call is enough. Of several
        saves at once, the last to finish stays.
        """
        folder = Path(path).expanduser().absolute()

        def write(draft: checkpoint_folder.Draft) -> None:
            op = Op("write", detail={"folder": folder, "token": draft.token})
            written = self._ask_in_turn("save", timeout, op)
            for answer in written:
                if isinstance(answer, OSError):
                    raise answer
            step, updates = written[0]["step"], written[0]["updates"]
            parts = [answer["part"] for answer in written]
            draft.commit(Manifest.of(step, self._splitter.forms, updates, parts))

        try:
            with (
                self._issuing.lock,
                self._issuing.entry("ps.save"),
                checkpoint_folder.saving(folder) as draft,
            ):
                self._while_frozen("save", timeout, functools.partial(write, draft))
        except OSError as error:
            if isinstance(error, RoleMakerError):
                raise
            raise ConfigError(
                f"No checkpoint was saved in {folder} ({error}); any earlier one is whole. "
                "Give a folder with room, that every server can write to."
            ) from None

    def _while_frozen(self, call: str, timeout: float | None, act: Callable[[], None]) -> None:
        """Hold all servers still, each with the effect of the same pushes."""
        ask, others = (
            functools.partial(self._ask_in_turn, call, timeout),
            range(1, self._connection.count),
        )
        try:
            # The first server is taken first, as a lock against other clients that do this.
            marks = ask(Op("freeze"), servers=[0]) + ask(Op("freeze"), servers=others)
            cut = {client: max(mark[client] for mark in marks) for client in marks[0]}
            ask(Op("catch_up", detail=cut), Op("caught_up"))
            act()
            self._tell_all(call, Op("thaw"))
        except BaseException:
            interrupts.shielded(lambda: self._tell_all(call, Op("thaw")))
            raise

    def close(self, timeout: float | None = None) -> None:
        """Tell the servers that this client is done, and wait until they have all its pushes."""
        with self._issuing.lock, self._issuing.entry("ps.close"):
            if not self._is_closed:
                try:
                    self._ask_in_turn("close", timeout, Op("close"))
                finally:
                    self._is_closed = True
                self._connection.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.close()
        elif not self._is_closed:  # the servers may be the trouble, so do not wait for them
            self._tell_all("close", Op("close", detail=failure_of(error)))
            self._is_closed = True

    def _tell_all(self, call: str, op: Op) -> None:
        """Waits for nothing."""
        with contextlib.suppress(RoleMakerError):
            self._work(call, 0)
            self._connection.start(
                Request(dict.fromkeys(range(self._connection.count), (Part(op),)))
            )

    def _work(self, call: str, timeout: float | None) -> Work:
        if self._is_closed:
            raise RoleMakerError(f"ps.{call} is refused: the client is closed. Connect again.")
        return self._connection.work(call, timeout)

    def _ask(self, call: str, timeout: float | None, *ops: Op) -> list[Any]:
        """Each server's answer to the last of ``ops``."""
        with self._issuing.lock, self._issuing.entry(f"ps.{call}"):
            return self._ask_in_turn(call, timeout, *ops)

    def _ask_in_turn(
        self, call: str, timeout: float | None, *ops: Op, servers: Sequence[int] | None = None
    ) -> list[Any]:
        connection, work = self._connection, self._work(call, timeout)
        servers = range(connection.count) if servers is None else servers
        request = Request(dict.fromkeys(servers, tuple(map(Part, ops))))
        connection.make_room(work, False)
        connection.start(request)
        connection.wait(work, request)
        return [request.results[server][-1] for server in servers]

    def _request(
        self,
        call: str,
        timeout: float | None,
        pushes: Mapping[str, tuple[Any, Any]] | None,
        ends_step: bool,
        pulls: Pulls | None,
        is_blocking: bool = False,
    ) -> Any:
        connection, work, splitter = self._connection, self._work(call, timeout), self._splitter
        if pushes is not None and self._is_readonly:
            raise ConfigError(f"A read-only client called {call}. Connect with readonly=False.")
        by_op = [splitter.push(name, *arrays) for name, arrays in (pushes or {}).items()]
        by_op += [[Part(Op("step"))] * connection.count] * ends_step
        is_untimed = is_blocking and PointToPoint.may_lend(work)
        result: Callable[[], Any] = type(None)
        if pulls:
            parts, result = split_pulls(splitter, *pulls, may_fill_out=is_untimed)
            by_op += parts
        # A timed push does not wait for a server to be ready for it, so it needs a copy.
        is_borrowed = is_untimed or (is_blocking and bool(pulls))
        request = Request(dict(enumerate(zip(*by_op, strict=True))), ends_step, is_borrowed)
        try:
            connection.make_room(work, pushes is not None)
            with self._issuing.lock, self._issuing.entry(work.call):
                if self._is_readonly and connection.count > 1:
                    # It counts in no step, so each server might otherwise show it a different one.
                    self._while_frozen(call, timeout, lambda: connection.start(request))
                else:
                    connection.start(request)
            if not is_blocking:
                self._check_steps(bool(pushes), ends_step, bool(pulls))
                return Pending(connection, request, result)
            if pulls:
                connection.wait(work, request)
            if is_borrowed:
                connection.wait_until_sent(work, request)
        except BaseException:
            has_lent_out = is_untimed and pulls is not None and pulls[2] is not None
            connection.abandon(work, request, has_lent_out)
            raise
        self._check_steps(bool(pushes), ends_step, bool(pulls))
        return result()

    def _check_steps(self, has_pushed: bool, ends_step: bool, has_pulled: bool) -> None:
        if ends_step or self._options["staleness"] != 0:
            self._has_held_push, self._blind_pulls = False, 0
            return
        self._has_held_push |= has_pushed
        if has_pulled and self._has_held_push:
            self._has_held_push, self._blind_pulls = False, self._blind_pulls + 1
            if self._blind_pulls == _MOST_BLIND_PULLS:
                warnings.warn(
                    "With staleness=0, pulls show no push until step() is called. Call it after "
                    "each iteration, or serve with staleness=None.",
                    stacklevel=4,
                )
