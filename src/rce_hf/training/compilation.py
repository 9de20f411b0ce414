"""Support for `--torch_compile`."""

from collections.abc import Mapping

import torch

# These have a capacity where the other tensors of a batch have the batch axis.
_CAPACITY_KEYS = ("unique_char_ids", "target_indices", "symbol_ids")


def mark_dynamic_axes(batch: Mapping[str, torch.Tensor]) -> None:
    """Declare the axes that vary between batches, so that one compilation serves them all.

    Args:
        batch: Tensors on the model's device, of shape (batch_size, length, ...), (batch_size,) or (capacity, ...).
    """
    for key, tensor in batch.items():
        if key in _CAPACITY_KEYS:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        elif tensor.dim() > 1:
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
