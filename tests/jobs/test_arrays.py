"""Arrays that are not NumPy's or on the CPU, and those that mean more than their values."""

import importlib.util
import operator
import time
from collections import deque
from functools import partial
from unittest import mock

import numpy as np
import pytest
import standin_gpu
from standin_gpu import OnlyDLPack, Stream
from support import caught, eventually, need

from rolemaker import ConfigError, MismatchError, ps, wait_all, wait_any
from rolemaker.health import reports
from rolemaker.testing import run

TABLES = {"w": ps.Dense(4), "rows": ps.Sparse(2)}


def needs(*modules):
    for module in modules:
        need(importlib.util.find_spec(module), module)


def check_every_call(group, make, read, length, has_out=True):
    """Between two members. ``make`` gives an array of the kind; ``read`` checks that it is one."""
    rank, base = group.rank, np.arange(2 * length, dtype="f4").reshape(2, length) % 16
    both = [base, base + 1]
    x, total, rows = make(both[rank]), base * 2 + 1, [each[rank : rank + 1] for each in both]

    def check(got, expected):
        if isinstance(expected, list):
            assert len(got) == len(expected)
            list(map(check, got, expected))
        elif expected is None:
            assert got is None
        else:
            np.testing.assert_array_equal(read(got), expected, strict=True)

    def waited(name, /, *arguments, **options):
        return getattr(group, "i" + name)(*arguments, **options).wait()

    calls = [
        ("all_reduce", x, {}, total),
        ("all_reduce", x, {"op": "mean", "weight": 2, "name": "loss"}, total / 2),
        ("reduce", x, {"op": "max", "root": 1}, both[1] if rank else None),
        ("reduce_scatter", x, {}, total[rank : rank + 1]),
        ("all_reduce", x, {"op": lambda a, b: b}, both[1]),
        ("scan", x, {}, total if rank else base),
        ("scan", x, {"exclusive": True}, base * rank),
        ("broadcast", x, {"root": 1}, both[1]),
        ("scatter", x, {"name": "rows"}, base[rank : rank + 1]),
        ("all_gather", x, {}, both),
        ("gather", x, {}, None if rank else both),
        ("all_to_all", x, {}, rows),
        ("all_to_all", [x, x], {}, both),
    ]
    for name, given, options, expected in calls:
        for call in (getattr(group, name), partial(waited, name)):
            for _ in range(3):  # the third would be warm
                check(call(given, **options), expected)
            if has_out and expected is not None:
                out = make(np.zeros_like(expected))
                assert call(given, out=out, **options) is out
                check(out, np.array(expected))
            elif has_out:
                assert call(given, out=x, **options) is None
    check(group.sendrecv(x, 1 - rank, 1 - rank), both[1 - rank])
    check(group.sendrecv(x, *((None, 0) if rank else (1, None))), base if rank else None)
    check(waited("all_reduce_many", [x, x]), [total] * 2)
    many = group.all_reduce_many({"x": x, "host": both[rank], "count": 1})
    check(many["x"], total)
    assert (type(many["host"]), many["count"]) == (np.ndarray, 2)
    check(x, both[rank])
    if has_out:
        request, out = group.isend(x, 1 - rank), make(base * 0)
        assert group.recv(1 - rank, out=out) is out
        request.wait()
        check(out, both[1 - rank])
        assert group.sendrecv(out, 1 - rank, 1 - rank, out=out) is out
        check(out, both[rank])
        request = group.irecv(1 - rank, out=out)
        group.send(x, 1 - rank)
        assert request.wait() is out
        check(out, both[1 - rank])
        tied = [x, out, x]
        assert group.all_reduce_many(tied, out=tied) is tied
        check(tied, [total] * 3)
        assert group.all_reduce(x, out=x) is x
        check(x, total * 2)


def check_nested_and_missing_entries(group, make, read, has_out=True):
    def entries():
        ones = [make(np.ones(2, "f4")) for _ in range(3)]
        first = None if group.rank else ones[2]
        return {"a": [ones[0], (ones[1], 1.5)], "first": first, "frozen": None, "b": {"c": first}}

    def check(got):
        sums = [got["a"][0], got["a"][1][0], got["first"], got["b"]["c"]]
        assert [read(each).tolist() for each in sums] == [[2, 2], [2, 2], [1, 1], [1, 1]]
        assert got["frozen"] is None

    for reduce in (group.all_reduce_many, lambda *a, **k: group.iall_reduce_many(*a, **k).wait()):
        check(got := reduce(entries()))
        assert got["a"][1][1] == 3
        if has_out:
            xs = entries()
            xs["a"][1] = (xs["a"][1][0],)
            kept = xs["a"][0]
            assert reduce(xs, out=xs) is xs and xs["a"][0] is kept
            check(xs)
            out = [make(np.zeros(2, "f4")) for _ in range(3)]
            filled = out[1]
            assert reduce([kept, None if group.rank else kept, None], out=out) is out
            assert out[1] is filled and read(filled).tolist() == [2, 2] and out[2] is None
    x = make(np.array([group.rank, 1 - group.rank], "f4"))
    for values, ranks in (group.all_reduce(x, "maxloc"), group.all_reduce_many([x], "maxloc")[0]):
        assert read(values).tolist() == [1, 1]
        assert (ranks if type(x) is np.ndarray else read(ranks)).tolist() == [1, 0]
    joined = group.all_reduce({"seen": [x]}, lambda a, b: {"seen": a["seen"] + b["seen"]})
    assert [read(each).tolist() for each in joined["seen"]] == [[0, 1], [1, 0]]


def check_the_client(job, make, read, has_out=True):
    with ps.connect(job, TABLES, group=job.world.split(job.rank), staleness=None) as client:
        ones, ids = make(np.ones(4, "f4")), make(np.array([7, 3], "i4"))
        client.push("w", ones)
        assert read(client.push_pull("w", ones)).tolist() == [2] * 4
        before = read(client.pull("rows", ids))
        pending = client.ipush_pull({"w": ones, "rows": (make(np.ones((2, 2), "f4")), ids)})
        assert read(pending.wait()["w"]).tolist() == [3] * 4
        assert (read(pending.wait()["rows"]) == before + 1).all()
        assert type(client.pull("w")) is np.ndarray
        if has_out:
            assert client.pull("w", out=ones) is ones
            assert read(ones).tolist() == [3] * 4


def check_requests_follow_the_callers_stream(world, make, read):
    ones = np.ones(2, "f4")
    with Stream() as at_call:
        x, out = make(ones), make(ones)
        first, second = world.iall_reduce(x, out=out), world.iall_reduce(x, "prod")
        x.add_later(100)  # too late to be seen
        at_call.synchronize()
    world.barrier()
    assert out.memory.tolist() == [1, 1]
    with Stream() as at_wait:
        results = wait_all([first, second])
        assert (len(at_wait.queue), at_wait.synchronisations) == (2, 0)
        assert [read(each).tolist() for each in results] == [[2, 2], [1, 1]]
    assert first.wait() is out.add_later(1) and wait_any([second]) == (0, results[1])
    assert first.wait() is out and read(out).tolist() == [3, 3]
    polled = world.iall_reduce(out, out=out)
    while not polled.test():
        time.sleep(0.001)
    assert read(out).tolist() == [6, 6]
    with mock.patch.object(reports, "warn") as warn:
        del polled, first
        assert not warn.called
        world.iall_reduce(out, out=out)
        world.barrier()
    assert "iall_reduce may not have filled its out" in warn.call_args[0][0]


@pytest.mark.parametrize("transport", ["auto", "mpi"], ids=["shm", "plain"])
def test_torch_tensors_on_a_stand_in_gpu(transport):
    needs("torch")

    def body(job):
        import torch

        world, (OnGpu, pool) = job.world, standin_gpu.install_in_torch()

        def make(values):
            return OnGpu(torch.from_numpy(values - 5)).add_later(5)

        def read(tensor):
            assert tensor.device == torch.device("cuda", 1)
            return tensor.read().numpy()

        with Stream() as stream:
            for length in (3, 20_000):
                check_every_call(world, make, read, length)
            eventually(pool.has_all_back, 10)  # a request's thread lets go just after the wait ends
            check_the_client(job, make, read)
            check_nested_and_missing_entries(world, make, read)
            xs, waits = [make(np.ones(2, "f4")) for _ in range(5)], stream.synchronisations
            sums = world.all_reduce_many(xs)
            assert stream.synchronisations == waits + 1
            assert [read(each).tolist() for each in sums] == [[2, 2]] * 5
        check_requests_follow_the_callers_stream(world, make, read)
        halves = OnGpu(torch.full((3,), 1.5, dtype=torch.bfloat16))
        for total in (world.all_reduce(halves), world.all_reduce_many([halves])[0]):
            assert (total.dtype, total.read().tolist()) == (torch.bfloat16, [3] * 3)
        assert read(world.all_reduce(OnGpu(torch.tensor(200, dtype=torch.uint8)))) == 400
        for _ in range(3):  # a staged call and a warm one agree, and neither takes the other's kind
            mixed = world.all_reduce(OnGpu(torch.ones(2)) if job.rank else torch.ones(2))
            assert (read(mixed) if job.rank else mixed).tolist() == [2, 2]
            assert world.all_reduce(torch.ones(2)).is_cpu
        received = world.broadcast(None if job.rank else halves)
        assert (received.is_cpu, received.dtype) == (job.rank == 1, torch.bfloat16)
        if job.rank:
            torch.empty = None  # as if no pinned memory were left
        for error in (caught(world.all_reduce, halves), caught(world.iall_reduce(halves).wait)):
            assert isinstance(error, MismatchError) and "cannot be copied to the host" in str(error)
        return world.all_reduce(1)

    assert run(body, 2, transport=transport, timeout=120) == [2, 2]


def test_jax_arrays():
    needs("jax")

    def body(job):
        import jax
        import jax.numpy as jnp

        jax.config.update("jax_num_cpu_devices", 2)
        world, device = job.world, jax.devices("cpu")[1]

        def make(values):
            return jax.device_put(values, device)

        def read(array):
            assert array.device == device
            return np.asarray(array)

        for length in (3, 20_000):
            check_every_call(world, make, read, length, has_out=False)
        check_the_client(job, make, read, has_out=False)
        check_nested_and_missing_entries(world, make, read, has_out=False)
        halves = make(np.full(3, 1.5, jnp.bfloat16))
        for got in (world.all_reduce(halves, "mean"), world.all_gather(halves)[1]):
            assert (got.dtype, read(got).tolist()) == (jnp.bfloat16, [1.5] * 3)
        assert read(world.all_reduce(make(np.float32(2)))).shape == ()
        world.send(halves, 1 - job.rank)
        for got in (world.recv(1 - job.rank), world.broadcast(None if job.rank else halves)):
            assert isinstance(got, jax.Array) and got.dtype == jnp.bfloat16
        key = jax.random.key(job.rank)
        assert world.broadcast(key) == jax.random.key(0)
        assert "out is a read-only" in str(caught(world.all_reduce, halves, out=halves))
        assert "does not fit int32" in str(caught(world.all_reduce, make(np.int32([2**30]))))
        assert world.all_reduce(make(np.int32([2**29]))).tolist() == [2**30]

    run(body, 2, timeout=120)


def test_dlpack_arrays_and_a_stand_in_for_cupy(path):
    needs("ml_dtypes")

    def body(job):
        from ml_dtypes import bfloat16

        world, (cupy, _) = job.world, standin_gpu.install_as_cupy()

        def on_second_gpu(values):
            with cupy.Device(1):
                return cupy.asarray(values)

        def from_second_gpu(array):
            assert array.device == 1
            return array.memory

        def fetch(array):
            return np.from_dlpack(array, device="cpu")

        def from_bfloat16(array):
            assert (type(array), array.dtype) == (np.ndarray, bfloat16)
            return array.astype("f4")

        for length in (3, 20_000):
            check_every_call(world, on_second_gpu, from_second_gpu, length)
            check_every_call(world, OnlyDLPack, np.from_dlpack, length)
            check_every_call(world, lambda x: OnlyDLPack(x, 2), fetch, length, has_out=False)
            check_every_call(world, lambda x: x.astype(bfloat16), from_bfloat16, length)
        check_the_client(job, on_second_gpu, from_second_gpu)
        check_the_client(job, OnlyDLPack, np.from_dlpack)
        check_nested_and_missing_entries(world, on_second_gpu, from_second_gpu)
        check_nested_and_missing_entries(world, OnlyDLPack, np.from_dlpack)
        check_nested_and_missing_entries(world, lambda x: x.astype(bfloat16), from_bfloat16)
        assert from_bfloat16(world.all_reduce_many([None if job.rank else np.ones(1, bfloat16)])[0])
        error = caught(world.all_reduce, np.ones(2, bfloat16 if job.rank else "f4"))
        assert "bfloat16 (2,) sum" in str(error) and "float32 (2,) sum" in str(error)
        loop = []
        loop += [loop, loop]
        assert len(world.scatter([loop, loop])) == len(world.all_reduce(loop, lambda a, b: a)) == 2
        assert "holds itself" in str(caught(world.all_reduce, loop))
        assert "read-only OnlyDLPack" in str(caught(world.all_reduce, 1, out=OnlyDLPack(0, 2)))
        error = caught(world.all_gather, OnlyDLPack(["text"] if job.rank else [1]))
        assert isinstance(error, MismatchError) and "cannot be copied to the host" in str(error)

    run(body, 2, env=path, timeout=120)


def test_what_means_more_than_its_values_is_moved_whole_and_never_reduced(tmp_path):
    needs("pandas", "unyt", "xarray")

    def body(job):
        import pandas
        import unyt
        import xarray

        world, labels = job.world, ["ab", "ba"][job.rank]
        length = unyt.unyt_array([1.0, 500.0], ["km", "m"][job.rank])
        labelled = xarray.DataArray([1.0, 2.0], {"at": list(labels)})
        masked = np.ma.array([1.0, 2.0], mask=[0, 1])
        for x in (length, labelled, masked, pandas.Series([1.0, 2.0], list(labels))):
            for given in (x, [x], [([x],)], deque([x])):
                for error in (
                    caught(world.all_reduce, given),
                    caught(world.all_reduce_many, {"x": given}),
                ):
                    assert isinstance(error, MismatchError)
                    assert f"a {type(x).__name__}, whose" in str(error)
            assert type(world.all_gather(x)[1 - job.rank]) is type(x)
        assert isinstance(caught(world.all_reduce, [[1.0, np.ma.masked]]), MismatchError)
        assert isinstance(caught(world.all_reduce, np.ones(2), out=length), MismatchError)
        assert str(world.broadcast(length).units) == "km"
        metres = world.all_reduce(length, operator.add).to_value("m")
        assert metres == pytest.approx([1001, 500_500])
        with ps.connect(job, TABLES, group=world.split(job.rank)) as client:
            assert isinstance(caught(client.push, "w", unyt.unyt_array([1] * 4, "m")), ConfigError)

        class Named(np.ndarray):
            name = "harmless"

        class Convertible:
            def __array__(self, *_, **__):
                return np.ones(2)

        mapped = np.memmap(tmp_path / labels, float, "w+", shape=2)
        mapped[:] = 1
        for x in (mapped, np.ones(2).view(Named), Convertible(), [np.float32(1), 1]):
            assert world.all_reduce(x).tolist() == [2, 2]

    run(body, 2, timeout=120)


def test_a_torch_subclass_is_refused_only_if_it_has_its_own_arithmetic():
    needs("torch")

    def body(job):
        import torch

        class Plain(torch.Tensor):
            pass

        class WithUnits(torch.Tensor):
            @classmethod
            def __torch_function__(cls, *arguments, **options):
                return super().__torch_function__(*arguments, **options)

        ones = torch.ones(2)
        for x in (ones, ones.as_subclass(Plain), torch.nn.Parameter(ones)) * 2:
            assert job.world.all_reduce(x).tolist() == [2, 2]
        return str(caught(job.world.all_reduce, ones.as_subclass(WithUnits)))

    assert all("a WithUnits, whose" in error for error in run(body, 2, timeout=120))
