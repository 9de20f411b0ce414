"""Tasks that measure whether semantically similar words have similar vectors."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.preprocessing import normalize

from rce_hf.data.tables import parse_number
from rce_hf.evaluation import metrics
from rce_hf.evaluation.base_tasks import VectorTask, check_class_labels
from rce_hf.evaluation.embeddings import Embedding
from rce_hf.evaluation.results import Score, aggregate_scores
from rce_hf.utils.errors import InputError
from rce_hf.utils.options import define_option

_COMMON_RATING_SCALES = (1, 4, 5, 6, 7, 10, 50, 100)
# The size of an Odd-One-Out set in Stringham and Izbicki's experiments, without its outlier.
_VOCABULARY_VARIANT_SET_SIZE = 3


class _CategoryTask(VectorTask):
    """The base class of tasks on words that each belong to one category."""

    def _load_data(self) -> str:
        rows = list(dict.fromkeys(self.read_rows(self.data, {"category": ("class", "group"), "word": ()})))
        self.categories = [category for category, _ in rows]
        check_class_labels(self.categories, "category", min_row_count=2)
        category_by_word: dict[str, str] = {}
        for category, word in rows:
            first_category = category_by_word.setdefault(word, category)
            if first_category != category:
                raise InputError(
                    f"{word!r} is in two categories, {first_category!r} and {category!r}. Remove it from one."
                )
        self.words = list(category_by_word)
        return f"{len(self.words):,} words in {len(set(self.categories))} categories."

    def _build_metric_variants(self, vectors: np.ndarray, embedding: Embedding) -> dict[str, dict[str, Any]]:
        """Return the keyword arguments of `Metric.compute` for each definition of the metric."""
        inputs = {"predictions": vectors, "references": self.categories}
        variants = {"euclidean": inputs, "cosine": inputs | {"distance": "cosine"}}
        task_words = set(map(embedding.fold_word, self.words))
        other_words = [word for word in embedding.vocabulary if embedding.fold_word(word) not in task_words]
        if other_words:
            variants["vocabulary"] = variants["cosine"] | {"others": embedding.encode(other_words)}
        return variants


@dataclass(kw_only=True)
class TopK(_CategoryTask):
    """A table with the columns category and word."""

    k: int = define_option(3, "the number of nearest neighbors", minimum=1)

    def _load_data(self) -> str:
        summary = super()._load_data()
        if self.k >= len(self.words):
            raise InputError(f"--k {self.k} exceeds the {len(self.words) - 1} neighbors that a word of the data has.")
        return summary

    def _compute_scores(self, vectors: np.ndarray, embedding: Embedding) -> dict[str, Score]:
        scores = {}
        for variant, arguments in self._build_metric_variants(vectors, embedding).items():
            run = metrics.TopK().compute(**arguments, k=self.k)
            scores[f"topk_{variant}"] = Score([run["topk"]], run["chance"])
        return scores


@dataclass(kw_only=True)
class OddOneOut(_CategoryTask):
    """A table with the columns category and word."""

    size: int = define_option(10, "the number of words of one category in a set, without the outlier", minimum=2)
    draws: int = define_option(1000, "the number of sets to sample for each seed", minimum=1)
    seeds: int = define_option(5, "the number of seeds to sample sets with", minimum=1)

    def _load_data(self) -> str:
        summary = super()._load_data()
        category_sizes = Counter(self.categories).values()
        if max(category_sizes) < self.size:
            raise InputError(f"No category has {self.size} words. Pass --size {max(category_sizes)} or less.")
        small_category_count = sum(size < self.size for size in category_sizes)
        if small_category_count:
            summary += f" {small_category_count} have fewer than {self.size} words, and only supply outliers."
        return summary

    def _compute_scores(self, vectors: np.ndarray, embedding: Embedding) -> dict[str, Score]:
        scores = {}
        for variant, arguments in self._build_metric_variants(vectors, embedding).items():
            set_size = min(self.size, _VOCABULARY_VARIANT_SET_SIZE) if variant == "vocabulary" else self.size
            runs = [
                metrics.OddOneOut().compute(**arguments, size=set_size, draws=self.draws, seed=seed)
                for seed in range(self.seeds)
            ]
            scores[f"odd_one_out_{variant}"] = Score([run["odd_one_out"] for run in runs], runs[0]["chance"])
        return scores


@dataclass(kw_only=True)
class Similarity(VectorTask):
    """A table with the columns word1, word2 and score."""

    scale: float | None = define_option(
        None, "the maximum possible score; by default the smallest common scale that fits the data", minimum=1
    )

    def _load_data(self) -> str:
        columns = {"word1": ("word 1",), "word2": ("word 2",), "score": ("similarity", "rating")}
        rows = self.read_rows(self.data, columns, score=parse_number)
        first_words, second_words, ratings = zip(*rows, strict=True)
        self.ratings = np.array(ratings)
        self.first_indices, self.second_indices = self.index_words(first_words, second_words)
        min_rating = min(ratings)
        max_rating = max(ratings)
        inferred_scale = next((scale for scale in _COMMON_RATING_SCALES if scale >= max_rating), max_rating)
        self.rating_scale = self.scale or inferred_scale
        if not 0 <= min_rating < max_rating <= self.rating_scale:
            raise InputError(
                f"The scores range from {min_rating:g} to {max_rating:g}. They must not all be equal, and must be "
                f"between 0 and {self.rating_scale:g}."
            )
        return f"{len(rows):,} pairs, rated from 0 to {self.rating_scale:g}."

    def _compute_scores(self, vectors: np.ndarray, embedding: Embedding) -> dict[str, Score]:
        unit_vectors = normalize(vectors)
        cosines = (unit_vectors[self.first_indices] * unit_vectors[self.second_indices]).sum(axis=1)
        run = metrics.WordSimilarity().compute(predictions=cosines, references=self.ratings, scale=self.rating_scale)
        # The median is the constant prediction with the lowest mean absolute error.
        constant_error = abs(self.ratings - np.median(self.ratings)).mean() / self.rating_scale
        return aggregate_scores([run], {"spearman": 0, "one_minus_error": 1 - constant_error})
