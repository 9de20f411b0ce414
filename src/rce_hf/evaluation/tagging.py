"""The task that fine-tunes an encoder to tag words."""

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from transformers import DataCollator, DataCollatorForTokenClassification, PreTrainedModel, PreTrainedTokenizerBase

from rce_hf.data.entity_tags import has_entity_tags, map_to_iobes
from rce_hf.data.tagged import TaggedSentence
from rce_hf.evaluation import metrics
from rce_hf.evaluation.base_tasks import TaggedTask
from rce_hf.evaluation.fine_tuning import Checkpoint, Example, FineTuningTask, TextTransform, predict_label_ids
from rce_hf.evaluation.lstm_probes import compute_entity_chance_levels
from rce_hf.evaluation.results import Score, aggregate_scores
from rce_hf.evaluation.splits import split_randomly
from rce_hf.model.rce_layers import IGNORE_INDEX
from rce_hf.utils.errors import InputError
from rce_hf.utils.options import define_option


class _Window(NamedTuple):
    """A part of a sentence that fits the model's maximum length."""

    inputs: Example
    sentence_index: int
    # For each token, the index of the word that it starts. None for special tokens and for later pieces of a word.
    word_indices: list[int | None]


@dataclass(kw_only=True)
class Tagging(FineTuningTask, TaggedTask):
    """CoNLL-U, or CoNLL with a word and its tag on each line."""

    features: list[str] | None = define_option(
        None, "the CoNLL-U features to append to each tag, or all; by default Case Number"
    )
    epochs: float = define_option(8.0, "the number of training epochs", minimum=0.01)

    auto_class = "AutoModelForTokenClassification"

    def _load_data(self) -> str:
        read_sentences = partial(self.read_tagged_data, features=self.features, default_features=("Case", "Number"))
        train_sentences, test_sentences = self.read_splits(read_sentences, split_randomly)
        self.train_words, self.train_tags = _unzip_sentences(train_sentences)
        self.test_words, self.test_tags = _unzip_sentences(test_sentences)
        tag_counts = Counter(itertools.chain.from_iterable(self.train_tags))
        if len(tag_counts) < 2:
            raise InputError(
                f"This task needs 2 distinct tags, and the {len(train_sentences)} training sentences have "
                f"{len(tag_counts)}."
            )
        self.tag_names = [tag for tag, _ in tag_counts.most_common()]
        all_tags = list(itertools.chain.from_iterable(self.train_tags + self.test_tags))
        self.has_entities = has_entity_tags(all_tags)
        if self.has_entities:
            # This raises an error for an unknown entity scheme before any training.
            map_to_iobes(all_tags)
        return (
            f"{len(train_sentences):,} sentences to train on and {len(test_sentences):,} to test; "
            f"{len(tag_counts)} tags; {self.seeds} seeds."
        )

    def _get_test_words(self) -> list[str]:
        return list(itertools.chain.from_iterable(self.test_words))

    def _compute_scores(self, checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase) -> dict[str, Score]:
        collator = DataCollatorForTokenClassification(tokenizer)
        examples = self._build_train_examples(tokenizer)
        test_sets = {
            suffix: _tokenize_into_windows(tokenizer, [_transform_words(words, transform) for words in self.test_words])
            for suffix, transform in self.build_test_transforms().items()
        }
        runs = []
        for model in self.train_models(checkpoint, examples, collator, self.epochs, num_labels=len(self.tag_names)):
            run = {}
            for suffix, windows in test_sets.items():
                values = self._compute_metrics(self._predict_tags(model, windows, collator))
                run.update({name + suffix: value for name, value in values.items()})
            runs.append(run)
        chance_levels = {"accuracy": runs[0]["chance"]}
        if self.has_entities:
            chance_levels["entity_f1"] = compute_entity_chance_levels(self.test_tags)["entity_f1"]
        suffixed_levels = {name + suffix: level for suffix in test_sets for name, level in chance_levels.items()}
        return aggregate_scores(runs, suffixed_levels)

    def _build_train_examples(self, tokenizer: PreTrainedTokenizerBase) -> list[Example]:
        """Label the first token of each word."""
        id_by_tag = {tag: index for index, tag in enumerate(self.tag_names)}
        examples = []
        for window in _tokenize_into_windows(tokenizer, self.train_words):
            tags = self.train_tags[window.sentence_index]
            labels = [IGNORE_INDEX if index is None else id_by_tag[tags[index]] for index in window.word_indices]
            examples.append(window.inputs | {"labels": labels})
        return examples

    def _predict_tags(
        self, model: PreTrainedModel, windows: Sequence[_Window], collator: DataCollator
    ) -> list[list[str]]:
        """Return the tags of each test sentence. A word without a token gets the most frequent tag."""
        most_frequent_tag = self.tag_names[0]
        predicted_tags = [[most_frequent_tag] * len(words) for words in self.test_words]
        window_label_ids = predict_label_ids(model, [window.inputs for window in windows], collator)
        for window, label_ids in zip(windows, window_label_ids, strict=True):
            # `label_ids` is longer if the window was padded.
            for word_index, label_id in zip(window.word_indices, label_ids, strict=False):
                if word_index is not None:
                    predicted_tags[window.sentence_index][word_index] = self.tag_names[label_id]
        return predicted_tags

    def _compute_metrics(self, predicted_tags: list[list[str]]) -> dict[str, float]:
        predictions = list(itertools.chain.from_iterable(predicted_tags))
        references = [[tag] for tags in self.test_tags for tag in tags]
        values = metrics.Accuracy().compute(predictions=predictions, references=references)
        if self.has_entities:
            values |= metrics.Entities().compute(predictions=predicted_tags, references=self.test_tags)
        return values


def _unzip_sentences(sentences: Sequence[TaggedSentence]) -> tuple[list[list[str]], list[list[str]]]:
    words = [[word for word, _ in sentence] for sentence in sentences]
    tags = [[tag for _, tag in sentence] for sentence in sentences]
    return words, tags


def _transform_words(words: list[str], transform: TextTransform) -> list[str]:
    """Transform a sentence as one text. Noise is seeded by the text, so a word alone would always get the same typo."""
    [text] = transform(["\t".join(words)])
    return text.split("\t")


def _tokenize_into_windows(tokenizer: PreTrainedTokenizerBase, sentences: Sequence[list[str]]) -> list[_Window]:
    texts = [" ".join(words) for words in sentences]
    batch = tokenizer(texts, truncation=True, return_overflowing_tokens=True, return_offsets_mapping=True)
    window_offsets = batch.pop("offset_mapping")
    sentence_indices = batch.pop("overflow_to_sample_mapping")
    windows = []
    # Pairs of a sentence index and a word index. A word may continue in the next window.
    started_words: set[tuple[int, int]] = set()
    for window_index, (offsets, sentence_index) in enumerate(zip(window_offsets, sentence_indices, strict=True)):
        word_ends = list(itertools.accumulate(len(word) + 1 for word in sentences[sentence_index]))
        word_indices: list[int | None] = []
        for start, end in offsets:
            word_index = bisect.bisect_left(word_ends, end)
            if start == end or (sentence_index, word_index) in started_words:
                word_indices.append(None)
            else:
                word_indices.append(word_index)
                started_words.add((sentence_index, word_index))
        inputs = {name: values[window_index] for name, values in batch.items()}
        windows.append(_Window(inputs, sentence_index, word_indices))
    return windows
