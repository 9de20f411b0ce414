"""Reading corpora from files and datasets, and splitting them into documents and sentences."""

import bz2
import codecs
import gzip
import json
import lzma
import random
import unicodedata

import datasets
import pytest

from rce_hf import HubDataset, InputError, RCETokenizer
from rce_hf.data import files
from rce_hf.data.reader import read_lines
from rce_hf.data.sentences import read_sentences

split_words = RCETokenizer().lexicon.split_words
TEXT = "Þetta er fyrsta línan.\nnull NA 007\n\nZweites Dokument. Größer!\n"
EXPECTED_DOCUMENTS = [["Þetta er fyrsta línan .", "null NA 007"], ["Zweites Dokument .", "Größer !"]]
ROWS = ["Þetta er fyrsta línan.\n\nnull NA 007", None, "Zweites Dokument. Größer!"]


def read_documents(source, max_words=50, **options):
    documents = []
    for words, starts_document in read_sentences(read_lines(source, **options), split_words, max_words=max_words):
        if starts_document:
            documents.append([])
        documents[-1].append(" ".join(words))
    return documents


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


FILE_CONTENTS = {
    "plain.txt": TEXT,
    "no-suffix": TEXT.rstrip(),
    "bom.txt": codecs.BOM_UTF8 + TEXT.encode(),
    "utf16.txt": TEXT.encode("utf-16"),
    "utf16be.txt": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "crlf.txt": TEXT.replace("\n", "\r\n"),
    "cr.txt": TEXT.replace("\n", "\r"),
    "decomposed.txt": unicodedata.normalize("NFD", TEXT),
    "spaces.txt": "\n\n" + TEXT.replace(" ", "\u00a0").replace("\n", " \t\n") + "\n\n",
    "a.txt.gz": gzip.compress(TEXT.encode()),
    "a.txt.bz2": bz2.compress(TEXT.encode()),
    "a.txt.xz": lzma.compress(TEXT.encode()),
    "a[1].txt": TEXT,
    "a.jsonl.gz": gzip.compress("".join(json.dumps({"text": row}) + "\n" for row in ROWS).encode()),
}


@pytest.mark.parametrize("file_name", FILE_CONTENTS)
@pytest.mark.parametrize("chunk_bytes", [5, 1 << 20])
def test_encoding_line_endings_and_compression_do_not_change_the_documents(
    file_name, chunk_bytes, tmp_path, monkeypatch
):
    monkeypatch.setattr(files, "_CHUNK_BYTES", chunk_bytes)
    assert read_documents(write_file(tmp_path / file_name, FILE_CONTENTS[file_name])) == EXPECTED_DOCUMENTS


def test_an_explicit_encoding_is_applied(tmp_path):
    assert (
        read_documents(write_file(tmp_path / "cp1252.txt", TEXT.encode("cp1252")), encoding="windows-1252")
        == EXPECTED_DOCUMENTS
    )


def test_directories_and_globs_yield_one_document_per_file_in_sorted_order(tmp_path):
    for file_name in ("b/2.txt", "a.txt", "b/1.md", ".hidden", "b/.git/x"):
        write_file(tmp_path / file_name, file_name.replace("/", "").replace(".", ""))
    assert read_documents(tmp_path) == [["atxt"], ["b1md"], ["b2txt"]]
    assert read_documents(f"{tmp_path}/**/*.txt") == [["atxt"], ["b2txt"]]


def test_each_row_of_a_dataset_is_a_document(tmp_path):
    dataset = datasets.Dataset.from_dict({"body": ROWS, "id": [1, 2, 3]})
    dataset.to_parquet(tmp_path / "dataset/validation.parquet")
    sources = [
        dataset,
        dataset.to_iterable_dataset(),
        iter(ROWS),
        tmp_path / "dataset/validation.parquet",
        HubDataset(str(tmp_path / "dataset"), split="validation", streaming=False),
        HubDataset(str(tmp_path / "dataset"), split="validation", streaming=True),
    ]
    for source in sources:
        assert read_documents(source, column="body") == EXPECTED_DOCUMENTS
    with pytest.raises(InputError, match=r"no column 'text'.*'body'.*--text_column"):
        read_documents(dataset)
    with pytest.raises(InputError, match="expected text, but found int"):
        read_documents(dataset, column="id")
    with pytest.raises(InputError, match="train"):
        read_documents(datasets.DatasetDict(train=dataset))


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("file_name", ["large.txt", "large.txt.gz"])
def test_an_invalid_byte_is_reported_with_file_name_and_line_number(tmp_path, file_name, newline):
    content = ("góð lína".encode() + newline) * 200_000 + b"bad \xff byte" + newline
    path = write_file(tmp_path / file_name, gzip.compress(content, 1) if file_name.endswith("gz") else content)
    with pytest.raises(InputError, match=rf"{file_name}, line 200001: .*--encoding"):
        list(read_lines(path))


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("truncated.txt.gz", gzip.compress(TEXT.encode())[:-9], "cannot be read"),
        ("uncompressed.txt.gz", TEXT, "cannot be read"),
        ("no-bom.txt", "plain words".encode("utf-16-le"), "utf-16le"),
        ("binary", bytes(range(256)), "line"),
        ("letter.docx", "words", "is a .docx file"),
        ("table.csv", "id,body\n1,words", "no header that names text"),
        ("invalid.jsonl", '{"text": "a"}\n{"text', "line 2: not JSON"),
        ("surrogate.jsonl", '{"text": "a \\ud83d"}', "row 1: the text contains an unpaired surrogate"),
        ("invalid.parquet", "words", "Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value else "",
)
def test_an_invalid_file_is_reported_with_its_name(tmp_path, file_name, content, message):
    with pytest.raises(InputError, match=f"{file_name}.*{message}"):
        read_documents(write_file(tmp_path / file_name, content))


def test_paragraphs_split_into_sentences_in_many_scripts():
    assert read_documents(iter(["Dr. Smith came. He left! यो हो। त्यो हो। 你好。再见。"])) == [
        ["Dr . Smith came .", "He left !", "यो हो ।", "त्यो हो ।", "你 好 。", "再 见 。"]
    ]


def test_long_sentences_are_split_without_dropping_words():
    generator = random.Random(0)
    fragments = [
        "word",
        "Word",
        "x.y",
        ".",
        "!",
        "?",
        "...",
        '"',
        "(",
        ")",
        "।",
        "。",
        "é",
        "\u0301",
        "'",
        " ",
        " ",
        " ",
    ]
    lines = ["".join(generator.choices(fragments, k=generator.choice([3, 30, 300]))) for _ in range(300)]
    lines += ["no end " * 10_000, "An end. " * 10_000, "x" * 50_000]
    sentences = [words for words, _ in read_sentences(lines, split_words, max_words=20)]
    assert {len(words) for words in sentences} <= set(range(1, 21))
    expected_words = split_words(unicodedata.normalize("NFC", " ".join(lines)))
    assert [word for words in sentences for word in words] == expected_words
