"""Telling an exception that passes through from one that is handled, or caught."""

import contextlib
import sys

import pytest
from support import execute

from rolemaker.health.exit_reason import passing_failure

CLOSINGS = [
    ("try: fail()\nexcept KeyError: close()", False),
    ("try: fail()\nexcept KeyError as error:\n for _ in 'a': close()", False),
    ("try: fail()\nexcept KeyError:\n with closing(): pass", False),
    ("try: fail()\nexcept KeyError:\n try: pass\n finally: close()", False),
    ("try: fail()\nexcept KeyError: close(); raise", True),
    ("try: fail()\nfinally: close()", True),
    ("try: fail()\nfinally:\n try: close()\n except OSError: pass", True),
    ("with closing(): fail()", True),
    ("with ExitStack() as stack: stack.callback(close); fail()", True),
]


@pytest.mark.parametrize(("source", "is_failure"), CLOSINGS)
def test_only_a_passing_exception_is_a_failure(source, is_failure):
    seen = []

    def close():
        seen.append(passing_failure())

    @contextlib.contextmanager
    def closing():
        try:
            yield
        finally:
            close()

    names = {"close": close, "closing": closing, "ExitStack": contextlib.ExitStack}
    with contextlib.suppress(KeyError):
        exec(source, names | {"fail": lambda: {}[0]})
    assert [failure.startswith("left because of KeyError") for failure in seen] == [is_failure]


WATCH = """
import asyncio, atexit, pickle, sys
from rolemaker.health import exit_reason, exit_status
exit_status.watch(lambda status, _: print(status))
atexit.register(lambda: exit_status.finish() and print("hidden"))
class Job:
    def __enter__(self): pass
    def __exit__(self, *_): exit_reason.passing_failure()
async def task(): sys.exit(3)
"""
ENDINGS = [
    ("sys.exit()", ""),
    ("exit('a message')", "1"),
    ("try: sys.exit(3)\nfinally: pass", "3"),
    ("asyncio.run(task())", "3"),
    ("with Job(): raise SystemExit(3)", "3"),
    ("raise SystemExit(3)", "hidden"),
    ("try: sys.exit(3)\nexcept SystemExit as e: kept = e; pickle.dumps(e)", ""),
    ("try: sys.exit(3)\nexcept SystemExit: sys.exit(0)", ""),
    ("try: sys.exit(3)\nexcept SystemExit: raise SystemExit(0)", "hidden"),
]


@pytest.mark.parametrize(("source", "seen"), ENDINGS)
def test_the_exit_status_is_learnt_or_known_to_be_hidden(source, seen):
    outcome = execute([sys.executable, "-c", WATCH + source])
    assert (outcome.stdout.strip(), "Traceback" in outcome.stderr) == (seen, False)
