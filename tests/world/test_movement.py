import numpy as np
import pytest
from numpy.testing import assert_array_equal

SIZES = [0, 5, 3000, 700_001]


def same(actual, expected):
    assert_array_equal(actual, expected, strict=True)


def test_all_gather_of_unequal_shapes(world):
    for scale in (1, 1000):
        shapes = [([2, 0, 5][rank % 3] * scale, 4) for rank in range(world.size)]
        gathered = world.all_gather(np.full(shapes[world.rank], world.rank))
        assert len(gathered) == world.size
        for rank, array in enumerate(gathered):
            same(array, np.full(shapes[rank], rank))
            assert array.flags.writeable


def test_all_gather_of_anything_picklable(world):
    values = [
        None,
        {"text": "é" * 100_000},
        np.array(["a", "bc"]),
        np.array([{}, 1], object),
        np.array([(1, 2.0)], [("a", "i4"), ("b", ">f8")]),
        np.array(["2020-01-01"], "M8[D]"),
        np.ma.array([1, 2], mask=[0, 1]),
        np.float32(3),
    ]
    for shift in range(len(values)):
        gathered = world.all_gather(values[(world.rank + shift) % len(values)])
        expected = [values[(rank + shift) % len(values)] for rank in range(world.size)]
        assert list(map(repr, gathered)) == list(map(repr, expected))


@pytest.mark.parametrize("size", SIZES)
def test_all_gather_into_out(world, size):
    expected = np.arange(world.size * size).reshape(world.size, size)
    x = expected[world.rank].copy()
    for out in (np.zeros_like(expected), np.zeros_like(expected, order="F")):
        assert world.all_gather(x, out=out) is out
        same(out, expected)
    same(world.all_gather(x, out=np.zeros(expected.size, int)), expected.ravel())
    for row in (world.rank, 0):
        out = np.zeros_like(expected)
        out[row] = x
        same(world.all_gather(out[row], out=out), expected)


@pytest.mark.parametrize("size", SIZES)
def test_broadcast_and_gather_from_each_root(world, size):
    for root in range(world.size):
        x = np.arange(size) + world.rank
        result = world.broadcast(x if world.rank == root else None, root)
        same(result, np.arange(size) + root)
        assert not np.shares_memory(result, x)
        gathered = world.gather(x, root)
        if world.rank == root:
            same(np.array(gathered), np.add.outer(np.arange(world.size), np.arange(size)))
        else:
            assert gathered is None
        assert world.broadcast(x, root, out=x) is x
        same(x, np.arange(size) + root)


@pytest.mark.parametrize("size", SIZES)
def test_scatter_and_all_to_all_split_as_array_split(world, size):
    def share(x):
        return np.array_split(x, world.size)[world.rank]

    root = world.size - 1
    same(
        world.scatter(np.arange(size) if world.rank == root else None, root), share(np.arange(size))
    )
    received = world.all_to_all(np.arange(size + world.rank))
    assert len(received) == world.size
    for source, part in enumerate(received):
        same(part, share(np.arange(size + source)))


def test_lists_hold_one_item_for_each_member(world):
    assert world.scatter([f"for {rank}" for rank in range(world.size)]) == f"for {world.rank}"
    received = world.all_to_all([(world.rank, dest) for dest in range(world.size)])
    assert received == [(source, world.rank) for source in range(world.size)]


@pytest.mark.parametrize("size", SIZES)
def test_only_some_members_pass_out(world, size):
    x = np.arange(size) + world.rank
    for has_out in (world.rank == 0, world.rank != 0, True):
        out = np.zeros(size, int) if has_out else None
        same(world.broadcast(x, out=out), np.arange(size))
        gathered = world.all_gather(x, np.zeros((world.size, size), int) if has_out else None)
        same(np.array(gathered), np.add.outer(np.arange(world.size), np.arange(size)))
