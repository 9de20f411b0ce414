"""The RCE paper's SWAG-like task: select the sentence that follows a context sentence, out of four choices."""

import itertools
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from transformers import AutoConfig, DataCollatorForMultipleChoice, PreTrainedTokenizerBase

from rce_hf.data.reader import describe_source
from rce_hf.data.sentences import Sentence, read_corpus_sentences
from rce_hf.evaluation.fine_tuning import Checkpoint, Example, FineTuningTask, TextTransform, compute_accuracy_scores
from rce_hf.evaluation.input_validation import is_path
from rce_hf.evaluation.results import Score
from rce_hf.evaluation.splits import split_passages
from rce_hf.model.rce_alphabet import fold_case
from rce_hf.utils.errors import InputError
from rce_hf.utils.options import define_option
from rce_hf.utils.paths import expand_home

_CHOICE_COUNT = 4
# Shorter sentences, such as "Yes.", are plausible after any context.
_MIN_SENTENCE_WORDS = 4
_MIN_CANDIDATE_COUNT = 10


class Question(NamedTuple):
    """A multiple-choice question.

    Attributes:
        context: A sentence.
        choices: The candidates for the next sentence.
        label: The index of the correct choice.
    """

    context: str
    choices: list[str]
    label: int


@dataclass(kw_only=True)
class NextSentence(FineTuningTask):
    """A corpus that the models were not pretrained on. A blank line ends a document."""

    pretraining: list[str] | None = define_option(None, "the models' pretraining corpora, whose sentences are excluded")
    train_questions: int = define_option(4000, "the maximum number of training questions", minimum=1)
    test_questions: int = define_option(2000, "the maximum number of test questions", minimum=1)
    epochs: float = define_option(1.0, "the number of training epochs", minimum=0.01)
    batch_size: int = define_option(8, "the number of questions per step", minimum=1)
    word_dropout: float = define_option(0.0, "the fraction of positions to mask in training", minimum=0)

    auto_class = "AutoModelForMultipleChoice"
    base_learning_rate = 3e-4
    head_learning_rate_factor = 1.0
    label_smoothing = 0.0

    def _get_inputs(self) -> list[Any]:
        return [*super()._get_inputs(), self.pretraining]

    def _load_data(self) -> str:
        train_sentences, test_sentences = self.read_splits(self.read_corpus, split_passages)
        pretraining_hashes = set(map(_hash_sentence, read_corpus_sentences(self.pretraining or [], self.encoding)))
        train_hashes = set(map(_hash_sentence, train_sentences))
        self.train_set = build_questions(train_sentences, self.train_questions, pretraining_hashes)
        self.test_set = build_questions(test_sentences, self.test_questions, pretraining_hashes | train_hashes)
        return f"{len(self.train_set):,} questions to train on and {len(self.test_set):,} to test; {self.seeds} seeds."

    def _get_test_words(self) -> list[str]:
        return [word for question in self.test_set for word in question.context.split()]

    def _compute_scores(self, checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase) -> dict[str, Score]:
        self._check_data_leakage(checkpoint)
        collator = DataCollatorForMultipleChoice(tokenizer)
        test_sets = {
            suffix: _tokenize_questions(tokenizer, self.test_set, transform)
            for suffix, transform in self.build_test_transforms().items()
        }
        models = self.train_models(checkpoint, _tokenize_questions(tokenizer, self.train_set), collator, self.epochs)
        return compute_accuracy_scores(models, test_sets, collator, chance=1 / _CHOICE_COUNT)

    def _check_data_leakage(self, checkpoint: Checkpoint) -> None:
        """Reject a file that has the name of a pretraining corpus of the checkpoint, unless `pretraining` is set."""
        corpus_names = _read_pretraining_corpus_names(checkpoint)
        for source in (self.data, self.test):
            if is_path(source) and describe_source(source) in corpus_names and not self.pretraining:
                raise InputError(
                    f"{checkpoint} was pretrained on a corpus named {describe_source(source)}, so the test data would "
                    "not be held out. Use another corpus, or pass the pretraining corpus with --pretraining to exclude "
                    "its sentences."
                )


def build_questions(
    sentences: Sequence[Sentence], max_count: int, excluded_hashes: Container[int] = ()
) -> list[Question]:
    """Build questions from a seeded sample of consecutive sentence pairs.

    Args:
        sentences: The sentences of a corpus, in order.
        max_count: The maximum number of questions.
        excluded_hashes: The `_hash_sentence` values of sentences that must not be used.

    Returns:
        Questions whose context and choices are all distinct. The distractors are random sentences of the same corpus.
    """
    pairs = _find_consecutive_pairs(sentences, excluded_hashes)
    # Distractors have the distribution of the correct choices, so that a choice alone does not reveal the label.
    candidates = list(dict.fromkeys(next_text for _, next_text in pairs))
    if len(candidates) < _MIN_CANDIDATE_COUNT:
        raise InputError(
            f"A split of the data has {len(candidates)} usable sentences that follow another, and needs "
            f"{_MIN_CANDIDATE_COUNT}. A blank line ends a document. A sentence is excluded if it has fewer than "
            f"{_MIN_SENTENCE_WORDS} words, or also occurs in the training or pretraining text."
        )
    generator = np.random.default_rng(0)
    distractor_count = _CHOICE_COUNT - 1
    questions = []
    for pair_index in generator.permutation(len(pairs))[:max_count]:
        context, next_text = pairs[pair_index]
        # Two extra samples are needed, since the context and the correct choice may be among them.
        sample_indices = generator.choice(len(candidates), distractor_count + 2, replace=False)
        distractors = [candidates[index] for index in sample_indices if candidates[index] not in (context, next_text)]
        choices = distractors[:distractor_count]
        label = int(generator.integers(_CHOICE_COUNT))
        choices.insert(label, next_text)
        questions.append(Question(context, choices, label))
    return questions


def _hash_sentence(sentence: Sentence) -> int:
    return hash(fold_case(" ".join(sentence.words)))


def _find_consecutive_pairs(sentences: Sequence[Sentence], excluded_hashes: Container[int]) -> list[tuple[str, str]]:
    """Return the texts of adjacent sentences of one document that are both usable and are not equal."""
    texts: list[str | None] = []
    for sentence in sentences:
        is_usable = len(sentence.words) >= _MIN_SENTENCE_WORDS and _hash_sentence(sentence) not in excluded_hashes
        texts.append(" ".join(sentence.words) if is_usable else None)
    continues_document = [not sentence.starts_document for sentence in sentences[1:]]
    pairs = itertools.compress(itertools.pairwise(texts), continues_document)
    return [(first, second) for first, second in pairs if first and second and first != second]


def _read_pretraining_corpus_names(checkpoint: Checkpoint) -> set[str]:
    config = AutoConfig.from_pretrained(expand_home(checkpoint), trust_remote_code=False)
    pretraining_record = getattr(config, "pretraining", None) or {}
    corpora = pretraining_record.get("settings", {}).get("data", ())
    return {name for corpus in corpora for name in corpus["name"].split(", ")}


def _tokenize_questions(
    tokenizer: PreTrainedTokenizerBase, questions: Iterable[Question], transform: TextTransform = list
) -> list[Example]:
    return [
        {**tokenizer(transform([context] * _CHOICE_COUNT), transform(choices), truncation=True), "labels": label}
        for context, choices, label in questions
    ]
