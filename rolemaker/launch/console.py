"""The launcher's own output, which all its children share."""

import contextlib
import os
import select
import threading
from collections.abc import Callable

from rolemaker.settings import variable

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
                    write_all(descriptor, start + body)
                except OSError as error:
                    self._broken.add(file)
                    self._on_broken(error)

    def say(self, message: str, patience: float | None = None) -> None:
        """The launcher's own word, given up after ``patience`` seconds if the console stalls."""
        line = f"rolemaker: {message}\n".encode(errors="replace")
        speaker = threading.Thread(target=self.write, args=(2, self, b"", line), daemon=True)
        speaker.start()
        speaker.join(patience)


def relay_input() -> int:
    """The read end of a pipe that gets the launcher's standard input."""
    read_end, write_end = os.pipe()

    def relay() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(0, 1 << 16):
                write_all(write_end, data)
        os.close(write_end)

    threading.Thread(target=relay, daemon=True).start()
    return read_end


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # another program made the console non-blocking
            select.select([], [descriptor], [])
