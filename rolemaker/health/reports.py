"""The wording of every report about a wait."""

from collections.abc import Collection, Mapping

from rolemaker.errors import PeerError, StallError
from rolemaker.health.status import Snapshot, Status, WaitStatus, absentees
from rolemaker.health.work import Departure, Work
from rolemaker.roles.plan import Role
from rolemaker.roles.roster import Roster

_MORE_TIME = "If they are only slow, raise timeout= (or ROLEMAKER_TIMEOUT)."


def warn(message: str) -> None:
    import logging  # slow to import, and most jobs never warn

    logging.getLogger("rolemaker").warning("rolemaker: %s", message)


def timed_out(
    roster: Roster, work: Work, missing: Collection[int], snapshot: Snapshot
) -> StallError:
    head = f"{_call(work)} timed out after {work.timeout:g} s"
    if not missing:
        return StallError(
            f"{head}. Every member came, but the data did not get through in time. "
            "Raise timeout=, or check the network. This group cannot be used again."
        )
    return StallError(
        f"{head}, waiting for\n{_last_seen(roster, missing, snapshot)}\n"
        f"Every member must make this call. {_MORE_TIME} This group cannot be used again."
        + _last_calls_of_absentees(roster, missing, snapshot, work.group.key),
        missing,
    )


def message_timed_out(
    roster: Roster, work: Work, missing: Collection[int], history: str
) -> StallError:
    return StallError(
        f"{work.label} timed out after {work.timeout:g} s, waiting for {roster.name(*missing)}. "
        f"{work.advice} {_MORE_TIME}"
        + (f"\nThe last calls of this process: {history}" if history else ""),
        missing,
    )


def join_timed_out(seconds: float) -> StallError:
    return StallError(
        f"Not every process of the communicator connected within {seconds:g} s. Each must make "
        "the same role maker and connect it. If some are only slow, raise join_timeout."
    )


def ended_before_joining(roster: Roster, ranks: Collection[int]) -> PeerError:
    return PeerError(
        f"A further role maker cannot connect, since {roster.name(*ranks)} ended. Every process "
        "must make each one; to use the job elsewhere, pass on the one that init() returned.",
        ranks,
    )


def silent(roster: Roster, work: Work, ranks: Collection[int]) -> StallError:
    return StallError(
        f"{work.label} gave up on {roster.name(*ranks)}, which has answered nothing for "
        f"{work.silence_limit:g} s. It is stopped or cut off; if it is only in long C code that "
        "holds the GIL, raise ROLEMAKER_HOST_TIMEOUT.",
        ranks,
    )


def broken_link(roster: Roster, work: Work, peers: Collection[int], error: str) -> StallError:
    return StallError(
        f"{work.label} cannot finish: MPI failed in a transfer with {roster.name(*peers)}, though "
        f"no process has died ({error.splitlines()[0]}). Check the network, and restart the job.",
        peers,
    )


def departed(
    roster: Roster, work: Work, departures: Mapping[int, Departure], continues: bool
) -> PeerError:
    facts = {rank: departure.how for rank, departure in departures.items()}
    fix = "Every member must make this call before it leaves." if work.number else work.advice
    lost = {rank for rank, departure in departures.items() if continues and departure.is_failure}
    if roster.plan and not lost.isdisjoint(roster.plan.ranks(Role.SERVER)):
        fix = "A job cannot go on without a server. Restart it."
    elif lost:
        fix = "To go on without it, catch PeerError" + (
            ", and use the group that shrink() returns." if work.number else "."
        )
    return PeerError(f"{_call(work)} cannot finish:\n{roster.table(facts)}\n{fix}", departures)


def interrupted(roster: Roster, work: Work, rank: int, cause: BaseException) -> PeerError:
    why = (
        "closed the group with this call pending. Let it wait for its requests first."
        if work.group.is_closed
        else f"was interrupted in it by {type(cause).__name__}. This group cannot be used again; "
        "go on with another group, such as the one that shrink() returns."
    )
    return PeerError(f"{_call(work)} cannot finish: {roster.name(rank)} {why}", [rank])


def deadlock(roster: Roster, stuck: Collection[int], snapshot: Snapshot) -> str:
    return (
        f"deadlock: these processes wait for each other\n{_waits(roster, stuck, snapshot)}\n"
        "Enter groups in the same order on every process. For a receive, let the other side send "
        "first, and with the same tag."
        + last_calls(roster, {rank: snapshot[rank].history for rank in stuck})
    )


def probable_deadlock(roster: Roster, stuck: Collection[int], snapshot: Snapshot) -> str:
    unsure = [rank for rank in stuck if not snapshot[rank].is_all_waiting]
    return (
        "probable deadlock: these processes wait for each other\n"
        f"{_waits(roster, stuck, snapshot)}\n"
        f"They go on waiting, since another thread of {roster.name(*unsure)} may still act. "
        "If none will, enter groups in the same order on every process, and give each receive a "
        "send." + last_calls(roster, {rank: snapshot[rank].history for rank in stuck})
    )


def _waits(roster: Roster, ranks: Collection[int], snapshot: Snapshot) -> str:
    """A row for each kind of wait, and for those that could have ended one but have left."""
    absent: dict[object, str] = {}

    def describe(rank: int, wait: WaitStatus) -> str:
        case = (wait.subject, None if wait.number else rank)
        if case not in absent:
            others = [peer for peer in absentees(wait, snapshot) if peer != rank]
            absent[case] = roster.roles(others or [rank])
        return f"in {wait.label} at {wait.line}, for {absent[case]}"

    facts: dict[int, str] = {}
    for rank in ranks:
        waits = snapshot[rank].waits
        facts |= {peer: f"has gone: {how}" for wait in waits for peer, how in wait.departed}
    for rank in ranks:
        facts[rank] = "waits " + "; ".join(describe(rank, wait) for wait in snapshot[rank].waits)
    return roster.table(facts)


def long_wait(
    roster: Roster, wait: WaitStatus, missing: Collection[int], snapshot: Snapshot
) -> str:
    return (
        f"{wait.label} at {wait.line} has waited {wait.waited:.0f} s for\n"
        f"{_last_seen(roster, missing, snapshot)}\n"
        "It goes on waiting. Set timeout= to give up, or ROLEMAKER_WARN_AFTER to hear this later."
        + _last_calls_of_absentees(roster, missing, snapshot, wait.key)
    )


def last_calls(roster: Roster, histories: Mapping[int, str]) -> str:
    """Lines to add to a report, which show where the processes went different ways."""
    if not any(histories.values()):
        return ""
    rows = roster.table({rank: each or "none" for rank, each in histories.items()}, is_brief=True)
    return f"\nTheir last calls, oldest first:\n{rows}"


def _last_calls_of_absentees(
    roster: Roster, missing: Collection[int], snapshot: Snapshot, key: str
) -> str:
    """With those of one process that waits on the group ``key``, to compare them with."""
    lines = last_calls(roster, {r: snapshot[r].history or "none" for r in missing if r in snapshot})
    waiting = (
        status.history
        for rank, status in sorted(snapshot.items())
        if rank not in missing and any(wait.key == key for wait in status.waits)
    )
    if history := next(waiting, ""):
        return f"{lines}\nThe last calls of one that waits: {history}"
    return lines if any(snapshot[r].history for r in missing if r in snapshot) else ""


def _call(work: Work) -> str:
    return f"{work.label} {work.position}" if work.number else work.label


def _last_seen(roster: Roster, ranks: Collection[int], snapshot: Snapshot) -> str:
    def describe(status: Status | None) -> str:
        if status is None:
            return "no answer: stopped, cut off, or in C code that holds the GIL"
        if status.waits:
            return "waiting " + "; ".join(f"in {w.label} at {w.line}" for w in status.waits)
        return f"last seen at {status.line}" if status.line else "running"

    return roster.table({rank: describe(snapshot.get(rank)) for rank in ranks})
