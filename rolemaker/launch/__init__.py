"""Starting, watching and restarting a job's processes, as ``rolemaker launch`` does."""

from rolemaker.launch.collective import CollectiveLauncher
from rolemaker.launch.config import LaunchConfig
from rolemaker.launch.process import ProcessContext
from rolemaker.launch.running import run

__all__ = ["CollectiveLauncher", "LaunchConfig", "ProcessContext", "run"]
