"""Role makers that lay roles over an MPI communicator."""

from typing import TYPE_CHECKING

from rolemaker.bootstrap import connect, handshake
from rolemaker.errors import ConfigError
from rolemaker.makers import alone
from rolemaker.makers.base import RoleMakerBase
from rolemaker.mpi import lifecycle
from rolemaker.roles.layout import LayoutSpec
from rolemaker.roles.plan import Plan, Role
from rolemaker.runtime import finalize
from rolemaker.runtime.context import Context

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm
    from typing_extensions import Unpack

    from rolemaker.makers.options import BaseOptions


class MPIRoleMaker(RoleMakerBase):
    """Any layout over an MPI communicator, by default the world. Connects when it generates.

    A process that no launcher started is one worker, whatever the layout.
    """

    _connects_when_generated = _has_mpis_ranks = True

    def __init__(
        self,
        layout: LayoutSpec = None,
        comm: "Intracomm | None" = None,
        **options: "Unpack[BaseOptions]",
    ) -> None:
        super().__init__(**options)
        self._layout = layout
        self._given_comm = comm

    def assign(self) -> tuple[Plan, int]:
        self._check_not_closed()
        self._given_comm = vars(self).get("_comm", self._given_comm)  # Paddle's field for it
        context = self._context = self._context or self._context_over_comm()
        try:
            if context.size == 1 and self._given_comm is None and not connect.has_mpi_world():
                self._unused_layout = alone.accept(self._layout)
                return Plan([Role.WORKER]), 0
            return handshake.plan_from_layout(context, self._layout), context.rank
        except BaseException:
            self.close()
            raise

    def _context_over_comm(self) -> Context:
        comm = self._given_comm
        if comm is None and lifecycle.belongs_to_parent():
            return Context(self._settings)
        if comm is None and not connect.has_mpi_world():
            connect.refuse_other_launchers()
        world = lifecycle.start(self._settings.join_timeout)
        from mpi4py import MPI

        if comm is None:
            comm = world
        elif not isinstance(comm, MPI.Comm) or not comm or comm.is_inter:
            raise ConfigError(f"comm is {comm!r}. Pass an mpi4py intracommunicator, or None.")
        if comm == world:
            connect.check_world(world)
        return finalize.open_context(self._settings, comm, comm.rank)


class MPISymmetricRoleMaker(MPIRoleMaker):
    """Even ranks are servers and odd ranks workers, each with index ``rank // 2``."""

    _proc_per_node, _pserver_rand_port = 2, 0  # as Paddle has them

    def __init__(self, comm: "Intracomm | None" = None, **options: "Unpack[BaseOptions]") -> None:
        super().__init__("symmetric", comm, **options)


MPISymetricRoleMaker = MPISymmetricRoleMaker  # Paddle's first spelling
