import os
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rolemaker


def resident_shared_bytes():
    with open("/proc/self/status") as status:
        return int(re.search(r"RssShmem:\s+(\d+)", status.read())[1]) << 10


@pytest.mark.parametrize(
    ("shape", "dtype"), [(5, "i2"), ((), float), ((0, 3), "f4"), ([2, np.int8(3)], "M8[s]")]
)
def test_it_is_like_numpys(world, shape, dtype):
    array, model = world.empty(shape, dtype), np.empty(shape, dtype)
    assert (type(array), array.shape, array.dtype) == (np.ndarray, model.shape, model.dtype)
    array[...] = world.rank
    world.barrier()
    assert_array_equal(array, np.full(shape, world.rank, dtype))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((-1,), "lengths from 0 up"),
        ((2.5,), "as for np.empty"),
        (((1,) * 70,), "as for np.empty"),
        ((2, object), "cannot share"),
    ],
)
def test_bad_arguments_raise_on_all(world, arguments, expected):
    with pytest.raises(rolemaker.MismatchError, match=expected):
        world.empty(*(arguments if world.rank == 0 else [2]))


def test_shapes_must_agree(world):
    if world.size > 1:
        with pytest.raises(rolemaker.MismatchError, match=r"disagree in empty[^$]*float64 \(1,\)"):
            world.empty(world.rank)


@pytest.mark.parametrize("length", [2**50, 2**70])
def test_a_shortage_is_an_error_on_all(world, length):
    with pytest.raises(rolemaker.ConfigError, match=r"world.empty needs [\d,]+ bytes for each"):
        world.empty(length)
    assert world.all_reduce(1) == world.size


def test_it_is_freed_with_its_last_view_while_the_others_go_on(world):
    if world.transport != "shm":
        pytest.skip("needs a group on one host")
    array = world.empty(1 << 20)
    array[:] = 1 + world.rank
    view, before = array[10:], resident_shared_bytes()
    del array
    if (child := os.fork()) == 0:
        del view
        os._exit(0)
    os.waitpid(child, 0)
    assert view.min() == 1 + world.rank
    if world.rank:
        view = None
        assert before - resident_shared_bytes() > 7 << 20
    world.empty(1)
    assert world.broadcast(view).min() == 1
    del view
    world.barrier()
    world.empty(1)
    assert max(each.memory.size for each in world._comm.shm.arrays.allocations) < 1 << 20


def test_it_outlives_its_group_and_works_on_another(world):
    with world.split(0) as group:
        array = group.empty(50_000)
    array[:] = 2
    assert world.all_reduce(array, out=array).min() == 2 * world.size
