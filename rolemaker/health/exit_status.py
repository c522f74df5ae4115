"""Learning the main thread's exit status, which Python passes to no hook.

A ``SystemExit`` is visible only while it propagates: in ``sys.exit``, or as it leaves a maker's
``with``. It may still be caught, so it is tagged with an object that Python frees along with the
exception. The tag's finalizer then checks whether the exception ended the thread.
"""

import builtins
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType

from rolemaker.health import bytecode, frames

_outermost: FrameType | None = None  # the main thread's outermost frame, while it is watched
_on_failure: Callable[[int, SystemExit], None]
_tags: "weakref.WeakSet[_Tag]" = weakref.WeakSet()
_serial = 0  # the latest tag's number; a later exit replaces an earlier one
_is_known = False


def watch(on_failure: Callable[[int, SystemExit], None]) -> None:
    """Call ``on_failure`` if a ``SystemExit`` ends the main thread with a status other than 0."""
    global _outermost, _on_failure
    _on_failure = on_failure
    _outermost = next(reversed(_main_stack()), None)
    for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        if hasattr(module, name):
            setattr(module, name, _following(getattr(module, name)))


def follow(error: SystemExit) -> None:
    """Find out whether this exception, which is being raised, ends the main thread."""
    global _serial
    trace = error.__traceback__
    if trace and _outermost in frames.stack(trace.tb_frame) and not hasattr(error, "_rolemaker"):
        _serial += 1
        path = {frame: frame.f_lasti for frame in frames.stack(trace.tb_frame)}
        tag = vars(error)["_rolemaker"] = _Tag(error, path | {trace.tb_frame: trace.tb_lasti})
        _tags.add(tag)


def finish() -> bool:
    """Stop watching, at exit. Returns whether the main thread ended with an unknown status."""
    global _outermost
    for tag in list(_tags):  # something still refers to their exceptions
        tag.settle()
    frame, _outermost = _outermost, None  # the frame keeps the script's variables alive
    return not (frame is None or _is_known or bytecode.has_returned(frame))


class _Tag:
    def __init__(self, error: SystemExit, path: dict[FrameType, int]) -> None:
        """``path`` has the instruction at which the exception reaches each frame."""
        self._copy = SystemExit(error.code)  # holding the original would keep it from being freed
        self._copy.__context__ = error.__context__
        self._path = path
        self._serial = _serial

    def settle(self) -> None:
        """Report the status if this exception has ended the main thread."""
        global _is_known
        if _is_known or self._serial != _serial or _outermost in (None, *_main_stack()):
            return
        # A frame that caught the exception has gone on to some other instruction.
        if all(f.f_lasti == at or bytecode.has_reraised(f) for f, at in self._path.items()):
            _is_known = True
            code = self._copy.code
            if status := code % 256 if isinstance(code, int) else int(code is not None):
                _on_failure(status, self._copy)

    def __del__(self) -> None:
        if _outermost:
            self.settle()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return object, ()  # keeps the exception picklable, though frames are not


def _following(exit_function: Callable[..., object]) -> Callable[..., None]:
    @functools.wraps(exit_function, updated=())
    def wrapper(*arguments: object, **keywords: object) -> None:
        try:
            exit_function(*arguments, **keywords)
        except SystemExit as error:
            follow(error)
            raise

    return wrapper


def _main_stack() -> list[FrameType]:
    return frames.stack(sys._current_frames().get(threading.main_thread().ident or 0))
