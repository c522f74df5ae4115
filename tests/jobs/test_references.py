"""Once a call is over and its request is dropped, only the caller refers to its arrays."""

import gc
import time
import weakref

import numpy as np
from support import eventually

from rolemaker import ps, wait_all, wait_any
from rolemaker.health import survey
from rolemaker.testing import run

LENGTHS = 3, 100_000  # within what travels eagerly, and past it
COLLECTIVES = [
    "all_reduce",
    "all_reduce_many",
    "reduce",
    "reduce_scatter",
    "scan",
    "broadcast",
    "scatter",
    "all_gather",
    "gather",
    "all_to_all",
]


def arrays_in(value):
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [array for item in items for array in arrays_in(item)]
    return [value] if isinstance(value, np.ndarray) else []


def check_lets_go(label, call, length, is_late):
    for _ in range(3):  # the third would be warm
        time.sleep(0.003 * is_late)  # so that the other really waits
        x = np.ones((2, length), "f4")
        held = list(map(weakref.ref, arrays_in([x, call(x)])))
        del x
        try:
            eventually(lambda held=held: all(each() is None for each in held), 10)
        except AssertionError:
            raise AssertionError(f"{label} keeps an array of length {length}") from None


def group_calls(group):
    other, calls = 1 - group.rank, {}
    for name in COLLECTIVES:

        def call(x, prefix="", method=name, **options):
            return getattr(group, prefix + method)([x, x + 1] if "many" in method else x, **options)

        calls[name] = call
        calls[f"{name} with a name"] = lambda x, call=call: call(x, name="loss")
        calls[f"i{name}"] = lambda x, call=call: call(x, "i").wait()

    def wait_long(x):  # so that the first looks for a deadlock, and reads its own stack
        time.sleep(0.1 * group.rank)
        return group.all_reduce(x)

    return calls | {
        "a long wait": wait_long,
        "out": lambda x: group.all_reduce(x, out=x + 1),
        "a function as op": lambda x: group.all_reduce(x, lambda a, b: a + b),
        "objects": lambda x: group.all_gather({"x": x}),
        "wait_any": lambda x: wait_any([group.iall_reduce(x)]),
        "a dropped request": lambda x: [group.iall_reduce(x, out=x), group.barrier()][1],
        "send, recv": lambda x: group.recv(0) if group.rank else group.send(x, 1),
        "recv with out": lambda x: group.recv(0, out=x) if group.rank else group.send(x, 1),
        "sendrecv": lambda x: group.sendrecv(x, other, other),
        "isend, irecv": lambda x: wait_all([group.isend(x, other), group.irecv(other, out=x + 1)]),
        "wait_any of irecv": lambda x: wait_any(
            [group.irecv(0) if group.rank else group.isend(x, 1)]
        ),
    }


def client_calls(client, dense, sparse):
    return {
        # A push waits for no reply, so it is forgotten by the first call after that has come.
        "push": lambda x: [client.push(dense, x), client.pull(dense), client.pull(dense)],
        "pull": lambda x: client.pull({dense: None, sparse: np.arange(2)}),
        "pull with out": lambda x: client.pull(dense, out=x),
        "push_pull": lambda x: client.push_pull(dense, x),
        "ipush_pull": lambda x: client.ipush_pull({dense: x, sparse: (x, np.arange(2))}).wait(),
    }


def test_no_call_keeps_its_arguments_or_its_result(path):
    def body(job):
        if job.is_server():
            tables = {f"dense{length}": ps.Dense((2, length)) for length in LENGTHS}
            tables |= {f"sparse{length}": ps.Sparse(length) for length in LENGTHS}
            ps.serve(job, tables, staleness=None)
            return
        survey.FIRST_SURVEY_AFTER = survey.INTERVAL = survey.STAGGER_SECONDS = 0.0
        gc.disable()  # a cycle would keep an array for as long as no collection comes
        with ps.connect(job) as client:
            for length in LENGTHS:
                calls = group_calls(job.group("worker"))
                calls |= client_calls(client, f"dense{length}", f"sparse{length}")
                for label, call in calls.items():
                    check_lets_go(label, call, length, is_late=job.role_rank)

    run(body, 3, "worker:2,server:1", timeout=120, env=path)
