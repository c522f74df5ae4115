"""The one way to name processes in messages."""

import os
import socket
from collections.abc import Iterable, Mapping, Sequence

from rolemaker._util.wording import MOST_LISTED, folded, listed, plural, table
from rolemaker.roles.plan import Plan


class Roster:
    """The hosts and the roles of a job's ranks, as far as each is known yet."""

    def __init__(self, hosts: Sequence[str], plan: Plan | None = None) -> None:
        self.hosts, self.plan = hosts, plan

    def name(self, *ranks: int) -> str:
        """``worker 2 (rank 5, host a)``, or ``workers 0-61 (ranks 2-63; hosts a, b)``."""
        numbers = f"{plural('rank', len(ranks))} {folded(ranks)}"
        if not self.hosts:
            return f"{self.roles(ranks)} ({numbers})" if self.plan else numbers
        hosts = list(dict.fromkeys(self.hosts[rank] for rank in sorted(ranks)))
        where = f"{plural('host', len(hosts))} {listed(hosts)}"
        if self.plan is None:
            return f"{numbers} ({where})"
        return f"{self.roles(ranks)} ({numbers}{',' if len(ranks) == 1 else ';'} {where})"

    def roles(self, ranks: Iterable[int]) -> str:
        """``server 0 and workers 1-3``."""
        by_role: dict[str, list[int]] = {}
        for rank in sorted(ranks):
            if self.plan is None:
                by_role.setdefault("rank", []).append(rank)
            else:
                by_role.setdefault(self.plan.roles[rank], []).append(self.plan.role_rank(rank))
        return " and ".join(
            f"{plural(role, len(indexes))} {folded(indexes)}" for role, indexes in by_role.items()
        )

    def table(self, facts: Mapping[int, str], is_brief: bool = False) -> str:
        """One row for each distinct fact, with the ranks it holds for; the rarest first.

        A brief table leaves out world ranks and hosts.
        """

        def name(ranks: Sequence[int]) -> str:
            return self.roles(ranks) if is_brief else self.name(*ranks)

        by_fact: dict[str, list[int]] = {}
        for rank in sorted(facts):
            by_fact.setdefault(facts[rank], []).append(rank)
        ordered = sorted(by_fact.items(), key=lambda item: len(item[1]))
        rows = [(name(ranks), fact) for fact, ranks in ordered[:MOST_LISTED]]
        if others := [rank for _, ranks in ordered[MOST_LISTED:] for rank in ranks]:
            rows.append((name(others), "(not shown)"))
        return table(rows)


def this_process(host: str | None = None) -> str:
    """A name for this process in messages, while it has no rank yet."""
    return f"pid {os.getpid()} on {host or socket.gethostname()}"
