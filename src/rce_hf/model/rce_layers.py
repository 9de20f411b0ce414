"""Layers and tensor operations that the embedding, the heads and the spelling corrector share."""

import math
import random
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .rce_alphabet import PAD, TYPOGRAPHIC_IDS
from .rce_cpu_backend import is_exporting

IGNORE_INDEX = -100
# The logit of an excluded class. It is finite, so that half precision and label smoothing stay finite too.
MASKED_LOGIT = -1e4

_CACHEABLE_PACKAGES = (nn.Linear.__module__.rpartition(".")[0], __name__.rpartition(".")[0])
_Module = TypeVar("_Module", bound=nn.Module)


class ScaledEmbedding(nn.Embedding):
    """An embedding with small weights and outputs of unit variance, so it can share the matrices' learning rate."""

    def reset_parameters(self) -> None:
        initialize_normal(self.weight, self.embedding_dim**-0.5)

    def forward(self, ids: Tensor) -> Tensor:
        """Look up and scale rows.

        Args:
            ids: Integers of any shape.

        Returns:
            Shape (*ids.shape, embedding_dim).
        """
        return gather_rows(self.weight, ids) * self.embedding_dim**0.5


def declare_lookup_table(module: _Module) -> _Module:
    """Tell the optimizer that a module's weight has a row for each class, as that of `nn.Embedding` has.

    Args:
        module: The module, which then gets neither weight decay nor Muon updates.

    Returns:
        `module`.
    """
    module.is_lookup_table = True  # type: ignore[assignment]
    return module


def build_output_layer(input_size: int, class_counts: Tensor) -> nn.Linear:
    """Build a classifier whose bias is the log-prior. Otherwise its inputs collapse to one direction to encode it.

    Args:
        input_size: The size of the input vectors.
        class_counts: The frequency of each class, of shape (class_count,).

    Returns:
        A layer from (..., input_size) to (..., class_count).
    """
    layer = declare_lookup_table(nn.Linear(input_size, len(class_counts)))
    layer.bias.data.copy_((class_counts + 0.5).log().log_softmax(0))
    return layer


def initialize_normal(weight: Tensor, std: float) -> None:
    """Fill a weight from a normal distribution.

    Args:
        weight: The tensor to fill, of any shape.
        std: The standard deviation.
    """
    # Loading builds a model on the meta device, where this call is slow and has no effect.
    if not weight.is_meta:
        nn.init.normal_(weight, std=std)


def gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    """Compute `table[indices]`, with a backward pass that is fast and deterministic on the CPU.

    Args:
        table: Shape (row_count, ...).
        indices: Integers of any shape.

    Returns:
        Shape (*indices.shape, ...).
    """
    if indices.dim() == 1:
        return table.index_select(0, indices)
    return table.index_select(0, indices.flatten()).view(*indices.shape, *table.shape[1:])


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor without waiting for the kernels that a CUDA device has queued.

    Args:
        tensor: A CPU tensor of any shape.
        device: The destination.

    Returns:
        The tensor on `device`.
    """
    return tensor.to(device, non_blocking=device.type == "cuda")


def create_constant(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Create a read-only tensor, which a compiled graph stores and eager mode caches.

    Args:
        values: Numbers, or equally long tuples of them.
        dtype: The type of the tensor.
        device: The device of the tensor.

    Returns:
        A tensor with the shape of `values`.
    """
    if torch.compiler.is_compiling() or is_exporting():
        return torch.tensor(values, dtype=dtype, device=device)
    return _create_cached_constant(values, dtype, device)


@cache
def _create_cached_constant(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    # An inference tensor could not be used in later training.
    with torch.inference_mode(False):
        return copy_to_device(torch.tensor(values, dtype=dtype, device="cpu"), device)


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None = None
) -> Tensor:
    """Compute scaled dot-product attention in at least float32.

    Half precision is five times slower on the CPU. On recent GPUs it uses cuDNN, which plans anew for each shape.

    Args:
        query: Shape (word_count, head_count, query_count, head_size).
        key: Shape (word_count, head_count, slot_count, head_size).
        value: The shape of `key`.
        mask: Which keys to attend to, of shape (word_count, 1, 1, slot_count), or None for all.
        scale: The factor of the scores; by default `head_size**-0.5`.

    Returns:
        The shape and dtype of `query`.
    """
    if query.dtype not in (torch.bfloat16, torch.float16) and not torch.is_autocast_enabled(query.device.type):
        return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    with torch.autocast(query.device.type, enabled=False):
        outputs = functional.scaled_dot_product_attention(query.float(), key.float(), value.float(), mask, scale=scale)
    return outputs.to(query.dtype)


def compute_sinusoids(length: int, size: int, like: Tensor) -> Tensor:
    """Compute the positional encoding of Vaswani et al.

    Args:
        length: The number of positions.
        size: The even size of each vector.
        like: A tensor with the result's dtype and device.

    Returns:
        Shape (length, size).
    """
    exponents = torch.arange(0, size, 2, device=like.device, dtype=torch.float32)
    frequencies = torch.exp(exponents * (-math.log(10_000) / size))
    angles = torch.arange(length, device=like.device, dtype=torch.float32)[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1).to(like.dtype)


def is_letter(char_ids: Tensor) -> Tensor:
    """Find the symbols that identify a word: all but padding, case, apostrophe variants and invisible characters.

    Args:
        char_ids: Any shape.

    Returns:
        A boolean mask of the same shape.
    """
    return (char_ids != PAD) & ((char_ids < TYPOGRAPHIC_IDS.start) | (char_ids >= TYPOGRAPHIC_IDS.stop))


def extract_letters(char_ids: Tensor) -> Tensor:
    """Remove the symbols that `is_letter` rejects, and left-align the others.

    Args:
        char_ids: Shape (word_count, width).

    Returns:
        int64 symbols of the same shape.
    """
    letter_mask = is_letter(char_ids)
    width = char_ids.shape[1]
    # Rejected symbols go to an extra column, which is then dropped.
    columns = torch.where(letter_mask, letter_mask.long().cumsum(1) - 1, width)
    return functional.pad(torch.zeros_like(columns), (0, 1)).scatter(1, columns, char_ids.long())[:, :width]


@cache
def _get_hash_factors(width: int) -> tuple[int, ...]:
    generator = random.Random(0)
    return tuple(generator.getrandbits(63) | 1 for _ in range(width))


def hash_rows(char_ids: Tensor) -> Tensor:
    """Hash each row to 64 bits. Aligned checkpoints store these keys, so the function must not change.

    Args:
        char_ids: Shape (word_count, width).

    Returns:
        int64 keys of shape (word_count,).
    """
    factors = create_constant(_get_hash_factors(char_ids.shape[1]), torch.int64, char_ids.device)
    if char_ids.is_cpu:
        # torch has no fast integer dot product on the CPU.
        return torch.from_numpy(np.einsum("ij,j->i", char_ids.numpy(), factors.numpy()))
    return (char_ids * factors).sum(1)


def hash_spellings(char_ids: Tensor) -> Tensor:
    """Hash the letters of each word to 64 bits.

    Args:
        char_ids: Shape (word_count, width).

    Returns:
        int64 keys of shape (word_count,).
    """
    return hash_rows(extract_letters(char_ids))


class WeightKeyedCache:
    """Caches one tensor that depends only on the weights of some modules, until those weights change."""

    def __init__(self) -> None:
        self._entry: tuple[list[Any], Tensor] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    @torch.compiler.disable
    def get(self, compute: Callable[[], Tensor], *roots: nn.Module) -> Tensor:
        """Return the cached tensor, or compute it.

        Args:
            compute: Computes the tensor.
            *roots: The modules whose parameters and buffers it depends on.

        Returns:
            The result of `compute`.
        """
        key = _get_cache_key(roots)
        entry = self._entry
        if key is not None and entry is not None and entry[0] == key:
            return entry[1]
        result = compute()
        self._entry = None if key is None else (key, result)
        return result


def is_replica(module: nn.Module) -> bool:
    """Check whether `nn.DataParallel` made a module. A replica has no `parameters()` and gets a slice of each input.

    Args:
        module: Any module.

    Returns:
        True for a replica.
    """
    return getattr(module, "_is_replica", False)


def _get_cache_key(roots: tuple[nn.Module, ...]) -> list[Any] | None:
    """Describe everything that a result depends on. None disables caching, as for adapters and sharded weights."""
    if torch.is_grad_enabled() or is_exporting():
        return None
    modules = [module for root in roots for module in root.modules()]
    tensors = [tensor for root in roots for tensor in (*root.parameters(), *root.buffers())]
    if not all(map(_is_cacheable, modules)):
        return None
    if any(type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta for tensor in tensors):
        return None
    device = tensors[0].device
    versions = [(tensor.data_ptr(), tensor.is_inference() or tensor._version) for tensor in tensors]
    # A write through `.data` does not change the version.
    checksums = [tensor.sum(dtype=torch.float32).to(device) for tensor in tensors if tensor.is_floating_point()]
    autocast_dtype = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return [versions, torch.stack(checksums).tolist(), autocast_dtype]


def _is_cacheable(module: nn.Module) -> bool:
    is_known_class = type(module).__module__.startswith(_CACHEABLE_PACKAGES)
    return is_known_class and not (module.training or module._forward_hooks or is_replica(module))
