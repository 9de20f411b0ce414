"""Stores corpora on disk as one sequence of word ids, for the commands that need no sentence boundaries."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from rce_hf.data.count_store import CountStore
from rce_hf.data.files import BYTE_ORDER_MARK
from rce_hf.data.vocabulary import select_vocabulary
from rce_hf.model.rce_alphabet import normalize_word
from rce_hf.model.tokenization_rce import RCETokenizer

# Ends each document. Its word is the empty string.
BOUNDARY_ID = 0
# Bounds the memory. Words beyond the `MAX_WORDS` most frequent of all corpora are stored as `BOUNDARY_ID`.
MAX_WORDS = 1_500_000

_IDS_FILE = "ids"
_METADATA_FILE = "stream.json"
_ID_DTYPE = np.dtype("<i4")
_BYTES_PER_ID = _ID_DTYPE.itemsize
_BOUNDARY_BYTES = BOUNDARY_ID.to_bytes(_BYTES_PER_ID, "little")
_BLOCK_SIZE = 1 << 20
# At most one in this many words is held out.
_HELD_OUT_DIVISOR = 25
_MIN_HELD_OUT_WORDS = 100
# A long line is processed in parts, which end at a space or before a Han character.
_LINE_PART_REGEX = re.compile(r".{1,100000}[^\s\u4e00-\u9fff]*", re.DOTALL)
# In scripts without spaces, a chunk is an entire sentence, which is unlikely to occur again.
_MAX_CACHED_CHUNK_LENGTH = 40
# Avoids a division by zero if there is no text, which the caller reports.
_MIN_TOTAL_WEIGHT = 1e-300


@dataclass(frozen=True)
class StreamSummary:
    """The description of one corpus of a stream, which a run saves with its settings.

    Attributes:
        name: The name of the corpus in messages.
        words: The number of words.
        documents: The number of documents.
        digest: The SHA-256 digest of the word ids and of the words that they index.
    """

    name: str
    words: int
    documents: int
    digest: str


class _ChunkEncoder(dict[str, bytes]):
    """Maps a chunk, the characters between two spaces, to its packed word ids. A cached chunk costs one lookup."""

    def __init__(self, tokenizer: RCETokenizer) -> None:
        self._split_words = tokenizer.lexicon.split_words
        self._lowercase = tokenizer.do_lower_case
        self._turkic_casing = tokenizer.turkic_casing
        self.word_ids = {"": _BOUNDARY_BYTES}

    def __missing__(self, chunk: str) -> bytes:
        words = [chunk] if chunk.isalpha() and chunk.isascii() else self._split_words(chunk)
        id_bytes = b"".join(map(self._encode_word, words))
        if len(self) > MAX_WORDS:
            self.clear()
        if len(chunk) <= _MAX_CACHED_CHUNK_LENGTH:
            self[chunk] = id_bytes
        return id_bytes

    def _encode_word(self, word: str) -> bytes:
        word = normalize_word(word, self._lowercase, self._turkic_casing)
        return self.word_ids.setdefault(word, len(self.word_ids).to_bytes(_BYTES_PER_ID, "little"))

    def serialize_words(self) -> bytes:
        return " ".join(self.word_ids).encode(errors="surrogatepass")

    def pop_words(self) -> list[str]:
        """Return the word of each id, and start an empty vocabulary."""
        words = list(self.word_ids)
        self.word_ids = {"": _BOUNDARY_BYTES}
        self.clear()
        return words


class _Segments:
    """Ranges of the id file that each have their own vocabulary, so that only one vocabulary is in memory at a time."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._ids_path = directory / _IDS_FILE
        self._count_store = CountStore(directory)
        self.spans: list[range] = []

    def _get_words_path(self, span: range) -> Path:
        return self._directory / f"words-{span.start}.json"

    def add_segment(self, words: list[str], end: int) -> None:
        """Record that the ids from the previous segment up to position `end` index `words`."""
        start = self.spans[-1].stop if self.spans else 0
        span = range(start, end)
        counts = _count_ids(self._ids_path, span, len(words))
        self._count_store.add_counts(zip(words[1:], counts[1:].tolist(), strict=True))
        self._get_words_path(span).write_text(json.dumps(words))
        self.spans.append(span)

    def merge_vocabularies(self) -> tuple[list[str], int]:
        """Renumber the file with the `MAX_WORDS` most frequent words. Return them, and the evicted occurrence count."""
        words = ["", *self._count_store.pop_most_frequent(MAX_WORDS)]
        merged_ids = {word: index for index, word in enumerate(words)}
        evicted_count = 0
        with self._ids_path.open("r+b") as ids_file:
            for span in self.spans:
                id_map = self._pop_id_map(span, merged_ids)
                for block in _split_span(span):
                    old_ids = _read_ids(self._ids_path, block)
                    new_ids = id_map[old_ids]
                    evicted_count += int(np.count_nonzero((new_ids == BOUNDARY_ID) & (old_ids != BOUNDARY_ID)))
                    ids_file.write(new_ids.tobytes())
        return words, evicted_count

    def _pop_id_map(self, span: range, merged_ids: dict[str, int]) -> np.ndarray:
        """Return the merged id for each id of a segment, and delete the segment's vocabulary file."""
        words_path = self._get_words_path(span)
        words = json.loads(words_path.read_text())
        words_path.unlink()
        return np.array([merged_ids.get(word, BOUNDARY_ID) for word in words], _ID_DTYPE)


def _split_span(span: range, block_size: int = _BLOCK_SIZE) -> Iterator[range]:
    return (span[start : start + block_size] for start in range(0, len(span), block_size))


def _read_ids(path: Path, positions: range) -> np.ndarray:
    return np.fromfile(path, _ID_DTYPE, len(positions), offset=_BYTES_PER_ID * positions.start)


def _count_ids(path: Path, span: range, id_count: int) -> np.ndarray:
    counts = np.zeros(id_count, np.int64)
    for block in _split_span(span):
        counts += np.bincount(_read_ids(path, block), minlength=id_count)
    counts[BOUNDARY_ID] = 0
    return counts


def _get_position(ids_file: BinaryIO) -> int:
    return ids_file.tell() // _BYTES_PER_ID


def _append_corpus(
    ids_file: BinaryIO, name: str, lines: Iterable[str], encoder: _ChunkEncoder, segments: _Segments
) -> StreamSummary:
    """Write the ids of one corpus, and start a new segment whenever the vocabulary exceeds `MAX_WORDS`."""
    digest = hashlib.sha256()
    start = _get_position(ids_file)
    document_count = 0
    is_in_document = False
    # The extra blank line ends the last document.
    for line in itertools.chain(lines, [""]):
        # Concatenated files contain the byte-order mark of each original file.
        line = line.lstrip(BYTE_ORDER_MARK).strip()
        for part in _LINE_PART_REGEX.findall(line):
            id_bytes = b"".join(map(encoder.__getitem__, part.split()))
            ids_file.write(id_bytes)
            digest.update(id_bytes)
            if len(encoder.word_ids) > MAX_WORDS:
                ids_file.flush()
                digest.update(encoder.serialize_words())
                segments.add_segment(encoder.pop_words(), _get_position(ids_file))
        if is_in_document and not line:
            ids_file.write(_BOUNDARY_BYTES)
            digest.update(_BOUNDARY_BYTES)
            document_count += 1
        is_in_document = bool(line)
    digest.update(encoder.serialize_words())
    word_count = _get_position(ids_file) - start - document_count
    return StreamSummary(name, word_count, document_count, digest.hexdigest())


def write_stream(directory: Path, corpora: Iterable[tuple[str, Iterable[str]]], tokenizer: RCETokenizer) -> None:
    """Write the files that `WordStream` reads.

    Args:
        directory: An existing output directory.
        corpora: The name and the lines of each corpus. A blank line ends a document; other line breaks are spaces.
        tokenizer: Splits the lines into words, and determines their letter case.
    """
    encoder = _ChunkEncoder(tokenizer)
    segments = _Segments(directory)
    summaries = []
    end_positions = []
    with (directory / _IDS_FILE).open("wb") as ids_file:
        for name, lines in corpora:
            summaries.append(_append_corpus(ids_file, name, lines, encoder, segments))
            end_positions.append(_get_position(ids_file))
    if segments.spans:
        segments.add_segment(encoder.pop_words(), end_positions[-1])
        words, evicted_count = segments.merge_vocabularies()
    else:
        words = encoder.pop_words()
        evicted_count = 0
    metadata = {
        "words": words,
        "summaries": [asdict(summary) for summary in summaries],
        "ends": end_positions,
        "skipped": evicted_count,
        "turkic_casing": tokenizer.turkic_casing,
    }
    (directory / _METADATA_FILE).write_text(json.dumps(metadata))


class WordStream:
    """Reads word ids from disk. A position is an index into the concatenated ids of all corpora.

    Args:
        directory: The directory that `write_stream` wrote.
        weights: The relative sampling weight of each corpus. By default, its length.

    Attributes:
        words: The word of each id.
        evicted_count: The number of word occurrences that are stored as `BOUNDARY_ID` because of `MAX_WORDS`.
        turkic_casing: Whether the tokenizer uses the Turkic casing of dotted and dotless i.
        summaries: The name, size and digest of each corpus.
        spans: The training positions of each corpus.
        corpus_probabilities: The normalized `weights`, of shape (corpus_count,).
    """

    def __init__(self, directory: Path, weights: Sequence[float] | None = None) -> None:
        metadata = json.loads((directory / _METADATA_FILE).read_text())
        self._ids_path = directory / _IDS_FILE
        self.words: list[str] = metadata["words"]
        self.evicted_count: int = metadata["skipped"]
        self.turkic_casing: bool = metadata["turkic_casing"]
        self.summaries = [StreamSummary(**summary) for summary in metadata["summaries"]]
        self.spans = [range(start, end) for start, end in itertools.pairwise([0, *metadata["ends"]])]
        corpus_weights = np.array(weights or [len(span) for span in self.spans], float)
        self.corpus_probabilities = corpus_weights / max(corpus_weights.sum(), _MIN_TOTAL_WEIGHT)

    def __len__(self) -> int:
        return sum(map(len, self.spans))

    def hold_out_spans(self, max_words: int) -> list[range] | None:
        """Remove up to the last 4% of each corpus from `spans`.

        Args:
            max_words: The maximum number of positions to hold out of each corpus.

        Returns:
            The held-out positions of each corpus. If any corpus is too small, None, and `spans` is unchanged.
        """
        sizes = [min(len(span) // _HELD_OUT_DIVISOR, max_words) for span in self.spans]
        if min(sizes) < _MIN_HELD_OUT_WORDS:
            return None
        held_out_spans = [span[-size:] for span, size in zip(self.spans, sizes, strict=True)]
        self.spans = [span[:-size] for span, size in zip(self.spans, sizes, strict=True)]
        return held_out_spans

    def read_ids(self, positions: range) -> np.ndarray:
        """Read consecutive word ids.

        Args:
            positions: A range with step 1.

        Returns:
            The ids, of shape (len(positions),).
        """
        return _read_ids(self._ids_path, positions)

    def gather_ids(self, positions: np.ndarray) -> np.ndarray:
        """Read the word ids at arbitrary positions.

        Args:
            positions: Integers of any shape.

        Returns:
            The ids, of the same shape.
        """
        return np.asarray(np.memmap(self._ids_path, _ID_DTYPE, "r")[positions])

    def _get_weighted_spans(self) -> list[tuple[range, float]]:
        """Pair each non-empty span with the weight of one of its words. The mean weight of a word is 1."""
        pairs = zip(self.spans, self.corpus_probabilities.tolist(), strict=True)
        return [(span, probability * len(self) / len(span)) for span, probability in pairs if span]

    def iterate_blocks(self, block_size: int = _BLOCK_SIZE) -> Iterator[tuple[range, float]]:
        """Iterate over all training positions.

        Args:
            block_size: The maximum number of positions in a block.

        Yields:
            Consecutive positions of one corpus, and the weight of each word there.
        """
        for span, weight in self._get_weighted_spans():
            for block in _split_span(span, block_size):
                yield block, weight

    def count_words(self) -> tuple[np.ndarray, np.ndarray]:
        """Count the words at the training positions.

        Returns:
            The occurrences of each id, and the same scaled by the corpus weights, both of shape (len(words),).
        """
        counts = np.zeros(len(self.words), np.int64)
        weighted_counts = np.zeros(len(self.words))
        for span, weight in self._get_weighted_spans():
            span_counts = _count_ids(self._ids_path, span, len(self.words))
            counts += span_counts
            weighted_counts += weight * span_counts
        return counts, weighted_counts

    def compute_weighted_counts(self) -> np.ndarray:
        """Count the words in the mixture of corpora that training samples.

        Returns:
            The weighted count of each id, of shape (len(words),).
        """
        _, weighted_counts = self.count_words()
        return weighted_counts

    def select_dictionary_words(self, max_size: int, min_count: int) -> np.ndarray:
        """Select the most frequent words that a checkpoint may list, as defined by `is_publishable`.

        Args:
            max_size: The maximum number of words.
            min_count: The minimum unweighted count of a word.

        Returns:
            The word ids by descending weighted count, of shape (selected_count,).
        """
        return select_vocabulary(self.words, *self.count_words(), max_size, min_count)

    def select_softmax_words(self, max_size: int, min_count: int) -> np.ndarray:
        """Select the most frequent words, including numbers and identifiers, for a head whose words are not saved.

        Args:
            max_size: The maximum number of words.
            min_count: The minimum unweighted count of a word.

        Returns:
            The word ids by descending weighted count, of shape (selected_count,).
        """
        return select_vocabulary(self.words, *self.count_words(), max_size, min_count, is_allowed=lambda word: True)
