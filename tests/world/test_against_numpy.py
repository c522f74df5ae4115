"""Rank 0 draws the cases, and the others follow, so that all shrink a failure in step."""

import traceback

import numpy as np
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from rolemaker.backends import tuning

DTYPES = ["?", "i1", "u1", "i4", ">i4", "i8", "u8", "f2", "f4", "f8", ">f8", "g", "c8", "c16"]
THRESHOLDS = [
    0,
    64,
    tuning.ONE_SHOT_TOTAL // 2,
    4 << 10,
    tuning.SLOT_BYTES,
    2 * tuning.LANE_BYTES,
    2 * tuning.WINDOW_BYTES_EACH,
    tuning.RING_BYTES_WITHOUT_CORE,
    tuning.BLOCK_BYTES,
]


@st.composite
def cases(draw):
    dtype = draw(st.sampled_from(DTYPES))
    tail = tuple(draw(st.lists(st.integers(1, 3), max_size=2)))
    row_bytes = np.dtype(dtype).itemsize * int(np.prod(tail))
    rows = draw(st.sampled_from(THRESHOLDS)) // row_bytes + draw(st.integers(-1, 1))
    shape = tail if rows < 0 else (rows, *tail)
    op = draw(st.sampled_from(["sum", "prod", "min", "max", "mean", "any", "all"]))
    return dtype, shape, op, draw(st.integers(0, 1000))


def member_input(dtype, shape, number, rank):
    random = np.random.default_rng([number, rank])
    values = random.integers(-2, 3, shape, np.int8)
    x = np.asarray(values * 0.5 if np.dtype(dtype).kind in "fc" else values).astype(dtype)
    if x.dtype.kind == "c":
        x += 1j * (rank % 2)
    layouts = [
        lambda: x,
        lambda: x.copy(order="F"),
        lambda: np.flip(np.flip(x).copy()),
        lambda: np.stack([x, x], -1, dtype=x.dtype)[..., 0],
    ]
    return layouts[random.integers(4)]() if shape else x


def check(world, case):
    dtype, shape, op, number = case
    inputs = [member_input(dtype, shape, number, rank) for rank in range(world.size)]
    reduced = world.all_reduce(inputs[world.rank], op)
    again = world.all_reduce(inputs[world.rank], op)  # a repeated call takes a short cut
    gathered = world.all_gather(inputs[world.rank])
    expected = getattr(np, op)(np.stack(inputs), axis=0)
    assert (reduced.dtype, reduced.shape) == (expected.dtype, expected.shape)
    assert_array_equal(again, reduced, strict=True)
    if expected.dtype.kind in "fc":
        assert_allclose(reduced, expected, rtol=4 * np.finfo(expected.dtype).eps)
    else:
        assert_array_equal(reduced, expected)
    for actual, wanted in zip(gathered, inputs, strict=True):
        assert_array_equal(actual, wanted, strict=True)


def failures_of(world, case):
    try:
        check(world, case)
    except AssertionError:
        return world.all_gather(traceback.format_exc())
    return world.all_gather("")


def test_all_reduce_and_all_gather_equal_numpy(world):
    @seed(2026)
    @settings(max_examples=100, deadline=None, database=None, suppress_health_check=HealthCheck)
    @given(cases())
    def lead(case):
        assert "".join(failures_of(world, world.broadcast(case))) == ""

    if world.rank == 0:
        try:
            lead()
        finally:
            world.broadcast(None)
    else:
        while case := world.broadcast():
            failures_of(world, case)
