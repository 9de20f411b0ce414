"""Samples the batches of vector training. Each objective gets `batch_size` words."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from rce_hf.data.noise import Noise
from rce_hf.data.word_stream import BOUNDARY_ID, WordStream
from rce_hf.model.tokenization_rce import RCETokenizer
from rce_hf.training.batches import Batch, sample_indices
from rce_hf.training.casing import get_case_converters
from rce_hf.vector_training.options import LANGUAGE_MODEL_SEQUENCE_LENGTH

_PAIR_OBJECTIVES = {"context_spelling", "identity", "context_dictionary"}
# This fraction of the sampled word types gets another letter case, so that all cases learn similar vectors.
_CASE_AUGMENTATION_FRACTION = 0.1


@dataclass
class TypeTargets:
    """The word types of a corpus, with their targets for the `counts` and `grammar` objectives.

    Attributes:
        words: One spelling of each word type.
        cumulative_weights: The cumulative sum of their sampling weights, of shape (word_count,).
        targets: For each objective, its target vectors of shape (word_count, target_size).
    """

    words: list[str]
    cumulative_weights: np.ndarray
    targets: dict[str, np.ndarray]


@dataclass
class ExampleSampler:
    """Samples a batch with the inputs and targets of each objective. The objectives document the batch's keys.

    Attributes:
        objectives: The names of the objectives.
        stream: The corpora.
        spans: The positions to sample from, for each corpus of `stream`.
        tokenizer: Converts words to character ids.
        labels: The softmax label of each word id of `stream`, of shape (id_count,).
        window_size: The maximum distance between a word and its context word.
        type_targets: The word types to sample, if an objective needs them.
        noise: The noise for input words. Targets get none.
    """

    objectives: Collection[str]
    stream: WordStream
    spans: Sequence[range]
    tokenizer: RCETokenizer
    labels: np.ndarray
    window_size: int
    type_targets: TypeTargets | None = None
    noise: Noise | None = None

    def __call__(self, generator: np.random.Generator, indices: range) -> Batch:
        batch_size = len(indices)
        noise_generator = random.Random(generator.random())
        batch: Batch = {}
        if self.type_targets is not None:
            words, targets = self._sample_types(self.type_targets, generator, batch_size)
            batch["types"] = self.tokenizer.spell(self._add_noise(words, noise_generator))
            batch |= targets
        if _PAIR_OBJECTIVES.intersection(self.objectives):
            word_ids, context_ids = self._sample_pairs(generator, batch_size).T
            batch["words"] = self._spell_ids(word_ids, noise_generator)
            batch["clean_words"] = self._spell_ids(word_ids)
            batch["context_words"] = self._spell_ids(context_ids)
            batch["context_labels"] = self.labels[context_ids]
        if "language_model" in self.objectives:
            sequence_count = max(batch_size // LANGUAGE_MODEL_SEQUENCE_LENGTH, 1)
            sequences = self._sample_sequences(generator, sequence_count, LANGUAGE_MODEL_SEQUENCE_LENGTH + 1)
            batch["sequences"] = self._spell_ids(sequences[:, :-1], noise_generator)
            batch["next_word_labels"] = self.labels[sequences[:, 1:]]
        return batch

    def _sample_types(
        self, type_targets: TypeTargets, generator: np.random.Generator, word_count: int
    ) -> tuple[list[str], Batch]:
        """Sample words, with case augmentation, and their targets."""
        rows = sample_indices(generator, type_targets.cumulative_weights, word_count)
        words = [type_targets.words[row] for row in rows.tolist()]
        case_converters = get_case_converters(self.tokenizer.turkic_casing)
        for index in range(int(word_count * _CASE_AUGMENTATION_FRACTION)):
            convert_case = case_converters[index % len(case_converters)]
            words[index] = convert_case(words[index])
        return words, {objective: targets[rows] for objective, targets in type_targets.targets.items()}

    def _sample_sequences(self, generator: np.random.Generator, sequence_count: int, length: int) -> np.ndarray:
        """Sample ids of consecutive words, of shape (sequence_count, length). They wrap around at a span's end."""
        corpus_indices = sample_indices(generator, self.stream.corpus_probabilities.cumsum(), sequence_count)
        span_starts = np.array([span.start for span in self.spans])[corpus_indices, None]
        span_lengths = np.array([len(span) for span in self.spans])[corpus_indices, None]
        offsets = generator.integers(span_lengths) + np.arange(length)
        return self.stream.gather_ids(span_starts + offsets % span_lengths)

    def _sample_pairs(self, generator: np.random.Generator, pair_count: int) -> np.ndarray:
        """Sample ids of two words within the window in one document, in random order, of shape (pair_count, 2)."""
        pairs = np.empty((0, 2), np.int32)
        rows = np.arange(pair_count)
        while len(pairs) < pair_count:
            sequences = self._sample_sequences(generator, pair_count, self.window_size + 1)
            distances = generator.integers(self.window_size, size=pair_count) + 1
            candidates = np.stack([sequences[:, 0], sequences[rows, distances]], 1)
            is_in_one_document = (sequences == BOUNDARY_ID).cumsum(1)[rows, distances] == 0
            pairs = np.concatenate([pairs, candidates[is_in_one_document]])
        return generator.permuted(pairs[:pair_count], axis=1)

    def _spell_ids(self, word_ids: np.ndarray, noise_generator: random.Random | None = None) -> np.ndarray:
        """Return character ids of shape (*word_ids.shape, width), with noise only if `noise_generator` is passed."""
        words = [self.stream.words[word_id] for word_id in word_ids.ravel().tolist()]
        if noise_generator is not None:
            words = self._add_noise(words, noise_generator)
        return self.tokenizer.spell(words).reshape(*word_ids.shape, -1)

    def _add_noise(self, words: list[str], noise_generator: random.Random) -> list[str]:
        if self.noise is None:
            return words
        return [self.noise.corrupt_word(word, noise_generator) for word in words]
