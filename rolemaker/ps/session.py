"""Who takes part in one ``serve``, and the addresses of its letters."""

import weakref
from typing import Any

from rolemaker.collectives.group import Group
from rolemaker.health.state import Work
from rolemaker.makers.base import GroupSpec, RoleMakerBase
from rolemaker.roles.plan import Role

NAP = 0.007  # between looks for letters from other hosts, which ring no bell

# Each process counts its sessions on a group, so the numbers match with no communication.
_counts: "weakref.WeakKeyDictionary[Group, int]" = weakref.WeakKeyDictionary()


class Session:
    def __init__(self, job: RoleMakerBase, group: GroupSpec, call: str) -> None:
        chosen = job._chosen(group)
        self.rounds = chosen._join(call)
        self.rounds.check_usable(call, needs_everyone=False)
        self.context, self.channel = self.rounds.context, self.rounds.channel
        self.servers = [rank for rank in chosen.members if job.plan.roles[rank] == Role.SERVER]
        self.clients = [rank for rank in chosen.members if job.plan.roles[rank] != Role.SERVER]
        self._group = chosen

    def gather_among_servers(self, item: object, timeout: float) -> list[Any]:
        """Each server's ``item``. The clients take no part, so this is no call on the group."""
        address, items = self._among_servers, []
        for server in self.servers:
            self.context.mailbox.post(server, address, item)
        wait = Work(self.channel, "ps.serve", timeout)
        wait.address, wait.advice = address, "Each server of the group must call ps.serve."
        for server in self.servers:
            wait.peers = (server,)
            items.append(self.context.next_letter(wait, address, wait.peers, NAP)[1])
        return items

    def begin(self) -> None:
        """Take the group's next session number."""
        number = _counts[self._group] = _counts.get(self._group, 0) + 1
        self.requests, self.receipts, self.replies, self._among_servers = (
            (self.channel.key, "ps", number, kind)
            for kind in ("request", "receipt", "reply", "servers")
        )
        self.tag = self.context.mailbox.new_tag(
            lasting=True
        )  # for the arrays that this process sends

    def cancel(self) -> None:
        """Give the number back, so that a call with better arguments meets the same clients."""
        _counts[self._group] -= 1
