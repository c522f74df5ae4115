"""Carrying the children's output to the console and to files."""

import contextlib
import os
import select
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from rolemaker.launch.console import Console, write_all
from rolemaker.launch.routes import Route

_CHUNK = 1 << 16
_LONGEST_HELD = 1 << 20  # of a line that has not ended
_HALF_LINE_DELAY = 0.5  # after which a prompt or a progress bar is shown as it is
_PROMPT_DELAY = 0.02  # in its place, for the rank that reads the terminal
_TAIL_BYTES = 8192


class ChildLog:
    """One child's two pipes, each read by a thread, so that no child waits for another."""

    def __init__(
        self,
        console: Console,
        routes: Mapping[int, Route],
        note: str,
        reroute: Callable[[], Mapping[int, Route] | None] | None = None,
        holds_back: bool = False,
        is_interactive: bool = False,
    ) -> None:
        """``note`` sets this child's output apart from what a file holds already.

        If the script chooses the role, ``reroute`` gives the routes for it, or None until then.
        Output that it ``holds_back`` waits for those, since they may not show it.
        """
        self._console, self._routes = console, routes
        self._reroute, self._holds_back = reroute, holds_back
        self._half_line_delay = _PROMPT_DELAY if is_interactive else _HALF_LINE_DELAY
        self._tails, self._last = {1: b"", 2: b""}, 2
        self.paths = list(dict.fromkeys(path for each in routes.values() for path in each.files))
        self._files: dict[Path, int] = {}
        self._given_up: set[Path] = set()
        for path in [*self.paths, *(each.copies for each in routes.values() if each.copies)]:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._files[path] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        used = [path for path in self.paths if os.fstat(self._files[path]).st_size]
        self._save(used, f"\n--- {note} ---\n".encode())
        self._is_ending = False
        self.write_ends: list[int] = []
        self._read_ends: list[int] = []
        self._threads = []
        for descriptor in (1, 2):
            read_end, write_end = os.pipe()
            self.write_ends.append(write_end)
            self._read_ends.append(read_end)
            arguments = (os.dup(read_end), descriptor)
            self._threads.append(threading.Thread(target=self._carry, args=arguments, daemon=True))
            self._threads[-1].start()

    def release_write_ends(self) -> None:
        while self.write_ends:
            os.close(self.write_ends.pop())

    def await_end(self, timeout: float) -> None:
        """Give the last words of a child that has ended time to arrive."""
        deadline = time.monotonic() + timeout
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def tail(self, prefers_errors: bool) -> str:
        """The end of standard error, or else of the stream that was written last."""
        return ((prefers_errors and self._tails[2]) or self._tails[self._last]).decode(
            errors="replace"
        )

    def close(self, is_out_of_time: Callable[[], bool]) -> bool:
        """Wait until all is written, however slow the console is. False if time ran out first;
        the file then still gets everything."""
        self._is_ending = True
        self.release_write_ends()
        while any(thread.is_alive() for thread in self._threads) and not is_out_of_time():
            self.await_end(0.1)
        self.await_end(0.1)
        is_whole = not any(thread.is_alive() for thread in self._threads)
        for descriptor, source in enumerate(self._read_ends, start=1):
            os.set_blocking(source, False)
            with contextlib.suppress(BlockingIOError):
                while chunk := os.read(source, _CHUNK):
                    self._save(self._routes[descriptor].files, chunk)
            os.close(source)
        for file in self._files.values() if is_whole else ():
            os.close(file)
        return is_whole

    def _carry(self, source: int, descriptor: int) -> None:
        writer, held, held_since = object(), b"", 0.0
        early = b""  # whole lines that wait for the role
        poll = select.poll()
        poll.register(source, select.POLLIN)
        is_open = True
        while is_open:
            chunk = b""
            if poll.poll(1000 * (self._half_line_delay if held or early else 4 * _HALF_LINE_DELAY)):
                chunk = os.read(source, _CHUNK)
                is_open = bool(chunk)
            elif self._is_ending:  # a process that could not be ended still holds the pipe
                is_open = False
            self._save(self._routes[descriptor].files, chunk)
            self._tails[descriptor] = (self._tails[descriptor] + chunk)[-_TAIL_BYTES:]
            self._last = descriptor if chunk else self._last
            lines, line_end, rest = chunk.rpartition(b"\n")
            if line_end or not held:
                held_since = time.monotonic()
            ready, held = (held + lines + line_end, rest) if line_end else (b"", held + rest)
            is_overdue = time.monotonic() - held_since >= self._half_line_delay
            if is_overdue or not is_open or len(held) > _LONGEST_HELD:
                ready, held = ready + held, b""
            ready, early = early + ready, b""
            if ready and not self._knows_role() and is_open and len(ready) < _LONGEST_HELD:
                ready, early = (b"", ready) if self._holds_back else (ready, b"")
            if ready:
                self._show(descriptor, writer, ready)
        os.close(source)

    def _knows_role(self) -> bool:
        if (reroute := self._reroute) and (routes := reroute()):
            self._routes, self._reroute = routes, None
        return self._reroute is None

    def _show(self, descriptor: int, writer: object, data: bytes) -> None:
        prefix, _, wanted, copies = self._routes[descriptor]
        if prefix is None:
            return
        if wanted and copies:
            lines = filter(wanted.search, data.splitlines(keepends=True))
            self._save([copies], b"".join(prefix + line for line in lines))
        self._console.write(descriptor, writer, prefix, data)

    def _save(self, paths: Sequence[Path], data: bytes) -> None:
        for path in paths:
            try:
                if path not in self._given_up:
                    write_all(self._files[path], data)
            except OSError as error:
                self._given_up.add(path)
                self._console.say(f"{path} stops here ({error.strerror}). The job goes on.")
