"""Choosing a group's backend from where its members are, and setting it up."""

import mmap
import pickle
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from rolemaker.backends import hierarchical, shm, tuning
from rolemaker.backends.arrival import Arrival
from rolemaker.backends.base import Backend, Member
from rolemaker.backends.mpi import MpiBackend
from rolemaker.backends.nonblocking import Nonblocking
from rolemaker.backends.pairwise import Pairwise, PairwiseBackend
from rolemaker.backends.segment import Segment, segment_bytes
from rolemaker.errors import ConfigError
from rolemaker.runtime.context import Context
from rolemaker.transport import shared_memory

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


def expected_name(context: Context, members: Sequence[int]) -> str:
    """The name of the backend that the group gets, unless shared memory is then refused."""
    hosts = len(_by_host(context, members))
    if hosts == 1:
        return "shm" if len(members) > 1 else "local"
    return "mpi" if hosts == len(members) else "shm+mpi"


def object_gatherer(member: Member) -> Callable[[Any], list[Any]]:
    """An all-gather for a group that has no backend yet."""
    arrival = Arrival(member, member.group.members)
    return lambda item: list(map(pickle.loads, arrival.check_in(0, pickle.dumps(item)) or ()))


def new_comm(member: Member, ranks: Sequence[int], purpose: str) -> "Intracomm | None":
    """Make a communicator.

    MPI spins here with no deadline, so call this only straight after a check-in.
    """
    return member.context.new_comm(
        ranks, zlib.crc32(f"{member.group.key}{purpose}".encode()) % 2**15
    )


def open_backend(member: Member) -> Backend:
    """Choose and set up the backend.

    This is a collective, made at a group's first call so that idle groups cost nothing.
    """
    context, members = member.context, member.group.members
    all_gather, hosts = object_gatherer(member), _by_host(context, members)
    local = next(
        [members[at] for at in host] for host in hosts if members.index(context.rank) in host
    )
    slot_bytes = tuning.slot_bytes(len(members), len(hosts) == 1)
    # Between hosts three blocks rotate, so they lie outside the two areas.
    block, spare = (tuning.BLOCK_BYTES, 0) if len(hosts) == 1 else (0, hierarchical.SPARE_BYTES)
    size, is_leader = segment_bytes(len(local), slot_bytes, block) + spare, context.rank == local[0]
    memory = None
    if len(members) == 1:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    elif len(hosts) < len(members):
        memory = shared_memory.share(size, members.index(local[0]), is_leader, all_gather)
    else:
        all_gather(None)
    segment = None if memory is None else Segment(member, memory, local, slot_bytes, block)
    if segment and len(hosts) == 1:
        return shm.ShmBackend(segment)
    among_all = _open_bulk(member, members, "bulk", all_gather)
    assert among_all
    direct = (PairwiseBackend if member.context.continues else MpiBackend)(member, among_all)
    if segment is None:
        return direct
    leaders = [members[host[0]] for host in hosts]
    bulk, refusal = None, None
    try:
        bulk = _open_bulk(member, leaders, "leaders", all_gather)
    except ConfigError as error:
        refusal = error
    if refusal := next(filter(None, all_gather(refusal)), None):
        direct.close()
        raise refusal
    return hierarchical.HierarchicalBackend(member, hosts, segment, direct, bulk)


def _open_bulk(
    member: Member, ranks: Sequence[int], purpose: str, all_gather: Callable[[Any], list[Any]]
) -> Nonblocking | None:
    """Set up the transfer of large payloads among ``ranks``. Other members get None."""
    context = member.context
    if context.continues:
        serials = dict(zip(member.group.members, all_gather(next(context.bulk_tags)), strict=True))
        return Pairwise(member, ranks, serials) if context.rank in ranks else None
    comm = new_comm(member, ranks, purpose) if context.rank in ranks else None
    return Nonblocking(member, ranks, comm) if comm else None


def as_shm(backend: Backend) -> shm.ShmBackend | None:
    """The backend, if it is the one that can run a whole call as an ``Op``."""
    return backend if isinstance(backend, shm.ShmBackend) else None


def _by_host(context: Context, members: Sequence[int]) -> list[list[int]]:
    """The group's ranks, by host. Without shared memory, each rank counts as its own host."""
    hosts: dict[object, list[int]] = {}
    for index, rank in enumerate(members):
        host = context.places[rank].host if context.has_shared_memory else rank
        hosts.setdefault(host, []).append(index)
    return list(hosts.values())
