"""Logging each lost process once, where no launcher does it."""

from rolemaker.health import control, reports
from rolemaker.health.membership import Membership
from rolemaker.roles.roster import Roster
from rolemaker.transport.messenger import Messenger


class LossLog:
    """The lowest remaining rank logs a loss, and then tells the others that it is logged.

    If that rank is lost between the two steps, the next one logs the line again.
    """

    def __init__(self, messenger: Messenger, membership: Membership, roster: Roster) -> None:
        self._membership, self._roster = membership, roster
        self._topic = control.Topic(messenger, control.LOSSES, self._handle)
        self._logged: set[int] = set()

    def review(self) -> None:
        """Log any new losses. Call this after a departure, under the messenger's lock."""
        membership = self._membership
        if not (unlogged := membership.failed.keys() - self._logged):
            return
        remaining = set(range(membership.size)) - membership.departures.keys()
        if membership.rank == min(remaining) and not membership.has_left:
            for rank in sorted(unlogged):
                reports.warn(f"lost {self._roster.name(rank)}, which {membership.failed[rank]}.")
                self._logged.add(rank)
            self._topic.tell(remaining - {membership.rank}, unlogged)

    def _handle(self, source: int, ranks: object) -> None:
        assert isinstance(ranks, set)
        self._logged |= ranks
