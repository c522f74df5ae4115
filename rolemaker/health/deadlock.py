"""Deciding, from two snapshots of the processes' status, which of them can never go on."""

from rolemaker.health.status import Snapshot, Status, WaitStatus


def stuck(snapshot: Snapshot) -> set[int]:
    """The largest set of processes in which every wait needs one of the set to move first."""
    ranks = {rank for rank, status in snapshot.items() if status.is_all_waiting}
    while True:
        verdicts: dict[object, bool] = {}  # the members of one collective share a verdict
        freed = set()
        for rank in ranks:
            for wait in snapshot[rank].waits:
                case = (wait.subject, wait.may_end_alone, None if wait.number else rank)
                if case not in verdicts:
                    verdicts[case] = _can_end(rank, wait, ranks, snapshot)
                if verdicts[case]:
                    freed.add(rank)
        if not freed:
            return ranks
        ranks -= freed


def stuck_in_both(first: Snapshot, second: Snapshot) -> set[int]:
    """The processes that are certainly stuck. ``second`` must be asked for after ``first`` came.

    Answers arrive at different times, so one snapshot may show a state that never existed.
    Processes that did not change between two snapshots were all in that state at the moment in
    between.
    """
    unchanged = {
        rank: status
        for rank, status in second.items()
        if rank in first and _position(first[rank]) == _position(status)
    }
    return stuck(unchanged)


def by_main_threads(snapshot: Snapshot) -> Snapshot:
    """The snapshot as it would be if only each process's main thread could act."""
    return {
        rank: status._replace(is_all_waiting=status.is_main_waiting)
        for rank, status in snapshot.items()
    }


def _position(status: Status) -> object:
    waits = sorted(wait.started for wait in status.waits)
    return waits, status.is_all_waiting, status.entered, status.sent, status.received


def _can_end(rank: int, wait: WaitStatus, stuck: set[int], snapshot: Snapshot) -> bool:
    if wait.may_end_alone:
        return True
    if wait.number:  # a collective needs every member to enter it
        return all(
            peer not in stuck
            or snapshot[peer].has_entered(wait.key, wait.number)
            or wait.key in snapshot[peer].queued  # its background thread is about to enter
            for peer in wait.peers
        )
    return any(  # a receive needs one message, which may be on its way
        peer not in stuck
        or snapshot[peer].sent.get(rank, 0) != snapshot[rank].received.get(peer, 0)
        for peer in wait.peers
    )
