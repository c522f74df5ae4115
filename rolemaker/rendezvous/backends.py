"""The built-in backends: each opens a store, and returns a handler that uses it."""

from typing import Any
from urllib.parse import unquote

from rolemaker.errors import ConfigError
from rolemaker.rendezvous.dynamic import DynamicRendezvous
from rolemaker.rendezvous.embedded import open_c10d
from rolemaker.rendezvous.handler import RendezvousHandler, job_prefix
from rolemaker.rendezvous.parameters import (
    RendezvousParameters,
    join_timeout,
    network_endpoints,
    read_timeout,
)
from rolemaker.rendezvous.static import StaticRendezvous
from rolemaker.store.base import Store

_COMMON_OPTIONS = (
    *("join_timeout", "membership", "last_call_timeout", "read_timeout", "is_host"),
    *("keep_alive_interval", "keep_alive_max_attempt"),
)
_ETCD_OPTIONS = ("ttl", "etcd_prefix", "protocol", "ca_cert", "cert", "key", "user", "password")
_UNLISTED_OPTIONS = (
    *("host", "host_name", "any_rank"),  # our own callers set these
    *("close_timeout", "heartbeat_timeout", "use_libuv"),  # torch's; they have no effect here
)
_TORCHS_TLS_OPTIONS = {"ca_cert": "cacert", "cert": "ssl_cert", "key": "ssl_cert_key"}


def handler_over(store: Store, params: RendezvousParameters) -> RendezvousHandler:
    """A handler that uses ``store``, and closes it when it shuts down.

    Membership is dynamic, unless the option ``membership`` is "static" or the store cannot
    compare-and-set.
    """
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


def _other_options(params: RendezvousParameters, *own: str) -> dict[str, Any]:
    known = (*_COMMON_OPTIONS, *_UNLISTED_OPTIONS, *own)
    return {key: value for key, value in params.config.items() if key not in known}


def _refuse_other_options(params: RendezvousParameters, *own: str) -> None:
    if unknown := _other_options(params, *own):
        raise ConfigError(
            f"The {params.backend} rendezvous has no option {min(unknown)!r}. "
            f"Use one of: {', '.join((*_COMMON_OPTIONS, *own))}."
        )


def over_files(params: RendezvousParameters) -> RendezvousHandler:
    from rolemaker.store.files import FolderStore, RemoteStore  # each is loaded only if used

    if not params.endpoint:
        raise ConfigError("The file backend needs an endpoint. Give a shared folder, or a URL.")
    if "://" not in params.endpoint.removeprefix("file://"):
        _refuse_other_options(params)
        return handler_over(FolderStore(params.endpoint.removeprefix("file://")), params)
    return handler_over(RemoteStore(params.endpoint, **_other_options(params)), params)


def over_etcd(params: RendezvousParameters) -> RendezvousHandler:
    from rolemaker.store.etcd import EtcdStore

    _refuse_other_options(params, *_ETCD_OPTIONS, "timeout", *_TORCHS_TLS_OPTIONS.values())
    endpoint, *more_endpoints = network_endpoints(params.endpoint or "localhost")
    user, _, password = map(unquote, params.endpoint.rpartition("@")[0].partition(":"))
    files = {
        ours: params.get(ours, params.get(torchs)) for ours, torchs in _TORCHS_TLS_OPTIONS.items()
    }
    prefix = f"{params.get('etcd_prefix', '/rolemaker')}/{job_prefix(params.run_id)}"
    store = EtcdStore(
        endpoint,
        prefix,
        more_endpoints=more_endpoints,
        user=params.get("user", user),
        password=params.get("password", password),
        ttl=max(1, int(min(params.get_as_seconds("ttl", 600), 10**9))),
        read_timeout=read_timeout(params),
        patience=join_timeout(params),
        protocol=params.get("protocol", "https" if any(files.values()) else "http").strip().lower(),
        **files,
    )
    return handler_over(store, params)


def over_c10d(params: RendezvousParameters) -> RendezvousHandler:
    _refuse_other_options(params, "secret", "timeout", "store_type")
    read_timeout(params)  # checked here, since the host of the store does not read it
    store_type = str(params.get("store_type", "tcp")).strip().lower()
    if store_type not in ("tcp", "file"):
        raise ConfigError(f"The rendezvous option store_type is {store_type!r}. Use tcp or file.")
    if store_type == "file" and params.endpoint:
        from rolemaker.store.files import FolderStore

        # Torch's endpoint is one file, which may exist. Our folder goes beside it.
        return handler_over(FolderStore(params.endpoint + ".rolemaker"), params)
    return handler_over(open_c10d(params), params)
