"""What must work on every supported MPI library. .ci/test-libraries runs it on each."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import servers
from support import (
    LAUNCH,
    ROOT,
    by_hand,
    execute,
    execute_all,
    is_mpich,
    mpirun,
    need,
    serial_count,
    succeeded,
    write_script,
)

pytestmark = pytest.mark.every_mpi

DOCTOR = [sys.executable, "-m", "rolemaker", "doctor"]
_SYMMETRIC = "import rolemaker; rolemaker.MPISymmetricRoleMaker().generate_role()"


@pytest.fixture(params=["mpirun", "rolemaker launch", "by hand"])
def start(request):
    """A function that runs Python on so many ranks, and returns all that they print."""
    if request.param != "mpirun":
        request.getfixturevalue("mpich")

    def start(n, *arguments, env=None, timeout=200):
        env = env or {}
        if request.param == "mpirun":
            outcomes = [mpirun(n, *arguments, env=env, timeout=timeout)]
        elif request.param == "rolemaker launch":
            options = ["-n", n, "--no-prefix", "--no-python", sys.executable]
            outcomes = [execute([*LAUNCH, *options, *arguments], env, timeout)]
        else:
            commands = [([sys.executable, *arguments], own | env) for own in by_hand(n)]
            outcomes = execute_all(commands, timeout)
        return "".join(map(succeeded, outcomes))

    return start


def test_doctor_on_the_expected_library():
    report = succeeded(execute(DOCTOR, timeout=200))
    assert f"MPI library    {os.environ.get('EXPECTED_MPI', '')}" in report
    assert "2 ranks: sum 2 over shm" in report


def test_the_main_job_on_8_ranks(start):
    sources, arguments = Path(sysconfig.get_path("stdlib")).rglob("*.py"), []
    if "EXPECTED_MPI" in os.environ:  # fewer files say as much about another library
        sources = arguments = list(ROOT.glob("rolemaker/*/*.py"))
    expected = serial_count([path for path in sources if "site-packages" not in path.parts])
    *table, result = start(8, ROOT / "examples/job.py", *arguments).splitlines()
    assert result == expected
    assert [row.split()[1] for row in table[1:]] == ["server", "worker"] * 4


@pytest.mark.skipif("EXPECTED_MPI" not in os.environ, reason="test_world.py runs these, and more")
@pytest.mark.parametrize(
    ("start", "transport", "names"),
    [("mpirun", "mpi", ["against_numpy", "groups"]), ("by hand", "shm", ["groups"])],
    indirect=["start"],
)
def test_collectives_against_numpy(start, transport, names):
    """On shared memory only the making of groups involves the library."""
    # pytest-mpi would start MPI before the world is formed.
    main = "import pytest, rolemaker; rolemaker.init().close(); exit(pytest.main())"
    options = ["--with-mpi", "-q", "-x", "-p", "no:cacheprovider", "--tb=short"]
    files = [ROOT / f"tests/world/test_{name}.py" for name in names]
    env = {"EXPECTED_TRANSPORT": transport, "ROLEMAKER_TRANSPORT": transport.replace("shm", "auto")}
    assert len(re.findall(r"\d+ passed", start(3, "-c", main, *options, *files, env=env))) == 3


def test_a_parameter_server_job(start, tmp_path):
    source = """
    import numpy as np
    from rolemaker import ps

    tables = {"w": ps.Dense(600_000, ps.SGD(0.5)), "rows": ps.Sparse(2, ps.SGD(1))}
    with rolemaker.init("server:2,worker:*") as job:
        assert job.world.transport == "shm"
        for folder in (None, sys.argv[1]):
            if job.is_server():
                ps.serve(job, tables, restore=folder)
                continue
            with ps.connect(job) as client:
                for _ in range(3):
                    pushes = {"w": np.ones(600_000), "rows": (np.ones((2, 2)), [7, -1])}
                    pulled = client.push_pull(pushes, step=True)
                if job.is_first_worker():
                    client.save(sys.argv[1])
        if job.is_first_worker():
            print(*np.unique(pulled["w"]), *np.unique(pulled["rows"]))
    """
    assert start(4, write_script(tmp_path, source), tmp_path / "saved") == "-6.0 -12.0\n"


@pytest.mark.parametrize(
    ("setup", "env", "level"),
    [
        ("", {}, "MULTIPLE"),
        ("mpi4py.rc.thread_level = 'serialized'", {}, "SERIALIZED"),
        ("", {"MPI4PY_RC_THREAD_LEVEL": "funneled"}, "FUNNELED"),
    ],
)
def test_the_thread_level_is_the_one_asked_for(tmp_path, setup, env, level):
    source = f"""
    import mpi4py, threading
    {setup}
    job = rolemaker.init()
    assert job.all_reduce([1] * 99_999)[0] == 2
    assert job.MPI.Query_thread() == job.MPI.THREAD_{level}
    assert threading.active_count() == {3 if level == "MULTIPLE" else 1}
    """
    assert succeeded(mpirun(2, write_script(tmp_path, source), env=env)) == ""


def preloaded(folder, source):
    """The variables that put C functions in front of the library's, as a profiler does."""
    need(shutil.which("cc"), "a C compiler")
    header = "#define _GNU_SOURCE\n#include <dlfcn.h>\n#include <signal.h>\n#include <unistd.h>\n"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "preloaded.so"]
    subprocess.run(command, input=(header + source).encode(), check=True, timeout=60)
    return {"LD_PRELOAD": folder / "preloaded.so"}


def test_a_preloaded_profiler_sees_mpi_start(tmp_path):
    source = """
    #include <stdlib.h>
    int MPI_Init_thread(int *argc, char ***argv, int level, int *provided) {
        int (*real)() = dlsym(dlopen(getenv("MPI_MODULE"), RTLD_LAZY), "PMPI_Init_thread");
        write(1, "seen ", 5);
        return real(argc, argv, level, provided);
    }
    """
    script = """
    import mpi4py
    mpi4py.rc(initialize=False)
    from mpi4py import MPI
    os.environ["MPI_MODULE"] = MPI.__file__
    assert rolemaker.init().all_reduce(1) == 2
    """
    outcome = mpirun(2, write_script(tmp_path, script), env=preloaded(tmp_path, source))
    assert succeeded(outcome) == "seen seen "


@pytest.mark.parametrize(
    ("function", "step"),
    [("MPI_Init_thread", "starting it"), ("MPI_Comm_create_group", "making the groups'")],
)
def test_doctor_reports_a_crash_inside_mpi(tmp_path, function, step):
    source = f"int {function}() {{ signal(SIGSEGV, SIG_DFL); return raise(SIGSEGV); }}"
    outcome = execute(DOCTOR, preloaded(tmp_path, source), timeout=200)
    assert outcome.status == 1
    assert f"The MPI library crashed: Segmentation fault, while {step}" in outcome.stdout


def test_slurms_plugins(hosts, tmp_path):
    """Whichever the site has chosen, the job runs, or the error names one that would do."""
    node, job = hosts.on(0), [sys.executable, ROOT / "tests/data/sums.py"]
    with servers.slurm(tmp_path, node) as env:

        def srun(plugin, n, command=job, **more):
            return execute([*node, "srun", f"--mpi={plugin}", "-n", n, *command], env | more)

        for plugin in ("none", "pmi2", "pmix", "cray_shasta") if is_mpich() else ["pmix"]:
            assert succeeded(srun(plugin, 3)) == "RESULT 3 workers: 6 over shm\n"
        assert succeeded(srun("pmix", 1)) == "RESULT 1 worker: 1 over local\n"
        assert "RESULT 2 workers" in succeeded(srun("pmix", 2, ROLEMAKER_LAUNCHER="slurm"))
        refusal = srun("cray_shasta", 2, [sys.executable, "-c", _SYMMETRIC])
        assert (refusal.status, "'srun --mpi=pmi2'" in refusal.stderr) == (1, True)


@pytest.mark.parametrize("start", ["rolemaker launch", "by hand"], indirect=True)
def test_a_formed_world_ignores_the_sites_choice_of_pmi(start):
    env = {"I_MPI_PMI_LIBRARY": "/usr/lib/libpmi2.so", "SLURM_MPI_TYPE": "pmix"}
    assert "RESULT 2 workers: 3 over shm\n" in start(2, ROOT / "tests/data/sums.py", env=env)
