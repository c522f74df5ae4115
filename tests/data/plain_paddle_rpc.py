import os

from paddle.distributed import rpc

rpc.init_rpc(f"worker{os.environ['PADDLE_TRAINER_ID']}")
peers = rpc.get_all_worker_infos()
print("RESULT", sum(rpc.rpc_sync(peer.name, abs, (peer.rank + 1,)) for peer in peers))
rpc.shutdown()
