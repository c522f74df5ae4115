"""What launchers say about a process through its environment: one small source for each.

Another package adds a source, a function from the environment to a ``LaunchInfo`` or None, under
the entry-point group ``rolemaker.launchers``.
"""

from rolemaker.cluster.detection import detect
from rolemaker.cluster.info import LaunchInfo

__all__ = ["LaunchInfo", "detect"]
