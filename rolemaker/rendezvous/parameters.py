"""The parameters of a rendezvous, and reading them from options and URLs."""

import contextlib
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, unquote

from rolemaker._util.text import FLAGS, clean, is_count, split_list
from rolemaker.errors import ConfigError
from rolemaker.roles.endpoint import Endpoint
from rolemaker.roles.plan import Plan
from rolemaker.roles.roster import Roster
from rolemaker.settings import RENDEZVOUS_TIMEOUT, seconds

_FLAGS = FLAGS | {"t": True, "y": True, "f": False, "n": False}


class RendezvousParameters:
    """The ``backend``'s name, its ``endpoint``, the job's id, and how many members it takes.

    ``rank`` is the rank that this member insists on, or a range of those it accepts. With a
    ``plan``, errors name roles. Other keywords are the backend's options, as values or text.
    """

    def __init__(
        self,
        backend: str,
        endpoint: str,
        run_id: str,
        min_nodes: int,
        max_nodes: int,
        local_addr: str | None = None,
        *,
        rank: int | range | None = None,
        plan: Plan | None = None,
        **config: Any,
    ) -> None:
        if not backend or not clean(backend):
            raise ConfigError(f"The backend's name is {backend!r}. Give one, such as 'c10d'.")
        if isinstance(rank, str) and is_count(rank):  # as from --rdzv-conf
            rank = int(rank)
        if not 1 <= min_nodes <= max_nodes:
            raise ConfigError(
                f"The job takes {min_nodes} to {max_nodes} members. Use 1 <= min <= max."
            )
        if isinstance(rank, int) and not 0 <= rank < max_nodes:
            raise ConfigError(f"The rank is {rank}. It must be from 0 to {max_nodes - 1}.")
        self.backend = clean(backend).lower()
        self.endpoint = clean(endpoint or "")
        self.run_id = run_id
        self.min_nodes, self.max_nodes = min_nodes, max_nodes
        self.local_addr = local_addr
        self.rank = rank
        self.plan = plan
        self.config = config

    def get(self, key: str, default: Any = None) -> Any:
        """An option as it was given."""
        if key == "rank" and self.rank is not None:  # in torch, an option like any other
            return self.rank
        return self.config.get(key, default)

    def get_as_int(self, key: str, default: int | None = None) -> int | None:
        """An option that is a whole number."""
        value = self.get(key, default)
        try:
            return None if value is None else int(value)
        except (ValueError, OverflowError):
            raise ConfigError(
                f"The rendezvous option {key} is {value!r}. Give a whole number."
            ) from None

    def get_as_bool(self, key: str, default: bool | None = None) -> bool | None:
        """An option that is true or false."""
        value = self.get(key, default)
        if value is not None and str(value).lower() not in _FLAGS:
            raise ConfigError(f"The rendezvous option {key} is {value!r}. Give true or false.")
        return default if value is None else bool(_FLAGS[str(value).lower()])

    def get_as_seconds(self, key: str, default: float) -> float:
        """An option that is a time limit."""
        return seconds(self.config.get(key, default), f"The rendezvous option {key}")

    def __repr__(self) -> str:
        return f"<RendezvousParameters {self.backend} {self.run_id!r}>"  # options may be secret


def join_timeout(params: RendezvousParameters) -> float:
    return params.get_as_seconds(join_timeout_option(params) or "join_timeout", RENDEZVOUS_TIMEOUT)


def join_timeout_option(params: RendezvousParameters) -> str | None:
    """The name of the option that sets the join timeout, if one is given.

    ``timeout`` is torch's name for it, but under the file backend that option is fsspec's.
    """
    names = ["join_timeout"] if params.backend == "file" else ["join_timeout", "timeout"]
    return next((name for name in names if name in params.config), None)


def read_timeout(params: RendezvousParameters) -> float:
    limit = params.get_as_seconds("read_timeout", 60)
    if not limit:
        raise ConfigError("The rendezvous option read_timeout is 0. Give seconds above 0.")
    return min(limit, 10**6)  # sockets take no infinity


def roster(params: RendezvousParameters) -> Roster:
    return Roster((), params.plan)


def network_endpoint(params: RendezvousParameters) -> Endpoint | None:
    """The endpoint, if it is a host that every member reaches."""
    if params.backend != "file":
        with contextlib.suppress(ConfigError):
            return network_endpoints(params.endpoint)[0]
    return None


def network_endpoints(text: str) -> list[Endpoint]:
    """``host:port,host:port``, after any ``user:password@``."""
    listed = split_list(text.rpartition("@")[2]) or [""]
    return [Endpoint.parse(each, need_port=False) for each in listed]


def parse_url(url: str, is_backend: Callable[[str], bool]) -> tuple[str, str, dict[str, str]]:
    """``backend://endpoint?option=value`` as its three parts.

    ``host:port`` means c10d and a path means file. Any other scheme is left to fsspec.
    """
    url = clean(url)
    if url.startswith(("/", "./", "../", "~")):
        return "file", url, {}
    location, _, query = url.partition("?")
    if "@" in query.partition("=")[0]:
        raise ConfigError("The password in the rendezvous URL has a '?'. Write that as %3F.")
    scheme, separator, endpoint = location.partition("://")
    options = dict(parse_qsl(query))
    if not separator:
        return "c10d", location, options
    scheme = {"tcp": "c10d"}.get(scheme.lower(), scheme.lower())
    if scheme == "file":
        return scheme, unquote(endpoint), options
    if is_backend(scheme):
        return scheme, endpoint.rstrip("/"), options
    return "file", location, options
