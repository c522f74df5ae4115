"""Judging stragglers and clocks, on records that are made up."""

import math

import numpy as np
import pytest

from rolemaker.profiling import clocks, stragglers
from rolemaker.profiling.call_log import EVENT, TOTAL
from rolemaker.profiling.record import Category, Kind, Record
from rolemaker.profiling.recorder import MOST_KINDS, Recorder
from rolemaker.profiling.sizes import payload_bytes


def record(elapsed, waits):
    """``waits`` has seconds by the members of a group."""
    kinds = [Kind(Category.COLLECTIVE, "group", "barrier", members) for members in waits]
    totals = np.array([(1, 0, seconds, seconds) for seconds in waits.values()], TOTAL)
    events = np.array([(0, elapsed, *[0] * 5)], EVENT)
    return Record(0, elapsed, 0, kinds, totals, events, 0, [], in_calls=sum(waits.values()))


ALL, PAIR = (0, 1, 2, 3), (0, 1)


@pytest.mark.parametrize(
    ("roles", "waits", "named"),
    [
        ("wwww", [{ALL: 2}, {ALL: 2}, {ALL: 0.1}, {ALL: 2}], [2]),
        ("wwww", [{ALL: 0.1}, {ALL: 3}, {ALL: 1}, {ALL: 3}], [0, 2]),
        ("wwww", [{ALL: 2}, {ALL: 2.2}, {ALL: 1.8}, {ALL: 2}], []),
        ("wwww", [{ALL: 0}, {ALL: 0}, {ALL: 5}, {ALL: 0}], []),  # one is merely quick
        ("wwww", [{PAIR: 5}, {PAIR: 5}, {}, {}], []),  # nobody waits for the busy ones
        ("ssww", [{ALL: 9}, {ALL: 9}, {ALL: 0}, {ALL: 0}], []),  # servers are meant to be idle
        ("ssww", [{ALL: 9}, {ALL: 2}, {ALL: 6}, {ALL: 6}], [1]),
        ("cwww", [{ALL: 0}, {ALL: 3}, {ALL: 3}, {ALL: 3}], [0]),
    ],
)
def test_who_is_a_straggler(roles, waits, named):
    names = [{"w": "worker", "s": "server", "c": "chief"}[each] for each in roles]
    records = {rank: record(10, its) for rank, its in enumerate(waits)}
    assert [each.rank for each in stragglers.find(records, names)] == named


def test_on_shared_cores_processor_time_decides():
    def named(waits, own_cpus):
        records = {
            rank: record(10, {ALL: wait})._replace(own_cpu=own_cpu, queued=7)
            for rank, (wait, own_cpu) in enumerate(zip(waits, own_cpus, strict=True))
        }
        return [each.rank for each in stragglers.find(records, ["worker"] * 4)]

    assert named([3, 3, 2.7, 3], [2.5, 2.5, 3, 2.5]) == [2]
    assert named([3, 1.5, 3, 3], [2.5] * 4) == []  # the scheduler's doing
    assert named([3, 1.5, 3, 3], [0.01] * 4) == [1]  # they were asleep, not queued


def test_a_slow_process_that_takes_fewer_tasks_is_found_by_its_spans():
    def farm(*counts):
        task = [Kind(Category.WORK, "span", "task")]
        totals = [np.array([(count, 0, 10, 0)], TOTAL) for count in counts]
        records = [record(10, {})._replace(kinds=task, totals=each) for each in totals]
        return list(stragglers.slow_spans(dict(enumerate(records)), ["worker"] * 3))

    assert farm(100, 25, 100) == [(1, "span 'task'", 0.4, 0.1)]
    assert farm(100, 80, 100) == []


@pytest.mark.parametrize("drift", [0, 50e-6, -50e-6])
def test_an_offset_and_a_drift_are_removed(drift):
    random = np.random.default_rng(0)

    def second_clock(moment):
        return 1234.5 + moment * (1 + drift)

    def rounds(start):
        for moment in start + np.arange(16) * 1e-3:
            early, late = random.uniform(20e-6, 400e-6, (2, 2))
            first, second = zip(moment - early, moment + late, strict=True)
            yield {0: first, 1: tuple(map(second_clock, second))}

    measured = clocks.measure(list(rounds(0)), [0, 1])
    assert abs(measured[1].offset - 1234.5) <= measured[1].error < 300e-6
    corrected = clocks.with_drift(measured, list(rounds(3600)), [0, 1])[1]
    for moment in (0, 1800, 3600):
        assert corrected.aligned(second_clock(moment)) == pytest.approx(moment, abs=300e-6)
    assert (corrected.drift == 0) == (drift == 0)


def test_counting_bytes_bears_any_object():
    class Odd(dict):
        def values(self):
            raise KeyError

    nodes = [{} for _ in range(30)]
    for node in nodes:
        node.update(enumerate(nodes), x=np.zeros(3))
    assert payload_bytes(nodes) == 30 * 24
    assert payload_bytes(Odd(a=[1.0] * 1000, b=type("Huge", (), {"nbytes": math.inf})())) == 8000


def test_the_kinds_are_bounded_and_no_call_goes_uncounted():
    recorder = Recorder()
    for group in range(MOST_KINDS + 100):
        recorder.add(recorder.index(Kind(Category.COLLECTIVE, f"g{group}", "barrier")), 0.0, 1)
    stats = recorder.stats()
    assert len(stats) <= MOST_KINDS
    assert sum(each["count"] for its in stats.values() for each in its.values()) == MOST_KINDS + 100
