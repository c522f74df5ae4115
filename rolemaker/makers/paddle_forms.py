"""The calls and underscored members that scripts written for Paddle's role makers use."""

import re
import sys
import warnings
from typing import Any

import numpy as np

from rolemaker._util.keywords import also_named
from rolemaker._util.text import split_list
from rolemaker.cluster.paddle import training_role
from rolemaker.collectives.group import Group
from rolemaker.collectives.ops import ReduceOp
from rolemaker.errors import ConfigError
from rolemaker.makers.maker import RoleMaker
from rolemaker.makers.paddle_fields import Field
from rolemaker.makers.paddle_queries import PaddleQueries, is_called_from
from rolemaker.roles.endpoint import Endpoint
from rolemaker.roles.plan import Role
from rolemaker.settings import count, variable


class MockBarrier:
    """The collectives of a process that acts as if it were alone."""

    def barrier(self) -> None:
        """Return at once."""

    def barrier_all(self) -> None:
        """Return at once."""

    def all_reduce(self, obj: Any) -> Any:
        """Return ``obj``."""
        return obj

    def all_gather(self, obj: Any) -> list[Any]:
        """Return ``[obj]``."""
        return [obj]


def _alias(name: str) -> Any:
    """A method that calls the one named, so that it follows a subclass's override."""

    def method(self: object) -> Any:
        return getattr(PaddleForms, name)(self) if is_called_from(name) else getattr(self, name)()

    method.__doc__ = f"Paddle's name for ``{name}()``."
    return method


def _field_of(method: str) -> Any:
    return Field(lambda self: getattr(self, method)())


def _getter_of(field: str) -> Any:
    return lambda self: getattr(self, field)


def _numbers_in(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", variable(name) or "")))


class PaddleForms(PaddleQueries):
    """The part of ``RoleMakerBase`` that exists for Paddle's callers."""

    def for_fleet(self) -> Any:
        """This role maker as an object that Paddle's ``fleet.init`` accepts. Imports Paddle."""
        from rolemaker.makers.paddle_fleet import view_of

        return view_of(self)

    # Collectives. A subclass's public methods often call the underscored ones, so the underscored
    # ones never call the public ones.

    def barrier_all(self) -> None:
        """A barrier of all processes."""
        self._paddles_group("all").barrier()

    _barrier_all = barrier_all
    all_gather = also_named(input="x")(RoleMaker.all_gather)

    def barrier_worker(self) -> None:
        """A barrier of the workers. On another role it warns and returns."""
        if workers := self._if_member(Role.WORKER, warn_of="barrier_worker"):
            workers.barrier()

    def all_reduce_worker(self, input: Any, output: Any, mode: ReduceOp = "sum") -> None:
        """Reduce over the workers into ``output``. On another role it warns and returns."""
        if self._if_member(Role.WORKER, warn_of="all_reduce_worker"):
            self._all_reduce(input, output, mode)

    def _if_member(self, *roles: str, warn_of: str = "") -> Group | None:
        """The group of ``roles``, or None if this process is not in it."""
        self.connect()  # the members cannot connect without this process
        if self._answer_to("is_worker") != (self.role == Role.WORKER):
            warnings.warn(
                f"is_worker() disagrees with the groups, in which this is {self.role} "
                f"{self.role_rank}. To change them, set _role in generate_role().",
                stacklevel=3,
            )
        if self.role in roles:
            return self._paddles_group(*roles)
        if warn_of:
            warnings.warn(f"{warn_of} does nothing on {self.role} {self.role_rank}", stacklevel=3)
        return None

    def _paddles_group(self, *roles: str) -> Group:
        """The group of ``roles``. Raises if a subclass has put a communicator of another size in
        the matching field, since Paddle would have used that communicator."""
        group = self.group(*roles)
        fields: dict[object, str] = {("all",): "_comm", (self.role,): "_node_type_comm"}
        field = fields.get(roles, "_heter_comm")
        size = getattr(vars(self).get(field), "size", group.size)
        if size != group.size:
            raise ConfigError(
                f"{field} was set to a communicator of {size}, but the group {group.name!r} has "
                f"{group.size} members. Call that communicator itself or, for a job on a part of "
                "MPI's world, pass comm= to MPIRoleMaker."
            )
        return group

    def _barrier_among(self, *roles: str) -> None:
        if group := self._if_member(*roles):
            group.barrier()

    def _barrier_worker(self) -> None:
        self._barrier_among(Role.WORKER)

    def _barrier_server(self) -> None:
        self._barrier_among(Role.SERVER)

    def _barrier_xpu(self) -> None:
        self._barrier_among(Role.XPU)

    def _barrier_heter(self) -> None:
        self._barrier_among(Role.WORKER, Role.XPU)

    def _barrier(self, comm_world: str = "worker") -> None:
        if comm_world == "all":
            PaddleForms.barrier_all(self)
        else:
            self._barrier_among(comm_world)

    @also_named(input="obj")
    def _all_gather(self, obj: Any, comm_world: str = "all") -> Any:
        return self._paddles_group(comm_world).all_gather(obj)

    def _worker_gather(self, obj: Any) -> Any:
        workers = self._if_member(Role.WORKER)
        return workers and workers.all_gather(obj)

    def _all_reduce(
        self, input: Any, output: Any = None, mode: ReduceOp = "sum", comm_world: str = "worker"
    ) -> Any:
        """Takes both of Paddle's signatures: ``(input, output, mode)`` reduces within the caller's
        role, and the newer ``(input, mode, comm_world)`` returns the result."""
        if isinstance(output, str):
            output, mode, comm_world = None, output, comm_world if mode == "sum" else mode
        if output is None:
            return self._paddles_group(comm_world).all_reduce(input, mode)
        _reduce_into(self._paddles_group(self.role), input, output, mode)
        return None

    # Communicators. Reading one connects.

    _node_type_comm = Field(lambda self: self.group(self.role).comm)
    _comm = _all_comm = Field(lambda self: self.world.comm)
    _heter_comm = Field(lambda self: self.group(Role.WORKER, Role.XPU).comm)
    MPI = Field(
        lambda self: self.world.comm and sys.modules["mpi4py.MPI"],
        "The module ``mpi4py.MPI``, for the ops of ``_node_type_comm``. Connects first.",
    )

    # The job and its hosts

    def _check_role_generation(self) -> bool:
        self._fill_fields()
        return True

    def _get_rank(self) -> int:
        return self.rank

    def _get_size(self) -> int:
        return self.size

    def _get_ips(self) -> list[str]:
        return [Endpoint.parse(text).host for text in self.plan.endpoints if text]

    def _is_coordinator(self) -> bool:
        return self._role_in_fields() == Role.COORDINATOR

    def _get_coordinator_endpoints(self) -> list[str]:
        return self._endpoints_of(Role.COORDINATOR)

    def _get_local_rank(self) -> int:
        stated = count("PADDLE_RANK_IN_NODE")
        return self.local_rank if stated is None else stated

    def _get_node_num(self) -> int:
        return max(1, len(set(self._get_ips())))

    _rank, _size = _field_of("_get_rank"), _field_of("_get_size")
    _ip, _ips = _field_of("get_local_ip"), _field_of("_get_ips")
    _local_rank, _nodes_num = _field_of("_get_local_rank"), _field_of("_get_node_num")
    _cur_endpoint = _current_endpoint = _field_of("get_local_endpoint")
    _training_role = Field(lambda self: training_role(self.role))
    _non_distributed = Field(lambda self: self.size == 1)
    _with_coordinator = Field(lambda self: bool(self._get_coordinator_endpoints()))
    _local_device_ids = Field(lambda _: variable("PADDLE_LOCAL_DEVICE_IDS"))
    _world_device_ids = Field(lambda _: variable("PADDLE_WORLD_DEVICE_IDS"))
    _is_non_distributed = _getter_of("_non_distributed")
    _get_local_device_ids = _getter_of("_local_device_ids")
    _get_world_device_ids = _getter_of("_world_device_ids")

    # Heterogeneous pipelines

    def get_heter_worker_endpoints(self) -> list[str]:
        """The XPUs' endpoints."""
        return self._endpoints_of(Role.XPU)

    def get_next_trainers(self) -> list[str]:
        """The endpoints of the next stage of a heterogeneous pipeline."""
        return split_list(variable("PADDLE_NEXT_HETER_TRAINER_IP_PORT_LIST") or "")

    def get_previous_trainers(self) -> list[str]:
        """The endpoints of the previous stage of a heterogeneous pipeline."""
        return split_list(variable("PADDLE_PREVIOUS_HETER_TRAINER_IP_PORT_LIST") or "")

    def _heter_device_type(self) -> str:
        return (self.is_xpu() and variable("HETER_DEVICE_TYPE")) or "cpu"

    def _heter_device(self) -> str:
        kind = self._heter_device_type()
        return kind if kind == "cpu" else f"{kind}:{variable(f'FLAGS_selected_{kind}s') or 0}"

    _is_heter_parameter_server_mode = Field(lambda self: self.xpu_num() > 0)
    _heter_trainers_num = _field_of("xpu_num")
    _heter_trainer_endpoints = _field_of("get_heter_worker_endpoints")
    _next_heter_trainer_endpoints = _field_of("get_next_trainers")
    _previous_heter_trainer_endpoints = _field_of("get_previous_trainers")
    _heter_trainer_device = _field_of("_heter_device")
    _heter_trainer_device_type = _field_of("_heter_device_type")
    _stage_id = Field(lambda _: count("STAGE_ID") or 1)
    _stage_num = Field(lambda _: count("STAGE_NUM") or 1)
    _stage_trainers = Field(lambda _: _numbers_in("PADDLE_STAGE_TRAINERS_NUM") or [])
    _get_stage_id, _get_num_stage = _getter_of("_stage_id"), _getter_of("_stage_num")
    _get_stage_trainers = _getter_of("_stage_trainers")

    # Other spellings

    _node_num = _alias("_get_node_num")
    _heter_worker_num = _alias("xpu_num")
    get_trainer_endpoint = _get_trainer_endpoint = _alias("get_local_endpoint")
    get_heter_worker_endpoint = _get_heter_worker_endpoint = _alias("get_local_endpoint")
    _get_heter_worker_endpoints = _alias("get_heter_worker_endpoints")
    _get_trainer_endpoints = _alias("get_trainer_endpoints")
    _get_pserver_endpoints = _alias("get_pserver_endpoints")
    _get_next_trainers = _alias("get_next_trainers")
    _get_previous_trainers = _alias("get_previous_trainers")
    _generate_role = _alias("generate_role")
    _finalize = _alias("close")
    _is_worker = _alias("is_worker")
    _is_server = _alias("is_server")
    _is_heter_worker = _alias("is_xpu")
    _is_first_worker = _alias("is_first_worker")
    _role_id = _alias("role_id")
    _worker_index = _alias("worker_index")
    _server_index = _alias("server_index")
    _worker_num = _alias("worker_num")
    _server_num = _alias("server_num")


def _reduce_into(group: Group, input: Any, output: Any, mode: ReduceOp) -> None:
    if isinstance(output, list):
        output[:] = np.atleast_1d(group.all_reduce(input, mode)).tolist()
        return
    if isinstance(output, np.ndarray) and np.size(input) == output.size:
        input = np.reshape(input, output.shape)  # MPI's buffers have no shape
    group.all_reduce(input, mode, out=output)
