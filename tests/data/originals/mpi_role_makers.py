"""Four ranks under mpirun: the symmetric maker, and a subclass with roles of its own."""

import numpy as np
from paddle.incubate.distributed.fleet import role_maker
from report import case


class OneServer(role_maker.MPIRoleMaker):
    def __init__(self):
        super().__init__()
        self.kept = self._comm

    def generate_role(self):
        if not self._role_is_generated:
            self._node_type = int(self._get_rank() != 1)
            self._node_type_comm = self._comm.Split(self._node_type)
            self._current_id = self._node_type_comm.Get_rank()
            self._server_endpoints.append(f"{self._get_ips()[1]}:7000")
            self._role_is_generated = True

    def is_worker(self):
        return self._node_type == 1

    def is_server(self):
        return self._node_type == 0

    def worker_index(self):
        return self._current_id

    server_index = worker_index

    def barrier_all(self):
        self._barrier_all()

    def all_gather(self, input):
        return self._all_gather(input)


class Averaging(role_maker.MPISymmetricRoleMaker):
    def _all_reduce(self, input, output, mode="sum"):
        super()._all_reduce(input, output, mode)
        output /= self.worker_num()

    def worker_num(self):
        return self._worker_num()


def use(maker):
    maker.generate_role()
    rank = maker._get_rank()
    maker.barrier_all()
    return [
        [maker.is_worker(), maker.is_server(), maker.role_id(), maker._node_type],
        [maker._rank, maker._get_size(), len(maker._ips), len(maker.get_pserver_endpoints())],
        [maker.all_gather(input=rank), maker._worker_gather(rank)],
        maker._node_type_comm.allreduce(rank, op=maker.MPI.MAX),
    ]


def reduced(maker):
    own, workers = np.zeros(2), np.zeros(2)
    maker._all_reduce(np.array([rank, 0.5]), own, "max")
    if maker.is_worker():
        maker.all_reduce_worker(np.array([rank, 0.5]), workers)
    maker._barrier_worker(), maker._barrier_server()
    return own, workers, maker.worker_num(), maker._server_num(), maker._proc_per_node


symmetric, own = Averaging(), OneServer()
rank = own.kept.Get_rank()
case(f"symmetric {rank}", lambda: [use(symmetric), reduced(symmetric)])
case(f"subclass {rank}", lambda: [use(own), own.kept.allreduce(1), own._server_endpoints[0][-5:]])
