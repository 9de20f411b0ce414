"""Seeded noise for training and for robustness tests: typos, homoglyphs and misspellings."""

import os
import random
import re
import string
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import overload

import numpy as np

from rce_hf.data.homoglyphs import load_homoglyphs
from rce_hf.data.records import select_columns
from rce_hf.data.tables import read_columns
from rce_hf.model.rce_alphabet import build_word_pattern, normalize_word
from rce_hf.utils.errors import InputError

Misspellings = str | os.PathLike[str] | Iterable[Sequence[str]]
# The candidate replacements at an index of a word, and how many characters they replace. Empty if no edit applies.
_Replacements = tuple[Sequence[str], int]

_KEYBOARD_ROWS = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
# The (row, column) offsets of adjacent keys. Each row is shifted to the right of the one above.
_ADJACENT_KEY_OFFSETS = ((0, -1), (0, 1), (-1, 0), (-1, 1), (1, -1), (1, 0))
_VOWELS = "aeiouy"
_SYMBOLS = string.digits + string.ascii_uppercase + "@$|+*!#%"
_UNICODE_BLOCK_SIZE = 128
# The width only limits the words of scripts without spaces, so it need not match a model's.
_WORD_PATTERN_WIDTH = 48
_ZERO_WIDTH_JOINER = "\u200d"
# An index beyond the end of any word.
_NO_EDIT_INDEX = 2**20
_MISSPELLING_COLUMNS = {"correct": ("right", "word"), "misspelt": ("misspelled", "misspelling", "wrong")}


@cache
def _is_letter(char: str) -> bool:
    # The vowel signs of Indic scripts are marks.
    return unicodedata.category(char)[0] in "LM"


@cache
def _find_same_script_letters(char: str) -> str:
    """Return the other letters with the script and case of `char`. For a Latin letter, only those in ASCII."""
    if unicodedata.name(char, "").startswith("LATIN"):
        letters = string.ascii_uppercase if char.isupper() else string.ascii_lowercase
        return letters.replace(char, "")
    category = unicodedata.category(char)
    categories = ("Mn", "Mc") if category[0] == "M" else (category,)
    block_start = ord(char) - ord(char) % _UNICODE_BLOCK_SIZE
    block = map(chr, range(block_start, block_start + _UNICODE_BLOCK_SIZE))
    return "".join(other for other in block if other != char and unicodedata.category(other) in categories)


@cache
def _find_adjacent_keys(char: str) -> str:
    for row, keys in enumerate(_KEYBOARD_ROWS):
        column = keys.find(char.lower())
        if column >= 0:
            adjacent_keys = "".join(
                _get_key(row + row_offset, column + column_offset)
                for row_offset, column_offset in _ADJACENT_KEY_OFFSETS
            )
            return adjacent_keys.upper() if char.isupper() else adjacent_keys
    return ""


def _get_key(row: int, column: int) -> str:
    if 0 <= row < len(_KEYBOARD_ROWS) and 0 <= column < len(_KEYBOARD_ROWS[row]):
        return _KEYBOARD_ROWS[row][column]
    return ""


def _list_substitutions(word: str, index: int) -> _Replacements:
    return _find_same_script_letters(word[index]), 1


def _list_symbols(word: str, index: int) -> _Replacements:
    return _SYMBOLS.replace(word[index], ""), 1


def _list_homoglyphs(word: str, index: int) -> _Replacements:
    return load_homoglyphs().get(word[index], ""), 1


def _list_adjacent_keys(word: str, index: int) -> _Replacements:
    return _find_adjacent_keys(word[index]), 1


def _list_vowels(word: str, index: int) -> _Replacements:
    other_vowels = _VOWELS.replace(word[index], "") if word[index] in _VOWELS else ""
    return other_vowels, 1


def _list_insertions(word: str, index: int) -> _Replacements:
    return _list_letter_pairs(word[index]), 1


@cache
def _list_letter_pairs(letter: str) -> tuple[str, ...]:
    return tuple(letter + inserted_letter for inserted_letter in _find_same_script_letters(letter))


def _list_deletions(word: str, index: int) -> _Replacements:
    replacements = [""] if len(word) > 1 else []
    return replacements, 1


def _list_doublings(word: str, index: int) -> _Replacements:
    doubled_letter = word[index] * 2
    if word[index : index + 2] == doubled_letter:
        return [word[index]], 2
    return [doubled_letter], 1


def _list_transpositions(word: str, index: int) -> _Replacements:
    replacements = [word[index + 1] + word[index]] if index + 1 < len(word) else []
    return replacements, 2


_EDIT_FUNCTIONS: dict[str, Callable[[str, int], _Replacements]] = {
    "substitution": _list_substitutions,
    "symbol": _list_symbols,
    "lookalike": _list_homoglyphs,
    "keyboard": _list_adjacent_keys,
    "vowel": _list_vowels,
    "insertion": _list_insertions,
    "deletion": _list_deletions,
    "doubling": _list_doublings,
    "transposition": _list_transpositions,
}
NOISE_TYPES = (*_EDIT_FUNCTIONS, "misspelling")
TYPO_NOISE_TYPES = ("substitution", "keyboard", "insertion", "deletion", "transposition")


class Noise:
    """Corrupts the letters of words. Digits, punctuation and whitespace are not selected for an edit.

    Args:
        rate: The probability that a letter is edited. For `misspelling`, the probability that a listed word is
            replaced.
        kinds: Names from `NOISE_TYPES`, of which one is sampled for each word. By default `TYPO_NOISE_TYPES`, and
            `misspelling` if there are `misspellings`.
        misspellings: Pairs of a correct and a misspelled word, or a table with these two columns, or its path.
    """

    def __init__(
        self, rate: float, kinds: str | Sequence[str] | None = None, misspellings: Misspellings | None = None
    ) -> None:
        self.rate = rate
        self.misspellings = {} if misspellings is None else read_misspellings(misspellings)
        default_types = [*TYPO_NOISE_TYPES, "misspelling"] if self.misspellings else TYPO_NOISE_TYPES
        self.noise_types = [kinds] if isinstance(kinds, str) else list(kinds or default_types)

        if not 0 <= rate <= 1:
            raise InputError(f"The noise rate {rate} is not between 0 and 1. To edit 10% of the letters, use 0.1.")
        for noise_type in self.noise_types:
            if noise_type not in NOISE_TYPES:
                raise InputError(f"Unknown noise type {noise_type!r}. Valid kinds: {', '.join(NOISE_TYPES)}.")
        needs_misspellings = "misspelling" in self.noise_types or isinstance(misspellings, str | os.PathLike)
        if needs_misspellings and not self.misspellings:
            raise InputError("The noise type 'misspelling' needs a non-empty list of misspellings.")

    def corrupt_texts(self, texts: Iterable[str], seed: int = 0) -> list[str]:
        """Corrupt texts reproducibly.

        Args:
            texts: The clean texts.
            seed: The noise of a text depends only on this seed and that text, not on its index in `texts`.

        Returns:
            The corrupted texts.
        """
        return [self._corrupt_text(text, random.Random(f"{seed} {normalize_word(text)!a}")) for text in texts]

    def _corrupt_text(self, text: str, generator: random.Random) -> str:
        return _compile_word_regex().sub(lambda match: self.corrupt_word(match[0], generator), text)

    def corrupt_word(self, word: str, generator: random.Random) -> str:
        """Corrupt one word.

        Args:
            word: The clean word, in any Unicode normalization form.
            generator: The source of randomness.

        Returns:
            The corrupted word, or `word` if no letter is selected for an edit.
        """
        noise_type = generator.choice(self.noise_types)
        if noise_type == "misspelling":
            return self.misspell_word(word, generator) if generator.random() < self.rate else word
        normalized_word = normalize_word(word)
        edit_indices = self._sample_edit_indices(normalized_word, generator)
        return edit_word(normalized_word, edit_indices, noise_type, generator) if edit_indices else word

    def sample_first_edits(self, uniform: np.ndarray) -> np.ndarray:
        """Sample the index of the first edit for many words at once, by inverting the geometric distribution.

        A caller can skip each word that ends before its index, and pass the others to `corrupt_from`.

        Args:
            uniform: A uniform random number in [0, 1) for each word, in any shape.

        Returns:
            Character indices of the same shape. They do not depend on the words, and can exceed their lengths.
        """
        if self.rate == 0:
            return np.full(uniform.shape, _NO_EDIT_INDEX)
        if self.rate == 1:
            return np.full(uniform.shape, 0)
        return (np.log1p(-uniform) / np.log1p(-self.rate)).clip(max=_NO_EDIT_INDEX).astype(int)

    def corrupt_from(self, word: str, first_edit: int, generator: random.Random) -> str:
        """Corrupt a word whose first edit is already sampled. The distribution is that of `corrupt_word`.

        Args:
            word: The clean word, already normalized.
            first_edit: The word's index from `sample_first_edits`.
            generator: The source of randomness for the noise type, the later edits and the replacements.

        Returns:
            The corrupted word, or `word` if no letter is selected for an edit.
        """
        noise_type = generator.choice(self.noise_types)
        if noise_type == "misspelling":
            # `first_edit` is 0 with probability `rate`.
            return self.misspell_word(word, generator) if first_edit == 0 else word
        edit_indices = self._sample_edit_indices(word, generator, first_edit)
        return edit_word(word, edit_indices, noise_type, generator) if edit_indices else word

    def _sample_edit_indices(self, word: str, generator: random.Random, first_edit: int = -1) -> list[int]:
        """Select each letter after `first_edit` with probability `rate`, and the one at `first_edit` if it exists."""
        indices = [first_edit] if 0 <= first_edit < len(word) and _is_letter(word[first_edit]) else []
        for index in range(first_edit + 1, len(word)):
            if generator.random() < self.rate and _is_letter(word[index]):
                indices.append(index)
        # The modifiers of an emoji are marks too, and must not be edited.
        return indices if indices and word[0].isalnum() else []

    def misspell_word(self, word: str, generator: random.Random) -> str:
        """Replace a word with one of its `misspellings`, regardless of `rate`.

        Args:
            word: The correct word, in any letter case.
            generator: The source of randomness.

        Returns:
            A misspelling in the letter case of `word`, or `word` if it has none.
        """
        candidates = self.misspellings.get(normalize_word(word, lowercase=True))
        if not candidates:
            return word
        misspelling = generator.choice(candidates)
        if word.isupper() and len(word) > 1:
            return misspelling.upper()
        return misspelling.capitalize() if word[0].isupper() else misspelling


def edit_word(word: str, indices: Iterable[int], noise_type: str, generator: random.Random) -> str:
    """Edit characters of a word. An index at which `noise_type` has no replacement is skipped.

    Args:
        word: The word to edit.
        indices: Indices into `word`, in ascending order.
        noise_type: A name from `NOISE_TYPES` other than `misspelling`.
        generator: The source of randomness for the replacements.

    Returns:
        The edited word.
    """
    # Editing from the end keeps the remaining indices valid.
    for index in reversed(list(indices)):
        replacements, replaced_length = _EDIT_FUNCTIONS[noise_type](word, index)
        if replacements:
            word = word[:index] + generator.choice(replacements) + word[index + replaced_length :]
    return word


@cache
def _compile_word_regex() -> re.Pattern[str]:
    return re.compile(build_word_pattern(_WORD_PATTERN_WIDTH, joiners=_ZERO_WIDTH_JOINER))


def read_misspellings(source: Misspellings) -> dict[str, list[str]]:
    """Read a list of misspellings, normalized and in lowercase.

    Args:
        source: Pairs of a correct and a misspelled word, or a table with these two columns, or its path.

    Returns:
        The sorted misspellings of each correct word. A pair of equal words is ignored.
    """
    rows: Iterable[tuple[str, ...]]
    if isinstance(source, str | os.PathLike):
        rows = read_columns(source, _MISSPELLING_COLUMNS)
    else:
        rows = select_columns(source, _MISSPELLING_COLUMNS)
    misspellings_by_word = defaultdict(set)
    for correct_word, misspelling in rows:
        correct_word = normalize_word(correct_word, lowercase=True)
        misspelling = normalize_word(misspelling, lowercase=True)
        if misspelling != correct_word:
            misspellings_by_word[correct_word].add(misspelling)
    return {word: sorted(misspellings) for word, misspellings in sorted(misspellings_by_word.items())}


# A `str` is also an `Iterable[str]`, and the first matching overload applies.
@overload
def add_noise(  # type: ignore[overload-overlap]
    text: str,
    rate: float,
    kinds: str | Sequence[str] | None = None,
    *,
    seed: int = 0,
    misspellings: Misspellings | None = None,
) -> str: ...


@overload
def add_noise(
    text: Iterable[str],
    rate: float,
    kinds: str | Sequence[str] | None = None,
    *,
    seed: int = 0,
    misspellings: Misspellings | None = None,
) -> list[str]: ...


def add_noise(
    text: str | Iterable[str],
    rate: float,
    kinds: str | Sequence[str] | None = None,
    *,
    seed: int = 0,
    misspellings: Misspellings | None = None,
) -> str | list[str]:
    """Add typos or other noise to text.

    Args:
        text: One text, or several.
        rate: The probability that a letter is edited, as for `Noise`.
        kinds: The noise types, as for `Noise`.
        seed: The noise of a text depends only on this seed and that text.
        misspellings: The list for the noise type `misspelling`, as for `Noise`.

    Returns:
        The corrupted text, or a list of them for several texts.
    """
    noise = Noise(rate, kinds, misspellings)
    if isinstance(text, str):
        return noise.corrupt_texts([text], seed)[0]
    return noise.corrupt_texts(text, seed)
