"""Homoglyphs, the characters with the same appearance, from Unicode's list of confusables."""

import unicodedata
from collections import defaultdict
from functools import cache

_LEFT_TO_RIGHT_MARK = "\u200e"
_FULLWIDTH_LETTERS = "".join(map(chr, [*range(0xFF21, 0xFF3B), *range(0xFF41, 0xFF5B)]))


@cache
def load_homoglyphs() -> dict[str, str]:
    """Load the confusables that are single characters.

    Returns:
        For each character that has any homoglyphs, a string of them in code point order.
    """
    from confusable_homoglyphs.confusables import confusables_data

    # The list links each character to one prototype, and the prototype to all characters of its equivalence class.
    neighbors_by_char: defaultdict[str, set[str]] = defaultdict(set)
    for char, entries in confusables_data.items():
        neighbors = {entry["c"].strip(_LEFT_TO_RIGHT_MARK) for entry in entries}
        neighbors_by_char[char.strip(_LEFT_TO_RIGHT_MARK)] |= neighbors

    homoglyphs_by_char = {}
    for char, neighbors in neighbors_by_char.items():
        equivalents = neighbors.union(*(neighbors_by_char.get(neighbor, ()) for neighbor in neighbors)) - {char}
        homoglyphs = "".join(sorted(equivalent for equivalent in equivalents if len(equivalent) == 1))
        if len(char) == 1 and homoglyphs:
            homoglyphs_by_char[char] = homoglyphs
    return homoglyphs_by_char


def _is_ascii_letter(text: str) -> bool:
    return len(text) == 1 and text.isascii() and text.isalpha()


@cache
def load_ascii_equivalents() -> dict[str, str]:
    """Load the homoglyphs of ASCII letters, including the fullwidth letters.

    Returns:
        The ASCII letter for each such non-ASCII character, in code point order.
    """
    homoglyphs_by_char = load_homoglyphs()
    ascii_equivalents = {}
    for char in sorted({*homoglyphs_by_char, *_FULLWIDTH_LETTERS}):
        if char.isascii():
            continue
        compatibility_form = unicodedata.normalize("NFKC", char)
        if _is_ascii_letter(compatibility_form):
            ascii_equivalents[char] = compatibility_form
        elif letters := list(filter(_is_ascii_letter, homoglyphs_by_char.get(char, ""))):
            # `I` and `l` are the only ASCII letters that are homoglyphs of each other. The case of `char` selects one.
            ascii_equivalents[char] = min(letters) if char.isupper() else max(letters)
    return ascii_equivalents
