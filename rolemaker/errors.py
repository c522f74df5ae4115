"""The errors that rolemaker raises."""

from collections.abc import Iterable


class RoleMakerError(Exception):
    """The base of every error that rolemaker raises."""

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "rolemaker"  # tracebacks show the name that users import


RoleMakerError.__module__ = "rolemaker"


class ConfigError(RoleMakerError, ValueError):
    """A layout, variable, endpoint, option or MPI installation is unusable."""


class NotMemberError(RoleMakerError):
    """A process called into a group that it is not in."""


class MismatchError(RoleMakerError):
    """Members disagree about a call, or a payload is unusable. The group stays usable."""


class StallError(RoleMakerError, TimeoutError):
    """A deadline passed, or the waits can never end.

    ``missing`` lists the world ranks that did not come.
    """

    def __init__(self, message: str, missing: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing = sorted(missing)


class PeerError(RoleMakerError):
    """A process that is waited for has left or died. ``missing`` lists such world ranks."""

    def __init__(self, message: str, missing: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing = sorted(missing)


class RendezvousError(RoleMakerError):
    """The processes of a job could not meet."""


class LaunchError(RoleMakerError):
    """Processes could not be started, or ended without a result."""
