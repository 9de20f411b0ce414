"""Removes from a batch what the encoders need not compute: duplicate words, padding slots and unused positions.

Duplicates and padding slots are most of the literal character encoder's cost. Deduplication reads the data, so it runs
in a data loader's workers if possible. With static shapes, the unique words are padded to one of a few capacities,
which alone determines their buckets. No other shape then depends on data.

Backbones number positions from the first column and pool there, so they must not see left padding. Nor must they see
merged positions: those that an aligned model leaves unused when it replaces a word by fewer pieces.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers.utils import ModelOutput

from .rce_alphabet import BEG, PAD
from .rce_cpu_backend import is_exporting
from .rce_layers import IGNORE_INDEX, MASKED_LOGIT, copy_to_device, gather_rows, hash_rows

# With fewer words, one padded bucket is cheaper than a call for each length.
MIN_BUCKETED_WORDS = 48
# oneDNN compiles a kernel for each slot count.
_SLOT_MULTIPLE = 256

# The static buckets: their slots per word, and their fractions of the capacity, in eighths. The fractions are fixed,
# since `torch.compile` recompiles for each dimension that varies. A word may lie in a wider bucket than it needs.
_BUCKET_WIDTHS = (8, 12, 16, None)
_BUCKET_EIGHTHS = (2, 3, 2, 1)
# A capacity is one of these times a power of two. No two dimensions share a value, which would be compiled as equality.
# Each is large enough to have a chunk for each of 8 GPUs, since `nn.DataParallel` drops the replicas that get none.
_WORD_CAPACITIES = (64, 96)
_TARGET_CAPACITIES = (80, 112)
_SYMBOL_CAPACITIES = (144,)

_ANSWER_POSITION_INPUTS = ("start_positions", "end_positions")
_PER_POSITION_OUTPUTS = ("last_hidden_state", "start_logits", "end_logits")
# These have a position axis only if they have three axes.
_LOGIT_OUTPUTS = ("logits", "prediction_logits")
_PER_POSITION_LABEL_HEADS = ("TokenClassification", "MaskedLM", "PreTraining")


def are_valid_spellings(char_ids: Tensor, alphabet_size: int) -> Tensor:
    """Check that each row is padding, or a word of the alphabet.

    Args:
        char_ids: Shape (word_count, width).
        alphabet_size: The number of symbols.

    Returns:
        A boolean scalar on the device of `char_ids`.
    """
    lowest, highest = char_ids.aminmax()
    is_word_or_padding = (char_ids[:, 0] == BEG) | (char_ids.amax(1) == PAD)
    return (lowest >= 0) & (highest < alphabet_size) & is_word_or_padding.all()


def deduplicate_words(char_ids: Tensor, is_static: bool, min_capacity: int = 0) -> tuple[Tensor, Tensor]:
    """Find the unique spellings, in ascending order of length. Only hashes and lengths go to the host.

    Args:
        char_ids: Shape (word_count, width).
        is_static: Whether to prepend padding rows until each word fits its bucket of `PackedWords.from_static_buckets`.
        min_capacity: The minimum number of rows with `is_static`.

    Returns:
        The unique rows, of shape (unique_count, width), and each word's index among them, of shape (word_count,).
    """
    # A 64-bit hash represents the row, because `unique(dim=0)` takes longer than the encoder.
    unique_keys, inverse_indices = np.unique(hash_rows(char_ids).numpy(force=True), return_inverse=True)
    unique_indices = np.empty(len(unique_keys), np.int64)
    unique_indices[inverse_indices] = np.arange(len(inverse_indices))
    unique_rows = _select_rows(char_ids, unique_indices)
    lengths = (unique_rows != PAD).sum(1, dtype=torch.int16).numpy(force=True)
    order = lengths.argsort(kind="stable")
    padding_count = _get_word_capacity(lengths, min_capacity) - len(order) if is_static else 0
    ranks = np.empty_like(unique_indices)
    ranks[order] = np.arange(padding_count, padding_count + len(order))
    unique_rows = _select_rows(unique_rows, order)
    if padding_count:
        unique_rows = functional.pad(unique_rows, (0, 0, padding_count, 0))
    return unique_rows, copy_to_device(torch.from_numpy(ranks[inverse_indices]), char_ids.device)


def _select_rows(rows: Tensor, indices: np.ndarray) -> Tensor:
    return gather_rows(rows, copy_to_device(torch.from_numpy(indices), rows.device))


def _get_word_capacity(lengths: np.ndarray, minimum: int) -> int:
    minimum = max(minimum, len(lengths))
    for index, width in enumerate(_BUCKET_WIDTHS[:-1]):
        wider_eighths = sum(_BUCKET_EIGHTHS[index + 1 :])
        minimum = max(minimum, -(-8 * int(np.count_nonzero(lengths > width)) // wider_eighths))
    return _round_up_capacity(minimum, _WORD_CAPACITIES)


def _round_up_capacity(count: int, base_capacities: tuple[int, ...]) -> int:
    return min(base << max(-(-count // base) - 1, 0).bit_length() for base in base_capacities)


class WordIndex(NamedTuple):
    """The deduplicated inputs and targets of a masked-LM batch. The field names are keys of the batch.

    Attributes:
        unique_char_ids: The result of `deduplicate_words`, of shape (unique_count, width).
        word_indices: The row of `unique_char_ids` at each position, of shape (batch_size, length).
        target_indices: Each target's position in the flattened batch and its row of `unique_char_ids`, of shape
            (target_count, 2). The row of a padding target is `IGNORE_INDEX`.
        symbol_ids: The result of `list_symbols`, of shape (symbol_count,).
    """

    unique_char_ids: Tensor
    word_indices: Tensor
    target_indices: Tensor
    symbol_ids: Tensor


def build_word_index(char_ids: np.ndarray, target_char_ids: np.ndarray, is_static: bool) -> WordIndex:
    """Deduplicate the inputs and targets of a batch together.

    Args:
        char_ids: The spellings that the model reads, of shape (batch_size, length, width).
        target_char_ids: The spellings to predict, zero at other positions, of the same shape.
        is_static: Whether to pad each count to one of a few capacities.

    Returns:
        CPU tensors. There is at least one target, which keeps all parameters in the graph, as DDP requires.
    """
    batch_size, length, width = char_ids.shape
    target_positions = np.flatnonzero(target_char_ids[..., 0] != PAD)
    rows = np.concatenate([char_ids.reshape(-1, width), target_char_ids.reshape(-1, width)[target_positions]])
    # With more rows than the batch, `has_batch_shape` detects that they were sliced as if they were examples.
    unique_rows, inverse_indices = deduplicate_words(torch.from_numpy(rows), is_static, min_capacity=batch_size + 1)
    word_indices, target_word_indices = inverse_indices.tensor_split([batch_size * length])

    target_count = len(target_positions)
    target_capacity = _round_up_capacity(target_count, _TARGET_CAPACITIES) if is_static else max(target_count, 1)
    target_indices = np.full((target_capacity, 2), (0, IGNORE_INDEX), np.int64)
    target_indices[:target_count, 0] = target_positions
    target_indices[:target_count, 1] = target_word_indices.numpy()
    symbol_ids = torch.from_numpy(list_symbols(unique_rows.numpy(), is_static))
    return WordIndex(unique_rows, word_indices.view(batch_size, length), torch.from_numpy(target_indices), symbol_ids)


def remove_static_padding(word_index: WordIndex) -> WordIndex:
    """Drop the rows that only fill capacities.

    Args:
        word_index: A static index on the CPU.

    Returns:
        The index that `build_word_index` gives without `is_static`.
    """
    unique_rows, word_indices, target_indices, symbol_ids = word_index
    target_indices = target_indices[: max(np.count_nonzero(target_indices[:, 1].numpy() != IGNORE_INDEX), 1)].clone()
    target_rows = target_indices[:, 1].numpy()
    is_target = target_rows != IGNORE_INDEX
    padding_count = int(target_rows.min(initial=word_indices.numpy().min(), where=is_target))
    target_rows[is_target] -= padding_count
    symbol_ids = symbol_ids[: 1 + np.count_nonzero(symbol_ids.numpy())]
    return WordIndex(unique_rows[padding_count:], word_indices - padding_count, target_indices, symbol_ids)


def list_symbols(char_ids: np.ndarray, is_static: bool) -> np.ndarray:
    """List the symbols that some words use.

    Args:
        char_ids: Any shape.
        is_static: Whether to append `[PAD]` up to one of a few capacities.

    Returns:
        `[PAD]`, then the other symbols in ascending order, of shape (symbol_count,).
    """
    symbol_counts = np.bincount(char_ids[char_ids > PAD])
    used_ids = symbol_counts.nonzero()[0]
    count = 1 + len(used_ids)
    symbol_ids = np.full(_round_up_capacity(count, _SYMBOL_CAPACITIES) if is_static else count, PAD, np.int64)
    symbol_ids[1:count] = used_ids
    return symbol_ids


def has_batch_shape(word_index: WordIndex, char_ids: Tensor) -> bool:
    """Check the shapes of a static index. accelerate's `dispatch_batches` slices each tensor to the batch size.

    Args:
        word_index: An index from a collator.
        char_ids: Shape (batch_size, length, width).

    Returns:
        Whether `describes_batch` can be called.
    """
    capacity, width = word_index.unique_char_ids.shape
    return (*word_index.word_indices.shape, width) == char_ids.shape and capacity > len(char_ids) and capacity % 8 == 0


def describes_batch(word_index: WordIndex, char_ids: Tensor, target_char_ids: Tensor) -> Tensor:
    """Check the values of a static index, since a caller may edit a batch after it is collated.

    Args:
        word_index: An index that passes `has_batch_shape`.
        char_ids: Shape (batch_size, length, width).
        target_char_ids: The same shape.

    Returns:
        A boolean scalar on the batch's device.
    """
    unique_rows = word_index.unique_char_ids
    last_row = len(unique_rows) - 1
    target_rows = target_char_ids.flatten(0, 1)
    target_positions, target_word_indices = word_index.target_indices.unbind(1)
    is_target = target_word_indices != IGNORE_INDEX
    expected_targets = gather_rows(target_rows, target_positions.clamp(max=len(target_rows) - 1))
    actual_targets = gather_rows(unique_rows, target_word_indices.clamp(0, last_row))
    checks = [
        (gather_rows(unique_rows, word_index.word_indices.clamp(max=last_row)) == char_ids).all(),
        ((actual_targets == expected_targets) | ~is_target[:, None]).all(),
        is_target.sum() == (target_rows[:, 0] != PAD).sum(),
    ]
    return torch.stack(checks).all()


@dataclass
class PackedWords:
    """The slots of all words in one sequence, in buckets of words with equally many slots.

    Attributes:
        char_ids: Shape (word_count, width).
        buckets: The word count and the slots per word of each bucket.
        first_slots: The slot of each word's `[BEG]`, of shape (word_count,).
        slot_indices: Each slot's index in the flattened `char_ids`, of shape (slot_count,). None selects all.
        mask: The cells of `char_ids` that attention reads, or None if the buckets have no padding.
        has_padded_slot_count: Whether unused slots follow the last bucket, so that oneDNN can reuse its kernels.
    """

    char_ids: Tensor
    buckets: list[tuple[int, int]]
    first_slots: Tensor
    slot_indices: Tensor | None
    mask: Tensor | None
    has_padded_slot_count: bool = False

    @classmethod
    def from_single_bucket(cls, char_ids: Tensor) -> "PackedWords":
        """Keep every slot. This form can be exported.

        Args:
            char_ids: Shape (word_count, width), in any order.

        Returns:
            One padded bucket.
        """
        word_count, width = char_ids.shape
        first_slots = torch.arange(word_count, device=char_ids.device) * width
        return cls(char_ids, [(word_count, width)], first_slots, None, _build_slot_mask(char_ids))

    @classmethod
    def from_static_buckets(cls, char_ids: Tensor) -> "PackedWords":
        """Split words by their index alone, without reading their values.

        Args:
            char_ids: The result of `deduplicate_words` with `is_static`, of shape (capacity, width).

        Returns:
            Four padded buckets.
        """
        capacity, full_width = char_ids.shape
        word_counts = [capacity // 8 * eighths for eighths in _BUCKET_EIGHTHS]
        buckets = [(count, width or full_width) for count, width in zip(word_counts, _BUCKET_WIDTHS, strict=True)]
        cells = torch.arange(char_ids.numel(), device=char_ids.device).view(char_ids.shape)
        parts = zip(cells.split(word_counts), buckets, strict=True)
        slot_indices = torch.cat([part[:, :width].flatten() for part, (_, width) in parts])
        widths = torch.cat([cells.new_full((word_count,), width) for word_count, width in buckets])
        return cls(char_ids, buckets, widths.cumsum(0) - widths, slot_indices, _build_slot_mask(char_ids))

    @classmethod
    def from_exact_lengths(cls, char_ids: Tensor, pad_slot_count: bool) -> "PackedWords":
        """Make a bucket for each length.

        Args:
            char_ids: A CPU tensor of shape (word_count, width). From `MIN_BUCKETED_WORDS` on, it is sorted by length.
            pad_slot_count: Whether to append unused slots up to a multiple of 256.

        Returns:
            Buckets without padding, or for few words a single bucket as wide as the longest.
        """
        lengths = np.count_nonzero(char_ids.numpy(), 1).clip(min=1)
        char_ids = char_ids[:, : lengths.max()]
        if len(char_ids) < MIN_BUCKETED_WORDS:
            return cls.from_single_bucket(char_ids)
        buckets = [(word_count, width) for width, word_count in enumerate(np.bincount(lengths).tolist()) if word_count]
        slot_indices = torch.from_numpy(np.flatnonzero(np.arange(char_ids.shape[1]) < lengths[:, None]))
        if pad_slot_count:
            slot_indices = functional.pad(slot_indices, (0, -len(slot_indices) % _SLOT_MULTIPLE))
        return cls(char_ids, buckets, torch.from_numpy(lengths.cumsum() - lengths), slot_indices, None, pad_slot_count)

    def pack(self, values: Tensor) -> Tensor:
        """Select the value of each slot.

        Args:
            values: Shape (word_count, width, ...).

        Returns:
            Shape (slot_count, ...).
        """
        values = values.flatten(0, 1)
        return values if self.slot_indices is None else values.index_select(0, self.slot_indices)

    def split_slots(self, values: Tensor) -> list[Tensor]:
        """Split the values of slots by bucket.

        Args:
            values: Shape (slot_count, size).

        Returns:
            For each bucket, shape (bucket_word_count, bucket_width, size).
        """
        if self.slot_indices is None:
            return [values.unflatten(0, self.buckets[0])]
        slot_counts = [word_count * width for word_count, width in self.buckets]
        if self.has_padded_slot_count:
            slot_counts.append(len(values) - sum(slot_counts))
        return [
            part.unflatten(0, bucket) for part, bucket in zip(values.split(slot_counts), self.buckets, strict=False)
        ]

    def join_slots(self, bucket_values: list[Tensor]) -> Tensor:
        """Invert `split_slots`.

        Args:
            bucket_values: For each bucket, shape (bucket_word_count, bucket_width, size).

        Returns:
            Shape (slot_count, size).
        """
        parts = [values.flatten(0, 1) for values in bucket_values]
        if self.slot_indices is None:
            return parts[0]
        if self.has_padded_slot_count:
            parts.append(parts[0].new_zeros(len(self.slot_indices) - sum(map(len, parts)), parts[0].shape[1]))
        return torch.cat(parts)

    def split_words(self, values: Tensor) -> list[Tensor]:
        """Split the values of words by bucket.

        Args:
            values: Shape (word_count, ...).

        Returns:
            For each bucket, shape (bucket_word_count, ...).
        """
        if self.slot_indices is None:
            return [values]
        return list(values.split([word_count for word_count, _ in self.buckets]))

    def get_attention_masks(self) -> list[Tensor | None]:
        """Return the key mask of each bucket.

        Returns:
            For each bucket, shape (bucket_word_count, 1, 1, bucket_width), or None if it has no padding.
        """
        if self.mask is None:
            return [None] * len(self.buckets)
        if self.slot_indices is None:
            return [self.mask[:, None, None]]
        parts = zip(self.split_words(self.mask), self.buckets, strict=True)
        return [part[:, None, None, :width] for part, (_, width) in parts]


def _build_slot_mask(char_ids: Tensor) -> Tensor:
    # A padding word attends to its first slot, so that its softmax is defined.
    return (char_ids != PAD) | (torch.arange(char_ids.shape[1], device=char_ids.device) == 0)


def call_with_compacted_inputs(
    backbone: Callable[..., ModelOutput], is_merged: Tensor | None, **inputs: Any
) -> ModelOutput:
    """Run `backbone` without left padding and merged positions.

    Args:
        backbone: A transformers model.
        is_merged: A mask of the merged positions, of shape (..., positions), or `None` if there are none.
        **inputs: The arguments of `backbone`, including `inputs_embeds` of shape (..., positions, size) and
            `attention_mask`.

    Returns:
        The outputs of `backbone` at the original positions. A merged position has the outputs of the one before it.
        In `last_hidden_state` it has the mean of its text instead, so that it does not change the result of mean
        pooling.
    """
    attention_mask = inputs["attention_mask"]
    if attention_mask.shape != inputs["inputs_embeds"].shape[:-1]:
        if is_merged is not None:
            raise ValueError("An aligned model needs an attention_mask with one value for each position.")
        return backbone(**inputs)
    # A traced graph must not branch on the values of the mask.
    if is_merged is None and not is_exporting() and not torch.compiler.is_compiling() and attention_mask[..., 0].all():
        return backbone(**inputs)

    is_attended = attention_mask != 0
    is_moved = is_attended.long().cumsum(-1) == 0
    if is_merged is not None:
        is_moved = is_moved | is_merged
        inputs["attention_mask"] = attention_mask * ~is_merged
    # The new position of the last unmoved position up to each column.
    unmoved_positions = (~is_moved).long().cumsum(-1) - 1
    moved_positions = unmoved_positions[..., -1:] + is_moved.long().cumsum(-1)
    new_positions = torch.where(is_moved, moved_positions, unmoved_positions)
    columns = torch.arange(attention_mask.shape[-1], device=attention_mask.device).expand_as(new_positions)
    old_positions = torch.zeros_like(new_positions).scatter(-1, new_positions, columns)
    if is_merged is not None:
        # Drop the trailing columns that no row attends to.
        new_length = int(((new_positions + 1) * (inputs["attention_mask"] != 0)).max())
        old_positions = old_positions[..., :new_length]
        new_positions = torch.where(is_merged, unmoved_positions, new_positions).clamp(0, new_length - 1)

    outputs = backbone(**_reorder_inputs(backbone, inputs, old_positions, unmoved_positions))
    _reorder_outputs(outputs, new_positions.flatten(0, -2))
    if is_merged is not None:
        _fill_merged_positions(outputs, is_merged.flatten(0, -2), is_attended.flatten(0, -2))
    return outputs


def _reorder_inputs(
    backbone: object, inputs: dict[str, Any], old_positions: Tensor, unmoved_positions: Tensor
) -> dict[str, Any]:
    """Gather each per-position input at `old_positions`, and map answer positions through `unmoved_positions`."""
    mask_shape = inputs["attention_mask"].shape
    axis_count = len(mask_shape)
    reordered = dict(inputs)
    for name, value in inputs.items():
        if name == "labels" and not type(backbone).__name__.endswith(_PER_POSITION_LABEL_HEADS):
            continue
        if name in _ANSWER_POSITION_INPUTS:
            reordered[name] = _map_answer_positions(value.view(-1, 1), unmoved_positions.clamp(min=0))
        elif torch.is_tensor(value) and value.dim() >= axis_count:
            expanded = value.expand(*mask_shape, *value.shape[axis_count:])
            reordered[name] = _gather_positions(expanded, old_positions, axis_count - 1)
    return reordered


def _map_answer_positions(answer_positions: Tensor, new_positions: Tensor) -> Tensor:
    # The question-answering head ignores an answer beyond the last position, so such a value stays unchanged.
    last_position = new_positions.shape[1] - 1
    mapped_positions = new_positions.gather(1, answer_positions.clamp(0, last_position))
    return torch.where(answer_positions > last_position, answer_positions, mapped_positions)[:, 0]


def _reorder_outputs(outputs: ModelOutput, new_positions: Tensor) -> None:
    for name, value in list(outputs.items()):
        if name in _PER_POSITION_OUTPUTS or (name in _LOGIT_OUTPUTS and value.dim() == 3):
            outputs[name] = _gather_positions(value, new_positions, 1)
        elif name == "hidden_states":
            outputs[name] = tuple(_gather_positions(states, new_positions, 1) for states in value)
        elif name == "attentions":
            reordered_queries = (_gather_positions(weights, new_positions, 2) for weights in value)
            outputs[name] = tuple(_gather_positions(weights, new_positions, 3) for weights in reordered_queries)


def _fill_merged_positions(outputs: ModelOutput, is_merged: Tensor, is_attended: Tensor) -> None:
    if "last_hidden_state" in outputs:
        states = outputs.last_hidden_state
        weights = (is_attended & ~is_merged)[..., None]
        means = (states * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True).clamp(min=1)
        outputs["last_hidden_state"] = torch.where(is_merged[..., None], means, states)
    if "start_logits" in outputs:
        # An answer span must not start or end inside a merged word.
        outputs["start_logits"] = outputs.start_logits.masked_fill(is_merged, MASKED_LOGIT)
        outputs["end_logits"] = outputs.end_logits.masked_fill(is_merged.roll(-1, 1), MASKED_LOGIT)


def _gather_positions(values: Tensor, positions: Tensor, axis: int) -> Tensor:
    """Index `axis` of `values` by `positions`, which has the batch axes of `values` and then one position axis."""
    *batch_shape, position_count = positions.shape
    inner_axes = [1] * (axis - len(batch_shape))
    trailing_axes = [1] * (values.dim() - axis - 1)
    index = positions.reshape(*batch_shape, *inner_axes, position_count, *trailing_axes)
    return values.gather(axis, index.expand(*values.shape[:axis], -1, *values.shape[axis + 1 :]))
