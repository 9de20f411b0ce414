"""The task that fine-tunes an encoder to classify texts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import DataCollatorWithPadding, PreTrainedTokenizerBase

from rce_hf.evaluation.base_tasks import check_class_labels
from rce_hf.evaluation.fine_tuning import Checkpoint, Example, FineTuningTask, TextTransform, compute_accuracy_scores
from rce_hf.evaluation.results import Score
from rce_hf.evaluation.splits import split_stratified
from rce_hf.utils.errors import InputError
from rce_hf.utils.options import define_option

# A label and a text.
_Row = tuple[str, str]


@dataclass(kw_only=True)
class Classification(FineTuningTask):
    """A table with the columns label and text. A text is truncated to the model's maximum length."""

    epochs: float = define_option(2.0, "the number of training epochs", minimum=0.01)

    auto_class = "AutoModelForSequenceClassification"
    base_learning_rate = 5e-4

    def _load_data(self) -> str:
        self.train_rows, self.test_rows = self.read_splits(self._read_labeled_texts, _split_rows)
        train_labels = [label for label, _ in self.train_rows]
        # Without `test`, `_split_rows` has checked the labels.
        if self.test is not None:
            check_class_labels(train_labels, "label", min_row_count=2)
        self.id_by_label = {label: index for index, label in enumerate(sorted(set(train_labels)))}
        if unknown_labels := [label for label, _ in self.test_rows if label not in self.id_by_label]:
            raise InputError(f"Label {unknown_labels[0]!r} is in the test split but not in the training split.")
        return f"{len(self.train_rows):,} texts to train on and {len(self.test_rows):,} to test; {self.seeds} seeds."

    def _read_labeled_texts(self, data: Any) -> list[_Row]:
        return self.read_rows(data, {"label": (), "text": ("sentence",)})

    def _get_test_words(self) -> list[str]:
        return [word for _, text in self.test_rows for word in text.split()]

    def _compute_scores(self, checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase) -> dict[str, Score]:
        collator = DataCollatorWithPadding(tokenizer)
        test_sets = {
            suffix: self._tokenize_rows(tokenizer, self.test_rows, transform)
            for suffix, transform in self.build_test_transforms().items()
        }
        models = self.train_models(
            checkpoint,
            self._tokenize_rows(tokenizer, self.train_rows),
            collator,
            self.epochs,
            num_labels=len(self.id_by_label),
            problem_type="single_label_classification",
        )
        label_counts = Counter(label for label, _ in self.test_rows)
        majority_fraction = max(label_counts.values()) / len(self.test_rows)
        return compute_accuracy_scores(models, test_sets, collator, majority_fraction)

    def _tokenize_rows(
        self, tokenizer: PreTrainedTokenizerBase, rows: Sequence[_Row], transform: TextTransform = list
    ) -> list[Example]:
        labels, texts = zip(*rows, strict=True)
        return [
            {**tokenizer(text, truncation=True), "labels": self.id_by_label[label]}
            for label, text in zip(labels, transform(texts), strict=True)
        ]


def _split_rows(rows: list[_Row]) -> tuple[list[_Row], list[_Row]]:
    labels = [label for label, _ in rows]
    check_class_labels(labels, "label", min_row_count=2)
    return split_stratified(rows, labels)
