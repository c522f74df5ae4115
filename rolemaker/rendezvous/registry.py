"""Rendezvous handlers by name."""

from collections.abc import Callable

from rolemaker._util import plugins
from rolemaker.errors import ConfigError
from rolemaker.rendezvous import backends
from rolemaker.rendezvous.handler import RendezvousHandler
from rolemaker.rendezvous.parameters import RendezvousParameters

Factory = Callable[[RendezvousParameters], RendezvousHandler]

ENTRY_POINTS = "rolemaker.rendezvous"

_factories: dict[str, Factory] = {
    "static": backends.over_c10d,
    "c10d": backends.over_c10d,
    "file": backends.over_files,
    "etcd": backends.over_etcd,
    "etcd-v2": backends.over_etcd,  # torch's name for its second etcd handler
}


def register(name: str, factory: Factory) -> None:
    """Make ``factory(params)`` the source of handlers for the backend ``name``."""
    if not name or not callable(factory):
        raise ConfigError("register() needs a name, and a function that makes a handler.")
    if _factories.setdefault(name.lower(), factory) is not factory:
        raise ConfigError(f"The backend {name!r} is registered already. Choose another name.")


def get_rendezvous_handler(params: RendezvousParameters) -> RendezvousHandler:
    """A handler of the backend that ``params`` names. This may wait for its store to come up."""
    name = params.backend
    handler = (_factories.get(name) or plugins.load(ENTRY_POINTS, name, _factories))(params)
    if not isinstance(handler, RendezvousHandler):
        raise ConfigError(f"The backend {name!r} gave {handler!r}. Return a RendezvousHandler.")
    return handler


def is_backend(name: str) -> bool:
    """Whether a URL's scheme is to be looked up here, not in fsspec."""
    if name in _factories or name in plugins.names(ENTRY_POINTS):
        return True
    try:
        import fsspec
    except ImportError:
        return name not in ("hdfs", "webhdfs", "s3", "gs", "gcs", "abfs", "ftp", "sftp", "smb")
    return name not in fsspec.available_protocols()
