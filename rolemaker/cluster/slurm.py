"""Tasks of an ``srun`` step that has no MPI plugin, or one that the library cannot use."""

import zlib
from collections.abc import Mapping

from rolemaker._util.text import is_count
from rolemaker.cluster import hostlist
from rolemaker.cluster.info import LaunchInfo
from rolemaker.cluster.source import Source
from rolemaker.cluster.variables import Variables, c10d_url
from rolemaker.errors import ConfigError
from rolemaker.roles.endpoint import Endpoint
from rolemaker.settings import count, variable

_PORTS = range(20000, 30000)  # below those that the kernel hands out


def _read(env: Mapping[str, str]) -> LaunchInfo | None:
    found = Variables(env, "Slurm")
    # A batch script has SLURM_PROCID and the allocation's counts too, but it is one process.
    if not (found.has("SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST") or count("SLURM_PROCID", env)):
        return None
    size = found.number("size", "SLURM_STEP_NUM_TASKS", low=1, required=True)
    rank = found.number("rank", "SLURM_PROCID", below=size, required=True)
    listed = found.text("rendezvous", "SLURM_STEP_NODELIST", required=True)
    nodes = []
    try:
        nodes = hostlist.expand(listed) if listed else []
    except ConfigError as error:
        found.reject("rendezvous", listed or "", error)
    found.check()
    job_id = ".".join(variable(name, env) or "0" for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    reserved = (variable("SLURM_STEP_RESV_PORTS", env) or "").replace("-", ",").split(",")[0]
    port = (
        int(reserved) if is_count(reserved) else _PORTS[zlib.crc32(job_id.encode()) % len(_PORTS)]
    )
    is_on_one_node = len(set(nodes)) == 1
    # In a heterogeneous step the first node need not hold rank 0.
    node, local_id = variable("SLURMD_NODENAME", env), variable("SLURM_LOCALID", env)
    is_known = node and local_id and not is_on_one_node
    return LaunchInfo(
        size,
        rank,
        rendezvous=c10d_url(Endpoint("127.0.0.1" if is_on_one_node else nodes[0], port)),
        hosts_store=(node, local_id) == (nodes[0], "0") if is_known else None,
        job_id=job_id,
        evidence=found.evidence | {"job id": "SLURM_JOB_ID and SLURM_STEP_ID"},
    )


def hint(env: Mapping[str, str]) -> str | None:
    """Advice for a process that runs alone in an allocation that has room for more."""
    tasks = variable("SLURM_NTASKS", env) or variable("SLURM_JOB_NUM_NODES", env)
    if tasks in (None, "1") or variable("SLURM_STEP_NUM_TASKS", env):
        return None
    return f"running as one process, though Slurm allocated {tasks}. Start it with srun."


# A job that a task starts keeps Slurm's other variables, which its mpirun and its scripts need.
SOURCE = Source(
    "slurm",
    _read,
    sizes=("SLURM_STEP_NUM_TASKS",),
    identifiers=("SLURM_STEP_ID",),
    advice="Slurm can also give MPI its world: 'srun --mpi=pmi2', or --mpi=pmix for Open MPI.",
)
