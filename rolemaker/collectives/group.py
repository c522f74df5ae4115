"""A set of processes, and the calls that they make together."""

import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from rolemaker.backends import selection
from rolemaker.collectives import (
    all_gather,
    all_reduce,
    all_reduce_many,
    all_to_all,
    barrier,
    broadcast,
    empty,
    gather,
    named,
    reduce,
    reduce_scatter,
    scan,
    scatter,
    shard,
    shrink,
    split,
    staging,
)
from rolemaker.collectives.buffers import check_rank
from rolemaker.collectives.communicator import Communicator
from rolemaker.collectives.credits import Credits
from rolemaker.collectives.nonblocking import NonblockingCalls
from rolemaker.collectives.ops import Op
from rolemaker.collectives.point_to_point import PointToPoint
from rolemaker.collectives.recv import Probed, Receiver
from rolemaker.collectives.requests import Request
from rolemaker.collectives.send import Sender, SendRequest
from rolemaker.errors import ConfigError, NotMemberError, RoleMakerError
from rolemaker.roles.plan import Plan, role_name
from rolemaker.roles.roster import Roster
from rolemaker.runtime.context import Context

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm
    from numpy.typing import DTypeLike, NDArray

    from rolemaker.collectives.overloads import GroupCalls

_Method = TypeVar("_Method")


def typed_as(overloads: Callable[[], _Method]) -> Callable[[object], _Method]:
    """Give a method overloads that are kept in another file. Changes nothing at run time."""
    return lambda method: cast(_Method, method)


class Group(NonblockingCalls):
    """Some of a job's processes, in order. Get one from a role maker or from ``split``.

    Every member must make the same collective calls in the same order. Roots and peers are ranks
    in the group. ``timeout`` is in seconds: None inherits the job's, ``math.inf`` means never.
    A collective's ``name`` must be the same on every member, and shows in reports.
    """

    def __init__(
        self,
        name: str,
        key: str,
        members: Sequence[int],
        plan: Plan,
        world_rank: int,
        connect: Callable[[], Context],
        is_connected: Callable[[], bool] = lambda: True,
        how_to_get: Callable[[str], str] = lambda role: "",
    ) -> None:
        self._name, self._key = name, key
        self._members = tuple(members)
        self._plan, self._world_rank = plan, world_rank
        self._rank = self._members.index(world_rank) if world_rank in self._members else None
        self._connect, self._is_connected = connect, is_connected
        self._how_to_get = how_to_get  # advice about a role that the job lacks
        self._comm: Communicator | None = None
        self._peers: PointToPoint
        self._sender: Sender
        self._receiver: Receiver
        self._splits: list[Group] = []
        self._dropped: frozenset[int] = frozenset()  # world ranks that ``shrink`` has left out
        self._is_closed = False
        self._joining = threading.Lock()

    @property
    def name(self) -> str:
        """What reports call this group."""
        return self._name

    @property
    def size(self) -> int:
        """The number of members."""
        return len(self._members)

    @property
    def members(self) -> tuple[int, ...]:
        """The members' world ranks, in group order."""
        return self._members

    @property
    def is_member(self) -> bool:
        """Whether this process is in the group."""
        return self._rank is not None

    @property
    def rank(self) -> int:
        """This process's rank in the group."""
        if self._rank is None:
            raise self._not_member("rank")
        return self._rank

    @property
    def transport(self) -> str:
        """The path that collectives take: "shm", "mpi", "shm+mpi", or "local" for one member."""
        context = self._connect()
        if self._comm and self._comm.is_open:
            return self._comm.backend.name
        return selection.expected_name(context, self._members)

    @property
    def comm(self) -> "Intracomm":
        """An mpi4py communicator for the user's own calls, valid until the group closes.

        On a group of several roles that has made no collective yet, all members must read it.
        With ``on_failure="continue"`` they must on any group but world, node and one role's.
        """
        return self._join("comm").users_comm()

    def rank_of(self, role: str | int, index: int = 0) -> int:
        """The rank in this group of, say, ``("server", 1)``."""
        ranks = self._plan.ranks(role)
        if index not in range(len(ranks)) or ranks[index] not in self._members:
            if index in range(len(ranks)) and ranks[index] in self._dropped:
                raise ConfigError(
                    f"{role_name(role)} {index!r} is not in the group {self._name!r} since "
                    "shrink(): it may have been lost, or have left. Choose one of group.members."
                )
            raise ConfigError(
                f"{role_name(role)} {index!r} is not in the group {self._name!r}. The job has "
                f"{self._plan.summary()}; choose a member, or a group that holds it."
                + self._how_to_get(role_name(role))
            )
        return self._members.index(ranks[index])

    def barrier(self, timeout: float | None = None, name: str | None = None) -> None:
        """Return once every member has called."""
        comm = self._comm or self._join("barrier")
        call = comm.call if name is None else partial(named.call, comm, name)
        call("barrier", timeout, barrier.bind)

    @typed_as(lambda: GroupCalls.all_reduce)
    def all_reduce(
        self,
        x: Any,
        op: Op = "sum",
        out: Any = None,
        weight: float | None = None,
        timeout: float | None = None,
        *,
        name: str | None = None,
    ) -> Any:
        """Combine the members' numbers, lists, arrays or tensors as NumPy would their stack.

        ``op`` is sum, prod, min, max, mean, any or all; minloc or maxloc, which give ``(values,
        ranks)``; or a function of two values of any kind, which is applied in rank order.
        ``weight`` makes a mean weighted. ``out`` receives the result and fixes its dtype; it may
        be ``x``.
        """
        comm = self._comm or self._join("all_reduce")
        call = comm.call if name is None else partial(named.call, comm, name)
        return call("all_reduce", timeout, all_reduce.bind, x, out, op, weight)

    @typed_as(lambda: GroupCalls.all_reduce_many)
    def all_reduce_many(
        self,
        xs: Any,
        op: Op = "sum",
        out: Any = None,
        weight: float | None = None,
        timeout: float | None = None,
        *,
        name: str | None = None,
    ) -> Any:
        """``all_reduce`` each entry of nested lists or dicts, in few rounds. ``out`` may be ``xs``.

        An entry that is None on all members stays None. On only some, it is zero in a sum or mean.
        """
        comm = self._comm or self._join("all_reduce_many")
        call = comm.call if name is None else partial(named.call, comm, name)
        return call("all_reduce_many", timeout, all_reduce_many.bind, xs, out, op, weight)

    @typed_as(lambda: GroupCalls.reduce)
    def reduce(
        self,
        x: Any,
        op: Op = "sum",
        root: int = 0,
        out: Any = None,
        timeout: float | None = None,
        *,
        name: str | None = None,
    ) -> Any:
        """As ``all_reduce``, but only ``root`` gets the result; the others get None."""
        comm = self._comm or self._join("reduce")
        call = comm.call if name is None else partial(named.call, comm, name)
        return call("reduce", timeout, reduce.bind, x, self._at(root, out), op, root)

    @typed_as(lambda: GroupCalls.reduce_scatter)
    def reduce_scatter(
        self,
        x: Any,
        op: Op = "sum",
        out: Any = None,
        timeout: float | None = None,
        *,
        name: str | None = None,
    ) -> Any:
        """This member's rows of the ``all_reduce``, cut as by ``np.array_split``."""
        comm = self._comm or self._join("reduce_scatter")
        call = comm.call if name is None else partial(named.call, comm, name)
        return call("reduce_scatter", timeout, reduce_scatter.bind, x, out, op)

    @typed_as(lambda: GroupCalls.scan)
    def scan(
        self,
        x: Any,
        op: Op = "sum",
        exclusive: bool = False,
        out: Any = None,
        timeout: float | None = None,
        *,
        name: str | None = None,
    ) -> Any:
        """As ``all_reduce``, over the members up to this one, or before it if ``exclusive``.

        The first member's exclusive result is the op's identity, or None if the op is a function.
        """
        comm = self._comm or self._join("scan")
        call = comm.call if name is None else partial(named.call, comm, name)
        return call("scan", timeout, scan.bind, x, out, op, exclusive)

    @typed_as(lambda: GroupCalls.all_gather)
    def all_gather(
        self, x: Any, out: Any = None, timeout: float | None = None, *, name: str | None = None
    ) -> Any:
        """A list of every member's array or picklable object.

        With ``out``, equal arrays are stacked or joined in it, and it is returned.
        """
        comm = self._comm or self._join("all_gather")
        call = comm.call if name is None else partial(named.call, comm, name)
        return call("all_gather", timeout, all_gather.bind, x, out)

    @typed_as(lambda: GroupCalls.broadcast)
    def broadcast(
        self,
        x: Any = None,
        root: int = 0,
        out: Any = None,
        timeout: float | None = None,
        *,
        name: str | None = None,
    ) -> Any:
        """A copy of the root's ``x``. The others' ``x`` is ignored."""
        comm = self._comm or self._join("broadcast")
        call = comm.call if name is None else partial(named.call, comm, name)
        return call("broadcast", timeout, broadcast.bind, self._sent_by(root, x), out, root)

    @typed_as(lambda: GroupCalls.gather)
    def gather(
        self,
        x: Any,
        root: int = 0,
        timeout: float | None = None,
        *,
        out: Any = None,
        name: str | None = None,
    ) -> Any:
        """As ``all_gather``, but only ``root`` gets the result; the others get None."""
        comm = self._comm or self._join("gather")
        call = comm.call if name is None else partial(named.call, comm, name)
        return call("gather", timeout, gather.bind, x, self._at(root, out), root)

    @typed_as(lambda: GroupCalls.scatter)
    def scatter(
        self,
        x: Any = None,
        root: int = 0,
        timeout: float | None = None,
        *,
        out: Any = None,
        name: str | None = None,
    ) -> Any:
        """This member's item of the root's list, or its rows of the root's array."""
        comm = self._comm or self._join("scatter")
        call = comm.call if name is None else partial(named.call, comm, name)
        return call("scatter", timeout, scatter.bind, self._sent_by(root, x), out, root)

    @typed_as(lambda: GroupCalls.all_to_all)
    def all_to_all(
        self, x: Any, timeout: float | None = None, *, out: Any = None, name: str | None = None
    ) -> Any:
        """Every member scatters ``x``. Returns a list of what each one sent to this member.

        With ``out``, equal arrays are stacked or joined in it, and it is returned.
        """
        comm = self._comm or self._join("all_to_all")
        call = comm.call if name is None else partial(named.call, comm, name)
        return call("all_to_all", timeout, all_to_all.bind, x, out)

    def empty(
        self, shape: int | Sequence[int], dtype: "DTypeLike" = float, timeout: float | None = None
    ) -> "NDArray[Any]":
        """As ``np.empty``, but in memory that the other members can reach. A collective.

        Collectives on such arrays, or on contiguous slices of them, read and write them where they
        are. If the members do not all share a host's memory, the array is an ordinary one.
        """
        comm = self._comm or self._join("empty")
        array: NDArray[Any] = comm.call("empty", timeout, empty.bind, shape, dtype)
        return array

    def send(self, x: Any, dest: int, tag: int | str = 0, timeout: float | None = None) -> None:
        """Send an array or picklable object. Past 64 KiB this waits for ``dest`` to receive."""
        if self._comm is None:
            self._join("send")
        self._sender.send(x, dest, tag, timeout)

    def isend(self, x: Any, dest: int, tag: int | str = 0) -> SendRequest:
        """Start sending a copy of ``x``, and return at once."""
        self._join("isend")
        return self._sender.isend(x, dest, tag)

    def recv(
        self, source: int, tag: int | str = 0, timeout: float | None = None, *, out: Any = None
    ) -> Any:
        """The next value that ``source`` sent with ``tag``. An exception loses no message."""
        comm = self._comm or self._join("recv")
        if type(source) is not int:  # a whole number is checked once, when it is prepared
            source = check_rank("source", source, comm.size)
        return self._receiver.receive(source, tag, timeout, out)[0]

    def irecv(self, source: int, tag: int | str = 0, *, out: Any = None) -> Request[Any]:
        """Start a ``recv``. Its ``wait`` fills ``out``. If it is dropped, it takes no message."""
        self._join("irecv")
        return self._receiver.irecv(source, tag, out)

    def recv_any(
        self,
        tag: int | str = 0,
        timeout: float | None = None,
        *,
        out: Any = None,
        sources: Iterable[int] | None = None,
    ) -> tuple[Any, int]:
        """``(value, source)`` from any member. PeerError once all the others have left.

        With ``sources``: only from those, and PeerError once one has left with nothing to give.
        """
        self._join("recv_any")
        chosen = None if sources is None else self._receiver.checked_sources(sources)
        return self._receiver.receive(chosen, tag, timeout, out)

    def sendrecv(
        self,
        x: Any,
        dest: int | None,
        source: int | None,
        tag: int | str = 0,
        out: Any = None,
        timeout: float | None = None,
    ) -> Any:
        """Send ``x`` and receive a value at the same time, so that a ring cannot deadlock.

        None for a peer skips that half; with no source the result is None. ``out`` may be ``x``.
        """
        comm = self._comm or self._join("sendrecv")
        if source is None:
            return None if dest is None else self.send(x, dest, tag, timeout)
        if dest is None:
            return staging.received_like(x, self.recv(source, tag, timeout, out=out), out)
        # Nothing is sent if the receiving half is unusable.
        source, target = check_rank("source", source, comm.size), self._receiver.target("recv", out)
        self._peers.time_limit(timeout)
        receive = partial(self._receiver.receive, source, tag, timeout, out)
        value = self._sender.send_while(receive, x, dest, tag, target[0])[0]
        return staging.received_like(x, value, out)

    def probe(self, source: int | None = None, tag: int | str = 0) -> Probed | None:
        """The ``source`` and ``nbytes`` of the next message to receive, or None. Never waits."""
        if self._comm is None:
            self._join("probe")
        return self._receiver.probe(source, tag)

    def split(
        self,
        color: Hashable,
        key: Any = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> "Group | None":
        """A group of the members that pass an equal ``color``, ordered by ``key``, then rank.

        Those that pass None get None. Close the group when it is no longer needed.
        """
        comm, started = self._join("split"), time.monotonic()
        ranks = comm.call("split", timeout, split.bind, color, key)
        if not ranks:
            return None
        group = self._subgroup(
            name or f"{self._name}[{color!r}]",
            f"{comm.group.entered}.{ranks[0]}",
            [self._members[rank] for rank in ranks],
        )
        time_left = started + comm.context.time_limit(timeout) - time.monotonic()
        group._join("split").open("split", max(0.0, time_left))
        return group

    def shrink(self, timeout: float | None = None) -> "Group":
        """A new group of the members that have not left or been lost, in the same order.

        Each of them must call this, and all get the same group, even if more are lost meanwhile.
        It may hold one that was lost just now; its first call then raises ``PeerError``.
        """
        comm = self._join("shrink")
        members = shrink.survivors(comm, timeout)
        group = self._subgroup(self._name, f"s{comm.group.shrinks}", members)
        group._dropped = self._dropped | (set(self._members) - set(members))
        group._join("shrink")
        comm.group.shrinks += 1  # last, so that after an interrupt the same call gives this again
        return group

    def _subgroup(self, name: str, suffix: str, members: Sequence[int]) -> "Group":
        key = f"{self._key}/{suffix}"
        group = Group(name, key, members, self._plan, self._world_rank, self._connect)
        self._splits = [*filter(Group._is_needed, self._splits), group]
        return group

    def shard(self, items: Any, remainder: Literal["spread", "drop", "pad"] = "spread") -> Any:
        """This member's contiguous share of a sequence. Does not communicate.

        "spread" gives the first members one more item. "drop" leaves the last items out, and
        "pad" repeats the first, so that all shares are equal.
        """
        if self._rank is None:
            raise self._not_member("shard")
        return shard.shard(items, remainder, self.size, self._rank)

    def close(self) -> None:
        """Free the group's memory and communicator. Waits for nobody; later calls are refused."""
        if self.is_member and not self._is_closed and self._is_connected():
            self._join("close").leave()
        self._release()

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, error: object = None, *_: object) -> None:
        try:
            if self._comm and error is None:  # the peers may need this member's pending calls
                self._comm.take_turn(None)
        finally:
            self.close()

    def __repr__(self) -> str:
        return f"<Group {self._name!r} of {self.size}>"

    def _join(self, call: str) -> Communicator:
        if self._comm is None:
            if self._rank is None:
                raise self._not_member(call)
            if self._is_closed:
                raise RoleMakerError(f"{self._name}.{call} is refused: the group is closed.")
            context = self._connect()
            with self._joining:
                if self._comm is None:
                    state = context.membership.group(self._key)
                    state.name, state.members = self._name, self._members
                    comm = Communicator(context, state)
                    self._peers = PointToPoint(comm)
                    credits = Credits(self._peers)
                    self._sender = Sender(comm, self._peers, credits)
                    self._receiver = Receiver(comm, self._peers, credits)
                    self._comm = comm
        return self._comm

    def _at(self, root: int, argument: Any) -> Any:
        """An argument that only the root uses. Elsewhere even viewing a tensor would pin it."""
        return None if type(root) is int and root != self._rank else argument

    def _sent_by(self, root: int, x: Any) -> Any:
        """As ``_at``, but a GPU array that is not sent still shows where the result belongs."""
        if x is None or type(root) is not int or root == self._rank:
            return x
        return None if type(x) in staging.MOVED_AS_THEY_ARE else staging.unsent(x)

    def _is_needed(self) -> bool:
        return not self._is_closed or any(map(Group._is_needed, self._splits))

    def _release(self) -> None:
        self._is_closed = True
        if self._comm:
            self._comm.close()

    def _not_member(self, call: str) -> NotMemberError:
        return NotMemberError(
            f"{Roster((), self._plan).name(self._world_rank)} used {self._name}.{call}, but is "
            "not in that group. Guard the call with "
            "'if group.is_member:', or use a group that holds this process, such as world."
        )


# For the rest of the package. As methods, these would become public.


def make_users_comm(group: Group) -> None:
    """While connecting, so that ``group.comm`` need not be a collective."""
    group._join("connect").make_users_comm()


def context_of(group: Group) -> Context:
    return group._connect()


def point_to_point(group: Group, call: str) -> PointToPoint:
    group._join(call)
    return group._peers


def release_with_splits(group: Group) -> None:
    """Free it without telling anyone, since the whole role maker has left."""
    group._release()
    for each in group._splits:
        release_with_splits(each)
