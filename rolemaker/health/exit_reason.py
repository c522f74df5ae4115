"""How the others are told why a process leaves."""

from rolemaker.health import frames


def failure_of(error: BaseException | None) -> str:
    """How others are told of an exception that takes this process away; empty if all is well."""
    if isinstance(error, SystemExit):
        return f"left by sys.exit({error.code!r:.80})" if error.code else ""
    if error is None or isinstance(error, GeneratorExit):
        return ""
    what = f"{type(error).__name__}: {error!s:.200}".partition("\n")[0].rstrip(": ")
    return f"left because of {what} ({frames.raising_line(error)})"
