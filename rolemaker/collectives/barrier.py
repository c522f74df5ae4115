"""barrier: the arrival round, and nothing else."""

from rolemaker.backends.executor import Ending
from rolemaker.collectives.communicator import Bound, Communicator, Scheduled
from rolemaker.collectives.signatures import signature

_SIGNATURE = signature("barrier")


def bind(comm: Communicator, hint: None) -> Bound:
    if comm.shm:
        return comm.bind_scheduled(comm.prepared[(_schedule,)], None, None, None)
    return _run, (comm,)


def _schedule(comm: Communicator) -> Scheduled:
    assert comm.shm
    return Scheduled(comm.shm.record_op(b"", 0, lambda _: ((), Ending())), _SIGNATURE)


def _run(comm: Communicator) -> None:
    if not comm.backend.barrier(_SIGNATURE.fingerprint):
        comm.disagree(_SIGNATURE)
