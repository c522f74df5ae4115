"""Carrying the children's output to the console and to files."""

import contextlib
import os
import select
import threading
import time
from collections.abc import Callable
from pathlib import Path

from rolemaker.launch.console import Console, write_all

_CHUNK = 1 << 16
_LONGEST_HELD = 1 << 20  # of a line that has not ended
_HALF_LINE_DELAY = 0.5  # after which a prompt or a progress bar is shown as it is
_TAIL_BYTES = 8192


class ChildLog:
    """One child's two pipes, each read by a thread, so that no child waits for another."""

    def __init__(
        self,
        console: Console,
        label: str,
        colour: int,
        is_shown: bool,
        path: Path | None,
        note: str,
    ) -> None:
        self.path = path
        self._console, self._is_shown = console, is_shown
        self._tails, self._last = {1: b"", 2: b""}, 2
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666) if path else None
        self._is_file_usable = True
        if self._file is not None and os.fstat(self._file).st_size:
            self._save(f"\n--- {note} ---\n".encode())
        self._is_ending = False
        self.write_ends: list[int] = []
        self._read_ends: list[int] = []
        self._threads = []
        for descriptor in (1, 2):
            read_end, write_end = os.pipe()
            self.write_ends.append(write_end)
            self._read_ends.append(read_end)
            arguments = (os.dup(read_end), descriptor, console.prefix(descriptor, label, colour))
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
        for source in self._read_ends:
            os.set_blocking(source, False)
            with contextlib.suppress(BlockingIOError):
                while chunk := os.read(source, _CHUNK):
                    self._save(chunk)
            os.close(source)
        if self._file is not None and is_whole:
            os.close(self._file)
        return is_whole

    def _carry(self, source: int, descriptor: int, prefix: bytes) -> None:
        writer, held, held_since = object(), b"", 0.0
        poll = select.poll()
        poll.register(source, select.POLLIN)
        is_open = True
        while is_open:
            chunk = b""
            if poll.poll(1000 * (_HALF_LINE_DELAY if held else 4 * _HALF_LINE_DELAY)):
                chunk = os.read(source, _CHUNK)
                is_open = bool(chunk)
            elif self._is_ending:  # a process that could not be ended still holds the pipe
                is_open = False
            self._save(chunk)
            self._tails[descriptor] = (self._tails[descriptor] + chunk)[-_TAIL_BYTES:]
            self._last = descriptor if chunk else self._last
            lines, line_end, rest = chunk.rpartition(b"\n")
            if line_end or not held:
                held_since = time.monotonic()
            ready, held = (held + lines + line_end, rest) if line_end else (b"", held + rest)
            is_overdue = time.monotonic() - held_since >= _HALF_LINE_DELAY
            if is_overdue or not is_open or len(held) > _LONGEST_HELD:
                ready, held = ready + held, b""
            if ready and self._is_shown:
                self._console.write(descriptor, writer, prefix, ready)
        os.close(source)

    def _save(self, data: bytes) -> None:
        if self._file is not None and self._is_file_usable:
            try:
                write_all(self._file, data)
            except OSError as error:
                self._is_file_usable = False
                self._console.say(f"{self.path} stops here ({error.strerror}). The job goes on.")
