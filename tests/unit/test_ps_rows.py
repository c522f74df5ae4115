"""A table's life in one process: assigning, listing, removing and evicting rows."""

import contextlib
import sys

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support import execute, succeeded, write_script

import rolemaker
from rolemaker import ConfigError, ps

MODES = pytest.mark.parametrize("staleness", [0, 2, None])


def connect(tables, **options):
    return ps.connect(rolemaker.init(), tables, **options)


def listed(client, name="t"):
    pairs = [pair for ids, rows in client.items(name) for pair in zip(ids, rows, strict=True)]
    by_id = {int(each): row.tolist() for each, row in pairs}
    assert len(by_id) == len(pairs)
    return by_id


CALLS = st.tuples(
    st.sampled_from(["push", "pull", "look up", "assign", "remove", "evict", "step"]),
    st.lists(st.integers(-4, 4) | st.sampled_from([-(2**63), 2**63 - 1]), max_size=6),
)


@MODES
@seed(16)
@settings(max_examples=60, deadline=None, database=None)
@given(st.lists(CALLS, max_size=25))
@pytest.mark.filterwarnings("ignore:With staleness=0")
def test_a_table_equals_a_dict(staleness, calls):
    """A row is [value, velocity, last use]. The sums are exact."""
    rows, held = {}, {}
    client = connect({"t": ps.Sparse(1, ps.SGD(1, 0.5), dtype="f8", init=7)}, staleness=staleness)

    def use(each):
        rows[each] = [*rows.get(each, [7, 0])[:2], client.steps]
        return rows[each]

    def apply():
        for each, gradient in held.items():
            row = use(each)
            row[1] = row[1] / 2 + gradient
            row[0] -= row[1]
        held.clear()

    for call, ids in calls:
        values = np.arange(len(ids), dtype="f8")[:, None]
        if call == "push":
            client.push("t", values, ids)
            for at, each in enumerate(ids):
                held[each] = held.get(each, 0) + at
            apply() if staleness != 0 else None
        elif call == "pull":
            assert client.pull("t", ids).tolist() == [use(each)[:1] for each in ids]
        elif call == "look up":
            expected = [rows.get(each, [7])[:1] for each in ids]
            assert client.pull("t", ids, create=False).tolist() == expected
        elif call == "assign":
            client.assign("t", values, ids)
            for at, each in enumerate(ids):
                use(each)[0] = at
                held.pop(each, None)
        elif call == "remove":
            client.remove("t", ids)
            for each in ids:
                rows.pop(each, None), held.pop(each, None)
        elif call == "evict":
            unused_for = len(ids) // 2
            list(map(use, held.keys() & rows.keys()))
            stale = [each for each, row in rows.items() if client.steps - row[2] > unused_for]
            assert client.evict("t", unused_for=unused_for) == len(list(map(rows.pop, stale)))
        else:
            apply()
            client.step()
        assert listed(client) == {each: row[:1] for each, row in rows.items()}
        assert client.server_stats()[0].rows == {"t": len(rows)}


@MODES
def test_a_stream_of_new_ids_with_eviction_stops_growing(staleness):
    client, sizes = connect({"t": ps.Sparse(8, ps.Adagrad(1.0))}, staleness=staleness), []
    kept, ones = np.arange(-100, 0), np.ones((1100, 8), "f4")
    for step in range(200):
        ids = np.concatenate([kept, np.arange(1000) + 1000 * step])
        assert not client.pull("t", ids)[100:].any()
        assert (client.push_pull("t", ones, ids, step=True)[100:] == -1).all()  # so no old state
        assert client.evict("t", unused_for=2) == (1000 if step > 2 else 0)
        sizes.append(client.server_stats()[0].tables["t"].bytes)
    assert len(listed(client)) == 3100
    assert max(sizes[20:]) == sizes[20] < 1.5 * 4100 * (8 + 64)


def test_items_come_in_bounded_batches_and_once_while_the_table_changes():
    client = connect({"t": ps.Sparse(64)}, staleness=None)
    ids = np.arange(30_000) * 7919
    client.assign("t", np.broadcast_to(ids[:, None] % 1000, (ids.size, 64)), ids)
    client.remove("t", ids[5000:20_000])
    seen = []
    for turn, (batch, rows) in enumerate(client.items("t")):
        assert 0 < rows.nbytes <= 1 << 20
        assert_array_equal(rows[batch >= 0, 0], batch[batch >= 0] % 1000)
        seen += batch[batch >= 0].tolist()
        client.pull("t", -1 - np.arange(100) - 100 * turn)
    assert sorted(seen) == [*ids[:5000], *ids[20_000:]]


@MODES
def test_assigning_a_dense_table_is_exact_and_overwrites_earlier_pushes(staleness):
    client = connect({"w": ps.Dense(2, ps.SGD(1), wire="bfloat16")}, staleness=staleness)
    client.push("w", [5, 5])
    client.assign("w", [1.001, 3])
    assert client.push_pull("w", [1, 1], step=True).tolist() == pytest.approx([0.001, 2], rel=0.01)


def test_a_reader_creates_nothing(tmp_path):
    tables = {"t": ps.Sparse(3, init=ps.Normal(), seed=4)}
    reader = connect(tables, readonly=True)
    ids = np.arange(1000).reshape(10, -1)
    assert_array_equal(reader.pull("t", ids), connect(tables).pull("t", ids))
    reader.save(tmp_path)
    assert (listed(reader), ps.load(tmp_path).tables["t"].ids.size) == ({}, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda client: client.assign("t", np.ones((2, 3)), [1, 2]), r"Assign \(2, 2\)"),
        (lambda client: client.assign("t", np.ones((1, 2))), "Give ids"),
        (lambda client: client.remove("t", [1.0]), "float64"),
        (lambda client: client.remove("w", [1]), "remove is for sparse tables"),
        (lambda client: client.items("w"), "items is for sparse tables"),
        (lambda client: client.items("x"), "no table 'x'"),
        (lambda client: client.evict("t", unused_for=-1), "unused_for is -1"),
        (lambda client: client.evict("t", unused_for=0.5), "unused_for is 0.5"),
        (lambda client: client.push("w", [1e6]), "too large for float16"),
        (lambda client: connect({"t": ps.Sparse(2)}, readonly=True).remove("t", [1]), "read-only"),
        (lambda client: ps.Dense(1, wire="int8"), "wire is 'int8'"),
        (lambda client: ps.Dense(1, dtype=int, wire="float16"), "Give no wire"),
        (lambda client: connect({"w": ps.Dense(10**15)}), "'w' does not fit in memory"),
    ],
)
def test_bad_arguments_change_nothing(call, message):
    client = connect({"w": ps.Dense(1, wire="float16"), "t": ps.Sparse(2)}, staleness=None)
    client.assign("t", [[1, 2]], [1])
    client.step()
    with pytest.raises(ConfigError, match=message):
        call(client)
    assert (listed(client), client.pull("w")) == ({1: [1, 2]}, 0)


def test_a_table_that_outgrows_memory_is_named_and_stays_usable(tmp_path):
    source = """
    import resource, numpy as np, psutil
    from rolemaker import ps
    client = ps.connect(rolemaker.init(), {"users": ps.Sparse(62, init=1)}, staleness=None)
    room = 400 << 20
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + room, -1))
    try:
        for rows in range(0, 10**8, 4000):
            client.pull("users", np.arange(rows, rows + 4000))
    except rolemaker.RoleMakerError as error:
        assert f"'users' cannot grow by 4,000 rows on server 0, where it has {rows:,}" in str(error)
        assert "evict" in str(error) and isinstance(error, MemoryError)
    assert rows * 256 > 0.85 * room, rows
    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    assert sum(batch.sum(dtype=int) for _, batch in client.items("users")) == 62 * rows
    print(client.pull("users", np.arange(rows, rows + 4000)).sum())
    """
    assert succeeded(execute([sys.executable, write_script(tmp_path, source)])) == "248000.0\n"


def test_training_alone_goes_on_after_an_update_that_raised():
    rate = ps.SGD(lambda step: 1 / (step != 1))
    client = connect({"a": ps.Dense(1, rate), "b": ps.Dense(1)})
    for step in range(4):
        with pytest.raises(ZeroDivisionError) if step == 1 else contextlib.nullcontext():
            client.push_pull({"a": [1], "b": [1]}, step=True)
    assert (client.steps, *client.pull(["a", "b"])) == (4, -3, 4)
