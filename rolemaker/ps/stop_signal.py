"""Delaying SIGTERM on servers and their clients until the servers have saved."""

import _thread
import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator

from rolemaker.ps.session import Session
from rolemaker.transport.message import Message

_SAVING, _SAVED = b"saving", b"saved"
# Seconds that a signalled client waits for the servers to begin saving. If they do not, the signal
# was meant for the client alone.
_TIME_TO_BEGIN = 1.0


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class StopSignal:
    """A context manager that delays SIGTERM on a server. A signal to any server stops all."""

    def __init__(self, session: Session) -> None:
        self.is_set = False
        self._session, self._messenger = session, session.peers.messenger

    def __enter__(self) -> "StopSignal":
        self._messenger.subscribe(self._session.stopping, self._set)
        self._previous = signal.signal(signal.SIGTERM, self._set) or signal.SIG_DFL
        return self

    def __exit__(self, *_: object) -> None:
        self._messenger.unsubscribe(self._session.stopping)
        signal.signal(signal.SIGTERM, self._previous)
        if self.is_set:
            signal.raise_signal(signal.SIGTERM)

    def _set(self, *_: object) -> None:
        self.is_set = True

    def announce(self) -> None:
        peers = self._session.peers
        self._tell([rank for rank in peers.members if rank != peers.rank], _SAVING)

    def release_clients(self) -> None:
        self._tell(self._session.clients, _SAVED)

    def _tell(self, ranks: Iterable[int], news: bytes) -> None:
        for rank in ranks:
            self._messenger.post(rank, self._session.stopping, news)
            self._session.peers.flushes_soon(rank)


@contextlib.contextmanager
def outlasting_the_save(session: Session) -> Iterator[None]:
    """Delay SIGTERM on a client that has no handler for it, until the servers have saved.

    Dying at once could leave a request half sent, and mpirun would then kill the servers as they
    save.
    """
    peers, pid = session.peers, os.getpid()
    latest, heard_at = b"", 0.0

    def note(message: Message) -> None:
        nonlocal latest, heard_at
        latest, heard_at = message.header, time.monotonic()

    def die_when_saved() -> None:
        began = time.monotonic()  # earlier news is about a save that the job survived
        while latest == _SAVING or (heard_at < began and time.monotonic() < began + _TIME_TO_BEGIN):
            if peers.is_closed() or not peers.departures().keys().isdisjoint(session.servers):
                break
            time.sleep(0.005)
        os.kill(pid, signal.SIGTERM)

    def on_signal(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if os.getpid() != pid:  # a forked child
            signal.raise_signal(signal.SIGTERM)
        _thread.start_new_thread(die_when_saved, ())  # threading's locks may be held just now

    peers.messenger.subscribe(session.stopping, note)
    if is_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, on_signal)
    try:
        yield
    finally:
        if is_main_thread() and signal.getsignal(signal.SIGTERM) is on_signal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
