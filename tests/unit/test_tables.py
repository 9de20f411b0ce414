"""Reading CSV, TSV and xlsx tables as labelled data and as corpora."""

import gzip
import sys
import unicodedata
from datetime import date

import openpyxl
import pytest

from rce_hf import InputError
from rce_hf.data.reader import read_lines
from rce_hf.data.tables import parse_number, read_columns

COLUMNS = {"label": (), "text": ("sentence",)}
ROWS = [("007", "null"), ("NA", 'So "süß", ja; nein'), ("1", "nan")]
CSV_TEXT = 'label,text\n007,null\nNA,"So ""süß"", ja; nein"\n1,nan\n'
TSV_TEXT = '007\tnull\nNA\tSo "süß", ja; nein\n1\tnan\n'
FILE_CONTENTS = {
    "clean.csv": CSV_TEXT.encode(),
    "excel.csv": CSV_TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode.txt": TSV_TEXT.encode("utf-16"),
    "decomposed.csv": unicodedata.normalize("NFD", CSV_TEXT).replace("ja; ", "ja;\xa0").encode(),
    "title.csv": ("My data\n\n" + CSV_TEXT.replace("label,text", "Label , TEXT") + ",\n\n").encode(),
    "semicolons.csv": 'id;sentence;label\n1;null;007\n2;"So ""süß"", ja; nein";NA\n3;nan ;1'.encode(),
    "no_header.csv": CSV_TEXT.partition("\n")[2].encode(),
    "compressed.tsv.gz": gzip.compress(TSV_TEXT.encode()),
}


@pytest.mark.parametrize("file_name", FILE_CONTENTS)
def test_encoding_delimiter_and_header_do_not_change_the_rows(file_name, tmp_path):
    (tmp_path / file_name).write_bytes(FILE_CONTENTS[file_name])
    assert read_columns(tmp_path / file_name, COLUMNS) == ROWS


def test_literal_quotes_in_tsv_do_not_merge_rows(tmp_path):
    (tmp_path / "a.tsv").write_text('0\t"Open\n1\tclosed"\n')
    assert read_columns(tmp_path / "a.tsv", COLUMNS) == [("0", '"Open'), ("1", 'closed"')]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no rows"),
        (b"label,text\n", "no rows"),
        (b"label,text\n0,a\n1,b, c\n", "line 3: 3 cells"),
        (b"label,text\n0,a\n1,\n", "line 3: the column 'text' is empty"),
        (b'label,text\n0,"a\n1,b\n', "the quotes"),
        (b"id,class,body\n1,0,a\n", "no header that names label and text"),
        (b"label,text\n0,s\xfc\xdf\n", "line 2.*Save the file as UTF-8"),
    ],
)
def test_an_invalid_table_is_rejected(content, message, tmp_path):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_columns(tmp_path / "a.csv", COLUMNS)


def write_workbook(path, *sheets):
    workbook = openpyxl.Workbook()
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def test_a_workbook_with_a_title_and_blank_rows_is_read_as_text(tmp_path):
    rows = [["My data"], [], ["LABEL", "Text"], *ROWS[:2], [None, None], [1.0, "nan"]]
    assert read_columns(write_workbook(tmp_path / "a.xlsx", rows), COLUMNS) == ROWS


@pytest.mark.parametrize(
    ("sheets", "message"),
    [([ROWS, ROWS], "several sheets"), ([[["a", date(2020, 3, 1)]]], "cell B1"), ([[["a", "#NAME?"]]], "cell B1")],
)
def test_a_workbook_with_several_sheets_dates_or_errors_is_rejected(sheets, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_columns(write_workbook(tmp_path / "a.xlsx", *sheets), COLUMNS)


def test_only_workbooks_require_the_xlsx_extra(tmp_path, monkeypatch):
    workbook_path = write_workbook(tmp_path / "a.xlsx", ROWS)
    csv_path = tmp_path / "a.csv"
    csv_path.write_text(CSV_TEXT, encoding="utf-8")
    # None in `sys.modules` makes a package unavailable to both `import` and `find_spec`.
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    message = r"Reading a\.xlsx needs the 'xlsx' extra: pip install openpyxl"
    with pytest.raises(InputError, match=message):
        read_columns(workbook_path, COLUMNS)
    with pytest.raises(InputError, match=message):
        list(read_lines(workbook_path))
    assert read_columns(csv_path, COLUMNS) == ROWS


def test_decimal_commas_are_parsed_in_a_table_without_a_header(tmp_path):
    (tmp_path / "a.csv").write_text("a;1,5\nb;2,25\n")
    assert read_columns(tmp_path / "a.csv", COLUMNS, converters={"text": parse_number}) == [("a", 1.5), ("b", 2.25)]


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("a.csv", 'id,Text\n1,"One, two; three\nNA"\n2,\n3,007\n'),
        ("a.csv", 'text\n"One, two; three\nNA"\n007\n'),
        ("a.tsv", 'text\tid\n"One, two; three\nNA"\t1\n007\t2\n'),
    ],
)
def test_a_table_is_read_as_a_corpus(file_name, content, tmp_path):
    (tmp_path / file_name).write_text(content)
    assert list(filter(None, read_lines(tmp_path / file_name))) == ["One, two; three", "NA", "007"]


@pytest.mark.parametrize(("content", "column"), [("id\n1\n2\n", "text"), ("title\nOne\nTwo\n", "body")])
def test_a_single_column_is_not_substituted_for_a_missing_column(content, column, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=f"no header that names {column}"):
        list(read_lines(tmp_path / "a.csv", column=column))


def test_a_single_column_of_text_needs_no_header(tmp_path):
    (tmp_path / "a.csv").write_text("null\n007\nsome words\n")
    assert list(filter(None, read_lines(tmp_path / "a.csv"))) == ["null", "007", "some words"]


def test_commas_in_a_single_column_do_not_truncate_cells(tmp_path):
    (tmp_path / "a.csv").write_text("text\none, two\nthree, four\n")
    assert list(filter(None, read_lines(tmp_path / "a.csv"))) == ["one, two", "three, four"]
