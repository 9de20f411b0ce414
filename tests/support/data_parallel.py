"""`nn.DataParallel` on the CPU: torch's own replication and the same chunking, with the replicas run in turn."""

import sys

import pytest
import torch
from torch.nn.parallel import replicate


def replicate_on_cpu(module, replica_count):
    def broadcast(tensors, devices, detach=False):
        return [[tensor.detach() if detach else tensor.clone() for tensor in tensors] for _ in devices]

    replication_module = sys.modules[replicate.__module__]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replication_module, "_broadcast_coalesced_reshape", broadcast)
        return replicate(module, list(range(replica_count)), detach=not torch.is_grad_enabled())


def run_replicas(module, batch, replica_count=2):
    """Return the output of each replica."""
    chunks = zip(*(values.chunk(replica_count) for values in batch.values()), strict=False)
    replicas = zip(replicate_on_cpu(module, replica_count), chunks, strict=False)
    return [replica(**dict(zip(batch, chunk, strict=True))) for replica, chunk in replicas]
