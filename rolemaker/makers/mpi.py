"""Role makers that lay roles over an MPI communicator."""

from typing import TYPE_CHECKING, Any

from rolemaker.control import ending
from rolemaker.control.link import Link
from rolemaker.errors import ConfigError
from rolemaker.layout import Layout, LayoutSpec
from rolemaker.makers import joining, startup
from rolemaker.makers.base import RoleMakerBase
from rolemaker.mpi import runtime
from rolemaker.plan import Plan, Role

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


class MPIRoleMaker(RoleMakerBase):
    """Any layout over an MPI communicator, by default the world. Connects when it generates.

    A process that no launcher started is one worker, whatever the layout.
    """

    _connects_when_generated = True

    def __init__(
        self, layout: LayoutSpec = None, comm: "Intracomm | None" = None, **options: Any
    ) -> None:
        super().__init__(**options)
        self._layout = layout
        self._given_comm = comm

    def assign(self) -> tuple[Plan, int]:
        self._check_not_closed()
        link = self._link = self._link or self._link_over_comm()
        try:
            if link.size == 1 and self._given_comm is None and not joining.has_mpi_world():
                Layout.parse(self._layout)  # a slip should show while debugging alone too
                return Plan([Role.WORKER]), 0
            return startup.plan_from_layout(link, self._layout), link.rank
        except BaseException:
            self.close()
            raise

    def _link_over_comm(self) -> Link:
        comm = self._given_comm
        if comm is None and runtime.belongs_to_parent():
            return Link(self._settings)
        if comm is None and not joining.has_mpi_world():
            joining.refuse_other_launchers()
        world = runtime.start(self._settings.join_timeout)
        from mpi4py import MPI

        if comm is None:
            comm = world
        elif not isinstance(comm, MPI.Comm) or not comm or comm.is_inter:
            raise ConfigError(f"comm is {comm!r}. Pass an mpi4py intracommunicator, or None.")
        if comm == world:
            joining.check_world(world)
        return ending.open_link(self._settings, comm, comm.rank)


class MPISymmetricRoleMaker(MPIRoleMaker):
    """Even ranks are servers and odd ranks workers, each with index ``rank // 2``."""

    _proc_per_node = 2  # as Paddle has it

    def __init__(self, comm: "Intracomm | None" = None, **options: Any) -> None:
        super().__init__("symmetric", comm, **options)


MPISymetricRoleMaker = MPISymmetricRoleMaker  # Paddle's first spelling
