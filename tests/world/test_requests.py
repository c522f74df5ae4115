"""What non-blocking calls do when all goes well. Their values: test_against_numpy.py."""

import gc
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rolemaker import ConfigError, MismatchError, Request, StallError, wait_all, wait_any


def neighbours(world):
    return (world.rank + 1) % world.size, (world.rank - 1) % world.size


def until(condition):
    while not (value := condition()):
        time.sleep(0.001)
    return value


def test_a_request_matches_the_blocking_call_of_another_member(world, length):
    x = np.full(length, world.rank + 1.0)
    if world.rank % 2:
        total, ranks = world.all_reduce(x), world.all_gather(world.rank)
    else:
        request = world.iall_reduce(x)
        assert isinstance(request, Request)
        ranks = world.all_gather(world.rank)
        assert request.test()  # since calls finish in order
        total = request.wait()
        assert request.wait() is total
    assert_array_equal(total, np.full(length, world.size * (world.size + 1) / 2))
    assert ranks == list(range(world.size))


def test_a_collective_advances_while_its_caller_makes_no_call(world, length):
    out = np.zeros(length)
    request = world.iall_reduce(np.ones(length), out=out)
    until(lambda: (out == world.size).all())
    assert request.wait() is out


def test_a_dropped_collective_still_takes_part(world, length):
    if world.rank == 0:
        world.iall_reduce(np.ones(length))
    else:
        assert world.all_reduce(np.ones(length))[-1] == world.size
    assert world.all_reduce(1) == world.size


def test_wait_raises_a_mismatch_in_the_words_of_the_blocking_call(world):
    if world.size == 1:
        pytest.skip("needs a peer")
    x, texts = np.ones(3 + (world.rank == 1)), []
    for is_blocking in (True, False):
        with world.split(0, name="fresh") as group:
            request = None if is_blocking else group.iall_reduce(x)
            with pytest.raises(MismatchError) as info:
                request.wait() if request else group.all_reduce(x)
            texts.append(str(info.value).partition("Their last calls")[0])
            assert group.iall_reduce(1).wait() == group.size
    assert texts[0] == texts[1]


@pytest.mark.parametrize("bad", [{"op": "median"}, {"timeout": -1}, {"name": 7}])
def test_one_members_bad_argument_is_raised_by_every_wait(world, bad):
    request = world.iall_reduce(1, **(bad if world.rank == 0 else {}))
    with pytest.raises((ConfigError, MismatchError), match=next(iter(bad))):
        request.wait()
    assert world.all_reduce(1) == world.size


def test_names_must_agree(world):
    assert world.all_reduce(1, name="loss") == world.iall_reduce(1, name="loss").wait()
    for other in ("accuracy", None) if world.size > 1 else ():
        with pytest.raises(MismatchError, match="name='loss'"):
            world.all_reduce(1.0, name=other if world.rank else "loss")
    if world.size > 1:
        with pytest.raises(MismatchError, match="named 'loss'"):
            world.all_reduce(np.ones(1 + world.rank), name="loss")


def test_receives_take_messages_in_the_order_of_posting(world, length):
    after, before = neighbours(world)
    out = np.zeros(length, int)
    requests = [world.irecv(before), world.irecv(before, out=out), world.irecv(before)]
    assert not any(request.test() for request in requests)
    world.barrier()
    for value in range(3):
        world.send(np.full(length, value), after)  # a large one needs the posted receive
    world.isend("last", after)
    assert world.recv(before) == "last"
    assert [request.wait()[-1] for request in reversed(requests)] == [2, 1, 0]
    assert requests[1].wait() is out


@pytest.mark.parametrize("has_come", [False, True])
def test_a_dropped_receive_loses_no_message(world, length, has_come):
    after, before = neighbours(world)
    out = np.full(length, -1)
    requests = [world.irecv(before, out=each) for each in (out, out, None)]
    if not has_come:
        requests.clear()
    world.barrier()
    for value in range(4):
        world.isend(np.full(length, value), after)
    until(lambda: not requests or requests[-1].test())
    while requests:
        requests.pop(len(requests) // 2)
    assert [world.recv(before)[-1] for _ in range(4)] == [0, 1, 2, 3]
    assert (out == -1).all()


def test_a_dropped_receive_hands_its_message_to_the_next_one(world, length):
    after, before = neighbours(world)
    requests = [world.irecv(before) for _ in range(4)]
    for value in range(5):
        world.isend(np.full(length, value), after)
    until(lambda: all(request.test() for request in requests))
    assert requests.pop(1).wait()[-1] == 1
    del requests[0]
    assert [request.wait()[-1] for request in requests] == [0, 2]
    assert [world.recv(before)[-1] for _ in range(2)] == [3, 4]


def test_a_receive_that_another_thread_drops_frees_a_waiting_one(world):
    after, before = neighbours(world)
    held = [world.irecv(before)]
    world.send("hello", after)
    until(held[0].test)
    threading.Timer(0.05, held.clear).start()
    assert world.recv(before, timeout=20) == "hello"


def test_the_loser_of_wait_any_can_be_dropped(world):
    after, before = neighbours(world)
    (timer := threading.Timer(0.2, world.send, ("data", after))).start()
    assert wait_any([world.irecv(before, "control"), world.irecv(before)]) == (1, "data")
    timer.join()
    world.barrier()
    for value in range(2):
        world.send(value, after, "control")
    assert until(lambda: world.probe(before, "control")).source == before
    assert [world.recv(before, "control", 20) for _ in range(2)] == [0, 1]


def test_out_is_filled_once_test_is_true(world, length, caplog):
    after, before = neighbours(world)
    out = np.zeros(length)
    requests = [world.irecv(before, out=out), world.irecv(before, out=np.zeros(length + 1))]
    for _ in range(2):
        world.isend(np.ones(length), after)
    until(lambda: all(request.test() for request in requests))
    assert out.sum() == world.recv(before).sum() == length
    requests.clear()
    gc.collect()
    assert caplog.text.count("Its out was not filled") == 1


def test_a_receive_outlives_a_timeout_and_leaves_a_message_that_does_not_fit(world, length):
    after, before = neighbours(world)
    request = world.irecv(before, out=np.zeros(length + 1))
    with pytest.raises(StallError) as info:
        request.wait(0.01)
    assert info.value.missing == [before]
    world.barrier()
    world.isend(np.ones(length), after)
    with pytest.raises(MismatchError, match="out"):
        request.wait()
    assert world.recv(before).sum() == length


def test_wait_any_gives_the_one_that_is_done(world, length):
    after, before = neighbours(world)
    never = world.irecv(before, "never")
    requests = [never, world.irecv(before), world.isend(np.ones(length), after), world.ibarrier()]
    results = []
    while len(requests) > 1:
        index, result = wait_any(requests)
        assert requests.pop(index) is not never
        results.append(result)
    assert [result.sum() for result in results if result is not None] == [length]
    for wait in (wait_any, wait_all):
        with pytest.raises(StallError, match="never"):
            wait(requests, timeout=0.01)


@pytest.mark.parametrize("bad", [None, [None], [1]])
def test_waiting_for_what_is_no_request(bad):
    for wait in (wait_all, wait_any):
        with pytest.raises(ConfigError, match="irecv"):
            wait(bad)
    assert wait_all(iter([])) == []
    with pytest.raises(ConfigError, match="no request"):
        wait_any([])


def test_sendrecv_shifts_a_ring_in_place_and_a_line_with_open_ends(world, length):
    after, before = neighbours(world)
    x = np.full(length, world.rank)
    assert world.sendrecv(x, after, before, out=x) is x
    assert (x == before).all()
    got = world.sendrecv(x, after or None, before if world.rank else None, tag="line")
    assert (got == (before - 1) % world.size).all() if world.rank else got is None


def test_sendrecv_sends_nothing_if_its_other_half_is_bad(world):
    after, before = neighbours(world)
    for bad in ({"source": world.size}, {"out": "text"}, {"timeout": -1}):
        with pytest.raises((ConfigError, MismatchError)):
            world.sendrecv("bad", **{"dest": after, "source": before} | bad)
    assert world.sendrecv("good", after, before) == "good"


def test_probe_shows_a_message_and_leaves_it(world, length):
    after, before = neighbours(world)
    assert world.probe(tag="probed") is None
    world.barrier()
    world.isend(np.ones(length, "f4"), after, "probed")
    found = until(lambda: world.probe(tag="probed"))
    assert (found.source, found.nbytes) == (before, 4 * length)
    assert (world.probe(before, "probed"), world.probe(before, "other")) == (found, None)
    assert world.recv(found.source, "probed").sum() == length
    assert world.probe(before, "probed") is None
    world.barrier()


def test_recv_any_takes_only_from_its_sources(world):
    world.isend(world.rank, 0, "chosen")
    if world.rank == 0:
        for sources in filter(None, (range(1, world.size, 2), range(0, world.size, 2))):
            got = [world.recv_any("chosen", sources=sources) for _ in sources]
            assert sorted(got) == [(rank, rank) for rank in sources]
    for bad in ([], 0, [world.size]):
        with pytest.raises(ConfigError, match="source"):
            world.recv_any(sources=bad)
    world.barrier()
