"""Reads the sources of a run into corpora on disk, and derives the dictionary and the training length from them."""

import itertools
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from transformers import TrainingArguments

from rce_hf.data.corpus import Corpus, write_corpus
from rce_hf.data.reader import Source, describe_source, is_stream, read_lines
from rce_hf.data.sentences import Sentence, read_sentences
from rce_hf.data.vocabulary import select_vocabulary
from rce_hf.model.rce_alphabet import SPECIAL_TOKENS
from rce_hf.model.tokenization_rce import RCETokenizer
from rce_hf.pretraining.options import PretrainOptions
from rce_hf.training.arguments import count_examples_per_step, set_training_length
from rce_hf.training.options import TrainingConfig
from rce_hf.training.sources import describe_source_group, group_sources, write_once_per_machine
from rce_hf.utils.errors import InputError
from rce_hf.utils.logging import get_logger

logger = get_logger(__name__)

_DICTIONARY_FILE = "dictionary.json"
_MIN_WORD_COUNT = 2
# An example is at most `[CLS] sentence [SEP] sentence [SEP]`.
_SENTENCES_PER_EXAMPLE = 2
_SPECIAL_TOKENS_PER_EXAMPLE = 3
# An iterator is often finite and short. With this many sentences, a short run still has a held-out split.
_MIN_ITERATOR_SENTENCES = 1000
# The model overfits a small corpus beyond this many epochs.
_MAX_DEFAULT_EPOCHS = 20


class _StreamLimit(NamedTuple):
    """How much of a streamed source to read."""

    unit: Literal["words", "sentences"]
    amount: float


def load_corpora(
    sources: Sequence[Source],
    tokenizer: RCETokenizer,
    training_config: TrainingConfig[PretrainOptions],
    args: TrainingArguments,
    scratch_directory: Path,
) -> tuple[list[Corpus], dict[str, int]]:
    """Split the sources into sentences and store them on disk. One process on each machine reads the sources.

    Args:
        sources: The text sources. A stream is read only as far as `--max_steps` or `--word_budget` requires.
        tokenizer: Splits the text into words.
        training_config: The resolved settings of the run.
        args: The training arguments.
        scratch_directory: The directory for the run's temporary files.

    Returns:
        A corpus for each of `--weights`, or one for all sources; and the dictionary, which maps the most frequent
        words of the training splits to their counts.
    """
    options = training_config.options
    source_groups = group_sources(sources, options.weights)
    write = partial(_write_corpora, source_groups, tokenizer, options, _get_stream_limit(options, args))
    directory = write_once_per_machine(write, scratch_directory, args)
    corpora = [Corpus(directory / str(index)) for index in range(len(source_groups))]
    return corpora, json.loads((directory / _DICTIONARY_FILE).read_text())


def _get_stream_limit(options: PretrainOptions, args: TrainingArguments) -> _StreamLimit:
    """A stream may be infinite, so `num_train_epochs` counts epochs over the part within this limit."""
    if args.max_steps > 0:
        return _StreamLimit("sentences", _SENTENCES_PER_EXAMPLE * args.max_steps * count_examples_per_step(args))
    return _StreamLimit("words", options.word_budget)


def _write_corpora(
    source_groups: list[Sequence[Source]],
    tokenizer: RCETokenizer,
    options: PretrainOptions,
    stream_limit: _StreamLimit,
    directory: Path,
) -> None:
    counts_by_corpus = []
    for index, sources in enumerate(source_groups):
        name = describe_source_group(sources)
        corpus_directory = directory / str(index)
        sentences = itertools.chain.from_iterable(
            _read_source_sentences(source, tokenizer, options, stream_limit) for source in sources
        )
        word_counts = write_corpus(corpus_directory, name, sentences)
        if not word_counts:
            raise InputError(f"There is no text in {name}.")
        corpus = Corpus(corpus_directory)
        summary = corpus.summary
        logger.info(
            f"Read {name}: {summary.words:,} words, {summary.sentences:,} sentences, {summary.documents:,} documents."
        )
        _, held_out_part = corpus.split_held_out()
        for sentence_index in held_out_part.get_sentence_indices(np.arange(len(held_out_part))):
            word_counts.subtract(corpus.read_words(sentence_index))
        counts_by_corpus.append(word_counts)
    dictionary = _build_dictionary(counts_by_corpus, tokenizer, options)
    (directory / _DICTIONARY_FILE).write_text(json.dumps(dictionary))


def _read_source_sentences(
    source: Source, tokenizer: RCETokenizer, options: PretrainOptions, stream_limit: _StreamLimit
) -> Iterator[Sentence]:
    lines = read_lines(source, encoding=options.encoding, column=options.text_column)
    max_words = (options.max_length - _SPECIAL_TOKENS_PER_EXAMPLE) // _SENTENCES_PER_EXAMPLE
    remaining = stream_limit.amount if is_stream(source) else math.inf
    if stream_limit.unit == "sentences" and isinstance(source, Iterator):
        remaining = max(remaining, _MIN_ITERATOR_SENTENCES)
    for sentence in read_sentences(
        lines, tokenizer.lexicon.split_words, max_words=max_words, language=options.language
    ):
        if remaining <= 0:
            name = describe_source(source)
            logger.info(f"Stopped reading the stream {name}; --word_budget or --max_steps sets the limit.")
            return
        remaining -= len(sentence.words) if stream_limit.unit == "words" else 1
        yield sentence


def _build_dictionary(
    counts_by_corpus: list[Counter[str]], tokenizer: RCETokenizer, options: PretrainOptions
) -> dict[str, int]:
    """Select the most frequent publishable words. Their counts are scaled by the sampling weights of the corpora."""
    corpus_sizes = np.array([counts.total() for counts in counts_by_corpus])
    sampling_weights = np.array(options.weights or corpus_sizes)
    corpus_scales = sampling_weights / sampling_weights.sum() * corpus_sizes.sum() / corpus_sizes

    # An entry is one word of one corpus. Entries with the same normalized word are summed.
    word_indices: dict[str, int] = {}
    entry_word_indices = [
        word_indices.setdefault(tokenizer.normalize_word(word), len(word_indices))
        for counts in counts_by_corpus
        for word in counts
    ]
    entry_counts = np.concatenate([list(counts.values()) for counts in counts_by_corpus])
    entry_scales = np.repeat(corpus_scales, [len(counts) for counts in counts_by_corpus])
    total_counts = np.bincount(entry_word_indices, entry_counts)
    weighted_counts = np.bincount(entry_word_indices, entry_counts * entry_scales)

    words = list(word_indices)
    selected_indices = select_vocabulary(words, total_counts, weighted_counts, options.dictionary_size, _MIN_WORD_COUNT)
    dictionary = {words[index]: round(weighted_counts[index]) for index in selected_indices.tolist()}
    return {word: count for word, count in dictionary.items() if word not in SPECIAL_TOKENS}


def plan_training_length(
    training_config: TrainingConfig[PretrainOptions],
    args: TrainingArguments,
    corpora: Sequence[Corpus],
    next_sentence: bool,
) -> int:
    """Convert `--word_budget` into a step count, unless `--max_steps` or `--num_train_epochs` is set.

    Args:
        training_config: The resolved settings of the run.
        args: `max_steps` and the logging, evaluation and save intervals are set in place.
        corpora: The corpora from `load_corpora`.
        next_sentence: Whether examples are sentence pairs.

    Returns:
        The estimated number of words that the run trains on.
    """
    options = training_config.options
    training_parts, held_out_parts = zip(*(corpus.split_held_out() for corpus in corpora), strict=True)
    sentence_counts = [len(part) for part in training_parts]
    words_per_example = []
    for corpus, part in zip(corpora, training_parts, strict=True):
        sentences_per_example = 1 + part.estimate_paired_fraction() if next_sentence else 1
        words_per_example.append(corpus.summary.words / len(corpus) * sentences_per_example)
    mean_words_per_example = np.average(words_per_example, weights=options.weights or sentence_counts)
    words_per_step = mean_words_per_example * count_examples_per_step(args)

    word_budget = options.word_budget
    if "word_budget" not in training_config.overrides:
        word_budget = min(word_budget, _MAX_DEFAULT_EPOCHS * sum(corpus.summary.words for corpus in corpora))
    set_training_length(
        args,
        training_config.overrides,
        word_budget / words_per_step,
        epoch_size=sum(sentence_counts),
        has_evaluation=any(len(part) > 0 for part in held_out_parts),
    )
    return round(args.max_steps * words_per_step)
