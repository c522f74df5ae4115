"""Checkpoint folders beside other jobs, and on a disk that fills up."""

import os
import shutil
import sys

from support import caught, execute, need, succeeded, write_script

import rolemaker
from rolemaker import ps
from rolemaker.ps import checkpoint_folder
from rolemaker.testing import run

TABLES = {"w": ps.Dense(4)}


def train_and_save(job, folder, value):
    if job.is_server():
        ps.serve(job, TABLES)
        return
    with ps.connect(job) as client:
        client.push_pull("w", [value] * 4, step=True)
        client.save(folder)


def test_servers_restore_only_equal_checkpoints(tmp_path):
    def restore(job, *names):
        if job.is_server():
            name = names[job.role_rank]
            return caught(ps.serve, job, TABLES, restore=name and tmp_path / name)
        try:
            with ps.connect(job) as client:
                return client.pull("w").tolist()
        except rolemaker.ConfigError as error:
            return str(error)

    def body(job):
        for name, value in {"a": 1, "b": 50, "like a": 1}.items():
            train_and_save(job, tmp_path / name, value)
        job.barrier()
        results = [restore(job, "a", other) for other in ("b", None, "like a")]
        refusal = job.is_server() and str(restore(job, "a", "absent"))
        return [*results, restore(job, None, None)], refusal

    (_, first), (_, second), ((mixed, half, equal, fresh), _) = run(body, 3, "server:2,worker:1")
    assert "restored different checkpoints" in mixed
    assert [row.split()[-1] for row in mixed.splitlines()[1:3]] == [
        str(tmp_path / name) for name in "ab"
    ]
    assert "server 1  no checkpoint" in half
    assert (equal, fresh) == ([1] * 4, [0] * 4)
    assert first == second
    assert "absent/manifest.json cannot be read" in first


def test_servers_agree_when_a_save_comes_between_their_restores(tmp_path):
    def body(job):
        alone = job.world.split(job.rank)
        train_and_save(job, tmp_path, 1)
        job.barrier()
        if job.is_worker():
            job.world.recv(0)
            with ps.connect(job, TABLES, group=alone) as other:
                other.push_pull("w", [2] * 4, step=True)
                other.save(tmp_path)
            job.world.send(None, 1)
            with ps.connect(job) as client:
                return client.pull("w").tolist()
        if job.rank == 0:
            hold = checkpoint_folder._read_and_hold
            checkpoint_folder._read_and_hold = lambda *a: (hold(*a), job.world.send(None, 2))[0]
        else:
            job.world.recv(2)
        return ps.serve(job, TABLES, restore=tmp_path)

    assert run(body, 3, "server:2,worker:1")[2] == [1] * 4
    assert ps.connect(rolemaker.init(), TABLES, restore=tmp_path).pull("w").tolist() == [2] * 4


def test_a_full_disk(tmp_path):
    need(os.geteuid() == 0 and shutil.which("unshare"), "root, to mount a small file system")
    source = """
    import numpy as np
    from pathlib import Path
    from rolemaker import ps

    folder, job = Path(sys.argv[1]), rolemaker.init()
    tables = {"large": ps.Dense(25_000), "small": ps.Dense(1100)}
    client = ps.connect(job, tables, staleness=None)
    client.save(folder)
    before, filler, failures = set(folder.iterdir()), folder / "filler", 0
    client.push({"large": np.ones(25_000), "small": np.ones(1100)})
    for room in range(0, 1 << 20, 4096):  # the disk fills at every page of the save in turn
        filler.write_bytes(b"")
        filler.write_bytes(bytes(os.statvfs(folder).f_bavail * 4096 - room))
        try:
            client.save(folder)
            break
        except rolemaker.ConfigError as error:
            assert "No space left" in str(error), error
            assert set(folder.iterdir()) == before | {filler}
            assert not ps.connect(job, tables, restore=folder).pull("small").any()
            failures += 1
    print(failures, ps.connect(job, tables, restore=folder).pull("small").sum())

    filler.unlink()  # now the disk is full of what a killed saver left
    (folder / "part-0123456789ab-0-0-0.npy").write_bytes(bytes(os.statvfs(folder).f_bavail * 4096))
    client.save(folder)
    """
    (disk := tmp_path / "disk").mkdir()
    mounted = [
        "unshare",
        "-m",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none "$0" && exec "$@"',
        disk,
    ]
    outcome = execute([*mounted, sys.executable, write_script(tmp_path, source), disk])
    assert succeeded(outcome) == "28 1100.0\n"
