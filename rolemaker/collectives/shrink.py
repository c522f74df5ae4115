"""shrink: the members that remain find each other, on a group that may have failed."""

import time

from rolemaker.collectives.communicator import Communicator
from rolemaker.errors import PeerError
from rolemaker.health.work import Work


def survivors(comm: Communicator, timeout: float | None) -> tuple[int, ...]:
    """The survivors' world ranks.

    This is not a numbered call of the group, so it may be retried.
    """
    context, started = comm.context, time.monotonic()
    comm.check_open("shrink")
    work = Work(comm.group, "shrink", context.time_limit(timeout), started=started)
    work.advice = "Every member that remains must call shrink()."
    comm.take_turn(timeout)
    members = context.agree_on_survivors(work)
    if context.rank not in members:
        name = context.roster.name(context.rank)
        raise PeerError(f"{work.label}: the others have given up on {name}. End this process.")
    return members
