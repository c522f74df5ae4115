"""Every compiled kernel gives the bits of the same step in NumPy."""

import numpy as np
import pytest
from support import need

import rolemaker
from rolemaker._util import compiled
from rolemaker.backends import tuning
from rolemaker.backends.numpy_kernels import NumpyCombine
from rolemaker.backends.schedule import Code, Combine, Span, named_dtype, schedule

NAMES = sorted(compiled.core.KERNELS) if compiled.core else []


@pytest.fixture(scope="module")
def executor():
    need(compiled.core, "the compiled core")
    with rolemaker.init() as job:
        job.world.barrier()
        yield job.world._comm.shm.executor


def values(dtype, seed, count=70_001):
    """Any bits at all, and so every value of a type of two bytes."""
    random = np.random.default_rng(seed)
    if dtype.itemsize == 2:
        return random.permutation(np.arange(count).astype(np.uint16)).view(dtype)
    if dtype.kind == "b":
        return random.random(count) < 0.5
    array = np.frombuffer(random.bytes(count * dtype.itemsize), dtype).copy()
    if dtype.kind == "f":
        array[::7] = random.choice([1, np.inf, -np.inf, np.nan, 65504, 65520], array[::7].size)
        # Exactly between two neighbouring float16, and between two bfloat16.
        halves = random.integers(0, 0x7BFF, array[1::7].size).astype(np.uint16)
        array[1::7] = (halves.view("f2").astype("f8") + (halves + 1).view("f2")) / 2
        array[2::7] = (halves.astype(np.uint32) << 16 | 0x8000).view("f4")
    return array


def assert_both_agree(executor, step, inputs):
    found = [[np.zeros(step.size, span.dtype) for span in step.targets] for _ in range(2)]
    steps = schedule([step])
    assert steps.code[0] == Code.COMBINE
    executor.execute(steps, (*inputs, *found[0]))
    NumpyCombine(*step).run(None, (*inputs, *found[1]), 0, 1)
    for ours, numpys in zip(*found, strict=True):
        if ours.dtype.kind == "f":  # a NaN's other bits are the processor's choice
            np.testing.assert_array_equal(np.isnan(ours), np.isnan(numpys))
            ours, numpys = ours[~np.isnan(ours)], numpys[~np.isnan(ours)]
        assert ours.tobytes() == numpys.tobytes()


@pytest.mark.parametrize("name", NAMES)
def test_each_kernel(executor, name, monkeypatch):
    first, second = name.split()
    target = work = source = named_dtype(second)
    ufunc = getattr(np, first, None)
    if ufunc is None:
        source = named_dtype(first)
        work = source if second in ("f2", "h2") else target
    count = 1 if ufunc in (None, np.divide) else 3
    inputs = [values(source, seed) for seed in range(count)]
    sources, size = [Span(at, 0, source) for at in range(count)], inputs[0].size
    targets = [Span(count + at, 0, target) for at in range(2)]
    step = Combine(sources, targets, size, size, work, ufunc if count > 1 else None)
    untouched = [each.tobytes() for each in inputs]
    for caching in tuning.Caching:
        monkeypatch.setattr(tuning, "caching", lambda *_, caching=caching, **__: caching)
        assert_both_agree(executor, step._replace(divides=ufunc is np.divide), inputs)
    assert [each.tobytes() for each in inputs] == untouched
