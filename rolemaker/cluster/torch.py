"""torchrun, and the bare ``RANK`` and ``WORLD_SIZE`` that torch reads."""

from collections.abc import Mapping

from rolemaker.cluster.info import LaunchInfo
from rolemaker.cluster.variables import Variables, c10d_url
from rolemaker.plan import Plan
from rolemaker.settings import variable


def detect_torchrun(env: Mapping[str, str]) -> LaunchInfo | None:
    return detect_bare(env) if variable("TORCHELASTIC_RUN_ID", env) else None


def detect_bare(env: Mapping[str, str]) -> LaunchInfo | None:
    found = Variables(env, "torch")
    if not found.has("RANK", "WORLD_SIZE"):
        return None
    size = found.number("size", "WORLD_SIZE", low=1, required=True)
    rank = found.number("rank", "RANK", below=size, required=True)
    needs_master = size != 1 and not found.has("ROLEMAKER_RENDEZVOUS")
    master = found.address("rendezvous", "MASTER_ADDR", "MASTER_PORT", required=needs_master)
    role = None if variable("ROLE_NAME", env) == "default" else found.role("ROLE_NAME")
    peers = found.number("role size", "ROLE_WORLD_SIZE") if role else None
    run_id = found.text("job id", "TORCHELASTIC_RUN_ID")
    found.check()
    # torch compares with this exact word. The agent then owns the port, and keeps it.
    has_agent = variable("TORCHELASTIC_USE_AGENT_STORE", env) == "True"
    return LaunchInfo(
        size,
        rank,
        role,
        Plan([role] * peers) if role and peers and peers == size else None,
        rendezvous=master and c10d_url(master) + ("?host=torch" if has_agent else ""),
        job_id=run_id,
        evidence=found.evidence,
    )
