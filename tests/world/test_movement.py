import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rolemaker import MismatchError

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


@pytest.mark.parametrize("timeout", [None, 60], ids=["untimed", "timed"])
@pytest.mark.parametrize("size", SIZES)
def test_gather_scatter_and_all_to_all_into_out(world, size, timeout):
    """A deadline changes the path between hosts, where MPI then may not write to ``out``."""
    n, rank, root = world.size, world.rank, world.size - 1
    every = np.arange(n * n * size, dtype="i4").reshape(n, n, size)  # by source and destination
    for order in "CF":
        out = np.zeros((n, size), "i4", order)
        assert world.gather(every[rank, 0], root, timeout, out=out) is (
            out if rank == root else None
        )
        same(out, every[:, 0] * np.int32(rank == root))
        assert world.all_to_all(list(every[rank]), timeout, out=out) is out
        same(out, every[:, rank])
        same(world.all_gather(every[rank, 0], out, timeout), every[:, 0])
    x = every[rank].copy()
    same(world.all_to_all(x, timeout, out=x), every[:, rank])
    rows = np.arange(size + 1.0)  # so that the shares differ
    share = np.array_split(rows, n)[rank]
    same(world.scatter(rows, root, timeout, out=np.zeros_like(share)), share)


@pytest.mark.mpi(min_size=2)
def test_an_out_that_does_not_fit_fails_on_all_and_is_untouched(world):
    is_odd = world.rank == world.size - 1
    out = np.zeros(3 if is_odd else 2)
    with pytest.raises(MismatchError, match=r"has out for float64 \(3,\)"):
        world.scatter(np.ones(2 * world.size), out=out)
    stacked = np.zeros((world.size, 2))
    with pytest.raises(MismatchError, match=r"sends float64 \(3,\)"):
        world.gather(out + 1, out=stacked)
    assert not out.any() and not stacked.any()


def test_tables_too_large_for_a_record_are_exchanged_pairwise(world):
    def wide(source, dest):
        return np.full(1 + dest, source, [(f"field {at}", "i2") for at in range(300)])

    received = world.all_to_all([wide(world.rank, dest) for dest in range(world.size)])
    for source, part in enumerate(received):
        same(part, wide(source, world.rank))
    gathered = world.all_gather(wide(world.rank, 0) if world.rank % 2 else "small")
    assert [type(each) is str for each in gathered] == [r % 2 == 0 for r in range(world.size)]
