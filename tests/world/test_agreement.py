import numpy as np
import pytest

from rolemaker import ConfigError, MismatchError


def reduce_ones(shape=8, dtype="f4", op="sum"):
    return lambda group, out: group.all_reduce(np.ones(shape, dtype), op)


def reduce_into(group, out):
    return group.all_reduce(np.ones(8, "f4"), out=out)


DISAGREEMENTS = {
    "length": (reduce_into, reduce_ones(7), r"float32 \(7,\)"),
    "path": (reduce_into, reduce_ones(10**6), r"\(1000000,\)"),
    "shape": (reduce_ones((2, 3)), reduce_ones((3, 2)), r"\(3, 2\)"),
    "dtype": (reduce_into, reduce_ones(dtype="i4"), "int32"),
    "op": (reduce_into, reduce_ones(op="max"), "max"),
    "call": (reduce_into, lambda group, out: group.barrier(), "barrier"),
    "number": (reduce_into, lambda group, out: group.all_reduce(0), "a number"),
    "root": (lambda g, out: g.broadcast(1, 0), lambda g, out: g.broadcast(1, 1), "root 1"),
    "bad root": (lambda g, out: g.gather(1), lambda g, out: g.gather(1, -1), "root is -1"),
    "bad op": (reduce_into, reduce_ones(op="median"), "'median' is not an op"),
    "bad timeout": (reduce_into, lambda g, out: g.all_reduce(out, timeout=-1), "timeout is -1"),
    "strings": (reduce_into, lambda group, out: group.all_reduce(["a"] * 8), "cannot be reduced"),
    "ragged": (reduce_into, lambda group, out: group.all_reduce([[1], []]), "all_reduce_many"),
    "masked": (reduce_into, lambda g, out: g.all_reduce(np.ma.ones(8, "f4")), "mask"),
    "masked in a list": (reduce_into, lambda g, out: g.all_reduce([out, np.ma.ones(8)]), "mask"),
    "keys": (
        lambda g, out: g.all_reduce_many({"loss": 1}),
        lambda g, out: g.all_reduce_many({"loss": 1, "acc": 1}),
        "'acc', 'loss'",
    ),
    "short out": (reduce_into, lambda g, out: g.all_reduce(out, out=out[:7]), "out has shape"),
    "int out": (reduce_into, lambda g, out: g.all_reduce(out, out=np.ones(8, int)), "cannot hold"),
    "pickle": (lambda g, out: g.all_gather(1), lambda g, out: g.all_gather(lambda: 1), "pickled"),
    "broadcast out": (
        lambda group, out: group.broadcast(np.ones(8, "f4"), out=out),
        lambda group, out: group.broadcast(out=out[:7]),
        r"out for float32 \(7,\)",
    ),
    "many": (
        lambda group, out: group.all_reduce_many({"a": out, "b": np.ones(2)}),
        lambda group, out: group.all_reduce_many({"a": out, "b": np.ones(3)}),
        r"\['b'\] float64 \(3,\)",
    ),
}


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("case", DISAGREEMENTS)
def test_one_member_differs(job, world, case):
    usual, odd, shown = DISAGREEMENTS[case]
    culprit = world.size - 1
    out = np.full(8, 42, "f4")
    with pytest.raises(MismatchError, match=rf"\(rank {culprit}, host \S+\) .*{shown}") as info:
        (odd if world.rank == culprit else usual)(world, out)
    assert (out == 42).all()
    assert set(world.all_gather(str(info.value))) == {str(info.value)}
    assert world.all_reduce(1) == world.size


def test_a_bad_option_on_all_members_is_a_config_error(world):
    with pytest.raises(ConfigError, match="sum, prod, min"):
        world.all_reduce(np.ones(2), "median")
    with pytest.raises(ConfigError, match="timeout is -1"):
        world.barrier(timeout=-1)
    from mpi4py import MPI

    x = np.full(world.size, world.rank)
    for call in (world.all_reduce, world.all_to_all):
        with pytest.raises(ConfigError, match="as out="):
            call(x, x)
    with pytest.raises(MismatchError, match=r"MPI\.IN_PLACE.* both x and out"):
        world.all_reduce(MPI.IN_PLACE, out=x)
    with pytest.raises(MismatchError, match="one for each"):
        world.all_to_all([0] * (world.size + 1))
    world.barrier()


def test_calls_are_counted_as_the_user_made_them(world):
    with world.split(0) as group:
        group.all_reduce([0.5 if group.rank else 0])  # takes a second try
        with pytest.raises(MismatchError, match="call 2 on this group"):
            group.all_reduce(["a"])


class Fragile:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_value_that_cannot_be_rebuilt_names_its_sender(world):
    with pytest.raises(MismatchError, match=r"from worker 0 .* cannot be rebuilt"):
        world.all_gather(None if world.rank else Fragile())
    assert world.all_reduce(1) == world.size
