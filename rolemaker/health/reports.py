"""The wording of every report about a wait."""

from collections.abc import Collection, Mapping

from rolemaker.errors import PeerError, StallError
from rolemaker.health.state import Departure, Status, WaitStatus, Work
from rolemaker.roles.roster import Roster

_MORE_TIME = "If they are only slow, raise timeout= (or ROLEMAKER_TIMEOUT)."


def warn(message: str) -> None:
    import logging  # slow to import, and most jobs never warn

    logging.getLogger("rolemaker").warning("rolemaker: %s", message)


def timed_out(
    roster: Roster, wait: Work, missing: Collection[int], look: Mapping[int, Status]
) -> StallError:
    head = f"{_call(wait)} timed out after {wait.timeout:g} s"
    if not missing:
        return StallError(
            f"{head}. Every member came, but the data did not get through in time. "
            "Raise timeout=, or check the network. This group cannot be used again."
        )
    return StallError(
        f"{head}, waiting for\n{_last_seen(roster, missing, look)}\n"
        f"Every member must make this call. {_MORE_TIME} This group cannot be used again.",
        missing,
    )


def message_timed_out(roster: Roster, wait: Work, missing: Collection[int]) -> StallError:
    return StallError(
        f"{wait.label} timed out after {wait.timeout:g} s, waiting for {roster.name(*missing)}. "
        f"{wait.advice} {_MORE_TIME}",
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


def silent(roster: Roster, wait: Work) -> StallError:
    return StallError(
        f"{wait.label} gave up on {roster.name(*wait.peers)}, which has answered nothing for "
        f"{wait.silence_limit:g} s. It is stopped or cut off; if it is only in long C code that "
        "holds the GIL, raise ROLEMAKER_HOST_TIMEOUT.",
        wait.peers,
    )


def departed(roster: Roster, wait: Work, departures: Mapping[int, Departure]) -> PeerError:
    facts = {rank: departure.how for rank, departure in departures.items()}
    fix = "Every member must make this call before it leaves." if wait.number else wait.advice
    return PeerError(f"{_call(wait)} cannot finish:\n{roster.table(facts)}\n{fix}", departures)


def interrupted(roster: Roster, wait: Work, rank: int, cause: BaseException) -> PeerError:
    return PeerError(
        f"{_call(wait)} cannot finish: {roster.name(rank)} was interrupted in it by "
        f"{type(cause).__name__}. This group cannot be used again; go on with another group.",
        [rank],
    )


def deadlock(roster: Roster, stuck: Collection[int], look: Mapping[int, Status]) -> str:
    described: dict[object, str] = {}

    def describe(wait: WaitStatus) -> str:
        case = (wait.subject, wait.label, wait.line)
        if case not in described:
            absent = roster.roles(absentees(wait, look))
            described[case] = f"in {wait.label} at {wait.line}, for {absent}"
        return described[case]

    facts = {rank: "waits " + "; ".join(map(describe, look[rank].waits)) for rank in stuck}
    return (
        f"deadlock: these processes wait for each other\n{roster.table(facts)}\n"
        "Enter groups in the same order on every process. For a receive, let the other side send "
        "first, and with the same tag."
    )


def long_wait(
    roster: Roster, wait: WaitStatus, missing: Collection[int], look: Mapping[int, Status]
) -> str:
    return (
        f"{wait.label} at {wait.line} has waited {wait.waited:.0f} s for\n"
        f"{_last_seen(roster, missing, look)}\n"
        "It goes on waiting. Set timeout= to give up, or ROLEMAKER_WARN_AFTER to hear this later."
    )


def absentees(wait: WaitStatus, look: Mapping[int, Status]) -> list[int]:
    """Whom ``wait`` is waiting for, as far as ``look`` shows."""
    if not wait.number:
        return wait.peers
    return [
        peer
        for peer in wait.peers
        if peer not in look or not look[peer].has_entered(wait.key, wait.number)
    ]


def _call(wait: Work) -> str:
    return f"{wait.label} {wait.position}" if wait.number else wait.label


def _last_seen(roster: Roster, ranks: Collection[int], look: Mapping[int, Status]) -> str:
    def describe(status: Status | None) -> str:
        if status is None:
            return "no answer: stopped, cut off, or in C code that holds the GIL"
        if status.waits:
            return "waiting " + "; ".join(f"in {w.label} at {w.line}" for w in status.waits)
        return f"last seen at {status.line}" if status.line else "running"

    return roster.table({rank: describe(look.get(rank)) for rank in ranks})
