"""Initializes the n-gram memory from the corpus's co-occurrence counts."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from transformers import TrainingArguments

from rce_hf.cooccurrence.count_vectors import compute_grammar_vectors, fit_count_vectors
from rce_hf.cooccurrence.word_types import WordTypes
from rce_hf.data.corpus import CorpusPart
from rce_hf.data.word_stream import WordStream, write_stream
from rce_hf.model.configuration_rce import RCEConfig
from rce_hf.model.rce_embedding import RCEEmbedding
from rce_hf.model.tokenization_rce import RCETokenizer
from rce_hf.training.sources import write_once_per_machine

_WINDOW_SIZE = 5
# The fraction of the embedding's dimensions that holds the grammar vector. The others hold the count vector.
_GRAMMAR_FRACTION = 3 / 8
_MAX_SENTENCE_COUNT = 2_000_000


def initialize_memory_from_counts(
    embedding: RCEEmbedding,
    config: RCEConfig,
    tokenizer: RCETokenizer,
    texts: Sequence[Iterable[str]],
    corpus_weights: Sequence[float] | None,
    args: TrainingArguments,
    scratch_directory: Path,
) -> None:
    """Fit the n-gram memory to the concatenation of each word's count vector and grammar vector.

    Args:
        embedding: A new embedding with an n-gram memory, which is modified in place.
        config: The embedding's config.
        tokenizer: Splits the lines into words.
        texts: The lines of each corpus, without the held-out ones.
        corpus_weights: The sampling weight of each corpus, or `None` to weight them by size.
        args: Provides the seed and the process index.
        scratch_directory: The directory for the run's temporary files.
    """
    corpora = [("", lines) for lines in texts]
    stream_directory = write_once_per_machine(
        lambda directory: write_stream(directory, corpora, tokenizer), scratch_directory / "counts", args
    )
    word_types = WordTypes(WordStream(stream_directory, corpus_weights))
    grammar_size = int(config.embedding_size * _GRAMMAR_FRACTION)
    fit_count_vectors(
        embedding,
        config,
        word_types,
        vector_size=config.embedding_size - grammar_size,
        window_size=_WINDOW_SIZE,
        seed=args.seed,
        extra_targets=compute_grammar_vectors(word_types, grammar_size, args.seed),
    )
    # The concatenation of two unit vectors has norm sqrt(2).
    embedding.get_parameter("memory.weight").data *= 0.5**0.5


def sample_sentences(part: CorpusPart) -> Iterator[str]:
    """Select at most `_MAX_SENTENCE_COUNT` evenly spaced sentences for counting.

    Args:
        part: The training split of a corpus.

    Yields:
        Each sentence, with spaces between its words.
    """
    stride = len(part) // _MAX_SENTENCE_COUNT + 1
    for sentence_index in part.get_sentence_indices(np.arange(0, len(part), stride)):
        yield " ".join(part.corpus.read_words(sentence_index))
