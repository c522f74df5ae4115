"""Running the cases, and describing where they ran."""

import contextlib
import datetime
import importlib.util
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rolemaker import __version__
from rolemaker._util.wording import counted, listed
from rolemaker.bench.cases import COPY, GLOO, OURS, RAW, make_case
from rolemaker.bench.timing import interleaved
from rolemaker.collectives.group import Group, ReduceOp, context_of
from rolemaker.makers.base import RoleMakerBase
from rolemaker.mpi import library
from rolemaker.net import network
from rolemaker.roles.endpoint import Endpoint

Row = dict[str, Any]


def describe(job: RoleMakerBase, group: Group) -> dict[str, Any]:
    """A collective over ``group``."""
    group.comm.Barrier()  # alone, this is what starts MPI
    context = context_of(group)
    host = (context.places[job.rank].host, context.roster.hosts[job.rank], context.cores)
    hosts = Counter(group.all_gather(host))
    return {
        "rolemaker": __version__,
        "library": library.name(),
        "group": f"{group.name}: {group.size} of {job.plan.summary()}",
        "transport": group.transport,
        "placement": listed(
            f"{counted('rank', count)} on {name} ({counted('core', cores)})"
            for (_, name, cores), count in hosts.items()
        ),
        "oversubscribed": any(count > cores for (_, _, cores), count in hosts.items()),
    }


@contextlib.contextmanager
def gloo_over(job: RoleMakerBase, group: Group, is_wanted: bool) -> Iterator[Any]:
    """``torch.distributed`` over the group's members, or None unless all of them have torch."""
    if not group.all_reduce(is_wanted and bool(importlib.util.find_spec("torch")), "all"):
        yield None
        return
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    host, descriptor, port = job.get_local_ip(), None, 0
    if group.rank == 0:  # left to itself, torch would listen on every interface
        listener = network.listen(Endpoint(host, 0), or_own_address=True)[-1]
        port, descriptor = listener.getsockname()[1], listener.detach()
    host, port = group.broadcast((host, port))
    store = dist.TCPStore(
        host,
        port,
        group.size,
        group.rank == 0,
        datetime.timedelta(minutes=5),
        master_listen_fd=descriptor,
    )
    dist.init_process_group("gloo", store=store, rank=group.rank, world_size=group.size)
    yield dist
    group.barrier()
    dist.destroy_process_group()


def measure(
    group: Group, name: str, size: int, dtype: str, op: ReduceOp, seconds: float, gloo: Any = None
) -> Row:
    """One row of the report. Times are in microseconds, and bandwidths in GB/s."""
    case = make_case(group, name, size, np.dtype(dtype), op, gloo)
    timings = interleaved(group, case.calls, seconds)
    ours = timings[OURS]
    bandwidth = case.algorithm_bytes / ours.typical / 1e9
    times = {
        "time_us": ours.typical,
        "min_us": min(ours.by_member),
        "mean_us": float(np.mean(ours.by_member)),
        "max_us": max(ours.by_member),
        "median_us": ours.median,
        "p99_us": ours.p99,
    }
    row: Row = {"collective": name, "ranks": group.size, "bytes": case.size}
    row |= {key: value * 1e6 for key, value in times.items()}
    row |= {"algbw_gbs": bandwidth, "busbw_gbs": bandwidth * case.bus_factor}
    row["wrong"] = group.all_reduce(case.count_wrong())
    for baseline in (RAW, COPY, GLOO):
        theirs = timings[baseline].typical if baseline in timings else None
        row[f"{baseline}_us"] = theirs and theirs * 1e6
        row[f"{baseline}_ratio"] = theirs and theirs / ours.typical
    return row


def points(collectives: Sequence[str], sizes: Sequence[int]) -> list[tuple[str, int]]:
    return [(name, size) for name in collectives for size in ([0] if name == "barrier" else sizes)]
