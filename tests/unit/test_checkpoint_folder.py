"""A checkpoint folder that others use too. jobs/test_checkpoints.py has the tests with servers."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT

import rolemaker
from rolemaker import ConfigError, ps
from rolemaker.ps import checkpoint, checkpoint_folder, parts
from rolemaker.ps.manifest import Manifest

TABLES = {"a": ps.Dense(3), "b": ps.Dense(2)}


def save(folder, value):
    with ps.connect(rolemaker.init(), TABLES) as client:
        client.push_pull({"a": [value] * 3, "b": [value] * 2}, step=True)
        client.save(folder)


def restored(folder):
    a, b = ps.connect(rolemaker.init(), TABLES, restore=folder).pull(["a", "b"])
    (value,) = {*a, *b}
    return value


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture(params=["locks", "no locks"])
def has_locks(request, monkeypatch):
    """Lustre refuses flock in this way unless it is mounted with the option."""

    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if request.param == "no locks":
        monkeypatch.setattr(fcntl, "flock", refuse)
    return request.param == "locks"


def interpose(monkeypatch, name, action, module=checkpoint):
    """Run ``action`` once, just after the next call of that function."""
    real = getattr(module, name)

    def once(*arguments, **keywords):
        monkeypatch.setattr(module, name, real)
        result = real(*arguments, **keywords)
        action()
        return result

    monkeypatch.setattr(module, name, once)


def test_a_whole_save_in_the_middle_of_another(tmp_path, monkeypatch, has_locks):
    interpose(monkeypatch, "write_part", lambda: save(tmp_path, 2))
    if has_locks:
        save(tmp_path, 1)
    else:
        with pytest.raises(ConfigError, match="locks do not work"):
            save(tmp_path, 1)
    assert (restored(tmp_path), len(contents(tmp_path))) == (1 if has_locks else 2, 3)


def test_savers_that_always_overlap_do_not_starve_each_other(tmp_path, monkeypatch, has_locks):
    with contextlib.ExitStack() as other:
        interpose(
            monkeypatch,
            "write_part",
            lambda: other.enter_context(checkpoint_folder.saving(tmp_path)),
        )
        save(tmp_path, 1)
    assert (restored(tmp_path), len(contents(tmp_path))) == (1, 3)


def test_a_save_in_the_middle_of_a_restore(tmp_path, monkeypatch, has_locks):
    save(tmp_path, 1)
    interpose(monkeypatch, "read", lambda: save(tmp_path, 2), parts)
    assert restored(tmp_path) == (1 if has_locks else 2)
    save(tmp_path, 3)
    assert len(contents(tmp_path)) == 3


def test_racing_savers_always_leave_a_whole_checkpoint(tmp_path, has_locks):
    def race(value):
        try:
            save(tmp_path, value)
        except ConfigError as error:
            assert not has_locks, error

    save(tmp_path, 9)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(25):
            list(pool.map(race, range(4)))
            assert restored(tmp_path) in (0, 1, 2, 3, 9)
    save(tmp_path, 5)
    assert len(contents(tmp_path)) == 3


@pytest.mark.parametrize(
    "text",
    ['{"name": "my dataset"}', "", "[1]", '{"format": 1}', '{"format": 7}', "\ufeffnot JSON"],
)
def test_the_users_own_manifest_is_refused_and_nothing_changes(tmp_path, text):
    (tmp_path / "manifest.json").write_text(text)
    before = contents(tmp_path)
    with pytest.raises(ConfigError, match=r"manifest\.json (is not a checkpoint's|has format 7)"):
        save(tmp_path, 1)
    assert contents(tmp_path) == before


def test_a_manifest_that_appears_during_the_save_or_is_no_file(tmp_path, monkeypatch):
    path = tmp_path / "manifest.json"
    interpose(monkeypatch, "write_part", lambda: path.write_text("{}"))
    with pytest.raises(ConfigError, match="Move it away"):
        save(tmp_path, 1)
    assert contents(tmp_path) == {"manifest.json": b"{}"}
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(ConfigError, match="Move it away"):
        save(tmp_path, 1)


def test_a_damaged_checkpoint_is_replaced_and_a_newer_one_is_not(tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/checkpoint-format-1", tmp_path / "copy")
    path = folder / "manifest.json"
    whole = path.read_text()
    path.write_text(json.dumps(json.loads(whole) | {"format": 3}))
    before = contents(folder)
    with pytest.raises(ConfigError, match="Upgrade rolemaker"):
        save(folder, 1)
    assert contents(folder) == before
    path.write_text(whole[:500])
    save(folder, 1)
    assert (restored(folder), len(contents(folder))) == (1, 3)


def test_a_save_that_commits_while_another_cleans_up(tmp_path, monkeypatch):
    """The cleaner listed the folder when that save had only its draft."""
    save(tmp_path, 1)
    token = next(tmp_path.glob("part-*")).name.split("-")[1]
    listings, listdir = [[f"manifest-{token}.draft"]], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listings.pop() if listings else listdir(path))
    with checkpoint_folder.saving(tmp_path):
        assert (listings, restored(tmp_path)) == ([], 1)


def test_a_copied_draft_does_not_condemn_the_checkpoint_that_it_became(tmp_path):
    """As in a folder that was copied during a save, and again after it."""
    save(tmp_path, 1)
    token = next(tmp_path.glob("part-*")).name.split("-")[1]
    (tmp_path / f"manifest-{token}.draft").touch()
    with checkpoint_folder.saving(tmp_path):
        assert restored(tmp_path) == 1
    assert len(contents(tmp_path)) == 3


def test_the_manifest_has_the_bytes_of_format_1():
    folder = ROOT / "tests/data/checkpoint-format-1"
    assert Manifest.read(folder).encode() == (folder / "manifest.json").read_bytes()
