"""Which threads count as able to end a wait. Each case has a process of its own."""

import sys

import pytest
from support import execute, succeeded, write_script

PRELUDE = """
import concurrent.futures as futures, multiprocessing.pool, queue, socket, threading
from rolemaker.health.threads import active_threads

def start(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread

def others():
    return len(active_threads()) - 1

def await_count(count):
    deadline = time.monotonic() + 10
    while others() != count:
        assert time.monotonic() < deadline, active_threads()
        time.sleep(0.02)

lock, rlock = threading.Lock(), threading.RLock()
lock.acquire(), rlock.acquire()
"""

IDLE = """
def enter():
    with rlock:
        pass

pools = [futures.ProcessPoolExecutor(1), futures.ThreadPoolExecutor(2)]
[pool.submit(int).result() for pool in pools]
more = [multiprocessing.Pool(1), multiprocessing.pool.ThreadPool(2)]
[pool.apply(int) for pool in more]
simple, fed = queue.SimpleQueue(), multiprocessing.Queue()
fed.put(1)
start(start(threading.Event().wait).join)
for wait in (queue.Queue().get, enter, lambda: lock.acquire(), lambda: simple.get()):
    start(wait)
await_count(0)

for submit in (pools[0].submit, pools[1].submit):
    task = submit(time.sleep, 0.4)
    time.sleep(0.1)
    assert others() or task.done()
    await_count(0)
for pool in more:
    task = pool.apply_async(time.sleep, (0.4,))
    time.sleep(0.1)
    assert others() or task.ready()
    await_count(0)
"""

ACTIVE = """
ends, pipe = socket.socketpair(), multiprocessing.Pipe()
waits = [
    lambda: time.sleep(99),
    lambda: threading.Event().wait(99),
    lambda: queue.Queue().get(timeout=99),
    lambda: lock.acquire(timeout=99),
    lambda: threading.main_thread().join(99),
    lambda: ends[0].recv(1),
    pipe[0].recv,
    multiprocessing.Event().wait,
]
for wait in waits:
    start(wait)
time.sleep(0.2)
assert others() == len(waits)
"""

WOKEN = """
def spin(own=threading.Lock()):
    while True:
        own.acquire()
        own.release()

event = threading.Event()
start(lambda: (event.wait(), time.sleep(99)))
await_count(0)
event.set()
assert others() == 1
start(spin)
assert [others() for _ in range(20)] == [2] * 20
"""


@pytest.mark.parametrize("case", [IDLE, ACTIVE, WOKEN], ids=["idle", "active", "woken"])
def test_active_threads(tmp_path, case):
    succeeded(execute([sys.executable, write_script(tmp_path, PRELUDE + case)]))
