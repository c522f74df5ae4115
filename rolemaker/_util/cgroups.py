"""Finding the control groups that limit this process, of version 1 or 2."""

import os
from collections.abc import Iterator


def folders(controller: str, proc: str) -> Iterator[str]:
    """The folders of this process's cgroup for ``controller``, and of the cgroups above it."""
    paths = {}
    for line in read(f"{proc}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = path
    for line in read(f"{proc}/mountinfo").splitlines():
        _, _, _, root, mount_point, *_, kind, _, options = line.split(" ")
        if kind in paths and (kind == "cgroup2" or controller in options.split(",")):
            # A container sees only its own part of the tree, mounted as if it were all.
            parts = paths[kind].removeprefix(root).strip("/").split("/")
            yield from (os.path.join(mount_point, *parts[:end]) for end in range(len(parts) + 1))


def read(path: str) -> str:
    with open(path, errors="replace") as file:
        return file.read()
