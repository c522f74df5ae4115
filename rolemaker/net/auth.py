"""Proving to each other that a client and a server hold the job's secret, without sending it.

The client sends ``GREETING`` and a nonce, the server a nonce, the client its proof, and only then
the server its own. So a stranger learns nothing from which to guess the secret.
"""

import hmac
import os
import socket
from typing import TYPE_CHECKING

from rolemaker.net.network import receive_exactly

if TYPE_CHECKING:
    import asyncio

GREETING = b"\xa7"  # no query of torch's store starts with this byte
_NONCE_BYTES, _PROOF_BYTES = 16, 32


def _proof(secret: str, side: bytes, nonces: bytes) -> bytes:
    return hmac.digest(os.fsencode(secret), side + nonces, "sha256")


def prove(connection: socket.socket, secret: str) -> None:
    """The client's side. Raises OSError unless the server holds the same secret."""
    nonces = os.urandom(_NONCE_BYTES)
    connection.sendall(GREETING + nonces)
    nonces += receive_exactly(connection, _NONCE_BYTES)
    connection.sendall(_proof(secret, b"client", nonces))
    answer = receive_exactly(connection, _PROOF_BYTES)
    if not hmac.compare_digest(answer, _proof(secret, b"server", nonces)):
        raise PermissionError("the server does not hold the secret")


async def verify(
    reader: "asyncio.StreamReader", writer: "asyncio.StreamWriter", secret: str
) -> None:
    """The server's side. Raises OSError or EOFError unless the client holds the same secret."""
    if await reader.readexactly(1) != GREETING:
        raise PermissionError("the client offered no proof")
    nonces = await reader.readexactly(_NONCE_BYTES) + os.urandom(_NONCE_BYTES)
    writer.write(nonces[_NONCE_BYTES:])
    proof = await reader.readexactly(_PROOF_BYTES)
    if not hmac.compare_digest(proof, _proof(secret, b"client", nonces)):
        raise PermissionError("the client does not hold the secret")
    writer.write(_proof(secret, b"server", nonces))
