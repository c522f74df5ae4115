"""Reading checkpoints: each format, the user's own state, warm starts, and damage."""

import functools
import hashlib
import json
import os
import random
import resource
import shutil

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import ROOT

import rolemaker
from rolemaker import ConfigError, ps

# Two servers saved each, after two steps of all-ones gradients.
FIXTURES = {number: ROOT / f"tests/data/checkpoint-format-{number}" for number in (1, 2)}
FORMATS = pytest.mark.parametrize("number", FIXTURES)
IDS = [-1, 5, 2**62]


job = functools.cache(rolemaker.init)


def connect(tables, **options):
    return ps.connect(job(), tables, **options)


def fixture_tables(number):
    tables = {
        "w": ps.Dense((3, 2), ps.SGD(0.5, momentum=0.5)),
        "é/emb": ps.Sparse(2, ps.Adagrad(1.0)),
    }
    return tables | ({"random": ps.Sparse(2, init=ps.Normal(2, 1), seed=3)} if number > 1 else {})


@FORMATS
def test_each_format_opens_for_good(number):
    saved = ps.load(FIXTURES[number])
    w, emb = saved.tables["w"], saved.tables["é/emb"]
    assert (saved.step, w.ids) == (2, None)
    assert_array_equal([w.values, *w.state], np.full((2, 3, 2), [[[-1.25]], [[1.5]]]))
    assert_allclose(emb.lookup(IDS), -1 - 0.5**0.5, rtol=1e-6)
    assert_array_equal(emb.state[0][np.isin(emb.ids, IDS)], np.full((3, 2), 2))
    client = connect(fixture_tables(number), restore=FIXTURES[number])
    assert client.steps == 2
    assert client.evict("é/emb", unused_for=1) == number - 1  # format 2 has an old row, id 77
    pulled = client.push_pull({"w": np.ones((3, 2)), "é/emb": (np.ones((3, 2)), IDS)}, step=True)
    assert_array_equal(pulled["w"], np.full((3, 2), -2.125))
    assert_allclose(pulled["é/emb"], -1 - 0.5**0.5 - 3**-0.5, rtol=1e-6)


def test_format_2_has_extra_and_the_initial_rows_of_the_first_release():
    saved = ps.load(FIXTURES[2])
    order = saved.extra["state"][0].pop("order")
    assert (order.tolist(), order.dtype) == ([2, 0, 1], "i2")
    assert saved.extra == {"epoch": 1, "note": "é", "state": [{}, None]}
    rows = [[1.8988616466522217, 2.188800811767578], [0.9592792987823486, 0.9204481840133667]]
    assert saved.tables["random"].ids.tolist() == [8]
    assert saved.tables["random"].lookup([8, 9]).tolist() == rows
    old = ps.load(FIXTURES[1], "é/emb")
    assert (old.extra, list(old.tables)) == ({}, ["é/emb"])
    with pytest.raises(ConfigError, match="no row 6, and format 1"):
        old.tables["é/emb"].lookup([5, 6])


@pytest.mark.parametrize(
    "options",
    [
        {"init": [2**63 - 1, 2], "dtype": "i8"},
        {"init": 0.1},
        {"init": ps.Normal(np.array([0.0, 2.0]))},
        {"init": ps.Uniform(-1, 2), "seed": -5},
    ],
)
def test_a_saved_table_looks_up_as_the_servers_do(tmp_path, options):
    client = connect({"t": ps.Sparse(2, **options)}, staleness=None)
    client.push("t", np.full((4, 2), -1), [9, -3, 4, 0])
    client.remove("t", [4])
    client.save(tmp_path)
    table, ids = ps.load(tmp_path).tables["t"], [[4, 9], [100, -3]]
    assert table.ids.tolist() == [-3, 0, 9]
    assert_array_equal(table.lookup(ids), client.pull("t", ids), strict=True)


def test_extra_comes_back_and_is_replaced_with_the_rest(tmp_path):
    client, generator = connect({"w": ps.Dense(1)}), np.random.default_rng(1)
    arrays = [np.array(3.0), np.zeros((0, 2)), np.array(["a", "é"]), np.eye(3, dtype=">i4")[::2].T]
    plain = {"rng": generator.bit_generator.state, "best": float("inf"), "": '"\n\ud800'}
    client.save(tmp_path, extra={"arrays": arrays, "pair": (np.int8(1), np.True_), **plain})
    extra = ps.load(tmp_path, tables=[]).extra
    for loaded, given in zip(extra.pop("arrays"), arrays, strict=True):
        assert_array_equal(loaded, given, strict=True)
    assert extra == {"pair": [1, True], **plain}
    client.save(tmp_path)
    assert (ps.load(tmp_path).extra, len(list(tmp_path.iterdir()))) == ({}, 2)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ([1], "Give a dict"),
        ({"a": [{1: 2}]}, r"extra\['a'\]\[0\] has the key 1"),
        ({"a": {3}}, r"extra\['a'\] is \{3\}"),
        ({"a": np.array([None])}, "no pickle"),
        ({"a": "x" * (17 << 20)}, "16 MiB"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_bad_extra_leaves_the_last_checkpoint(tmp_path, extra, message):
    client = connect({"w": ps.Dense(1)})
    client.save(tmp_path, extra={"kept": 1})
    with pytest.raises(ConfigError, match=message):
        client.save(tmp_path, extra=extra)
    assert ps.load(tmp_path).extra == {"kept": 1}


@FORMATS
@pytest.mark.parametrize("source", ["folder", "arrays", "loaded"])
def test_a_warm_start_takes_only_values(number, source):
    tables = {
        "w": ps.Dense((3, 2), ps.SGD(1, 0.5), dtype="f8"),
        "é/emb": ps.Sparse(2, ps.Adam(0.5), init=9),
        "new": ps.Dense(1, init=4),
    }
    given = ps.load(FIXTURES[number]).tables if source == "loaded" else FIXTURES[number]
    if source == "arrays":
        w, emb = map(ps.load(given).tables.get, ("w", "é/emb"))
        given = {"w": w.values, "é/emb": (emb.ids, emb.values), "unwanted": [1]}
    client = connect(tables, warm_start=given)
    assert (client.steps, client.pull("new")) == (0, 4)
    pulled = client.push_pull({"w": np.ones((3, 2)), "é/emb": (np.ones((2, 2)), [5, 6])}, step=True)
    assert (pulled["w"] == -2.25).all()
    assert_allclose(pulled["é/emb"][:, 0], [-1.5 - 0.5**0.5, 8.5], rtol=1e-6)


def test_a_matrix_starts_rows_from_0_and_restore_comes_first():
    client = connect({"t": ps.Sparse(2)}, warm_start={"t": np.eye(2)})
    assert client.pull("t", [1, 0, 2]).tolist() == [[0, 1], [1, 0], [0, 0]]
    resumed = connect(fixture_tables(1), restore=FIXTURES[1], warm_start={"w": np.ones((3, 2))})
    assert (resumed.steps, resumed.pull("w").max()) == (2, -1.25)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"warm_start": FIXTURES[2]}, r"'w' is Dense\(\(3, 2\)\).* here it is Dense\(\(6,\)\)"),
        ({"restore": FIXTURES[1]}, r"'t' is absent; here it is Sparse.*warm_start="),
        ({"warm_start": {"W": np.ones(6)}}, "has 'W', but the tables are 'w', 't'"),
        ({"warm_start": {"w": np.ones(5)}}, r"warm start of 'w' has shape \(5,\)"),
        ({"warm_start": {"t": ([1, 1], np.ones((2, 2)))}}, "repeats an id"),
        ({"warm_start": {"t": ([1], np.ones((2, 2)))}}, r"Give \(1, 2\)"),
        ({"warm_start": {"t": np.eye(2), "t.ids": [4, 5]}}, r"has 't.ids'.*\(ids, rows\)"),
        ({"warm_start": {"t": [[1], [[1, 2]]]}}, "go in a tuple"),
        ({"warm_start": [1]}, "Give a folder, or a dict"),
    ],
)
def test_a_start_that_does_not_fit_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        connect({"w": ps.Dense(6), "t": ps.Sparse(2)}, **options)


# Damage


def everything(folder):
    saved = ps.load(folder)
    tables = [(t.name, t.ids, t.values, t.state) for t in saved.tables.values()]
    return repr((saved.step, saved.extra, tables))


def refusals(folder, number):
    """Of ``load`` and of a restore. Any other exception fails the test."""
    messages = []
    for read in (ps.load, lambda folder: connect(fixture_tables(number), restore=folder)):
        try:
            read(folder)
        except ConfigError as error:
            messages.append(str(error))
    return messages


@pytest.fixture
def bounded_memory():
    """Any attempt at a large allocation fails, and so fails the test."""
    connect({"w": ps.Dense(1)})  # its imports do not count
    before = resource.getrlimit(resource.RLIMIT_AS)
    room = psutil.Process().memory_info().vms + (200 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (room, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


def mangled(data, chance):
    at = chance.randrange(len(data))
    return chance.choice(
        [
            data[:at],
            data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :],
            data[:at] + data[at + chance.randint(1, 40) :],
            data[:at] + chance.choice([b"9" * 12, b"[" * 5000, chance.randbytes(5)]) + data[at:],
        ]
    )


@FORMATS
def test_a_damaged_file_is_refused_by_name(tmp_path, number, bounded_memory):
    folder, chance = shutil.copytree(FIXTURES[number], tmp_path / "copy"), random.Random(number)
    whole, paths = everything(folder), sorted(folder.iterdir())
    for path in paths * 3 + [folder / "manifest.json"] * 200:
        original = path.read_bytes()
        path.write_bytes(mangled(original, chance))
        if messages := refusals(folder, number):
            assert all(str(path) in message for message in messages)
        else:  # only white space has changed
            assert (path.name, everything(folder)) == ("manifest.json", whole)
        path.write_bytes(original)


@pytest.mark.parametrize("name", ["manifest.json", "part-*-0-0-0.npy"])
@pytest.mark.parametrize("how", ["absent", "pipe", "folder", "a terabyte"])
def test_what_stands_in_a_files_place_is_not_read(tmp_path, name, how, bounded_memory):
    (path,) = shutil.copytree(FIXTURES[2], tmp_path / "copy").glob(name)
    if how == "a terabyte":
        os.truncate(path, 1 << 40)
    else:
        path.unlink()
        {"absent": str, "pipe": os.mkfifo, "folder": os.mkdir}[how](path)
    assert [str(path) in message for message in refusals(path.parent, 2)] == [True, True]


def sign(folder, stored):
    text = json.dumps(stored["content"], sort_keys=True, separators=(",", ":"))
    stored["sha256"] = hashlib.sha256(text.encode()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(stored))


def places(value):
    """Each container within it, with each of its keys."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@FORMATS
def test_a_faulty_writer_gets_a_refusal_and_no_other_error(tmp_path, number, bounded_memory):
    """Its checksums are right, so only the reader's own checks stand in the way."""
    folder, chance = shutil.copytree(FIXTURES[number], tmp_path / "copy"), random.Random(number)
    text, refused = (folder / "manifest.json").read_text(), 0
    odd = [None, True, -1, 0, 1, 10**12, 10**30, 0.5, "", "object", "../x", [], [10**12], {}]
    for _ in range(250):
        stored = json.loads(text)
        holder, key = chance.choice(list(places(stored["content"])))
        other, its_key = chance.choice(list(places(json.loads(text)["content"])))
        holder[key] = chance.choice([*odd, other[its_key]])
        if chance.random() < 0.2:
            del holder[key]
        sign(folder, stored)
        messages = refusals(folder, number)
        assert all(str(folder) in message for message in messages)
        refused += bool(messages)
    assert refused > 200
    for _ in range(100):
        stored = json.loads(text)
        file = chance.choice([h for h, key in places(stored["content"]) if key == "sha256"])
        path = folder / file["name"]
        original = path.read_bytes()
        path.write_bytes(data := mangled(original, chance))
        file |= {"sha256": hashlib.sha256(data).hexdigest(), "bytes": len(data)}
        sign(folder, stored)
        assert all(str(folder) in message for message in refusals(folder, number))
        path.write_bytes(original)


@pytest.mark.parametrize("fault", ["a part is missing", "an id is repeated", "newer"])
def test_a_checkpoint_that_would_give_wrong_values_is_refused(tmp_path, fault):
    folder = shutil.copytree(FIXTURES[2], tmp_path / "copy")
    stored = json.loads((folder / "manifest.json").read_text())
    tables = stored["content"]["tables"]
    if fault == "a part is missing":
        tables["w"]["parts"].pop()
    elif fault == "an id is repeated":
        first, second = (part["files"] for part in tables["é/emb"]["parts"])
        for source, target in zip(first, second, strict=True):
            shutil.copy(folder / source["name"], folder / target["name"])
            target |= source | {"name": target["name"]}
    else:
        stored["format"] = 3
    sign(folder, stored)
    expected = "manifest.json " + ("has format 3" if fault == "newer" else "is damaged")
    assert [expected in message for message in refusals(folder, 2)] == [True, True]
