"""The kinds of ``RendezvousError``, under torch's names."""

from rolemaker.errors import RendezvousError


class RendezvousClosedError(RendezvousError):
    """The run has ended, so no generation follows."""


class RendezvousTimeoutError(RendezvousError):
    """The members did not assemble in time."""


class RendezvousConnectionError(RendezvousError):
    """The store could not be reached, or was lost."""


class RendezvousStateError(RendezvousError):
    """The store holds something that cannot be read."""


class RendezvousGracefulExitError(RendezvousError):
    """Raised by a handler whose member is not needed. Its launcher then exits with status 0."""
