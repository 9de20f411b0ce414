"""The examples of a pretraining run. Each follows from the seed and its index, so a run resumes exactly."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from rce_hf.data.corpus import CorpusPart
from rce_hf.model.rce_alphabet import CLS_ID, SEP_ID
from rce_hf.model.rce_layers import IGNORE_INDEX
from rce_hf.model.tokenization_rce import RCETokenizer

BATCHES_PER_POOL = 64

_IS_NEXT = 0
_NOT_NEXT = 1
_NO_SENTENCE = -1
_NEGATIVE_CANDIDATE_COUNT = 16
_EXAMPLE_DTYPE = np.dtype([(name, np.int64) for name in ("part", "first", "second", "label", "length", "mask_seed")])


class SentencePairs(Dataset[dict[str, Any]]):
    """The examples of a whole run. In each epoch, every sentence is the anchor of one example.

    Examples are sampled in pools and sorted by length within them, so that each batch needs little padding.

    Args:
        parts: The corpora.
        tokenizer: Spells the words.
        length: The number of examples, over as many epochs as that takes.
        batch_size: The number of consecutive examples with similar lengths.
        weights: The sampling weight of each part; by default its sentence count.
        next_sentence: Whether examples are pairs. Half are then adjacent in one document, and half come from different
            documents of one corpus.
        one_way_share: The fraction of the run, at its start, whose examples have alternating causal directions.
        seed: Determines the order, the pairs and the masks.
    """

    def __init__(
        self,
        parts: Sequence[CorpusPart],
        tokenizer: RCETokenizer,
        *,
        length: int,
        batch_size: int,
        weights: Sequence[float] | None = None,
        next_sentence: bool = True,
        one_way_share: float = 0.0,
        seed: int = 0,
    ) -> None:
        self.parts = parts
        self.tokenizer = tokenizer
        self.length = length
        self.batch_size = batch_size
        self.next_sentence = next_sentence
        self.one_way_share = one_way_share
        self.seed = seed
        # A pool much larger than the corpus would fill a batch with copies of one sentence.
        batch_count = min(BATCHES_PER_POOL, math.ceil(sum(map(len, parts)) / batch_size))
        self._pool_size = max(batch_count, math.ceil(len(parts) / batch_size)) * batch_size
        # Each part gets one example of a pool, and its weight's fraction of the rest.
        part_weights = np.array(weights or [len(part) for part in parts], float)
        boundaries = np.round(part_weights.cumsum() / part_weights.sum() * (self._pool_size - len(parts)))
        self._quotas = 1 + np.diff(boundaries, prepend=0).astype(np.int64)
        self._cached_pool = (-1, np.empty(0, _EXAMPLE_DTYPE))

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> dict[str, Any]:
        first_words, second_words, label, mask_seed = self.sample_pair(index)
        lexicon = self.tokenizer.lexicon
        separator = lexicon.special_rows[SEP_ID].tobytes()
        rows = [lexicon.special_rows[CLS_ID].tobytes(), lexicon.pack_words(first_words), separator]
        if second_words:
            rows += [lexicon.pack_words(second_words), separator]
        input_ids, char_ids = lexicon.unpack_rows(b"".join(rows))
        first_length = len(first_words) + 2
        example = {
            "input_ids": input_ids.tolist(),
            "char_ids": char_ids,
            "token_type_ids": [0] * first_length + [1] * (len(input_ids) - first_length),
            "mask_seed": mask_seed,
            "position_words": ["", *first_words, "", *second_words, ""][: len(input_ids)],
        }
        if self.one_way_share:
            example["direction"] = self.get_direction(index)
        if self.next_sentence:
            example["next_sentence_label"] = label
        return example

    def get_direction(self, index: int) -> int:
        """Return the causal direction of an example.

        Args:
            index: The example's index.

        Returns:
            1 if it predicts next words, -1 if it predicts previous words, and 0 if it is masked.
        """
        if index >= self.one_way_share * self.length:
            return 0
        return -1 if index % 2 else 1

    def sample_pair(self, index: int) -> tuple[list[str], list[str], int, int]:
        """Sample an example as words.

        Args:
            index: The example's index.

        Returns:
            The words of both sentences, the next-sentence label, and the seed for masking.
        """
        if not 0 <= index < self.length:
            raise IndexError(index)
        pool_index, offset = divmod(index, self._pool_size)
        if self._cached_pool[0] != pool_index:
            self._cached_pool = (pool_index, self._sample_pool(pool_index))
        part_index, first, second, label, _, mask_seed = self._cached_pool[1][offset].item()
        corpus = self.parts[part_index].corpus
        second_words = [] if second == _NO_SENTENCE else corpus.read_words(second)
        return corpus.read_words(first), second_words, label, mask_seed

    def _sample_pool(self, pool_index: int) -> np.ndarray:
        generator = np.random.default_rng([self.seed, 0, pool_index])
        pool = np.concatenate([self._sample_part(index, pool_index, generator) for index in range(len(self.parts))])
        pool = generator.permutation(pool)[: self.length - pool_index * self._pool_size]
        pool = pool[pool["length"].argsort(kind="stable")]
        batched_count = len(pool) - len(pool) % self.batch_size
        batches = generator.permutation(pool[:batched_count].reshape(-1, self.batch_size))
        return np.concatenate([batches.ravel(), pool[batched_count:]])

    def _sample_part(self, part_index: int, pool_index: int, generator: np.random.Generator) -> np.ndarray:
        part = self.parts[part_index]
        quota = int(self._quotas[part_index])
        # The default integer of numpy 1 on Windows has 32 bits, which the products of `_permute` exceed.
        positions = pool_index * quota + np.arange(quota, dtype=np.int64)
        first = part.get_sentence_indices(self._permute(part_index, positions))
        if self.next_sentence:
            first, second, labels = _build_pairs(part, first, generator)
        else:
            second = np.full(quota, _NO_SENTENCE)
            labels = np.full(quota, IGNORE_INDEX)
        lengths = part.corpus.sentence_lengths
        examples = np.zeros(quota, _EXAMPLE_DTYPE)
        examples["part"] = part_index
        examples["first"] = first
        examples["second"] = second
        examples["label"] = labels
        examples["length"] = lengths[first] + np.where(second == _NO_SENTENCE, 0, lengths[second])
        examples["mask_seed"] = generator.integers(2**62, size=quota)
        return examples

    def _permute(self, part_index: int, positions: np.ndarray) -> np.ndarray:
        """Map positions to a part's sentences, in a new order for each epoch. A coprime stride needs no table."""
        size = len(self.parts[part_index])
        epochs, indices = np.divmod(positions, size)
        for epoch in np.unique(epochs):
            stride, offset = np.random.default_rng([self.seed, 1 + part_index, epoch]).integers(size, size=2).tolist()
            stride = size // 4 + stride // 2
            while math.gcd(stride, size) != 1:
                stride += 1
            indices[epochs == epoch] = (indices[epochs == epoch] * stride + offset) % size
        return indices


def _build_pairs(part: CorpusPart, anchors: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Return two sentences and a label for each anchor. An anchor without a neighbor has neither partner nor label."""
    is_first = part.has_next_sentence(anchors)
    is_second = ~is_first & part.has_next_sentence(anchors - 1)
    neighbors = np.where(is_first, anchors + 1, anchors - 1)
    negatives = _sample_negatives(part, anchors, generator)
    is_next = (generator.random(len(anchors)) < 0.5) | (negatives == _NO_SENTENCE)
    partners = np.where(is_next, neighbors, negatives)
    first = np.where(is_second, partners, anchors)
    second = np.select([is_first, is_second], [partners, anchors], _NO_SENTENCE)
    has_label = (is_first | is_second) & (negatives != _NO_SENTENCE)
    return first, second, np.select([~has_label, is_next], [IGNORE_INDEX, _IS_NEXT], _NOT_NEXT)


def _sample_negatives(part: CorpusPart, anchors: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Sample a sentence of another document for each anchor, or otherwise one that is not adjacent to it."""
    candidates = part.get_sentence_indices(
        generator.integers(len(part), size=(len(anchors), _NEGATIVE_CANDIDATE_COUNT))
    )
    documents = part.corpus.document_ids
    is_other_document = documents[candidates] != documents[anchors, None]
    scores = 2 * is_other_document + (abs(candidates - anchors[:, None]) > 1)
    return np.where(scores.any(1), candidates[np.arange(len(anchors)), scores.argmax(1)], _NO_SENTENCE)
