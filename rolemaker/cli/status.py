"""``rolemaker status``."""

import argparse
import contextlib
import itertools
from collections.abc import Sequence

import psutil

from rolemaker._util.wording import table
from rolemaker.net import status_socket
from rolemaker.net.status_socket import Address

_PATIENCE = 3.0  # the process that is asked gives its peers a second
_MOST_SILENT = 3  # processes of one job to try, before all are taken to be silent


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stacks", action="store_true", help="also show every thread's stack")


def run(options: argparse.Namespace) -> int:
    by_job = itertools.groupby(status_socket.addresses(), lambda address: address.job)
    reports = [_report(list(addresses), options.stacks) for _, addresses in by_job]
    print("\n\n".join(filter(None, reports)) or "No job of yours is running on this host.")
    return 0


def _report(addresses: Sequence[Address], wants_stacks: bool) -> str:
    """Any one process can answer for its whole job."""
    states = {each: state for each in addresses if (state := _state(each.pid))}
    partial, silences = "", 0
    for address in [each for each, state in states.items() if state != "stopped"]:
        try:
            text, is_complete = status_socket.ask(address, wants_stacks, _PATIENCE)
        except (TimeoutError, BlockingIOError):
            if (silences := silences + 1) == _MOST_SILENT:
                break
        except OSError:  # it has just ended, or is another user's
            del states[address]
        else:
            if is_complete:
                return text
            partial = partial or text
    if partial or not states:
        return partial
    rows = [(f"rank {each.rank}", f"pid {each.pid}", state) for each, state in states.items()]
    return f"A job that does not answer. Its processes on this host:\n{table(rows)}"


def _state(pid: int) -> str:
    """How to describe a process that does not answer. Empty if it is another user's."""
    with contextlib.suppress(psutil.Error):  # in a container, its pid may mean nothing here
        process = psutil.Process(pid)
        if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return (
                "stopped" if process.uids().effective == psutil.Process().uids().effective else ""
            )
    return "silent: in C code that holds the GIL"
