"""What a frame is doing, read from its bytecode, where Python offers no other way to ask."""

import dis
import functools
import inspect
from collections import ChainMap
from types import CodeType, FrameType

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_NO_NEXT = ("RETURN_", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
_NO_EFFECT = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL")
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")


def has_returned(frame: FrameType) -> bool:
    """Whether a finished frame ended by returning, and not by an exception."""
    return _up_to_now(frame)[-1].opname.startswith("RETURN_")


def has_reraised(frame: FrameType) -> bool:
    """Whether a finished frame passed an exception on, after ``finally`` or by a bare ``raise``."""
    last = _up_to_now(frame)[-1]
    return last.opname == "RERAISE" or (last.opname, last.arg) == ("RAISE_VARARGS", 0)


def may_swallow(frame: FrameType) -> bool:
    """Whether a frame that is handling an exception may carry on without raising it.

    True in an ``except`` clause that has a path without ``raise``. False in ``finally`` and
    ``with``.
    """
    past = _up_to_now(frame)
    if any(each.opname == "WITH_EXCEPT_START" for each in past[-5:]):  # "async with" takes 5
        return False
    code = _instructions(frame.f_code)
    index_at = {each.offset: index for index, each in enumerate(code)}
    pending, seen = {index_at[past[-1].offset]}, set[int]()
    while pending := pending - seen:
        seen.add(index := pending.pop())
        instruction = code[index]
        if instruction.opname == "POP_EXCEPT":
            return True
        # In Python 3.10 a SETUP points to a handler, which only a further exception reaches.
        if instruction.opcode in _JUMPS and not instruction.opname.startswith("SETUP_"):
            pending.add(index_at[instruction.argval])
        if not instruction.opname.startswith(_NO_NEXT):
            pending.add(index + 1)
    return False


def current_call(frame: FrameType) -> tuple[object, str]:
    """The object and the method's name, if the frame is in ``a.b.method()`` or entering
    ``with a.b``. For anything else, and for any call with arguments, ``(None, "")``."""
    *before, last = (each for each in _up_to_now(frame) if each.opname not in _NO_EFFECT)
    if last.opname in ("BEFORE_WITH", "SETUP_WITH"):
        names = ["__enter__"]
    elif last.opname in ("CALL", "CALL_METHOD") and last.arg == 0:
        names = []
    else:
        return None, ""
    while before[-1].opname in ("LOAD_ATTR", "LOAD_METHOD") and not last.is_jump_target:
        last = before.pop()
        names.insert(0, last.argval)
    # After a jump, as in "(a if c else b).get()", the object may have come from elsewhere.
    if not names or last.is_jump_target or not before[-1].opname.startswith(_VARIABLE_LOADS):
        return None, ""
    value = ChainMap(frame.f_locals, frame.f_globals).get(before[-1].argval)
    for name in names[:-1]:
        value = inspect.getattr_static(value, name, None)  # runs none of the user's code
    return value, names[-1]


def _up_to_now(frame: FrameType) -> list[dis.Instruction]:
    """The instructions from the first to the current one."""
    now = max(frame.f_lasti, 0)
    return [each for each in _instructions(frame.f_code) if each.offset <= now]


@functools.lru_cache(maxsize=32)  # every waiting peer asks about the same few frames
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))
