"""torch's Gloo backend as a second baseline."""

import contextlib
import datetime
import importlib.util
from collections.abc import Iterator
from typing import Any

import numpy as np

from rolemaker.bench.options import Options
from rolemaker.bench.timing import Statement
from rolemaker.collectives.group import Group
from rolemaker.makers.base import RoleMakerBase
from rolemaker.net import network
from rolemaker.roles.endpoint import Endpoint

# Gloo has no reduce-scatter of its own.
_CODE = {
    "barrier": "dist.barrier()",
    "all_reduce": "dist.all_reduce(x, op)",
    "reduce": "dist.reduce(x, 0, op)",
    "all_gather": "dist.all_gather(outs, x)",
    "broadcast": "dist.broadcast(x, 0)",
    "gather": "dist.gather(x, outs)",
    "scatter": "dist.scatter(piece, pieces)",
    "all_to_all": "dist.all_to_all_single(out, x)",
}


@contextlib.contextmanager
def over(job: RoleMakerBase, group: Group, is_wanted: bool) -> Iterator[Any]:
    """Start Gloo on the group and yield ``torch.distributed``. Yields None unless every member
    wants Gloo and has torch."""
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


def statement(dist: Any, name: str, size: int, options: Options) -> Statement | None:
    """The same call in Gloo, on inputs of ``size`` bytes, or None if Gloo lacks it."""
    import torch

    op = getattr(dist.ReduceOp, {"prod": "PRODUCT"}.get(options.op, options.op.upper()), None)
    if name not in _CODE or (op is None and "reduce" in name):
        return None
    n, is_root = dist.get_world_size(), dist.get_rank() == 0
    # Gloo reduces in place, so use zeros, which stay finite however often they are added.
    x = torch.from_numpy(np.full(size // np.dtype(options.dtype).itemsize, 0, options.dtype))
    names = {"dist": dist, "op": op, "x": x, "outs": None}
    if name == "all_gather" or (name == "gather" and is_root):
        names["outs"] = [x.clone() for _ in range(n)]
    elif name == "scatter":
        names |= {"piece": x.chunk(n)[0].clone(), "pieces": list(x.chunk(n)) if is_root else None}
    elif name == "all_to_all":
        names["out"] = x.clone()
    return Statement(_CODE[name], names)
