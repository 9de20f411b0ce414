"""Word vectors from PPMI matrices.

Count vectors use a wide window and capture meaning; the n-gram memory is fitted to them by ridge regression. Grammar
vectors use the adjacent words and capture inflection and part of speech.
"""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from rce_hf.cooccurrence.counting import NO_CONTEXT, compute_ppmi
from rce_hf.cooccurrence.linear_algebra import (
    RidgeRegression,
    SparseMatrix,
    align_procrustes,
    compute_principal_components,
    whiten_vectors,
)
from rce_hf.cooccurrence.word_types import RELIABLE_COUNT, WordTypes, factorize_keys
from rce_hf.model.configuration_rce import RCEConfig
from rce_hf.model.rce_embedding import RCEEmbedding, hash_ngrams

# Count vectors.
_STEM_LENGTH = 5
# As in word2vec, a word is subsampled if it exceeds both this relative frequency and this count.
_SUBSAMPLING_FREQUENCY = 1e-4
_SUBSAMPLING_MIN_COUNT = 20
_NGRAM_PENALTY = 0.3
_REFINEMENT_COUNT = 2
_REFINEMENT_SOLVER_STEPS = 3
_MEMORY_SOLVER_STEPS = 6
_REFINEMENT_WHITENING = 0.85
_HASHING_BATCH_SIZE = 4096

# Grammar vectors.
_FUNCTION_WORD_COUNT = 200
_CONTEXT_SUFFIX_LENGTH = 2
# The weights of the relative positions -2 to 2.
_LEFT_CONTEXT_WEIGHTS = [1, 2, 0, 0, 0]
_RIGHT_CONTEXT_WEIGHTS = [0, 0, 0, 2, 1]
_SUFFIX_LENGTHS = (1, 2, 3, 4, 5)
_SUFFIX_PENALTY = 10
_SUFFIX_SOLVER_STEPS = 15

# Both.
_SVD_POWER_ITERATIONS = 2
_SVD_WHITENING = 0.5


@torch.no_grad()
def fit_count_vectors(
    embedding: RCEEmbedding,
    config: RCEConfig,
    word_types: WordTypes,
    *,
    vector_size: int,
    window_size: int,
    seed: int,
    is_trained: bool = False,
    extra_targets: Tensor | None = None,
) -> Tensor:
    """Compute count vectors from the stems around each word, and fit the n-gram memory to them.

    Args:
        embedding: The first `vector_size` dimensions of its memory, if it has one, are modified in place.
        config: The embedding's config.
        word_types: The words of the corpus.
        vector_size: The size of a count vector.
        window_size: The number of context words on each side.
        seed: The seed for subsampling and the randomized SVD.
        is_trained: Whether `embedding` comes from a checkpoint. If so, the count vectors are rotated onto its outputs,
            and the memory is fitted only to the remaining difference.
        extra_targets: Targets for the memory's other dimensions, of shape (word_count, embedding_size - vector_size).

    Returns:
        Unit vectors of shape (word_count, vector_size).
    """
    char_ids = torch.from_numpy(embedding.alphabet.spell(word_types.words))
    # The penalty makes related word forms share the component that their common n-grams can explain.
    ngram_regression = RidgeRegression(_build_ngram_matrix(char_ids, config), word_types.weights, _NGRAM_PENALTY)
    vectors = _compute_count_vectors(word_types, ngram_regression, vector_size, window_size, seed)

    output_scale = embedding.embedding_dim**0.5
    if is_trained:
        current_vectors = embedding.eval()(char_ids)[:, :vector_size]
        vectors = align_procrustes(current_vectors, vectors, word_types.weights)
        residuals = vectors * current_vectors.norm(dim=1).mean() - current_vectors
    else:
        residuals = vectors * output_scale
    if embedding.memory is not None:
        memory_weight = embedding.memory.weight
        memory_weight[:, :vector_size] += ngram_regression.solve(residuals, _MEMORY_SOLVER_STEPS) / output_scale
        if extra_targets is not None:
            memory_weight[:, vector_size:] += ngram_regression.solve(extra_targets, _MEMORY_SOLVER_STEPS)
    return vectors


def _compute_count_vectors(
    word_types: WordTypes, ngram_regression: RidgeRegression, vector_size: int, window_size: int, seed: int
) -> Tensor:
    counts = word_types.counts
    # Word forms with the same stem are one context, so that rare forms contribute too.
    stem_ids = word_types.assign_context_ids([key[:_STEM_LENGTH] for key in word_types.keys])
    distance_weights = [*range(1, window_size + 1), 0, *range(window_size, 0, -1)]
    keep_probabilities = np.sqrt(max(_SUBSAMPLING_FREQUENCY * counts.sum(), _SUBSAMPLING_MIN_COUNT) / counts)
    ppmi = SparseMatrix(compute_ppmi(word_types.count_contexts(stem_ids, distance_weights, keep_probabilities, seed)))
    vectors = _reduce_dimensions(ppmi, word_types.weights, vector_size, seed)

    word_indices = np.flatnonzero(stem_ids != NO_CONTEXT).astype(np.int32)
    counts_by_stem = sparse.coo_array(
        (counts[word_indices], (stem_ids[word_indices], word_indices)), shape=(ppmi.shape[1], len(counts))
    ).astype(np.float32)
    for _ in range(_REFINEMENT_COUNT):
        # The vector of a rare context is noisy. Smoothing over words with the same n-grams improves it.
        coefficients = ngram_regression.solve(vectors, _REFINEMENT_SOLVER_STEPS)
        smoothed_vectors = functional.normalize(ngram_regression.predict(coefficients))
        stem_vectors = functional.normalize(torch.from_numpy(counts_by_stem @ smoothed_vectors.numpy()))
        vectors = whiten_vectors(ppmi.multiply(stem_vectors), word_types.weights, _REFINEMENT_WHITENING)
    return vectors


def _build_ngram_matrix(char_ids: Tensor, config: RCEConfig) -> sparse.csr_array:
    """Build the (word_count, memory_rows) matrix that averages the memory rows of each word's n-grams."""
    batch_columns = []
    batch_ngram_counts = []
    for batch in char_ids.split(_HASHING_BATCH_SIZE):
        max_length = int(batch.count_nonzero(1).max())
        memory_indices, is_valid = hash_ngrams(
            batch[:, :max_length], config.memory_ngram_lengths, config.memory_rows, config.width
        )
        batch_columns.append(memory_indices[is_valid].int())
        batch_ngram_counts.append(is_valid.sum(1))
    ngram_counts = torch.cat(batch_ngram_counts).numpy()
    values = np.repeat(1 / ngram_counts.astype(np.float32), ngram_counts)
    columns = torch.cat(batch_columns).numpy()
    row_offsets = np.concatenate([[0], ngram_counts.cumsum()]).astype(np.int32)
    return sparse.csr_array((values, columns, row_offsets), shape=(len(ngram_counts), config.memory_rows))


def compute_grammar_vectors(word_types: WordTypes, vector_size: int, seed: int) -> Tensor:
    """Compute grammar vectors from the function words and suffixes directly before and after each word.

    Args:
        word_types: The words of the corpus.
        vector_size: The size of a grammar vector.
        seed: The seed for the randomized SVD.

    Returns:
        Unit vectors of shape (word_count, vector_size).
    """
    # The most frequent words are taken to be the function words. Any other word is represented by its suffix.
    function_words = word_types.keys[:_FUNCTION_WORD_COUNT]
    suffixes = [f"-{key[-_CONTEXT_SUFFIX_LENGTH:]}" for key in word_types.keys[_FUNCTION_WORD_COUNT:]]
    context_ids = word_types.assign_context_ids(function_words + suffixes)
    word_count = len(word_types.keys)
    keep_probabilities = np.ones(word_count)
    left_counts = word_types.count_contexts(context_ids, _LEFT_CONTEXT_WEIGHTS, keep_probabilities, seed)
    right_counts = word_types.count_contexts(context_ids, _RIGHT_CONTEXT_WEIGHTS, keep_probabilities, seed)
    ppmi = SparseMatrix(compute_ppmi(sparse.hstack([left_counts, right_counts], "csr")))
    vectors = _reduce_dimensions(ppmi, word_types.weights, vector_size, seed)

    # The rarer a word is, the more its vector is interpolated towards the prediction from its own suffixes.
    suffix_regression = RidgeRegression(_build_suffix_matrix(word_types.keys), torch.ones(word_count), _SUFFIX_PENALTY)
    predicted_vectors = suffix_regression.predict(suffix_regression.solve(vectors, _SUFFIX_SOLVER_STEPS))
    reliability = torch.from_numpy(word_types.counts / (word_types.counts + RELIABLE_COUNT)).float()
    return functional.normalize(predicted_vectors.lerp(vectors, reliability[:, None]))


def _build_suffix_matrix(words: list[str]) -> sparse.csr_array:
    """Build a (word_count, suffix_count) matrix with a one-hot block for each suffix length."""
    rows = np.arange(len(words), dtype=np.int32)
    blocks = []
    for length in _SUFFIX_LENGTHS:
        _, suffix_ids = factorize_keys([word[-length:] for word in words])
        blocks.append(sparse.csr_array((np.ones(len(words)), (rows, suffix_ids))))
    return sparse.hstack(blocks, "csr")


def _reduce_dimensions(ppmi: SparseMatrix, word_weights: Tensor, vector_size: int, seed: int) -> Tensor:
    components = compute_principal_components(ppmi, vector_size, _SVD_POWER_ITERATIONS, seed)
    return whiten_vectors(components, word_weights, _SVD_WHITENING)
