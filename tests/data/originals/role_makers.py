"""One process: subclasses, plain fields and queries."""

import os

from paddle.distributed.fleet.base import role_maker as newer
from paddle.incubate.distributed.fleet import role_maker
from report import case

Role = role_maker.Role
WORKERS, SERVERS = ["127.0.0.1:7001", "127.0.0.1:7002"], ["127.0.0.1:7100", "127.0.0.1:7101"]
PS = {
    "TRAINING_ROLE": "TRAINER",
    "PADDLE_TRAINER_ID": "1",
    "PADDLE_TRAINERS_NUM": "2",
    "PADDLE_PSERVERS_IP_PORT_LIST": ",".join(SERVERS),
}
SERVER = PS | {"TRAINING_ROLE": "PSERVER", "POD_IP": "127.0.0.1", "PADDLE_PORT": "7101"}
NO_ID = {"PADDLE_TRAINER_ENDPOINTS": ",".join(WORKERS)}
COLLECTIVE = NO_ID | {"PADDLE_TRAINER_ID": "1", "PADDLE_CURRENT_ENDPOINT": WORKERS[1]}
QUERIES = "is_worker is_server is_first_worker worker_num worker_index server_index role_id"
QUERIES += " get_trainer_endpoints get_pserver_endpoints"


def made(maker):
    maker.generate_role()
    return maker


def answers(maker, names=QUERIES):
    values = {name: getattr(maker, name) for name in names.split()}
    return {name: value() if callable(value) else value for name, value in values.items()}


class Documented(role_maker.RoleMakerBase):
    def __init__(self, role):
        super().__init__()
        self._wanted, self.calls = role, 0

    def generate_role(self):
        if not self._role_is_generated:
            self.calls += 1
            self.before = [self._role, self._current_id, list(self._worker_endpoints)]
            for endpoint in WORKERS:
                self._worker_endpoints.append(endpoint)
            self._server_endpoints = SERVERS
            self._role, self._current_id = self._wanted, 1
            self._role_is_generated = True

    def is_worker(self):
        if not self._role_is_generated:
            self.generate_role()
        return self._role == Role.WORKER

    def is_server(self):
        return self._role == Role.SERVER

    def is_first_worker(self):
        return self.is_worker() and self._current_id == 0

    def worker_index(self):
        return self._current_id

    server_index = worker_index

    def worker_num(self):
        return len(self._worker_endpoints)


class StatedInInit(Documented):
    def __init__(self):  # with no call of its base's
        self._role, self._current_id, self._worker_num = Role.WORKER, 0, 3
        self._worker_endpoints, self._server_endpoints = [], SERVERS
        self.generate_role()

    def generate_role(self):
        self._role_is_generated = True

    def worker_num(self):
        return self._worker_num


class Shifted(role_maker.PaddleCloudRoleMaker):
    def generate_role(self):
        if not self._role_is_generated:
            super().generate_role()
            self._current_id -= 1
            self._server_endpoints.append("127.0.0.1:7102")


class FromOwnVariables(role_maker.PaddleCloudRoleMaker):
    def generate_role(self):
        self._role, self._current_id = Role.SERVER, int(os.environ["MY_ID"])
        self._server_endpoints, self._trainers_num = SERVERS, 5
        self._role_is_generated = True


class WithDefaults(role_maker.PaddleCloudRoleMaker):
    def __init__(self):
        super().__init__()
        self._current_id, self._trainers_num = 0, 1
        self._worker_endpoints.extend(WORKERS)


class Next(role_maker.UserDefinedRoleMaker):
    def generate_role(self):
        self._current_id += 1
        self._worker_num = 8


class Newer(newer.RoleMakerBase):
    def _generate_role(self):
        self._role, self._current_id, self._worker_endpoints = newer.Role.WORKER, 1, WORKERS

    def _is_worker(self):
        return self._role == newer.Role.WORKER


class Neither(role_maker.RoleMakerBase):
    pass


def replaced_list():
    maker = made(role_maker.PaddleCloudRoleMaker())
    maker._worker_endpoints = WORKERS
    maker._server_endpoints.append("127.0.0.1:7102")
    return answers(maker)


def own_rank():
    maker = Documented(Role.WORKER)
    maker.rank = 3
    return maker.rank


def new_made(maker):
    maker._generate_role()
    return maker


def cloud(names=QUERIES, is_collective=False):
    return lambda: answers(made(role_maker.PaddleCloudRoleMaker(is_collective)), names)


def new_cloud(names, is_collective=False):
    return lambda: answers(new_made(newer.PaddleCloudRoleMaker(is_collective)), names)


OWN = QUERIES + " calls before"
case("documented worker", lambda: answers(made(made(Documented(Role.WORKER))), OWN))
case("documented server, generated on demand", lambda: answers(Documented(Role.SERVER), OWN))
case("not generated", lambda: answers(Documented(Role.WORKER), "_role_is_generated calls"))
case("stated in __init__", lambda: answers(StatedInInit()))
case("changed after super", lambda: answers(Shifted()), **PS)
case("from own variables", lambda: answers(FromOwnVariables()), MY_ID="1")
case("newer subclass", lambda: answers(new_made(Newer()), "_is_worker _get_trainer_endpoints"))
case("defaults in __init__", lambda: answers(made(WithDefaults())), **PS)
case("fields from the arguments", lambda: answers(made(Next(1, Role.WORKER, 3, SERVERS))))
case("replaced list", replaced_list, **PS)
case("ps worker", cloud(QUERIES + " _trainers_num _current_id _server_endpoints"), **PS)
case("ps server", cloud(), **SERVER)
FIELDS = "worker_index worker_num _trainers_num _current_endpoint _training_role _worker_endpoints"
case("collective", cloud(FIELDS, True), **COLLECTIVE)
case("collective, no id", cloud("worker_index worker_num", True), **NO_ID)
case("collective, servers left over", cloud(FIELDS, True), **COLLECTIVE | PS)
case("user-defined", lambda: answers(role_maker.UserDefinedRoleMaker(1, Role.SERVER, 3, SERVERS)))
for arguments in [(0, Role.SERVER, 0, SERVERS), (0, Role.WORKER, 1), (2, Role.SERVER, 1, SERVERS)]:
    case(f"user-defined {arguments[::2]}", lambda a=arguments: role_maker.UserDefinedRoleMaker(*a))
GENERAL = "_hdfs_name _hdfs_ugi _hdfs_path _init_timeout_seconds _run_timeout_seconds _use_metric"
GENERAL += " _use_ps_gpu _http_ip_port _http_server _prefix _role_is_generated"
case("general", lambda: answers(role_maker.GeneralRoleMaker(path="/a/"), GENERAL), SYS_JOB_ID="7")
NEWER = "_node_num _nodes_num _cur_endpoint _is_non_distributed _is_worker _is_first_worker"
case("newer collective", new_cloud(NEWER, True), **COLLECTIVE)
HETER = "_heter_worker_num _get_stage_id _get_num_stage _get_stage_trainers _heter_device"
HETER += " _heter_device_type _get_previous_trainers _is_heter_worker _with_coordinator"
STAGE = {
    "TRAINING_ROLE": "HETER_TRAINER",
    "PADDLE_PORT": "7200",
    "PADDLE_ALL_HETER_TRAINER_IP_PORT_LIST": "127.0.0.1:7200",
    "PADDLE_PREVIOUS_HETER_TRAINER_IP_PORT_LIST": WORKERS[0],
    "PADDLE_STAGE_TRAINERS_NUM": "[2, 1]",
}
STAGE |= {"STAGE_ID": "2", "STAGE_NUM": "2", "HETER_DEVICE_TYPE": "gpu"}
case("newer heter", new_cloud(HETER), **SERVER | STAGE)

case("neither", lambda: Neither().get_trainer_endpoints())
case("own rank", own_rank)
case("role number", lambda: Role.WORKER)
case("collective role", cloud("is_worker", True), **COLLECTIVE)
case("local rank", new_cloud("_get_local_rank", True), **COLLECTIVE, PADDLE_RANK_IN_NODE="1")
case("count against list", cloud("worker_num"), **PS, PADDLE_TRAINER_ENDPOINTS=WORKERS[0])
case("shared endpoint", cloud("worker_num"), **PS, PADDLE_TRAINER_ENDPOINTS=",".join(SERVERS))
case("no server list", cloud("worker_num"), **COLLECTIVE, TRAINING_ROLE="TRAINER")
case("unlisted server", cloud("server_index"), **SERVER | {"PADDLE_PORT": "7555"})
