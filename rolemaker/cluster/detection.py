"""Trying the sources in order."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

from rolemaker import plugins
from rolemaker.cluster import dmlc, mpirun, own, paddle, slurm, tensorflow, torch
from rolemaker.cluster.info import LaunchInfo
from rolemaker.errors import ConfigError
from rolemaker.settings import LAUNCHER, variable

Source = Callable[[Mapping[str, str]], LaunchInfo | None]

ENTRY_POINTS = "rolemaker.launchers"

# Children inherit an outer launcher's variables, so launchers that run inside others come first.
_SPECIFIC: dict[str, Source] = {
    "rolemaker": own.detect,
    "paddle": paddle.detect,
    "tensorflow": tensorflow.detect,
    "dmlc": dmlc.detect,
    "torchrun": torch.detect_torchrun,
    "mpirun": mpirun.detect,
}
# Plugins come before these, whose variables many launchers set.
_GENERIC: dict[str, Source] = {"torch": torch.detect_bare, "slurm": slurm.detect}

# What a launcher says about one process. None of it may reach a job that this process starts.
_IDENTITY_PREFIXES = (
    *("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "MPI_LOCAL", "HYDI_", "TORCHELASTIC_", "DMLC_"),
    *("PADDLE_TRAINER", "PADDLE_PSERVER", "PADDLE_XPU_", "PADDLE_GLOBAL_", "PADDLE_LOCAL_"),
    *("PADDLE_MASTER", "PADDLE_GLOO_", "PADDLE_COORDINATOR_", "ROLEMAKER_RANK", "ROLEMAKER_ROLE"),
)
_IDENTITY = {
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"),
    *("ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TF_CONFIG"),
    *("TRAINING_ROLE", "PADDLE_TRAINING_ROLE", "PADDLE_ROLE", "PADDLE_PORT", "PADDLE_NNODES"),
    *("PADDLE_CURRENT_ENDPOINT", "PADDLE_WORKER_ENDPOINT", "PADDLE_BACKUP_ENV_PATH"),
    *("PADDLE_RANK_IN_NODE", "PADDLE_HETER_ENDPOINTS", "PADDLE_ALL_HETER_TRAINER_IP_PORT_LIST"),
    *("ROLEMAKER_SIZE", "ROLEMAKER_ENDPOINT", "ROLEMAKER_RENDEZVOUS", "ROLEMAKER_LAUNCHER"),
    *("ROLEMAKER_RESTART_COUNT", "ROLEMAKER_ENDPOINTS", "ROLEMAKER_COORDINATOR"),
}


def without_identity(env: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in env.items()
        if name.startswith("PMIX_MCA_")
        or not (name in _IDENTITY or name.startswith(_IDENTITY_PREFIXES))
    }


def detect(env: Mapping[str, str], source: str | None = None) -> LaunchInfo | None:
    """What the first source that recognises ``env`` says, or None for a process started alone.

    ``source``, or else ``ROLEMAKER_LAUNCHER``, names the one source to use; "none" means alone.
    """
    chosen = (source or variable(LAUNCHER, env) or "").lower()
    if chosen == "none":
        return None
    for name, read in [(chosen, _named(chosen))] if chosen else _in_order():
        info = read(env)
        if info is not None:
            if not isinstance(info, LaunchInfo):
                raise ConfigError(
                    f"The source {name!r} gave {info!r}. Return a LaunchInfo or None."
                )
            return dataclasses.replace(info, source=name)
    if chosen:
        raise ConfigError(
            f"The source {chosen!r} was chosen, but none of its variables is set. "
            "Start the job with that launcher, or drop the choice."
        )
    return None


def _in_order() -> Iterator[tuple[str, Source]]:
    yield from _SPECIFIC.items()
    for name in plugins.names(ENTRY_POINTS):
        try:
            yield name, plugins.load(ENTRY_POINTS, name)
        except ConfigError as error:
            plugins.warn_skipped(error)
    yield from _GENERIC.items()


def _named(name: str) -> Source:
    built_in = _SPECIFIC | _GENERIC
    source: Source = built_in.get(name) or plugins.load(ENTRY_POINTS, name, [*built_in, "none"])
    return source
