"""The ranks' side of ``run``."""

import os
import pickle
import sys
import time
import traceback
from pathlib import Path

import cloudpickle

from rolemaker.errors import LaunchError
from rolemaker.health.exit_reason import peer_error_behind
from rolemaker.makers.auto import init
from rolemaker.roles.roster import Roster


def main(folder: Path) -> None:
    who = "a rank that had not connected"
    try:
        sys.path[:], task = pickle.loads((folder / "task").read_bytes())
        fn, layout, transport = pickle.loads(task)
        job = init(layout, transport=transport)
        who = Roster((), job.plan).name(job.rank)
        _write(folder / f"{job.rank}.result", cloudpickle.dumps(fn(job)))
    except BaseException as error:
        moment, trace = time.time(), traceback.format_exc()
        try:
            is_exit = isinstance(error, SystemExit | KeyboardInterrupt)  # would end the test run
            data = cloudpickle.dumps(LaunchError(f"{who} ended by {error!r}") if is_exit else error)
        except Exception:
            data = b""
        order = (peer_error_behind(error) is not None, moment)  # causes before consequences
        _write(folder / f"{os.getpid()}.failure", pickle.dumps((order, who, trace, data)))
        raise


def _write(path: Path, data: bytes) -> None:
    """Whole or not at all: the job may be ended at any moment."""
    draft = path.with_suffix(".draft")
    draft.write_bytes(data)
    draft.rename(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
