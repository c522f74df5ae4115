"""Rendezvous handlers by name."""

from collections.abc import Callable
from typing import Any

from rolemaker._util import plugins
from rolemaker.errors import ConfigError
from rolemaker.rendezvous import backends
from rolemaker.rendezvous.as_torch import AsTorchsHandler
from rolemaker.rendezvous.dynamic import DynamicRendezvous
from rolemaker.rendezvous.foreign_calls import ForeignCalls
from rolemaker.rendezvous.from_torch import TorchHandler, is_in_torchs_form
from rolemaker.rendezvous.handler import RendezvousHandler, note_request
from rolemaker.rendezvous.parameters import RendezvousParameters
from rolemaker.rendezvous.static import StaticRendezvous

RendezvousHandlerCreator = Callable[[RendezvousParameters], RendezvousHandler]

ENTRY_POINTS = "rolemaker.rendezvous"
TORCHS_ENTRY_POINTS = "torchrun.handlers"

BUILT_IN: dict[str, RendezvousHandlerCreator] = {
    "static": backends.over_c10d,
    "c10d": backends.over_c10d,
    "file": backends.over_files,
    "etcd": backends.over_etcd,
    "etcd-v2": backends.over_etcd,  # torch's name for its second etcd handler
}


class _WrongBackend(RuntimeError, ConfigError):
    """Torch raises a ``RuntimeError`` for this."""


class RendezvousHandlerRegistry:
    """Functions that make handlers, by the backend's name."""

    def __init__(self) -> None:
        self._registry: dict[str, RendezvousHandlerCreator] = {}

    def register(self, backend: str, creator: RendezvousHandlerCreator) -> None:
        """Make ``creator(params)`` the source of handlers for ``backend``."""
        if not backend or not callable(creator):
            raise ConfigError("register() needs a name, and a function that makes a handler.")
        if self._registry.setdefault(backend.lower(), creator) != creator:
            raise ConfigError(
                f"The backend {backend!r} is registered already. Choose another name."
            )

    def create_handler(self, params: RendezvousParameters) -> RendezvousHandler:
        """A handler of the backend that ``params`` names. A built-in one gets torch's interface."""
        handler = self._create(params)
        is_built_in = isinstance(handler, DynamicRendezvous | StaticRendezvous)
        return AsTorchsHandler(handler, params) if is_built_in else handler

    def _create(self, params: RendezvousParameters) -> RendezvousHandler:
        name, run_id = params.backend.lower(), params.run_id  # the creator may change them
        handler = (self._registry.get(name) or self._unregistered(name))(params)
        if isinstance(handler, RendezvousHandler):
            note_request(handler, name, run_id)
        elif not is_in_torchs_form(handler):
            raise ConfigError(f"The backend {name!r} gave {handler!r}. Return a RendezvousHandler.")
        if is_in_torchs_form(handler) and handler.get_backend().lower() != name:
            raise _WrongBackend(
                f"The backend {name!r} gave a handler of {handler.get_backend()!r}. Have its "
                "get_backend() return the name that it is registered under."
            )
        return handler

    def _unregistered(self, name: str) -> RendezvousHandlerCreator:
        raise ConfigError(f"The backend {name!r} is not registered. Call register() first.")


class _WithPlugins(RendezvousHandlerRegistry):
    """The built-in backends, those that are registered, and those of installed packages."""

    def __init__(self) -> None:
        self._registry = dict(BUILT_IN)

    def __contains__(self, name: str) -> bool:
        groups = (ENTRY_POINTS, TORCHS_ENTRY_POINTS)
        return name in self._registry or any(name in plugins.names(group) for group in groups)

    def _unregistered(self, name: str) -> Any:
        torchs = plugins.names(TORCHS_ENTRY_POINTS)
        if name in torchs and name not in plugins.names(ENTRY_POINTS):
            return _load_torchs_plugin(name)
        return plugins.load(ENTRY_POINTS, name, [*self._registry, *torchs])


def _load_torchs_plugin(name: str) -> Any:
    """Load a plugin of torchrun, with torch's logger silenced.

    When the plugin imports torch, torch tries to load the half-imported plugin, and logs an error.
    """
    import logging

    logger = logging.getLogger("torch.distributed.elastic.rendezvous.registry")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        return plugins.load(TORCHS_ENTRY_POINTS, name)()  # its entry point returns the creator
    finally:
        logger.disabled = was_disabled


rendezvous_handler_registry = _WithPlugins()
_registered_as_ours: set[str] = set()


def register(name: str, factory: RendezvousHandlerCreator) -> None:
    """Make ``factory(params)`` the source of handlers for the backend ``name``."""
    rendezvous_handler_registry.register(name, factory)
    _registered_as_ours.add(name.lower())


get_rendezvous_handler = rendezvous_handler_registry.create_handler  # torch has it in this module


_create = rendezvous_handler_registry._create  # noqa: SLF001


def make_handler(params: RendezvousParameters) -> RendezvousHandler:
    """A handler of the backend that ``params`` names. This may wait for its store to come up."""
    handler = _create(params)
    return handler if isinstance(handler, RendezvousHandler) else _in_our_form(handler, params)


def handler_for_job(params: RendezvousParameters) -> RendezvousHandler:
    """As ``make_handler``, but any handler in torch's form is wrapped to behave as ours do."""
    if not is_torchs_plugin(params.backend):
        return _in_our_form(_create(params), params)
    calls = ForeignCalls(params.backend)
    return _in_our_form(calls.call(_create, params), params, calls)


def _in_our_form(
    handler: RendezvousHandler, params: RendezvousParameters, calls: ForeignCalls | None = None
) -> RendezvousHandler:
    if is_in_torchs_form(handler):
        return TorchHandler(handler, params, calls or ForeignCalls(params.backend))
    if calls:
        calls.close()
    return handler


def is_torchs_plugin(name: str) -> bool:
    """Whether a backend was added in one of torch's ways, and so may need no endpoint."""
    is_ours = name in BUILT_IN or name in _registered_as_ours or name in plugins.names(ENTRY_POINTS)
    return not is_ours and name in rendezvous_handler_registry


def is_backend(name: str) -> bool:
    """Whether a URL's scheme is to be looked up here, not in fsspec."""
    if name in rendezvous_handler_registry:
        return True
    try:
        import fsspec
    except ImportError:
        return name not in ("hdfs", "webhdfs", "s3", "gs", "gcs", "abfs", "ftp", "sftp", "smb")
    return name not in fsspec.available_protocols()
