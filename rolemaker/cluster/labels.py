"""Telling a role from a mere label for the logs, since torchrun's ``--role`` is used for both."""

import dataclasses
from collections.abc import Sequence

from rolemaker.cluster.info import LaunchInfo
from rolemaker.roles.layout import Layout, LayoutSpec, Place


def are_roles(names: Sequence[str | None], spec: LayoutSpec) -> bool:
    """Whether the ranks' names are meant as roles. None stands for a name that cannot be one."""
    if not spec:
        return any(names)
    layout = Layout.parse(spec)
    wanted = layout.roles or layout.plan([Place()] * len(names)).roles
    return not set(wanted).isdisjoint(names)


def without_mere_label(info: LaunchInfo, spec: LayoutSpec) -> LaunchInfo:
    """Drop the role from ``info`` if it is only a label.

    This covers jobs in which all ranks have the same name, so that each can decide alone.
    """
    if info.label and info.plan and not are_roles(info.plan.roles, spec):
        return dataclasses.replace(info, role=None, plan=None, label=None)
    return info
