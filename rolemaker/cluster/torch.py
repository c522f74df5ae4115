"""torchrun, and the bare ``RANK`` and ``WORLD_SIZE`` that torch reads."""

from collections.abc import Mapping

from rolemaker.cluster.info import LaunchInfo
from rolemaker.cluster.source import Source
from rolemaker.cluster.variables import Variables, c10d_url, our_role
from rolemaker.errors import ConfigError
from rolemaker.roles.plan import Plan
from rolemaker.settings import variable


def _read_torchrun(env: Mapping[str, str]) -> LaunchInfo | None:
    return _read_bare(env) if variable("TORCHELASTIC_RUN_ID", env) else None


def _read_bare(env: Mapping[str, str]) -> LaunchInfo | None:
    found = Variables(env, "torch")
    if not found.has("RANK", "WORLD_SIZE"):
        return None
    size = found.number("size", "WORLD_SIZE", low=1, required=True)
    rank = found.number("rank", "RANK", below=size, required=True)
    needs_master = size != 1 and not found.has("ROLEMAKER_RENDEZVOUS")
    master = found.address("rendezvous", "MASTER_ADDR", "MASTER_PORT", required=needs_master)
    label = found.text("role", "ROLE_NAME")
    role = as_role(label) if label else None
    peers = found.number("role size", "ROLE_WORLD_SIZE") if label else None
    run_id = found.text("job id", "TORCHELASTIC_RUN_ID")
    found.check()
    # torch accepts only this exact word. It means that torchrun's agent holds the port.
    has_agent = variable("TORCHELASTIC_USE_AGENT_STORE", env) == "True"
    # Ranks with other names exist, so only all ranks together can tell roles from labels.
    others_differ = peers not in (None, size)
    return LaunchInfo(
        size,
        rank,
        role,
        Plan([role] * peers) if role and peers and peers == size else None,
        rendezvous=master and c10d_url(master) + ("?host=torch" if has_agent else ""),
        job_id=run_id,
        evidence=found.evidence,
        label=label if role or others_differ else None,
    )


def as_role(label: str) -> str | None:
    """The role that torchrun's ``--role`` names, or None for a log prefix such as ``node3:``."""
    try:
        return None if label == "default" else our_role(label)
    except ConfigError:
        return None


TORCHRUN = Source(
    "torchrun",
    _read_torchrun,
    others=("TORCHELASTIC_*",),
    identifiers=("TORCHELASTIC_ERROR_FILE",),
    node_counts=("PET_NNODES",),
    from_command=("TORCHELASTIC_RUN_ID",),
    meets_at_torchs_port=True,
)
BARE = Source(
    "torch",
    _read_bare,
    ranks=("RANK",),
    sizes=("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"),
    others=(
        *("LOCAL_RANK", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT"),
        *("ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE"),
    ),
    identifiers=("MASTER_PORT",),
    is_set_by_scripts=True,
    meets_at_torchs_port=True,
)
