"""A role maker as Paddle's ``fleet.init`` wants it. The only module that imports Paddle."""

from typing import Any

import numpy as np
import paddle
from paddle.distributed.fleet.base.role_maker import RoleMakerBase as FleetBase
from paddle.incubate.distributed.fleet import role_maker as incubate

from rolemaker.bootstrap import connect
from rolemaker.settings import variable


def view_of(maker: Any) -> object:
    """An instance of Paddle's base classes that shares all its state with ``maker``."""
    if isinstance(maker, FleetBase) and isinstance(maker, incubate.RoleMakerBase):
        return maker
    kind: Any = type(maker)
    # Paddle's older fleet API treats these two classes specially, so derive from them too.
    names = {"MPISymmetricRoleMaker", "HeterRoleMaker"} & {each.__name__ for each in kind.__mro__}
    older: Any = getattr(incubate, min(names, default="RoleMakerBase"))

    class ForFleet(kind, FleetBase, older):  # type: ignore[misc]
        def generate_role(self) -> None:
            maker._fill_fields()
            # A server may make no further call, yet the workers cannot connect without it.
            if connect.has_mpi_world() or variable("PADDLE_WITH_GLOO") in ("1", "2"):
                maker.connect()

        def _generate_role(self) -> None:
            self.generate_role()
            if self._is_collective and paddle.in_dynamic_mode():
                maker.connect()  # before Paddle takes the port at which the processes meet

        # Plan from the maker itself, so that the overrides below do not change the plan.
        _generated = staticmethod(maker._generated)

        def _all_reduce(self, *arguments: Any, **keywords: Any) -> Any:
            result = super()._all_reduce(*arguments, **keywords)
            return None if result is None else np.asarray(result)

        def _get_local_rank(self) -> str:
            return str(super()._get_local_rank())

        def _worker_index(self) -> Any:
            """Fleet numbers heter workers on from the last trainer."""
            return super()._worker_index() + (self.worker_num() if self.is_xpu() else 0)

        def _server_index(self) -> Any:
            return self._worker_index() if self.is_xpu() else super()._server_index()

    view: object = object.__new__(ForFleet)
    view.__dict__ = vars(maker)
    return view
