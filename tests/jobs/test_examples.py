import re
import sys

import pytest
from support import execute, mpirun, succeeded, versions


@pytest.mark.parametrize("example", versions("job.py"))
def test_the_main_job_on_fewer_files_than_workers_and_alone(example, tmp_path):
    file = tmp_path / "é b.bin"
    file.write_bytes(b"\xff\n\0\nlast")
    for outcome in (mpirun(4, example, file), execute([sys.executable, example, tmp_path])):
        assert succeeded(outcome).endswith("1 files, 8 bytes, 2 lines\n")
        assert outcome.stderr == ""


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
