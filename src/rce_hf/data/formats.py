"""Identifies the format of a corpus file, by its suffix or else by its first lines."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from enum import Enum

from rce_hf.data.conll_layout import is_tag_column
from rce_hf.data.entity_tags import has_entity_tags
from rce_hf.data.files import BYTE_ORDER_MARK


class FileFormat(Enum):
    """A file format. Each value is the format's description in error messages."""

    TEXT = "plain text"
    WIKIEXTRACTOR = "WikiExtractor output"
    JSON_LINES = "JSON Lines"
    CONLLU = "CoNLL-U"
    TABLE = "a table"
    PARQUET = "Parquet"
    JSON = "a JSON document"
    MARKUP = "HTML or XML markup"
    CONLL = "CoNLL columns"


FORMAT_BY_SUFFIX = {
    **dict.fromkeys([".jsonl", ".ndjson", ".jl", ".jsonlines", ".ldjson"], FileFormat.JSON_LINES),
    ".conllu": FileFormat.CONLLU,
    **dict.fromkeys([".csv", ".tsv", ".tab", ".xlsx"], FileFormat.TABLE),
    **dict.fromkeys([".parquet", ".pq"], FileFormat.PARQUET),
}
UNSUPPORTED_SUFFIXES = {
    *(".conll", ".conllup", ".conllx", ".cupt", ".iob", ".iob1", ".iob2", ".bio", ".bioes", ".iobes", ".bilou"),
    *(".bmes", ".vert", ".vrt"),
    *(".html", ".htm", ".xhtml", ".mhtml", ".xml", ".sgm", ".sgml", ".tei", ".tmx", ".xlf", ".xliff", ".rss"),
    *(".warc", ".wet", ".srt", ".vtt", ".ipynb", ".json5", ".yaml", ".yml"),
    *(".doc", ".docx", ".epub", ".odt", ".pdf", ".pptx", ".rtf"),
    *(".arrow", ".avro", ".feather", ".ods", ".orc", ".pickle", ".pkl", ".sqlite", ".xls", ".xlsb", ".xlsm"),
    *(".7z", ".rar", ".tar", ".tgz", ".zip"),
}

CONLLU_TOKEN_LINE = re.compile(r"\d+([-.]\d+)?(\t[^\t]*){9}")
WIKIEXTRACTOR_TAG = re.compile(r'<doc id="[^"]*"[^>]* title=".*">|</doc>')
_MARKUP_DECLARATION = re.compile(r"<\?xml\s|<!doctype\s+\w+[^>]*(>\s*(<|$)|$)|<html(\s[^>]*)?>\s*(<|$)", re.IGNORECASE)
_ATTRIBUTE_PATTERN = r"""\s+[\w:.-]+\s*=\s*(?:"[^"]*"|'[^']*'|[^\s"'>]+)"""
_START_TAG = re.compile(rf"<(?P<name>[A-Za-z][\w:.-]*)(?P<attributes>(?:{_ATTRIBUTE_PATTERN})*)\s*/?>")
_SAMPLE_LINE_COUNT = 500
_SAMPLE_CHARACTER_COUNT = 1 << 18
_MAX_CONLL_LINE_LENGTH = 1000
_MIN_CONLL_ROW_COUNT = 8
_MIN_CONLL_ROW_FRACTION = 0.9


def detect_format(lines: Iterable[str]) -> tuple[FileFormat, Iterator[str]]:
    """Detect a file's format from its first lines.

    Args:
        lines: The file's lines. They are iterated only once, because they may come from a pipe.

    Returns:
        The format, and an iterator over all lines, including those that the detection consumed.
    """
    remaining_lines = iter(lines)
    consumed_lines: list[str] = []
    sample: list[str] = []
    character_count = 0
    for line in itertools.islice(remaining_lines, _SAMPLE_LINE_COUNT):
        consumed_lines.append(line)
        stripped_line = line.lstrip(BYTE_ORDER_MARK).strip()
        if sample or stripped_line:
            sample.append(stripped_line)
        character_count += len(line)
        # No structured format has a single word as its first line.
        starts_with_single_word = len(sample) == 1 and sample[0].isalpha()
        if character_count > _SAMPLE_CHARACTER_COUNT or starts_with_single_word:
            break
    return _classify_sample(sample), itertools.chain(consumed_lines, remaining_lines)


def _classify_sample(sample: list[str]) -> FileFormat:
    lines = list(filter(None, sample))
    if not lines:
        return FileFormat.TEXT
    if sum(map(_is_json_record, lines)) > len(lines) / 2:
        return FileFormat.JSON_LINES
    if _is_json_document(lines):
        return FileFormat.JSON
    if WIKIEXTRACTOR_TAG.fullmatch(lines[0]):
        return FileFormat.WIKIEXTRACTOR
    if _is_markup(lines):
        return FileFormat.MARKUP
    token_lines = [line for line in sample if not line.startswith(("#", "-DOCSTART-"))]
    if any(token_lines) and all(map(CONLLU_TOKEN_LINE.fullmatch, filter(None, token_lines))):
        return FileFormat.CONLLU
    return FileFormat.CONLL if _is_conll(token_lines) else FileFormat.TEXT


def _is_json_record(line: str) -> bool:
    # A quoted line without an escape sequence is more probably dialogue than a JSON string.
    is_escaped_string = line[0] == '"' and "\\" in line
    if line[0] not in "{[" and not is_escaped_string:
        return False
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return '"' in line


def _is_json_document(lines: list[str]) -> bool:
    """Whether the sample starts with a JSON value that spans several lines, or that continues past the sample."""
    if lines[0][0] not in "{[":
        return False
    text = "\n".join(lines)
    try:
        _, end_index = json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError as error:
        return error.pos == len(text) and '"' in text
    except RecursionError:
        return False
    return end_index > len(lines[0]) and '"' in text[:end_index]


def _is_markup(lines: list[str]) -> bool:
    if _MARKUP_DECLARATION.match(lines[0]):
        return True
    if lines[0][0] != "<":
        return False
    # A start tag alone on the first line is a root element, unless it is a marker such as <unk>.
    start_tag = _START_TAG.fullmatch(lines[0])
    if start_tag:
        end_tag = f"</{start_tag['name']}>"
        if start_tag["attributes"] or any(end_tag in line for line in lines):
            return True
    element_line_count = sum(line[0] == "<" and line[-1] == ">" and "</" in line for line in lines)
    return element_line_count > len(lines) / 2


def _is_conll(lines: list[str]) -> bool:
    """Whether nearly all lines have the same column count, with at least one tag column and one other column."""
    # Splitting a very long line would take many times its size in memory.
    split_lines = [line.split() for line in lines if 0 < len(line) <= _MAX_CONLL_LINE_LENGTH]
    if not split_lines:
        return False
    column_count = Counter(map(len, split_lines)).most_common(1)[0][0]
    rows = [cells for cells in split_lines if len(cells) == column_count]
    nonblank_line_count = sum(map(bool, lines))
    if len(rows) < _MIN_CONLL_ROW_FRACTION * nonblank_line_count:
        return False
    columns = list(zip(*rows, strict=True))
    tag_columns = [cells for cells in columns if len(set(cells)) > 1 and is_tag_column(cells)]
    if not 0 < len(tag_columns) < column_count:
        return False
    if any(map(has_entity_tags, tag_columns)):
        return True
    has_sentence_breaks = "" in lines[:-1]
    has_repeated_tags = any(len(set(cells)) <= len(cells) / 2 for cells in tag_columns)
    return len(rows) >= _MIN_CONLL_ROW_COUNT and has_sentence_breaks and has_repeated_tags
