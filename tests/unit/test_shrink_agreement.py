"""The agreement behind shrink, on a simulated network, with deaths at any point of it."""

import random
import time

from rolemaker.health.agreement import Agreement
from rolemaker.health.membership import Membership
from rolemaker.transport.messenger import Messenger
from rolemaker.transport.wire import MemoryNetwork


class Rank:
    """A victim dies once it has sent so many packets. The rest of that step is never sent."""

    def __init__(self, wire, packets_left):
        self.rank, self.packets_left, self.answer = wire.rank, packets_left, None
        send = wire.isend

        def send_unless_dead(data, dest, tag):
            self.packets_left -= 1
            return send(data, dest, tag + 1 if self.is_dead else tag)  # a tag that nobody reads

        wire.isend = send_unless_dead
        self.messenger = Messenger(wire, {})
        self.membership = Membership(self.messenger, may_exit_early=True, continues=True)
        self.agreement = Agreement(self.messenger, self.membership)
        self.group = self.membership.group("world")
        self.group.members = tuple(range(wire.size))

    @property
    def is_dead(self):
        return self.packets_left < 0

    def act(self):
        self.messenger.progress()
        if self.answer is None and not self.agreement.advance(self.group) and not self.is_dead:
            self.answer = self.agreement.survivors(self.group)


def simulate(seed):
    """Ranks act, and hear of each death, in a random order."""
    choice = random.Random(seed)
    size = choice.randrange(2, 7)
    victims = choice.sample(range(size), choice.randrange(1, size))
    budgets = {rank: choice.randrange(-1, 2 * size) for rank in victims}
    ranks = [Rank(wire, budgets.get(wire.rank, 10**6)) for wire in MemoryNetwork(size).wires]
    dead_at_first = {rank.rank for rank in ranks if rank.is_dead}
    for _ in range(5000):
        living = [rank for rank in ranks if not rank.is_dead]
        if all(rank.answer for rank in living):
            return ranks, dead_at_first
        rank, other = choice.choice(living), choice.choice(ranks)
        if other.is_dead and other.rank not in rank.membership.departures:
            rank.membership.note_death(other.rank, "died")
        else:
            rank.act()
        if rank.rank in victims and choice.random() < 0.05:
            rank.packets_left = -1
    raise AssertionError(f"seed {seed}: no agreement")


def test_survivors_agree_whoever_dies_and_whenever(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 1000.0)  # or polling would depend on the clock
    with_a_dead_member = 0
    for seed in range(1500):
        ranks, dead_at_first = simulate(seed)
        living = [rank for rank in ranks if not rank.is_dead]
        (answer,) = {rank.answer for rank in living}
        assert list(answer) == sorted(answer), seed
        assert {rank.rank for rank in living} <= set(answer), seed
        assert dead_at_first.isdisjoint(answer), seed
        for rank in living:
            assert rank.membership.failed.keys() >= set(range(len(ranks))) - set(answer), seed
        with_a_dead_member += len(answer) > len(living)
    assert with_a_dead_member > 50  # so deaths did come after decisions too
