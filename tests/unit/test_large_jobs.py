"""The failure detector and shutdown, on the in-memory messenger."""

import math
import re

import pytest
import simulation

from rolemaker import PeerError


@pytest.mark.parametrize("scenario", simulation.SCENARIOS)
def test_control_traffic_grows_no_faster_than_n_log_n(scenario):
    small, large = (scenario(size)[0] / size / math.log2(size) for size in (32, 128))
    assert large < 1.25 * small  # the square would give 2.9 times


def test_a_receive_hears_that_its_distant_source_has_left():
    with simulation.job(64) as job:
        source, receiver = job.ranks[0], job.ranks[21]
        assert receiver.rank not in source.membership.neighbours
        source.leave()
        job.run(0.5)
        receiver.receive(source.rank)
        job.run(0.5)
    assert (type(receiver.error), receiver.error.missing) == (PeerError, [0])


def test_closed_groups_are_forgotten_but_a_late_follower_is_answered():
    with simulation.job(64) as job:
        *closing, late = job.ranks
        for rank in closing:
            rank.membership.leave(rank.group("world"), "closed the group")
        job.run(0.5)
        late.receive(21)
        job.run(0.5)
    assert not any(rank.membership.groups for rank in closing)
    assert re.search(r"rank 21 +closed the group", str(late.error))
