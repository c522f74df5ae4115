"""Raising in the middle of rolemaker's code, as a signal handler does."""

import ast
import contextlib
import dis
import functools
import itertools
import os
import random
import signal
import sys
from pathlib import Path

import rolemaker

PACKAGE = os.path.dirname(rolemaker.__file__)


class Tick(Exception):
    """An Exception, since ``except Exception`` must not take it for a bad argument."""


@functools.cache
def _with_lines(path):
    """Python runs no handler between the body of a ``with`` and the release of its lock."""
    statements = (n for n in ast.walk(ast.parse(Path(path).read_text())) if isinstance(n, ast.With))
    return {line for node in statements for line in range(node.lineno, node.body[0].lineno)}


@functools.cache
def _places(code):
    """Offsets at which a line starts, or the result of a call is about to be used."""
    instructions, skipped = list(dis.get_instructions(code)), _with_lines(code.co_filename)
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    starts = {offset for offset, _ in dis.findlinestarts(code)}
    return {
        each.offset
        for before, each in itertools.pairwise(instructions)
        if (each.offset in starts and each.opname != "NOP")
        or (before.opname.startswith("CALL") and each.opname.startswith(("STORE", "POP_")))
        if lines.get(each.offset) not in skipped
    }


class EachPlace:
    """Every run is interrupted at the first place that no earlier run was interrupted at."""

    def __init__(self, *within):
        """``within`` are folders or files of the package; by default, all of it."""
        self.places = set()
        self._within = tuple(os.path.join(PACKAGE, name) for name in within) or PACKAGE

    def interrupts(self, call):
        """Whether ``call`` was interrupted. If not, its result is in ``self.result``."""
        sys.settrace(self._enter)
        try:
            self.result = call()
        except Tick:
            return True
        finally:
            sys.settrace(None)
        return False

    def _enter(self, frame, event, argument):
        if frame.f_code.co_filename.startswith(self._within):
            frame.f_trace_opcodes = True
            return self._step
        return None

    def _step(self, frame, event, argument):
        place = (frame.f_code, frame.f_lasti)
        if event == "opcode" and place not in self.places and place[1] in _places(place[0]):
            self.places.add(place)
            raise Tick(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        return self._step


@contextlib.contextmanager
def alarm(longest, _random=random.Random(0)):  # noqa: B008
    """A real signal at a random moment, which raises only inside rolemaker."""

    def handle(number, frame):
        if frame.f_code.co_filename.startswith(PACKAGE):
            raise Tick
        signal.setitimer(signal.ITIMER_REAL, 1e-4)

    signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, _random.uniform(1e-5, longest))
    try:
        with contextlib.suppress(Tick):
            yield
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0)
