"""How the members of a job find each other and get their ranks.

Another package adds a handler, a function from ``RendezvousParameters`` to a ``RendezvousHandler``,
with ``register`` or under the entry-point group ``rolemaker.rendezvous``. For a new kind of store,
implement ``Store`` and return ``handler_over(store, params)``. Handlers in torch's form work too.
"""

from rolemaker.rendezvous.api import (
    RendezvousClosedError,
    RendezvousConnectionError,
    RendezvousError,
    RendezvousGracefulExitError,
    RendezvousHandler,
    RendezvousHandlerCreator,
    RendezvousHandlerRegistry,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStateError,
    RendezvousStoreInfo,
    RendezvousTimeoutError,
    rendezvous_handler_registry,
)
from rolemaker.rendezvous.backends import handler_over
from rolemaker.rendezvous.registry import make_handler as get_rendezvous_handler
from rolemaker.rendezvous.registry import register
from rolemaker.store.base import Store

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
    "Store",
    "get_rendezvous_handler",
    "handler_over",
    "register",
    "rendezvous_handler_registry",
]
