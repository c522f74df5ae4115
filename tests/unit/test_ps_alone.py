"""Tables, optimizers and checkpoints, in one process."""

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import rolemaker
from rolemaker import ConfigError, ps
from rolemaker.ps import hashing
from rolemaker.ps.engine import Engine
from rolemaker.ps.start import Options, start


def connect(tables, **options):
    return ps.connect(rolemaker.init(), tables, **options)


@seed(6)
@settings(max_examples=60, deadline=None, database=None)
@given(st.lists(st.lists(st.integers(-5, 5) | st.integers(-(2**63), 2**63 - 1)), max_size=5))
def test_a_sparse_table_equals_a_dict(batches):
    expected = {}
    with connect({"t": ps.Sparse(2, dtype=np.int64, init=[7, 0])}, staleness=None) as client:
        for ids in batches:
            values = np.arange(2 * len(ids)).reshape(-1, 2)
            client.push("t", values, ids)
            for each, row in zip(ids, values, strict=True):
                expected[each] = expected.get(each, np.array([7, 0])) + row
        wanted = [*expected, *expected][::-1]
        assert client.pull("t", wanted).tolist() == [expected[each].tolist() for each in wanted]


def test_rows_survive_growth_whatever_the_pattern_of_ids():
    ids = np.concatenate([np.arange(1, 100_000) << shift for shift in (0, 20, 40)])
    with connect({"t": ps.Sparse(1, dtype=np.int64)}, staleness=None) as client:
        for part in np.array_split(ids, 40):
            client.push("t", part[:, None], part)
        assert_array_equal(client.pull("t", ids.reshape(3, -1))[..., 0].ravel(), ids)
    for part in ids.reshape(3, -1):
        assert_allclose(np.bincount(hashing.owners(part, 8)), len(part) / 8, rtol=0.04)


def test_random_initial_values():
    tables = {
        "normal": ps.Sparse(50, init=ps.Normal(2, mean=1)),
        "a": ps.Dense((200, 500), init=ps.Uniform(-1, 3)),
        "b": ps.Dense((200, 500), init=ps.Uniform(-1, 3)),
    }
    client = connect(tables)
    normal, (a, b) = client.pull("normal", range(2000)), client.pull(["a", "b"])
    assert_allclose(
        [normal.mean(), normal.std(), a.mean(), a.min(), a.max()], [1, 2, 1, -1, 3], atol=0.03
    )
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.02
    assert_array_equal(connect(tables).pull("normal", [1999, 5]), normal[[1999, 5]])


def test_a_schedule_is_given_the_step():
    client = connect({"w": ps.Dense((), ps.SGD(lambda step: 10**step))})
    assert [client.push_pull("w", -1, step=True) for _ in range(3)] == [1, 11, 111]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda client: client.push("w", np.ones(4)), r"Push \(3,\)"),
        (lambda client: client.push("w", np.ones(3) * 1j), "complex"),
        (lambda client: client.push({"w": np.ones(3), "x": np.ones(3)}), "no table 'x'"),
        (lambda client: client.push("e", np.ones((1, 2)), [1.0]), "float64"),
        (lambda client: client.pull("e", [2**63]), "fit int64"),
        (lambda client: client.pull("e"), "Give ids"),
        (lambda client: client.push_pull("w", np.ones(3), out=np.ones(3)), "out is float64"),
        (lambda client: connect(None), "'server:1,worker:"),
        (lambda client: connect({"w": ps.Dense(3)}, staleness=-1), "staleness"),
        (lambda client: connect({"w": ps.Dense(3)}, readonly=True).step(), "read-only"),
        (lambda client: ps.Dense(3, init=[1, 2]), "init"),
        (lambda client: connect({"n": ps.Dense((), dtype="i4")}).push("n", 2**32 + 1), "fit int32"),
        (lambda client: ps.Dense(1, ps.Adam(), dtype="f2"), "float32"),
        (lambda client: ps.Sparse(0), "from 1 up"),
        (lambda client: ps.Dense(3, "adam"), "no optimizer"),
        (lambda client: ps.SGD(float("nan")), "lr"),
        (lambda client: ps.AdamW(weight_decay=-1), "weight_decay"),
        (lambda client: ps.Adam(betas=(0.9,)), "two numbers"),
        (lambda client: ps.Dense(3, init=None), "init is None"),
        (lambda client: ps.FTRL(0), "divides by lr"),
    ],
)
def test_bad_arguments_change_nothing(call, message):
    client = connect({"w": ps.Dense(3), "e": ps.Sparse(2)}, staleness=None)
    with pytest.raises(ConfigError, match=message):
        call(client)
    assert not client.pull("w").any()


@pytest.mark.parametrize("has_given_up_a_freeze", [False, True])
def test_a_checkpoint_waits_for_the_cut(has_given_up_a_freeze):
    options = Options(staleness=None)
    begun = start({"w": ps.Dense(1)}, options, (0, 1), lambda item: [item])
    engine = Engine(begun, options, [1, 2])
    one = [np.ones(1, np.float32)]
    for client in (1, 2):
        engine.perform(client, [("hello", {"readonly": False})], [])
    assert engine.perform(1, [("freeze", None)], []) == (1, {1: 1, 2: 1})
    push, caught_up = ("push", [("w", 0, None)]), ("caught_up", None)
    assert engine.perform(2, [push], one) == engine.perform(2, [("freeze", None)], []) == (0, None)
    # Another server has had one push more.
    assert engine.perform(1, [("catch_up", {1: 1, 2: 2}), caught_up], []) == (1, None)
    if has_given_up_a_freeze:
        assert engine.perform(2, [("freeze", None), ("thaw", None)], []) == (2, None)
    assert engine.perform(2, [push, push], one) == (1, None)
    assert engine.allows(1, caught_up)


def test_saving_replaces_only_its_own_files(tmp_path):
    (tmp_path / "notes.npy").write_text("mine")
    client = connect({"w": ps.Dense(2), "unused": ps.Sparse(1)})
    with pytest.raises(ConfigError, match="No checkpoint was saved"):
        client.save(tmp_path / "notes.npy")
    for _ in range(2):
        client.push_pull("w", [1, 2], step=True)
        client.save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 6
    assert connect({"w": ps.Dense(2), "unused": ps.Sparse(1)}, restore=tmp_path).pull(
        "w"
    ).tolist() == [2, 4]


def test_a_forgotten_step_gets_a_warning():
    client = connect({"w": ps.Dense(1)})
    with pytest.warns(UserWarning, match=r"step\(\)"):
        for _ in range(20):
            client.push_pull("w", [1])
