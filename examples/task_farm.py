"""Count the primes below a limit, even if workers die:

    rolemaker launch -n 4 --on-failure continue examples/task_farm.py [LIMIT]

The server hands out ranges, one at a time, to whichever worker is free. A lost worker's range goes
to another, unless two workers have died on it. Under plain mpirun the script runs too, but a death
ends the job.
"""

import collections
import contextlib
import math
import sys

import numpy as np

import rolemaker

Task = tuple[int, int]
MOST_TRIES = 2  # one death may be the machine's fault; a second is probably the task's


def count_primes(start: int, stop: int) -> int:
    is_prime = np.arange(start, stop) >= 2
    for factor in range(2, math.isqrt(stop) + 1):
        first = max(factor * factor, -(-start // factor) * factor)
        is_prime[first - start :: factor] = False
    return int(is_prime.sum())


def hand_out(job: rolemaker.RoleMakerBase, tasks: list[Task]) -> dict[Task, int]:
    """The result of each task that could be done."""
    todo, idle = collections.deque(tasks), set(job.workers.members)
    busy: dict[int, Task] = {}
    results, tries = {}, collections.Counter[Task]()
    while busy or (todo and idle):
        if todo and idle:
            worker, task = idle.pop(), todo.popleft()
            try:
                job.world.send(task, worker)
                busy[worker] = task
            except rolemaker.PeerError:  # it died while idle, which says nothing of the task
                todo.appendleft(task)
            continue
        try:
            found, worker = job.world.recv_any(sources=busy)
            results[busy.pop(worker)] = found
            idle.add(worker)
        except rolemaker.PeerError as error:
            for task in map(busy.pop, error.missing):
                tries[task] += 1
                if tries[task] < MOST_TRIES:
                    todo.append(task)
    for worker in idle:
        with contextlib.suppress(rolemaker.PeerError):
            job.world.send(None, worker)  # tells it to stop
    return results


def main(job: rolemaker.RoleMakerBase, limit: int) -> None:
    tasks = [(start, min(start + 250_000, limit)) for start in range(0, limit, 250_000)]
    if job.size == 1:
        results = {task: count_primes(*task) for task in tasks}
    elif job.is_server():
        results = hand_out(job, tasks)
    else:
        server = job.world.rank_of("server", 0)
        while task := job.world.recv(server):
            job.world.send(count_primes(*task), server)
        return
    if undone := [task for task in tasks if task not in results]:
        sys.exit(f"gave up on {undone}; the other ranges hold {sum(results.values())} primes")
    print(f"{sum(results.values())} primes below {limit}")


if __name__ == "__main__":
    with rolemaker.init("server:1,worker:*") as job:
        main(job, int(sys.argv[1]) if len(sys.argv) > 1 else 20_000_000)
