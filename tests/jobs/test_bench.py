import csv
import importlib.util
import json
import sys

import pytest
from support import execute, mpirun, need, succeeded

from rolemaker.bench.options import Options
from rolemaker.bench.sweep import Sweep
from rolemaker.testing import run

BENCH = ["-m", "rolemaker", "bench", "--seconds", "0.002"]


def test_it_starts_its_own_ranks_and_writes_files(tmp_path):
    files = ["--csv", tmp_path / "rows.csv", "--plot", tmp_path / "plot.png"]
    options = ["-n", 3, "--sizes", "8,100 KiB", "--no-gloo", *files]
    text = succeeded(execute([sys.executable, *BENCH, *options], timeout=200))
    assert text.startswith("# rolemaker:")
    assert "3 ranks on " in text
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    assert [row["bytes"] for row in rows] == ["0", *["8", "102400"] * 4]
    assert all(row["wrong"] == "0" and float(row["mpi4py_us"]) > 0 for row in rows)
    row = rows[2]
    assert float(row["busbw_gbs"]) == pytest.approx(102.4 / float(row["time_us"]) * 4 / 3)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_chosen_group_dtype_and_op_under_mpirun():
    options = ["--layout", "symmetric", "--group", "worker", "--dtype", "float16", "--op", "mean"]
    outcome = mpirun(4, *BENCH, *options, "--sizes", "70K", "--no-gloo", "--json", timeout=200)
    rows = json.loads(succeeded(outcome))["rows"]
    assert [(row["ranks"], row["wrong"]) for row in rows] == [(2, 0)] * 5


def test_gloo_stands_beside_when_torch_is_installed():
    need(importlib.util.find_spec("torch"), "torch")
    outcome = mpirun(
        2, *BENCH, "--sizes", "8", "--json", env={"GLOO_SOCKET_IFNAME": "lo"}, timeout=200
    )
    assert [bool(row["gloo_us"]) for row in json.loads(succeeded(outcome))["rows"]] == [
        1,
        1,
        1,
        1,
        0,
    ]


def test_wrong_values_are_counted():
    def body(job):
        right = job.world.all_gather

        def spoiled(x, out=None):
            result = right(x, out)
            if out is not None:
                out[:3] += 1
            return result

        job.world.all_gather = spoiled
        return Sweep(job.world, Options("int32", iterations=1)).measure("all_gather", 64)["wrong"]

    assert run(body, 2) == [6, 6]


@pytest.mark.parametrize(
    "options", [["--sizes", "9T"], ["--csv", "/absent/rows"], ["--group", "x"]]
)
def test_bad_options_get_one_clear_error(options):
    outcome = mpirun(2, *BENCH, *options)
    assert outcome.status != 0
    assert options[1] in outcome.stderr
    assert "Traceback" not in outcome.stderr
