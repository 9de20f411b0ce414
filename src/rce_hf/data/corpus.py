"""Stores the sentences of a corpus on disk, so that its size is not limited by memory."""

import hashlib
import json
import struct
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from rce_hf.data.count_store import CountStore
from rce_hf.data.sentences import Sentence

_TEXT_FILE = "text"
_INDEX_FILE = "index"
_SUMMARY_FILE = "summary.json"
# The index file has one entry for each sentence. The struct writes it, and the dtype reads it.
_ENTRY_STRUCT = struct.Struct("<qiiq")
_ENTRY_DTYPE = np.dtype([("byte_offset", "<i8"), ("byte_count", "<i4"), ("word_count", "<i4"), ("document_id", "<i8")])
_MAX_COUNTED_WORDS = 2_000_000

_MAX_SAMPLED_SENTENCES = 100_000
# Sentences are held out in consecutive blocks, so that the held-out split contains sentence pairs.
_HELD_OUT_BLOCK_SIZE = 8
_MAX_HELD_OUT_BLOCKS = 250
_MIN_HELD_OUT_PERIOD = 25 * _HELD_OUT_BLOCK_SIZE


@dataclass(frozen=True)
class CorpusSummary:
    """The description of a corpus that a run saves with its settings.

    Attributes:
        name: The name of the corpus in messages.
        words: The number of words.
        sentences: The number of sentences.
        documents: The number of documents.
        digest: The SHA-256 digest of the text and its sentence and document boundaries.
    """

    name: str
    words: int
    sentences: int
    documents: int
    digest: str


def write_corpus(directory: Path, name: str, sentences: Iterable[Sentence]) -> Counter[str]:
    """Write the files that `Corpus` reads.

    Args:
        directory: The output directory. It is created if necessary.
        name: The name of the corpus in messages.
        sentences: The sentences in corpus order.

    Returns:
        The exact counts of the `_MAX_COUNTED_WORDS` most frequent words.
    """
    directory.mkdir(parents=True, exist_ok=True)
    word_counts: Counter[str] = Counter()
    count_store = CountStore(directory)
    digest = hashlib.sha256()
    byte_offset = 0
    word_count = 0
    sentence_count = 0
    document_count = 0
    with (directory / _TEXT_FILE).open("wb") as text_file, (directory / _INDEX_FILE).open("wb") as index_file:
        for words, starts_document in sentences:
            if starts_document:
                document_count += 1
            text_bytes = " ".join(words).encode()
            entry = _ENTRY_STRUCT.pack(byte_offset, len(text_bytes), len(words), document_count)
            text_file.write(text_bytes)
            index_file.write(entry)
            digest.update(entry + text_bytes)
            byte_offset += len(text_bytes)
            word_count += len(words)
            sentence_count += 1
            word_counts.update(words)
            if len(word_counts) > _MAX_COUNTED_WORDS:
                count_store.add_counts(word_counts.items())
                word_counts.clear()
    if not count_store.is_empty:
        count_store.add_counts(word_counts.items())
        word_counts.clear()
        word_counts.update(count_store.pop_most_frequent(_MAX_COUNTED_WORDS))
    summary = CorpusSummary(name, word_count, sentence_count, document_count, digest.hexdigest())
    (directory / _SUMMARY_FILE).write_text(json.dumps(asdict(summary)))
    return word_counts


class Corpus:
    """Random access to memory-mapped sentences.

    Args:
        directory: The directory that `write_corpus` wrote.

    Attributes:
        summary: The name, size and digest of the corpus.
        sentence_lengths: The number of words in each sentence, of shape (sentence_count,).
        document_ids: The document id of each sentence, of shape (sentence_count,).
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._text = np.asarray(np.memmap(directory / _TEXT_FILE, np.uint8, "r"))
        self._entries = np.asarray(np.memmap(directory / _INDEX_FILE, _ENTRY_DTYPE, "r"))
        self.summary = CorpusSummary(**json.loads((directory / _SUMMARY_FILE).read_text()))
        self.sentence_lengths = self._entries["word_count"]
        self.document_ids = self._entries["document_id"]

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        # Data loader workers map the files again instead of receiving a copy.
        return type(self), (self._directory,)

    def __len__(self) -> int:
        return len(self._entries)

    def read_words(self, sentence_index: int) -> list[str]:
        """Read one sentence.

        Args:
            sentence_index: The index of the sentence in the corpus.

        Returns:
            Its words.
        """
        byte_offset, byte_count, _, _ = self._entries[sentence_index].item()
        return self._text[byte_offset : byte_offset + byte_count].tobytes().decode().split(" ")

    def split_held_out(self) -> tuple["CorpusPart", "CorpusPart"]:
        """Hold out evenly spaced blocks of sentences: up to 4% of the corpus, and about 2,000 sentences at most.

        Returns:
            The training part and the held-out part.
        """
        period = max(len(self) // _MAX_HELD_OUT_BLOCKS, _MIN_HELD_OUT_PERIOD)
        held_out_start = period - _HELD_OUT_BLOCK_SIZE
        return CorpusPart(self, period, range(held_out_start)), CorpusPart(self, period, range(held_out_start, period))


@dataclass(frozen=True)
class CorpusPart:
    """The sentences whose index modulo `period` is in `offsets`.

    Attributes:
        corpus: The corpus that holds the sentences.
        period: The distance between the starts of two blocks of this part, in sentences.
        offsets: The consecutive offsets within each period that belong to this part.
    """

    corpus: Corpus
    period: int
    offsets: range

    def __len__(self) -> int:
        period_count, remainder = divmod(len(self.corpus), self.period)
        last_offsets = range(self.offsets.start, min(self.offsets.stop, remainder))
        return period_count * len(self.offsets) + len(last_offsets)

    def get_sentence_indices(self, part_indices: np.ndarray) -> np.ndarray:
        """Convert indices into this part to indices into the corpus.

        Args:
            part_indices: Integers below `len(self)`, of any shape.

        Returns:
            The sentence indices, of the same shape.
        """
        block_size = len(self.offsets)
        return part_indices // block_size * self.period + self.offsets.start + part_indices % block_size

    def estimate_paired_fraction(self) -> float:
        """Estimate from an evenly spaced sample how many sentences can form a pair.

        Returns:
            The fraction of sentences that have an adjacent sentence in their document and in this part.
        """
        stride = len(self) // _MAX_SAMPLED_SENTENCES + 1
        sentence_indices = self.get_sentence_indices(np.arange(0, len(self), stride))
        return float(np.mean(self.has_next_sentence(sentence_indices) | self.has_next_sentence(sentence_indices - 1)))

    def has_next_sentence(self, sentence_indices: np.ndarray) -> np.ndarray:
        """Test whether each sentence and the next belong to this part and to one document.

        Args:
            sentence_indices: Indices into the corpus, of any shape. They may be out of range.

        Returns:
            A boolean mask of the same shape.
        """
        last_index = len(self.corpus) - 1
        offsets = sentence_indices % self.period
        is_in_corpus = (sentence_indices >= 0) & (sentence_indices < last_index)
        is_in_part = (offsets >= self.offsets.start) & (offsets + 1 < self.offsets.stop)
        document_ids = self.corpus.document_ids[sentence_indices.clip(0, last_index)]
        next_document_ids = self.corpus.document_ids[(sentence_indices + 1).clip(0, last_index)]
        return is_in_corpus & is_in_part & (document_ids == next_document_ids)
