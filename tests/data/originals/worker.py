"""A child of torchrun. It fails until there have been FAILURES restarts."""

import os
import sys

from report import case

NAMES = (
    "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE ROLE_NAME ROLE_RANK"
)
NAMES += (
    " ROLE_WORLD_SIZE TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS CUDA_VISIBLE_DEVICES"
)
rank, restarts = os.environ["RANK"], int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if restarts < int(os.environ.get("FAILURES", 0)):
    sys.exit(3)
case(rank, lambda: [{name: os.environ.get(name) for name in NAMES.split()}, sys.argv[1:]])
for descriptor, name in enumerate(("out", "err"), start=1):
    os.write(descriptor, f"{name} of {rank}: a,b\n{name} of {rank}: c\n".encode())
