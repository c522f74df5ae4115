"""What a child of the rpc mode is told."""

import os

from report import case

NAMES = ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_LOG_DIR")
NAMES += ("PADDLE_MASTER_ENDPOINT", "PADDLE_WORKER_ENDPOINT", "PADDLE_TRAINER_ENDPOINTS")
case(os.environ["PADDLE_TRAINER_ID"], lambda: {name: os.environ.get(name) for name in NAMES})
