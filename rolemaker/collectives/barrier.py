"""barrier: the arrival round, and nothing else."""

from rolemaker.collectives.communicator import Bound, Communicator
from rolemaker.collectives.signatures import signature

_SIGNATURE = signature("barrier")


def bind(comm: Communicator, hint: None) -> Bound:
    return _run, (comm,)


def _run(comm: Communicator) -> None:
    if not comm.backend.barrier(_SIGNATURE.fingerprint):
        comm.disagree(_SIGNATURE)
