"""Conversion between the sharded tensors of FSDP and full tensors. Other tensors pass through unchanged."""

from torch import Tensor


def gather_shards(tensor: Tensor) -> Tensor:
    """Assemble a tensor from its shards. Every process must call this.

    Args:
        tensor: A sharded or plain tensor of any shape.

    Returns:
        A plain tensor of the same shape.
    """
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def shard_like(full_tensor: Tensor, reference: Tensor) -> Tensor:
    """Shard a tensor that every process holds, without communication.

    Args:
        full_tensor: A plain tensor.
        reference: The tensor whose placement to copy.

    Returns:
        This process's shard, or `full_tensor` if `reference` is plain or has another shape.
    """
    if not hasattr(reference, "placements") or full_tensor.shape != reference.shape:
        return full_tensor
    from torch.distributed.tensor import distribute_tensor

    mesh = reference.device_mesh  # type: ignore[attr-defined]
    return distribute_tensor(full_tensor, mesh, reference.placements, src_data_rank=None)
