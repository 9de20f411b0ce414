"""Turkic casing, in which I pairs with ı and İ with i: the languages that use it, and its case conversions."""

from collections.abc import Callable

from rce_hf.model.rce_alphabet import normalize_word

# The languages are grouped by their default script, which applies if a tag has no script subtag.
_LATIN_SCRIPT_LANGUAGES = {"tr", "az", "azj", "crh", "gag"}
# The Latin alphabets of these languages use Turkic casing too. Those of Uzbek, Turkmen and Karakalpak do not.
_CYRILLIC_SCRIPT_LANGUAGES = {"tt", "kk", "ba", "krc", "kum", "nog"}
_SCRIPT_SUBTAG_LENGTH = 4


def uses_turkic_casing(language: str | None) -> bool:
    """Determine the casing rules of a language.

    Args:
        language: A BCP 47 tag, or `None` if the language is unknown.

    Returns:
        Whether the tag denotes a Latin alphabet with Turkic casing.
    """
    language_code, *subtags = (language or "").lower().split("-")
    has_script = bool(subtags) and len(subtags[0]) == _SCRIPT_SUBTAG_LENGTH and subtags[0].isalpha()
    if has_script:
        return subtags[0] == "latn" and language_code in _LATIN_SCRIPT_LANGUAGES | _CYRILLIC_SCRIPT_LANGUAGES
    return language_code in _LATIN_SCRIPT_LANGUAGES


def get_case_converters(turkic_casing: bool) -> tuple[Callable[[str], str], ...]:
    """Select the case conversions for a tokenizer.

    Args:
        turkic_casing: Whether I pairs with ı, and İ with i.

    Returns:
        The functions that convert a word to lower, title and upper case, in that order.
    """
    if turkic_casing:
        return _convert_to_turkic_lower, _convert_to_turkic_title, _convert_to_turkic_upper
    return str.lower, str.title, str.upper


def _convert_to_turkic_lower(word: str) -> str:
    return normalize_word(word, lowercase=True, turkic_casing=True)


def _convert_to_turkic_title(word: str) -> str:
    return _convert_to_turkic_upper(word[:1]) + _convert_to_turkic_lower(word[1:])


def _convert_to_turkic_upper(word: str) -> str:
    return word.replace("i", "İ").upper()
