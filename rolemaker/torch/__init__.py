"""torch on rolemaker: ``torch.distributed`` on any group, and models on the parameter server.

Importing this imports torch.
"""

from rolemaker.torch.bootstrap import init_process_group
from rolemaker.torch.embedding import Embedding, EmbeddingBag
from rolemaker.torch.model_tables import tables
from rolemaker.torch.server_optimizer import ServerOptimizer

__all__ = ["Embedding", "EmbeddingBag", "ServerOptimizer", "init_process_group", "tables"]
