"""Forming an MPI world out of processes that were started separately."""

import atexit
import contextlib
import functools
import sys

from rolemaker.cluster import LaunchInfo, detection
from rolemaker.errors import ConfigError, RendezvousError
from rolemaker.mpi import bootstrap
from rolemaker.mpi.ticket import Ticket
from rolemaker.net import network
from rolemaker.rendezvous import RendezvousParameters, static
from rolemaker.rendezvous.embedded import is_hosting, open_c10d
from rolemaker.rendezvous.parameters import (
    join_timeout,
    join_timeout_option,
    network_endpoint,
    parse_url,
    roster,
)
from rolemaker.rendezvous.registry import handler_for_job, is_backend
from rolemaker.roles.endpoint import Endpoint
from rolemaker.runtime import finalize
from rolemaker.settings import Settings, job_id


def form_world(settings: Settings, info: LaunchInfo) -> int:
    """Meet the others, start MPI with them, and return this process's rank."""
    assert info.size
    params = _parameters(settings, info, info.size)
    bootstrap.check_possible()
    with contextlib.ExitStack() as stack:
        handler = stack.enter_context(handler_for_job(params))
        joined = handler.next_rendezvous()
        if joined.rank == 0:
            address = network.own_address(not joined.is_on_one_host, network_endpoint(params))
            spawn = functools.partial(
                bootstrap.spawn_coordinator,
                size=info.size,
                host_timeout=settings.host_timeout,
                # A shared file system may hide the ticket from the others for a minute or more.
                patience=0.0 if network_endpoint(params) else 0.9 * join_timeout(params),
            )
            bootstrap.offer_ticket(joined.store, address, spawn)
        data = joined.store.wait(bootstrap.TICKET_KEY, settings.join_timeout)
        if data is None:
            raise RendezvousError(
                f"{roster(params).name(0)} joined, then fell silent. See its log."
            )
        ticket = Ticket.parse(data)
        finalize.watch_for_deaths(ticket, joined.rank, joined.world_size, roster(params), settings)
        bootstrap.start_mpi(ticket, joined.rank, joined.world_size, settings.join_timeout)
        if joined.rank == 0:
            handler.set_closed()
        if params.get("host") == "any" and is_hosting(params):
            atexit.register(stack.pop_all().close)  # so a late scheduler sees that it is not needed
    return joined.rank


def serve_store(settings: Settings, info: LaunchInfo) -> None:
    """In a scheduler outside the job: host the store until the job has formed, unless one of the
    job's own processes hosts it."""
    params = _parameters(settings, info, info.serves)
    if params.backend == "c10d":
        params.config["is_host"] = True
        with contextlib.closing(open_c10d(params)) as store:
            if is_hosting(params):
                static.await_end(store, params)


def _parameters(settings: Settings, info: LaunchInfo, size: int) -> RendezvousParameters:
    url = settings.rendezvous or info.rendezvous
    if url is None:
        raise ConfigError(
            f"The job has {size} processes, but no MPI launcher and no place to meet. Start it "
            "with mpirun, or give each process ROLEMAKER_RENDEZVOUS=c10d://HOST:PORT, where HOST "
            "is rank 0's."
        )
    backend, endpoint, options = parse_url(url, is_backend)
    config: dict[str, object] = {"membership": "static"}
    if settings.rendezvous is None and info.hosts_store is not None:
        config["is_host"] = info.hosts_store
    torch = sys.modules.get("torch.distributed")
    is_torchs_port = url == info.rendezvous and detection.source_of(info).meets_at_torchs_port
    if is_torchs_port and torch and torch.is_initialized():
        options["host"] = "torch"  # torch's own store holds the port already
    rank: int | range | None = info.rank
    if rank is None and info.plan and info.role:
        ranks = info.plan.ranks(info.role)
        if ranks[-1] - ranks[0] >= len(ranks):
            raise ConfigError(f"The {info.role} ranks are not one run. Give each process its rank.")
        rank = range(ranks[0], ranks[-1] + 1)
    run_id = job_id() or info.job_id or "default"
    params = RendezvousParameters(backend, endpoint, run_id, size, size, rank=rank, plan=info.plan)
    params.config |= options
    if not join_timeout_option(params):
        config["join_timeout"] = settings.join_timeout
    params.config = config | options
    if info.rank is not None and "host" not in options:
        params.config["host_name"] = roster(params).name(
            _store_host(info, network_endpoint(params))
        )
    return params


def _store_host(info: LaunchInfo, endpoint: Endpoint | None) -> int:
    """The rank that hosts the store: the one whose endpoint is ``endpoint``, or else rank 0."""
    listed = info.plan.endpoints if info.plan and info.hosts_store is not None else ()
    return listed.index(str(endpoint)) if str(endpoint) in listed else 0
