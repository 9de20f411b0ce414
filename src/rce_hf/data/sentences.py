"""Splits lines, which may be entire paragraphs, into sentences of bounded length."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import sentencex

from rce_hf.data.files import BYTE_ORDER_MARK
from rce_hf.data.reader import Source, normalize_sources, read_lines
from rce_hf.model.rce_alphabet import normalize_word
from rce_hf.model.tokenization_rce import RCETokenizer

# sentencex receives a long line in parts of about 20,000 characters, so that its run time stays linear.
_LINE_PART_REGEX = re.compile(
    r"""
    .{1,20000}$                      # The rest of the line, if it fits.
    | .{1,20000}(?:[.!?।]\s|。)      # Otherwise up to the end of a sentence,
    | .{1,20000}\s                   # or up to a space,
    | .{1,20000}(?=[\u4e00-\u9fff])  # or up to a Han character,
    | \S+                            # or one longer word.
    """,
    re.DOTALL | re.VERBOSE,
)
# Any whitespace but a single space. `" ".join(line.split())` would need twenty times the memory of the line.
_IRREGULAR_WHITESPACE_REGEX = re.compile(r"\s{2,}|[^\S ]")
# Two such sentences and their special tokens fit the default `max_length` of `pretrain`.
_DEFAULT_MAX_WORDS = 62


class Sentence(NamedTuple):
    """One sentence of a corpus.

    Attributes:
        words: Its words, including punctuation.
        starts_document: Whether it is the first sentence of a document.
    """

    words: list[str]
    starts_document: bool


def read_sentences(
    lines: Iterable[str], split_words: Callable[[str], list[str]], *, max_words: int, language: str | None = None
) -> Iterator[Sentence]:
    """Split lines into sentences.

    Args:
        lines: The text. A blank line ends a document, and no sentence spans two lines.
        split_words: Splits a text into words.
        max_words: A longer sentence is divided into several of equal length.
        language: The language tag that selects the sentence boundary rules. By default, English.

    Yields:
        Sentences that contain every word of `lines`, in order.
    """
    # sentencex supports only primary subtags, and applies the English rules to any other tag.
    primary_subtag = (language or "en").partition("-")[0]
    starts_document = True
    for line in lines:
        # Concatenated files contain the byte-order mark of each original file.
        line = _IRREGULAR_WHITESPACE_REGEX.sub(" ", line.lstrip(BYTE_ORDER_MARK)).strip()
        if not line:
            starts_document = True
        for words in _split_line(line, split_words, primary_subtag):
            part_count = math.ceil(len(words) / max_words)
            for part_index in range(part_count):
                start = part_index * len(words) // part_count
                end = (part_index + 1) * len(words) // part_count
                yield Sentence(words[start:end], starts_document)
                starts_document = False


def read_corpus_sentences(corpus: Source | Sequence[Source], encoding: str) -> Iterator[Sentence]:
    """Read sentences with the default settings of `pretrain`.

    Args:
        corpus: One text source, or several.
        encoding: The text encoding of files.

    Returns:
        A lazy iterator over the sentences of all sources.
    """
    lines = (line for source in normalize_sources(corpus) for line in read_lines(source, encoding=encoding))
    return read_sentences(lines, RCETokenizer().lexicon.split_words, max_words=_DEFAULT_MAX_WORDS)


def _split_line(line: str, split_words: Callable[[str], list[str]], language: str) -> Iterator[list[str]]:
    for part in _LINE_PART_REGEX.findall(normalize_word(line)):
        sentences = sentencex.segment(language, part)
        word_lists = [split_words(sentence) for sentence in sentences]
        if len(sentences) != 1 or sentences[0] != part:
            # sentencex determines only the sentence lengths. The words come from `part`, so none is dropped or split.
            remaining_words = iter(split_words(part))
            word_lists = [list(itertools.islice(remaining_words, len(words))) for words in word_lists[:-1]]
            word_lists.append(list(remaining_words))
        yield from word_lists
