"""Who takes part in one ``serve``, and the addresses of its messages."""

import contextlib
import pickle
import weakref
from typing import Any

from rolemaker.collectives.group import point_to_point
from rolemaker.collectives.point_to_point import Category, Kind, PointToPoint
from rolemaker.errors import ConfigError
from rolemaker.makers.base import RoleMakerBase
from rolemaker.makers.maker import GroupSpec, chosen_group
from rolemaker.roles.plan import Role
from rolemaker.transport.message import Message

LONGEST_SLEEP = 0.007  # between polls for messages from other hosts, which ring no bell

# Each process counts its sessions on a group, so the numbers match with no communication.
_counts: "weakref.WeakKeyDictionary[PointToPoint, int]" = weakref.WeakKeyDictionary()
_connected: "weakref.WeakSet[PointToPoint]" = weakref.WeakSet()  # with a client that is open


class Session:
    def __init__(self, job: RoleMakerBase, group: GroupSpec, call: str) -> None:
        self.peers = peers = point_to_point(chosen_group(job, group), call)
        peers.check_usable(call)
        self.servers = [rank for rank in peers.members if job.plan.roles[rank] == Role.SERVER]
        self.clients = [rank for rank in peers.members if job.plan.roles[rank] != Role.SERVER]
        # A client waits for the servers, and through them for the slowest of its own role.
        awaited = [
            rank for rank in peers.members if job.plan.roles[rank] in (job.role, Role.SERVER)
        ]
        self.client_kinds = peers.recorder.indexes(
            lambda call: Kind(Category.MESSAGE, "ps", call, tuple(awaited))
        )
        self.until_disconnected = contextlib.ExitStack()

    def gather_among_servers(self, item: object, timeout: float) -> list[Any]:
        """Each server's ``item``. The clients take no part, so this is no call on the group."""
        peers, taken = self.peers, list[Message]()
        for server in self.servers:
            peers.messenger.post(server, self._among_servers, pickle.dumps(item))
        work = peers.work("ps.serve", timeout)
        work.advice = "Each server of the group must call ps.serve."
        for server in self.servers:
            peers.take_message(self._among_servers, (server,), taken, lambda: work)
        return [pickle.loads(message.header) for message in taken]

    def begin(self) -> None:
        """Take the group's next session number."""
        number = _counts[self.peers] = _counts.get(self.peers, 0) + 1
        self.requests, self.replies, self.stopping, self._among_servers = (
            self.peers.address("ps", number, kind)
            for kind in ("request", "reply", "stop", "servers")
        )

    def connect(self) -> None:
        """``begin``, for a client. Servers take up no second session until the first has ended."""
        if self.peers in _connected:
            raise ConfigError(
                "connect was called while this process has a client open on the same group. "
                "Use that client, which threads may share, or close it first."
            )
        self.begin()
        _connected.add(self.peers)

    def disconnect(self) -> None:
        self.until_disconnected.close()
        _connected.discard(self.peers)

    def cancel(self) -> None:
        """Give the number back, so that a call with better arguments meets the same clients."""
        _counts[self.peers] -= 1
