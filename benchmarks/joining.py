"""How joining and planning grow with the job: python benchmarks/joining.py"""

import resource
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from rolemaker import Plan
from rolemaker.net import network
from rolemaker.rendezvous import RendezvousParameters, get_rendezvous_handler
from rolemaker.roles.layout import Layout, Place


def join(size):
    """Seconds for ``size`` clients, each a thread with its own connection, to get their ranks."""
    with network.hold_port("127.0.0.1") as holder:
        endpoint = f"127.0.0.1:{holder.getsockname()[1]}"

    def member(rank):
        params = RendezvousParameters("static", endpoint, "job", size, size, rank=rank)
        handler = get_rendezvous_handler(params)
        assert handler.next_rendezvous().rank == rank
        return handler

    start = time.perf_counter()
    with ThreadPoolExecutor(size) as pool:
        handlers = list(pool.map(member, range(size)))
    seconds = time.perf_counter() - start
    for handler in reversed(handlers):
        handler.shutdown()
    return seconds


most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
for size in (100, 300, 1000):
    seconds = statistics.median(join(size) for _ in range(3))
    print(f"{size:5} clients join in {seconds:.2f} s, {seconds / size * 1e3:.2f} ms each")

start = time.perf_counter()
ranks = range(100_000)
roles = Layout.parse("server:1/node,worker:*").plan([Place(rank // 8) for rank in ranks]).roles
plan = Plan(roles, [f"node{rank // 8}:{7000 + rank % 8}" for rank in ranks])
assert plan.role_rank(99_999) == 87_499
print(f"a plan with endpoints for 100,000 ranks takes {time.perf_counter() - start:.2f} s")
