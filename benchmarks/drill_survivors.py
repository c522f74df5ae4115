"""One job of drill.py that must go on: past lost processes, or past interrupts that it catches.

Each process leaves notes in a folder. A note named "wrong" fails the run.
"""

import contextlib
import functools
import itertools
import json
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np

import rolemaker
from rolemaker import ps

SIZES = [8, 2000, 100_000, 1_500_000]
CALLS_AFTER = 6  # that the survivors make once every victim is gone
UNTOUCHED = -7.0


class Interrupt(BaseException):
    pass


class Run:
    def __init__(self, fault, victims, seed, folder):
        self.fault, self.victims, self.seed, self.folder = fault, victims, seed, Path(folder)
        self.random = random.Random(seed)  # the same on every process

    def connect(self, layout=None, on_failure="continue"):
        self.job = rolemaker.init(layout, on_failure=on_failure)
        self.note("maps", Path("/proc/self/maps").read_text())
        return self.job

    def note(self, kind, value=None):
        text = json.dumps(time.time() if value is None else value)
        draft = self.folder / f"{self.job.rank}.{kind}.draft"
        draft.write_text(text)
        draft.replace(self.folder / f"{self.job.rank}.{kind}")

    def check(self, condition, what):
        if not condition:
            self.note("wrong", what)

    def check_blame(self, error):
        missing = set(error.missing)
        self.check(missing and missing <= set(self.victims), f"blamed: {error}")
        self.check(missing <= set(self.job.failed), f"not in {self.job.failed}: {error}")

    def die(self):
        self.note("fault")
        os.kill(os.getpid(), signal.SIGKILL)

    def die_soon(self):
        """At any moment, in mid-transfer too. Several victims go within 2 ms of each other."""
        delay = self.random.uniform(0, 0.25)
        if self.job.rank in self.victims:
            threading.Timer(delay + random.Random(self.job.rank).uniform(0, 2e-3), self.die).start()

    @contextlib.contextmanager
    def dying_at_a_send(self, count):
        """Within the block, after so many of this process's messages; at the latest, at its end."""
        sends = itertools.count()

        def profile(frame, event, _):
            if (event, frame.f_code.co_name) == ("return", "_post") and next(sends) >= count:
                self.die()

        sys.setprofile(profile)
        yield
        self.die()


def checked_call(run, group, step, out, shared):
    """One collective, chosen by the step. Its result depends on the step and on the members."""
    choice = random.Random(run.seed * 1000 + step)
    size, members = choice.choice(SIZES), np.array(group.members)
    x, values = np.full(size, run.job.rank + step, np.float32), members + step
    match choice.randrange(7):
        case 0:
            result, right = group.all_reduce(x, out=out[:size]), values.sum()
        case 1:
            shared[:size] = x
            result, right = group.all_reduce(shared[:size], out=shared[:size]), values.sum()
        case 2:
            root = step % group.size
            result, right = group.broadcast(x, root, out=out[:size]), values[root]
        case 3:
            rows = out[: size * group.size].reshape(group.size, size)
            result, right = group.all_gather(x, out=rows), values[:, None]
        case 4:
            pieces = [x[: size // 4] + at for at in range(group.size)]
            result, right = np.stack(group.all_to_all(pieces)), values[:, None] + group.rank
        case 5:
            result, right = group.iall_reduce(x, "max").wait(), values.max()
        case _:
            result, right = group.reduce_scatter(x), values.sum()
    run.check((result == right).all(), f"step {step} on {group.members}")


def collectives(run):
    job = run.connect()
    moment, sends = run.random.randrange(20), run.random.randrange(6)
    endings = {"lost: raise": lambda: 1 / 0, "lost: exit": lambda: sys.exit(7)}
    endings["lost: os._exit"] = functools.partial(os._exit, run.random.choice([0, 3]))
    dies_in_shrink = run.fault == "lost: in shrink" and job.rank == run.victims[-1]
    if run.fault in ("lost: kill", "lost: several", "lost: in shrink") and not dies_in_shrink:
        run.die_soon()
    group, step, groups, abandoned = job.world, 0, [], []
    while True:
        out = np.empty(SIZES[-1] * job.size, np.float32)
        try:
            step = group.all_reduce(step, "max")
            is_clear = set(group.members).isdisjoint(run.victims)
            if is_clear:
                run.note("recovered")
            shared = group.empty(SIZES[-1], np.float32)
            run.note("running")
            for _ in range(CALLS_AFTER) if is_clear else itertools.count():
                if step >= moment and job.rank in run.victims and run.fault in endings:
                    run.note("fault")
                    endings[run.fault]()
                checked_call(run, group, step, out, shared)
                step += 1
            break
        except rolemaker.PeerError as error:
            run.check_blame(error)
            with run.dying_at_a_send(sends) if dies_in_shrink else contextlib.nullcontext():
                group = group.shrink()
            groups.append(group.members)
            abandoned.append((out, step))
            out[::512] = UNTOUCHED  # a late transfer would change these
    if run.fault == "lost: cut off":
        time.sleep(4)  # the network comes back meanwhile, and TCP sends again
    run.check(all((out[::512] == UNTOUCHED).all() for out, _ in abandoned), "a late write")
    run.check(job.failed == tuple(sorted(run.victims)), f"failed is {job.failed}")
    run.note("result", groups)


def messages(run):
    """Rank 0 echoes numbered arrays, which must come whole and in order."""
    job = run.connect()
    run.die_soon()
    size, world = run.random.choice(SIZES), job.world
    out, numbers, senders = np.empty(size), [0] * job.size, set(range(1, job.size))
    while job.rank and world.sendrecv(np.full(size, 1.0 * numbers[0]), 0, 0):
        numbers[0] += 1
    while senders and not job.rank:
        try:
            _, source = world.recv_any(out=out, sources=senders)
            run.check((out == numbers[source]).all(), f"message {numbers[source]} of {source}")
            numbers[source] += 1
            world.send(not job.failed or source in run.victims, source)
        except rolemaker.PeerError as error:
            if set(error.missing) & set(run.victims):
                run.check_blame(error)
            senders -= set(error.missing)
    run.note("result", job.failed if not job.rank else run.victims)


def digits(values):
    """Worker i pushes 2**(16 i), so a sum shows how many pushes of each it holds."""
    return values.astype(np.int64)[..., None] >> np.arange(0, 48, 16) & 0xFFFF


def training(run):
    job = run.connect("server:2,worker:*")
    size = run.random.choice(SIZES[:-1]) * 4
    modes = [{}, {"staleness": 2}, {"staleness": None}, {"quorum": 2}]
    mode, ids = run.random.choice(modes), np.arange(run.random.choice([10, 5000]))
    tables = {"w": ps.Dense(size, dtype=np.float64), "rows": ps.Sparse(2, init=0, dtype=np.float64)}
    run.die_soon()
    if job.is_server():
        ps.serve(job, tables, **mode)
        return
    kept = [at for at, rank in enumerate(job.workers.members) if rank not in run.victims]

    def check(values):
        """Each server holds whole pushes, and all hold the same of the survivors'."""
        shares = digits(values).reshape(2, -1, 3)
        run.check((shares == shares[:, :1]).all(), f"a part of a push, in {mode}")
        run.check((shares[0, 0] == shares[1, 0])[kept].all(), f"servers differ, in {mode}")

    value, saves = 2.0 ** (16 * job.role_rank), run.folder / f"saved{job.rank}"
    pushes = {"w": np.full(size, value), "rows": (np.full((len(ids), 2), value), ids)}
    with ps.connect(job, tables) as client:
        count, remaining = 0, CALLS_AFTER
        while remaining:
            client.push_pull(pushes, step=True)
            count, remaining = count + 1, remaining - bool(job.failed)
            if count % 3 == job.role_rank and run.seed % 2:
                client.save(saves)
                check(ps.load(saves).tables["w"].values)
        client.sync()
        check(values := client.pull("w"))
        own = digits(values)[0, job.role_rank], digits(client.pull("rows", ids))[..., job.role_rank]
        run.check((own[0] == own[1]).all(), "tables differ")
        run.check(own[0] <= count if "quorum" in mode else own[0] == count, f"lost, in {mode}")
    run.note("result", job.workers.shrink().members)


@contextlib.contextmanager
def interrupted(run):
    """A timer raises once, somewhere inside rolemaker, and the block's end catches that.

    Until then, code between two blocks must not enter rolemaker, not even to read ``job.rank``.
    """

    def on_alarm(_, frame):
        if frame.f_globals["__name__"].startswith("rolemaker") and not run.is_interrupted:
            run.is_interrupted = True
            raise Interrupt

    if not hasattr(run, "is_interrupted"):
        run.is_interrupted = False
        if run.job.rank in run.victims:
            signal.signal(signal.SIGALRM, on_alarm)
            signal.setitimer(signal.ITIMER_REAL, run.random.uniform(0.01, 0.1), 0.001)
    try:
        yield
    except Interrupt:
        signal.setitimer(signal.ITIMER_REAL, 0)
        run.note("fault")


def interrupted_collective(run):
    job = run.connect(on_failure="abort")
    group, x = job.world, np.ones(run.random.choice(SIZES))
    total, last_sum = x * 0, job.size - 1
    while total[0] != last_sum:  # the culprit gives 0 once it has been interrupted
        try:
            with interrupted(run):
                x[:] = not run.is_interrupted
                total = group.all_reduce(x)
                run.check((total == total[0]).all() and total[0] >= last_sum, "a wrong sum")
        except rolemaker.PeerError as error:
            run.check(error.missing == run.victims, f"blamed: {error}")
            group = group.shrink()
    run.note("result", group.members)


def interrupted_receive(run):
    job = run.connect(on_failure="abort")
    (receiver,), size = run.victims, run.random.choice(SIZES)
    sender, out, count = (receiver - 1) % job.size, np.empty(size), 0
    while job.rank == sender and not job.world.probe(receiver):
        job.world.send(np.full(size, 1.0 * count), receiver)
        count += 1
    if job.rank == sender:
        job.world.send(np.full(size, -1.0), receiver)
    is_receiver = job.rank == receiver
    while is_receiver and (not count or out[0] >= 0):
        with interrupted(run):
            job.world.recv(sender, out=out)
            run.check((out == out[0]).all() and out[0] in (count, -1), f"message {count}")
            count += 1
            continue
        job.world.send("stop", sender)
    job.barrier()
    run.note("result", [])


def interrupted_push(run):
    job = run.connect("server:2,worker:*", on_failure="abort")
    size = run.random.choice(SIZES[:-1]) * 4
    tables = {name: ps.Dense(size, dtype=np.float64) for name in "ab"}
    if job.is_server():
        ps.serve(job, tables, None)
        return
    pushes = dict.fromkeys(tables, np.full(size, 2.0 ** (16 * job.role_rank)))
    with ps.connect(job, tables) as client:
        remaining, is_spared = CALLS_AFTER, job.rank not in run.victims
        while remaining:
            with interrupted(run):
                client.push_pull(pushes, step=True)
            remaining -= run.is_interrupted or is_spared
        own = digits(np.stack(client.pull(["a", "b"])))[..., job.role_rank]
        run.check((own == client.steps).all(), "a push did not count everywhere once")
        client.save(run.folder / "saved")
    run.note("result", [])


JOBS = {
    **dict.fromkeys(["lost: kill", "lost: several", "lost: in shrink"], collectives),
    **dict.fromkeys(["lost: raise", "lost: exit", "lost: os._exit"], collectives),
    **dict.fromkeys(["lost: node", "lost: cut off"], collectives),
    "lost: sender": messages,
    "lost: ps worker": training,
    "caught: collective": interrupted_collective,
    "caught: recv": interrupted_receive,
    "caught: push": interrupted_push,
}

if __name__ == "__main__":
    JOBS[sys.argv[1]](Run(sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3]), sys.argv[4]))
