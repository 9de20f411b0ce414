"""A dataset that samples entire batches, each determined by the seed and the batch's first index."""

from collections.abc import Callable

import numpy as np
import torch
from torch.utils.data import Dataset
from transformers import TrainingArguments

from rce_hf.training.arguments import count_examples_per_step, get_data_seed

Batch = dict[str, np.ndarray]


class SampledBatchDataset(Dataset[Batch]):
    """A dataset that samples a batch when it is requested. Use it with the collator `convert_to_tensors`.

    Args:
        sample_batch: Returns a batch for a random generator and the indices of the batch's examples.
        args: Provides the seed and the default `length`.
        length: The number of examples. By default, as many as the run consumes in `args.max_steps` steps.
    """

    def __init__(
        self,
        sample_batch: Callable[[np.random.Generator, range], Batch],
        args: TrainingArguments,
        length: int | None = None,
    ) -> None:
        self.sample_batch = sample_batch
        self.length = length or args.max_steps * count_examples_per_step(args)
        self.seed = get_data_seed(args)

    def __len__(self) -> int:
        return self.length

    def __getitems__(self, indices: list[int]) -> Batch:
        start = indices[0]
        generator = np.random.default_rng([self.seed, start])
        return self.sample_batch(generator, range(start, start + len(indices)))


def convert_to_tensors(batch: Batch) -> dict[str, torch.Tensor]:
    """Collate a batch of `SampledBatchDataset`.

    Args:
        batch: Arrays by input name.

    Returns:
        Tensors of the same shapes, which share memory with the arrays.
    """
    return {name: torch.from_numpy(values) for name, values in batch.items()}


def sample_indices(generator: np.random.Generator, cumulative_weights: np.ndarray, count: int) -> np.ndarray:
    """Sample indices in proportion to their weights. `Generator.choice` would sum the weights on every call.

    Args:
        generator: The random generator.
        cumulative_weights: The cumulative sum of the weights, of shape (item_count,). It need not be normalized.
        count: The number of indices to sample, with replacement.

    Returns:
        Indices of shape (count,).
    """
    return cumulative_weights.searchsorted(generator.random(count) * cumulative_weights[-1], "right")
