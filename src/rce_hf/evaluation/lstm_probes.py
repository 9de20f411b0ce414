"""Tasks that train an LSTM over frozen word vectors: named entity recognition and language modeling."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.preprocessing import scale
from torch import Tensor, nn
from torch.nn import functional

from rce_hf.data.entity_tags import OUTSIDE_TAG, map_to_iobes
from rce_hf.evaluation import metrics
from rce_hf.evaluation.base_tasks import TaggedTask, VectorTask
from rce_hf.evaluation.embeddings import Embedding
from rce_hf.evaluation.results import Score, aggregate_scores
from rce_hf.evaluation.splits import Fold, create_grouped_folds, split_randomly
from rce_hf.model.rce_layers import build_output_layer
from rce_hf.utils.errors import InputError
from rce_hf.utils.options import define_option

_HIDDEN_SIZE = 100
_DROPOUT_PROBABILITY = 0.3
_BATCH_SIZE = 32
_LEARNING_RATE = 1e-2
_MIN_STEP_COUNT = 100

_ENTITY_EPOCHS = 5
_MAX_TAGS_IN_MESSAGE = 8

_PERPLEXITY_EPOCHS = 2
_PERPLEXITY_TEST_FRACTION = 0.1
_PERPLEXITY_MIN_SENTENCE_COUNT = 10
_START_TOKEN = "<s>"
_RARE_CLASS = "<rare>"


@dataclass(kw_only=True)
class NamedEntities(VectorTask, TaggedTask):
    """CoNLL: a word and its entity tag on each line, and a blank line after each sentence."""

    folds: int = define_option(5, "the number of cross-validation folds", minimum=2)
    epochs: int | None = define_option(
        None, "the number of training epochs; by default 5, extended to at least 100 steps", minimum=1
    )

    def _load_data(self) -> str:
        sentences = self.read_tagged_data(self.data)
        self.input_ids = self.index_words(*([word for word, _ in sentence] for sentence in sentences))
        self.tags = [[tag for _, tag in sentence] for sentence in sentences]
        self.tag_names = sorted({tag for sentence_tags in self.tags for tag in sentence_tags})
        if OUTSIDE_TAG not in self.tag_names or len(self.tag_names) < 2:
            raise InputError(
                f"The data needs the tag {OUTSIDE_TAG} for words outside entities, and at least one entity tag. "
                f"It has {self.tag_names[:_MAX_TAGS_IN_MESSAGE]}."
            )
        # This raises an error for an unknown entity scheme before any training.
        map_to_iobes(self.tag_names)
        # Identical sentences form a group, so that no test sentence is also in the training set.
        groups = [word_ids.tobytes().hex() for word_ids in self.input_ids]
        self.splits = create_grouped_folds(groups, self.folds, "sentences")
        return f"{len(sentences):,} sentences with {sum(map(len, sentences)):,} words, in {self.folds} folds."

    def _compute_scores(self, vectors: np.ndarray, embedding: Embedding) -> dict[str, Score]:
        tag_names = np.array(self.tag_names)
        label_ids = [np.searchsorted(tag_names, sentence_tags) for sentence_tags in self.tags]
        runs = []
        for seed, split in enumerate(self.splits):
            predictions = []
            references = []
            for sentence_index, log_probabilities in _train_and_predict(
                vectors,
                self.input_ids,
                label_ids,
                split,
                bidirectional=True,
                epochs=self.epochs,
                default_epochs=_ENTITY_EPOCHS,
                seed=seed,
            ):
                predictions.append(tag_names[log_probabilities.argmax(axis=1)].tolist())
                references.append(self.tags[sentence_index])
            runs.append(metrics.Entities().compute(predictions=predictions, references=references))
        return aggregate_scores(runs, compute_entity_chance_levels(self.tags))


def compute_entity_chance_levels(tags: Sequence[Sequence[str]]) -> dict[str, float]:
    """Score a random permutation of the reference tags.

    Args:
        tags: The reference entity tags of each sentence.

    Returns:
        The chance level of each value of `metrics.Entities`. That of `token_accuracy` is for always predicting `O`.
    """
    all_tags = [tag for sentence_tags in tags for tag in sentence_tags]
    shuffled_tags = iter(np.random.default_rng(0).permutation(all_tags).tolist())
    predictions = [[next(shuffled_tags) for _ in sentence_tags] for sentence_tags in tags]
    chance_levels = metrics.Entities().compute(predictions=predictions, references=tags)
    return chance_levels | {"token_accuracy": all_tags.count(OUTSIDE_TAG) / len(all_tags)}


@dataclass(kw_only=True)
class Perplexity(VectorTask):
    """A corpus that the vectors were not trained on. A random tenth of its sentences is the test set."""

    classes: int = define_option(
        5000, "the number of most frequent words to predict; all other words form one class", minimum=1
    )
    epochs: int | None = define_option(
        None, "the number of training epochs; by default 2, extended to at least 100 steps", minimum=1
    )
    seeds: int = define_option(1, "the number of language models to train", minimum=1)

    def _load_data(self) -> str:
        sentences = [sentence.words for sentence in self.read_corpus(self.data)]
        if len(sentences) < _PERPLEXITY_MIN_SENTENCE_COUNT:
            raise InputError(
                f"This task needs {_PERPLEXITY_MIN_SENTENCE_COUNT} sentences, and the data has {len(sentences)}."
            )
        train_indices, test_indices = split_randomly(range(len(sentences)), _PERPLEXITY_TEST_FRACTION)
        self.split = (np.array(train_indices), np.array(test_indices))
        word_counts = Counter(word for index in train_indices for word in sentences[index])
        frequent_words = [word for word, count in word_counts.most_common(self.classes) if count > 1]
        self.class_names = [_RARE_CLASS, *frequent_words]
        class_ids = {word: index for index, word in enumerate(self.class_names)}
        rare_id = class_ids[_RARE_CLASS]
        self.input_ids = self.index_words(*([_START_TOKEN, *words[:-1]] for words in sentences))
        self.label_ids = [np.array([class_ids.get(word, rare_id) for word in words]) for words in sentences]
        return f"{word_counts.total():,} words to train on; {len(self.class_names):,} classes. Lower is better."

    def _compute_scores(self, vectors: np.ndarray, embedding: Embedding) -> dict[str, Score]:
        runs = []
        for seed in range(self.seeds):
            predictions = []
            references = []
            for sentence_index, log_probabilities in _train_and_predict(
                vectors,
                self.input_ids,
                self.label_ids,
                self.split,
                bidirectional=False,
                epochs=self.epochs,
                default_epochs=_PERPLEXITY_EPOCHS,
                seed=seed,
            ):
                label_ids = self.label_ids[sentence_index]
                predictions += log_probabilities[np.arange(len(label_ids)), label_ids].tolist()
                references += [self.class_names[label_id] for label_id in label_ids]
            runs.append(metrics.Perplexity().compute(predictions=predictions, references=references))
        return aggregate_scores(runs, {"perplexity": self._compute_unigram_perplexity()})

    def _compute_unigram_perplexity(self) -> float:
        """Return the test perplexity of the training set's unigram model."""
        train_indices, test_indices = self.split
        train_counts = _count_labels(self.label_ids, train_indices)
        test_counts = _count_labels(self.label_ids, test_indices)
        log_probabilities = np.log(train_counts.clip(min=1) / train_counts.sum())
        return math.exp(-np.average(log_probabilities, weights=test_counts))


class _LSTMTagger(nn.Module):
    """Predicts a label for each word from frozen, standardized word vectors."""

    def __init__(self, vectors: np.ndarray, label_counts: np.ndarray, bidirectional: bool) -> None:
        super().__init__()
        standardized_vectors = torch.from_numpy(scale(vectors.astype(float))).float()
        self.embedding = nn.Embedding.from_pretrained(standardized_vectors)
        self.lstm = nn.LSTM(vectors.shape[1], _HIDDEN_SIZE, batch_first=True, bidirectional=bidirectional)
        self.dropout = nn.Dropout(_DROPOUT_PROBABILITY)
        lstm_output_size = 2 * _HIDDEN_SIZE if bidirectional else _HIDDEN_SIZE
        self.head = build_output_layer(lstm_output_size, torch.from_numpy(label_counts))

    def forward(self, input_ids: Tensor) -> Tensor:
        """Map `input_ids` of shape (batch_size, length) to log-probabilities (batch_size, length, label_count)."""
        hidden_states, _ = self.lstm(self.dropout(self.embedding(input_ids)))
        return self.head(self.dropout(hidden_states)).log_softmax(dim=2)


def _train_and_predict(
    vectors: np.ndarray,
    input_ids: Sequence[np.ndarray],
    label_ids: Sequence[np.ndarray],
    split: Fold,
    *,
    bidirectional: bool,
    epochs: int | None,
    default_epochs: int,
    seed: int,
) -> Iterator[tuple[int, np.ndarray]]:
    """Train a tagger, and yield each test sentence's index and its log-probabilities of shape (length, label_count).

    If `epochs` is None, training takes `default_epochs`, and further epochs until it has `_MIN_STEP_COUNT` steps.
    """
    train_indices, test_indices = split
    device = "cuda" if torch.cuda.is_available() else "cpu"
    min_step_count = _MIN_STEP_COUNT if epochs is None else 0
    train_batches = _sample_train_batches(input_ids, train_indices, epochs or default_epochs, min_step_count, seed)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = _LSTMTagger(vectors, _count_labels(label_ids, train_indices), bidirectional).to(device)
        _train_tagger(model, input_ids, label_ids, train_batches, device)
    model.eval().requires_grad_(False)
    for batch_indices in _batch_by_length(input_ids, test_indices):
        log_probabilities = model(_stack_batch(input_ids, batch_indices, device))
        yield from zip(batch_indices.tolist(), log_probabilities.cpu().numpy(), strict=True)


def _train_tagger(
    model: _LSTMTagger,
    input_ids: Sequence[np.ndarray],
    label_ids: Sequence[np.ndarray],
    batches: Sequence[np.ndarray],
    device: str,
) -> None:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(parameters, _LEARNING_RATE, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=1, end_factor=0, total_iters=len(batches))
    for batch_indices in batches:
        optimizer.zero_grad()
        log_probabilities = model(_stack_batch(input_ids, batch_indices, device))
        targets = _stack_batch(label_ids, batch_indices, device)
        # With a sum, each word has the same weight at every batch size.
        loss = functional.nll_loss(log_probabilities.flatten(0, 1), targets.flatten(), reduction="sum")
        loss.backward()
        optimizer.step()
        scheduler.step()


def _sample_train_batches(
    input_ids: Sequence[np.ndarray], sentence_indices: np.ndarray, min_epochs: int, min_step_count: int, seed: int
) -> list[np.ndarray]:
    """Return the sentence indices of each training step, for a whole number of shuffled epochs."""
    generator = np.random.default_rng(seed)
    batches: list[np.ndarray] = []
    epoch_count = 0
    while epoch_count < min_epochs or len(batches) < min_step_count:
        epoch_batches = list(_batch_by_length(input_ids, generator.permutation(sentence_indices)))
        batches += [epoch_batches[index] for index in generator.permutation(len(epoch_batches))]
        epoch_count += 1
    return batches


def _batch_by_length(input_ids: Sequence[np.ndarray], sentence_indices: np.ndarray) -> Iterator[np.ndarray]:
    """Yield batches of indices of equally long sentences, so that the backward LSTM reads no padding."""
    lengths = np.array([len(input_ids[index]) for index in sentence_indices])
    for length in np.unique(lengths):
        bucket_indices = sentence_indices[lengths == length]
        yield from np.array_split(bucket_indices, math.ceil(len(bucket_indices) / _BATCH_SIZE))


def _stack_batch(sequences: Sequence[np.ndarray], batch_indices: np.ndarray, device: str) -> Tensor:
    return torch.from_numpy(np.stack([sequences[index] for index in batch_indices])).to(device)


def _count_labels(label_ids: Sequence[np.ndarray], sentence_indices: np.ndarray) -> np.ndarray:
    """Count the labels of the selected sentences. A label that only other sentences have gets a count of 0."""
    label_count = 1 + max(map(np.max, label_ids))
    return np.bincount(np.concatenate([label_ids[index] for index in sentence_indices]), minlength=label_count)
