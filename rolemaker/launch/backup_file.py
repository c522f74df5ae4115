"""Moving endpoint lists that are too long for a child's environment to a file, as Paddle does."""

import contextlib
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from rolemaker._util.text import is_count
from rolemaker.cluster import paddle
from rolemaker.cluster.backup import LISTS, PADDLES_LISTS, PATH_VARIABLE
from rolemaker.errors import ConfigError
from rolemaker.settings import count, variable

_LIMIT = "PADDLE_ENV_LIMIT_LEN"


def shortened(
    inherited: Mapping[str, str],
    variables: Mapping[str, str],
    rank: int,
    folder: str | os.PathLike[str] | None,
    cleanup: contextlib.ExitStack,
) -> dict[str, str]:
    """The child's whole environment, with any list that is too long moved to a file.

    A file in Paddle's log folder stays; ``cleanup`` removes any other.
    """
    env = {**inherited, **variables}
    limit = variable(_LIMIT, env) or variable(_LIMIT) or "48000"
    if not is_count(limit):
        raise ConfigError(f"{_LIMIT} is {limit!r}. Give a number of characters.")
    movable = (name for name in LISTS if name in variables or name in PADDLES_LISTS)
    moved = [name for name in movable if len(env.get(name, "")) >= max(1, int(limit))]
    log_dir, trainer = variable("PADDLE_LOG_DIR", env), count("PADDLE_TRAINER_ID", env)
    # A caller in Paddle's form passes no ``variables``, and gets a file even for short lists.
    is_paddles_call = not variables and PATH_VARIABLE not in env
    if not folder and log_dir and trainer is not None and (moved or is_paddles_call):
        os.makedirs(log_dir, exist_ok=True)
        path = Path(log_dir, f"backup_env.{trainer}.json").absolute()
    elif moved:
        folder = folder or cleanup.enter_context(tempfile.TemporaryDirectory())
        path = Path(folder, f"backup_env.{rank}.json").absolute()
        cleanup.callback(path.unlink, missing_ok=True)
    else:
        return env
    path.unlink(missing_ok=True)  # an older one may have other permissions
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        json.dump({name: env[name] for name in env if name in variables or _is_jobs(name)}, file)
    return {name: env[name] for name in env if name not in moved} | {PATH_VARIABLE: str(path)}


def _is_jobs(name: str) -> bool:
    """Whether a variable describes the job, and so may go into the file.

    The rest of the environment may hold secrets, and so may Gloo's login to HDFS.
    """
    is_paddles = paddle.SOURCE.owns(name) and name != PATH_VARIABLE
    return name in PADDLES_LISTS or (is_paddles and not name.startswith("PADDLE_GLOO_"))
