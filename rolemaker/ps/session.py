"""Who takes part in one ``serve``, and the addresses of its letters."""

import itertools
import weakref
from collections.abc import Iterator

from rolemaker.collectives.group import Group
from rolemaker.makers.base import GroupSpec, RoleMakerBase
from rolemaker.plan import Role

NAP = 0.007  # between looks for letters from other hosts, which ring no bell

# Each process counts its sessions on a group, so the numbers match with no communication.
_counters: "weakref.WeakKeyDictionary[Group, Iterator[int]]" = weakref.WeakKeyDictionary()


class Session:
    def __init__(self, job: RoleMakerBase, group: GroupSpec, call: str) -> None:
        chosen = job._chosen(group)
        self.rounds = chosen._join(call)
        self.rounds.check_usable(call, needs_everyone=False)
        self.link, self.channel = self.rounds.link, self.rounds.channel
        self.servers = [rank for rank in chosen.members if job.plan.roles[rank] == Role.SERVER]
        self.clients = [rank for rank in chosen.members if job.plan.roles[rank] != Role.SERVER]
        self._group = chosen

    def begin(self) -> None:
        """Call once the arguments are known to be good."""
        number = next(_counters.setdefault(self._group, itertools.count()))
        self.requests, self.receipts, self.replies = (
            (self.channel.key, "ps", number, kind) for kind in ("request", "receipt", "reply")
        )
        self.tag = self.link.mailbox.new_tag(lasting=True)  # for the arrays that this process sends
