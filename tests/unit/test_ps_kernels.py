"""The parameter server's loops: the compiled ones give NumPy's bits, and both the right values."""

import importlib.util
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import need

import rolemaker
from rolemaker import ps
from rolemaker._util.compiled import core
from rolemaker.ps import hashing, index, memory, routing, shard, wire
from rolemaker.ps.memory import Pool

OPTIMIZERS = [
    None,
    ps.SGD(0.1),
    ps.SGD(lambda step: 0.1 / (1 + step), 0.9, weight_decay=0.1),
    ps.Adagrad(0.1, weight_decay=0.01),
    ps.Adam(0.1),
    ps.Adam(0.1, weight_decay=0.1),
    ps.AdamW(0.1),
    ps.FTRL(0.1, l1=0.5, l2=0.1),
]


def connect(tables, **options):
    return ps.connect(rolemaker.init(), tables, **options)


def use_numpy(monkeypatch):
    need(core, "the compiled core")
    for module in (routing, shard):
        monkeypatch.setattr(module, "COMPILED_DTYPES", frozenset())
    monkeypatch.setattr(wire, "core", None)
    monkeypatch.setattr(routing, "_route", routing.numpy_route)
    monkeypatch.setattr(index, "_find_rows", index.numpy_find_rows)
    monkeypatch.setattr(index, "_stamp_rows", index.numpy_stamp_rows)
    monkeypatch.setattr(index, "_insert_rows", index.numpy_insert_rows)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda each: type(each).__name__)
def test_training_has_the_same_bits_with_and_without_the_core(
    monkeypatch, tmp_path, optimizer, dtype
):
    def train():
        options = {"optimizer": optimizer, "dtype": dtype, "init": ps.Normal()}
        tables = {str(width): ps.Sparse(width, **options) for width in (1, 16, 37)}
        client, random = (
            connect(tables | {"w": ps.Dense(5003, **options)}),
            np.random.default_rng(1),
        )
        for _ in range(6):
            for _ in range(2):
                ids = random.zipf(1.2, 700) * 7919
                client.push({n: (random.normal(size=(700, int(n))), ids) for n in tables})
                client.push("w", random.normal(size=5003))
            client.step()
            client.evict("16", unused_for=1)
        client.save(tmp_path)
        saved = ps.load(tmp_path).tables.values()
        return [array.tobytes() for table in saved for array in (table.values, *table.state)]

    compiled = train()
    use_numpy(monkeypatch)
    assert train() == compiled


@pytest.mark.parametrize("servers", [1, 2, 7])
@pytest.mark.parametrize("count", [0, 1, 5000])
def test_a_route_has_each_id_once_at_its_server(monkeypatch, servers, count):
    ids = np.frombuffer(bytearray(8 * count + 1), np.int64, count, 1)  # not aligned
    ids[:] = np.random.default_rng(2).zipf(1.1, count) * -3
    route = routing.Route(ids, servers, Pool())
    assert_array_equal(route.ids[route.places], ids)
    assert route.ids.size == len(set(ids))
    for server, cut in enumerate(route.cuts):
        assert (hashing.owners(route.ids[cut], servers) == server).all()
    values = np.arange(count * 3.0).reshape(count, 3)
    taken = np.empty((2, count, 3))
    routing.take_rows(taken[0], values, route.places)
    routing.numpy_take_rows(taken[1], values, route.places)
    assert (taken == values[route.places]).all()
    use_numpy(monkeypatch)
    assert_array_equal(routing.Route(ids, servers, Pool()).ids, route.ids)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
@pytest.mark.parametrize("is_compiled", [True, False])
def test_the_wire_rounds_to_the_nearest(monkeypatch, name, is_compiled):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    is_compiled or use_numpy(monkeypatch)
    narrow = ml_dtypes.bfloat16 if name == "bfloat16" else np.float16
    x = np.random.default_rng(3).normal(size=(500, 2)).astype("f4") * np.float32([1e-6, 1e3])
    x[:3] = [[np.nan, np.inf], [-np.inf, 0], [1 + 2**-8, 1 + 2**-11]]
    rounded = x.astype(narrow).astype("f4")
    tables = {"w": ps.Dense(x.shape, wire=name), "t": ps.Sparse(2, dtype="f8", wire=name)}
    client = connect(tables, staleness=None)
    for pulled in client.push_pull({"w": x, "t": (x, range(500))}).values():
        assert_array_equal(pulled, rounded)
    assert client.stats.bytes_received == [2 * 2 * x.size]
    client.assign("t", x, range(500))
    assert_array_equal(next(client.items("t"))[1], x)
    assert_array_equal(client.pull("t", range(500)), rounded)


def test_a_pool_reuses_only_what_nothing_refers_to():
    pool = Pool()
    first = pool.empty((1000, 100), "f4")
    address, view = first.ctypes.data, np.ndarray(4, "u1", first[5:].view("u1").ravel())
    del first
    assert pool.empty((1000, 100), "f4").ctypes.data != address
    held = pool.empty((1000, 100), "f4")
    del view
    assert (pool.empty((99_000,), "f4").ctypes.data, held.size) == (address, 100_000)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.3}),
        ("Adagrad", {}),
        ("Adagrad", {"weight_decay": 0.3}),
        ("Adam", {}),
        ("Adam", {"weight_decay": 0.3}),
        ("AdamW", {}),
        ("AdamW", {"weight_decay": 0.3, "betas": (0.5, 0.9)}),
    ],
)
def test_optimizers_equal_torchs(name, options):
    need(importlib.util.find_spec("torch"), "torch")
    import torch

    ours = getattr(ps, name)(0.1, **options)
    weights = torch.nn.Parameter(torch.ones(3, 2))
    dense = ps.Dense(weights.shape, ours, init=weights, dtype=torch.float32)
    client = connect({"d": dense, "s": ps.Sparse(2, ours, init=1)})
    theirs = getattr(torch.optim, name)([weights], lr=0.1, **options)
    for gradient in np.random.default_rng(0).normal(size=(5, 3, 2)):
        weights.grad = torch.tensor(gradient, dtype=torch.float32)
        theirs.step()
        pulled = client.push_pull({"d": weights.grad, "s": (gradient, [9, -4, 0])}, step=True)
    for values in pulled.values():
        assert_allclose(values, weights.detach().numpy(), rtol=1e-5, atol=1e-6)


def test_torchs_sparse_gradient_goes_to_either_kind_of_table():
    need(importlib.util.find_spec("torch"), "torch")
    import torch

    embedding = torch.nn.Embedding(4, 2, sparse=True)
    embedding(torch.tensor([3, 1, 3])).sum().backward()
    client = connect({"d": ps.Dense((4, 2)), "s": ps.Sparse(2)}, staleness=None)
    pulled = client.push_pull(dict.fromkeys("ds", embedding.weight.grad))
    assert (pulled["d"][:, 0].tolist(), pulled["s"][:, 0].tolist()) == ([0, 1, 0, 2], [1, 2])
    with pytest.raises(rolemaker.ConfigError, match="wire="):
        ps.Dense(1, dtype=torch.bfloat16)


def test_ftrl_follows_its_paper():
    alpha, beta, l1, l2 = 0.3, 0.7, 1.1, 0.2
    client = connect({"w": ps.Dense(40, ps.FTRL(alpha, beta, l1, l2), dtype="f8")})
    w, z, n = np.zeros((3, 40)).tolist()
    for gradient in np.random.default_rng(5).normal(size=(6, 40)):
        for i, g in enumerate(gradient):
            z[i] += g - ((n[i] + g * g) ** 0.5 - n[i] ** 0.5) / alpha * w[i]
            n[i] += g * g
            shrunk = 0 if abs(z[i]) <= l1 else z[i] - np.sign(z[i]) * l1
            w[i] = -shrunk / ((beta + n[i] ** 0.5) / alpha + l2)
        assert_allclose(client.push_pull("w", gradient, step=True), w, rtol=1e-12)
    assert 0 < w.count(0) < 40
    assert np.isnan(client.push_pull("w", np.full(40, np.nan), step=True)).all()


class Swapper:
    slots = 2

    def update(self, values, gradient, state, info):
        state[0], state[1] = state[1] + gradient, state[0]
        values[...] = 10 * state[0] + state[1]


def test_a_users_optimizer_may_assign_its_state():
    client = connect({"d": ps.Dense(1, Swapper()), "s": ps.Sparse(1, Swapper())})
    for expected in (10, 11, 21, 22):
        pulled = client.push_pull({"d": [1], "s": ([[1]], [5])}, step=True)
        assert pulled["d"] == pulled["s"] == expected


def test_a_class_that_derives_from_a_built_in_one_sees_its_whole_share():
    class Normalised(ps.SGD):
        def update(self, values, gradient, state, info):
            super().update(values, gradient / gradient.sum(), state, info)

    client = connect({"w": ps.Dense(2**20, Normalised(1))})
    assert client.push_pull("w", np.ones(2**20), step=True).sum() == -1


def test_an_optimizer_that_returns_its_result_gets_a_warning():
    class Pure:
        slots = 0

        def update(self, values, gradient, state, info):
            return values - gradient

    with pytest.warns(UserWarning, match="in place"):
        connect({"w": ps.Dense(1, Pure())}).push_pull("w", [1], step=True)


def test_a_pool_lets_go_of_a_block_that_is_no_longer_needed(monkeypatch):
    pool = Pool()
    block = weakref.ref(pool.empty((100_000,), "f4").base.base.obj)
    pool.trim()
    assert block() is not None
    monkeypatch.setattr(memory, "_KEPT_FOR", 0)
    pool.trim()
    assert block() is None
