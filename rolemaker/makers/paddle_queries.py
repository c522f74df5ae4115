"""The queries that have Paddle's names. As there, they answer from the fields."""

from rolemaker.errors import ConfigError
from rolemaker.makers.paddle_fields import LISTS, PaddleFields
from rolemaker.roles.plan import Role


class PaddleQueries(PaddleFields):
    @property
    def role(self) -> str:
        """This process's role, such as "worker"."""
        return super().role if self._has_assign or self._assignment else self._stated_role()

    @property
    def role_rank(self) -> int:
        """This process's index within its role."""
        return super().role_rank if self._has_assign or self._assignment else self.role_id()

    def is_worker(self) -> bool:
        """Whether this process is a worker."""
        return self._role_in_fields() == Role.WORKER

    def is_server(self) -> bool:
        """Whether this process is a server."""
        return self._role_in_fields() == Role.SERVER

    def is_xpu(self) -> bool:
        """Whether this process is an XPU (Paddle's heterogeneous worker)."""
        return self._role_in_fields() == Role.XPU

    def worker_index(self) -> int:
        """This process's index within its role, whichever that is, as in Paddle."""
        self._fill_fields()
        index: int = self._current_id
        return index

    server_index = worker_index

    def role_id(self) -> int:
        """``worker_index()`` on a worker, and otherwise ``server_index()``."""
        index: int = self._answer_to(
            "worker_index" if self._answer_to("is_worker") else "server_index"
        )
        return index

    def is_first_worker(self) -> bool:
        """Whether this process is worker 0."""
        return bool(self._answer_to("is_worker") and self._answer_to("worker_index") == 0)

    def is_first_xpu(self) -> bool:
        """Whether this process is XPU 0."""
        return self.is_xpu() and self.role_id() == 0

    def worker_num(self) -> int:
        """The number of workers."""
        self._fill_fields()
        count: int = self._trainers_num or len(self._answer_to("get_trainer_endpoints"))
        if not count and self._trainers_num is None:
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
        """The workers' endpoints. Those that no input states are chosen when connecting."""
        return self._endpoints_of(Role.WORKER)

    def get_pserver_endpoints(self) -> list[str]:
        """The servers' endpoints. Those that no input states are chosen when connecting."""
        return self._endpoints_of(Role.SERVER)

    def _count_of_role(self, role: str) -> int:
        listed = self._endpoints_of(role)
        known = (
            None
            if LISTS[role] in self._stated_fields()
            else self._assignment or self._assigned_plan
        )
        return len(known[0].ranks(role) if known else listed)

    def _endpoints_of(self, role: str) -> list[str]:
        self._fill_fields()
        listed: list[str] = getattr(self, LISTS[role])
        return listed

    def to_string(self) -> str:
        """This process's role and index, and the job's endpoints, on one line."""
        return (
            f"role: {self._role_in_fields()}, current_id: {self._current_id}, worker_endpoints: "
            f"{self._worker_endpoints}, server_endpoints: {self._server_endpoints}"
        )
