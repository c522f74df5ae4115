"""The test's side of ``run``."""

import io
import marshal
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar

import cloudpickle

from rolemaker._util.wording import folded, plural
from rolemaker.errors import ConfigError, LaunchError, StallError
from rolemaker.makers.base import RoleMakerBase, Transport
from rolemaker.mpi import launcher
from rolemaker.roles.layout import LayoutSpec
from rolemaker.settings import LAYOUT, seconds
from rolemaker.testing.processes import Outcome, ProcessSet

_Result = TypeVar("_Result")


class RankTraceback(Exception):
    """The traceback of a failure on a rank, shown as the cause of the error that it raised."""


class _CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the code's file name, which tracebacks and reports need and cloudpickle drops."""

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def run(
    fn: Callable[[RoleMakerBase], _Result],
    n: int,
    layout: LayoutSpec = None,
    timeout: float = 60.0,
    *,
    transport: Transport = "auto",
    env: Mapping[str, str] | None = None,
) -> list[_Result]:
    """Call ``fn(job)`` on ``n`` ranks under ``mpirun``, and return the results by rank.

    Raises the first failure, with its rank's traceback as the cause, or StallError if the ranks
    have not ended after ``timeout`` seconds. ``fn`` may be a closure. ``env`` adds variables.
    What the ranks print is passed on, and no process is left behind.
    """
    if not isinstance(n, int) or n < 1:
        raise ConfigError(f"n is {n!r}. Give a number of ranks from 1 up.")
    timeout = seconds(timeout)
    task = io.BytesIO()
    try:
        _CodePickler(task).dump((fn, layout, transport))
    except Exception as error:
        raise ConfigError(
            f"{fn!r} cannot be sent to the ranks ({error}). Let it refer only to picklable values."
        ) from error
    with tempfile.TemporaryDirectory(prefix="rolemaker-") as name:
        folder = Path(name)
        (folder / "task").write_bytes(pickle.dumps((sys.path, task.getvalue())))
        rank_program = [sys.executable, "-m", "rolemaker.testing.rank", name]
        overridden = {} if layout is None else {LAYOUT: ""}
        variables = launcher.environment(os.environ) | overridden | dict(env or {})
        command = [launcher.find_mpirun(variables), "-n", str(n), *rank_program]
        with ProcessSet() as processes:
            outcome = processes.start(command, variables).outcome(timeout)
            sys.stdout.write(outcome.stdout)
            sys.stderr.write(outcome.stderr)
            # Judge before the ranks are ended, which may wake a stopped one or fail its peers.
            _raise_first_failure(folder)
            return _results(folder, n, outcome, timeout)


def _raise_first_failure(folder: Path) -> None:
    failures = []
    for path in folder.glob("*.failure"):
        order, who, trace, data = pickle.loads(path.read_bytes())
        try:
            error = pickle.loads(data)
        except Exception:
            error = LaunchError(f"{who} raised {trace.splitlines()[-1]}")
        failures.append((order, who, trace, error))
    if failures:
        _, who, trace, error = min(failures, key=lambda failure: failure[0])
        raise error from RankTraceback(f"on {who}\n{trace}")


def _results(folder: Path, n: int, outcome: Outcome, timeout: float) -> list[Any]:
    paths = [folder / f"{rank}.result" for rank in range(n)]
    missing = [rank for rank, path in enumerate(paths) if not path.exists()]
    ranks = f"{plural('rank', len(missing))} {folded(missing)}"
    note = f"; no result came from {ranks}" if missing else ""
    if outcome.status is None:
        raise StallError(f"The ranks were stopped after {timeout:g} s{note}.", missing)
    if outcome.status or missing:
        tail = (outcome.stderr or outcome.stdout)[-2000:]
        raise LaunchError(f"mpirun ended with status {outcome.status}{note}.\n{tail}".rstrip())
    return [pickle.loads(path.read_bytes()) for path in paths]
