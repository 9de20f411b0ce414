"""Reading CoNLL-U and CoNLL files as tagged sentences and as corpora."""

import unicodedata

import pytest

from rce_hf import InputError
from rce_hf.data.reader import read_lines
from rce_hf.data.tagged import read_tagged_sentences

SPACE_SEPARATED_CONLLU = """# newdoc id = 1
# text = Zum Café.
1-2 Zum _ _ _ _ _ _ _ _
1 Zu zu ADP _ _ _ _ _ _
2 dem der DET _ Case=Dat|Gender=Neut|Number=Sing _ _ _ _
3 Café Café NOUN _ Number=Sing _ _ _ SpaceAfter=No
3.1 ist sein AUX _ _ _ _ _ _
4 . . PUNCT _ _ _ _ _ _

# newdoc
1 null null NUM _ _ _ _ _ _
2 # # SYM _ _ _ _ _ _
"""
CONLLU = "".join(
    line if line[0] == "#" else line.replace(" ", "\t") for line in SPACE_SEPARATED_CONLLU.splitlines(keepends=True)
)
EXPECTED_SENTENCES = [
    [("Zu", "ADP"), ("dem", "DET|Case=Dat|Number=Sing"), ("Café", "NOUN|Number=Sing"), (".", "PUNCT")],
    [("null", "NUM"), ("#", "SYM")],
]
CONLL = "\n".join("".join(f"{word}\t{tag}\n" for word, tag in sentence) for sentence in EXPECTED_SENTENCES)
FILE_CONTENTS = {
    "clean.conllu": CONLLU.encode(),
    "notepad.txt": unicodedata.normalize("NFD", CONLLU).replace("\n", " \r\n").encode("utf-16"),
    "clean.conll": CONLL.encode(),
    "2003.txt": ("-DOCSTART- -X- O\n\n" + CONLL.replace("\t", " x\xa0 ") + "\n\n").encode("utf-8-sig"),
    "excel.tsv": ("# sent_id = 1\n" + CONLL.replace("\n\n", "\n\t\n")).replace("\n", "\r").encode(),
}


@pytest.mark.parametrize("file_name", FILE_CONTENTS)
def test_format_encoding_and_whitespace_do_not_change_the_sentences(file_name, tmp_path):
    (tmp_path / file_name).write_bytes(FILE_CONTENTS[file_name])
    assert read_tagged_sentences(tmp_path / file_name, "utf-8", ["Case", "Number"]) == EXPECTED_SENTENCES


def test_conllu_as_a_corpus_yields_the_original_text(tmp_path):
    (tmp_path / "a.conllu").write_text(CONLLU, encoding="utf-8")
    assert list(read_lines(tmp_path / "a.conllu")) == ["", "Zum Café.", "", "null #", ""]


def test_a_token_without_an_id_in_a_conllu_corpus_is_rejected(tmp_path):
    (tmp_path / "a.conllu").write_text("_\ta" + "\t_" * 8)
    with pytest.raises(InputError, match=r"line 1: not CoNLL-U \(the token has no id\)"):
        list(read_lines(tmp_path / "a.conllu"))


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("a.conll", "\n", "no tagged words"),
        ("a.conll", "a O\nb\n", "line 2: 1 columns instead of 2"),
        ("a.conll", "a O\nNew York B-LOC\n", "line 2: 3 columns"),
        ("a.conllu", "1 a a X\n", "line 1: not CoNLL-U"),
        ("a.conllu", "1\ta" + "\t_" * 8, "line 1: the word has no part of speech"),
    ],
)
def test_invalid_lines_are_rejected(file_name, content, message, tmp_path):
    (tmp_path / file_name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_tagged_sentences(tmp_path / file_name, "utf-8")
