"""A process's connection to the coordinator, on which it hears when and why other ranks end.

Only a world that rolemaker formed has one. ``watchers.py`` describes the messages.
"""

import contextlib
import functools
import json
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator

from rolemaker.errors import RoleMakerError
from rolemaker.mpi import bootstrap
from rolemaker.mpi.ticket import Ticket, line, say_last
from rolemaker.net import network
from rolemaker.roles.endpoint import Endpoint


class DeathWatch:
    """Reports how this process ends, and calls ``on_end(rank, reason)`` as each other one does."""

    def __init__(
        self,
        ticket: Ticket,
        rank: int,
        size: int,
        host_timeout: float,
        on_end: Callable[[int, str], None],
        on_cut_off: Callable[[int, str, bool], None],
    ) -> None:
        """``on_cut_off(owner, reason, has_owner_ended)`` is called if the coordinator is lost. The
        owner is the rank on whose host it ran."""
        self._ticket, self._rank, self._size = ticket, rank, size
        self._host_timeout, self._on_end, self._on_cut_off = host_timeout, on_end, on_cut_off
        self._owner = 0  # the rank beside which the coordinator runs
        self._ended: set[int] = set()
        self._lock = threading.Lock()  # keeps the coordinator from changing while a message is sent
        self._socket = self._connect(ticket)
        self._thread = threading.Thread(
            target=self._listen, name="rolemaker-death-watch", daemon=True
        )
        self._thread.start()
        # A forked child that kept the socket open would hide this process's death.
        os.register_at_fork(after_in_child=lambda: _close_quietly(self._socket))

    def end(self, reason: str, patience: float = 30.0) -> None:
        """Say how this process ends, and wait until the coordinator has passed that on."""
        with self._lock, contextlib.suppress(OSError):
            self._ended.add(self._rank)
            self._send("end", _shortened(reason))
        self._thread.join(patience)

    def note_failure(self, reason: str) -> None:
        """Give the reason that the others are to hear once this process has exited."""
        with self._lock, contextlib.suppress(OSError):
            self._send("failing", _shortened(reason))

    def _connect(self, ticket: Ticket) -> socket.socket:
        connection = ticket.connect_death_watch(self._rank)
        network.keep_alive(connection, self._host_timeout)
        return connection

    def _send(self, *message: str) -> None:
        self._socket.sendall(line(*message))

    def _listen(self) -> None:
        reason = "died"
        try:
            for message in self._messages():
                self._handle(message)
        except OSError as error:
            if not isinstance(error, ConnectionError):
                reason = f"cannot be reached from here (silent for {self._host_timeout:g} s)"
        if self._rank not in self._ended:
            self._on_cut_off(self._owner, reason, self._owner in self._ended)

    def _messages(self) -> Iterator[object]:
        """The coordinator's messages, across hand-overs, until the current one hangs up."""
        pending = b""
        while chunk := (connection := self._socket).recv(1 << 16):
            *lines, pending = (pending + chunk).split(b"\n")
            yield from map(json.loads, lines)
            if self._socket is not connection:
                pending = b""

    def _handle(self, message: object) -> None:
        match message:
            case ["ended", int(rank), str(reason)] if rank not in self._ended:
                self._ended.add(rank)
                self._on_end(rank, reason)
            case ["take over"]:
                with self._lock:
                    if self._rank not in self._ended:
                        self._take_over()
            case ["move", int(owner), str(endpoint)]:
                with self._lock:
                    if self._rank not in self._ended:
                        self._follow(owner, Endpoint.parse(endpoint))

    def _take_over(self) -> None:
        old = self._ticket.endpoint
        spawn = functools.partial(
            bootstrap.spawn_coordinator,
            size=self._size,
            host_timeout=self._host_timeout,
            owner=self._rank,
        )
        try:
            address = network.own_address(not old.is_loopback, towards=old)
            ticket = bootstrap.start_coordinator(address, self._ticket.secret, spawn)
            connection = self._connect(ticket)
        except (OSError, RoleMakerError):
            self._send("declined")
            return
        with contextlib.suppress(OSError):
            self._send("took over", str(ticket.endpoint))
        self._leave_old_coordinator()
        self._owner, self._ticket, self._socket = self._rank, ticket, connection

    def _follow(self, owner: int, endpoint: Endpoint) -> None:
        ticket = self._ticket._replace(endpoint=endpoint)
        try:
            connection = self._connect(ticket)
        except RoleMakerError:  # a firewall, perhaps, which is no reason to end a healthy job
            print(
                f"rolemaker: rank {self._rank} cannot reach the job's new coordinator at "
                f"{endpoint}, so it will not hear of other processes' deaths.",
                file=sys.stderr,
            )
            self._send("moved")
            return
        self._leave_old_coordinator()
        self._owner, self._ticket, self._socket = owner, ticket, connection

    def _leave_old_coordinator(self) -> None:
        with self._socket, contextlib.suppress(OSError):  # it may have been killed
            say_last(self._socket, "moved")  # the new coordinator repeats any news dropped here


def _shortened(reason: str) -> str:
    return " ".join(reason.split())[:300]


def _close_quietly(connection: socket.socket) -> None:
    if (descriptor := connection.detach()) >= 0:
        os.close(descriptor)
