import json
import sys

from support import ROOT, execute, succeeded


def rolemaker(*arguments, env=None):
    return execute([sys.executable, "-m", "rolemaker", *arguments], env, timeout=120)


def test_explain_a_layout():
    text = succeeded(
        rolemaker("explain", "-n", 4, "--hosts", 2, "--layout", "server:1/node,worker:*")
    )
    assert [row.split()[1] for row in text.splitlines()[1:]] == ["server", "worker"] * 2
    refusal = rolemaker("explain", "-n", 3, "--layout", "symmetric")
    assert (refusal.status, "Traceback" in refusal.stderr) == (2, False)


def test_explain_names_the_variables_and_no_secret():
    env = json.loads((ROOT / "tests/data/environments/paddle-ps/3.json").read_text())
    env |= {"ROLEMAKER_SECRET": "hidden", "ROLEMAKER_RENDEZVOUS": "ftp://me:hidden@a/b?key=hidden"}
    text, data = (succeeded(rolemaker("explain", *flag, env=env)) for flag in ([], ["--json"]))
    assert "hidden" not in text + data
    facts = json.loads(data)["facts"]
    assert facts["role"] == {"value": "server", "from": "TRAINING_ROLE"}
    assert facts["index"] == {"value": 1, "from": "POD_IP and PADDLE_PORT"}
    assert all(fact["from"] for fact in facts.values())
    assert "server 1  127.0.0.1:61299" in text


def test_explain_says_when_there_is_no_place_to_meet():
    text = succeeded(rolemaker("explain", env={"ROLEMAKER_RANK": 0, "ROLEMAKER_SIZE": 2}))
    assert "set ROLEMAKER_RENDEZVOUS" in text


def test_doctor():
    assert "2 ranks: sum 2 over shm" in succeeded(rolemaker("doctor"))


def test_doctor_and_help_without_an_mpi_library(tmp_path):
    env = {"MPI4PY_LIBMPI": tmp_path / "none.so", "ROLEMAKER_INTERFACE": "nowhere0"}
    env["ROLEMAKER_NO_EXTENSION"] = 1
    assert "doctor" in succeeded(rolemaker("--help", env=env))
    outcome = rolemaker("doctor", env=env)
    assert outcome.status == 1
    assert "pip install mpich" in outcome.stdout.splitlines()[0]
    assert "note compiled core  switched off by ROLEMAKER_NO_EXTENSION" in outcome.stdout
    assert "FAIL addresses      ROLEMAKER_INTERFACE is 'nowhere0'" in outcome.stdout
