"""The processes that a job has lost and continued without. All nodes share the list in a store."""

import time
from collections.abc import Callable, Sequence

from rolemaker._util.wording import table
from rolemaker.launch.children import Failure
from rolemaker.roles.plan import Plan, Role
from rolemaker.roles.roster import Roster
from rolemaker.store.base import Store
from rolemaker.store.records import decode, encode


class Losses:
    def __init__(
        self, store: Store, hosts: Sequence[str], roles: Sequence[str], say: Callable[[str], None]
    ) -> None:
        """``hosts`` and ``roles`` are by rank."""
        self._store, self._plan, self._say = store, Plan(roles), say
        self._roster = Roster(hosts, self._plan)

    def absorb(self, failure: Failure) -> Failure | None:
        """Record and log a loss. Returns the job's failure, if it cannot go on.

        A process that vanished with status 0 is listed, but fails no job by itself.
        """
        name, rank = self._roster.name(failure.rank), failure.rank
        if failure.status and self._plan.roles[rank] == Role.SERVER:
            details = failure.report.splitlines()[1:]
            return failure._replace(report="\n".join([f"{name} {failure.loss}", *details]))
        if rank not in self._all():
            self._say(f"lost {name}, which {failure.loss}")
            record = failure._replace(report="")._asdict() | {"time": time.time()}
            self._store.add_item("losses", encode(record))
        lost, workers = self._all(), self._plan.ranks(Role.WORKER)
        statuses = [each.status for each in lost.values() if each.status]
        if not (statuses and lost.keys() >= set(workers or range(self._plan.size))):
            return None
        report = f"no {'worker' if workers else 'process'} is left:\n{self._table(lost)}"
        return Failure(statuses[0], report, failure.is_consequence)

    def summary(self) -> str:
        """The list of lost processes for the launcher's last message, or "" if there are none."""
        lost = self._all()
        return f"the job finished without:\n{self._table(lost)}" if lost else ""

    def _all(self) -> dict[int, Failure]:
        """Each lost rank's failure: causes before consequences, and then the earliest first."""
        kinds = {"status": int, "is_consequence": bool, "rank": int, "loss": str, "time": float}
        records = [decode(item, report=str, **kinds) for item in self._store.items("losses")]
        lost: dict[int, Failure] = {}
        for record in sorted(records, key=lambda each: (each["is_consequence"], each["time"])):
            lost.setdefault(record["rank"], Failure(*(record[name] for name in Failure._fields)))
        return lost

    def _table(self, lost: dict[int, Failure]) -> str:
        by_cause: dict[str, list[int]] = {}
        for rank, failure in lost.items():
            by_cause.setdefault(failure.loss, []).append(rank)
        return table(
            (self._roster.name(*ranks), f"each {cause}" if len(ranks) > 1 else cause)
            for cause, ranks in by_cause.items()
        )
