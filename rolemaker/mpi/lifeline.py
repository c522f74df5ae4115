"""In a world that rolemaker formed, the connection on which a process hears of the others' ends."""

import contextlib
import json
import os
import socket
import threading
from collections.abc import Callable

from rolemaker import network
from rolemaker.mpi.bootstrap import Ticket


class Lifeline:
    """This process's watch on the others' ends, and its word on its own."""

    def __init__(
        self,
        ticket: Ticket,
        rank: int,
        host_timeout: float,
        on_end: Callable[[int, str], None],
    ) -> None:
        self.rank = rank
        self._socket = ticket.connect(rank=rank, watch=True)
        self._on_end = on_end
        self._host_timeout = host_timeout
        network.keep_alive(self._socket, host_timeout)
        threading.Thread(target=self._listen, name="rolemaker-lifeline", daemon=True).start()
        # A forked child that kept it open would hide this process's death.
        os.register_at_fork(after_in_child=lambda: _close_quietly(self._socket))

    def announce(self, fate: str) -> None:
        """Say how this process ends. The others are told once it has."""
        with contextlib.suppress(OSError):
            self._socket.sendall(" ".join(fate.split())[:500].encode(errors="replace") + b"\n")

    def _listen(self) -> None:
        has_first_left, fate, pending = self.rank == 0, "died", b""
        try:
            while chunk := self._socket.recv(1 << 16):
                *lines, pending = (pending + chunk).split(b"\n")
                for rank, their_fate in map(json.loads, lines):
                    has_first_left |= rank == 0
                    self._on_end(rank, their_fate)
        except OSError as error:
            if not isinstance(error, ConnectionResetError):
                has_first_left = False
                fate = f"cannot be reached from here (silent for {self._host_timeout:g} s)"
        # A launcher may clear up after rank 0, coordinator and all, while the rest work on.
        if not has_first_left:
            self._on_end(0, fate)


def _close_quietly(connection: socket.socket) -> None:
    if (descriptor := connection.detach()) >= 0:
        os.close(descriptor)
