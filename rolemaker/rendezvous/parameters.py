"""What a rendezvous is asked for."""

import contextlib
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, unquote

from rolemaker._util.text import FLAGS, clean, split_list
from rolemaker.errors import ConfigError
from rolemaker.roles.endpoint import Endpoint
from rolemaker.roles.plan import Plan
from rolemaker.roles.roster import Roster
from rolemaker.settings import RENDEZVOUS_TIMEOUT, seconds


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
        if not 1 <= min_nodes <= max_nodes:
            raise ConfigError(
                f"The job takes {min_nodes} to {max_nodes} members. Use 1 <= min <= max."
            )
        if isinstance(rank, int) and not 0 <= rank < max_nodes:
            raise ConfigError(f"The rank is {rank}. It must be from 0 to {max_nodes - 1}.")
        self.backend = clean(backend).lower()
        self.endpoint = clean(endpoint)
        self.run_id = run_id
        self.min_nodes, self.max_nodes = min_nodes, max_nodes
        self.local_addr = local_addr
        self.rank = rank
        self.plan = plan
        self.config = config

    def get(self, key: str, default: Any = None) -> Any:
        """An option as it was given."""
        return self.config.get(key, default)

    def get_as_bool(self, key: str, default: bool | None = None) -> bool | None:
        """An option that is true or false."""
        value = self.config.get(key)
        if value is not None and str(value).lower() not in FLAGS:
            raise ConfigError(f"The rendezvous option {key} is {value!r}. Give true or false.")
        return default if value is None else bool(FLAGS[str(value).lower()])

    def get_as_seconds(self, key: str, default: float) -> float:
        """An option that is a time limit."""
        return seconds(self.config.get(key, default), f"The rendezvous option {key}")

    def __repr__(self) -> str:
        return f"<RendezvousParameters {self.backend} {self.run_id!r}>"  # options may be secret


def join_timeout(params: RendezvousParameters) -> float:
    return params.get_as_seconds("join_timeout", RENDEZVOUS_TIMEOUT)


def read_timeout(params: RendezvousParameters) -> float:
    return min(params.get_as_seconds("read_timeout", 60), 10**6)  # sockets take no infinity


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
    return (
        (scheme, endpoint.rstrip("/"), options)
        if is_backend(scheme)
        else ("file", location, options)
    )
