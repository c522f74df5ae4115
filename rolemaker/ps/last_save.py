"""``save_on_stop``: the servers write a checkpoint by themselves, since any client may be gone."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rolemaker.collectives.point_to_point import warn
from rolemaker.errors import ConfigError, RoleMakerError
from rolemaker.ps import checkpoint, checkpoint_folder
from rolemaker.ps.engine import Engine, furthest
from rolemaker.ps.extra import Extra
from rolemaker.ps.manifest import Manifest, check_replaceable
from rolemaker.ps.quorum import QuorumEngine
from rolemaker.ps.session import Session
from rolemaker.ps.stop_signal import is_main_thread

CatchUp = Callable[[Mapping[int, int], int], None]  # serves up to a cut and a count of closings


def checked_folder(path: object) -> Path:
    """Check the folder at the start, since a mistake found only at the end would cost the run."""
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"save_on_stop is {path!r:.80}. Give a folder.")
    if not is_main_thread():
        raise ConfigError("save_on_stop needs a signal handler. Call serve in the main thread.")
    folder = checkpoint_folder.as_folder(path)
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise ConfigError(
            f"save_on_stop is {folder}, but {nearest} is no folder that can be written to. "
            "Give one that every server can."
        )
    if nearest == folder:
        check_replaceable(folder)
    return folder


def save(session: Session, engine: Engine, folder: Path, catch_up: CatchUp) -> None:
    """A collective of the servers. A failure is only logged, since the job is ending anyway."""
    gather = functools.partial(session.gather_among_servers, timeout=math.inf)
    is_first = session.peers.rank == session.servers[0]
    try:
        if any(gather(engine.has_trained)):  # or fresh tables would replace a good checkpoint
            _level(engine, gather, catch_up)
            _write(engine, folder, gather, is_first)
    except (OSError, RoleMakerError) as error:
        warn(f"No checkpoint was saved in {folder} on stopping ({error}); any earlier is whole.")
    finally:
        engine.stop_cut, engine.has_changed = None, True


def _level(engine: Engine, gather: Callable[[Any], list[Any]], catch_up: CatchUp) -> None:
    """Have each server catch up with the furthest, until all are level or none moves."""
    engine.stop_cut, previous = engine.marks(), None
    while True:
        closings = engine.closings if isinstance(engine, QuorumEngine) else 0
        states = gather((engine.marks(), closings))
        if states == previous or all(state == states[0] for state in states):
            break
        previous, engine.stop_cut = states, furthest([marks for marks, _ in states])
        catch_up(engine.stop_cut, states[0][1])
    engine.close_steps_before(max(gather(engine.step)))


def _write(
    engine: Engine, folder: Path, gather: Callable[[Any], list[Any]], is_first: bool
) -> None:
    """Write the checkpoint.

    Every server joins every gather, even after a failure, so that none is left waiting.
    """
    failure: Exception | None = None
    draft = None
    with contextlib.ExitStack() as stack:
        try:
            draft = stack.enter_context(checkpoint_folder.saving(folder)) if is_first else None
        except (OSError, ConfigError) as error:
            failure = error
        token = gather(draft and draft.token)[0]
        written = gather(token and engine.write(str(folder), token))
        failure = failure or next((each for each in written if isinstance(each, OSError)), None)
        if draft and not failure:
            steps, tables = zip(*written, strict=True)
            extra = Extra(None).write(folder, token, len(written))
            try:
                draft.commit(Manifest(min(steps), checkpoint.joined(tables), extra))
            except (OSError, ConfigError) as error:
                failure = error
    gather(None)  # a launcher may kill the rest as soon as one has ended
    if failure and is_first:
        raise failure
