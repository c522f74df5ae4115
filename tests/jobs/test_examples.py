import sys
import sysconfig
from pathlib import Path

from support import ROOT, execute, mpirun, succeeded

EXAMPLES = ROOT / "examples"


def serial_count(files):
    contents = [path.read_bytes() for path in files]
    lines = sum(content.count(b"\n") for content in contents)
    return f"{len(files)} files, {sum(map(len, contents))} bytes, {lines} lines"


def test_the_main_job_equals_a_serial_count():
    sources = Path(sysconfig.get_path("stdlib")).rglob("*.py")
    expected = serial_count([path for path in sources if "site-packages" not in path.parts])
    outcome = mpirun(8, EXAMPLES / "job.py")
    *table, result = succeeded(outcome).splitlines()
    assert (result, outcome.stderr) == (expected, "")
    assert [row.split()[1] for row in table[1:]] == ["server", "worker"] * 4


def test_the_main_job_on_fewer_files_than_workers_and_alone(tmp_path):
    file = tmp_path / "é b.bin"
    file.write_bytes(b"\xff\n\0\nlast")
    for outcome in (
        mpirun(4, EXAMPLES / "job.py", file),
        execute([sys.executable, EXAMPLES / "job.py", tmp_path]),
    ):
        assert succeeded(outcome).endswith("1 files, 8 bytes, 2 lines\n")


def test_the_task_farm():
    outcome = mpirun(4, EXAMPLES / "task_farm.py", 1_000_000)
    assert succeeded(outcome) == "78498 primes below 1000000\n"
