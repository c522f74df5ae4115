"""The servers that one would write without rolemaker.ps. Each returns a worker's time per round."""

import warnings

import numpy as np

from rolemaker.net import network

RATE = 0.01
PUSH, ROWS, STOP = 0, 1, 2


def _serve(job, on_push):
    """Call ``on_push(source, count)`` for each push, until every worker has stopped."""
    from mpi4py import MPI

    comm, status, running = job.world.comm, MPI.Status(), job.worker_num()
    while running:
        comm.Probe(MPI.ANY_SOURCE, MPI.ANY_TAG, status)
        if status.tag == STOP:
            comm.Recv(bytearray(), status.source, STOP)
            running -= 1
        else:
            on_push(status.source, status.Get_count())


def _work(job, round_trip, measure):
    seconds = measure(job, round_trip)
    for server in job.servers.members:
        job.world.comm.Send(b"", server, STOP)
    return seconds


def dense(job, gradient, weights, measure):
    """Preallocated buffers, an update in place, and all servers addressed at once."""
    from mpi4py import MPI

    comm, servers = job.world.comm, job.servers.members
    if job.is_server():
        values, change = np.zeros((2, gradient.size // len(servers)), np.float32)

        def on_push(source, _):
            comm.Recv(change, source, PUSH)
            np.multiply(change, RATE, out=change)
            np.subtract(values, change, out=values)
            comm.Send(values, source, ROWS)

        return _serve(job, on_push)
    shares = list(
        zip(servers, *(np.split(x, len(servers)) for x in (gradient, weights)), strict=True)
    )

    def round_trip():
        requests = [comm.Isend(change, server, PUSH) for server, change, _ in shares]
        MPI.Request.Waitall(
            requests + [comm.Irecv(recvbuf, server, ROWS) for server, _, recvbuf in shares]
        )

    return _work(job, round_trip, measure)


_values = []


def _push_pull(change):
    return _values[0].sub_(change, alpha=RATE)


def torch_rpc(job, gradient, measure):
    """Starts RPC once, and returns the function that measures."""
    import atexit

    import torch
    from torch.distributed import rpc

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with network.hold_port(network.LOOPBACK) as holder:
        port = job.world.broadcast(holder.getsockname()[1])
    shares = torch.from_numpy(gradient).chunk(job.server_num())
    shares = [share.clone() for share in shares]  # a view would be sent with its whole storage
    _values.append(torch.zeros_like(shares[0]))
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"tcp://{network.LOOPBACK}:{port}")
    rpc.init_rpc(str(job.rank), rank=job.rank, world_size=job.size, rpc_backend_options=options)
    atexit.register(rpc.shutdown)

    def round_trip():
        calls = zip(job.servers.members, shares, strict=True)
        torch.futures.wait_all(
            [rpc.rpc_async(server, _push_pull, (share,)) for server, share in calls]
        )

    def way():
        seconds = measure(job, round_trip) if job.is_worker() else None
        job.barrier()
        return seconds

    return way
