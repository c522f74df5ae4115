"""``rolemaker explain``. It contacts nothing and starts no MPI."""

import argparse
import json
import os
from typing import Any

from rolemaker import cluster
from rolemaker._util.wording import table, without_secrets
from rolemaker.cluster import labels, mpirun, slurm
from rolemaker.cluster.variables import MOST_PROCESSES
from rolemaker.errors import ConfigError
from rolemaker.mpi import environment
from rolemaker.roles.layout import Layout, Place
from rolemaker.roles.plan import Plan, Role
from rolemaker.settings import COORDINATOR, JOB_ID, LAUNCHER, LAYOUT, RENDEZVOUS, SECRET, variable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layout", help="the job's roles, such as symmetric or server:2,worker:*")
    parser.add_argument(
        "-n", "--size", type=int, metavar="N", help="ignore the environment; assume N processes"
    )
    parser.add_argument(
        "--hosts",
        type=int,
        default=1,
        help="with -n: the number of hosts, filled in rank order (default: %(default)s)",
    )
    parser.add_argument(
        "--source",
        help="the launcher whose variables to read, such as slurm or torchrun (default: detect it)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> int:
    facts: dict[str, tuple[Any, str]] = {}
    plan: Plan | None
    if options.size is None:
        plan = _from_environment(options.source, options.layout, facts)
    elif 1 <= options.hosts <= options.size <= MOST_PROCESSES:
        places = [Place(rank * options.hosts // options.size) for rank in range(options.size)]
        plan = Layout.parse(options.layout).plan(places)
    else:
        raise ConfigError(f"Give -n from 1 to {MOST_PROCESSES}, and --hosts from 1 to that.")
    if options.json:
        described = {name: {"value": value, "from": why} for name, (value, why) in facts.items()}
        listing = plan and {"roles": plan.roles, "endpoints": plan.endpoints}
        print(json.dumps({"facts": described, "plan": listing}, indent=2))
        return 0
    if facts:
        rows = [(name, str(value), why) for name, (value, why) in facts.items()]
        print(table([("fact", "value", "decided by"), *rows], indent=""), end="\n\n")
    print(plan or "The other processes' roles are learnt when connecting.")
    return 0


def _from_environment(
    source: str | None, layout: str | None, facts: dict[str, tuple[Any, str]]
) -> Plan | None:
    chooser = "--source" if source else LAUNCHER if variable(LAUNCHER) else ""
    info = cluster.detect(os.environ if chooser else environment.usable(), source)
    if info is None:
        facts["source"] = ("none", chooser or slurm.hint(os.environ) or "no launcher's variables")
        if layout:
            facts["layout"] = ("not used", "one process alone is a worker; -n N shows N of them")
        return Plan([Role.WORKER])
    facts["source"] = (info.source, chooser or "the innermost launcher whose variables are set")
    info = labels.without_mere_label(info, variable(LAYOUT) or layout)
    evidence, plan = dict(info.evidence), info.plan
    counts = [evidence[fact] for fact in evidence if fact.endswith(("s", "count"))]
    if not (plan or info.role):
        parsed = Layout.parse(variable(LAYOUT) or layout)
        if variable(LAYOUT):
            evidence["role"] = LAYOUT
        elif layout:
            evidence["role"] = "--layout"
        else:
            evidence["role"] = "the default; the script may pass another layout"
        facts["layout"] = (parsed.text, evidence["role"])
        if info.size and not parsed.needs_places:
            plan = Plan(parsed.plan([Place()] * info.size).roles, info.endpoints)
    is_placed = plan and info.rank is not None
    url, job_id = variable(RENDEZVOUS), None
    for name in filter(variable, reversed(JOB_ID)):
        job_id, evidence["job id"] = variable(name), name
    if url:
        evidence["rendezvous"] = RENDEZVOUS
    values = {
        "size": info.size,
        "rank": "handed out when connecting" if info.rank is None else info.rank,
        "role": plan.roles[info.rank or 0] if plan and is_placed else info.role,
        "index": plan.role_rank(info.rank or 0) if plan and is_placed else None,
        "endpoint": info.endpoint,
        "rendezvous": without_secrets(url or info.rendezvous or "") or None,
        "job id": job_id or info.job_id,
    }
    place = evidence.get("index") or evidence.get("rank", "")
    derived = {"size": ", ".join(counts), "rank": place, "index": place}
    for name, value in values.items():
        if value is not None:
            facts[name] = (value, evidence.get(name) or derived.get(name, ""))
    has_world = mpirun.SOURCE.read(environment.usable()) or variable(COORDINATOR)
    has_endpoint = info.endpoints or (plan and any(plan.endpoints))
    if not (values["rendezvous"] or has_world or has_endpoint or info.size == 1):
        facts["rendezvous"] = ("none", f"nothing: set {RENDEZVOUS}, or pass rendezvous=")
    if variable(SECRET):
        facts["secret"] = ("set", SECRET)
    return plan
