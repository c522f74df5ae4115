"""Endpoint lists that were too long for the environment, and moved to a file."""

from collections.abc import Mapping

from rolemaker.errors import ConfigError
from rolemaker.settings import variable

PATH_VARIABLE = "PADDLE_BACKUP_ENV_PATH"
PADDLES_LISTS = ("PADDLE_TRAINER_ENDPOINTS", "TRAINER_IP_PORT_LIST")  # Paddle moves these too
LISTS = (
    *PADDLES_LISTS,
    *("ROLEMAKER_ENDPOINTS", "PADDLE_PSERVERS_IP_PORT_LIST", "PADDLE_XPU_ENDPOINTS"),
)


def restored(env: Mapping[str, str], needed: str) -> Mapping[str, str]:
    """``env`` with the lists from the file, which is opened only if ``needed`` is not set.

    The file may hold secrets, so nothing else is taken from it, or shown.
    """
    path = variable(PATH_VARIABLE, env)
    if path is None or variable(needed, env):
        return env
    import json  # start-up time counts, and few jobs get here

    try:
        with open(path, "rb") as file:
            saved = json.load(file)
        lists = {name: saved.get(name) or "" for name in LISTS if not variable(name, env)}
        return {**env, **{k: v if isinstance(v, str) else ",".join(v) for k, v in lists.items()}}
    except (OSError, ValueError, AttributeError, TypeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "not a JSON object of strings"
        raise ConfigError(
            f"{needed} is not set, and the file of {PATH_VARIABLE}, {path!r}, is unusable: "
            f"{reason}. Restore the file, or set the variable."
        ) from None
