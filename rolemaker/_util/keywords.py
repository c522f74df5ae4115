"""Taking a parameter under the name that another library gives it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


def also_named(**ours_by_theirs: str) -> Callable[[_Function], _Function]:
    """``@also_named(cmd="command")`` lets callers write ``cmd=`` for ``command=``."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def renaming(*arguments: Any, **keywords: Any) -> Any:
            for theirs in ours_by_theirs.keys() & keywords.keys():
                ours = ours_by_theirs[theirs]
                if ours in keywords:
                    raise TypeError(f"{theirs}= is another name for {ours}=. Give only one.")
                keywords[ours] = keywords.pop(theirs)
            return function(*arguments, **keywords)

        return cast(_Function, renaming)

    return decorate
