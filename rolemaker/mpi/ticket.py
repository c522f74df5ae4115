"""How to reach a job's coordinator, and to talk to it."""

import socket
from typing import NamedTuple

from rolemaker import settings
from rolemaker.errors import RendezvousError
from rolemaker.net import auth, network
from rolemaker.roles.endpoint import Endpoint
from rolemaker.store.records import decode, encode


def line(*message: object) -> bytes:
    """One message to or from a coordinator."""
    return encode(message) + b"\n"


def say_last(connection: socket.socket, *message: str) -> None:
    """Send a last message, and read until the coordinator hangs up.

    Closing a socket that has unread data resets the connection, which might lose the message.
    """
    connection.sendall(line(*message))
    while connection.recv(1 << 16):
        pass


class Ticket(NamedTuple):
    """Where the coordinator listens, and the secret that it asks for."""

    endpoint: Endpoint
    secret: str

    @classmethod
    def parse(cls, data: bytes) -> "Ticket":
        ticket = decode(data, endpoint=str, token=str)
        return cls(Endpoint.parse(ticket["endpoint"]), settings.secret() or ticket["token"])

    def encode(self) -> bytes:
        """The ticket as JSON. ``ROLEMAKER_SECRET`` is left out: every process has it already."""
        token = "" if settings.secret() else self.secret
        return encode({"endpoint": str(self.endpoint), "token": token})

    def variables(self) -> dict[str, str]:
        """The variable that hands this ticket to a child of ``rolemaker launch``."""
        return {settings.COORDINATOR: self.encode().decode()}

    def _connect(self, purpose: str, rank: int) -> socket.socket:
        try:
            connection = network.connect(self.endpoint, 30.0)
            auth.prove(connection, self.secret)
            connection.sendall(line(purpose, rank, network.host_key()))
        except OSError as error:
            raise RendezvousError(
                f"The job's coordinator at {self.endpoint} cannot be used ({error}). Give every "
                "process the same ROLEMAKER_SECRET, and rank 0 a ROLEMAKER_ADDRESS that all reach."
            ) from None
        connection.settimeout(None)
        return connection

    def connect_pmi(self, rank: int) -> socket.socket:
        """A connection to hand to MPI as ``PMI_FD``."""
        return self._connect("pmi", rank)

    def connect_death_watch(self, rank: int) -> socket.socket:
        """A connection on which to hear how the others end."""
        return self._connect("death watch", rank)
