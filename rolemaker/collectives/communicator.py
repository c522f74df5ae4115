"""The one way into a collective."""

import copy
import pickle
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from rolemaker._util import compiled, interrupts
from rolemaker.backends import selection, tuning
from rolemaker.backends.base import Array, Backend, Member, Move, Read
from rolemaker.backends.executor import Op
from rolemaker.collectives import staging
from rolemaker.collectives.background import Runner
from rolemaker.collectives.buffers import DLPACK_APIS, SMALL_INT, Unusable, flat, view_tensor
from rolemaker.collectives.signatures import (
    Retry,
    Signature,
    differences,
    problem_and_fix,
    retry_for,
    signature,
)
from rolemaker.errors import ConfigError, MismatchError, PeerError, RoleMakerError, StallError
from rolemaker.health import frames, reports
from rolemaker.health.work import GroupState, Work
from rolemaker.mpi import lifecycle
from rolemaker.profiling.record import Category, Kind
from rolemaker.profiling.sizes import payload_bytes
from rolemaker.runtime import finalize
from rolemaker.runtime.context import Context
from rolemaker.settings import seconds
from rolemaker.transport import backoff

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

    from rolemaker.backends.shm import ShmBackend

Bound = tuple[Callable[..., Any], tuple[Any, ...]]  # a prepared op's ``run``, and its arguments
Bind = Callable[..., Bound]
"""Takes the communicator, a hint from a ``Retry`` or None, and the caller's arguments: ``x``,
``out``, and then any others. It does not communicate, so it may raise."""


class Scheduled(NamedTuple):
    """A prepared op that an executor runs from start to end."""

    op: Op
    signature: Signature


class _PreparedOps(dict[Any, Any]):
    """The one cache. ``prepared[make, *key]`` is ``make(communicator, *key)``, made once.

    The warm path's keys are bytes, each of which leads to a ``Scheduled``.
    """

    def __init__(self, communicator: "Communicator") -> None:
        self._communicator = communicator

    def __missing__(self, key: tuple[Any, ...]) -> Any:
        return self.keep(key, key[0](self._communicator, *key[1:]))

    def keep(self, key: object, made: Any) -> Any:
        if len(self) >= tuning.prepared_ops(self._communicator.size):
            self.clear()
        self[key] = made
        return made


# Raised only when no round is under way, so the group is as usable as before.
_HARMLESS = (MismatchError, ConfigError, Retry, FloatingPointError, Warning)
_DISAGREE = signature("disagree")
_PICKLE_END = pickle.STOP[0]


class Communicator:
    """One member's collectives on one group."""

    backend: Backend
    shm: "ShmBackend | None" = None  # the backend, where all members share memory
    is_in_users_op = False

    def __init__(self, context: Context, group: GroupState) -> None:
        self.context, self.group = context, group
        self.size, self.rank = len(group.members), group.members.index(context.rank)
        self.is_open = False
        self.prepared = _PreparedOps(self)
        self._member = Member(context, group, self.work)
        self._users_comm: Intracomm | None = None
        self._in_use = threading.Lock()
        # The latest one's name, timeout and start. A start of 0 means "when it first waits".
        self._call: tuple[str, float | None, float] = ("", None, 0.0)
        self._work: Work | None = None
        self._warm_path: Any = None
        self._user_call: tuple[str | None, float] = (None, 0.0)  # see ``call_as``
        self.call_now: Callable[..., Any] = self._cold_call  # or the warm path, which falls back
        self.call: Callable[..., Any] = self.call_now  # or the runner, while it has calls queued
        self.runner = Runner(self)
        self.pickled_bytes = 0  # of the objects that the call under way has sent, or else received
        self._begin_call, self._add_to_log = context.recorder.begin, context.recorder.add
        self._is_recording = True
        self.kinds = context.recorder.indexes(self._kind)  # by call, or by call and name=

    def take_turn(self, timeout: float | None) -> None:
        """Let the non-blocking calls that were made before this one finish."""
        if self.call is not self.call_now and not self.runner.is_current():
            self.runner.drain(timeout)

    def call_as(self, name: str | None, started: float, *arguments: Any) -> Any:
        """``call_now``, as part of a user's call that has a ``name=`` or that began earlier."""
        try:
            self._user_call = name, started
            return self.call_now(*arguments)
        finally:
            self._user_call = None, 0.0

    def _kind(self, key: str | tuple[str, str | None]) -> Kind:
        call, name = (key, None) if isinstance(key, str) else key
        category = Category.BACKGROUND if call.startswith("i") else Category.COLLECTIVE
        kind = Kind(category, self.group.name, call, self.group.members)
        return kind if name is None else self.context.recorder.named(kind, name)

    def record_as_one(
        self, call: str, name: object, make: Callable[[], Any], arguments: Sequence[Any]
    ) -> Any:
        """Record the rounds that ``make`` runs as one call, which has a name or is non-blocking."""
        kind = self.kinds[call, name if isinstance(name, str) else None]
        began, payload, was_recording = self._begin_call(), None, self._is_recording
        try:
            self._set_recording(False)
            result = make()
            payload = arguments[0] if arguments and arguments[0] is not None else result
            return result
        finally:
            interrupts.shielded(lambda: self._set_recording(was_recording))
            self.record(kind, began, payload)

    def _set_recording(self, is_on: bool) -> None:
        self._is_recording = is_on
        if self._warm_path:
            self._warm_path.is_recording = is_on

    def record(self, kind: int, began: float, payload: Any) -> None:
        """The ``payload`` is this member's ``x``, or its result if it sent nothing."""
        self._add_to_log(kind, began, self.pickled_bytes or payload_bytes(payload))
        self.pickled_bytes = 0

    def _cold_call(self, name: str, timeout: float | None, bind: Bind, *arguments: Any) -> Any:
        """Make a collective call. If this member cannot, it still takes part, so that all raise."""
        if self._in_use.locked():
            self.refuse_as_busy(name)
        kind, began, self.pickled_bytes = self.kinds[name], self._begin_call(), 0
        with self._in_use:
            group, context, hint = self.group, self.context, None
            try:
                self._call = name, None if timeout is None else seconds(timeout), 0.0
            except ConfigError as error:
                self._call, bind, arguments = (name, None, 0.0), bind_error, (error,)
            if (
                group.finished != group.entered
                or group.revocation
                or context.refusal
                or not self.is_open
            ):
                self._open()
            try:
                if staged := staging.stage(name, *arguments):
                    arguments = (staged.x, staged.out, *arguments[2:])
            except Unusable as error:
                staged, bind, arguments = None, bind_error, (error,)
            while True:
                try:
                    run, operands = bind(self, hint, *arguments)
                except Exception as error:
                    if not interrupts.is_repeatable(error, bind, self, hint, *arguments):
                        raise
                    run, operands = self._reject, (error,)
                try:
                    result = self._run(run, operands)
                    result = staged.finish(result) if staged else result
                    break
                except Retry as retry:
                    hint = retry.args[0]
                except BaseException as error:
                    if self._is_recording:
                        self.record(kind, began, None)
                    if arguments and isinstance(error, MismatchError | ConfigError):
                        _explain_in_place(error, name, arguments[0])
                    raise
            if self._is_recording:
                x = arguments[0] if arguments else None
                self.record(kind, began, result if x is None else x)
            return result

    def _run(self, run: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """Number a call and run it. If it stops halfway, no member can use the group again."""
        group = self.group
        try:
            group.entered += 1
            result = run(*operands)
            group.finished = group.entered
        except BaseException as error:
            self.settle(error)
            raise
        return result

    def settle(self, error: BaseException) -> None:
        """The call under way has raised."""
        if isinstance(error, _HARMLESS):
            self.finish_communicating()
        self._revoke(error)

    def bind_scheduled(self, scheduled: Scheduled, x: Any, target: Any, out: Any) -> Bound:
        """From now on the warm path repeats this call by itself, if the arguments have a key.

        The key covers the call's name and options, and for x and out their type, dtype, shape,
        overlap, writability and place. ``scheduled`` must follow from those alone, and ``x`` and
        ``target`` must be plain views. A repeat skips ``bind``, and any side effect of it.
        """
        if self._warm_path and (key := self._warm_path.key) is not None:
            self.prepared.keep(key, scheduled)
        return self._run_scheduled, (scheduled, x, target, out)

    def _run_scheduled(self, scheduled: Scheduled, x: Any, target: Any, out: Any) -> Any:
        assert self.shm
        op, agreed = scheduled
        result = self.shm.executor.call(op, agreed.fingerprint, x, target, out, self.size)
        return self.disagree(agreed) if result is NotImplemented else result

    @property
    def has_warm_path(self) -> bool:
        return self._warm_path is not None

    def work(self) -> Work:
        """The call under way. Only one that has to wait needs this."""
        if self._work is None or self._work.number != self.group.entered:
            name, timeout, started = self._call
            if self._warm_path and self._warm_path.name:
                name, timeout, started = self._warm_path.name, self._warm_path.timeout, 0.0
            limit = self.context.time_limit(timeout)
            given, earlier = self._user_call
            if given is not None:
                name = f"{self.group.name}.{name.partition('(')[0]}(name={given!r})"
            self._work = Work(self.group, name, limit, self.group.entered, earlier or started)
            if self.runner.is_current():
                self._work.waiters, self._work.brief = (), self.runner.brief
        return self._work

    def finish_communicating(self) -> None:
        """The rest of this call is local, so an exception there concerns no other member."""
        self.group.finished = self.group.entered

    def _revoke(self, cause: BaseException) -> None:
        context, group = self.context, self.group
        if group.finished == group.entered:
            return
        if self.shm:
            interrupts.shielded(self.shm.give_up)
        if isinstance(cause, StallError | PeerError):
            context.membership.revoke(group, group.entered, copy.copy(cause), 0.0)
        else:
            error = reports.interrupted(context.roster, self.work(), context.rank, cause)
            context.membership.revoke(group, group.entered, error, context.membership.grace)

    def refuse_as_busy(self, name: str) -> NoReturn:
        if frames.is_reentered(sys._getframe()):
            if self.is_in_users_op:
                raise RoleMakerError(
                    f"An op= function made a collective call on {self.group.name}. Let it only "
                    "combine its two values."
                )
            raise interrupts.refusal(f"{self.group.name}.{name}")
        raise RoleMakerError(
            f"{self.group.name}.{name} was called while another thread is in a collective on that "
            "group. Give each thread its own group, with split()."
        )

    # Opening and closing

    def check_open(self, call: str) -> None:
        if self.context.refusal or self.group.is_closed:
            reason = self.context.refusal or "the group is closed. Make the call before close()"
            raise RoleMakerError(f"{self.group.name}.{call} is refused: {reason}.")

    def check_usable(self, call: str, needs_everyone: bool = True) -> None:
        group = self.group
        if self.context.refusal or group.is_closed:  # tested here too, to save messages a call
            self.check_open(call)
        revocation = group.revocation
        if revocation and (needs_everyone or isinstance(revocation.error, StallError)):
            backoff.sleep_until(revocation.takes_effect)
            error = copy.copy(revocation.error)
            error.args = (f"{group.name}.{call} is refused, since the group has failed: {error}",)
            raise error

    def open(self, call: str, timeout: float | None) -> None:
        """Set up the backend and the user's communicator, unless done. A collective."""
        self.take_turn(timeout)
        with self._in_use:
            self._call = call, timeout, 0.0
            self._open()

    def _open(self) -> None:
        if not self.group.revocation:  # a second interrupt may have cut the last revoking short
            self._revoke(KeyboardInterrupt())
        self.check_usable(self._call[0])
        if not self.is_open:  # this and the call itself share one deadline
            self._call = (*self._call[:2], time.monotonic())
            self._run(self._set_up_together, ())

    def _set_up_together(self) -> None:
        """A member that an interrupt took away after a round would leave the rest stuck in MPI.

        So interrupts wait from the end of this round on, and ``_set_up`` begins with another.
        """
        selection.object_gatherer(self._member)(None)
        with interrupts.held():
            self._set_up()

    def _set_up(self) -> None:
        backend = selection.open_backend(self._member)
        try:
            if not self.context.continues:  # MPI would hang if a member died meanwhile
                self.make_users_comm()
        except ConfigError:
            backend.close()
            raise
        self.backend, self.shm, self.is_open = backend, selection.as_shm(backend), True
        if self.shm and compiled.core:
            self.call_now = self._warm_path = compiled.core.WarmPath(
                *(self, self._cold_call, self.prepared, self.context, self.group),
                *(self.shm.executor, self.size, view_tensor, DLPACK_APIS, SMALL_INT),
                *(self.shm.arrays.allocations, tuning.SHARED_FROM_BYTES, Retry),
                *(self.context.recorder.log, self.kinds),
            )
            self._set_recording(self._is_recording)
            if not self.runner.is_current():
                self.call = self.call_now

    def gather_unopened(self, call: str, timeout: float, item: object) -> list[Any]:
        """An all-gather for connecting, which needs no backend."""
        self._call = call, timeout, 0.0
        self.check_usable(call)
        return list(self._run(selection.object_gatherer(self._member), (item,)))

    def make_users_comm(self) -> None:
        """The members must just have passed a round."""
        if self._users_comm is None:
            self._users_comm = selection.new_comm(self._member, self.group.members, "")

    def _make_users_comm_together(self) -> None:
        self.gather_objects(signature("comm"), None)
        with interrupts.held():  # as in ``_set_up_together``
            self.gather_objects(signature("comm"), None)
            self.make_users_comm()

    def users_comm(self) -> "Intracomm":
        self.check_usable("comm", needs_everyone=False)
        if self._users_comm is None:
            self.open("comm", None)
        if self._users_comm is None and self.context.continues:
            self.call("comm", None, lambda *_: (self._make_users_comm_together, ()))
        if self._users_comm is None:
            self._users_comm = finalize.lone_comm(self.context.settings)
        self.context.drives_users_mpi = True
        return self._users_comm

    def leave(self) -> None:
        """Tell the other members that this one is done with the group."""
        self.runner.stop()
        if not self.context.refusal:
            self.context.agreement.pass_on(self.group)
            self.context.messenger.close_group(self.group.id)
            self.context.membership.leave(self.group, "closed the group")

    def close(self) -> None:
        """Free the shared memory and the communicators. Waits for nobody."""
        self.runner.stop()
        if self._users_comm and lifecycle.is_running():
            self._users_comm.Free()
        if self.is_open:
            self.is_open = False
            if lifecycle.is_running():
                self.backend.close()
            self.call = self.call_now = self._cold_call
            self._warm_path = self.shm = None
            self.prepared.clear()
            del self.backend

    # For prepared ops

    def gather_objects(self, agreed: Signature, item: object) -> list[Any]:
        """Check in, and get every member's item, however large."""
        data = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        fits = len(data) <= self.backend.record_bytes
        records = self.backend.check_in(agreed.fingerprint, data if fits else b"%d" % len(data))
        if records is None:
            self.disagree(agreed)
        lengths = [0 if record[-1] == _PICKLE_END else int(record) for record in records]
        if any(lengths):
            recvbufs: dict[int, Array] = {
                source: np.empty(length, np.uint8)
                for source, length in enumerate(lengths)
                if length
            }
            recvbufs.pop(self.rank, None)
            reads = [Read(source, 0, recvbuf) for source, recvbuf in recvbufs.items()]
            sends = [] if fits else [(self.rank, flat(data))]
            self.backend.all_gather(Move(lengths, max(lengths), sends, reads))
            records = [recvbufs.get(source, record) for source, record in enumerate(records)]  # type: ignore[misc]
            records[self.rank] = data
        return list(map(pickle.loads, records))

    def _reject(self, cause: Exception) -> NoReturn:
        is_ours = isinstance(cause, Unusable | ConfigError)
        reason = str(cause) if is_ours else f"a payload that raised {cause!r}"
        fault = ConfigError if isinstance(cause, ConfigError) else MismatchError
        own = signature("rejected")._replace(call=self._call[0], parts=(reason,), fault=fault)
        try:
            self.backend.barrier(own.fingerprint)
            self.disagree(own)
        except RoleMakerError as error:
            raise error from (None if is_ours else cause)

    def disagree(self, own: Signature) -> NoReturn:
        """Every member saw the fingerprints differ, so every member is here."""
        everyone: list[Signature] = self.gather_objects(_DISAGREE, own)
        if retry := retry_for(everyone):
            self.group.retries += 1
            raise retry
        if own.fault is ConfigError and all(each == own for each in everyone):
            raise ConfigError(own.parts[0])
        error = self.mismatch(differences(everyone), *problem_and_fix(everyone))
        histories = self.gather_objects(_DISAGREE, self.context.recorder.history())
        by_rank = dict(zip(self.group.members, histories, strict=True))
        raise MismatchError(f"{error}{reports.last_calls(self.context.roster, by_rank)}")

    def mismatch(self, facts: Sequence[str], problem: str, fix: str) -> MismatchError:
        """The error for ``facts``, one for each member."""
        rows = self.context.roster.table(dict(zip(self.group.members, facts, strict=True)))
        position, name = self.work().position, self._user_call[0]
        if name is not None:
            position = f"{position[:-1]}, here named {name!r})"
        return MismatchError(f"{self.group.name}: {problem} {position}\n{rows}\n{fix}")

    def name_of(self, member: int) -> str:
        return self.context.roster.name(self.group.members[member])


def _explain_in_place(error: RoleMakerError, call: str, x: object) -> None:
    """NumPy takes ``MPI.IN_PLACE`` for an empty array, so ``error`` does not name the cause."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and x is mpi.IN_PLACE:
        fix = "Pass the array as both x and out=."
        if call in ("all_gather", "gather"):
            fix = "Pass the array as out=, and this member's part of it as x."
        error.args = (f"{error}\nx is MPI.IN_PLACE, which rolemaker does not use. {fix}",)


def bind_error(communicator: Communicator, hint: object, error: Exception) -> NoReturn:
    """In place of a call's ``bind``, so that every member hears of this one's error."""
    raise error
