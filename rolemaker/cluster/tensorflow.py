"""``TF_CONFIG``. World order: the chief, the other workers, servers, then any other job."""

from collections.abc import Mapping
from typing import Any

from rolemaker._util.text import is_count
from rolemaker.cluster.info import LaunchInfo
from rolemaker.cluster.source import Source
from rolemaker.cluster.variables import c10d_url, our_role
from rolemaker.errors import ConfigError
from rolemaker.roles.plan import Plan
from rolemaker.settings import variable

_ORDER = ("chief", "master", "worker", "ps")


def _read(env: Mapping[str, str]) -> LaunchInfo | None:
    text = variable("TF_CONFIG", env)
    if text is None:
        return None
    import json  # every job passes through here, and start-up time counts

    try:
        config = _object(json.loads(text), "it")
        is_for_a_job = config.keys() & {"cluster", "sparsecluster", "task"}
        return _from_config(config) if is_for_a_job else None
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"TF_CONFIG is unusable: {str(error).rstrip('.')}. It should look like "
            '{"cluster": {"worker": ["a:2222"], "ps": ["b:2222"]}, '
            '"task": {"type": "worker", "index": 0}}.'
        ) from None


def _object(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} is not a JSON object")
    return {key.strip().lower(): item for key, item in value.items()}


def _from_config(config: dict[str, Any]) -> LaunchInfo:
    evidence = dict.fromkeys(("size", "rank", "role", "rendezvous"), "TF_CONFIG")
    task = _object(config.get("task"), "'task'")
    job, index = (str(task.get(key, 0)).strip().lower() for key in ("type", "index"))
    index = index.removesuffix(".0")
    if job == "evaluator":  # outside the training group
        return LaunchInfo(1, 0, job, Plan([job]), is_outsider=True, evidence=evidence)
    if "sparsecluster" in config:
        raise ValueError("a 'sparseCluster' does not tell the job's size; turn dynamic workers off")
    cluster = _object(config.get("cluster"), "'cluster'")
    cluster.pop("evaluator", None)
    cluster = {name: _addresses(name, tasks) for name, tasks in cluster.items()}
    if not cluster.get(job):
        raise ValueError(f"the task's type {task.get('type')!r} is not among {list(cluster)}")
    if not is_count(index) or int(index) >= len(cluster[job]):
        raise ValueError(f"the task's index is {index}, not from 0 to {len(cluster[job]) - 1}")
    if "index" not in task and len(cluster[job]) > 1:
        raise ValueError("the task has no 'index'")
    names = [name for name in _ORDER if name in cluster] + sorted(cluster.keys() - _ORDER)
    tasks = [(name, at) for name in names for at in range(len(cluster[name]))]
    plan = Plan([our_role(name) for name, _ in tasks], [cluster[name][at] for name, at in tasks])
    rank = tasks.index((job, int(index)))
    meeting = c10d_url(plan.endpoints[0])
    return LaunchInfo(plan.size, rank, our_role(job), plan, rendezvous=meeting, evidence=evidence)


def _addresses(job: str, tasks: Any) -> list[str]:
    """A job's addresses by index. TensorFlow takes a list of them, or a map from indexes."""
    if isinstance(tasks, dict):
        by_index = {int(key): item for key, item in tasks.items() if is_count(key.strip())}
        if sorted(by_index) != list(range(len(tasks))):
            raise ValueError(f"the indexes of the cluster's {job!r} do not run from 0 with no gap")
        tasks = [by_index[index] for index in range(len(tasks))]
    if not isinstance(tasks, list) or not all(isinstance(item, str) for item in tasks):
        raise ValueError(f"the cluster's {job!r} is not a list of 'host:port' strings")
    return tasks


SOURCE = Source(
    "tensorflow", _read, others=("TF_CONFIG",), identifiers=("TF_CONFIG",), is_set_per_host=True
)
