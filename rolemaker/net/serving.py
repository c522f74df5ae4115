"""The base of the PMI and store servers: limits, authentication, and a thread to run in."""

import asyncio
import contextlib
import resource
import socket
import threading
from collections.abc import Sequence
from typing import Any

from rolemaker.net import auth, network

MOST_CONNECTIONS = 16384
SILENCE_LIMIT = 10.0  # seconds for a new client to introduce itself, or to finish a request


class Refused(Exception):
    """A client broke the protocol or a limit, and is dropped."""


def _ignore_lost_connections(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Keep asyncio from logging socket errors, which ``Server`` has handled already."""
    if not isinstance(context.get("exception"), OSError):
        loop.default_exception_handler(context)


class Server:
    """Serves each client with ``serve``. A client that misbehaves costs only its connection."""

    line_limit = 64 << 10

    def __init__(self, listeners: Sequence[socket.socket], secret: str | None) -> None:
        self.listeners = listeners
        self._secret = secret
        self._clients: set[asyncio.Task[None]] = set()
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(_ignore_lost_connections)
        self._stopping = asyncio.Event()
        self._linger = 0.0
        self._thread: threading.Thread | None = None

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        raise NotImplementedError

    def run(self) -> None:
        """Serve until stopped."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < MOST_CONNECTIONS:  # the usual 1,024 would cap the job's size
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * MOST_CONNECTIONS, hard), hard))
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(self._run())

    def start(self) -> None:
        """Serve from a thread."""
        self._thread = threading.Thread(target=self.run, name="rolemaker-server", daemon=True)
        self._thread.start()

    def stop(self, linger: float = 0.0) -> None:
        """Free the port, once the clients have hung up or after ``linger`` seconds."""
        self._linger = linger
        with contextlib.suppress(RuntimeError):  # it has stopped already
            self._loop.call_soon_threadsafe(self._stopping.set)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    async def _run(self) -> None:
        servers = [
            await asyncio.start_server(
                self._admit, sock=listener, limit=self.line_limit, backlog=socket.SOMAXCONN
            )
            for listener in self.listeners
        ]
        await self._stopping.wait()
        deadline = self._loop.time() + self._linger
        while self._clients and self._loop.time() < deadline:
            await asyncio.sleep(0.002)
        for server in servers:
            server.close()
        for client in self._clients:
            client.cancel()
        await asyncio.gather(*self._clients, return_exceptions=True)
        await asyncio.sleep(0)  # lets the transports close their sockets

    async def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.current_task()
        assert task
        self._clients.add(task)
        try:
            if len(self._clients) <= MOST_CONNECTIONS:
                # asyncio sets TCP_NODELAY only on sockets that were made with proto=IPPROTO_TCP.
                writer.get_extra_info("socket").setsockopt(
                    socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
                )
                if self._secret:
                    await asyncio.wait_for(auth.verify(reader, writer, self._secret), SILENCE_LIMIT)
                await self.serve(reader, writer)
        except (Refused, OSError, EOFError, ValueError, RecursionError, asyncio.TimeoutError):
            pass
        except asyncio.CancelledError:
            with contextlib.suppress(OSError):
                network.reset_on_close(writer.get_extra_info("socket"))
        finally:
            self._clients.discard(task)
            writer.transport.abort()
