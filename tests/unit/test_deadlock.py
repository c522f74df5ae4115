from rolemaker.health import deadlock
from rolemaker.health.status import Status, WaitStatus, culprits


def waits_for(*peers, key="world", number=0, timed=False, started=1.0):
    bits = sum(1 << peer for peer in peers)
    return WaitStatus(started, 5.0, key, "call", number, bits, timed, frozenset(), "")


def status(*waits, all_waiting=True, entered=None, sent=None, received=None):
    return Status(waits, all_waiting, entered or {}, sent or {}, received or {}, 0.0, "")


FACING = {0: status(waits_for(1)), 1: status(waits_for(0))}


def test_a_cycle_and_those_behind_it_are_stuck():
    assert deadlock.stuck(FACING | {2: status(waits_for(0)), 3: status(waits_for(0, 4))}) == {
        0,
        1,
        2,
    }


def test_anything_that_could_still_move_frees_the_cycle():
    for free in (
        status(waits_for(0), sent={0: 1}),
        status(waits_for(0, timed=True)),
        status(waits_for(0), all_waiting=False),
        status(waits_for(0), waits_for(2)),
    ):
        assert deadlock.stuck(FACING | {1: free}) == set()


def test_a_collective_that_all_have_entered_is_only_slow():
    inside = status(waits_for(0, 1, number=3), entered={"world": 3})
    assert deadlock.stuck({0: inside, 1: inside}) == set()
    assert deadlock.stuck({0: inside, 1: status(waits_for(0), entered={"world": 3})}) == set()
    assert deadlock.stuck({0: inside, 1: status(waits_for(0), entered={"world": 2})}) == {0, 1}


def test_both_looks_must_show_the_same_waits():
    assert deadlock.stuck_in_both(FACING, FACING) == {0, 1}
    assert deadlock.stuck_in_both(FACING, FACING | {1: status(waits_for(0, started=2.0))}) == set()
    assert deadlock.stuck_in_both({0: FACING[0]}, FACING) == set()


def test_a_member_held_up_in_the_call_before_is_not_blamed():
    wait = waits_for(0, 1, 2, number=5)
    behind = status(waits_for(0, 1, 2, number=4), entered={"world": 4})
    assert culprits(0, wait, {1: behind}) == {2}
    assert culprits(0, wait, {1: behind, 2: behind}) == set()
