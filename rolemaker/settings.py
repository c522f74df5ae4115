"""The one place for settings: an argument wins, then a variable, then the default."""

import math
import os
from collections.abc import Mapping
from numbers import Real
from typing import NamedTuple

from rolemaker.errors import ConfigError
from rolemaker.text import clean

JOB_ID_VARIABLES = ("ROLEMAKER_JOB_ID", "SYS_JOB_ID")


def variable(name: str, env: Mapping[str, str] = os.environ) -> str | None:
    """A variable's clean value. Empty counts as unset."""
    return clean(env.get(name, "")) or None


def seconds(value: object, name: str = "timeout") -> float:
    """Check a time limit that was given as a number or as text."""
    if (type(value) is float or type(value) is int) and value >= 0:  # on every timed call's path
        return value
    try:
        is_usable = isinstance(value, str | Real) and not isinstance(value, bool)
        number = float(value) if is_usable else math.nan  # type: ignore[arg-type]
    except ValueError:
        number = math.nan
    if not number >= 0:
        raise ConfigError(f"{name} is {value!r}. Give seconds from 0 up, or inf for no limit.")
    return number


class Settings(NamedTuple):
    """What one role maker was configured with."""

    timeout: float
    join_timeout: float
    warn_after: float
    host_timeout: float
    transport: str
    rendezvous: str | None

    @classmethod
    def read(
        cls,
        timeout: float | None = None,
        join_timeout: float | None = None,
        transport: str | None = None,
        warn_after: float | None = None,
        rendezvous: str | None = None,
    ) -> "Settings":
        if transport in (None, "auto"):
            transport = (variable("ROLEMAKER_TRANSPORT") or "auto").lower()
        if transport not in ("auto", "mpi"):
            raise ConfigError(
                f"transport (or ROLEMAKER_TRANSPORT) is {transport!r}. Use 'auto' or 'mpi'."
            )
        join_timeout = _time_limit("join_timeout", join_timeout, 300.0)
        if not 0 < join_timeout < math.inf:
            raise ConfigError(f"join_timeout is {join_timeout}. Give a finite time above 0.")
        return cls(
            timeout=_time_limit("timeout", timeout, math.inf),
            join_timeout=join_timeout,
            warn_after=_time_limit("warn_after", warn_after, 60.0),
            host_timeout=_time_limit("host_timeout", None, 30.0),
            transport=transport,
            rendezvous=rendezvous or variable("ROLEMAKER_RENDEZVOUS"),
        )


def _time_limit(name: str, given: float | None, default: float) -> float:
    if given is not None:
        return seconds(given, name)
    name = f"ROLEMAKER_{name.upper()}"
    return seconds(variable(name) or default, name)
