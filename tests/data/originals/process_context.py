"""Each keyword of ``ProcessContext``, and its backup file."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from paddle.distributed.launch.utils.process_context import ProcessContext
from report import case

LONG = ",".join(f"127.0.0.1:{port}" for port in range(10000, 20000))
LISTS = ("PADDLE_TRAINER_ENDPOINTS", "TRAINER_IP_PORT_LIST")
STUBBORN = ["sh", "-c", "trap '' TERM; echo up; exec sleep 600"]


class Run:
    def __init__(self, **variables):
        self.folder = Path(tempfile.mkdtemp(dir="."))
        self.env = {"PATH": os.environ["PATH"], "PADDLE_LOG_DIR": str(self.folder / "log")}
        self.env |= {"PADDLE_TRAINER_ID": "3", "TOKEN": "secret", **variables}
        self.out, self.err = ((self.folder / name).open("w") for name in ("out", "err"))

    def start(self, cmd, **keywords):
        self.child = ProcessContext(cmd=cmd, env=self.env, out=self.out, err=self.err, **keywords)
        self.child.start()
        return self.child

    def finish(self, cmd, **keywords):
        self.start(cmd, **keywords).wait(60)
        return [self.child.exit_code(), self.text("out"), self.text("err")]

    def text(self, name):
        return (self.folder / name).read_text()

    def running(self, cmd, **keywords):
        self.start(cmd, **keywords)
        while not self.text("out"):
            time.sleep(0.01)
        return self.child


def positional():
    run = Run()
    child = ProcessContext("echo $0", run.env, run.out, run.err, False, None, True)
    states = [bool(child.alive()), child.exit_code()]
    for _ in range(2):
        child.start()
        child.wait()
    return states, run.text("out")


def has_own_group(**keywords):
    return Run().finish([sys.executable, "-c", GROUP], **keywords)


GROUP = "import os; print(os.getpgrp() == os.getpid(), oct(os.umask(0)) == '0o77')"


def moved(name, value=LONG, **variables):
    run = Run(**{name: value}, **variables)
    seen = run.finish(f'echo "${{#{name}}}" "${{PADDLE_BACKUP_ENV_PATH##*/}}"', shell=True)
    return seen, json.loads(run.text("log/backup_env.3.json"))[name] == value


def ended(command=("sh", "-c", "echo up; exec sleep 600"), group=True, **keywords):
    child = Run().running(list(command), group=group)
    is_alive = child.terminate(**keywords)
    if command is STUBBORN and not keywords.get("force"):
        child.terminate(force=True, max_retry=0)
        return is_alive
    child.wait(60)
    return [child.exit_code(), child.terminate()]


def timed_out():
    child = Run().start(["sleep", "600"])
    try:
        return child.wait(0.01)
    except subprocess.TimeoutExpired:
        return "TimeoutExpired"
    finally:
        child.terminate()


def is_closed():
    run = Run()
    run.start(["true"]).terminate()
    return run.out.closed


def saved_names():
    run = Run()
    run.finish("true")
    return sorted(json.loads(run.text("log/backup_env.3.json")))


case("streams", lambda: Run().finish(["sh", "-c", "echo $TOKEN; echo b >&2; exit 3"]))
case("positional", positional)
case("string", lambda: Run().finish("true"))
case("shell", lambda: Run().finish("echo a | tr a b", shell=True))
case("no shell", lambda: Run().finish(["echo", "$HOME; *"]))
case("group", has_own_group)
case("no group", lambda: has_own_group(group=False))
case("setsid", lambda: has_own_group(preexec_fn=os.setsid))
case("preexec_fn", lambda: has_own_group(preexec_fn=lambda: os.umask(0o77)))
for name in LISTS:
    case(f"long {name}", lambda name=name: moved(name))
case("short list", lambda: moved(LISTS[0], "a:1"))
case("lower limit", lambda: moved(LISTS[0], "a:1"), PADDLE_ENV_LIMIT_LEN="3")
case("terminate", ended)
case("terminate, no group", lambda: ended(group=False))
case("retries", lambda: ended(STUBBORN, max_retry=2))
case("retries, then force", lambda: ended(STUBBORN, force=True, max_retry=1))
case("force after retries", lambda: ended(force=True, max_retry=50))

case("force", lambda: ended(force=True))
case("timeout", timed_out)
case("closing", is_closed)
case("saved names", saved_names)
case("no such program", lambda: Run().finish("echo a"))
