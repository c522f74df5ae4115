"""How the members of a job find each other and get their ranks.

Another package adds a handler, a function from ``RendezvousParameters`` to a ``RendezvousHandler``,
with ``register`` or under the entry-point group ``rolemaker.rendezvous``. For a new kind of store,
implement ``Store`` and return ``handler_over(store, params)``.
"""

from rolemaker.rendezvous.backends import handler_over
from rolemaker.rendezvous.handler import RendezvousHandler, RendezvousInfo
from rolemaker.rendezvous.parameters import RendezvousParameters
from rolemaker.rendezvous.registry import get_rendezvous_handler, register
from rolemaker.store.base import Store

__all__ = [
    "RendezvousHandler",
    "RendezvousInfo",
    "RendezvousParameters",
    "Store",
    "get_rendezvous_handler",
    "handler_over",
    "register",
]
