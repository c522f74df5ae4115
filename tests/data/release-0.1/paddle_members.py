"""Uses each of Paddle's underscored members, on 2 workers, a server and an XPU. Prints JSON."""

import json
import os

import numpy as np
from mpi4py import MPI

import rolemaker

rank = MPI.COMM_WORLD.rank
os.environ.update(
    TRAINING_ROLE=["TRAINER", "TRAINER", "PSERVER", "XPU"][rank],
    PADDLE_TRAINER_ID=str(rank % 2 if rank < 2 else 0),
    PADDLE_TRAINER_ENDPOINTS="127.0.0.1:1,127.0.0.1:2",
    PADDLE_PSERVERS_IP_PORT_LIST="127.0.0.2:3",
    PADDLE_XPU_ENDPOINTS="127.0.0.2:4",
    PADDLE_NEXT_HETER_TRAINER_IP_PORT_LIST="127.0.0.2:4",
    PADDLE_PREVIOUS_HETER_TRAINER_IP_PORT_LIST="127.0.0.1:1",
    PADDLE_LOCAL_DEVICE_IDS="0",
    PADDLE_WORLD_DEVICE_IDS="0,1",
)
FIELDS = """
    _role_is_generated _role _current_id _rank _size _ip _node_type _is_collective
    _worker_endpoints _server_endpoints _xpu_endpoints _is_heter_parameter_server_mode
"""
METHODS = """
    _generate_role _check_role_generation _is_worker _is_server _is_heter_worker _is_first_worker
    _is_coordinator _is_non_distributed _role_id _worker_index _server_index _worker_num
    _server_num _get_rank _get_size _get_local_rank _get_ips _get_node_num _get_local_device_ids
    _get_world_device_ids _get_trainer_endpoint _get_trainer_endpoints _get_pserver_endpoints
    _get_heter_worker_endpoint _get_heter_worker_endpoints _get_coordinator_endpoints
    _get_next_trainers _get_previous_trainers _barrier _barrier_all _barrier_worker
    _barrier_server _barrier_xpu _barrier_heter
"""

maker = rolemaker.PaddleCloudRoleMaker()
answers = {name: getattr(maker, name) for name in FIELDS.split()}
answers |= {name: getattr(maker, name)() for name in METHODS.split()}
output = np.zeros(1)
maker._barrier(comm_world="all")
maker._all_reduce(input=np.array([rank + 0.5]), output=output, mode="max")
answers |= {
    "_all_reduce": [output[0], int(maker._all_reduce(rank, "sum", "all"))],
    "_all_gather": maker._all_gather(obj=rank, comm_world="all"),
    "_worker_gather": maker._worker_gather(obj=rank),
    "_node_type_comm": maker._node_type_comm.allreduce(rank),
    "_comm": maker._comm.size,
    "_all_comm": maker._all_comm.size,
    "_proc_per_node": rolemaker.MPISymmetricRoleMaker._proc_per_node,
    "_finalize": maker._finalize(),
}
everyone = MPI.COMM_WORLD.gather(answers)
if rank == 0:
    rows = (f'"{name}": {json.dumps([each[name] for each in everyone])}' for name in answers)
    print("{\n " + ",\n ".join(rows) + "\n}")
