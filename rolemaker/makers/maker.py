"""A role maker: its life, its place in the job, and its groups."""

import contextlib
import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from rolemaker._util.wording import plural
from rolemaker.bootstrap import connect, handshake
from rolemaker.cluster import LaunchInfo
from rolemaker.cluster.variables import c10d_url
from rolemaker.collectives.group import (
    Group,
    make_users_comm,
    release_with_splits,
    typed_as,
)
from rolemaker.collectives.ops import ReduceOp
from rolemaker.errors import ConfigError, RoleMakerError
from rolemaker.makers import alone, device
from rolemaker.mpi import exit_note
from rolemaker.profiling.recorder import CallStats
from rolemaker.roles.endpoint import Endpoint
from rolemaker.roles.layout import Layout
from rolemaker.roles.plan import Plan, Role, role_name
from rolemaker.runtime import finalize
from rolemaker.runtime.context import Context
from rolemaker.settings import Settings, restart_count

if TYPE_CHECKING:
    import logging

    from rolemaker.collectives.overloads import RoleMakerCalls

_Item = TypeVar("_Item")
_Self = TypeVar("_Self", bound="RoleMaker")
GroupSpec = Group | str | int | Sequence[str | int]


class RoleMaker(ABC):
    """All of ``RoleMakerBase`` but what exists for Paddle's callers."""

    _assignment: tuple[Plan, int] | None = None
    _context: Context | None = None
    _connects_when_generated = False
    _unused_layout: Layout | None = None  # of a script that is run alone

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._groups: dict[str, Group] = {}
        self._is_connected = False
        self._is_closed = False
        self._life = threading.RLock()

    @abstractmethod
    def assign(self) -> tuple[Plan, int]:
        """The job's plan, and this process's rank in it."""

    # Life

    def connect(self) -> None:
        """Meet the other processes, unless done. Every process of the job must connect."""
        with self._life:
            plan, rank = self._generated()
            if self._is_connected:
                return
            self._check_not_closed()
            try:
                info = self._launch_info(plan, rank)
                context = self._context = self._context or connect.context_for(self._settings, info)
                self._adopt_plan(
                    context, handshake.settle(context, plan, rank, info.endpoint), rank
                )
            except BaseException:
                self.close()
                raise

    def _adopt_plan(self, context: Context, plan: Plan, rank: int) -> None:
        """Take up a plan on which all processes agree. A collective."""
        context.roster.plan = plan
        self._assignment, self._is_connected = (plan, rank), True
        exit_note.write_role(plan.roles[rank], plan.role_rank(rank))
        for group in (self.world, self.group(self.role), self.node):
            make_users_comm(group)
        device.correct_launchers_choice(plan, self.node.members, rank)
        finalize.prepare_profile(context, functools.partial(handshake.gather, context, "a profile"))
        finalize.note_connected(context)
        context.recorder.start()

    def abort(self, message: object, status: int = 1) -> NoReturn:
        """End every process of the job, whatever ``on_failure`` is. ``message`` says why."""
        if type(status) is not int or status not in range(1, 256):
            raise ConfigError(f"status is {status!r}. Give a whole number from 1 to 255.")
        finalize.abort_job(self._context, str(message), status)

    def close(self) -> None:
        """Leave the job and free the groups. Waits for nobody, and leaves MPI running."""
        self._is_closed = True
        if self._context:
            self._context.leave("closed the role maker")
        for group in self._groups.values():
            release_with_splits(group)

    def __enter__(self: _Self) -> _Self:
        self.connect()
        return self

    def __exit__(self, error: object = None, *_: object) -> None:
        try:
            if self._context and error is None:
                self._context.finish_requests()
        finally:
            self.close()

    def _generated(self) -> tuple[Plan, int]:
        if self._assignment is None:
            with self._life:
                if self._assignment is None:
                    self._assignment = self._checked_assignment()
                    if self._connects_when_generated:
                        self.connect()
        return self._assignment

    def _checked_assignment(self) -> tuple[Plan, int]:
        match assignment := self.assign():
            case (Plan() as plan, rank) if rank in range(plan.size):
                return plan, int(rank)
        raise ConfigError(
            f"{type(self).__name__}.assign() gave {assignment!r:.200}. Return (Plan(roles), "
            "rank), with a rank from 0 to len(roles) - 1."
        )

    def _launch_info(self, plan: Plan, rank: int) -> LaunchInfo:
        """With nothing else to go by, meet at the first endpoint, whose owner hosts the store."""
        first = next((at for at, endpoint in enumerate(plan.endpoints) if endpoint), None)
        meeting = None if first is None else c10d_url(plan.endpoints[first])
        return LaunchInfo(plan.size, rank, plan=plan, rendezvous=meeting, hosts_store=rank == first)

    def _connected_context(self) -> Context:
        self.connect()
        assert self._context
        return self._context

    def _check_not_closed(self) -> None:
        if self._is_closed:
            raise RoleMakerError("This role maker is closed. Make a new one to connect again.")

    # Values

    @property
    def plan(self) -> Plan:
        """Every process's role and endpoint."""
        return self._generated()[0]

    @property
    def rank(self) -> int:
        """This process's index in the whole job."""
        return self._generated()[1]

    @property
    def size(self) -> int:
        """The number of processes in the job."""
        return self.plan.size

    @property
    def role(self) -> str:
        """This process's role, such as "worker"."""
        return self.plan.roles[self.rank]

    @property
    def role_rank(self) -> int:
        """This process's index within its role."""
        return self.plan.role_rank(self.rank)

    @property
    def local_rank(self) -> int:
        """This process's index among those of all roles on its host."""
        return self.node.rank

    @property
    def device(self) -> int | None:
        """This process's GPU index, or None. A host's GPUs go in turn to all but its servers."""
        return device.choose(self.plan, self.node.members, self.rank)

    @property
    def restart_count(self) -> int:
        """How many times the launcher has restarted the job."""
        return restart_count()

    @property
    def failed(self) -> tuple[int, ...]:
        """The world ranks that are known here to be lost: killed, cut off, or ended by an error."""
        return self._context.failed() if self._context else ()

    def get_local_endpoint(self) -> str:
        """This process's ``host:port``, free for a server of the user's own."""
        endpoint = self.plan.endpoints[self.rank]
        if endpoint is None:
            raise ConfigError(
                f"No endpoint was given for {self.role} {self.role_rank}. Call connect() on every "
                "process first, which chooses one."
            )
        return endpoint

    def get_local_ip(self) -> str:
        """The host part of this process's endpoint."""
        endpoint = self.plan.endpoints[self.rank]
        return Endpoint.parse(endpoint).host if endpoint else connect.address_for(self.plan)

    def __repr__(self) -> str:
        if self._assignment is None:
            return f"<{type(self).__name__}, not generated>"
        return f"<{type(self).__name__}: {self.role} {self.role_rank} of {self.plan.summary()}>"

    # Seeing inside

    def stats(self) -> dict[str, dict[str, CallStats]]:
        """This process's calls so far, as in ``stats()["workers"]["all_reduce"]["waited"]``.

        Each has a ``count``, ``bytes``, its ``time`` in seconds, and the part of that which it
        ``waited`` for other processes. Spans are under "span", and the parameter server under "ps".
        """
        return self._context.recorder.stats() if self._context else {}

    def span(self, name: str) -> contextlib.AbstractContextManager[None]:
        """``with job.span("load"):`` shows a phase of the program in statistics and the trace.

        It does not communicate. Before the role maker has connected, it records nothing.
        """
        if not isinstance(name, str):
            raise ConfigError(f"A span's name is {name!r:.80}. Give a string.")
        return self._context.recorder.span(name) if self._context else contextlib.nullcontext()

    @functools.cached_property  # which a subclass may still assign to
    def log(self) -> "logging.Logger":
        """A logger whose messages start with this process's role, such as ``worker 2:``."""
        from rolemaker.makers.log import logger_for  # logging is slow to import

        return logger_for(self.role, self.role_rank)

    # Groups

    @property
    def world(self) -> Group:
        """Every process, by rank."""
        return self._groups.get("world") or self._new_group("world", "world", range(self.size))

    @property
    def workers(self) -> Group:
        """The workers, by index."""
        return self._groups.get("role:worker") or self.group(Role.WORKER)

    @property
    def servers(self) -> Group:
        """The servers, by index."""
        return self._groups.get("role:server") or self.group(Role.SERVER)

    @property
    def node(self) -> Group:
        """The processes of all roles on this host."""
        if group := self._groups.get("node"):
            return group
        places = self._connected_context().places
        members = [at for at, place in enumerate(places) if place.host == places[self.rank].host]
        return self._new_group("node", "node", members)

    def group(self, *roles: str | int) -> Group:
        """The processes of the given roles, ordered by argument, then index.

        "all", "world" and "node" name those groups. The usual roles may be empty.
        """
        if len(roles) == 1 and roles[0] in ("all", "world", "node"):
            return self.node if roles[0] == "node" else self.world
        names = list(dict.fromkeys(map(role_name, roles)))
        key = "role:" + "+".join(names)
        if group := self._groups.get(key):
            return group
        known = {*self.plan.counts, Role.WORKER, Role.SERVER, Role.XPU}
        if not names or not known.issuperset(names):
            absent = next((name for name in names if name not in known), "")
            raise ConfigError(
                f"No group has the roles {names}: the job has {self.plan.summary()}."
                + (self._how_to_get(absent) or " Name some of those roles, or 'all'.")
            )
        members = [rank for name in names for rank in self.plan.ranks(name)]
        return self._new_group("+".join(map(plural, names)), key, members)

    def _how_to_get(self, role: str) -> str:
        return alone.advice(self._unused_layout, role)

    def _new_group(self, name: str, key: str, members: Sequence[int]) -> Group:
        group = Group(
            name,
            key,
            members,
            self.plan,
            self.rank,
            self._connected_context,
            lambda: self._is_connected,
            self._how_to_get,
        )
        return self._groups.setdefault(key, group)

    def barrier(self, group: GroupSpec = "all", timeout: float | None = None) -> None:
        """``Group.barrier`` over a role, a list of roles, or "all"."""
        chosen_group(self, group).barrier(timeout)

    @typed_as(lambda: RoleMakerCalls.all_reduce)
    def all_reduce(
        self, x: Any, op: ReduceOp = "sum", group: GroupSpec = "all", timeout: float | None = None
    ) -> Any:
        """``Group.all_reduce`` over a role, a list of roles, or "all"."""
        return chosen_group(self, group).all_reduce(x, op, timeout=timeout)

    def all_gather(
        self, x: _Item, group: GroupSpec = "all", timeout: float | None = None
    ) -> list[_Item]:
        """``Group.all_gather`` over a role, a list of roles, or "all"."""
        return chosen_group(self, group).all_gather(x, timeout=timeout)


def chosen_group(job: RoleMaker, group: GroupSpec) -> Group:
    if isinstance(group, Group):
        return group
    return job.group(group) if isinstance(group, str | int) else job.group(*group)
