"""Counts word-context co-occurrences in blocks, with several threads and bounded memory."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse

from rce_hf.data.word_stream import BOUNDARY_ID, WordStream

# The context id of a word that is not counted as a context.
NO_CONTEXT = -1

# About 300 MB. A larger matrix loses its smallest counts, down to `_PRUNED_FRACTION` of this limit.
_MAX_NONZERO_COUNT = 40_000_000
_PRUNED_FRACTION = 0.75
_QUANTILE_SAMPLE_STRIDE = 101
_MAX_THREAD_COUNT = 16
_PAIRS_PER_BLOCK = 1 << 22
_MAX_WORDS_PER_BLOCK = 1 << 19
_CONTEXT_SMOOTHING_EXPONENT = 0.75
_MAX_CONFIDENCE_WEIGHT = 3
# A co-occurrence is packed into an int64 as three fields, from high to low bits: row, column and distance weight.
_FIELD_BITS = 20
_FIELD_MASK = (1 << _FIELD_BITS) - 1


def count_cooccurrences(
    stream: WordStream,
    row_indices: np.ndarray,
    keep_probabilities: np.ndarray,
    context_ids: np.ndarray,
    distance_weights: Sequence[int],
    seed: int,
) -> sparse.csr_array:
    """Count how often each context occurs in the window around each word. No window crosses a document boundary.

    Args:
        stream: The corpus.
        row_indices: The matrix row of each word id of `stream`, of shape (id_count,).
        keep_probabilities: For each word id, the probability that subsampling keeps an occurrence, of shape
            (id_count,). Dropped occurrences take up no position in a window.
        context_ids: The column that each row's word counts as, or `NO_CONTEXT`, of shape (row_count,).
        distance_weights: A weight for each position of the window, whose middle is the word itself. The weights are
            divided by their maximum.
        seed: The seed for subsampling.

    Returns:
        The weighted counts, of shape (row_count, context_count).
    """
    shape = (len(context_ids), int(context_ids.max()) + 1)
    keep_probabilities = keep_probabilities.astype(np.float32)
    keep_probabilities[BOUNDARY_ID] = 1

    def count_block(block: tuple[range, float]) -> sparse.csr_array:
        positions, corpus_weight = block
        word_ids = stream.read_ids(positions)
        generator = np.random.default_rng([seed, positions.start])
        word_ids = word_ids[generator.random(len(word_ids), np.float32) < keep_probabilities[word_ids]]
        packed_pairs = _pack_pairs(word_ids, row_indices, context_ids, distance_weights)
        return _sum_packed_pairs(packed_pairs, corpus_weight / max(distance_weights), shape)

    window_size = len(distance_weights) // 2
    blocks = stream.iterate_blocks(min(_PAIRS_PER_BLOCK // window_size, _MAX_WORDS_PER_BLOCK))
    thread_count = min(torch.get_num_threads(), _MAX_THREAD_COUNT)
    # Partial sums of similar size are merged, as in a merge sort, so that a count is not copied once for each block.
    partial_sums: list[sparse.csr_array] = []
    with ThreadPoolExecutor(thread_count) as pool:
        while block_batch := list(itertools.islice(blocks, thread_count)):
            for counts in pool.map(count_block, block_batch):
                while partial_sums and partial_sums[-1].nnz <= 2 * counts.nnz:
                    counts = _prune_counts(partial_sums.pop() + counts)
                partial_sums.append(counts)
    return _prune_counts(sum(reversed(partial_sums), sparse.csr_array(shape, dtype=np.float32)))


def _pack_pairs(
    word_ids: np.ndarray, row_indices: np.ndarray, context_ids: np.ndarray, distance_weights: Sequence[int]
) -> np.ndarray:
    """Return one packed int64 for each (word, context) pair of a block."""
    window_size = len(distance_weights) // 2
    is_word = word_ids != BOUNDARY_ID
    rows = row_indices[word_ids[is_word]]
    # `window_size` padding positions before each document keep other documents out of its windows.
    document_indices = (~is_word).cumsum()[is_word]
    padded_positions = np.arange(len(rows)) + window_size * (1 + document_indices)
    padded_contexts = np.full(padded_positions.max(initial=window_size) + window_size + 1, NO_CONTEXT, np.int64)
    padded_contexts[padded_positions] = context_ids[rows]

    windows = sliding_window_view(padded_contexts << _FIELD_BITS, 2 * window_size + 1)
    packed_pairs = windows[padded_positions - window_size]
    packed_pairs |= (rows.astype(np.int64) << 2 * _FIELD_BITS)[:, None]
    # Both `NO_CONTEXT` and the -1 that replaces a zero weight set the sign bit, which marks a pair for removal.
    packed_pairs |= np.array([weight or -1 for weight in distance_weights])
    return packed_pairs[packed_pairs >= 0]


def _sum_packed_pairs(packed_pairs: np.ndarray, scale: float, shape: tuple[int, int]) -> sparse.csr_array:
    """Sum the distance weights of each matrix cell, and multiply by `scale`. This sorts `packed_pairs` in place."""
    # Sorting makes the pairs of each cell contiguous, and puts the cells in CSR order.
    packed_pairs.sort()
    cells = packed_pairs >> _FIELD_BITS
    last_indices = np.flatnonzero(np.diff(cells, append=-1))
    cumulative_weights = (packed_pairs & _FIELD_MASK).cumsum()[last_indices]
    values = np.diff(cumulative_weights, prepend=0).astype(np.float32) * np.float32(scale)
    cells = cells[last_indices]
    columns = (cells & _FIELD_MASK).astype(np.int32)
    row_offsets = cells.searchsorted(np.arange(shape[0] + 1) << _FIELD_BITS).astype(np.int32)
    return sparse.csr_array((values, columns, row_offsets), shape)


def _prune_counts(counts: sparse.csr_array) -> sparse.csr_array:
    """Remove the smallest counts in place if there are more than `_MAX_NONZERO_COUNT`."""
    if counts.nnz > _MAX_NONZERO_COUNT:
        removed_fraction = 1 - _PRUNED_FRACTION * _MAX_NONZERO_COUNT / counts.nnz
        threshold = np.quantile(counts.data[::_QUANTILE_SAMPLE_STRIDE], removed_fraction)
        counts.data[counts.data <= threshold] = 0
        counts.eliminate_zeros()
    return counts


def compute_ppmi(counts: sparse.csr_array) -> sparse.csr_array:
    """Compute positive pointwise mutual information, weighted by the square root of the count as a confidence.

    Args:
        counts: Co-occurrence counts of shape (word_count, context_count). They are overwritten.

    Returns:
        The same matrix, which holds the weighted PPMI.
    """
    context_totals = counts.sum(0) ** _CONTEXT_SMOOTHING_EXPONENT
    context_probabilities = context_totals / max(context_totals.sum(), 1)
    expected_counts = np.repeat(counts.sum(1), np.diff(counts.indptr)) * context_probabilities[counts.indices]
    ppmi = np.log(counts.data / expected_counts).clip(min=0)
    counts.data = ppmi * np.sqrt(counts.data).clip(max=_MAX_CONFIDENCE_WEIGHT)
    counts.eliminate_zeros()
    return counts
