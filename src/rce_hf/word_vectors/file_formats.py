"""Word vector files. Reads word2vec (text and binary), GloVe and fastText files, and writes word2vec files."""

import itertools
import os
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import fsspec
import numpy as np
from fsspec.utils import infer_compression

from rce_hf.data.files import decode_lines, get_inner_suffix, has_compression_suffix, open_bytes
from rce_hf.utils.errors import InputError
from rce_hf.utils.extras import require_extra
from rce_hf.utils.output import write_atomically

if TYPE_CHECKING:
    from gensim.models import KeyedVectors

_FASTTEXT_MAGIC_NUMBER = struct.pack("<i", 793712314)
_LINES_PER_BATCH = 4096
# Nine significant digits round-trip a float32.
_FLOAT_FORMAT = "%.9g"


class VectorTable:
    """The part of the interface of gensim's `KeyedVectors` that the evaluations use.

    Args:
        words: The word of each row. A repeated word gets its first vector.
        vectors: Of shape (len(words), vector_size).
    """

    def __init__(self, words: list[str], vectors: np.ndarray) -> None:
        self._row_indices: dict[str, int] = {}
        for index, word in enumerate(words):
            self._row_indices.setdefault(word, index)
        self._vectors = vectors
        self.index_to_key = list(self._row_indices)
        self.vector_size = vectors.shape[1]

    def __contains__(self, word: str) -> bool:
        return word in self._row_indices

    def __getitem__(self, words: Iterable[str]) -> np.ndarray:
        return self._vectors[[self._row_indices[word] for word in words]]


def read_vectors(path: Path) -> "VectorTable | KeyedVectors":
    """Read a word vector file, which may be compressed.

    Args:
        path: A binary word2vec or fastText file if its suffix is `.bin`, and otherwise a word2vec or GloVe text file.

    Returns:
        A `VectorTable` for a text file, and gensim's vectors for a binary file.
    """
    return _read_binary_file(path) if get_inner_suffix(path) == ".bin" else _read_text_file(path)


def _read_binary_file(path: Path) -> "KeyedVectors":
    require_extra("bin", f"Reading {path.name}")
    from gensim.models import KeyedVectors, fasttext

    try:
        with open_bytes(path) as file:
            is_fasttext = file.read(len(_FASTTEXT_MAGIC_NUMBER)) == _FASTTEXT_MAGIC_NUMBER
        if is_fasttext:
            return fasttext.load_facebook_vectors(str(path.resolve()))
        return KeyedVectors.load_word2vec_format(str(path.resolve()), binary=True)
    except (ValueError, EOFError, AssertionError, NotImplementedError, struct.error) as error:
        raise InputError(f"{path} is truncated or not a binary word2vec or fastText file: {error}") from error


def _read_text_file(path: Path) -> VectorTable:
    # Only ASCII spaces and tabs are separators. A word may contain any other whitespace.
    lines = (line.replace("\t", " ").strip(" ") for line in decode_lines(path, None))
    numbered_lines = ((line_number, line) for line_number, line in enumerate(lines, 1) if line)
    first_line_number, first_line = next(numbered_lines, (0, ""))
    first_fields = first_line.split(" ")
    # A word2vec file starts with its word count and vector size. A GloVe file has no header.
    has_header = len(first_fields) == 2 and all(map(str.isdecimal, first_fields))
    vector_size = int(first_fields[1]) if has_header else len(first_fields) - 1
    vector_lines = numbered_lines if has_header else itertools.chain([(first_line_number, first_line)], numbered_lines)

    words: list[str] = []
    vector_batches = []
    while vector_size and (batch := list(itertools.islice(vector_lines, _LINES_PER_BATCH))):
        batch_words, batch_vectors = _parse_lines(path, batch, vector_size)
        words += batch_words
        vector_batches.append(batch_vectors)
    if not words:
        raise InputError(
            f"{path} contains no vectors. Each line must have a word and its numbers, separated by spaces."
        )
    if has_header and len(words) != (declared_count := int(first_fields[0])):
        raise InputError(
            f"The header of {path} declares {declared_count:,} vectors, but the file contains {len(words):,}. "
            "It may be truncated."
        )
    return VectorTable(words, np.concatenate(vector_batches))


def _parse_lines(path: Path, numbered_lines: list[tuple[int, str]], vector_size: int) -> tuple[list[str], np.ndarray]:
    try:
        words, vector_texts = zip(*(_split_line(line, vector_size) for _, line in numbered_lines), strict=True)
        return list(words), np.loadtxt(vector_texts, np.float32, delimiter=" ", comments=None, ndmin=2)
    except ValueError as error:
        if len(numbered_lines) > 1:
            # Parse each line separately, so that the error names the first invalid one.
            for numbered_line in numbered_lines:
                _parse_lines(path, [numbered_line], vector_size)
        line_number, _ = numbered_lines[0]
        raise InputError(f"{path}, line {line_number}: expected a word and {vector_size} numbers.") from error


def _split_line(line: str, vector_size: int) -> tuple[str, str]:
    """Split a line into its word and the text of its last `vector_size` fields."""
    # A few words in the published GloVe files contain spaces.
    word_field_count = line.count(" ") + 1 - vector_size
    if word_field_count < 1:
        raise ValueError("too few numbers")
    *word_fields, vector_text = line.split(" ", word_field_count)
    return " ".join(word_fields), vector_text


def write_word2vec(path: str | os.PathLike[str], words: Sequence[str], vectors: np.ndarray, binary: bool) -> None:
    """Write a word2vec file atomically. gensim, spaCy and most other tools read this format.

    Args:
        path: The output file. It is compressed if its suffix is `.gz`, `.bz2` or `.xz`.
        words: Non-empty words without whitespace.
        vectors: Of shape (len(words), vector_size).
        binary: Whether to write float32 bytes instead of text.
    """
    for word in words:
        # Readers differ in which whitespace characters they split at, so all are rejected.
        if word.split() != [word]:
            raise InputError(f"The word2vec format cannot store {word!r}: a word must be non-empty and have no spaces.")
    compression = infer_compression(os.fspath(path))
    if compression is None and has_compression_suffix(Path(path)):
        raise InputError(f"There is no codec for {Path(path).suffix} files. Use .gz, .bz2 or .xz.")
    open_compressed = fsspec.compression.compr[compression]
    vector_size = vectors.shape[1]
    vector_format = " ".join([_FLOAT_FORMAT] * vector_size)
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as raw_file,
        open_compressed(raw_file, mode="wb") as file,
    ):
        file.write(f"{len(words)} {vector_size}\n".encode())
        for word, vector in zip(words, vectors.astype("<f4", copy=False), strict=True):
            vector_bytes = vector.tobytes() if binary else (vector_format % tuple(vector.tolist())).encode()
            file.write(word.encode() + b" " + vector_bytes + b"\n")
