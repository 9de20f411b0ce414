"""Chiasmus detection after Schneider et al. (2021): classify four words A B B' A' as a deliberate inversion or not."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize

from rce_hf.data.files import get_loadable_file, read_json_lines
from rce_hf.data.records import iterate_records
from rce_hf.data.tables import parse_binary_label
from rce_hf.evaluation import metrics
from rce_hf.evaluation.base_tasks import VectorTask, check_class_labels
from rce_hf.evaluation.embeddings import Embedding
from rce_hf.evaluation.input_validation import is_path
from rce_hf.evaluation.results import Score
from rce_hf.evaluation.splits import create_stratified_folds
from rce_hf.model import rce_alphabet
from rce_hf.utils.errors import InputError
from rce_hf.utils.options import define_option

# The terms of a candidate are its words A, B, B' and A'.
_TERM_COUNT = 4
_HARD_PUNCTUATION = set(".!?;:()।")
_SOFT_PUNCTUATION = {","}
_NGRAM_SIZES = (2, 3)
# The number of tokens before A and after A' that the n-gram features include.
_NGRAM_CONTEXT_SIZE = 2


class _Candidate(NamedTuple):
    label: int
    terms: list[str]
    features: list[float]


@dataclass(kw_only=True)
class Chiasmus(VectorTask):
    """JSON Lines with the keys label (0 or 1), tokens, positions (0-based, of A B B' A') and optionally lemmas."""

    folds: int = define_option(5, "the number of cross-validation folds", minimum=2)

    def _load_data(self) -> str:
        records: Iterable[tuple[int, Any]]
        if is_path(self.data):
            records = read_json_lines(get_loadable_file(self.data), self.encoding)
        else:
            records = enumerate(iterate_records(self.data), 1)
        candidates = [_parse_candidate(line_number, record) for line_number, record in records]
        if not candidates:
            raise InputError("The data has no rows.")
        self.labels = np.array([candidate.label for candidate in candidates])
        self.features = np.array([candidate.features for candidate in candidates])
        check_class_labels(self.labels.tolist(), "label", min_row_count=self.folds)
        term_columns = zip(*(candidate.terms for candidate in candidates), strict=True)
        self.term_indices = self.index_words(*term_columns)
        return f"{len(self.labels):,} candidates, of which {self.labels.sum():,} are chiasmi, in {self.folds} folds."

    def _compute_scores(self, vectors: np.ndarray, embedding: Embedding) -> dict[str, Score]:
        unit_vectors = normalize(vectors)
        distance_columns = [
            1 - (unit_vectors[first_indices] * unit_vectors[second_indices]).sum(axis=1)
            for first_indices, second_indices in itertools.combinations(self.term_indices, 2)
        ]
        distances = np.stack(distance_columns, axis=1)
        return {
            "average_precision_vectors": self._cross_validate_classifier(distances),
            "average_precision_all": self._cross_validate_classifier(np.hstack([distances, self.features])),
            "average_precision_no_vectors": self._cross_validate_classifier(self.features),
        }

    def _cross_validate_classifier(self, inputs: np.ndarray) -> Score:
        """Return the average precision of a logistic regression on `inputs` of shape (candidate_count, input_size)."""
        precisions = []
        for train_indices, test_indices in create_stratified_folds(self.labels, self.folds):
            pipeline = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=1000))
            pipeline.fit(inputs[train_indices], self.labels[train_indices])
            logits = pipeline.decision_function(inputs[test_indices])
            run = metrics.AveragePrecision().compute(predictions=logits, references=self.labels[test_indices])
            precisions.append(run["average_precision"])
        return Score(precisions, self.labels.mean())


def _parse_candidate(line_number: int, record: Mapping[str, Any]) -> _Candidate:
    try:
        tokens = list(map(rce_alphabet.normalize_word, record["tokens"]))
        positions = list(record["positions"])
        lemmas = [rce_alphabet.normalize_word(lemma, lowercase=True) for lemma in record.get("lemmas") or tokens]
        if len(positions) != _TERM_COUNT or positions != sorted(set(positions)) or positions[0] < 0:
            raise ValueError(f"'positions' must be {_TERM_COUNT} strictly increasing, non-negative indices")
        if len(lemmas) != len(tokens):
            raise ValueError(f"'lemmas' has {len(lemmas)} items, but 'tokens' has {len(tokens)}")
        return _Candidate(
            label=parse_binary_label(str(record["label"])),
            terms=[tokens[position] for position in positions],
            features=_extract_features(tokens, lemmas, positions),
        )
    except KeyError as error:
        raise InputError(f"Line {line_number} of the data has no {error}.") from error
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        raise InputError(f"Line {line_number} of the data is not a valid candidate: {error}.") from error


def _extract_features(tokens: list[str], lemmas: list[str], positions: list[int]) -> list[float]:
    """Return which terms have equal lemmas, and Dubremetz and Nivre's surface features that need no word list."""
    a, b, b_prime, a_prime = positions
    left_span = slice(a + 1, b)
    middle_span = slice(b + 1, b_prime)
    right_span = slice(b_prime + 1, a_prime)
    side_tokens = tokens[left_span] + tokens[right_span]
    left_lemmas = lemmas[left_span]
    right_lemmas = lemmas[right_span]
    shared_lemma_count = sum(lemma in right_lemmas for lemma in left_lemmas)
    left_window = lemmas[max(a - _NGRAM_CONTEXT_SIZE, 0) : b + 1]
    right_window = lemmas[b_prime : a_prime + _NGRAM_CONTEXT_SIZE + 1]
    return [
        *(lemmas[first] == lemmas[second] for first, second in itertools.combinations(positions, 2)),
        sum(token in _HARD_PUNCTUATION for token in side_tokens),
        sum(token in _SOFT_PUNCTUATION for token in side_tokens),
        sum(token in _HARD_PUNCTUATION for token in tokens[middle_span]),
        sum(lemma in (lemmas[a], lemmas[b]) for lemma in left_lemmas + lemmas[middle_span] + right_lemmas),
        abs(len(left_lemmas) - len(right_lemmas)),
        a_prime - b,
        left_lemmas == right_lemmas,
        shared_lemma_count,
        shared_lemma_count / max(len(left_lemmas), 1),
        *(len(_extract_ngrams(left_window, size) & _extract_ngrams(right_window, size)) for size in _NGRAM_SIZES),
    ]


def _extract_ngrams(lemmas: list[str], size: int) -> set[tuple[str, ...]]:
    return {tuple(lemmas[start : start + size]) for start in range(len(lemmas) - size + 1)}
