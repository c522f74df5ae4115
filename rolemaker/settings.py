"""The one place for settings: an argument wins, then a variable, then the default.

What launchers say about a process is not a setting, and is read in ``cluster``.
"""

import math
import os
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import NamedTuple

from rolemaker._util.text import clean, is_count
from rolemaker.errors import ConfigError
from rolemaker.roles.endpoint import Endpoint

LAYOUT = "ROLEMAKER_LAYOUT"
LAUNCHER = "ROLEMAKER_LAUNCHER"
RENDEZVOUS = "ROLEMAKER_RENDEZVOUS"
SECRET = "ROLEMAKER_SECRET"
MPIRUN = "ROLEMAKER_MPIRUN"
ADDRESS = "ROLEMAKER_ADDRESS"
BIND = "ROLEMAKER_BIND"
INTERFACE = "ROLEMAKER_INTERFACE"
ON_FAILURE = "ROLEMAKER_ON_FAILURE"
STATS = "ROLEMAKER_STATS"
TRACE = "ROLEMAKER_TRACE"
TRACE_EVENTS = "ROLEMAKER_TRACE_EVENTS"
COORDINATOR = "ROLEMAKER_COORDINATOR"  # from ``rolemaker launch`` to its children
JOB_ID = ("ROLEMAKER_JOB_ID", "SYS_JOB_ID")

# By default a trace keeps so many events of each process, and so many in all.
_EVENTS_EACH, _EVENTS_IN_ALL = 100_000, 1_000_000
_MOST_EVENTS = 10_000_000  # that a process may be told to keep, at 56 bytes each

JOIN_TIMEOUT = 300.0
RENDEZVOUS_TIMEOUT = 600.0  # for nodes, and handlers made by hand; as in torch


def variable(name: str, env: Mapping[str, str] = os.environ) -> str | None:
    """A variable's clean value. Empty counts as unset."""
    return clean(env.get(name, "")) or None


def count(name: str, env: Mapping[str, str] = os.environ) -> int | None:
    """A variable's value, if it is a whole number."""
    value = variable(name, env) or ""
    return int(value) if is_count(value) else None


def secret() -> str | None:
    """The job's secret. Unlike any other variable, it keeps its quotes."""
    return os.environ.get(SECRET, "").strip() or None


def host(name: str) -> str | None:
    """The host that a variable names."""
    value = variable(name)
    return Endpoint.parse(value, need_port=False).host if value else None


def job_id() -> str | None:
    return next(filter(None, map(variable, JOB_ID)), None)


def restart_count() -> int:
    own = count("ROLEMAKER_RESTART_COUNT")
    return own if own is not None else count("TORCHELASTIC_RESTART_COUNT") or 0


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
        if name == "timeout" and getattr(value, "shape", None):
            raise ConfigError(
                "timeout is an array. If it is for the result, pass it by name, as out=."
            )
        raise ConfigError(f"{name} is {value!r}. Give seconds from 0 up, or inf for no limit.")
    return number


class Profile(NamedTuple):
    """What is written as the job ends."""

    stats: bool = False
    trace: str | None = None  # an absolute path
    trace_events: int = 0  # for each process; 0 for the default

    @property
    def is_wanted(self) -> bool:
        return bool(self.stats or self.trace)

    @classmethod
    def read(cls, trace: object) -> "Profile":
        if not isinstance(trace, str | os.PathLike | None) or "\0" in str(trace):
            raise ConfigError(f"trace is {trace!r}. Give the name of a file, such as 'trace.json'.")
        path = os.fsdecode(trace) if trace else variable(TRACE)
        stats = (variable(STATS) or "0").lower()
        if stats not in ("0", "false", "no", "off", "1", "true", "yes", "on"):
            raise ConfigError(f"{STATS} is {stats!r}. Use 1 or 0.")
        events = count(TRACE_EVENTS) or 0
        if variable(TRACE_EVENTS) and not 0 < events <= _MOST_EVENTS:
            raise ConfigError(
                f"{TRACE_EVENTS} is {variable(TRACE_EVENTS)!r}. Give 1 to {_MOST_EVENTS}."
            )
        path = path and os.path.abspath(os.path.expanduser(path))
        return cls(stats in ("1", "true", "yes", "on"), path, events)

    @classmethod
    def of_job(cls, wishes: Sequence["Profile"]) -> "Profile":
        """What any process asks for, since a launcher may pass variables to only some hosts."""
        trace = next((each.trace for each in wishes if each.trace), None)
        usual = min(_EVENTS_EACH, _EVENTS_IN_ALL // len(wishes))
        events = max(each.trace_events for each in wishes) or usual
        return cls(any(each.stats for each in wishes), trace, events if trace else 0)


class Settings(NamedTuple):
    """What one role maker was configured with."""

    timeout: float
    join_timeout: float
    warn_after: float
    host_timeout: float
    transport: str
    rendezvous: str | None
    is_timeout_chosen: bool  # even if as infinite
    continues: bool  # past another process's failure
    profile: Profile

    @classmethod
    def read(
        cls,
        timeout: float | None = None,
        join_timeout: float | None = None,
        transport: str | None = None,
        warn_after: float | None = None,
        rendezvous: str | None = None,
        on_failure: str | None = None,
        trace: str | os.PathLike[str] | None = None,
    ) -> "Settings":
        if transport in (None, "auto"):
            transport = (variable("ROLEMAKER_TRANSPORT") or "auto").lower()
        if transport not in ("auto", "mpi"):
            raise ConfigError(
                f"transport (or ROLEMAKER_TRANSPORT) is {transport!r}. Use 'auto' or 'mpi'."
            )
        join_timeout = time_limit("join_timeout", join_timeout, JOIN_TIMEOUT)
        if not 0 < join_timeout < math.inf:
            raise ConfigError(f"join_timeout is {join_timeout}. Give a finite time above 0.")
        return cls(
            timeout=time_limit("timeout", timeout, math.inf),
            join_timeout=join_timeout,
            warn_after=time_limit("warn_after", warn_after, 60.0),
            host_timeout=time_limit("host_timeout", None, 30.0),
            transport=transport,
            rendezvous=rendezvous or variable(RENDEZVOUS),
            is_timeout_chosen=timeout is not None or bool(variable("ROLEMAKER_TIMEOUT")),
            continues=continues(on_failure),
            profile=Profile.read(trace),
        )


def continues(on_failure: str | None, env: Mapping[str, str] = os.environ) -> bool:
    """Whether the choice, or else its variable, is to go on after a failure."""
    if on_failure is None:
        on_failure = (variable(ON_FAILURE, env) or "abort").lower()
    if on_failure not in ("abort", "continue"):
        raise ConfigError(
            f"on_failure (or --on-failure, or {ON_FAILURE}) is {on_failure!r}. "
            "Use 'abort' or 'continue'."
        )
    return on_failure == "continue"


def time_limit(name: str, given: float | None, default: float) -> float:
    """The setting ``name``, whose variable is that name in capitals after ``ROLEMAKER_``."""
    if given is not None:
        return seconds(given, name)
    name = f"ROLEMAKER_{name.upper()}"
    return seconds(variable(name) or default, name)
