"""``name=`` on a collective: a round in which the members compare names, before the call."""

import time
from functools import partial
from typing import Any

from rolemaker.collectives import barrier
from rolemaker.collectives.communicator import Bound, Communicator
from rolemaker.collectives.signatures import signature
from rolemaker.errors import ConfigError


def call(comm: Communicator, name: str, call: str, timeout: float | None, *arguments: Any) -> Any:
    """As ``comm.call``. A round of its own leaves the prepared ops the same for every name."""
    started = time.monotonic()
    comm.take_turn(timeout)
    make = partial(rounds, comm, name, started, call, timeout, *arguments)
    return comm.record_as_one(call, name, make, arguments[1:])


def rounds(
    comm: Communicator, name: str, started: float, call: str, timeout: float | None, *arguments: Any
) -> Any:
    comm.call_as(name, started, f"{call}(name=)", timeout, _bind, None, None, call, name)
    comm.group.retries += 1
    return comm.call_as(name, started, call, timeout, *arguments)


def _bind(comm: Communicator, hint: None, x: None, out: None, call: str, name: str) -> Bound:
    if not isinstance(name, str):
        raise ConfigError(f"name is {name!r}. Give a string.")
    return barrier.bind(comm, None, signature(call, f"name={str.__repr__(name)}"))
