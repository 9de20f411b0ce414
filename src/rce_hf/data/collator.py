"""`RCEDataCollator`: pads a batch, masks words in and outside the dictionary, and deduplicates the spellings."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from rce_hf.data.noise import Noise
from rce_hf.model.rce_alphabet import CLS_ID, MASK_ID, PAD, UNKNOWN_ID, Alphabet, normalize_word
from rce_hf.model.rce_compaction import build_word_index
from rce_hf.model.rce_layers import IGNORE_INDEX
from rce_hf.model.tokenization_rce import RCETokenizer, get_structural_ids
from rce_hf.utils.errors import InputError

_UNPADDED_KEYS = ("mask_seed", "position_words", "special_tokens_mask")
_CACHED_WORD_COUNT = 2**16


def check_masking(mlm_probability: float, mask_replace_prob: float, random_replace_prob: float) -> None:
    """Raise an `InputError` unless the arguments of `RCEDataCollator` are valid.

    Args:
        mlm_probability: The fraction of words to predict.
        mask_replace_prob: The fraction of those that become `[MASK]`.
        random_replace_prob: The fraction of those that become another word.
    """
    if not 0 < mlm_probability <= 1:
        raise InputError(f"mlm_probability={mlm_probability} must be above 0 and at most 1.")
    if min(mask_replace_prob, random_replace_prob) < 0 or mask_replace_prob + random_replace_prob > 1:
        raise InputError(
            f"mask_replace_prob={mask_replace_prob} and random_replace_prob={random_replace_prob} must be "
            "non-negative and sum to at most 1."
        )


def get_adjacent_word_indices(is_word: np.ndarray, is_cls: np.ndarray, direction: np.ndarray) -> tuple[Any, np.ndarray]:
    """Find the word that each position predicts in a causal text. `[CLS]` reads the whole text, and predicts none.

    Args:
        is_word: Shape (batch_size, length).
        is_cls: Shape (batch_size, length).
        direction: 1 for the next word, -1 for the previous word, or 0, of shape (batch_size,).

    Returns:
        A numpy index that shifts a (batch_size, length, ...) array by `direction`, and a mask of shape
        (batch_size, length) of the positions that have such a word.
    """
    if not direction.any():
        return ..., np.zeros_like(is_word)
    positions = np.arange(is_word.shape[1])
    shifted_positions = (positions + direction[:, None]).clip(0, len(positions) - 1)
    index = np.arange(len(is_word))[:, None], shifted_positions
    return index, is_word[index] & (shifted_positions != positions) & ~is_cls


class _Stream(IntEnum):
    """The independent random decisions about a word."""

    TARGET_COUNT = 0
    TARGET_ORDER = 1
    ACTION = 2
    REPLACEMENT = 3
    FIRST_EDIT = 4


def _sample_uniform(seeds: np.ndarray, word_numbers: np.ndarray) -> np.ndarray:
    """Return numbers in [0, 1) of shape (stream_count, batch_size, length), by the SplitMix64 hash.

    Each depends only on its text's seed and its word's number, not on the batch. A generator for each text would cost
    more than the rest of the collator.
    """
    streams = np.arange(1, len(_Stream) + 1, dtype=np.uint64)[:, None, None]
    counters = word_numbers.astype(np.uint64) * np.uint64(len(_Stream)) + streams
    values = _mix_bits(_mix_bits(seeds)[:, None] + counters * np.uint64(0x9E3779B97F4A7C15))
    return (values >> np.uint64(11)).view(np.int64) * 2.0**-53


def _mix_bits(values: np.ndarray) -> np.ndarray:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))


def _get_seeds(features: Sequence[Mapping[str, Any]]) -> np.ndarray:
    default_seeds = iter(torch.randint(2**62, (sum("mask_seed" not in feature for feature in features),)).tolist())
    seeds = [int(feature["mask_seed"]) if "mask_seed" in feature else next(default_seeds) for feature in features]
    return np.array(seeds, np.uint64)


@lru_cache(_CACHED_WORD_COUNT)
def _read_spelling(alphabet: Alphabet, row_bytes: bytes) -> str:
    return alphabet.decode_row(np.frombuffer(row_bytes, np.int32).tolist())


@dataclass
class RCEDataCollator:
    """The collator for masked-LM training.

    A feature's `mask_seed`, if it has one, determines its masks; otherwise they follow torch's seed. A feature with a
    `direction` of 1 or -1 is not masked: each position's target is the next or the previous word.
    `position_words`, the string at each position, saves `noise` the time of decoding `char_ids`.

    Args:
        tokenizer: The tokenizer that made the features.
        mlm_probability: The fraction of words to predict. Each text with a word has at least one.
        mask_replace_prob: The fraction of those that become `[MASK]`.
        random_replace_prob: The fraction that become another word of the batch. The rest are unchanged.
        pad_to_multiple_of: Rounds the length of a batch up.
        noise: Corrupts the words that the model reads. The words to predict stay correct.
        word_dropout: The fraction of words that become `[MASK]` in a text with a direction.
        deduplicate: Whether to add the unique spellings in static shapes. `torch.compile(fullgraph=True)` needs them,
            and on a GPU they move that work into the data loader's workers.
    """

    tokenizer: RCETokenizer
    mlm_probability: float = 0.15
    mask_replace_prob: float = 0.8
    random_replace_prob: float = 0.1
    pad_to_multiple_of: int | None = None
    noise: Noise | None = None
    word_dropout: float = 0.0
    deduplicate: bool = True

    def __post_init__(self) -> None:
        check_masking(self.mlm_probability, self.mask_replace_prob, self.random_replace_prob)

    def __call__(self, features: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        """Build a batch.

        Args:
            features: The tokenizer's output for each text.

        Returns:
            The padded features. `target_char_ids`, of shape (batch_size, length, width), spell the words to predict
            and are zero elsewhere. `labels`, of shape (batch_size, length), hold the ids of those in the dictionary.
            With `deduplicate`, the fields of a `WordIndex` follow.
        """
        batch = self._pad_features(features)
        input_ids = batch["input_ids"]
        char_ids = batch["char_ids"]
        is_word = np.logical_and.reduce([input_ids != token_id for token_id in get_structural_ids(self.tokenizer)])
        direction = batch.get("direction", np.zeros(len(features), int))
        is_causal_word = is_word & (direction != 0)[:, None]
        seeds = _get_seeds(features)
        uniform = _sample_uniform(seeds, is_word.cumsum(1))

        is_selected = self._select_targets(is_word & ~is_causal_word, uniform)
        target_index, has_adjacent_word = get_adjacent_word_indices(is_word, input_ids == CLS_ID, direction)
        has_target = is_selected | has_adjacent_word
        target_ids = input_ids[target_index]
        batch["target_char_ids"] = np.zeros_like(char_ids)
        batch["target_char_ids"][has_target] = char_ids[target_index][has_target]
        batch["labels"] = np.where(has_target & (target_ids != UNKNOWN_ID), target_ids, IGNORE_INDEX)

        if self.noise is not None:
            first_edits = self.noise.sample_first_edits(uniform[_Stream.FIRST_EDIT])
            self._corrupt_words(self.noise, features, batch, np.where(is_word, first_edits, char_ids.shape[2]), seeds)
        action = uniform[_Stream.ACTION]
        is_masked = is_selected & (action < self.mask_replace_prob)
        is_replaced = is_selected & ~is_masked & (action < self.mask_replace_prob + self.random_replace_prob)
        is_masked |= is_causal_word & (action < self.word_dropout)
        replacement_numbers = (uniform[_Stream.REPLACEMENT][is_replaced] * is_word.sum()).astype(int)
        replacement_index = tuple(axis[replacement_numbers] for axis in is_word.nonzero())
        input_ids[is_replaced] = input_ids[replacement_index]
        char_ids[is_replaced] = char_ids[replacement_index]
        input_ids[is_masked] = MASK_ID
        char_ids[is_masked] = self.tokenizer.lexicon.special_rows[MASK_ID, 1:]

        tensors = {key: torch.from_numpy(values) for key, values in batch.items()}
        if self.deduplicate:
            tensors |= build_word_index(char_ids, batch["target_char_ids"], is_static=True)._asdict()
        return tensors

    def _pad_features(self, features: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
        if "char_ids" not in features[0]:
            raise ValueError("The features have no char_ids. Keep that column of the tokenizer's output.")
        columns = {key: [feature[key] for feature in features] for key in features[0] if key not in _UNPADDED_KEYS}
        return dict(self.tokenizer.pad(columns, pad_to_multiple_of=self.pad_to_multiple_of, return_tensors="np"))

    def _select_targets(self, is_candidate: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """Select `mlm_probability` of each text's candidates, rounded at random, and at least one."""
        if not is_candidate.any():
            return is_candidate
        rows = np.arange(len(is_candidate))
        rounding_offsets = uniform[_Stream.TARGET_COUNT, rows, is_candidate.argmax(1)]
        target_counts = (is_candidate.sum(1) * self.mlm_probability + rounding_offsets).astype(int).clip(min=1)
        keys = np.where(is_candidate, uniform[_Stream.TARGET_ORDER], np.inf)
        thresholds = np.sort(keys, 1)[rows, target_counts - 1]
        return is_candidate & (keys <= thresholds[:, None])

    def _corrupt_words(
        self,
        noise: Noise,
        features: Sequence[Mapping[str, Any]],
        batch: dict[str, np.ndarray],
        first_edits: np.ndarray,
        seeds: np.ndarray,
    ) -> None:
        """Edit `input_ids` and `char_ids` in place. Only the words whose first edit lies within them are read."""
        char_ids = batch["char_ids"]
        width = char_ids.shape[2]
        # A word has no more characters than symbols between `[BEG]` and `[END]`.
        end_slots = first_edits + 2
        end_symbols = np.take_along_axis(char_ids, end_slots.clip(max=width - 1)[..., None], 2)[..., 0]
        rows, columns = np.nonzero((end_slots < width) & (end_symbols != PAD))
        words = self._read_words(features, batch, rows, columns)
        generators = [random.Random(seed) for seed in seeds.tolist()]
        corrupted_words = {}
        candidates = zip(words, first_edits[rows, columns].tolist(), rows.tolist(), strict=True)
        for index, (word, first_edit, row) in enumerate(candidates):
            corrupted_word = noise.corrupt_from(word, first_edit, generators[row])
            if corrupted_word != word:
                corrupted_words[index] = corrupted_word
        lexicon = self.tokenizer.lexicon
        changed_index = rows[list(corrupted_words)], columns[list(corrupted_words)]
        new_ids, new_char_ids = lexicon.unpack_rows(lexicon.pack_words(corrupted_words.values()))
        batch["input_ids"][changed_index] = new_ids
        char_ids[changed_index] = new_char_ids

    def _read_words(
        self, features: Sequence[Mapping[str, Any]], batch: dict[str, np.ndarray], rows: np.ndarray, columns: np.ndarray
    ) -> list[str]:
        if "position_words" in features[0]:
            positions = columns - batch["attention_mask"].argmax(1)[rows]
            pairs = zip(rows.tolist(), positions.tolist(), strict=True)
            return [normalize_word(features[row]["position_words"][position]) for row, position in pairs]
        spellings = batch["char_ids"][rows, columns].astype(np.int32)
        return [_read_spelling(self.tokenizer.alphabet, spelling.tobytes()) for spelling in spellings]
