"""K-means clustering of word vectors, and the task that compares the clusters with a treebank's tags."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

from rce_hf.evaluation import metrics
from rce_hf.evaluation.base_tasks import TaggedTask, VectorTask
from rce_hf.evaluation.embeddings import Embedding
from rce_hf.evaluation.results import Score, aggregate_scores
from rce_hf.utils.errors import InputError
from rce_hf.utils.options import define_option

_NEIGHBOR_COUNT = 5


def cluster_vectors(vectors: np.ndarray, cluster_count: int, seed: int = 0) -> np.ndarray:
    """Run k-means on L2-normalized vectors.

    Args:
        vectors: An array of shape (word_count, vector_size).
        cluster_count: The k of k-means.
        seed: The seed of the initial centroids.

    Returns:
        The cluster id of each vector, of shape (word_count,).
    """
    return KMeans(cluster_count, n_init=3, random_state=seed).fit_predict(normalize(vectors))


@dataclass(kw_only=True)
class Clusters(VectorTask, TaggedTask):
    """CoNLL-U or CoNLL. Its most frequent words are clustered, and each is labeled with its most frequent tag."""

    features: list[str] | None = define_option(
        None, "the CoNLL-U features to append to each tag, such as Case Number, or all"
    )
    count: int = define_option(1000, "the number of most frequent words to cluster", minimum=2)
    clusters: int = define_option(10, "the k of k-means", minimum=2)
    seeds: int = define_option(5, "the number of k-means runs", minimum=1)

    def _load_data(self) -> str:
        tag_counts: dict[str, Counter[str]] = defaultdict(Counter)
        for sentence in self.read_tagged_data(self.data, self.features):
            for word, tag in sentence:
                if any(map(str.isalpha, word)):
                    tag_counts[word][tag] += 1
        self.words = sorted(tag_counts, key=lambda word: -tag_counts[word].total())[: self.count]
        self.tags = [tag_counts[word].most_common(1)[0][0] for word in self.words]
        word_count = len(self.words)
        if word_count <= self.clusters:
            raise InputError(f"{word_count} distinct words are too few for --clusters {self.clusters}.")
        return f"The {word_count:,} most frequent words, with {len(set(self.tags))} tags, in {self.clusters} clusters."

    def _compute_scores(self, vectors: np.ndarray, embedding: Embedding) -> dict[str, Score]:
        metric = metrics.Clusters()
        assignments = [cluster_vectors(vectors, self.clusters, seed) for seed in range(self.seeds)]
        runs = [metric.compute(predictions=cluster_ids, references=self.tags) for cluster_ids in assignments]
        shuffled_ids = np.random.default_rng(0).permutation(assignments[0])
        chance_purity = metric.compute(predictions=shuffled_ids, references=self.tags)["purity"]
        scores = aggregate_scores(runs, {"mutual_information": 0, "purity": chance_purity})

        topk = metrics.TopK().compute(predictions=vectors, references=self.tags, k=_NEIGHBOR_COUNT, distance="cosine")
        scores["neighbors_with_same_tag"] = Score([topk["topk"]], topk["chance"])
        return scores
