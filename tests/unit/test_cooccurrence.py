"""Word streams, co-occurrence counting and linear algebra, checked against reference implementations."""

import itertools
import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import sparse

from rce_hf import RCETokenizer
from rce_hf.cooccurrence import counting
from rce_hf.cooccurrence.linear_algebra import RidgeRegression, SparseMatrix, compute_principal_components
from rce_hf.data import word_stream
from rce_hf.data.word_stream import BOUNDARY_ID, WordStream, write_stream


def build_stream(directory, *corpora, weights=None):
    write_stream(directory, [("", text.split("\n")) for text in corpora], RCETokenizer())
    return WordStream(directory, weights)


def read_words(stream):
    return [stream.words[index] for index in stream.read_ids(range(len(stream)))]


def test_a_stream_stores_tokenized_words_and_a_boundary_after_each_document(tmp_path):
    long_line = "ab, " * 60_000
    stream = build_stream(tmp_path, f"\ufeffCafe\u0301 l'eau,\xa0x\n中文\n\n \n\n{long_line}")
    assert read_words(stream) == ["Café", "l'eau", ",", "x", "中", "文", "", *["ab", ","] * 60_000, ""]
    assert (stream.summaries[0].words, stream.summaries[0].documents) == (120_006, 2)


def test_words_beyond_the_limit_are_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(word_stream, "MAX_WORDS", 2)
    stream = build_stream(tmp_path, "a b c a c d c")
    assert (read_words(stream), stream.evicted_count) == (["a", "", "c", "a", "c", "", "c", ""], 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ids", "stream.json"]


def test_the_limit_evicts_the_rarest_words_in_any_corpus_order(tmp_path, monkeypatch):
    monkeypatch.setattr(word_stream, "MAX_WORDS", 30)
    # Each `spread` word occurs at most once in a segment, and is frequent only in total.
    first_lines = [f"rare{index} rare{index} spread{index % 20} \ud800" for index in range(400)]
    second_lines = ["late late late"] * 10
    expected_counts = Counter(" ".join(first_lines + second_lines).split())
    vocabularies = []
    for corpora in ([first_lines, second_lines], [second_lines, first_lines]):
        stream = build_stream(tmp_path, *map("\n".join, corpora))
        vocabulary = stream.words[1:]
        assert sorted(map(expected_counts.get, vocabulary)) == sorted(expected_counts.values())[-30:]
        corpus_words = [word for lines in corpora for word in [*" ".join(lines).split(), ""]]
        assert read_words(stream) == [word if word in vocabulary else "" for word in corpus_words]
        vocabularies.append(vocabulary)
    assert vocabularies[0] == vocabularies[1]


def test_memory_does_not_grow_with_the_number_of_distinct_words(tmp_path, monkeypatch):
    monkeypatch.setattr(word_stream, "MAX_WORDS", 1000)
    tokenizer = RCETokenizer()
    tokenizer.lexicon.split_words("")
    peak_bytes = []
    for word_count in (3000, 30_000):
        tracemalloc.start()
        write_stream(tmp_path, [("", (f"word{index}" for index in range(word_count)))], tokenizer)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < 1.5 * peak_bytes[0]


def test_the_digest_covers_words_of_earlier_segments(tmp_path, monkeypatch):
    monkeypatch.setattr(word_stream, "MAX_WORDS", 2)
    digests = {build_stream(tmp_path, f"a b {word}\nd").summaries[0].digest for word in "xy"}
    assert len(digests) == 2


def test_weights_scale_the_counts_of_each_corpus(tmp_path):
    stream = build_stream(tmp_path, "a " * 999, "b " * 99, weights=[1, 3])
    assert stream.compute_weighted_counts()[2] / stream.compute_weighted_counts()[1] == pytest.approx(3, rel=0.01)


def build_random_stream(directory):
    generator = random.Random(0)
    documents = [generator.choices("abcdefghijkl", range(12, 0, -1), k=generator.randint(1, 60)) for _ in range(40)]
    return build_stream(directory, "\n\n".join(map(" ".join, documents))), documents


def compute_dense_counts(stream, context_ids, distance_weights):
    row_indices = np.arange(len(stream.words), dtype=np.int32)
    keep_probabilities = np.ones(len(row_indices))
    counts = counting.count_cooccurrences(
        stream, row_indices, keep_probabilities, context_ids, distance_weights, seed=0
    )
    return counts.toarray()


def compute_reference_counts(stream, documents, context_ids, distance_weights):
    counts = np.zeros((len(context_ids), context_ids.max() + 1))
    window_size = len(distance_weights) // 2
    for document in documents:
        word_ids = [stream.words.index(word) for word in document]
        for position, word_id in enumerate(word_ids):
            for context_position, weight in enumerate(distance_weights, position - window_size):
                if not 0 <= context_position < len(word_ids):
                    continue
                context_id = context_ids[word_ids[context_position]]
                if context_id != counting.NO_CONTEXT:
                    counts[word_id, context_id] += weight / max(distance_weights)
    return counts


@pytest.mark.parametrize("distance_weights", [[1, 2, 3, 0, 3, 2, 1], [1, 2, 0, 0, 0]])
@pytest.mark.parametrize("thread_count", [1, 2])
def test_counts_match_a_loop_over_all_pairs(tmp_path, distance_weights, thread_count, monkeypatch):
    stream, documents = build_random_stream(tmp_path)
    # Four contexts, and `NO_CONTEXT` for every fifth word.
    context_ids = np.arange(len(stream.words), dtype=np.int32) % 5 - 1
    expected = compute_reference_counts(stream, documents, context_ids, distance_weights)
    np.testing.assert_allclose(compute_dense_counts(stream, context_ids, distance_weights), expected, rtol=1e-5)

    # One block for each document.
    document_ends = np.flatnonzero(stream.read_ids(range(len(stream))) == BOUNDARY_ID) + 1
    blocks = [(range(start, end), 1.0) for start, end in itertools.pairwise([0, *document_ends])]
    monkeypatch.setattr(stream, "iterate_blocks", lambda size: iter(blocks))
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    np.testing.assert_allclose(compute_dense_counts(stream, context_ids, distance_weights), expected, rtol=1e-5)


def test_pruning_removes_only_the_smallest_counts(tmp_path, monkeypatch):
    stream, _ = build_random_stream(tmp_path)
    context_ids = np.arange(len(stream.words), dtype=np.int32)
    full_counts = compute_dense_counts(stream, context_ids, [1, 0, 1])
    monkeypatch.setattr(counting, "_MAX_NONZERO_COUNT", 60)
    pruned_counts = compute_dense_counts(stream, context_ids, [1, 0, 1])
    assert 20 < np.count_nonzero(pruned_counts) <= 60
    assert pruned_counts[pruned_counts > 0].min() > full_counts[pruned_counts == 0].max()


def test_ridge_regression_solves_the_normal_equations():
    features = sparse.random_array((80, 30), density=0.2, format="csr", dtype=np.float32, rng=0)
    weights = torch.rand(80) + 0.5
    targets = torch.randn(80, 3)
    dense = torch.from_numpy(features.toarray())
    expected = torch.linalg.solve(dense.T * weights @ dense + 0.3 * torch.eye(30), dense.T * weights @ targets)
    regression = RidgeRegression(features, weights, 0.3)
    torch.testing.assert_close(regression.solve(targets, 40), expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(regression.predict(expected), dense @ expected)


def test_principal_components_match_the_full_svd():
    matrix = torch.randn(90, 60) * 0.8 ** torch.arange(60)
    left, singular_values, _ = torch.linalg.svd(matrix)
    sparse_matrix = SparseMatrix(sparse.csr_array(matrix.numpy()))
    actual = compute_principal_components(sparse_matrix, 5, power_iterations=2, seed=0)
    torch.testing.assert_close(actual.abs(), (left[:, :5] * singular_values[:5]).abs(), rtol=0, atol=1e-3)
