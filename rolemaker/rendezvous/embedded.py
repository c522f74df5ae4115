"""Deciding which member hosts the embedded store, and finding it from the others."""

import errno
import math
import os
import weakref

from rolemaker import settings
from rolemaker._util.polling import polls
from rolemaker.errors import RendezvousError
from rolemaker.net import network
from rolemaker.rendezvous.parameters import RendezvousParameters, join_timeout, read_timeout
from rolemaker.roles.endpoint import Endpoint
from rolemaker.roles.roster import this_process
from rolemaker.store import c10d
from rolemaker.store.base import Store
from rolemaker.store.errors import RendezvousConnectionError
from rolemaker.store.records import decode, encode

DEFAULT_PORT = 29400  # as in torch
# Seconds to retry a port that answers wrongly, since the last job's store may be just closing.
_WRONG_ANSWER_PATIENCE = 3.0

# The members that have started a store, each with whether the endpoint is on another host.
_hosting: weakref.WeakKeyDictionary[RendezvousParameters, bool] = weakref.WeakKeyDictionary()


def open_c10d(params: RendezvousParameters) -> Store:
    """Host the store, or connect to it.

    The option ``is_host`` says whether this member hosts it. By default rank 0 does or, with no
    rank given or with ``host=any``, the first member that can. With ``host=torch``, torch hosts it.
    """
    host, port = Endpoint.parse(params.endpoint or "127.0.0.1", need_port=False)
    endpoint = Endpoint(host, DEFAULT_PORT if port is None else port)
    is_torch = params.get("host") == "torch"
    secret = None if is_torch else params.get("secret") or settings.secret()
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


def is_hosting(params: RendezvousParameters) -> bool:
    """Whether this member has started the embedded store."""
    return params in _hosting


def hosting_hint(params: RendezvousParameters) -> str:
    """A hint for the error when members do not come, if they may be connecting to another host."""
    hint = (
        f" This member hosts the store, but {params.endpoint} is not on its host: "
        "give rank 0 to the member there, and to no other."
    )
    return hint if _hosting.get(params) else ""


def _host(
    endpoint: Endpoint, secret: str | None, params: RendezvousParameters, must: bool
) -> c10d.C10dStore | None:
    is_forwarded = must and not network.is_own(endpoint.host)  # as by a Kubernetes Service
    if is_forwarded and (rival := _store_at(endpoint, secret)):
        return rival  # join it, so that the error can name both processes that claim to host
    try:
        store = c10d.host(endpoint, secret, or_own_address=must)
    except OSError as error:
        if not must:
            return None
        if error.errno == errno.EADDRINUSE and (rival := _store_at(endpoint, secret)):
            return rival  # as above
        raise RendezvousConnectionError(
            f"The store cannot listen on {endpoint}: {os.strerror(error.errno or 0)}. "
            "Choose a free port, or end the program that holds this one."
        ) from None
    store.compare_set("owner", None, _owner(params))
    _hosting[params] = is_forwarded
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
    limit = join_timeout(params)
    refused_since = math.inf
    reason: Exception
    for waited in polls(limit, longest_pause=0.25):
        try:
            return c10d.C10dStore(endpoint, secret, read_timeout(params), min(10.0, limit))
        except c10d.NotAStore as error:
            refused_since, reason = min(refused_since, waited), error
            if waited >= refused_since + _WRONG_ANSWER_PATIENCE:
                break
        except OSError as error:  # the host may not have started, or have a name, yet
            refused_since, reason = math.inf, error
    if isinstance(reason, c10d.NotAStore):
        raise reason
    raise RendezvousConnectionError(
        f"Nobody opened the store at {endpoint} within {limit:g} s ({reason}): "
        f"{params.get('host_name', 'its first member')} did not come. Every process must connect, "
        "servers too. Check that it runs and can be reached, or raise join_timeout."
    )


def _owner(params: RendezvousParameters) -> bytes:
    return encode({"job": params.run_id, "who": this_process()})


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
