"""What the members of a call must agree on, and how a disagreement is retried or reported."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rolemaker._util.digests import digest
from rolemaker._util.wording import listed

NONE = "None"  # as the form and the description of an entry


class Signature(NamedTuple):
    """What the members of a call must agree on.

    Unless they differ, only the fingerprint travels.
    """

    fingerprint: int
    call: str
    parts: tuple[str, ...]
    fault: type[Exception] | None = None  # the error to raise, if this member cannot take part
    untyped: Any = None  # for a list of numbers: (all but the dtype, the dtype that it guessed)
    # Of an all_reduce_many:
    entries: tuple[str, ...] | None = None  # their names
    has_none: bool = False
    can_fill: bool = False  # zeros may yet take the place of Nones


COMPARE_OUTLINES = "compare outlines"  # a hint: some may have None where others have a value


def signature(call: str, *parts: str) -> Signature:
    return Signature(digest((call, parts)), call, parts)


class Retry(Exception):
    """The members differ only in what they guessed, so all try again with the hint in ``args[0]``.

    The hint is the common dtype of their lists of numbers, or what stands in for entries that are
    None.
    """

    def resume(
        self, cold_call: Callable[..., Any], name: str, timeout: Any, bind: Any, *arguments: Any
    ) -> Any:
        """Make the call again with the hint, for the warm path, which has no retry loop."""

        def bind_again(comm: object, hint: object, *arguments: Any) -> Any:
            return bind(comm, self.args[0] if hint is None else hint, *arguments)

        return cold_call(name, timeout, bind_again, *arguments)


def retry_for(everyone: Sequence[Signature]) -> Retry | None:
    """How to try again, if the members differ only in what they guessed."""
    if all(each.untyped for each in everyone):
        shapes, dtypes = zip(*(each.untyped for each in everyone), strict=True)
        common = np.result_type(*dtypes)
        is_exact = common.kind in "iu" or any(dtype.kind in "fc" for dtype in dtypes)
        if len(set(shapes)) == 1 and len(set(dtypes)) > 1 and is_exact:
            return Retry(common)
    if all(each.can_fill for each in everyone) and any(each.has_none for each in everyone):
        return Retry(COMPARE_OUTLINES)
    return None


def problem_and_fix(everyone: Sequence[Signature]) -> tuple[str, str]:
    calls = sorted({each.call for each in everyone})
    if len(calls) > 1:
        return "members are in different calls", "Every member must make the same calls in order."
    if any(each.fault for each in everyone):
        return f"unusable argument to {calls[0]}", "Correct that argument and call again."
    same = "items, dtypes, shapes and op" if "many" in calls[0] else "dtype, shape, op and root"
    if any(part.startswith("name=") for each in everyone for part in each.parts):
        same = "name, or none"
    fix = f"Every member must pass the same {same}."
    if any(each.has_none for each in everyone):
        fix += " Only in a sum or a mean may an entry be None on some members and not on others."
    return f"members disagree in {calls[0]}", fix


def differences(everyone: Sequence[Signature]) -> list[str]:
    """A line for each member: its call, and the first part of the signature that differs."""
    if entry := _odd_entry(everyone):
        verbs = ["has" if entry in (each.entries or ()) else "lacks" for each in everyone]
        return [
            f"{each.parts[0]}: {verb} [{entry}]" for each, verb in zip(everyone, verbs, strict=True)
        ]
    sound = [each.parts for each in everyone if not each.fault]
    columns = enumerate(zip(*sound, strict=False))
    at = next((at for at, column in columns if len(set(column)) > 1), 0)
    shows_call = len({each.call for each in everyone}) > 1
    facts = []
    for each in everyone:
        part = f"UNUSABLE: {each.parts[0]}" if each.fault else "".join(each.parts[at : at + 1])
        facts.append(f"{each.call} {part}" if shows_call else part or "fine")
    return facts


def _odd_entry(everyone: Sequence[Signature]) -> str | None:
    """The first entry of an all_reduce_many that some members lack, if any."""
    names = [set(each.entries) for each in everyone if each.entries is not None]
    if len(names) < len(everyone):
        return None
    return min(set.union(*names) - set.intersection(*names), default=None)


def of_entries(
    op: str, names: Sequence[str] | None, texts: Sequence[str], is_weighted: bool = False
) -> Signature:
    """The signature of an all_reduce_many.

    ``names`` is None for a plain list, and an entry that is None has the text NONE.
    """
    named = "" if names is None else f" ({listed(sorted(names))})"
    head = f"{len(texts)} values{named} {op}{' weighted' if is_weighted else ''}"
    shown = tuple(map(str, range(len(texts))) if names is None else names)
    parts = [f"[{shown[at]}] {texts[at]}" for at in agreed_order(names, len(texts))]
    agreed = signature("all_reduce_many", head, *parts)
    return agreed._replace(entries=shown, has_none=NONE in texts)


def agreed_order(names: Sequence[str] | None, count: int) -> Sequence[int]:
    """The order in which entries are reduced: by name, since members' dicts may differ in order."""
    return sorted(range(count), key=names.__getitem__) if names else range(count)
