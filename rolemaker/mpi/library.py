"""Loading the MPI library without starting it, and what can be known of it by then."""

import ctypes
import sys
from collections.abc import Mapping
from typing import Any

from rolemaker.errors import ConfigError
from rolemaker.settings import LAUNCHER, variable

_THREAD_LEVELS = ("single", "funneled", "serialized", "multiple")


def load() -> None:
    if "mpi4py.MPI" in sys.modules:
        return
    try:
        import mpi4py

        # mpi4py would also finalise in a forked child, and after a rank has failed.
        mpi4py.rc(initialize=False, finalize=False)
        from mpi4py import MPI  # noqa: F401
    except (ImportError, RuntimeError) as error:
        # mpi4py's error has a line for each path that it tried. Show one whose file exists.
        first, *tried = str(error).split("\n")
        reason = next((line for line in tried if "No such file" not in line), first)
        raise ConfigError(
            f"This needs an MPI library, and mpi4py found none ({reason}). Run 'pip install "
            "mpich', or load your cluster's MPI module. For an MPI that mpi4py's wheel does not "
            "find, such as Debian's MPICH, build mpi4py with its compiler: 'MPICC=mpicc pip "
            "install --force-reinstall --no-cache-dir --no-binary mpi4py mpi4py'."
        ) from None


def name() -> str:
    """The loaded library's name and version."""
    from mpi4py import MPI

    vendor, version = MPI.get_vendor()
    return f"{vendor} {'.'.join(map(str, version))}"


def is_open_mpi() -> bool:
    """Whether the loaded library is Open MPI, which speaks PMIx and not PMI."""
    return name().startswith("Open MPI")


def can_reach_launcher(env: Mapping[str, str]) -> bool:
    """Whether the library speaks a start-up protocol that the launcher of ``env`` offers.

    This cannot be found out by trying: a failed start may abort the process, and MPI cannot start
    twice.
    """
    if variable("PMI_FD", env) or variable("PMI_PORT", env):
        return True
    try:
        load()
    except ConfigError:
        return False
    from mpi4py import MPI

    if "CRAY MPICH" in MPI.Get_library_version():
        return True
    # Intel MPI loads PMIx only as it starts, so assume that it can, unless ROLEMAKER_LAUNCHER is
    # set.
    is_intel = name().startswith("Intel MPI") and not variable(LAUNCHER, env)
    speaks_pmix = is_intel or is_open_mpi() or function("PMIx_Init") is not None
    return speaks_pmix and variable("PMIX_RANK", env) is not None


def function(symbol: str) -> Any:
    """A C function as mpi4py would find it: a preloaded profiler's comes before the library's."""
    from mpi4py import MPI

    scopes = ctypes.CDLL(None), ctypes.CDLL(MPI.__file__)
    return next((getattr(scope, symbol) for scope in scopes if hasattr(scope, symbol)), None)


def thread_level() -> int:
    """The thread level that mpi4py would ask for. ``load`` must have run, since that copies
    mpi4py's environment variables into ``mpi4py.rc``."""
    import mpi4py
    from mpi4py import MPI

    level = mpi4py.rc.thread_level if mpi4py.rc.threads else "single"
    if level not in _THREAD_LEVELS:
        raise ConfigError(
            f"mpi4py.rc.thread_level (or MPI4PY_RC_THREAD_LEVEL) is {level!r}. "
            f"Use one of: {', '.join(_THREAD_LEVELS)}."
        )
    return int(getattr(MPI, f"THREAD_{level.upper()}"))
