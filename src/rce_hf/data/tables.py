"""Reads CSV, TSV and xlsx tables, detecting the delimiter, the quoting and an optional header."""

import csv
import importlib.util
import itertools
import math
import os
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from rce_hf.data.files import BYTE_ORDER_MARK, MAX_LINE_CHARACTERS, decode_lines, get_inner_suffix, get_loadable_file
from rce_hf.model.rce_alphabet import normalize_word
from rce_hf.utils.errors import InputError
from rce_hf.utils.extras import require_extra

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

# In order of preference: a file with semicolons may have a decimal comma in every row.
_DELIMITERS = "\t;,"
_QUOTED_CELL = re.compile('"(?:[^"]|"")*"')
_SAMPLE_LINE_COUNT = 1000
# Title rows may precede the header.
_HEADER_SEARCH_ROW_COUNT = 10
_BOOLEAN_LABELS = {"true": 1, "false": 0}
# The values of openpyxl's `data_type`.
_DATE_CELL_TYPE = "d"
_ERROR_CELL_TYPE = "e"

# Maps each column's name to its aliases.
ColumnAliases = Mapping[str, Sequence[str]]
# A 1-based line number and the cells of a row.
_NumberedRow = tuple[int, list[str]]


class _Layout(NamedTuple):
    """The index of the first data row, the indices of the requested columns, and the table's total column count."""

    first_data_index: int
    column_indices: list[int]
    column_count: int


def _load_csv_parser() -> ModuleType:
    """Load a private instance of the `_csv` module, so that raising its field size limit affects no other code."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    # A cell may contain a document of book length.
    parser.field_size_limit(MAX_LINE_CHARACTERS)
    return parser


_CSV_PARSER = _load_csv_parser()


def parse_number(cell: str) -> float:
    """Parse a cell as a finite number.

    Args:
        cell: A number with a decimal point or a decimal comma.

    Returns:
        The number's value.
    """
    try:
        value = float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"{cell[:40]!r} is not a finite number")
    return value


def parse_binary_label(cell: str) -> int:
    """Parse a cell as a binary label.

    Args:
        cell: A number that equals 0 or 1, or `true` or `false` in any letter case.

    Returns:
        0 or 1.
    """
    if cell.lower() in _BOOLEAN_LABELS:
        return _BOOLEAN_LABELS[cell.lower()]
    value = parse_number(cell)
    if value not in (0, 1):
        raise InputError(f"{cell[:40]!r} is neither 0 nor 1")
    return int(value)


def normalize_cell(cell: str) -> str:
    """Normalize the whitespace and the Unicode form of a cell.

    Args:
        cell: The cell's text.

    Returns:
        The text after `normalize_word`, stripped and with each run of whitespace replaced by one space.
    """
    return normalize_word(" ".join(cell.split()))


def read_columns(
    path: str | os.PathLike[str],
    columns: ColumnAliases,
    encoding: str | None = None,
    converters: Mapping[str, Callable[[str], Any]] | None = None,
    needs_header: bool = False,
) -> list[tuple[Any, ...]]:
    """Load columns of a table into memory. An empty cell in them, or a table without rows, is an error.

    Args:
        path: A CSV, TSV or xlsx file.
        columns: Maps each column's name to its aliases. A file without a header must have exactly these, in order.
        encoding: The encoding of a text file, as for `decode_lines`.
        converters: Maps a column's name to a function that parses its cells. The other columns remain strings.
        needs_header: Whether to reject a file without a header.

    Returns:
        Each row's normalized and converted cells, in the order of `columns`.
    """
    converters = converters or {}
    column_names = list(columns)
    column_converters = [converters.get(name, str) for name in column_names]
    rows = []
    for line_number, raw_cells in stream_columns(get_loadable_file(path), columns, encoding, needs_header):
        cells = list(map(normalize_cell, raw_cells))
        if not all(cells):
            empty_column_name = column_names[cells.index("")]
            raise InputError(f"{path}, line {line_number}: the column {empty_column_name!r} is empty.")
        try:
            rows.append(tuple(convert(cell) for convert, cell in zip(column_converters, cells, strict=True)))
        except InputError as error:
            raise InputError(f"{path}, line {line_number}: {error}. The columns are {', '.join(columns)}.") from error
    if not rows:
        raise InputError(f"{path} has no rows.")
    return rows


def stream_columns(
    path: Path, columns: ColumnAliases, encoding: str | None, needs_header: bool = False
) -> Iterator[_NumberedRow]:
    """Read columns of a table row by row, skipping blank rows.

    Args:
        path: A CSV, TSV or xlsx file.
        columns: Maps each column's name to its aliases. A file without a header must have exactly these, in order.
        encoding: The encoding of a text file, as for `decode_lines`.
        needs_header: Whether to reject a file without a header.

    Yields:
        Each row's line number and its unnormalized cells, in the order of `columns`. A missing cell is empty.
    """
    is_workbook = get_inner_suffix(path) == ".xlsx"
    all_rows = _read_workbook_rows(path) if is_workbook else _read_delimited_rows(path, columns, encoding)
    rows = _skip_blank_rows(all_rows)
    first_rows = list(itertools.islice(rows, _HEADER_SEARCH_ROW_COUNT))
    layout = _find_header_layout(first_rows, columns)
    has_header = layout is not None
    missing_header_message = f"no header that names {' and '.join(columns)}"
    if layout is None:
        # Without the check for numbers, a single column of ids would be accepted as text without a header.
        if first_rows and (needs_header or _is_single_numeric_column(first_rows[1:])):
            _, first_cells = first_rows[0]
            raise InputError(f"{path} has {missing_header_message}. It starts with {first_cells!s:.80}.")
        layout = _Layout(first_data_index=0, column_indices=list(range(len(columns))), column_count=len(columns))
    first_data_index, column_indices, column_count = layout
    for line_number, cells in itertools.chain(first_rows[first_data_index:], rows):
        if any(map(str.strip, cells[column_count:])):
            if has_header:
                problem = f"{len(cells)} cells instead of {column_count}. Quote cells that contain the delimiter"
            else:
                problem = f"{len(cells)} columns, and {missing_header_message}"
            raise InputError(f"{path}, line {line_number}: {problem}.")
        yield line_number, [cells[index] if index < len(cells) else "" for index in column_indices]


def _is_single_numeric_column(rows: list[_NumberedRow]) -> bool:
    """Whether `rows` is not empty, and every row is one cell without letters."""
    return bool(rows) and all(len(cells) == 1 and not any(map(str.isalpha, cells[0])) for _, cells in rows)


def _skip_blank_rows(rows: Iterable[_NumberedRow]) -> Iterator[_NumberedRow]:
    return ((line_number, cells) for line_number, cells in rows if any(map(str.strip, cells)))


def _find_header_layout(rows: list[_NumberedRow], columns: ColumnAliases) -> _Layout | None:
    """Return the layout that the first row with the names of all `columns` defines, or None if there is no header."""
    for row_index, (_, cells) in enumerate(rows[:_HEADER_SEARCH_ROW_COUNT]):
        header_names = [normalize_cell(cell).casefold() for cell in cells]
        matches = [_find_column_index(header_names, (name, *aliases)) for name, aliases in columns.items()]
        column_indices = [index for index in matches if index is not None]
        if len(column_indices) == len(columns):
            return _Layout(first_data_index=row_index + 1, column_indices=column_indices, column_count=len(cells))
    return None


def _find_column_index(header_names: list[str], accepted_names: Iterable[str]) -> int | None:
    for name in map(str.casefold, accepted_names):
        if name in header_names:
            return header_names.index(name)
    return None


def _read_delimited_rows(path: Path, columns: ColumnAliases, encoding: str | None) -> Iterator[_NumberedRow]:
    sample = list(itertools.islice(_read_csv_lines(path, encoding), _SAMPLE_LINE_COUNT))
    reader = None
    try:
        delimiter = max(_DELIMITERS, key=lambda candidate: _score_delimiter(candidate, sample, columns))
        dialect = _detect_dialect(_read_csv_lines(path, encoding), delimiter)
        reader = _CSV_PARSER.reader(_read_csv_lines(path, encoding), strict=True, **dialect)
        for cells in reader:
            yield reader.line_num, cells
    except _CSV_PARSER.Error as error:
        line_number = reader.line_num if reader else 1
        raise InputError(f"{path}, line {line_number}: the quotes up to this line are unbalanced ({error}).") from error


def _read_csv_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Read lines with a line ending, which the CSV parser needs to preserve line breaks in quoted cells."""
    return (line.lstrip(BYTE_ORDER_MARK).rstrip(" ") + "\n" for line in decode_lines(path, encoding))


def _score_delimiter(delimiter: str, sample: list[str], columns: ColumnAliases) -> tuple[bool, int, int]:
    """Return a sort key: whether a header is found, and the row counts of the expected and the most frequent width."""
    reader = _CSV_PARSER.reader(sample, **_detect_dialect(sample, delimiter))
    rows = list(_skip_blank_rows(enumerate(reader, 1)))
    layout = _find_header_layout(rows, columns)
    row_count_by_width = Counter(len(cells) for _, cells in rows)
    # With the wrong delimiter every row has one cell, so a width of 1 counts only if a header confirms it.
    if layout is not None:
        expected_width_count = row_count_by_width[layout.column_count]
    elif len(columns) > 1:
        expected_width_count = row_count_by_width[len(columns)]
    else:
        expected_width_count = 0
    most_frequent_width_count = max((count for width, count in row_count_by_width.items() if width > 1), default=0)
    return layout is not None, expected_width_count, most_frequent_width_count


def _detect_dialect(lines: Iterable[str], delimiter: str) -> dict[str, str | int]:
    """Return the keyword arguments for `csv.reader`."""
    has_literal_quotes = delimiter == "\t" and _has_literal_quotes(lines)
    return {
        "delimiter": delimiter,
        "skipinitialspace": True,
        "quoting": csv.QUOTE_NONE if has_literal_quotes else csv.QUOTE_MINIMAL,
    }


def _has_literal_quotes(lines: Iterable[str]) -> bool:
    """Whether the quotes in tab-separated lines are part of the text. A spreadsheet's quotes enclose entire cells."""
    tab_counts = set()
    has_partially_quoted_cell = False
    for line in filter(str.strip, lines):
        tab_counts.add(line.count("\t"))
        cells = line.rstrip().split("\t")
        if any(cell[:1] == '"' and not _QUOTED_CELL.fullmatch(cell) for cell in cells):
            has_partially_quoted_cell = True
    # Without a tab, the tab counts do not show whether a quoted cell spans several lines.
    has_one_row_per_line = len(tab_counts) == 1 and tab_counts != {0}
    return has_partially_quoted_cell and has_one_row_per_line


def _read_workbook_rows(path: Path) -> Iterator[_NumberedRow]:
    require_extra("xlsx", f"Reading {path.name}")
    import openpyxl

    try:
        with path.open("rb") as file:
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            data_sheets = [sheet for sheet in sheets if _has_data(path, sheet)]
            if len(data_sheets) > 1:
                titles = " and ".join(repr(sheet.title) for sheet in data_sheets[:2])
                raise InputError(
                    f"{path} has data on several sheets, such as {titles}. Save the sheet to read as a separate file."
                )
            for sheet in data_sheets:
                yield from _read_sheet_rows(path, sheet)
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise InputError(f"{path} cannot be read as a workbook: {error}") from error


def _has_data(path: Path, sheet: "ReadOnlyWorksheet") -> bool:
    rows = _skip_blank_rows(_read_sheet_rows(path, sheet))
    return next(rows, None) is not None


def _read_sheet_rows(path: Path, sheet: "ReadOnlyWorksheet") -> Iterator[_NumberedRow]:
    # Some programs record incorrect dimensions, which would truncate the sheet.
    sheet.reset_dimensions()
    for row_number, row in enumerate(sheet.iter_rows(), 1):
        yield row_number, [_format_cell(path, cell) for cell in row]


def _format_cell(path: Path, cell: "ReadOnlyCell") -> str:
    if cell.data_type in (_DATE_CELL_TYPE, _ERROR_CELL_TYPE):
        raise InputError(
            f"{path}, cell {cell.coordinate}: the spreadsheet converted the value to {cell.value}, a date or an error. "
            "Format the column as text, and enter the value again."
        )
    if isinstance(cell.value, float) and cell.value.is_integer():
        return str(int(cell.value))
    return "" if cell.value is None else str(cell.value)
