"""Base classes of the evaluation tasks.

A task is a dataclass whose fields are its flags, and whose docstring is the help text of `--data`. The constructor
loads and validates the data, so that bad data fails before a model is loaded. `evaluate_model` scores one model.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

import numpy as np

from rce_hf.data.reader import Source, is_stream, normalize_sources
from rce_hf.data.records import select_columns
from rce_hf.data.sentences import Sentence, read_corpus_sentences
from rce_hf.data.tables import ColumnAliases, read_columns
from rce_hf.data.tagged import TaggedSentence, read_tagged_sentences
from rce_hf.evaluation.embeddings import Embedding, VectorModel
from rce_hf.evaluation.input_validation import DEFAULT_ENCODING, check_encoding_applies, is_path
from rce_hf.evaluation.results import Result, Score
from rce_hf.model.rce_alphabet import normalize_word
from rce_hf.utils.errors import InputError
from rce_hf.utils.options import check_minimum, define_option

# A task holds its corpus in memory, and a stream may be infinite.
_MAX_STREAM_WORDS = 10_000_000


@dataclass
class Task:
    """The base class of all tasks.

    Attributes:
        data: A path, or rows or sentences in memory.
        summary: A short description of the loaded data.
    """

    data: Any
    _: KW_ONLY
    encoding: str = define_option(DEFAULT_ENCODING, "the encoding of data that has no byte-order mark")

    def __post_init__(self) -> None:
        self._check_minimums()
        check_encoding_applies(self.encoding, self._get_inputs())
        self.summary = self._load_data()

    def _check_minimums(self) -> None:
        for option in fields(self):
            if "minimum" in option.metadata:
                check_minimum(option.name, getattr(self, option.name), option.metadata["minimum"])

    def _get_inputs(self) -> list[Any]:
        """Return the values of all options that hold data."""
        return [self.data]

    def _load_data(self) -> str:
        """Read and validate the data, store it in attributes, and return its summary."""
        raise NotImplementedError

    def evaluate_model(self, model: Any) -> Result:
        """Score one model on the loaded data.

        Args:
            model: A model of the type that the subclass supports.

        Returns:
            The model's scores and its coverage of the data's words.
        """
        raise NotImplementedError

    def read_rows(
        self, data: Any, columns: ColumnAliases, /, **converters: Callable[[str], Any]
    ) -> list[tuple[Any, ...]]:
        """Read selected columns of a table.

        Args:
            data: The path of a table, or rows in memory.
            columns: The aliases of each column, by its name.
            **converters: A parser of cells, by column name. Other columns stay normalized strings.

        Returns:
            At least one row, with its cells in the order of `columns`.
        """
        if is_path(data):
            return read_columns(data, columns, self.encoding, converters)
        column_converters = [converters.get(name, normalize_word) for name in columns]
        rows = [
            tuple(convert(str(cell)) for convert, cell in zip(column_converters, row, strict=True))
            for row in select_columns(data, columns)
        ]
        if not rows:
            raise InputError("The data has no rows.")
        return rows

    def read_corpus(self, corpus: Source | Sequence[Source]) -> list[Sentence]:
        """Read a corpus into memory.

        Args:
            corpus: One or more sources. If one is a stream, the total number of words is limited.

        Returns:
            The sentences of all sources, in order.
        """
        has_stream = any(map(is_stream, normalize_sources(corpus)))
        sentences = []
        word_count = 0
        for sentence in read_corpus_sentences(corpus, self.encoding):
            sentences.append(sentence)
            word_count += len(sentence.words)
            if has_stream and word_count > _MAX_STREAM_WORDS:
                raise InputError(
                    f"The stream has more than {_MAX_STREAM_WORDS:,} words, and this task holds its corpus in memory. "
                    "Pass a part of it, for example with itertools.islice."
                )
        return sentences


@dataclass(kw_only=True)
class TaggedTask(Task):
    """The base class of tasks on tagged sentences."""

    word_column: str | None = define_option(None, "the word column, as a 1-based number or a name; by default inferred")
    tag_column: str | None = define_option(None, "the tag column, as a 1-based number or a name; by default inferred")

    def read_tagged_data(
        self, data: Any, features: str | Sequence[str] | None = None, default_features: Sequence[str] = ()
    ) -> list[TaggedSentence]:
        """Read tagged sentences with the task's encoding and columns.

        Args:
            data: The path of a CoNLL or CoNLL-U file, or sentences of (word, tag) pairs.
            features: The CoNLL-U features to append to each tag. Each must occur in the task's `data`.
            default_features: The features to append if `features` is None. They need not occur.

        Returns:
            The (word, tag) pairs of each sentence.
        """
        has_column_option = self.word_column is not None or self.tag_column is not None
        if has_column_option and not any(map(is_path, self._get_inputs())):
            raise InputError("word_column and tag_column select columns of a file, and the data is not a file.")
        if isinstance(features, str):
            features = [features]
        return read_tagged_sentences(
            data,
            self.encoding,
            default_features if features is None else features,
            # A small test set may lack a feature of the training data.
            require_features=features is not None and data is self.data,
            word_column=self.word_column,
            tag_column=self.tag_column,
        )


class VectorTask(Task):
    """The base class of tasks for static word vectors.

    Attributes:
        words: The distinct words of the data. `_load_data` sets it, directly or through `index_words`.
    """

    words: list[str]

    def index_words(self, *sequences: Iterable[str]) -> list[np.ndarray]:
        """Set `words` to the distinct words of `sequences`, in order of first occurrence.

        Args:
            *sequences: Sequences of words, such as table columns or sentences.

        Returns:
            For each sequence, the indices of its words in `words`, of shape (sequence_length,).
        """
        index_by_word: dict[str, int] = {}
        index_arrays = []
        for sequence in sequences:
            indices = [index_by_word.setdefault(word, len(index_by_word)) for word in sequence]
            index_arrays.append(np.array(indices, int))
        self.words = list(index_by_word)
        return index_arrays

    def evaluate_model(self, model: VectorModel) -> Result:
        """Score one model's vectors of `words`.

        Args:
            model: A checkpoint, a vector file, or an object like gensim's `KeyedVectors`.

        Returns:
            The model's scores and its coverage of `words`.
        """
        embedding = Embedding(model)
        covered_fraction = np.mean([embedding.has_vector(word) for word in self.words])
        in_vocabulary_fraction = np.mean([embedding.is_in_vocabulary(word) for word in self.words])
        scores = self._compute_scores(embedding.encode(self.words), embedding)
        return Result(scores, float(covered_fraction), float(in_vocabulary_fraction))

    def _compute_scores(self, vectors: np.ndarray, embedding: Embedding) -> dict[str, Score]:
        """Return the scores by metric name. `vectors` has shape (len(words), vector_size)."""
        raise NotImplementedError


def check_class_labels(labels: Iterable[Hashable], label_name: str, min_row_count: int) -> None:
    """Raise an `InputError` unless there are two or more classes, each with enough rows and one letter case.

    Otherwise a header with unknown column names would be read as a row, and a mistyped label as a class.

    Args:
        labels: The label of each row.
        label_name: What error messages call a label, such as "category".
        min_row_count: The minimum number of rows for each class.
    """
    row_counts = Counter(labels)
    label_by_folded_text: dict[str, Hashable] = {}
    for label in row_counts:
        first_label = label_by_folded_text.setdefault(str(label).casefold(), label)
        if first_label != label:
            raise InputError(
                f"The {label_name} is {first_label!r} in some rows and {label!r} in others. Use one letter case."
            )
    rarest_label, row_count = row_counts.most_common()[-1]
    if row_count < min_row_count:
        raise InputError(
            f"The {label_name} {rarest_label!r} has {row_count} of the {min_row_count} rows that each class needs. "
            "If that row is a header, it must have the column names that --help lists."
        )
    if len(row_counts) < 2:
        raise InputError(f"Every row has the {label_name} {rarest_label!r}, but at least 2 classes are required.")
