"""The socket through which ``rolemaker status`` reaches a process of the same user on its host.

It is a Unix socket with an abstract name, so it is no network port, and vanishes with its process.
Any user may connect to such a socket, so both ends check whose the other is.
"""

import json
import os
import re
import socket
import struct
from pathlib import Path
from typing import NamedTuple

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


class Address(NamedTuple):
    job: str
    rank: int
    pid: int

    @property
    def name(self) -> str:
        return f"\0rolemaker/{os.geteuid()}/{self.job}/{self.rank}/{self.pid}"


class Answer(NamedTuple):
    text: str
    is_complete: bool  # False from a process that has ended, and can no longer ask the others


def addresses() -> list[Address]:
    """Those that are open under this user's number."""
    pattern = rb"(?m) @rolemaker/%d/([0-9a-f]+)/(\d{1,9})/(\d{1,9})$" % os.geteuid()
    found = re.findall(pattern, Path("/proc/net/unix").read_bytes())
    return sorted({Address(job.decode(), int(rank), int(pid)) for job, rank, pid in found})


def is_same_user(connection: socket.socket) -> bool:
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(packed)[1] == os.geteuid())


def ask(address: Address, wants_stacks: bool, timeout: float) -> Answer:
    """Raises ``OSError`` if no answer comes: ``PermissionError`` if the socket is a stranger's."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout)
        connection.connect(address.name)
        if not is_same_user(connection):
            raise PermissionError
        connection.sendall(bytes([wants_stacks]))
        with connection.makefile("rb") as file:
            line = file.readline()
    if not line.endswith(b"\n"):
        raise ConnectionResetError
    return Answer(*json.loads(line))


def read_question(connection: socket.socket) -> bool:
    """Whether the asker wants stacks."""
    return connection.recv(1) == b"\1"


def send_answer(connection: socket.socket, answer: Answer) -> None:
    connection.sendall(json.dumps(answer).encode() + b"\n", socket.MSG_NOSIGNAL)
