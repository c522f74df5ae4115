"""A script that is run alone is one worker. This tells its user how to get the other roles."""

import contextlib
import shlex
import sys

from rolemaker.health import reports
from rolemaker.roles.layout import Layout, LayoutSpec, Place
from rolemaker.roles.plan import Role

_MOST_TRIED = 1024  # processes, in the search for a job that has a role


def accept(spec: LayoutSpec) -> Layout:
    """Parse the layout even though one process does not use it, so that a mistake in it shows.

    Warns if it has roles of the user's own but no worker, since this process will be a worker.
    """
    layout = Layout.parse(spec)
    own = [role for role in layout.roles if role not in (Role.SERVER, Role.XPU)]
    if own and Role.WORKER not in own:
        reports.warn(f"The layout {layout.text!r} has no workers.{advice(layout, own[0])}")
    return layout


def advice(layout: Layout | None, role: str) -> str:
    """Sentences to add to an error about an absent role, if the layout would give it."""
    if layout is None or (layout.roles and role not in layout.roles):
        return ""
    start = " A script that is run alone is one worker. To get its roles, start it with:\n  "
    if layout.text.startswith("app:") and layout.needs_places and "/" not in layout.text:
        return start + "mpirun " + " : ".join(f"-n 1 python {each}.py" for each in layout.roles)
    for size in range(1, _MOST_TRIED + 1):
        with contextlib.suppress(Exception):  # a user's function may refuse a size in any way
            if role in layout.rule([Place()] * size):
                return start + shlex.join(["rolemaker", "launch", "-n", str(size), *_script()])
    return ""


def _script() -> list[str]:
    """The script or module that this process runs, and its arguments, for ``rolemaker launch``."""
    main = sys.modules["__main__"]
    if getattr(main, "__spec__", None) and "-m" in sys.orig_argv:
        return ["-m", *sys.orig_argv[-len(sys.argv) :]]
    return sys.argv if hasattr(main, "__file__") and sys.argv[0] != "-" else ["SCRIPT"]
