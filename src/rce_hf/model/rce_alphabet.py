"""Splits text into words, normalizes them, and converts between a word and its spelling in a fixed alphabet.

A spelling is a row of symbol ids: `Liberté` is `[BEG] [UP] l i b e r t [´] e [END]`. Within this module it is a `str`
whose code points are symbol ids, so that `str.translate` and `re` do the work per character.
"""

import hashlib
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

import numpy as np

from .rce_unicode_tables import ASSIGNED, CAPITALS, DIACRITICS, HAN, LETTERS, MARKS, PUNCTUATION, SPACES, UNSPACED

ALPHABET_VERSION = 1
HANGUL_MODES = ("imf", "cv", "syllable")
SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
PAD_ID, UNKNOWN_ID, CLS_ID, SEP_ID, MASK_ID = range(len(SPECIAL_TOKENS))
DEFAULT_WIDTH = 48
MIN_WIDTH = 16
# A packed row is an array of little-endian int32 values, as bytes.
PACKED_DTYPE = "<i4"
BYTES_PER_ID = 4

# The id of [BEG] is the alphabet's version, which lets a model detect the spellings of another alphabet.
_CONTROL_NAMES = ("[PAD]", "[BEG]", "[END]", "[CUT]", "[NO BASE]", "[LIG]", "[SHARP]", "[UP]")
PAD, BEG, END, CUT, NO_BASE, LIGATURE, SHARP, UP = range(len(_CONTROL_NAMES))
# Every spelling has [BEG] and [END].
_DELIMITER_COUNT = 2
# The size of the hash that follows [CUT] in a truncated spelling.
_DIGEST_BYTES = 6
# The number of symbols to reserve for a letter of an unspaced script with its marks.
_SYMBOLS_PER_CLUSTER = 4

_LIGATURES = {"æ": "ae", "œ": "oe", "ĳ": "ij", "ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬆ": "st"}
_APOSTROPHES = "‘’ʻʼʽʹ`´"
# The last two are canonical equivalents of the grave and the acute accent, so they must split in the same way.
_INNER_APOSTROPHES = "'‘’`´׳\u1fef\u1ffd"
_INVISIBLE_CHARACTERS = "\u00ad\u034f\u200b\u200c\u200d\u200e\u200f\u2060\ufe0e\ufe0f\ufeff"
_COMPOSITE_CHARACTERS = {*_LIGATURES, *_APOSTROPHES, *_INVISIBLE_CHARACTERS, "ß"}
_TYPOGRAPHY_TABLE = str.maketrans(dict.fromkeys(_APOSTROPHES, "'") | dict.fromkeys(_INVISIBLE_CHARACTERS, ""))
# An aligned tokenizer appends this invisible character to a word whose homoglyphs it has replaced.
HOMOGLYPH_MARKER = "\u2060"

_REGIONAL_INDICATORS = "\U0001f1e6-\U0001f1ff"
_SUPPLEMENTARY_PLANES = "\U00010000-\U0010ffff"
_LAST_BASIC_PLANE_CODE_POINT = 0xFFFF
_HANGUL_SYLLABLES = range(0xAC00, 0xD7A4)
_JAMO = range(0x1100, 0x1200)
_INITIAL_JAMO = range(0x1100, 0x1113)
_FINAL_JAMO = range(0x11A8, 0x11C3)

_to_nfc = partial(unicodedata.normalize, "NFC")
_to_nfd = partial(unicodedata.normalize, "NFD")


# The helpers from which the symbol tables and patterns below are derived.


def expand_ranges(ranges: str) -> list[str]:
    """List the characters of a table in `rce_unicode_tables`.

    Args:
        ranges: Hexadecimal code points and ranges, separated by whitespace.

    Returns:
        The characters, in the order of `ranges`.
    """
    return [chr(code_point) for span in _parse_ranges(ranges) for code_point in span]


def _parse_ranges(ranges: str) -> Iterator[range]:
    for span in ranges.split():
        first, _, last = span.partition("-")
        yield range(int(first, 16), int(last or first, 16) + 1)


def _escape_character(char: str) -> str:
    # Both Python's and the Rust tokenizer's regex engine accept this notation.
    return f"\\x{ord(char):02x}" if char.isascii() else char


def _format_class_ranges(ranges: str) -> str:
    """The content of a regex character class, without brackets, for hexadecimal `ranges`."""
    spans = _parse_ranges(ranges)
    return "".join(f"{_escape_character(chr(span[0]))}-{_escape_character(chr(span[-1]))}" for span in spans)


def _format_symbol_class(first_id: int, last_id: int) -> str:
    """A regex character class for an inclusive range of symbol ids."""
    return f"[\\u{first_id:04x}-\\u{last_id:04x}]"


def _map_finals_to_initials() -> dict[str, str]:
    """Map each final Hangul consonant to the initial consonant of the same name, if there is one."""
    initials = {unicodedata.name(jamo).split()[-1]: jamo for jamo in map(chr, _INITIAL_JAMO)}
    finals = {jamo: unicodedata.name(jamo).split()[-1] for jamo in map(chr, _FINAL_JAMO)}
    return {final: initials[name] for final, name in finals.items() if name in initials}


_ASSIGNED_RUN_REGEX = re.compile(f"[{_format_class_ranges(ASSIGNED)}]+")
_CAPITALS = frozenset(expand_ranges(CAPITALS))
_DIACRITICS = expand_ranges(DIACRITICS)

# The index of a name is the symbol's id. Stored models depend on this order.
_SYMBOL_NAMES = [
    *_CONTROL_NAMES,
    *(f"[{apostrophe}]" for apostrophe in _APOSTROPHES),
    *_INVISIBLE_CHARACTERS,
    *(f"<{byte:02X}>" for byte in range(256)),
    *_DIACRITICS,
    *(letter for letter in expand_ranges(LETTERS) if letter not in _COMPOSITE_CHARACTERS),
]
_SYMBOL_BY_NAME = {name: chr(index) for index, name in enumerate(_SYMBOL_NAMES)}
# The ids that encode typography and do not identify a word: case, apostrophe variants and invisible characters.
TYPOGRAPHIC_IDS = range(UP, UP + 1 + len(_APOSTROPHES) + len(_INVISIBLE_CHARACTERS))
_BYTE_IDS = range(TYPOGRAPHIC_IDS.stop, TYPOGRAPHIC_IDS.stop + 256)
DIACRITIC_IDS = range(_BYTE_IDS.stop, _BYTE_IDS.stop + len(_DIACRITICS))
HOMOGLYPH_MARKER_ID = ord(_SYMBOL_BY_NAME[HOMOGLYPH_MARKER])

_DIACRITIC_CLASS = _format_symbol_class(DIACRITIC_IDS[0], DIACRITIC_IDS[-1])
_APOSTROPHE_CLASS = _format_symbol_class(UP + 1, UP + len(_APOSTROPHES))
_UTF8_LEAD_CLASS = _format_symbol_class(_BYTE_IDS[0xC0], _BYTE_IDS[0xFF])
_UTF8_CONTINUATION_CLASS = _format_symbol_class(_BYTE_IDS[0x80], _BYTE_IDS[0xBF])
# The symbols of one character without its diacritics.
_BASE_PATTERN = (
    f"{chr(UP)}?(?:{chr(LIGATURE)}..|{chr(SHARP)}.|{_APOSTROPHE_CLASS}."
    f"|{_UTF8_LEAD_CLASS}{_UTF8_CONTINUATION_CLASS}*|.)"
)
_DIACRITIC_REGEX = re.compile(_DIACRITIC_CLASS)
_BASE_THEN_DIACRITICS_REGEX = re.compile(f"({_BASE_PATTERN})({_DIACRITIC_CLASS}*)", re.DOTALL)
_DIACRITICS_THEN_BASE_REGEX = re.compile(f"({_DIACRITIC_CLASS}*)({_BASE_PATTERN})", re.DOTALL)

_FINAL_TO_INITIAL_TABLE = str.maketrans(_map_finals_to_initials())
_INITIAL_TO_FINAL_SYMBOL = {
    _SYMBOL_BY_NAME[initial]: _SYMBOL_BY_NAME[final] for final, initial in _map_finals_to_initials().items()
}
_VOWEL_CLASS = _format_symbol_class(ord(_SYMBOL_BY_NAME["\u1161"]), ord(_SYMBOL_BY_NAME["\u1175"]))
_FINAL_CONSONANT_REGEX = re.compile(f"(?<={_VOWEL_CLASS})[{''.join(_INITIAL_TO_FINAL_SYMBOL)}](?!{_VOWEL_CLASS})")


def build_word_pattern(width: int, word_characters: str = "", joiners: str = _INNER_APOSTROPHES) -> str:
    """Build the regular expression whose matches are the words of a text. They cover everything but whitespace.

    Args:
        width: Symbols per spelling. A run of an unspaced script is split into words that fit.
        word_characters: Punctuation to treat as letters.
        joiners: Characters that are part of a word if they are between two of its letters.

    Returns:
        A pattern that both `re` and `tokenizers.Regex` accept.
    """
    spaces, punctuation, marks, unspaced = map(_format_class_ranges, (SPACES, PUNCTUATION, MARKS, UNSPACED))
    letters = _build_letter_pattern(word_characters)
    joiner_class = f"[{''.join(map(_escape_character, joiners))}]"
    # Counting clusters, not code points, splits composed and decomposed text at the same positions.
    max_cluster_count = (width - _DELIMITER_COUNT) // _SYMBOLS_PER_CLUSTER
    cluster = f"[{unspaced}][{marks}]*"
    # Python 3.11.0 to 3.11.4 mishandle `(?:...)++`. Nothing follows this repeat, so it never backtracks.
    spaced_word = f"(?:{letters})(?:{letters}|{joiner_class}(?:{letters}))*"
    unspaced_word = f"{cluster}(?:(?<!\u200b){cluster}){{0,{max_cluster_count - 1}}}"
    flag_emoji = f"[{_REGIONAL_INDICATORS}]{{2}}[{marks}]*"
    other_character = f"[^{spaces}][{marks}]*(?:(?<=\u200d)[{punctuation}][{marks}]*)*"
    return "|".join([spaced_word, unspaced_word, flag_emoji, other_character])


def _build_letter_pattern(word_characters: str) -> str:
    """Regex alternatives that match letters of the scripts that separate words with spaces."""
    # Python tests ranges beyond the basic plane one by one, so only characters from there may reach those ranges.
    basic_ranges = []
    supplementary_ranges = []
    for span in f"{SPACES} {PUNCTUATION} {HAN} {UNSPACED}".split():
        if int(span.split("-")[0], 16) <= _LAST_BASIC_PLANE_CODE_POINT:
            basic_ranges.append(span)
        else:
            supplementary_ranges.append(span)
    pattern = f"[^{_format_class_ranges(' '.join(basic_ranges))}{_SUPPLEMENTARY_PLANES}]++"
    pattern += f"|(?=[{_SUPPLEMENTARY_PLANES}])[^{_format_class_ranges(' '.join(supplementary_ranges))}]"
    if word_characters:
        pattern += f"|[{''.join(map(_escape_character, _add_composed_forms(word_characters)))}]"
    return pattern


def _add_composed_forms(word_characters: str) -> list[str]:
    """`word_characters`, and all punctuation that has the same base character as one of them."""
    if any(char.isspace() for char in word_characters):
        raise ValueError(f"word_characters={word_characters!r} contains whitespace, which always separates words.")
    bases = {_decompose_character(char)[0] for char in word_characters}
    composed_forms = (char for char in expand_ranges(PUNCTUATION) if _decompose_character(char)[0] in bases)
    return sorted({*word_characters, *composed_forms})


def normalize_word(word: str, lowercase: bool = False, turkic_casing: bool = False) -> str:
    """Convert a word to NFC. Characters added after Unicode 14 stay unchanged.

    Args:
        word: The word to convert.
        lowercase: Whether to convert it to lower case too.
        turkic_casing: Whether the lower case of I is ı, and that of İ is i.

    Returns:
        The normalized word.
    """
    if lowercase:
        # Composing first keeps the I of a decomposed İ or Î from becoming ı.
        word = normalize_word(word)
        if turkic_casing:
            word = word.replace("I", "ı").replace("İ", "i")
        word = _convert_assigned_characters(str.lower, word)
    return word if _to_nfc(word) == word else _convert_assigned_characters(_to_nfc, word)


def fold_case(word: str, turkic_casing: bool = False) -> str:
    """Remove the distinctions that the `TYPOGRAPHIC_IDS` symbols encode.

    Args:
        word: The word to convert.
        turkic_casing: Whether the lower case of I is ı, and that of İ is i.

    Returns:
        The word in lower case, with ASCII apostrophes and without invisible characters.
    """
    if word.isascii() and not turkic_casing:
        return word.lower()
    return normalize_word(word, lowercase=True, turkic_casing=turkic_casing).translate(_TYPOGRAPHY_TABLE)


def _decompose_character(char: str) -> str:
    return _convert_assigned_characters(_to_nfd, char)


def _convert_assigned_characters(convert: Callable[[str], str], word: str) -> str:
    """Apply `convert` only to characters of Unicode 14, so that the result is the same in every Python version."""
    converted = convert(word)
    if converted == word or word.isascii():
        return converted
    return _ASSIGNED_RUN_REGEX.sub(lambda match: convert(match[0]), word)


def check_alphabet_version(version: int | str) -> None:
    """Raise `ValueError` unless this code implements the alphabet of a saved tokenizer.

    Args:
        version: The tokenizer's `alphabet_version`.
    """
    if version != ALPHABET_VERSION:
        raise ValueError(
            f"This tokenizer was saved with alphabet_version {version}, and this code supports version "
            f"{ALPHABET_VERSION}. Upgrade rce_hf."
        )


class Alphabet:
    """Converts between words and rows of symbol ids.

    Args:
        width: Symbols per row.
        hangul: How Korean syllables are spelled: one of `HANGUL_MODES`.
    """

    def __init__(self, width: int = DEFAULT_WIDTH, hangul: str = "imf") -> None:
        if width < MIN_WIDTH:
            raise ValueError(f"width={width} must be at least {MIN_WIDTH}.")
        if hangul not in HANGUL_MODES:
            raise ValueError(f"hangul={hangul!r} is not one of {HANGUL_MODES}.")
        self.width = width
        self.hangul = hangul
        self._symbol_table = _SymbolTable(hangul)

    def __reduce__(self) -> tuple[type, tuple[int, str]]:
        # The symbol table is omitted, so that `datasets` gives equal alphabets equal fingerprints.
        return type(self), (self.width, self.hangul)

    def __len__(self) -> int:
        return len(_SYMBOL_NAMES) + (len(_HANGUL_SYLLABLES) if self.hangul == "syllable" else 0)

    def spell(self, words: Iterable[str]) -> np.ndarray:
        """Convert words to symbol ids.

        Args:
            words: Strings, each of which is treated as one word.

        Returns:
            An int32 array of shape (word_count, width).
        """
        rows = bytearray().join(self.spell_packed(normalize_word(word)) for word in words)
        return np.frombuffer(rows, PACKED_DTYPE).reshape(-1, self.width)

    def spell_special_tokens(self) -> np.ndarray:
        """Spell `SPECIAL_TOKENS` like words, except for the padding token, whose row is all `PAD`.

        Returns:
            An int32 array of shape (special_token_count, width).
        """
        rows = self.spell(SPECIAL_TOKENS)
        rows[PAD_ID] = PAD
        return rows

    def spell_packed(self, word: str) -> bytes:
        """Convert one word to a packed row.

        Args:
            word: A normalized word.

        Returns:
            `width` symbol ids of type `PACKED_DTYPE`.
        """
        symbols = word.translate(self._symbol_table)
        if not word.isascii() and (first_diacritic := _DIACRITIC_REGEX.search(symbols)):
            if first_diacritic.start() == 0:
                symbols = chr(NO_BASE) + symbols
            symbols = "".join([marks + base for base, marks in _BASE_THEN_DIACRITICS_REGEX.findall(symbols)])
        if len(symbols) > self.width - _DELIMITER_COUNT:
            symbols = self._truncate_symbols(symbols)
        return f"{chr(BEG)}{symbols}{chr(END)}".ljust(self.width, chr(PAD)).encode("utf-32-le")

    def _truncate_symbols(self, symbols: str) -> str:
        """Replace the middle of `symbols` with [CUT] and a hash, so that distinct words stay distinct."""
        digest = hashlib.blake2b(symbols.encode(), digest_size=_DIGEST_BYTES).digest()
        middle = chr(CUT) + _spell_bytes(digest)
        available_length = self.width - _DELIMITER_COUNT - len(middle)
        suffix_length = available_length // 2
        return symbols[: available_length - suffix_length] + middle + symbols[-suffix_length:]

    def decode_row(self, row: Iterable[int]) -> str:
        """Convert symbol ids back to a word.

        Args:
            row: The symbol ids of one word.

        Returns:
            The word in NFC. A truncated word has `…` for its middle.
        """
        symbols = "".join(chr(symbol_id) for symbol_id in row if symbol_id > END)
        prefix, separator, suffix = symbols.partition(chr(CUT))
        parts = [self._decode_symbols(part) for part in (prefix, separator, suffix[_DIGEST_BYTES:])]
        return normalize_word("".join(parts))

    def _decode_symbols(self, symbols: str) -> str:
        clusters = _DIACRITICS_THEN_BASE_REGEX.findall(symbols)
        if self.hangul == "cv":
            symbols = "".join(base + marks for marks, base in clusters)
            symbols = _FINAL_CONSONANT_REGEX.sub(lambda match: _INITIAL_TO_FINAL_SYMBOL[match[0]], symbols)
            clusters = [(marks, base) for base, marks in _BASE_THEN_DIACRITICS_REGEX.findall(symbols)]
        return "".join(_decode_base(base) + "".join(map(_decode_base, marks)) for marks, base in clusters)

    def get_symbol_names(self, row: Iterable[int]) -> list[str]:
        """Look up the names of symbols, such as `[UP]` or `a`.

        Args:
            row: The symbol ids of one word.

        Returns:
            A name for each symbol except padding.
        """
        return [
            _SYMBOL_NAMES[symbol_id] if symbol_id < len(_SYMBOL_NAMES) else _decode_base(chr(symbol_id))
            for symbol_id in row
            if symbol_id != PAD
        ]


class _SymbolTable(dict[int, str]):
    """A `str.translate` table from characters to symbols, filled on demand."""

    def __init__(self, hangul: str) -> None:
        self.hangul = hangul

    def __missing__(self, code_point: int) -> str:
        char = chr(code_point)
        if self.hangul == "syllable" and code_point in _HANGUL_SYLLABLES:
            symbols = chr(len(_SYMBOL_NAMES) + code_point - _HANGUL_SYLLABLES.start)
        elif self.hangul == "cv" and code_point in _JAMO:
            # As symbols, jamo outside a syllable would be decoded as part of an adjacent syllable.
            symbols = _spell_bytes(char.encode())
        else:
            decomposed = _decompose_character(char)
            if self.hangul == "cv":
                decomposed = decomposed.translate(_FINAL_TO_INITIAL_TABLE)
            symbols = "".join(map(_spell_character, decomposed))
        self[code_point] = symbols
        return symbols


def _spell_bytes(data: bytes) -> str:
    return "".join(chr(_BYTE_IDS[byte]) for byte in data)


def _spell_character(char: str) -> str:
    """The symbols of a character that has no canonical decomposition."""
    if char in _SYMBOL_BY_NAME:
        return _SYMBOL_BY_NAME[char]
    if char in _CAPITALS or char == "ẞ":
        return chr(UP) + _spell_character(char.lower())
    if char in _LIGATURES:
        return chr(LIGATURE) + "".join(_SYMBOL_BY_NAME[letter] for letter in _LIGATURES[char])
    if char in _APOSTROPHES:
        return _SYMBOL_BY_NAME[f"[{char}]"] + _SYMBOL_BY_NAME["'"]
    if char == "ß":
        return chr(SHARP) + _SYMBOL_BY_NAME["s"]
    return _spell_bytes(char.encode("utf-8", "surrogatepass"))


@cache
def _build_decoding_table() -> dict[str, str]:
    """The inverse of `_spell_character`, without the UTF-8 fallback."""
    single_characters = (name for name in _SYMBOL_NAMES if len(name) == 1)
    characters = itertools.chain(single_characters, _CAPITALS, _COMPOSITE_CHARACTERS, "ẞ")
    return {_spell_character(char): char for char in characters} | {chr(CUT): "…"}


def _decode_base(symbols: str) -> str:
    """The character for one match of `_BASE_PATTERN`, or an empty string if truncation left it incomplete."""
    decoding_table = _build_decoding_table()
    if symbols in decoding_table:
        return decoding_table[symbols]
    if ord(symbols[0]) >= len(_SYMBOL_NAMES):
        return chr(_HANGUL_SYLLABLES[ord(symbols[0]) - len(_SYMBOL_NAMES)])
    if symbols[0] == chr(UP) and len(symbols) > 1:
        return _decode_base(symbols[1:])
    data = bytes(ord(symbol) - _BYTE_IDS.start for symbol in symbols if ord(symbol) in _BYTE_IDS)
    return data.decode(errors="ignore")
