"""`RCEAlignedTokenizer`, which returns a source model's subword pieces and the spelling of the words that they form.

Before tokenization, it replaces the homoglyphs in obfuscated text with the ASCII letters that they imitate.
"""

import bisect
import re
import threading
import unicodedata
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from tokenizers import Encoding
from transformers import BatchEncoding, TokenizersBackend

from .rce_alphabet import (
    ALPHABET_VERSION,
    BYTES_PER_ID,
    CUT,
    DEFAULT_WIDTH,
    HOMOGLYPH_MARKER,
    PACKED_DTYPE,
    Alphabet,
    build_word_pattern,
    check_alphabet_version,
    normalize_word,
)
from .rce_word_encoding import Sample, SpellingTokenizer

# The first symbol in the row of a piece that continues the preceding piece's word.
CONTINUATION_MARKER = CUT
_NO_WORD_INDEX = -1
_WORD_CACHE_SIZE = 1 << 17
_SCRIPT_CACHE_SIZE = 1 << 14
# Between two letters, these are more likely to replace a letter than to separate two words.
_INNER_SYMBOLS = "@$|+*!#%^~"
_INVISIBLE_DELETION_TABLE = dict.fromkeys(map(ord, "\u00ad\u200b\u2060\ufeff"))

_LATIN = "LATIN"
# Scientific terms such as TNFα and several Latin orthographies use Greek letters, but not omicron.
_GREEK = "GREEK"
_OMICRONS = "οΟ"
_ASCII_LETTER_REGEX = re.compile("[A-Za-z]")
_MIN_WORDS_WITH_EDGE_HOMOGLYPHS = 2

# Truncation and padding are state of the Rust tokenizer, which each call overwrites.
_BACKEND_LOCK = threading.Lock()
# The caches are stored outside the tokenizer. Otherwise each call would change its `datasets` fingerprint.
_SPELLERS: "WeakKeyDictionary[RCEAlignedTokenizer, Speller]" = WeakKeyDictionary()


@lru_cache(_SCRIPT_CACHE_SIZE)
def _get_script(char: str) -> str:
    """The first word of the Unicode name. A styled letter, such as a bold or full-width one, has its base's script."""
    return unicodedata.name(unicodedata.normalize("NFKC", char)[0], "").partition(" ")[0]


def _is_styled(char: str) -> bool:
    return not char.isascii() and unicodedata.normalize("NFKC", char).isascii()


class HomoglyphNormalizer:
    """Replaces homoglyphs with ASCII letters where they obfuscate a word, and leaves correct text unchanged.

    Args:
        ascii_equivalents: Maps each homoglyph to its ASCII letter.
        native_letters: The homoglyphs that are letters in one of the lexicon's languages.
        word_regex: Matches the words of a text.
    """

    def __init__(self, ascii_equivalents: dict[str, str], native_letters: str, word_regex: re.Pattern[str]) -> None:
        self._ascii_equivalents = ascii_equivalents
        self._native_letters = frozenset(native_letters)
        self._word_regex = word_regex
        # Letters such as the Turkish dotless i are correct next to ASCII letters.
        latin_letters = {char for char in ascii_equivalents if _get_script(char) == _LATIN and not _is_styled(char)}
        self._non_latin_table = self._build_table(excluded=latin_letters)
        self._obfuscated_text_table = self._build_table(excluded=latin_letters & self._native_letters)
        self._suspicious_letters = {
            char
            for char in ascii_equivalents.keys() - latin_letters
            if char.isalpha() and (_get_script(char) != _GREEK or char in _OMICRONS)
        }

    def _build_table(self, excluded: set[str]) -> dict[int, str]:
        return {ord(char): letter for char, letter in self._ascii_equivalents.items() if char not in excluded}

    def normalize_texts(self, texts: list[str]) -> list[str]:
        """Replace the homoglyphs in one input, if that input is obfuscated.

        Args:
            texts: The parts of the input: one text, or its words.

        Returns:
            The texts, with unchanged lengths.
        """
        if not self._ascii_equivalents or all(map(str.isascii, texts)):
            return texts
        chars = set().union(*texts)
        if chars.isdisjoint(self._suspicious_letters):
            return texts
        # A script is in use if the input has one of its letters that resembles no ASCII letter.
        scripts_in_use = {_get_script(char) for char in chars - self._ascii_equivalents.keys() if char.isalpha()} - {
            _LATIN
        }
        replacements = {
            word: restored
            for text in texts
            for word in self._word_regex.findall(text)
            if not word.isascii() and (restored := self._restore_word(word, scripts_in_use)) != word
        }
        if not self._is_obfuscated(list(replacements), scripts_in_use):
            return texts
        return [self._word_regex.sub(lambda match: replacements.get(match[0], match[0]), text) for text in texts]

    def suggest_spelling(self, word: str) -> str:
        """Replace the non-Latin homoglyphs in a word of an input that is not obfuscated.

        Args:
            word: The word as it is written.

        Returns:
            A candidate spelling. The model decides whether to use it.
        """
        if not _ASCII_LETTER_REGEX.search(word) and not all(map(_is_styled, word)):
            return word
        return self._translate_word(word, self._non_latin_table)

    def _restore_word(self, word: str, scripts_in_use: set[str]) -> str:
        is_mixed = _ASCII_LETTER_REGEX.search(word) is not None
        if not is_mixed and any(char in self._native_letters or _get_script(char) in scripts_in_use for char in word):
            return word
        return self._translate_word(word, self._obfuscated_text_table)

    @staticmethod
    def _translate_word(word: str, table: dict[int, str]) -> str:
        """A number stays unchanged, and so does a word with letters of another script that `table` lacks."""
        restored = word.translate(table)
        is_latin = all(_get_script(char) in (_LATIN, "MODIFIER") for char in restored if char.isalpha())
        return restored if is_latin and any(map(str.isalpha, word)) else word

    def _is_obfuscated(self, words: list[str], scripts_in_use: set[str]) -> bool:
        """Whether `words` have a suspicious letter in an inner position, or several of them have one at an edge."""
        edge_word_count = 0
        for word in words:
            ascii_indices = [match.start() for match in _ASCII_LETTER_REGEX.finditer(word)]
            indices = [index for index, char in enumerate(word) if char in self._suspicious_letters]
            if not ascii_indices:
                # Without ASCII letters, only styled ones are suspicious. Japanese has them in correct text.
                indices = [index for index in indices if _is_styled(word[index]) and not scripts_in_use]
            elif any(_get_script(word[index]) in scripts_in_use for index in indices):
                # Such text attaches its affixes to Latin names, and has isolated ASCII letters in its own words.
                indices = [index for index in indices if ascii_indices[0] < index < ascii_indices[-1]]
                if len(ascii_indices) <= len(word) / 2:
                    continue
            if any(0 < index < len(word) - 1 for index in indices):
                return True
            if indices and len(word) > 1:
                edge_word_count += 1
        return edge_word_count >= _MIN_WORDS_WITH_EDGE_HOMOGLYPHS


class Speller:
    """Finds the words of a text, and spells them with their homoglyphs replaced.

    Args:
        alphabet: Spells the words.
        ascii_equivalents: Maps each homoglyph to its ASCII letter.
        native_letters: The homoglyphs that are letters in one of the model's languages.
        spells_all: Whether numbers, punctuation and symbols count as words.
    """

    def __init__(
        self, alphabet: Alphabet, ascii_equivalents: dict[str, str], native_letters: str, spells_all: bool
    ) -> None:
        self.alphabet = alphabet
        self._spells_all = spells_all
        symbols = "".join(char for char in ascii_equivalents if not char.isalnum())
        self.word_regex = re.compile(build_word_pattern(alphabet.width, symbols, joiners=_INNER_SYMBOLS))
        self.homoglyph_normalizer = HomoglyphNormalizer(ascii_equivalents, native_letters, self.word_regex)
        self._replaces_homoglyphs = bool(ascii_equivalents)
        self.padding_row = bytes(BYTES_PER_ID * alphabet.width)
        self._continuation_row = CONTINUATION_MARKER.to_bytes(BYTES_PER_ID, "little") + self.padding_row[BYTES_PER_ID:]
        self._pack_word_cached: Callable[[str], bytes] = lru_cache(_WORD_CACHE_SIZE)(self._pack_word)

    def spell(self, words: Iterable[str]) -> np.ndarray:
        """Convert words to `char_ids`, regardless of `spells_all`.

        Args:
            words: Strings, each of which is treated as one word.

        Returns:
            An int32 array of shape (word_count, width).
        """
        return self.alphabet.spell(map(self._normalize_word, words))

    def pack_pieces(self, text: str, offsets: list[tuple[int, int]]) -> list[bytes]:
        """Build the `char_ids` of a text's pieces.

        Args:
            text: The text that the source's tokenizer has split.
            offsets: The start and end offset of each piece.

        Returns:
            One packed row per piece: a word's spelling at its first piece, and `CONTINUATION_MARKER` at its other
            pieces. The row is padding outside words, and for a word that shares a piece with other characters.
        """
        word_spans = [match.span() for match in self.word_regex.finditer(text)]
        word_indices, excluded_indices = _assign_pieces_to_words(text, offsets, word_spans)
        rows = []
        word_row = self.padding_row
        previous_index = _NO_WORD_INDEX
        for word_index in word_indices:
            if word_index == previous_index:
                rows.append(word_row if word_row is self.padding_row else self._continuation_row)
                continue
            if word_index == _NO_WORD_INDEX or word_index in excluded_indices:
                word_row = self.padding_row
            else:
                start, end = word_spans[word_index]
                word_row = self._pack_word_cached(text[start:end])
            rows.append(word_row)
            previous_index = word_index
        return rows

    def _normalize_word(self, word: str) -> str:
        word = normalize_word(word)
        if word.isascii() or not self._replaces_homoglyphs:
            return word
        restored = self.homoglyph_normalizer.suggest_spelling(word).translate(_INVISIBLE_DELETION_TABLE)
        return word if restored == word else restored + HOMOGLYPH_MARKER

    def _pack_word(self, word: str) -> bytes:
        word = self._normalize_word(word)
        letter_count = sum(map(str.isalpha, word))
        digit_count = sum(map(str.isdigit, word))
        if self._spells_all or letter_count >= max(digit_count, 1):
            return self.alphabet.spell_packed(word)
        return self.padding_row


def _assign_pieces_to_words(
    text: str, piece_spans: list[tuple[int, int]], word_spans: list[tuple[int, int]]
) -> tuple[list[int], set[int]]:
    """Return each piece's word index, and the indices of the words that share a piece with other characters."""
    word_ends = [end for _, end in word_spans]
    word_indices = []
    excluded_indices: set[int] = set()
    for start, end in piece_spans:
        word_index = bisect.bisect_right(word_ends, start)
        if word_index == len(word_spans):
            word_indices.append(_NO_WORD_INDEX)
            continue
        word_start, word_end = word_spans[word_index]
        # A piece of only spaces directly before a word belongs to that word.
        if end < word_start or (end == word_start and text[start:end].strip(" ")):
            word_index = _NO_WORD_INDEX
        elif end > word_end:
            excluded_indices.update(range(word_index, bisect.bisect_left(word_ends, end) + 1))
        word_indices.append(word_index)
    return word_indices, excluded_indices


class RCEAlignedTokenizer(SpellingTokenizer):
    """Returns the outputs of the source's tokenizer, and `char_ids` with each word's spelling at its first piece.

    Args:
        width: Symbols per row of `char_ids`.
        hangul: How Korean syllables are spelled, as in `RCETokenizer`.
        look_alikes: Maps each homoglyph to its ASCII letter.
        native: The homoglyphs that are letters in one of the model's languages.
        spells_all: Whether numbers, punctuation and symbols count as words.
        alphabet_version: The version of a saved tokenizer. An unsupported one raises `ValueError`.
        **kwargs: Passed to `TokenizersBackend`.
    """

    vocab_files_names = {"tokenizer_file": "tokenizer.json"}
    _auto_class = "AutoTokenizer"

    def __init__(
        self,
        *,
        width: int = DEFAULT_WIDTH,
        hangul: str = "imf",
        look_alikes: dict[str, str] | None = None,
        native: str = "",
        spells_all: bool = False,
        alphabet_version: int = ALPHABET_VERSION,
        **kwargs: Any,
    ) -> None:
        check_alphabet_version(alphabet_version)
        self.alphabet = Alphabet(width, hangul)
        super().__init__(
            width=width,
            hangul=hangul,
            alphabet_version=alphabet_version,
            look_alikes=look_alikes or {},
            native=native,
            spells_all=spells_all,
            **kwargs,
        )
        # The base class reads these from its arguments, but does not save them.
        self.init_kwargs["model_input_names"] = self.model_input_names

    @classmethod
    def convert_to_native_format(cls, trust_remote_code: bool = False, **kwargs: Any) -> dict[str, Any]:
        """Load tokenizer.json unchanged, whatever the type of the source's tokenizer.

        Args:
            trust_remote_code: Ignored.
            **kwargs: The saved settings and file paths.

        Returns:
            The constructor's keyword arguments.
        """
        return TokenizersBackend.convert_to_native_format(**kwargs)

    @property
    def speller(self) -> Speller:
        """The cached encoder from words to spellings."""
        if self not in _SPELLERS:
            settings = self.init_kwargs
            _SPELLERS[self] = Speller(
                self.alphabet, settings["look_alikes"], settings["native"], settings["spells_all"]
            )
        return _SPELLERS[self]

    def _encode_plus(
        self, text: Any, text_pair: Any = None, *, return_tensors: str | None = None, **options: Any
    ) -> BatchEncoding:
        is_split_into_words = options.get("is_split_into_words", False)
        samples, is_batch = self._collect_samples(text, text_pair, is_split_into_words)
        samples = [self._replace_homoglyphs(sample, is_split_into_words) for sample in samples]
        with _BACKEND_LOCK:
            result = super()._encode_plus(samples, **options)
        sample_indices = result.get("overflow_to_sample_mapping", range(len(samples)))
        char_ids = [
            self._spell_sample(encoding, samples[index], is_split_into_words)
            for encoding, index in zip(result.encodings, sample_indices, strict=True)
        ]
        if return_tensors is None:
            result["char_ids"] = char_ids
            if not is_batch:
                self._remove_batch_dimension(result)
            return result
        result.convert_to_tensors(return_tensors)
        stacked_char_ids = np.stack(char_ids)
        result["char_ids"] = torch.from_numpy(stacked_char_ids) if return_tensors == "pt" else stacked_char_ids
        return result

    def _replace_homoglyphs(self, sample: Any, is_split_into_words: bool) -> Any:
        """Normalize a text, a list of words, or each item of a pair of these."""
        if isinstance(sample, str):
            return self.speller.homoglyph_normalizer.normalize_texts([sample])[0]
        if not isinstance(sample, list | tuple):
            # The backend raises the error for an invalid type.
            return sample
        if is_split_into_words and all(isinstance(word, str) for word in sample):
            return self.speller.homoglyph_normalizer.normalize_texts(list(sample))
        return tuple(self._replace_homoglyphs(part, is_split_into_words) for part in sample)

    def _spell_sample(self, encoding: Encoding, sample: Sample, is_split_into_words: bool) -> np.ndarray:
        """The `char_ids` of one sample, with shape (length, width)."""
        speller = self.speller
        offsets = encoding.offsets
        sequences: Any = sample if isinstance(sample, tuple) else [sample]
        # Offsets are relative to a sequence, or to one of its words if the input is split into words.
        positions_by_text: dict[tuple[int, int | None], list[int]] = {}
        for position, (sequence_id, word_id) in enumerate(zip(encoding.sequence_ids, encoding.word_ids, strict=True)):
            if word_id is not None and sequence_id is not None:
                key = (sequence_id, word_id if is_split_into_words else None)
                positions_by_text.setdefault(key, []).append(position)
        rows = [speller.padding_row] * len(offsets)
        for (sequence_id, word_id), positions in positions_by_text.items():
            text = sequences[sequence_id] if word_id is None else sequences[sequence_id][word_id]
            span = slice(positions[0], positions[-1] + 1)
            rows[span] = speller.pack_pieces(text, offsets[span])
        return np.frombuffer(bytearray().join(rows), PACKED_DTYPE).reshape(-1, self.width)
