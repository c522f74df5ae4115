"""The launcher as a class, for a ``LaunchConfig`` or for Paddle's ``args``."""

import signal
from typing import Any

from rolemaker._util.keywords import also_named
from rolemaker.errors import LaunchError
from rolemaker.launch.config import LaunchConfig
from rolemaker.launch.launcher import Launcher
from rolemaker.launch.paddle_launcher import PaddleLauncher, TrainerProc
from rolemaker.settings import seconds


class CollectiveLauncher:
    """This node's processes: ``launch()``, then ``watch()``, and ``stop()`` in any case.

    ``config`` is a ``LaunchConfig``, or the ``args`` of Paddle's launcher. As a context manager,
    it calls ``stop()`` at the end.
    """

    report = ""
    """After ``watch``, the root cause of a failure, or the processes that a job lost."""

    _launcher: Launcher | PaddleLauncher = PaddleLauncher(None)  # with nothing to watch or stop

    @also_named(args="config")
    def __init__(self, config: LaunchConfig | Any) -> None:
        self.config = self.args = config
        self.procs: list[TrainerProc] = []
        """The children, each with ``proc`` (a ``Popen``), ``rank``, ``local_rank`` and ``cmd``."""
        if isinstance(config, LaunchConfig):
            self._launcher = Launcher(config)

    def launch(self) -> None:
        """Meet the other nodes, and start this node's processes."""
        if isinstance(self._launcher, PaddleLauncher):
            if any(each.proc.poll() is None for each in self._launcher.procs):
                raise LaunchError("This launcher's processes still run. Call stop() first.")
            self._launcher.stop()
            self._launcher = PaddleLauncher(self.args)
        self._launcher.launch()
        self._list_procs()

    def _list_procs(self) -> None:
        if isinstance(self._launcher, PaddleLauncher):
            self.procs = self._launcher.procs
        else:
            self.procs = [
                TrainerProc(child.process.popen, child.rank, local_rank, child.process.command)
                for local_rank, child in enumerate(self._launcher.started)
            ]

    def watch(self, timeout: float | None = None) -> int | None:
        """The job's exit status, or None if it still runs after ``timeout`` seconds.

        With a ``LaunchConfig``, the default is to wait for the end, and restarts happen in here.
        With Paddle's ``args``, the default is to check once, and a failure stops no other child.
        """
        status = self._launcher.watch(None if timeout is None else seconds(timeout))
        self.report = self._launcher.report
        self._list_procs()  # a restart replaces them
        return status

    def stop(self) -> None:
        """End this node's processes and their descendants, and remove temporary files."""
        self._launcher.stop()

    def send_signal(self, number: int) -> None:
        """Signal each process. Safe in a signal handler."""
        self._launcher.send_signal(number)

    def interrupt(self, number: int = signal.SIGTERM) -> None:
        """Have ``watch`` stop the job as if the launcher had received that signal; a second SIGINT
        skips the grace period. Safe in a signal handler or another thread."""
        self._launcher.interrupt(number)

    def __enter__(self) -> "CollectiveLauncher":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
