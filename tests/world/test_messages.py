import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rolemaker import ConfigError, MismatchError, StallError


def neighbours(world):
    return (world.rank + 1) % world.size, (world.rank - 1) % world.size


def test_messages_keep_their_order_within_a_tag(world):
    after, before = neighbours(world)
    sizes = [1, 3_000_000, 0, 8192, 8193, 2]
    for size in sizes:
        x = np.full(size, world.rank)
        world.isend(x, after, tag=1)
        x[:] = -1
    world.isend({"last": "é" * 100_000}, after, tag="other")
    assert world.recv(before, "other") == {"last": "é" * 100_000}
    for size in sizes:
        assert_array_equal(world.recv(before, 1), np.full(size, before), strict=True)


def test_a_small_array_arrives_whatever_its_strides_or_dtype(world):
    after, before = neighbours(world)
    x = np.arange(12).reshape(3, 4)
    for sent in (x.T, x[::-1, ::2], x.astype(">f4"), x.astype(object), np.array(2.5)):
        world.send(sent, after)
        assert_array_equal(world.recv(before), sent, strict=True)


def test_recv_any_gives_the_source(world):
    if world.rank:
        world.send(np.full(50_000, world.rank), 0)
    else:
        received = [world.recv_any() for _ in range(world.size - 1)]
        assert sorted(source for _, source in received) == list(range(1, world.size))
        assert all((x == source).all() for x, source in received)
    world.barrier()


def test_a_receive_that_times_out_loses_nothing(world):
    after, before = neighbours(world)
    with pytest.raises(StallError) as info:
        world.recv(before, timeout=0.01)
    assert info.value.missing == [before]
    world.barrier()
    world.isend(np.arange(4_000_000), after)
    while True:
        try:
            assert_array_equal(world.recv(before, timeout=0), np.arange(4_000_000))
            break
        except StallError:
            continue
    world.barrier()


@pytest.mark.mpi(min_size=2)
def test_a_send_that_timed_out_is_delivered_as_it_was(world):
    if world.rank == 0:
        x = np.ones(1_000_000)
        with pytest.raises(StallError):
            world.send(x, 1, timeout=0.01)
        x[:] = 0
    world.barrier()
    if world.rank == 1:
        assert world.recv(0).all()


def test_bad_arguments_raise_in_the_caller_only(world):
    with pytest.raises(ConfigError, match=f"from 0 to {world.size - 1}"):
        world.send(1, world.size)
    with pytest.raises(ConfigError, match="source is None"):
        world.recv(None)
    with pytest.raises(ConfigError, match=r"source is -2.* recv_any"):
        world.recv(-2)
    world.send(1, world.rank, "another")
    with pytest.raises(StallError, match="queued under another tag"):
        world.recv(world.rank, -1, timeout=0)
    assert world.recv(world.rank, "another") == 1
    with pytest.raises(MismatchError, match="cannot be pickled"):
        world.send(lambda: 1, 0)


@pytest.mark.parametrize("timeout", [None, 60], ids=["untimed", "timed"])
def test_receiving_into_out(world, length, timeout):
    after, before = neighbours(world)
    for _ in range(3):
        world.isend(np.full((2, length), world.rank), after)
    out = np.full((2, length), -1)
    with pytest.raises(
        MismatchError, match=rf"sent int64 \(2, {length}\), but out is .* still there"
    ):
        world.recv(before, out=out[0])
    assert (out == -1).all()
    assert world.recv(before, timeout=timeout, out=out) is out
    strided = np.zeros((length, 2), int).T
    assert world.recv_any(timeout=timeout, out=strided)[1] == before
    assert_array_equal(strided, out)
    assert_array_equal(world.recv(before), out)
    assert (out == before).all()
    world.barrier()


def test_equal_tags_match_whatever_their_type(world):
    after, before = neighbours(world)
    for sent, expected in ((np.str_("by type"), "by type"), (np.int8(77), 77)):
        world.send(world.rank, after, sent if world.rank else expected)
        assert world.recv(before, sent if world.rank else expected, timeout=20) == before
