"""Programs written for the first release keep working: see data/release-0.1/README.md."""

import json
import os
import re
import shlex
import sys

import pytest
from support import LAUNCH, RELEASE, execute, mpirun, succeeded


def test_paddles_underscored_members():
    answers = json.loads(succeeded(mpirun(4, RELEASE / "paddle_members.py")))
    assert answers == json.loads((RELEASE / "paddle_members.json").read_text())


def test_the_manuals_way_to_start_by_hand(mpich, hosts, in_tmp_path, tmp_path):
    (tmp_path / "job.py").write_text((RELEASE / "snippets/README-0.py").read_text())
    env = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    outcome = execute([*hosts.on(0), "sh", RELEASE / "snippets/launchers-0.sh"], env)
    assert succeeded(outcome) == "workers: 1 mean: [0. 0. 0.]\n"


def launch_lines():
    for path in sorted(RELEASE.glob("snippets/launch-*.sh")):
        text = path.read_text().replace("\\\n", "").replace("$head", "head")
        yield from re.findall(r"rolemaker launch (.*)", text)


@pytest.mark.parametrize("line", list(launch_lines()), ids=lambda line: line[:44])
def test_the_manuals_launch_lines_give_a_plan(mpich, in_tmp_path, tmp_path, line):
    (tmp_path / "job.py").touch()
    (tmp_path / "examples").symlink_to(RELEASE / "examples")
    plan = succeeded(execute([*LAUNCH, "--dry-run", *shlex.split(line, comments=True)]))
    assert re.search(r"^\d+ +(server|worker) \d+$", plan, re.MULTILINE)
