"""Carrying the children's output to the console and to files."""

import contextlib
import os
import select
import threading
import time
from collections.abc import Callable
from pathlib import Path

from rolemaker.settings import variable

_CHUNK = 1 << 16
_LONGEST_HELD = 1 << 20  # of a line that has not ended
_HALF_LINE_DELAY = 0.5  # after which a prompt or a progress bar is shown as it is
_TAIL_BYTES = 8192
_COLOURS = (36, 32, 33, 35, 34)


class Console:
    """The launcher's standard output and error, shared so that lines never mix."""

    def __init__(self, on_broken: Callable[[OSError], None]) -> None:
        self._on_broken = on_broken
        self._broken: set[int] = set()
        is_one_file = False
        with contextlib.suppress(OSError):
            is_one_file = os.path.sameopenfile(1, 2)
        self._files = {1: 1, 2: 1 if is_one_file else 2}
        self._locks = {1: threading.Lock(), 2: threading.Lock()}
        self._in_mid_line: dict[int, object] = {}  # by file, who wrote a half line last

    def prefix(self, descriptor: int, label: str, colour: int) -> bytes:
        if not label:
            return b""
        if os.isatty(descriptor) and not variable("NO_COLOR"):
            return f"\x1b[{_COLOURS[colour % len(_COLOURS)]}m[{label}]\x1b[0m ".encode()
        return f"[{label}] ".encode()

    def write(self, descriptor: int, writer: object, prefix: bytes, data: bytes) -> None:
        file = self._files[descriptor]
        is_whole = data.endswith(b"\n")
        body = data[: -1 if is_whole else None].replace(b"\n", b"\n" + prefix) + b"\n" * is_whole
        with self._locks[file]:
            last = self._in_mid_line.pop(file, None)
            start = b"" if last is writer else prefix if last is None else b"\n" + prefix
            if not is_whole:
                self._in_mid_line[file] = writer
            if file not in self._broken:
                try:
                    _write_all(descriptor, start + body)
                except OSError as error:
                    self._broken.add(file)
                    self._on_broken(error)

    def say(self, message: str, patience: float | None = None) -> None:
        """The launcher's own word, given up after ``patience`` seconds if the console stalls."""
        line = f"rolemaker: {message}\n".encode(errors="replace")
        speaker = threading.Thread(target=self.write, args=(2, self, b"", line), daemon=True)
        speaker.start()
        speaker.join(patience)


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # another program made the console non-blocking
            select.select([], [descriptor], [])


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
                _write_all(self._file, data)
            except OSError as error:
                self._is_file_usable = False
                self._console.say(f"{self.path} stops here ({error.strerror}). The job goes on.")
