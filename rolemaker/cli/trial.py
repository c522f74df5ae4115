"""The part of ``rolemaker doctor`` that touches MPI. It is a program of its own, since
MPI may crash.

It reports in lines that start with ``result:``, ``error:`` or ``crash:``.
"""

import os
import signal
import sys

from rolemaker.errors import RoleMakerError
from rolemaker.mpi import library

_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)


def _load() -> str:
    library.load()
    return library.name()


def _reduce(steps: int) -> str:
    import numpy as np

    from rolemaker.makers.auto import init
    from rolemaker.mpi import lifecycle

    library.load()
    os.write(steps, b"starting it\n")
    lifecycle.start(join_timeout=30)
    os.write(steps, b"making the groups' communicators\n")
    job = init(join_timeout=30, timeout=30)
    os.write(steps, b"running an all-reduce\n")
    total = job.all_reduce(np.ones(100_000)).min()
    os.write(steps, b"ending it\n")
    return f"sum {total:g} over {job.world.transport}"


def main(task: str) -> None:
    """Run the task in a forked child, so that a crash is reported alike under every launcher."""
    read_end, steps = os.pipe()
    os.write(steps, b"loading it\n")
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if -status in _CRASHES:
            step = os.read(read_end, 1 << 16).decode().splitlines()[-1]
            _say("crash", f"{signal.strsignal(-status)}, while {step}")
        sys.exit(status if status >= 0 else 128 - status)
    try:
        _say("result", _load() if task == "load" else _reduce(steps))
    except RoleMakerError as error:
        _say("error", str(error).partition("\n")[0])
        raise


def _say(word: str, text: str) -> None:
    os.write(1, f"\n{word}: {text}\n".encode())


if __name__ == "__main__":
    main(sys.argv[1])
