"""examples/recommender.py, and its reading of ratings."""

import importlib
import importlib.util
import re
import sys

import numpy as np
import pytest
from support import ROOT, execute, mpirun, need, succeeded

import rolemaker
from rolemaker import ps

EXAMPLE = ROOT / "examples/recommender.py"
ROWS = [(196 + at, 2**40 - at, (1 + at % 10) / 2) for at in range(12)]


@pytest.fixture
def ratings(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    return importlib.import_module("ratings")


@pytest.fixture
def recommender(ratings):
    need(importlib.util.find_spec("torch"), "torch")
    return importlib.import_module("recommender")


def text(line, header="", rows=ROWS):
    return header + "".join(line.format(*row, at=at) for at, row in enumerate(rows))


FILES = {
    "u.data": text("{}\t{}\t{:g}\t881250949\n"),
    "ratings.dat": text("{}::{}::{:g}::978300760\n"),
    "ratings.csv": text("{},{},{},964982703\r\n", "userId,movieId,rating,timestamp\r\n"),
    "spreadsheet": text('"{}","{}","{}"\r\n', '\ufeff"User ID","Item ID","Rating"\r\n') + ",,\r\n",
    "BOM, no header, blank last line": "\ufeff" + text("{},{},{}\n") + "\n",
    "no last newline": text("{}::{}::{}::1\n").strip(),
    "index": text("{at},{},{},{},1\n", ",userId,movieId,rating,timestamp\n"),
    "index, no header": text("{at},{},{},{},1\n"),
    "index, numbered columns": text("{at},{},{},{}\n", ",0,1,2\n"),
    "numbered columns": text("{}\t{}\t{}\t1\n", "0\t1\t2\t3\n"),
    "reordered": text('{2},"Heat, The",{1}.0,{0}\n', "rating,title,movie_id,user_id\n"),
}


@pytest.mark.parametrize("form", FILES)
def test_ratings_as_people_save_them(ratings, tmp_path, form):
    (tmp_path / "file").write_bytes(FILES[form].encode())
    columns = ratings.read(tmp_path / "file")
    assert list(zip(*columns, strict=True)) == ROWS
    assert [column.dtype for column in columns] == [np.int64, np.int64, np.float32]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "line 1: fewer than 3 fields"),
        (b"1|Toy Story (1995)|01-Jan-1995\n", "line 1: fewer than 3 fields"),
        (b"PK\3\4\0\xff\xfe", "line 1: "),
        (b"userId,movieId,tag,timestamp\n1,2,fun,3\n", "line 1: the header does not name"),
        (b"userId,movieId,rating\n", "line 1: .*fewer than 10 ratings"),
        (b"1::F::1::10::48067\n", "line 1: .*'F'"),
        (b"1,2,3,4\n\n1,2,3\n", "line 3: 3 fields, where the first line has 4"),
        (b"1,2,3\n1,2,nan\n", "line 2: the rating is nan"),
        (b"1,2,3\n1,2,881250949\n", "line 2: the rating is 881250949"),
        (b"1,2,3\n1.5,2,3\n", "line 2: .*'1.5'"),
        (b"1,2,3\n1,99999999999999999999,3\n", "line 2: .*too (big|large)"),
    ],
)
def test_a_bad_ratings_file_is_refused_with_its_line(ratings, tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match=f"file, {message}.*Each line needs"):
        ratings.read(tmp_path / "file")


def serial_torch(recommender, steps):
    """The example's model, with torch's own embeddings and optimizers."""
    import torch

    torch.manual_seed(0)
    model, sampler = recommender.Recommender(), np.random.default_rng(0)
    training, _ = recommender.load(None)
    tables = rolemaker.torch.tables(model, dense=ps.SGD(0), sparse=ps.SGD(0))
    with rolemaker.init() as job, ps.connect(job, tables) as client:
        for name in ("users", "items"):
            first_rows = torch.tensor(client.pull(name, np.arange(2000)))
            setattr(model, name, torch.nn.Embedding.from_pretrained(first_rows, freeze=False))
    optimizers = [
        torch.optim.Adam([model.mean, *model.deep.parameters()], 1e-3),
        torch.optim.Adagrad([model.users.weight, model.items.weight], 0.05, eps=1e-4),
    ]
    seen = {"users": set(), "items": set()}
    for _ in range(steps):
        rows = sampler.integers(len(training[0]), size=recommender.BATCH)
        users, items, stars = (column[rows] for column in training)
        model.zero_grad()
        torch.nn.functional.mse_loss(model(users, items), stars).backward()
        for optimizer in optimizers:
            optimizer.step()
        seen["users"].update(users.tolist())
        seen["items"].update(items.tolist())
    arrays = {name: each.numpy() for name, each in model.state_dict().items()}
    for name, ids in seen.items():
        arrays[f"{name}.ids"] = np.array(sorted(ids))
        arrays[name] = arrays.pop(f"{name}.weight")[sorted(ids)]
    return arrays


def exported(folder):
    with np.load(folder / "model.npz", allow_pickle=False) as arrays:
        return dict(arrays)


def test_on_servers_it_equals_serial_torch_also_when_resumed(recommender, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", f"--folder={tmp_path}", "--steps=10"])
    recommender.main()
    output = succeeded(mpirun(5, EXAMPLE, "--folder", tmp_path, "--steps", 120, timeout=200))
    step, error, baseline = map(float, re.findall(r"[\d.]+", output.splitlines()[-1]))
    assert step == 120
    assert error < 0.7 * baseline
    ours, serial = exported(tmp_path), serial_torch(recommender, 120)
    assert ours.keys() == serial.keys()
    for name in serial:
        np.testing.assert_allclose(ours[name], serial[name], rtol=0, atol=1e-5, err_msg=name)


def test_a_resumed_run_equals_a_straight_one(recommender, ratings, tmp_path, monkeypatch, capsys):
    file = tmp_path / "ratings.dat"
    file.write_text(text("{}::{}::{}::1\n", rows=zip(*ratings.made_up(3000), strict=True)))
    straight = succeeded(
        execute([sys.executable, EXAMPLE, file, "--folder", tmp_path, "--steps=30"])
    )
    for steps in (13, 30, 30):
        arguments = [str(file), f"--folder={tmp_path}/resumed", f"--steps={steps}"]
        monkeypatch.setattr(sys, "argv", ["", *arguments])
        recommender.main()
    assert straight.startswith("step 30: held-out RMSE")
    assert capsys.readouterr().out.endswith(2 * straight)
    np.testing.assert_equal(exported(tmp_path / "resumed"), exported(tmp_path))
    other = execute([sys.executable, EXAMPLE, "--folder", tmp_path])
    assert (other.status, "trained on other ratings" in other.stderr) == (1, True)
    with pytest.raises(SystemExit, match=r"No such file.*absent\.csv"):
        recommender.load(tmp_path / "absent.csv")
