"""The word types (distinct words) of a corpus, which are the rows of its co-occurrence matrices."""

from collections.abc import Hashable
from typing import TypeVar

import numpy as np
import torch
from scipy import sparse

from rce_hf.cooccurrence.counting import NO_CONTEXT, count_cooccurrences
from rce_hf.data.word_stream import WordStream
from rce_hf.model.rce_alphabet import fold_case

# The statistics of a word with at least this many occurrences get the full weight.
RELIABLE_COUNT = 300
# The n-gram memory cannot distinguish more words than this.
_MAX_WORD_COUNT = 400_000
_MAX_CONTEXT_COUNT = 20_000

_Key = TypeVar("_Key", bound=Hashable)


class WordTypes:
    """Assigns a row to each case-folded word of a corpus, in order of the frequency of its most frequent spelling.

    With Turkic casing, `Işık` and `ışık` are one word but have different n-grams in the memory. Such spellings each
    get a row, so that the memory is fitted to both, and share one key and their co-occurrence counts.

    Args:
        stream: The corpus.

    Attributes:
        words: The most frequent spelling of each row.
        keys: The case-folded word of each row.
        counts: The number of occurrences of each row, of shape (word_count,).
        weights: Each row's weight in regression and whitening, which grows with its count, of shape (word_count,).
    """

    def __init__(self, stream: WordStream) -> None:
        self._stream = stream
        id_counts = stream.compute_weighted_counts()
        sorted_ids = np.argsort(-id_counts, kind="stable")[: np.count_nonzero(id_counts)]
        spellings = [stream.words[word_id] for word_id in sorted_ids.tolist()]
        keys, inverse_indices = _group_spellings(spellings, stream.turkic_casing)
        self.keys = keys[:_MAX_WORD_COUNT]
        word_count = len(self.keys)

        # The row of each word id of the stream. An id without a row gets `word_count`.
        self._row_indices = np.full(len(id_counts), word_count, np.int32)
        self._row_indices[sorted_ids] = inverse_indices.clip(max=word_count)
        _, first_indices = np.unique(inverse_indices, return_index=True)
        self.words = [spellings[index] for index in first_indices[:word_count].tolist()]
        self.counts = np.bincount(self._row_indices, id_counts)[:word_count]
        self.weights = torch.from_numpy(self.counts).float().clamp(max=RELIABLE_COUNT).sqrt()

    def assign_context_ids(self, context_names: list[str]) -> np.ndarray:
        """Number the contexts by descending frequency.

        Args:
            context_names: The context that each row counts as, such as its stem.

        Returns:
            The context id of each row, of shape (word_count,). A context that is not among the `_MAX_CONTEXT_COUNT`
            most frequent gets `NO_CONTEXT`.
        """
        _, context_indices = factorize_keys(context_names)
        context_counts = np.bincount(context_indices, self.counts)
        ranks = np.argsort(-context_counts, kind="stable").argsort().astype(np.int32)
        return np.where(ranks < _MAX_CONTEXT_COUNT, ranks, NO_CONTEXT)[context_indices]

    def count_contexts(
        self, context_ids: np.ndarray, distance_weights: list[int], keep_probabilities: np.ndarray, seed: int
    ) -> sparse.csr_array:
        """Count the contexts around each word.

        Args:
            context_ids: The result of `assign_context_ids`, of shape (word_count,).
            distance_weights: A weight for each position of the window, whose middle is the word itself.
            keep_probabilities: The probability that subsampling keeps an occurrence, of shape (word_count,).
            seed: The seed for subsampling.

        Returns:
            The weighted counts, of shape (word_count, context_count).
        """
        # The appended 0 drops the word ids that have no row.
        id_keep_probabilities = np.append(keep_probabilities, 0)[self._row_indices]
        counts = count_cooccurrences(
            self._stream, self._row_indices, id_keep_probabilities, context_ids, distance_weights, seed
        )
        return self._pool_rows_by_key(counts) if self._stream.turkic_casing else counts

    def _pool_rows_by_key(self, counts: sparse.csr_array) -> sparse.csr_array:
        """Replace each row with the sum of all rows that have its key."""
        _, key_indices = factorize_keys(self.keys)
        row_indices = np.arange(len(self.keys), dtype=np.int32)
        rows_by_key = sparse.csr_array((np.ones(len(self.keys), np.float32), (key_indices, row_indices)))
        return (rows_by_key @ counts)[key_indices]


def _group_spellings(spellings: list[str], turkic_casing: bool) -> tuple[list[str], np.ndarray]:
    """Return the key of each row, and the row of each spelling."""
    if not turkic_casing:
        return factorize_keys([fold_case(word) for word in spellings])
    key_pairs, inverse_indices = factorize_keys(
        [(fold_case(word, turkic_casing=True), fold_case(word)) for word in spellings]
    )
    return [turkic_key for turkic_key, _ in key_pairs], inverse_indices


def factorize_keys(keys: list[_Key]) -> tuple[list[_Key], np.ndarray]:
    """Number the distinct keys in order of their first occurrence.

    Args:
        keys: Hashable values, which may repeat.

    Returns:
        The distinct keys, and the index of each of `keys` among them, of shape (len(keys),).
    """
    indices = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    return list(indices), np.fromiter(map(indices.__getitem__, keys), np.int32, len(keys))
