"""The metrics, as `evaluate.Metric` classes that need no network: `TopK().compute(predictions=..., references=...)`.

The docstring of each class lists the arguments and the result of its `compute` method.
"""

from collections.abc import Sequence
from typing import Any

import evaluate
import numpy as np
import torch
from datasets import Features, List, Value
from scipy.stats import spearmanr
from seqeval.metrics.sequence_labeling import get_entities
from sklearn import metrics as sklearn_metrics
from sklearn.preprocessing import normalize

from rce_hf.data.entity_tags import OUTSIDE_TAG, map_to_iobes
from rce_hf.utils.errors import InputError

_Vectors = Sequence[Sequence[float]] | np.ndarray
_TagSequences = Sequence[Sequence[str]]

_STRING_FEATURE = Value("string")
_FLOAT_FEATURE = Value("float64")
_INTEGER_FEATURE = Value("int32")
_VECTOR_FEATURE = List(Value("float32"))
# Limits the number of rows of the similarity matrix in memory.
_QUERY_BATCH_SIZE = 256
_NO_CATEGORY_ID = -1


class _Metric(evaluate.Metric):
    """Keeps its inputs in memory, unless several processes share them through cache files."""

    _prediction_feature: Value | List
    _reference_feature: Value | List = _STRING_FEATURE

    def __init__(self, **kwargs: Any) -> None:
        kwargs.setdefault("keep_in_memory", kwargs.get("num_process", 1) == 1)
        super().__init__(**kwargs)

    def _info(self) -> evaluate.MetricInfo:
        features = Features({"predictions": self._prediction_feature, "references": self._reference_feature})
        return evaluate.MetricInfo(description=self.__doc__, citation="", inputs_description="", features=features)


class TopK(_Metric):
    """The fraction of a word's `k` nearest neighbors that are in its category.

    By default it follows the RCE paper: neighbors are searched among `predictions`, and the mean is over words. With
    `others` it follows Stringham and Izbicki: they are searched in the whole vocabulary, and the mean is over
    categories.

    Args:
        predictions: Word vectors of shape (word_count, vector_size).
        references: The category of each word.
        k: The number of neighbors.
        distance: "euclidean" or "cosine".
        others: The vectors of the rest of the vocabulary, of shape (other_count, vector_size).

    Returns:
        `topk`, its `chance` level, and the value of each word in `by_word`, of shape (word_count,).
    """

    _prediction_feature = _VECTOR_FEATURE

    def _compute(
        self,
        predictions: _Vectors,
        references: Sequence[str],
        k: int = 3,
        distance: str = "euclidean",
        others: _Vectors | None = None,
    ) -> dict[str, Any]:
        vectors = _concatenate_vectors(predictions, others, distance)
        category_ids = _encode_categories(references)
        word_count = len(category_ids)
        padded_category_ids = np.pad(category_ids, (0, len(vectors) - word_count), constant_values=_NO_CATEGORY_ID)
        neighbor_indices = _find_nearest_neighbors(vectors, word_count, k, distance)
        word_scores = (padded_category_ids[neighbor_indices] == category_ids[:, None]).mean(axis=1)
        word_chance_levels = (np.bincount(category_ids)[category_ids] - 1) / (len(vectors) - 1)
        if others is None:
            score = float(word_scores.mean())
            chance = float(word_chance_levels.mean())
        else:
            score = _compute_macro_average(word_scores, category_ids)
            chance = _compute_macro_average(word_chance_levels, category_ids)
        return {"topk": score, "chance": chance, "by_word": word_scores}


class OddOneOut(_Metric):
    """How often an outlier, added to `size` words of one category, is the farthest from the mean of the set.

    By default it follows the RCE paper: the outlier is from another category. With `others` it follows Stringham and
    Izbicki: the outlier is any word outside the category.

    Args:
        predictions: Word vectors of shape (word_count, vector_size).
        references: The category of each word.
        size: The number of words in a set, without the outlier. Smaller categories only supply outliers.
        distance: "euclidean" or "cosine".
        others: The vectors of the rest of the vocabulary, of shape (other_count, vector_size).
        draws: The number of sets to sample.
        seed: The seed of the sampling.

    Returns:
        `odd_one_out` and its `chance` level; `sets`, the word indices of shape (draws, size + 1), with the outlier
        last and with `others` numbered after `predictions`; and `found`, whether each outlier was detected.
    """

    _prediction_feature = _VECTOR_FEATURE

    def _compute(
        self,
        predictions: _Vectors,
        references: Sequence[str],
        size: int = 10,
        distance: str = "euclidean",
        others: _Vectors | None = None,
        draws: int = 1000,
        seed: int = 0,
    ) -> dict[str, Any]:
        vectors = _concatenate_vectors(predictions, others, distance)
        vocabulary_size = None if others is None else len(vectors)
        sets = _sample_outlier_sets(_encode_categories(references), size, draws, vocabulary_size, seed)
        set_vectors = vectors[sets]
        # Among unit vectors, the farthest from the mean also has the lowest cosine similarity to it.
        distances = np.linalg.norm(set_vectors - set_vectors.mean(axis=1, keepdims=True), axis=2)
        # The outlier is last, so a tie counts as an error.
        is_detected = distances.argmax(axis=1) == size
        return {"odd_one_out": float(is_detected.mean()), "chance": 1 / (size + 1), "sets": sets, "found": is_detected}


class WordSimilarity(_Metric):
    """The agreement of cosine similarities with human ratings.

    Args:
        predictions: The cosine similarity of each word pair.
        references: The rating of each pair, from 0 to `scale`.
        scale: The maximum possible rating.

    Returns:
        `spearman`, the rank correlation, which is 0 for a constant input; and `one_minus_error`, 1 minus the mean
        absolute error between the absolute cosine and `rating / scale`.
    """

    _prediction_feature = _FLOAT_FEATURE
    _reference_feature = _FLOAT_FEATURE

    def _compute(
        self, predictions: Sequence[float], references: Sequence[float], scale: float = 10
    ) -> dict[str, float]:
        cosines = np.array(list(predictions))
        ratings = np.array(list(references))
        has_constant_input = np.ptp(cosines) == 0 or np.ptp(ratings) == 0
        return {
            "spearman": 0.0 if has_constant_input else float(spearmanr(cosines, ratings).statistic),
            "one_minus_error": 1 - float(sklearn_metrics.mean_absolute_error(ratings / scale, abs(cosines))),
        }


class Accuracy(_Metric):
    """The fraction of correct predictions, where an example may have several correct labels.

    Args:
        predictions: The predicted label of each example, as a string.
        references: The list of correct labels of each example.

    Returns:
        `accuracy`, and `chance`, the accuracy of the best constant prediction.
    """

    _prediction_feature = _STRING_FEATURE
    _reference_feature = List(_STRING_FEATURE)

    def _compute(self, predictions: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
        label_sets = list(map(set, references))
        _, label_counts = np.unique([label for labels in label_sets for label in labels], return_counts=True)
        is_correct = [prediction in labels for prediction, labels in zip(predictions, label_sets, strict=True)]
        return {"accuracy": float(np.mean(is_correct)), "chance": float(label_counts.max() / len(label_sets))}


class AveragePrecision(_Metric):
    """The average precision of a binary classifier's scores.

    Args:
        predictions: The score of each example, higher for the positive class.
        references: The label of each example, 0 or 1.

    Returns:
        `average_precision`, and `chance`, the fraction of positive examples.
    """

    _prediction_feature = _FLOAT_FEATURE
    _reference_feature = _INTEGER_FEATURE

    def _compute(self, predictions: Sequence[float], references: Sequence[int]) -> dict[str, float]:
        labels = list(references)
        average_precision = sklearn_metrics.average_precision_score(labels, list(predictions))
        return {"average_precision": float(average_precision), "chance": float(np.mean(labels))}


class Entities(_Metric):
    """Token-level and entity-level scores of named entity tags.

    The scheme is IO, IOB1, IOB2, IOE1, IOE2, IOBES, BILOU or BMES, written as `B-PER`, `PER-B` or `B`.

    Args:
        predictions: The predicted tags of each sentence.
        references: The correct tags of each sentence.

    Returns:
        `token_accuracy` of the tokens' entity types; their micro-averaged `token_precision`, `token_recall` and
        `token_f1`, without `O`; and `entity_f1`, for which both the span and the type must match.
    """

    _prediction_feature = List(_STRING_FEATURE)
    _reference_feature = List(_STRING_FEATURE)

    def _compute(self, predictions: _TagSequences, references: _TagSequences) -> dict[str, float]:
        try:
            sentences = _convert_to_iobes([*predictions, *references])
        except InputError:
            # The predictions and the references may use different notations.
            sentences = _convert_to_iobes(list(predictions)) + _convert_to_iobes(list(references))
        predicted_tags = sentences[: len(predictions)]
        reference_tags = sentences[len(predictions) :]
        scores = _compute_token_scores(predicted_tags, reference_tags)
        return scores | {"entity_f1": _compute_entity_f1(predicted_tags, reference_tags)}


class Clusters(_Metric):
    """The agreement of a clustering with reference tags.

    Args:
        predictions: The cluster id of each word.
        references: The tag of each word.

    Returns:
        The adjusted `mutual_information`, and `purity`, the fraction of words with their cluster's most frequent tag.
    """

    _prediction_feature = _INTEGER_FEATURE

    def _compute(self, predictions: Sequence[int], references: Sequence[str]) -> dict[str, float]:
        tags = list(references)
        cluster_ids = list(predictions)
        contingency_matrix = sklearn_metrics.cluster.contingency_matrix(tags, cluster_ids)
        return {
            "mutual_information": float(sklearn_metrics.adjusted_mutual_info_score(tags, cluster_ids)),
            "purity": float(contingency_matrix.max(axis=0).sum() / len(tags)),
        }


class Perplexity(_Metric):
    """The perplexity of a language model.

    Args:
        predictions: The natural logarithm of the probability of each word of `references`.
        references: The words of the test text.

    Returns:
        `perplexity`, and `chance`, the perplexity of the unigram model of `references`.
    """

    _prediction_feature = _FLOAT_FEATURE

    def _compute(self, predictions: Sequence[float], references: Sequence[str]) -> dict[str, float]:
        _, word_counts = np.unique(list(references), return_counts=True)
        probabilities = word_counts / len(references)
        unigram_entropy = -(probabilities * np.log(probabilities)).sum()
        cross_entropy = -np.mean(list(predictions))
        return {"perplexity": float(np.exp(cross_entropy)), "chance": float(np.exp(unigram_entropy))}


def _concatenate_vectors(word_vectors: _Vectors, other_vectors: _Vectors | None, distance: str) -> np.ndarray:
    """Return `word_vectors` followed by `other_vectors` in float32, L2-normalized for the cosine distance."""
    if distance not in ("euclidean", "cosine"):
        raise ValueError(f"`distance` must be 'euclidean' or 'cosine', not {distance!r}.")
    vectors = np.array(list(word_vectors), np.float32)
    if other_vectors is not None and len(other_vectors):
        vectors = np.concatenate([vectors, np.array(list(other_vectors), np.float32)])
    return normalize(vectors, copy=False) if distance == "cosine" else vectors


def _encode_categories(categories: Sequence[str]) -> np.ndarray:
    """Replace each category with an id from 0."""
    _, category_ids = np.unique(list(categories), return_inverse=True)
    return category_ids


def _compute_macro_average(values: np.ndarray, category_ids: np.ndarray) -> float:
    return float(np.mean([values[category_ids == category_id].mean() for category_id in np.unique(category_ids)]))


def _find_nearest_neighbors(vectors: np.ndarray, query_count: int, k: int, distance: str) -> np.ndarray:
    """Return the indices of the `k` nearest other rows, for each of the first `query_count` rows of `vectors`."""
    # Minimizing |q - v|^2 over v is equivalent to maximizing q.v - |v|^2 / 2.
    half_squared_norms = (vectors**2).sum(axis=1) / 2 if distance == "euclidean" else 0
    neighbor_count = min(k, len(vectors) - 1)
    neighbor_indices = np.empty((query_count, neighbor_count), int)
    for start in range(0, query_count, _QUERY_BATCH_SIZE):
        query_indices = np.arange(start, min(start + _QUERY_BATCH_SIZE, query_count))
        similarities = vectors[query_indices] @ vectors.T - half_squared_norms
        # A word is not its own neighbor.
        similarities[query_indices - start, query_indices] = -np.inf
        neighbor_indices[query_indices] = torch.from_numpy(similarities).topk(neighbor_count).indices.numpy()
    return neighbor_indices


def _sample_outlier_sets(
    category_ids: np.ndarray, set_size: int, set_count: int, vocabulary_size: int | None, seed: int
) -> np.ndarray:
    """Return word indices of shape (set_count, set_size + 1): words of one category, followed by an outlier.

    The outlier is any index below `vocabulary_size` outside the category, or if that is None, from another category.
    """
    category_count = category_ids.max() + 1
    members = [np.flatnonzero(category_ids == category_id) for category_id in range(category_count)]
    eligible_ids = [category_id for category_id, indices in enumerate(members) if len(indices) >= set_size]
    if category_count < 2 or not eligible_ids:
        raise ValueError(f"Odd-One-Out needs two categories, and one of them with {set_size} words.")
    generator = np.random.default_rng(seed)
    if len(eligible_ids) > set_count:
        eligible_ids = generator.choice(eligible_ids, set_count, replace=False).tolist()
    sets = np.empty((set_count, set_size + 1), int)
    # `np.resize` cycles through the categories, so that they have equal weight.
    for set_index, category_id in enumerate(np.resize(eligible_ids, set_count)):
        if vocabulary_size is None:
            outlier_category_id = (category_id + generator.integers(1, category_count)) % category_count
            outlier_index = generator.choice(members[outlier_category_id])
        else:
            outlier_index = generator.integers(vocabulary_size)
            while outlier_index in members[category_id]:
                outlier_index = generator.integers(vocabulary_size)
        sets[set_index] = [*generator.choice(members[category_id], set_size, replace=False), outlier_index]
    return sets


def _convert_to_iobes(sentences: _TagSequences) -> list[list[str]]:
    iobes_tags = map_to_iobes(tag for tags in sentences for tag in tags)
    return [[iobes_tags[tag] for tag in tags] for tags in sentences]


def _extract_entity_types(iobes_tags: _TagSequences) -> np.ndarray:
    """Return the tag of each token without its position marker."""
    return np.array([tag.split("-", 1)[-1] for sentence_tags in iobes_tags for tag in sentence_tags])


def _compute_token_scores(predicted_tags: _TagSequences, reference_tags: _TagSequences) -> dict[str, float]:
    predicted_types = _extract_entity_types(predicted_tags)
    reference_types = _extract_entity_types(reference_tags)
    entity_types = sorted({*reference_types, *predicted_types} - {OUTSIDE_TAG})
    precision, recall, f1, _ = sklearn_metrics.precision_recall_fscore_support(
        reference_types, predicted_types, labels=entity_types, average="micro", zero_division=0
    )
    return {
        "token_accuracy": float((predicted_types == reference_types).mean()),
        "token_precision": float(precision),
        "token_recall": float(recall),
        "token_f1": float(f1),
    }


def _compute_entity_f1(predicted_tags: _TagSequences, reference_tags: _TagSequences) -> float:
    predicted_spans = set(get_entities(predicted_tags))
    reference_spans = set(get_entities(reference_tags))
    match_count = len(predicted_spans & reference_spans)
    return 2 * match_count / max(len(predicted_spans) + len(reference_spans), 1)
