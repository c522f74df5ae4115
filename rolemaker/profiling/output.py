"""Printing the table and writing the trace, whichever the job has asked for."""

import contextlib
import socket
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rolemaker.profiling import chrome_trace
from rolemaker.profiling.clocks import Clock
from rolemaker.profiling.record import Record
from rolemaker.profiling.summary import summary
from rolemaker.roles.roster import Roster


class Output(NamedTuple):
    roster: Roster
    hosts: Sequence[int]  # for each rank, the first rank on its host
    clocks: Sequence[Clock]  # by rank
    trace: Path | None
    prints_table: bool

    def publish(self, records: Mapping[int, Record], *remarks: str) -> None:
        lines = list(remarks)
        if self.prints_table:
            lines.append(summary(records, self.roster))
        if self.trace:
            try:
                chrome_trace.write(self.trace, records, self.roster, self.hosts, self.clocks)
                lines.append(f"the trace is in {self.trace}, on host {socket.gethostname()}")
            except OSError as error:
                lines.append(f"the trace could not be written to {self.trace}: {error.strerror}")
        with contextlib.suppress(AttributeError, ValueError, OSError):  # it may have been closed
            sys.stderr.write("".join(f"rolemaker: {line}\n" for line in lines))
            sys.stderr.flush()
