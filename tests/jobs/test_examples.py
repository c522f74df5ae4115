import re
import sys

import numpy as np
import pytest
from support import ROOT, execute, mpirun, succeeded, versions


@pytest.mark.parametrize("example", versions("job.py"))
def test_the_main_job_on_fewer_files_than_workers_and_alone(example, tmp_path):
    file = tmp_path / "é b.bin"
    file.write_bytes(b"\xff\n\0\nlast")
    for outcome in (mpirun(4, example, file), execute([sys.executable, example, tmp_path])):
        assert succeeded(outcome).endswith("1 files, 8 bytes, 2 lines\n")
        assert outcome.stderr == ""


def test_the_straggler_example():
    outcome = mpirun(4, ROOT / "examples/straggler.py", env={"ROLEMAKER_STATS": 1})
    assert succeeded(outcome) == "" and "worker 0: waited" in outcome.stderr
    assert re.search(r"span 'load' +12 ", outcome.stderr)


@pytest.mark.parametrize("example", versions("task_farm.py"))
def test_the_task_farm(example):
    assert succeeded(mpirun(4, example, 1_000_000)) == "78498 primes below 1000000\n"


@pytest.mark.parametrize("example", versions("elastic.py"))
def test_the_elastic_example_resumes_at_another_size(example, tmp_path):
    alone = succeeded(execute([sys.executable, example, tmp_path / "alone.json", 20]))
    succeeded(execute([sys.executable, example, tmp_path / "resumed.json", 10]))
    resumed = succeeded(mpirun(2, example, tmp_path / "resumed.json", 20)).splitlines()
    assert resumed == ["restart 0: 2 workers, from step 10", alone.splitlines()[-1]]


@pytest.mark.parametrize(
    "example",
    [*versions("ps_softmax.py"), *versions("all_reduce_softmax.py"), *versions("ps_sparse.py")],
)
def test_the_examples_learn_the_digits(example):
    n = {"ps_softmax": 8, "all_reduce_softmax": 2, "ps_sparse": 3}[example.stem]
    output = succeeded(mpirun(n, example, timeout=200))
    assert float(re.search(r"accuracy ([\d.]+)%", output)[1]) >= 95


@pytest.mark.parametrize("example", versions("ps_consistency.py"))
def test_the_consistency_example_plots(example, tmp_path):
    # One worker: a second might spend all of the example's two seconds waiting for it to load.
    outcome = mpirun(2, example, tmp_path / "plot.png", timeout=200)
    assert succeeded(outcome).count(" steps, loss ") == 3
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_heat_stencil_equals_the_serial_result(tmp_path):
    example, plate, expected = ROOT / "examples/heat.py", np.zeros((98, 98)), []
    plate[0] = 100
    for step in range(1, 121):
        above, below, left, right = (
            plate[:-2, 1:-1],
            plate[2:, 1:-1],
            plate[1:-1, :-2],
            plate[1:-1, 2:],
        )
        plate[1:-1, 1:-1] = (above + below + left + right) / 4
        if step in (50, 100, 120):
            expected.append(plate[1:-1, 1:-1].copy())
    succeeded(mpirun(7, example, tmp_path / "tiled.npy", 120))
    succeeded(execute([sys.executable, example, tmp_path / "alone.npy", 120]))
    for name in ("tiled.npy", "alone.npy"):
        assert np.array_equal(np.load(tmp_path / name), expected)
