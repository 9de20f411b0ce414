"""Selects the corpus words that a checkpoint lists, and thereby discloses."""

import itertools
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

_MAX_DIGITS = 4
_MAX_SIGNIFICANT_DIGITS = 2
# Includes current Hijri and Vikram Samvat years.
_YEARS = range(1300, 2100)


def is_publishable(word: str) -> bool:
    """Test whether a saved vocabulary may list a word without disclosing an identifier.

    Card and phone numbers are typed in groups of three or four digits, so most numbers of that length are excluded.

    Args:
        word: A word of the corpus.

    Returns:
        Whether `word` has no digit of any script, or is a small number, a round number or a year.
    """
    if word.isalpha():
        return True
    digits = [unicodedata.digit(char) for char in word if char.isdigit()]
    if not digits:
        return True
    if len(digits) > _MAX_DIGITS or any(map(str.isalpha, word)):
        return False
    is_small_or_round = not any(digits[_MAX_SIGNIFICANT_DIGITS:])
    return is_small_or_round or int("".join(map(str, digits))) in _YEARS


def select_vocabulary(
    words: Sequence[str],
    counts: np.ndarray,
    weighted_counts: np.ndarray,
    max_size: int,
    min_count: int,
    is_allowed: Callable[[str], bool] = is_publishable,
) -> np.ndarray:
    """Select the most frequent words.

    Args:
        words: The distinct words of the corpora.
        counts: The occurrences of each word, of shape (len(words),).
        weighted_counts: `counts` scaled by the sampling weights of the corpora, of the same shape.
        max_size: The maximum number of words to select.
        min_count: The minimum value in `counts` of a selected word.
        is_allowed: Whether a word may be selected. Other words do not count toward `max_size`.

    Returns:
        Indices into `words` by descending weighted count, of shape (selected_count,).
    """
    candidate_indices = np.flatnonzero(counts >= max(min_count, 1))
    ranked_indices = _sort_by_count(candidate_indices, weighted_counts)
    allowed_indices = (index for index in ranked_indices.tolist() if is_allowed(words[index]))
    selected_indices = itertools.islice(allowed_indices, max_size)
    # Ties in corpus order would disclose a repeated sequence, such as a passphrase or a number typed in pairs.
    alphabetical_indices = np.array(sorted(selected_indices, key=words.__getitem__), np.int64)
    return _sort_by_count(alphabetical_indices, weighted_counts)


def _sort_by_count(indices: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Sort `indices` by descending count. Ties keep their order."""
    return indices[np.argsort(-counts[indices], kind="stable")]
