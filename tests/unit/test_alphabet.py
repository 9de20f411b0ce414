"""The alphabet: spellings follow the paper, decode losslessly, and are the same in every Python version."""

import gzip
import hashlib
import random
import sys
import unicodedata
from pathlib import Path

import freeze_unicode
import pytest

from rce_hf import RCETokenizer
from rce_hf.model import rce_unicode_tables
from rce_hf.model.rce_alphabet import CUT, HANGUL_MODES, Alphabet, expand_ranges, normalize_word

ASSIGNED = [
    char for char in expand_ranges(rce_unicode_tables.ASSIGNED) if unicodedata.category(char) not in ("Cs", "Co")
]
UNICODE_14_CHARACTERS = frozenset(expand_ranges(rce_unicode_tables.ASSIGNED))
HANGUL_CHARACTERS = [chr(point) for point in (*range(0x1100, 0x1200), *range(0xAC00, 0xD7FC))]
SURROGATES = range(0xD800, 0xE000)


def format_spelling(word, **settings):
    alphabet = Alphabet(**settings)
    return " ".join(alphabet.get_symbol_names(alphabet.spell([word])[0].tolist()))


def encode_texts(tokenizer, texts):
    encoding = tokenizer(texts, add_special_tokens=False)
    return encoding["input_ids"], [rows.tolist() for rows in encoding["char_ids"]]


@pytest.mark.parametrize(
    ("word", "spelling"),
    [
        ("Liberté", "[UP] l i b e r t \u0301 e"),
        ("Token", "[UP] t o k e n"),
        ("Ö", "\u0308 [UP] o"),
        ("ệ", "\u0323 \u0302 e"),
        ("Æß", "[UP] [LIG] a e [SHARP] s"),
        ("ǽ", "\u0301 [LIG] a e"),
        ("øþð", "ø þ ð"),
        ("यहाँ", "य ह ा ँ"),
        ("o‘", "o [‘] '"),
        ("中", "<E4> <B8> <AD>"),
        ("\U0001e030", "<F0> <9E> <80> <B0>"),  # A letter of Unicode 15.
    ],
)
def test_spelling_follows_the_paper(word, spelling):
    assert format_spelling(word) == f"[BEG] {spelling} [END]"


@pytest.mark.parametrize(
    ("hangul", "spelling"), [("imf", "\u1106 \u1169 \u11b7"), ("cv", "\u1106 \u1169 \u1106"), ("syllable", "몸")]
)
def test_each_hangul_mode_has_its_spelling(hangul, spelling):
    assert format_spelling("몸", hangul=hangul) == f"[BEG] {spelling} [END]"


@pytest.mark.parametrize("hangul", HANGUL_MODES)
def test_every_character_round_trips(hangul):
    alphabet = Alphabet(hangul=hangul)
    chars = ASSIGNED if hangul == "imf" else HANGUL_CHARACTERS
    rows = alphabet.spell(chars)
    assert rows.max() < len(alphabet)
    assert [alphabet.decode_row(row) for row in rows.tolist()] == [unicodedata.normalize("NFC", char) for char in chars]


def test_ids_are_frozen():
    """Stored models depend on these ids, on every version of Python."""
    code_points = [
        *range(SURROGATES.start),
        *range(0xF900, 0x20000),
        *range(0x2F800, 0x2FA20),
        *range(0xE0000, 0xE0200),
    ]
    text = "".join(f"{chr(point)}a{chr(point)} " for point in code_points)
    # The text has four characters per code point.
    text_below_surrogates = text[: 4 * SURROGATES.start]
    digest = hashlib.sha256()
    for settings in ({}, {"do_lower_case": True, "hangul": "cv"}, {"hangul": "syllable"}):
        digest.update(RCETokenizer(**settings).lexicon.pack_text(text_below_surrogates if settings else text))
    assert digest.hexdigest()[:16] == "fc46a16e61b54bd3"


@pytest.mark.skipif(unicodedata.unidata_version != "14.0.0", reason="needs the tables of Unicode 14")
def test_frozen_tables_are_those_of_unicode_14():
    assert Path(rce_unicode_tables.__file__).read_text() == freeze_unicode.render_module()


def test_case_variants_and_homoglyphs_stay_distinct():
    words = ["İstanbul", "istanbul", "ılık", "ilik", "I", "i", "ı", "İ", "Maße", "Masse", "ẞ", "ß", "ΟΔΟΣ", "οδος"]
    words += ["οδοσ", "ǅ", "Ǆ", "ǆ", "ae", "æ", "\u0301a", "á", "oʻ", "o‘", "o'"]
    alphabet = Alphabet()
    assert [alphabet.decode_row(row) for row in alphabet.spell(words).tolist()] == words


def test_truncated_words_keep_their_prefix_and_suffix_and_stay_distinct():
    words = [
        "Donaudampfschifffahrts" + middle + "gesellschaftskapitänen" for middle in ("elektrizität", "elektrizitat")
    ]
    alphabet = Alphabet()
    first, second = alphabet.spell(words).tolist()
    assert first != second
    assert alphabet.decode_row(first) == "Donaudampfschifffah…llschaftskapitänen"
    assert alphabet.decode_row(alphabet.spell(["x" * 46])[0].tolist()) == "x" * 46


def generate_random_text(generator):
    """Mostly characters that interact: bases, marks, jamo, joiners, apostrophes, unspaced scripts."""
    pools = [
        "aAeEoOsSßẞæÆİıςΣω=<'’` ",
        "\u0301\u0323\u0308\u0338\u0345\u034f\u093c\u3099\u102e\u200d\u200b\u00ad\ufe0f",
        "가각ㄱㅏ\u1100\u1161\u11a8\u11aa\u1113",
        "かがกิဥनक़中👩🏽🇫🇴\u1fef\u037e\u2126",
        ASSIGNED,
    ]
    return "".join(generator.choice(generator.choice(pools)) for _ in range(generator.randint(1, 14)))


@pytest.mark.parametrize("hangul", HANGUL_MODES)
def test_random_unicode_round_trips_and_equivalent_forms_get_equal_ids(hangul):
    generator = random.Random(hangul)
    texts = [generate_random_text(generator) for _ in range(4000)]
    word_characters = "=" if hangul == "cv" else ""
    tokenizer = RCETokenizer(["á", "가", "≠"], hangul=hangul, width=128, word_characters=word_characters)
    expected = encode_texts(tokenizer, texts)
    for form in ("NFC", "NFD"):
        assert encode_texts(tokenizer, [unicodedata.normalize(form, text) for text in texts]) == expected
    for text, rows in zip(texts, expected[1], strict=True):
        words = tokenizer.lexicon.split_words(text)
        assert "".join(words) == "".join(text.split())
        assert list(map(tokenizer.alphabet.decode_row, rows)) == [unicodedata.normalize("NFC", word) for word in words]


def test_random_code_points_round_trip():
    generator = random.Random(0)
    alphabet = Alphabet()
    code_points = [point for point in generator.choices(range(sys.maxunicode + 1), k=9000) if point not in SURROGATES]
    words = ["".join(map(chr, code_points[start : start + 3])) + "\u0301" for start in range(0, len(code_points), 3)]
    assert [alphabet.decode_row(row) for row in alphabet.spell(words).tolist()] == list(map(normalize_word, words))


@pytest.mark.parametrize("hangul", HANGUL_MODES)
def test_the_udhr_round_trips(data, hangul):
    tokenizer = RCETokenizer(hangul=hangul)
    paths = sorted((data / "unicode/udhr").glob("*.txt"))
    assert len(paths) > 60
    for path in paths:
        text = path.read_text(encoding="utf-8")
        encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        words = [text[start:end] for start, end in encoding["offset_mapping"]]
        assert "".join(words) == "".join(text.split())
        normalized_words = [unicodedata.normalize("NFC", word) for word in words]
        rows = dict(zip(normalized_words, encoding["char_ids"].tolist(), strict=True))
        assert len(set(map(tuple, rows.values()))) == len(rows)
        for word, row in rows.items():
            assert tokenizer.alphabet.decode_row(row) == word or (CUT in row and len(word) > 22), (path.name, word)
            # Only Han characters and Yi syllables may need bytes.
            allows_bytes = path.stem in ("cmn_hans", "cmn_hant", "jpn", "iii") or CUT in row
            assert allows_bytes or not has_byte_symbols(tokenizer, row)


def has_byte_symbols(tokenizer, row):
    return any(name.startswith("<") and len(name) == 4 for name in tokenizer.alphabet.get_symbol_names(row))


@pytest.mark.parametrize("settings", [{}, {"hangul": "cv", "do_lower_case": True}, {"hangul": "syllable"}])
def test_normalization_test_forms_get_equal_ids(data, settings):
    with gzip.open(data / "unicode/NormalizationTest.txt.gz", "rt", encoding="utf-8") as file:
        fields = [line.split(";")[:5] for line in file if line[0] not in "#@\n"]
    cases = [["".join(chr(int(point, 16)) for point in field.split()) for field in case] for case in fields]
    cases = [case for case in cases if UNICODE_14_CHARACTERS.issuperset("".join(case))]
    assert len(cases) > 18_000
    tokenizer = RCETokenizer([case[1] for case in cases[::7]], **settings)
    source, nfc, nfd, nfkc, nfkd = (encode_texts(tokenizer, list(column)) for column in zip(*cases, strict=True))
    assert source == nfc == nfd
    assert nfkc == nfkd
