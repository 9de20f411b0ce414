"""Each metric is compared with a hand-computed value or with gensim, and with its chance level on random input."""

import math

import numpy as np
import pytest
from evaluate import Metric
from gensim.models import KeyedVectors
from pytest import approx

from rce_hf.evaluation import metrics

CATEGORY_COUNT = 8
CATEGORY_SIZE = 40
WORD_COUNT = CATEGORY_COUNT * CATEGORY_SIZE
VECTOR_SIZE = 16
CATEGORIES = np.repeat(list("abcdefgh"), CATEGORY_SIZE).tolist()


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


@pytest.fixture
def clustered_vectors():
    """Vectors with different norms around the centroid of each category."""
    centroids = np.repeat(sample_normal(CATEGORY_COUNT, VECTOR_SIZE, seed=1), CATEGORY_SIZE, axis=0)
    scale_factors = np.exp(sample_normal(WORD_COUNT, 1, seed=2) / 2)
    return (centroids * 0.7 + sample_normal(WORD_COUNT, VECTOR_SIZE)) * scale_factors


@pytest.fixture
def other_vectors():
    return sample_normal(500, VECTOR_SIZE, seed=3)


@pytest.fixture
def keyed_vectors(clustered_vectors, other_vectors):
    """All vectors in gensim, under the keys `w<index>`."""
    vectors = np.concatenate([clustered_vectors, other_vectors])
    model = KeyedVectors(VECTOR_SIZE)
    model.add_vectors([f"w{index}" for index in range(len(vectors))], vectors)
    return model


def test_euclidean_topk_in_one_dimension():
    # The nearest neighbors of 0, 1, 3, 10 are 1, 0, 1, 3.
    result = metrics.TopK().compute(predictions=[[0], [1], [3], [10]], references=list("aabb"), k=1)
    assert isinstance(metrics.TopK(), Metric)
    assert result["by_word"].tolist() == [1, 1, 0, 1]
    assert result["topk"] == 0.75
    assert result["chance"] == approx(1 / 3)


@pytest.mark.parametrize("uses_vocabulary", [False, True])
def test_cosine_topk_matches_gensim(clustered_vectors, other_vectors, keyed_vectors, uses_vocabulary):
    # The last category is smaller, so that the mean over categories differs from the mean over words.
    word_count = 300
    search_limit = None if uses_vocabulary else word_count
    word_scores = []
    for word_index in range(word_count):
        neighbors = keyed_vectors.most_similar(f"w{word_index}", topn=3, restrict_vocab=search_limit)
        neighbor_indices = [keyed_vectors.get_index(word) for word, _ in neighbors]
        is_match = [index < word_count and CATEGORIES[index] == CATEGORIES[word_index] for index in neighbor_indices]
        word_scores.append(np.mean(is_match))
    inputs = {"predictions": clustered_vectors[:word_count], "references": CATEGORIES[:word_count]}
    if uses_vocabulary:
        inputs["others"] = np.concatenate([clustered_vectors[word_count:], other_vectors])
        category_starts = range(0, word_count, CATEGORY_SIZE)
        expected = np.mean([np.mean(word_scores[start : start + CATEGORY_SIZE]) for start in category_starts])
    else:
        expected = np.mean(word_scores)
    assert metrics.TopK().compute(**inputs, distance="cosine")["topk"] == approx(expected)
    assert metrics.TopK().compute(**inputs)["topk"] != approx(expected)


def test_euclidean_odd_one_out_in_one_dimension():
    # With 0 and 10, the outliers 4 and 5 are near the mean. With 4 and 5, the outliers 0 and 10 are both detected.
    result = metrics.OddOneOut().compute(predictions=[[0], [10], [4], [5]], references=list("aabb"), size=2)
    assert result["odd_one_out"] == 0.5
    assert result["chance"] == approx(1 / 3)


@pytest.mark.parametrize("uses_vocabulary", [False, True])
def test_cosine_odd_one_out_matches_gensim(clustered_vectors, other_vectors, keyed_vectors, uses_vocabulary):
    others = other_vectors if uses_vocabulary else None
    result = metrics.OddOneOut().compute(
        predictions=clustered_vectors, references=CATEGORIES, distance="cosine", others=others, draws=200
    )
    word_sets = [[f"w{index}" for index in indices] for indices in result["sets"]]
    expected = np.mean([keyed_vectors.doesnt_match(words) == words[-1] for words in word_sets])
    assert result["odd_one_out"] == approx(expected)
    category_ids = result["sets"] // CATEGORY_SIZE
    outlier_category_ids = category_ids[:, -1]
    assert (category_ids[:, :-1] == category_ids[:, :1]).all()
    assert (outlier_category_ids != category_ids[:, 0]).all()
    assert (outlier_category_ids >= CATEGORY_COUNT).any() == uses_vocabulary
    assert all(len(set(words)) == 11 for words in word_sets)


@pytest.mark.parametrize(
    "variant", [{}, {"distance": "cosine"}, {"distance": "cosine", "others": sample_normal(WORD_COUNT, 64, seed=9)}]
)
def test_random_vectors_score_at_chance(variant):
    inputs = {"predictions": sample_normal(WORD_COUNT, 64), "references": CATEGORIES, **variant}
    topk = metrics.TopK().compute(**inputs)
    odd_one_out = metrics.OddOneOut().compute(**inputs, draws=3000)
    vocabulary_size = WORD_COUNT + len(variant.get("others", ()))
    assert topk["chance"] == approx((CATEGORY_SIZE - 1) / (vocabulary_size - 1))
    assert topk["topk"] == approx(topk["chance"], abs=0.03)
    assert odd_one_out["odd_one_out"] == approx(1 / 11, abs=0.03)


def test_odd_one_out_counts_ties_as_errors():
    result = metrics.OddOneOut().compute(predictions=np.ones((WORD_COUNT, 4)), references=CATEGORIES)
    assert result["odd_one_out"] == 0


def test_word_similarity():
    # The ranks differ by 1, 1, 0, so Spearman's correlation is 1 - 6 * 2 / 24. The errors are 0.1, 0.4, 0.1.
    result = metrics.WordSimilarity().compute(predictions=[0.1, -0.9, 0.7], references=[2, 5, 8])
    assert result == approx({"spearman": 0.5, "one_minus_error": 0.8})


def test_accuracy_accepts_any_reference_label():
    result = metrics.Accuracy().compute(predictions=list("abca"), references=[["a"], ["a", "b"], ["a"], ["c"]])
    assert result == {"accuracy": 0.5, "chance": 0.75}


def test_average_precision():
    result = metrics.AveragePrecision().compute(predictions=[4, 3, 2, 1], references=[1, 0, 1, 0])
    assert result == approx({"average_precision": (1 + 2 / 3) / 2, "chance": 0.5})


@pytest.mark.parametrize(("begin", "inside"), [("B-", "I-"), ("", "")])
def test_entities(begin, inside):
    references = [[f"{begin}PER", f"{inside}PER", "O", f"{begin}LOC"], [f"{begin}LOC", "O"]]
    predictions = [[f"{begin}PER", "O", "O", f"{begin}LOC"], ["O", "O"]]
    # Tokens: 4 in the references, 2 predicted, 2 correct. Entities: 3 in the references, 2 predicted, 1 correct.
    expected = {"token_accuracy": 4 / 6, "token_precision": 1, "token_recall": 0.5, "token_f1": 2 / 3, "entity_f1": 0.4}
    assert metrics.Entities().compute(predictions=predictions, references=references) == approx(expected)


def test_clusters():
    assert metrics.Clusters().compute(predictions=[5, 5, 2, 2], references=list("aabb"))["mutual_information"] == 1
    # The normalized mutual information is 0 here, and 1 for two of the six balanced assignments. Adjusted for that
    # expectation, it is (0 - 1/3) / (1 - 1/3).
    result = metrics.Clusters().compute(predictions=[0, 1, 0, 1], references=list("aabb"))
    assert result == approx({"mutual_information": -0.5, "purity": 0.5})


def test_perplexity():
    result = metrics.Perplexity().compute(predictions=[math.log(1 / 2), math.log(1 / 8)], references=["a", "b"])
    assert result == approx({"perplexity": 4, "chance": 2})
