"""Memory that the processes of a host share, and that no crash leaves behind."""

import contextlib
import mmap
import os
import platform
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rolemaker._util import compiled

# Doorbells need Linux's futex. Counters need the compiled core's atomics, or else x86's ordering.
IS_SUPPORTED = sys.platform == "linux" and bool(compiled.core or platform.machine() == "x86_64")


class Offer(NamedTuple):
    """Where other processes can open a piece of shared memory."""

    path: str
    name: str  # what the path must resolve to: a peer may be in another pid namespace


def share(
    size: int, leader: int, is_leader: bool, all_gather: Callable[[Any], Sequence[Any]]
) -> mmap.mmap | None:
    """Map ``size`` zeroed bytes that this host's leader creates. If any process fails, all get
    None.

    This is a collective over the processes of ``all_gather``. ``leader`` is an index into its
    results.
    """
    for create in (_create_anonymous, _create_file):
        with contextlib.ExitStack() as until_mapped:
            offer = memory = None
            if is_leader and IS_SUPPORTED:
                with contextlib.suppress(OSError, AttributeError):  # some builds lack memfd
                    offer = create(_new_name(), size, until_mapped)
            offer = all_gather(offer)[leader]
            if offer is not None and IS_SUPPORTED:
                memory = accept(offer, size)
            if all(all_gather(memory is not None)):
                return memory
    return None


def _new_name() -> str:
    return f"rolemaker-{os.urandom(8).hex()}"


def _create_anonymous(name: str, size: int, cleanup: contextlib.ExitStack) -> Offer:
    descriptor = os.memfd_create(name)
    cleanup.callback(os.close, descriptor)
    os.posix_fallocate(descriptor, 0, size)  # fail now, not with SIGBUS at the first touch
    return Offer(f"/proc/{os.getpid()}/fd/{descriptor}", name)


def _create_file(name: str, size: int, cleanup: contextlib.ExitStack) -> Offer:
    path = f"/dev/shm/{name}"
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    cleanup.callback(os.unlink, path)
    cleanup.callback(os.close, descriptor)
    os.posix_fallocate(descriptor, 0, size)
    return Offer(path, name)


def offer_sparse(size: int, until_mapped: contextlib.ExitStack) -> Offer | None:
    """Create memory that other processes can ``accept``. Pages are allocated at first use."""
    with contextlib.suppress(OSError, AttributeError):
        offer = _create_anonymous(_new_name(), mmap.PAGESIZE, until_mapped)
        os.truncate(offer.path, size)
        return offer
    return None


def accept(offer: Offer, size: int) -> mmap.mmap | None:
    with contextlib.suppress(OSError):
        return _map(offer, size)
    return None


def _map(offer: Offer, size: int) -> mmap.mmap | None:
    if offer.name not in os.path.realpath(offer.path):
        return None
    with open(offer.path, "r+b", buffering=0) as file:
        return mmap.mmap(file.fileno(), size)
