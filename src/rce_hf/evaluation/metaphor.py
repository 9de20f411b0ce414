"""Metaphor detection after Schneider et al. (2022): a learned space in which cosine distance is metaphoricity."""

from dataclasses import dataclass

import numpy as np
import torch
from sklearn.preprocessing import scale
from torch import Tensor, nn
from torch.nn import functional

from rce_hf.data.tables import parse_binary_label
from rce_hf.evaluation import metrics
from rce_hf.evaluation.base_tasks import VectorTask, check_class_labels
from rce_hf.evaluation.embeddings import Embedding
from rce_hf.evaluation.results import Score, aggregate_scores
from rce_hf.evaluation.splits import create_stratified_folds
from rce_hf.utils.options import define_option

_LAYER_SIZES = (300, 150, 50)
_STEP_COUNT = 150
_BATCH_SIZE = 128
_LEARNING_RATE = 1e-3


@dataclass(kw_only=True)
class Metaphor(VectorTask):
    """A table with the columns adjective, noun and label (1 for a metaphor, otherwise 0)."""

    folds: int = define_option(10, "the number of cross-validation folds", minimum=2)

    def _load_data(self) -> str:
        columns = {"adjective": (), "noun": (), "label": ()}
        rows = dict.fromkeys(self.read_rows(self.data, columns, label=parse_binary_label))
        adjectives, nouns, labels = zip(*rows, strict=True)
        check_class_labels(labels, "label", min_row_count=self.folds)
        self.pair_indices = np.stack(self.index_words(adjectives, nouns), axis=1)
        self.labels = np.array(labels)
        return f"{len(rows):,} phrases, of which {sum(labels):,} are metaphors, in {self.folds} folds."

    def _compute_scores(self, vectors: np.ndarray, embedding: Embedding) -> dict[str, Score]:
        standardized_vectors = scale(vectors.astype(float))
        pair_vectors = torch.from_numpy(standardized_vectors[self.pair_indices]).float()
        labels = torch.from_numpy(self.labels)
        runs = []
        for seed, (train_indices, test_indices) in enumerate(create_stratified_folds(self.labels, self.folds)):
            with torch.random.fork_rng([]):
                torch.manual_seed(seed)
                projection = _train_projection(pair_vectors[train_indices], labels[train_indices])
            distances = _compute_distances(projection, pair_vectors)
            # This threshold predicts the true fraction of metaphors on the training set.
            threshold = np.quantile(distances[train_indices], 1 - self.labels[train_indices].mean())
            runs.append(_compute_metrics(distances[test_indices], self.labels[test_indices], threshold))
        metaphor_fraction = self.labels.mean()
        majority_fraction = max(metaphor_fraction, 1 - metaphor_fraction)
        return aggregate_scores(runs, {"accuracy": majority_fraction, "average_precision": metaphor_fraction})


def _train_projection(pair_vectors: Tensor, labels: Tensor) -> nn.Module:
    """Train one network for adjectives and nouns, on `pair_vectors` of shape (phrase_count, 2, vector_size)."""
    first_size, second_size, output_size = _LAYER_SIZES
    projection = nn.Sequential(
        nn.Linear(pair_vectors.shape[2], first_size),
        nn.ReLU(),
        nn.Linear(first_size, second_size),
        nn.ReLU(),
        nn.Linear(second_size, output_size),
    )
    optimizer = torch.optim.Adam(projection.parameters(), _LEARNING_RATE)
    # The loss takes 1 for a similar pair, which is a literal phrase, and -1 for a dissimilar pair.
    targets = 1 - 2 * labels
    for _ in range(_STEP_COUNT):
        batch_indices = torch.randint(len(pair_vectors), (_BATCH_SIZE,))
        optimizer.zero_grad()
        adjectives, nouns = projection(pair_vectors[batch_indices]).unbind(dim=1)
        functional.cosine_embedding_loss(adjectives, nouns, targets[batch_indices]).backward()
        optimizer.step()
    return projection


@torch.no_grad()
def _compute_distances(projection: nn.Module, pair_vectors: Tensor) -> np.ndarray:
    """Return the cosine distance between the projected words of each phrase, of shape (phrase_count,)."""
    adjectives, nouns = projection(pair_vectors).unbind(dim=1)
    return 1 - functional.cosine_similarity(adjectives, nouns).numpy()


def _compute_metrics(distances: np.ndarray, labels: np.ndarray, threshold: float) -> dict[str, float]:
    predictions = [str(int(distance > threshold)) for distance in distances]
    references = [[str(label)] for label in labels]
    accuracy = metrics.Accuracy().compute(predictions=predictions, references=references)
    return accuracy | metrics.AveragePrecision().compute(predictions=distances, references=labels)
