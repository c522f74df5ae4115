"""The queries that have Paddle's names. As in Paddle, they answer from fields such as ``_role``."""

import sys

from rolemaker.errors import ConfigError
from rolemaker.makers.paddle_fields import LISTS, PaddleFields, is_ours
from rolemaker.roles.plan import Role


def is_called_from(name: str) -> bool:
    """Whether the calling function was itself called by a method named ``name``.

    A subclass may define ``worker_num`` by calling ``_worker_num``, or the reverse. This check
    keeps the two from calling each other for ever.
    """
    return sys._getframe(2).f_code.co_name == name


class PaddleQueries(PaddleFields):
    @property
    def role(self) -> str:
        """This process's role, such as "worker"."""
        if self._has_assign or self._assignment:
            return super().role
        return self._role_in_fields() or self._stated_role()  # needs no plan of the job

    @property
    def role_rank(self) -> int:
        """This process's index within its role."""
        return super().role_rank if self._has_assign or self._assignment else self.role_id()

    def _has_role(self, role: str) -> bool:
        return (self.role if self._has_own_assign else self._role_in_fields()) == role

    def is_worker(self) -> bool:
        """Whether this process is a worker."""
        return self._has_role(Role.WORKER)

    def is_server(self) -> bool:
        """Whether this process is a server."""
        return self._has_role(Role.SERVER)

    def is_xpu(self) -> bool:
        """Whether this process is an XPU (Paddle's heterogeneous worker)."""
        return self._has_role(Role.XPU)

    def worker_index(self) -> int:
        """This process's index within its role, whichever that is, as in Paddle."""
        index: int = self._field_value("_current_id")
        is_planned = self._assignment and "_current_id" not in self._stated_fields()
        return self.role_rank if is_planned else index

    server_index = worker_index

    def role_id(self) -> int:
        """``worker_index()`` on a worker, and otherwise ``server_index()``."""
        query = "worker_index" if self._answer_to("is_worker") else "server_index"
        if self._has_own_assign or is_called_from(query):
            return PaddleQueries.worker_index(self)
        index: int = self._answer_to(query)
        return index

    def is_first_worker(self) -> bool:
        """Whether this process is worker 0."""
        return bool(self._answer_to("is_worker") and self.role_id() == 0)

    def is_first_xpu(self) -> bool:
        """Whether this process is XPU 0."""
        return self.is_xpu() and self.role_id() == 0

    def worker_num(self) -> int:
        """The number of workers."""
        count: int | None = self._field_value("_trainers_num")
        is_followed = not (self._has_own_assign or is_called_from("_worker_num"))
        if is_followed and not is_ours(getattr(self, "_worker_num")):  # noqa: B009
            count = self._answer_to("worker_num")
        if count is None:
            count = len(self._answer_to("get_trainer_endpoints")) or None
        if count is None:
            raise ConfigError(
                f"{type(self).__name__} does not say how many workers there are. In its "
                "generate_role(), set _worker_endpoints or _trainers_num."
            )
        return count

    def server_num(self) -> int:
        """The number of servers."""
        return self._count_of_role(Role.SERVER)

    def xpu_num(self) -> int:
        """The number of XPUs."""
        return self._count_of_role(Role.XPU)

    def get_trainer_endpoints(self) -> list[str]:
        """The workers' endpoints. Any that were not given are chosen when connecting."""
        return self._endpoints_of(Role.WORKER)

    def get_pserver_endpoints(self) -> list[str]:
        """The servers' endpoints. Any that were not given are chosen when connecting."""
        return self._endpoints_of(Role.SERVER)

    def _count_of_role(self, role: str) -> int:
        listed = self._endpoints_of(role)
        known = None if LISTS[role] in self._stated_fields() else self._known_plan
        return len(known[0].ranks(role) if known else listed)

    def _endpoints_of(self, role: str) -> list[str]:
        listed: list[str] = self._field_value(LISTS[role])
        return listed

    def to_string(self) -> str:
        """This process's role and index, and the job's endpoints, on one line."""
        return (
            f"role: {self._role_in_fields()}, current_id: {self._field_value('_current_id')}, "
            f"worker_endpoints: {self.get_trainer_endpoints()}, "
            f"server_endpoints: {self.get_pserver_endpoints()}"
        )
