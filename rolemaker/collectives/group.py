"""A set of processes, and the calls that they make together."""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from rolemaker.collectives import buffers, fusion, movement, reductions, subsets, transport
from rolemaker.collectives.communicator import Communicator
from rolemaker.collectives.messages import Messages, SendRequest
from rolemaker.collectives.signatures import signature
from rolemaker.errors import ConfigError, NotMemberError, RoleMakerError
from rolemaker.roles.plan import Plan, role_name
from rolemaker.roles.roster import Roster
from rolemaker.runtime import finalize
from rolemaker.runtime.context import Context

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_BARRIER = signature("barrier")


class Group:
    """Some of a job's processes, in order. Get one from a role maker or from ``split``.

    Every member must make the same collective calls in the same order. Roots and peers are ranks
    in the group. ``timeout`` is in seconds: None inherits the job's, ``math.inf`` means never.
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
    ) -> None:
        self._name, self._key = name, key
        self._members = tuple(members)
        self._plan, self._world_rank = plan, world_rank
        self._rank = self._members.index(world_rank) if world_rank in self._members else None
        self._connect, self._is_connected = connect, is_connected
        self._rounds: Communicator | None = None
        self._messages: Messages
        self._splits: list[Group] = []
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
        if self._rounds and self._rounds.is_open:
            return self._rounds.transport.name
        return transport.path_name(
            transport.by_host(context, self._members, context.has_shared_memory)
        )

    @property
    def comm(self) -> "Intracomm":
        """An mpi4py communicator for the user's own calls, valid until the group closes.

        On a group of several roles that has made no collective yet, all members must read it.
        """
        rounds = self._rounds or self._join("comm")
        rounds.check_usable("comm", needs_everyone=False)
        if rounds.comm is None:
            rounds.open("comm", None)
        if rounds.comm is None:
            rounds.comm = finalize.lone_comm(rounds.context.settings)
        rounds.context.watch.drives_users_mpi = True
        return rounds.comm

    def rank_of(self, role: str | int, index: int = 0) -> int:
        """The rank in this group of, say, ``("server", 1)``."""
        ranks = self._plan.ranks(role)
        if index not in range(len(ranks)) or ranks[index] not in self._members:
            raise ConfigError(
                f"{role_name(role)} {index!r} is not in the group {self._name!r}. The job has "
                f"{self._plan.summary()}; choose a member, or a group that holds it."
            )
        return self._members.index(ranks[index])

    def barrier(self, timeout: float | None = None) -> None:
        """Return once every member has called."""
        rounds = self._rounds or self._join("barrier")
        with rounds.call("barrier", timeout) as wait:
            rounds.agree(wait, _BARRIER)

    def all_reduce(
        self,
        x: Any,
        op: str = "sum",
        out: Any = None,
        weight: float | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Combine the members' numbers, lists, arrays or CPU tensors as NumPy would their stack.

        ``op`` is sum, prod, min, max, mean, any or all. ``weight`` makes a mean weighted. ``out``
        receives the result and fixes its dtype; it may be ``x``.
        """
        rounds = self._rounds or self._join("all_reduce")
        return reductions.all_reduce(rounds, timeout, x, op, out, weight)

    def all_reduce_many(
        self,
        xs: Any,
        op: str = "sum",
        out: Any = None,
        weight: float | None = None,
        timeout: float | None = None,
    ) -> Any:
        """``all_reduce`` each array of a list or dict, in few rounds. ``out`` may be ``xs``."""
        rounds = self._rounds or self._join("all_reduce_many")
        return fusion.reduce_many(rounds, timeout, xs, op, out, weight)

    def reduce(
        self, x: Any, op: str = "sum", root: int = 0, out: Any = None, timeout: float | None = None
    ) -> Any:
        """As ``all_reduce``, but only ``root`` gets the result; the others get None."""
        rounds = self._rounds or self._join("reduce")
        return reductions.reduce(rounds, "reduce", timeout, x, op, out, root=root)

    def reduce_scatter(
        self, x: Any, op: str = "sum", out: Any = None, timeout: float | None = None
    ) -> Any:
        """This member's rows of the ``all_reduce``, cut as by ``np.array_split``."""
        rounds = self._rounds or self._join("reduce_scatter")
        return reductions.reduce(rounds, "reduce_scatter", timeout, x, op, out)

    def all_gather(self, x: Any, out: Any = None, timeout: float | None = None) -> Any:
        """A list of every member's array or picklable object.

        With ``out``, equal arrays are stacked or joined in it, and it is returned.
        """
        return movement.all_gather(self._rounds or self._join("all_gather"), timeout, x, out)

    def broadcast(
        self, x: Any = None, root: int = 0, out: Any = None, timeout: float | None = None
    ) -> Any:
        """A copy of the root's ``x``. The others' ``x`` is ignored."""
        return movement.broadcast(self._rounds or self._join("broadcast"), timeout, x, root, out)

    def gather(self, x: Any, root: int = 0, timeout: float | None = None) -> list[Any] | None:
        """A list of every member's ``x`` on ``root``, and None on the others."""
        return movement.gather(self._rounds or self._join("gather"), timeout, x, root)

    def scatter(self, x: Any = None, root: int = 0, timeout: float | None = None) -> Any:
        """This member's item of the root's list, or its rows of the root's array."""
        return movement.scatter(self._rounds or self._join("scatter"), timeout, x, root)

    def all_to_all(self, x: Any, timeout: float | None = None) -> list[Any]:
        """Every member scatters ``x``. Returns what each one sent to this member."""
        return movement.all_to_all(self._rounds or self._join("all_to_all"), timeout, x)

    def send(self, x: Any, dest: int, tag: int | str = 0, timeout: float | None = None) -> None:
        """Send an array or picklable object. Past 64 KiB this waits for ``dest`` to receive."""
        (self._rounds or self._join("send")).time_limit(timeout)
        self._messages.send(x, dest, tag, is_waited=True).wait(timeout)

    def isend(self, x: Any, dest: int, tag: int | str = 0) -> SendRequest:
        """Start sending a copy of ``x``, and return at once."""
        self._join("isend")
        return self._messages.send(x, dest, tag, is_waited=False)

    def recv(self, source: int, tag: int | str = 0, timeout: float | None = None) -> Any:
        """The next value that ``source`` sent with ``tag``. A timeout loses no message."""
        self._join("recv")
        source = buffers.check_rank("source", source, self.size)
        return self._messages.receive(source, tag, timeout)[0]

    def recv_any(self, tag: int | str = 0, timeout: float | None = None) -> tuple[Any, int]:
        """``(value, source)`` from any member. PeerError once all the others have left."""
        self._join("recv_any")
        return self._messages.receive(None, tag, timeout)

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
        rounds = self._rounds or self._join("split")
        started = time.monotonic()
        ranks = subsets.same_color(rounds, timeout, color, key)
        if not ranks:
            return None
        group = Group(
            name or f"{self._name}[{color!r}]",
            f"{self._key}/{rounds.channel.entered}.{ranks[0]}",
            [self._members[rank] for rank in ranks],
            self._plan,
            self._world_rank,
            self._connect,
        )
        self._splits = [*(split for split in self._splits if split._is_needed), group]
        group._join("split").open(
            "split", max(0.0, started + rounds.time_limit(timeout) - time.monotonic())
        )
        return group

    def shard(self, items: Any, remainder: Literal["spread", "drop", "pad"] = "spread") -> Any:
        """This member's contiguous share of a sequence. Does not communicate.

        "spread" gives the first members one more item. "drop" leaves the last items out, and
        "pad" repeats the first, so that all shares are equal.
        """
        if self._rank is None:
            raise self._not_member("shard")
        return subsets.shard(items, remainder, self.size, self._rank)

    def close(self) -> None:
        """Free the group's memory and communicator. Waits for nobody; later calls are refused."""
        if self.is_member and not self._is_closed and self._is_connected():
            rounds = self._join("close")
            if not rounds.context.refusal:
                rounds.context.peers.leave(rounds.channel, "closed the group")
        self._release()

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Group {self._name!r} of {self.size}>"

    def _join(self, call: str) -> Communicator:
        if self._rounds is None:
            if self._rank is None:
                raise self._not_member(call)
            if self._is_closed:
                raise RoleMakerError(f"{self._name}.{call} is refused: the group is closed.")
            context = self._connect()
            with self._joining:
                if self._rounds is None:
                    channel = context.peers.channel(self._key)
                    channel.name, channel.members = self._name, self._members
                    rounds = Communicator(context, channel)
                    self._messages, self._rounds = Messages(rounds), rounds
        return self._rounds

    @property
    def _is_needed(self) -> bool:
        return not self._is_closed or any(split._is_needed for split in self._splits)

    def _release(self, with_splits: bool = False) -> None:
        self._is_closed = True
        if self._rounds:
            self._rounds.close()
        for split in self._splits if with_splits else ():
            split._release(with_splits)

    def _not_member(self, call: str) -> NotMemberError:
        return NotMemberError(
            f"{Roster((), self._plan).name(self._world_rank)} used {self._name}.{call}, but is "
            "not in that group. Guard the call with "
            "'if group.is_member:', or use a group that holds this process, such as world."
        )
