"""Tasks that probe word vectors for inflectional features with a classifier."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from rce_hf.evaluation import metrics
from rce_hf.evaluation.base_tasks import VectorTask, check_class_labels
from rce_hf.evaluation.embeddings import Embedding
from rce_hf.evaluation.results import Score, aggregate_scores
from rce_hf.evaluation.splits import Fold, create_grouped_folds, create_stratified_folds
from rce_hf.utils.options import define_option

_MLP_HIDDEN_SIZE = 128
_MLP_LEARNING_RATE = 3e-3
# The default of `MLPClassifier`.
_MLP_BATCH_SIZE = 200
_MLP_TARGET_STEP_COUNT = 1000
_MLP_MIN_EPOCHS = 10


@dataclass(kw_only=True)
class Declension(VectorTask):
    """A table with the columns nominative, genitive and declension."""

    folds: int = define_option(5, "the number of cross-validation folds", minimum=2)

    def _load_data(self) -> str:
        rows = dict.fromkeys(self.read_rows(self.data, {"nominative": (), "genitive": (), "declension": ("class",)}))
        nominatives, genitives, self.labels = zip(*rows, strict=True)
        check_class_labels(self.labels, "declension", min_row_count=self.folds)
        self.form_indices = np.stack(self.index_words(nominatives, genitives), axis=1)
        return f"{len(rows):,} nouns of {len(set(self.labels))} declensions, in {self.folds} folds."

    def _compute_scores(self, vectors: np.ndarray, embedding: Embedding) -> dict[str, Score]:
        row_count = len(self.labels)
        # The number of optimizer steps is roughly independent of the size of the data.
        epochs = max(_MLP_MIN_EPOCHS, _MLP_TARGET_STEP_COUNT * _MLP_BATCH_SIZE // max(row_count, _MLP_BATCH_SIZE))
        classifier = MLPClassifier(
            (_MLP_HIDDEN_SIZE,), learning_rate_init=_MLP_LEARNING_RATE, max_iter=epochs, random_state=0
        )
        concatenated_vectors = vectors[self.form_indices].reshape(row_count, -1)
        accepted_labels = [[label] for label in self.labels]
        splits = create_stratified_folds(self.labels, self.folds)
        return _cross_validate_probe(classifier, concatenated_vectors, self.labels, accepted_labels, splits)


@dataclass(kw_only=True)
class CaseNumber(VectorTask):
    """A table with the columns lemma, form, case and number."""

    folds: int = define_option(5, "the number of cross-validation folds, which are grouped by lemma", minimum=2)

    def _load_data(self) -> str:
        rows = dict.fromkeys(self.read_rows(self.data, {"lemma": (), "form": (), "case": (), "number": ()}))
        lemmas, forms, cases, numbers = zip(*rows, strict=True)
        self.labels = [f"{case} {number}" for case, number in zip(cases, numbers, strict=True)]
        check_class_labels(self.labels, "case and number", min_row_count=self.folds)
        # One form can fill several cells of a lemma's paradigm, and each of them is a correct prediction.
        labels_by_form = defaultdict(list)
        for lemma, form, label in zip(lemmas, forms, self.labels, strict=True):
            labels_by_form[lemma, form].append(label)
        self.accepted_labels = [labels_by_form[lemma, form] for lemma, form in zip(lemmas, forms, strict=True)]
        [self.form_indices] = self.index_words(forms)
        self.splits = create_grouped_folds(lemmas, self.folds, "lemmas")
        return f"{len(rows):,} forms of {len(set(lemmas)):,} lemmas, in {self.folds} folds."

    def _compute_scores(self, vectors: np.ndarray, embedding: Embedding) -> dict[str, Score]:
        classifier = LogisticRegression(max_iter=200, tol=1e-3)
        form_vectors = vectors[self.form_indices]
        return _cross_validate_probe(classifier, form_vectors, self.labels, self.accepted_labels, self.splits)


def _cross_validate_probe(
    classifier: ClassifierMixin,
    inputs: np.ndarray,
    labels: Sequence[str],
    accepted_labels: Sequence[list[str]],
    splits: Sequence[Fold],
) -> dict[str, Score]:
    """Train on `labels`, and count a prediction as correct if it is among the row's `accepted_labels`."""
    label_array = np.array(labels)
    runs = []
    for train_indices, test_indices in splits:
        pipeline = make_pipeline(StandardScaler(), classifier)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            pipeline.fit(inputs[train_indices], label_array[train_indices])
        predictions = pipeline.predict(inputs[test_indices]).tolist()
        references = [accepted_labels[index] for index in test_indices]
        runs.append(metrics.Accuracy().compute(predictions=predictions, references=references))
    chance = float(np.mean([run["chance"] for run in runs]))
    return aggregate_scores(runs, {"accuracy": chance})
