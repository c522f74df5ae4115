"""The built-in backends: each opens a store, and puts membership over it."""

import errno
import os
import socket
import time

from rolemaker.endpoint import Endpoint
from rolemaker.errors import ConfigError, RendezvousError
from rolemaker.rendezvous.dynamic import DynamicRendezvous
from rolemaker.rendezvous.handler import RendezvousHandler, job_prefix
from rolemaker.rendezvous.parameters import RendezvousParameters
from rolemaker.rendezvous.static import StaticRendezvous
from rolemaker.settings import variable
from rolemaker.store import c10d
from rolemaker.store.base import Store
from rolemaker.store.records import decode, encode

DEFAULT_PORT = 29400  # as in torch
_REFUSALS_TO_BELIEVE = 3.0  # seconds; the last job's store may be just closing
_OWN_OPTIONS = {"membership", "join_timeout", "last_call_timeout", "is_host", "host", "host_name"}


def handler_over(store: Store, params: RendezvousParameters) -> RendezvousHandler:
    """Membership over any store: dynamic, unless the option ``membership`` is "static" or the
    store cannot compare-and-set. The handler closes the store when it shuts down."""
    try:
        is_dynamic = store.can_compare_set and params.backend != "static"
        membership = params.get("membership", "dynamic" if is_dynamic else "static")
        if membership == "dynamic":
            return DynamicRendezvous(store, params)
        if membership != "static" or params.min_nodes != params.max_nodes:
            raise ConfigError(
                f"Membership {membership!r} of {params.min_nodes} to {params.max_nodes} is not "
                "possible. Use 'static' with one size, or 'dynamic' over c10d, etcd or a folder."
            )
        return StaticRendezvous(store, params)
    except BaseException:
        store.close()
        raise


def over_files(params: RendezvousParameters) -> RendezvousHandler:
    from rolemaker.store.files import FolderStore, RemoteStore  # each is loaded only if used

    if not params.endpoint:
        raise ConfigError("The file backend needs an endpoint. Give a shared folder, or a URL.")
    if "://" not in params.endpoint.removeprefix("file://"):
        return handler_over(FolderStore(params.endpoint.removeprefix("file://")), params)
    options = {key: value for key, value in params.config.items() if key not in _OWN_OPTIONS}
    return handler_over(RemoteStore(params.endpoint, **options), params)


def over_etcd(params: RendezvousParameters) -> RendezvousHandler:
    from rolemaker.store.etcd import EtcdStore

    endpoint = Endpoint.parse(params.endpoint, need_port=False)
    files = {name: params.get(name) for name in ("ca_cert", "cert", "key")}
    prefix = f"{params.get('etcd_prefix', '/rolemaker')}/{job_prefix(params.run_id)}"
    store = EtcdStore(
        endpoint,
        prefix,
        ttl=max(1, int(min(params.get_as_seconds("ttl", 600), 10**9))),
        read_timeout=_read_timeout(params),
        patience=params.get_as_seconds("join_timeout", 600),
        protocol=params.get("protocol", "https" if any(files.values()) else "http"),
        **files,
    )
    return handler_over(store, params)


def _read_timeout(params: RendezvousParameters) -> float:
    return min(params.get_as_seconds("read_timeout", 60), 10**6)  # sockets take no infinity


def over_c10d(params: RendezvousParameters) -> RendezvousHandler:
    return handler_over(open_c10d(params), params)


def open_c10d(params: RendezvousParameters) -> Store:
    """Host the store or find it. ``is_host`` chooses; else the member of rank 0 hosts it, or, with
    no rank given or with ``host=any``, the first that can. With ``host=torch``, torch's agent does.
    """
    host, port = Endpoint.parse(params.endpoint or "127.0.0.1", need_port=False)
    endpoint = Endpoint(host, DEFAULT_PORT if port is None else port)
    is_torch = params.get("host") == "torch"
    secret = None if is_torch else params.get("secret") or variable("ROLEMAKER_SECRET")
    is_decided = isinstance(params.rank, int) and params.get("host") != "any"
    is_host = params.get_as_bool("is_host", params.rank == 0 if is_decided else None)
    store = None
    if is_host is not False and not is_torch:
        store = _host(endpoint, secret, params, must=bool(is_host))
    store = store or _find(endpoint, secret, params)
    store.is_fresh = not is_torch
    if not is_torch:
        _check_owner(store, params)
    return store


def _host(
    endpoint: Endpoint, secret: str | None, params: RendezvousParameters, must: bool
) -> c10d.C10dStore | None:
    try:
        store = c10d.host(endpoint, secret, or_own_address=must)
    except OSError as error:
        if not must:
            return None
        if error.errno == errno.EADDRINUSE and (rival := _store_at(endpoint, secret)):
            return rival  # joining it shows both claims
        raise RendezvousError(
            f"The store cannot listen on {endpoint}: {os.strerror(error.errno or 0)}. "
            "Choose a free port, or end the program that holds this one."
        ) from None
    store.compare_set("owner", None, _owner(params))
    params._is_hosting = True
    return store


def _store_at(endpoint: Endpoint, secret: str | None) -> c10d.C10dStore | None:
    """A store of rolemaker's, if that is what holds the port."""
    try:
        store = c10d.C10dStore(endpoint, secret, greeting_timeout=1.0)
        if store.wait("owner", 0.5):
            return store
        store.close()
    except (OSError, RendezvousError):
        pass
    return None


def _find(endpoint: Endpoint, secret: str | None, params: RendezvousParameters) -> c10d.C10dStore:
    limit = params.get_as_seconds("join_timeout", 600)
    started, refused_since = time.monotonic(), None
    while True:
        try:
            return c10d.C10dStore(endpoint, secret, _read_timeout(params), min(10.0, limit))
        except c10d.NotAStore:
            refused_since = refused_since or time.monotonic()
            if time.monotonic() > min(refused_since + _REFUSALS_TO_BELIEVE, started + limit):
                raise
        except OSError as error:  # the host may not have started, or have a name, yet
            refused_since = None
            if time.monotonic() > started + limit:
                who = params.get("host_name", "its first member")
                raise RendezvousError(
                    f"Nobody opened the store at {endpoint} within {limit:g} s ({error}): {who} "
                    "did not come. Every process must connect, servers too. Check that it runs "
                    "and can be reached, or raise join_timeout."
                ) from None
        time.sleep(min(0.25, 0.01 + (time.monotonic() - started) / 16))


def _owner(params: RendezvousParameters) -> bytes:
    return encode({"job": params.run_id, "who": f"pid {os.getpid()} on {socket.gethostname()}"})


def _check_owner(store: c10d.C10dStore, params: RendezvousParameters) -> None:
    """An embedded store ends with its host's job, so no other job may rely on it."""
    data = store.wait("owner", 1.0)
    owner = decode(data, job=str, who=str) if data else None
    if owner and owner["job"] != params.run_id:
        store.close()
        raise RendezvousError(
            f"The port of {store.endpoint} is busy with another job:\n"
            f"  {owner['who']} has the job id {owner['job']!r}\n"
            f"  this process has the job id {params.run_id!r}\n"
            "Give each job its own port, and all its processes the same id."
        )
