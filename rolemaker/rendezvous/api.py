"""The names of ``torch.distributed.elastic.rendezvous.api``."""

from rolemaker.errors import RendezvousError
from rolemaker.rendezvous.handler import RendezvousHandler, RendezvousInfo
from rolemaker.rendezvous.parameters import RendezvousParameters
from rolemaker.rendezvous.registry import (
    RendezvousHandlerCreator,
    RendezvousHandlerRegistry,
    rendezvous_handler_registry,
)
from rolemaker.rendezvous.store_info import RendezvousStoreInfo
from rolemaker.store.errors import (
    RendezvousClosedError,
    RendezvousConnectionError,
    RendezvousGracefulExitError,
    RendezvousStateError,
    RendezvousTimeoutError,
)

__all__ = [
    "RendezvousClosedError",
    "RendezvousConnectionError",
    "RendezvousError",
    "RendezvousGracefulExitError",
    "RendezvousHandler",
    "RendezvousHandlerCreator",
    "RendezvousHandlerRegistry",
    "RendezvousInfo",
    "RendezvousParameters",
    "RendezvousStateError",
    "RendezvousStoreInfo",
    "RendezvousTimeoutError",
    "rendezvous_handler_registry",
]
