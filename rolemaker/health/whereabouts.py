"""The wording of ``rolemaker status``: where each process of a job is."""

import textwrap
from collections.abc import Mapping

from rolemaker._util.wording import MOST_LISTED
from rolemaker.health import reports
from rolemaker.health.status import Snapshot, Status, WaitStatus, absentees, culprits
from rolemaker.roles.roster import Roster

# A busy process tends to answer just as it enters a call, so a wait this young shows nothing.
_BRIEF_WAIT = 0.15


def describe(roster: Roster, snapshot: Snapshot, unheard: Mapping[int, str]) -> str:
    """``unheard`` says what is known of the processes that gave no answer."""
    waits = _describe_waits(roster, snapshot)

    def place(status: Status) -> str:
        text = "runs" + (f" at {status.line}" if status.line else "")
        if lasting := [each for each in status.waits if each.waited > _BRIEF_WAIT]:
            waiting = "waits " + "; ".join(
                f"in {each.label} at {each.line} {waits[each.subject]}" for each in lasting
            )
            text = waiting if status.is_main_waiting else f"{text}; a thread {waiting}"
        return text + (f", in span {status.span!r}" if status.span else "")

    shares = {rank: f"{round(each.waiting_share, 1):.0%}" for rank, each in snapshot.items()}
    return (
        roster.table({**unheard, **{rank: place(status) for rank, status in snapshot.items()}})
        + reports.last_calls(roster, {rank: status.history for rank, status in snapshot.items()})
        + (f"\nTime spent waiting so far:\n{roster.table(shares, is_brief=True)}" if shares else "")
        + _stacks(roster, snapshot)
    )


def _describe_waits(roster: Roster, snapshot: Snapshot) -> dict[object, str]:
    """By what is waited for: whom that needs, and for how long the first has waited."""
    longest: dict[object, tuple[int, WaitStatus]] = {}
    for rank, status in snapshot.items():
        for wait in status.waits:
            if wait.subject not in longest or wait.waited > longest[wait.subject][1].waited:
                longest[wait.subject] = rank, wait
    texts = {}
    for subject, (rank, wait) in longest.items():
        awaited = culprits(rank, wait, snapshot) or set(absentees(wait, snapshot)) - {rank}
        texts[subject] = f"for {roster.roles(awaited) or 'its data'} ({wait.waited:.1f} s)"
    return texts


def _stacks(roster: Roster, snapshot: Snapshot) -> str:
    """Each distinct set of stacks once; the rarest first."""
    by_stacks: dict[str, list[int]] = {}
    for rank, status in sorted(snapshot.items()):
        if status.stacks:
            by_stacks.setdefault(status.stacks, []).append(rank)
    rarest = sorted(by_stacks.items(), key=lambda item: len(item[1]))[:MOST_LISTED]
    return "".join(f"\n{roster.name(*at)}\n{textwrap.indent(text, '  ')}" for text, at in rarest)
