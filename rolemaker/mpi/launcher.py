"""Finding the ``mpirun`` that belongs to this Python's MPI, and an environment to run it in."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping

from rolemaker.cluster.detection import without_identity
from rolemaker.errors import ConfigError
from rolemaker.settings import MPIRUN, variable

# Open MPI refuses root, and more ranks than cores, unless told. Other launchers ignore these.
PERMISSIONS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def find_mpirun(env: Mapping[str, str] = os.environ) -> str:
    """``$ROLEMAKER_MPIRUN``, else the one beside this Python (from a wheel), else PATH's."""
    if chosen := variable(MPIRUN, env):
        if path := shutil.which(chosen):
            return path
        raise ConfigError(f"ROLEMAKER_MPIRUN is {chosen!r}, which is no program. Give its path.")
    folders = os.pathsep.join([os.path.dirname(sys.executable), env.get("PATH", "")])
    path = shutil.which("mpirun", path=folders) or shutil.which("mpiexec", path=folders)
    if path is None:
        raise ConfigError("No mpirun was found. Run 'pip install mpich', or load an MPI module.")
    return path


def is_open_mpi(mpirun: str) -> bool:
    """Whether the program ``mpirun`` belongs to Open MPI."""
    version = _version(mpirun)
    return b"Open MPI" in version or b"OpenRTE" in version


def has_ulfm(mpirun: str) -> bool:
    """Whether ``mpirun`` is of Open MPI 5 or later, which can leave a job's survivors running."""
    match = re.search(rb"Open MPI\) (\d+)", _version(mpirun))
    return match is not None and int(match[1]) >= 5


def _version(mpirun: str) -> bytes:
    try:
        return subprocess.run([mpirun, "--version"], capture_output=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ConfigError(f"{mpirun} does not run ({error}). Reinstall that MPI.") from None


def environment(base: Mapping[str, str]) -> dict[str, str]:
    """``base``, made fit for starting a new MPI job."""
    return PERMISSIONS | without_identity(base)
