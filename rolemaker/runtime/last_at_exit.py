"""Running a function after every ``atexit`` handler, even those that were registered earlier."""

import atexit
from collections.abc import Callable


class _CallWhenFreed:
    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __del__(self) -> None:
        self._function()


def register(function: Callable[[], None]) -> None:
    # Python frees the handlers' arguments once it has called them all, while threads still run.
    atexit.register(lambda _: None, _CallWhenFreed(function))
