"""The role maker that reads any launcher's environment."""

import dataclasses
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rolemaker.bootstrap import connect, handshake
from rolemaker.cluster import LaunchInfo, detection, labels, slurm
from rolemaker.errors import ConfigError
from rolemaker.health import reports
from rolemaker.makers import alone
from rolemaker.makers.base import RoleMakerBase
from rolemaker.mpi import lifecycle
from rolemaker.roles.layout import Layout, LayoutSpec, Place
from rolemaker.roles.plan import Plan, Role
from rolemaker.settings import LAYOUT, variable

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from rolemaker.makers.options import CommonOptions

_ALONE = LaunchInfo(1, 0, plan=Plan([Role.WORKER]), is_outsider=True, source="none")


class EnvRoleMaker(RoleMakerBase):
    """Roles from a launcher's variables; where it gives only ranks, from the layout.

    ``source`` names the launcher, which is otherwise detected. What the variables state is
    answered with no network and no MPI. Anything else takes connecting.
    """

    def __init__(
        self,
        source: str | None = None,
        layout: LayoutSpec = None,
        rendezvous: str | None = None,
        **options: "Unpack[CommonOptions]",
    ) -> None:
        super().__init__(rendezvous=rendezvous, **options)
        self._source, self._layout = source, layout
        self._info = _ALONE

    def assign(self) -> tuple[Plan, int]:
        layout = variable(LAYOUT) or self._layout
        info = connect.launch_info(self._source, self._launcher_variables()) or _ALONE
        info = self._info = labels.without_mere_label(info, layout)
        if info is _ALONE:
            self._unused_layout = alone.accept(layout)
            if not lifecycle.belongs_to_parent() and (hint := slurm.hint(os.environ)):
                reports.warn(hint)
        plan, rank = info.plan or self._plan_by_size(info, layout), info.rank
        if plan is None or rank is None:
            plan, rank = self._plan_by_meeting(info, layout)
        if (info.plan or info.role) and not info.is_outsider:
            _check_has_roles(info, plan, Layout.parse(self._layout) if self._layout else None)
        return (Plan(plan.roles, info.endpoints) if info.endpoints else plan), rank

    def _launcher_variables(self) -> Mapping[str, str]:
        return os.environ

    def _plan_by_size(self, info: LaunchInfo, spec: LayoutSpec) -> Plan | None:
        if info.role or info.label or not info.size or detection.source_of(info).brings_mpi_world:
            return None
        layout = Layout.parse(spec)
        return None if layout.needs_places else layout.plan([Place()] * info.size)

    def _plan_by_meeting(self, info: LaunchInfo, spec: LayoutSpec) -> tuple[Plan, int]:
        self._check_not_closed()
        context = self._context = self._context or connect.context_for(self._settings, info)
        self._connects_when_generated = True
        try:
            if info.plan:
                return info.plan, context.rank
            if info.role or info.label:
                roles = handshake.gather_roles(context, info.role)
                if not info.label or labels.are_roles(roles, spec):
                    return handshake.plan_from_roles(context, roles), context.rank
            return handshake.plan_from_layout(context, spec), context.rank
        except BaseException:
            self.close()
            raise

    def _launch_info(self, plan: Plan, rank: int) -> LaunchInfo:
        info = dataclasses.replace(self._info, plan=plan, rank=rank)
        if info.rendezvous is None:
            default = super()._launch_info(plan, rank)
            return dataclasses.replace(
                info, rendezvous=default.rendezvous, hosts_store=default.hosts_store
            )
        return info


def _check_has_roles(info: LaunchInfo, plan: Plan, layout: Layout | None) -> None:
    if layout and (absent := [role for role in layout.roles if role not in plan.counts]):
        raise ConfigError(
            f"The layout {layout.text!r} needs the role {absent[0]!r}, but the launcher "
            f"({info.source}) gives {plan.summary()}. Start one, or pass a layout without it."
        )
