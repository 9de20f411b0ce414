"""Homoglyph normalization restores obfuscated text and leaves correct text unchanged."""

import pytest

from rce_hf import add_noise
from rce_hf.data.homoglyphs import load_ascii_equivalents
from rce_hf.model.rce_alphabet import Alphabet
from rce_hf.model.tokenization_rce_aligned import Speller

CORRECT_TEXTS = [
    "sınır kapısı bugün açık",
    "Taɣect n tmaziɣt d tutlayt-nneɣ",
    "taγect n tmaziγt",
    "Það þarf að alþýða þetta",
    "این کتاب ۱۷۵ صفحه دارد",
    "از ۱۱ تا ۱۵ مهر",
    "۱۷۵ ۵۱۱ ۱۵kg ۵۱kg",
    "TNFα and IFNγ bind PPARγ2 and Gαs",
    "1920×1080 or 10cm×20cm, n×m",
    "Ο ΟΤΕ και η ΕΡΤ",
    "ΟΤΕ ΑΕ",
    "а сор у оса",
    "Всi люди рiвнi у своїй гiдностi, i усi цi",
    "Купил два iPhoneа и три iPadа",
    "ＮＨＫ と ＢＢＣ の放送",
    "let 𝑥 and 𝑦 be in ℝ",
]


@pytest.fixture(scope="module", params=["", "ıþɣаосрехуі"], ids=["english", "multilingual"])
def speller(request):
    return Speller(Alphabet(), load_ascii_equivalents(), native_letters=request.param, spells_all=False)


def normalize_text(speller, text):
    return speller.homoglyph_normalizer.normalize_texts([text])[0]


@pytest.mark.parametrize("text", CORRECT_TEXTS)
def test_correct_text_is_unchanged(speller, text):
    assert normalize_text(speller, text) == text
    assert speller.homoglyph_normalizer.normalize_texts(text.split()) == text.split()


def test_the_udhr_is_unchanged_in_every_script(speller, data):
    documents = [path.read_text(encoding="utf-8") for path in (data / "unicode/udhr").glob("*.txt")]
    assert len(documents) > 50
    texts = [*documents, *(line for document in documents for line in document.splitlines())]
    assert [text for text in texts if normalize_text(speller, text) != text] == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("one fаke", "one fake"),
        ("a gοod one", "a good one"),
        ("оne fakе", "one fake"),
        ("𝐛𝐨𝐥𝐝 ｗｉｄｅ", "bold wide"),
        ("fаke bαd e×tra gɑme", "fake bad extra game"),
        ("fаke ۱۷۵ 1920×1080", "fake ۱۷۵ 1920×1080"),
        ("это fаke, а не сор", "это fake, а не сор"),
    ],
)
def test_an_obfuscated_text_is_restored_except_for_numbers_and_other_scripts(speller, text, expected):
    assert normalize_text(speller, text) == expected


def test_native_latin_letters_are_preserved_in_an_obfuscated_text():
    speller = Speller(Alphabet(), load_ascii_equivalents(), native_letters="ı", spells_all=False)
    assert normalize_text(speller, "sınır kаpısı") == "sınır kapısı"


def test_correct_words_keep_their_spelling(speller):
    words = ["sınır", "taɣect", "۱۷۵", "ΟΤΕ", "сор"]
    assert speller.spell(words).tolist() == speller.alphabet.spell(words).tolist()


def test_most_texts_with_random_homoglyphs_are_restored(speller, corpus):
    texts = [line[:100] for line in corpus.read_text().splitlines() if len(line) > 100 and line.isascii()]
    noisy_texts = add_noise(texts, 0.1, "lookalike")
    restored_count = sum(normalize_text(speller, text).isascii() for text in noisy_texts if not text.isascii())
    assert restored_count > 0.85 * len(texts)
