"""barrier: a check-in, and nothing else."""

from rolemaker.backends.executor import Ending
from rolemaker.collectives.communicator import Bound, Communicator, Scheduled
from rolemaker.collectives.signatures import Signature, signature

_SIGNATURE = signature("barrier")


def bind(comm: Communicator, hint: None, agreed: Signature = _SIGNATURE) -> Bound:
    if comm.shm:
        return comm.bind_scheduled(comm.prepared[_schedule, agreed], None, None, None)
    return _run, (comm, agreed)


def _schedule(comm: Communicator, agreed: Signature) -> Scheduled:
    assert comm.shm
    return Scheduled(comm.shm.record_op(b"", 0, lambda _: ((), Ending())), agreed)


def _run(comm: Communicator, agreed: Signature) -> None:
    if not comm.backend.barrier(agreed.fingerprint):
        comm.disagree(agreed)
