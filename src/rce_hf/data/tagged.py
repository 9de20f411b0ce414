"""Reads tagged sentences from CoNLL-U, from CoNLL files with any column layout, and from in-memory data."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from conllu.exceptions import ParseException
from conllu.models import Token as ConlluToken
from conllu.parser import DEFAULT_FIELDS, parse_line

from rce_hf.data.conll_layout import MIN_COLUMN_COUNT, ColumnSpec, find_columns, is_header, is_tag_shaped
from rce_hf.data.entity_tags import has_entity_tags, is_marked_tag
from rce_hf.data.files import BYTE_ORDER_MARK, decode_lines, get_inner_suffix, get_loadable_file
from rce_hf.data.formats import CONLLU_TOKEN_LINE, FileFormat, detect_format
from rce_hf.data.records import iterate_records, select_columns
from rce_hf.model.rce_alphabet import normalize_word
from rce_hf.utils.errors import InputError

# The (word, tag) pairs of a sentence.
TaggedSentence = list[tuple[str, str]]
# The (line number, line) pairs of a sentence, including its comments.
_Block = list[tuple[int, str]]
# The cells of a line.
_Row = list[str]

_ALL_FEATURES = "all"
_METADATA_COMMENT = re.compile(r"#\s*[\w .]+\s=\s|#\s*new(doc|par)\b")
_NEW_DOCUMENT_COMMENT = re.compile(r"#\s*newdoc\b")
_COLUMN_DECLARATION = re.compile(r"#\s*global\.columns\s*=(.*)")
# The id of a multiword token or an empty node.
_NON_WORD_ID = re.compile(r"\d+[-.]\d+")


class _Token(NamedTuple):
    word: str
    tag: str
    features: Mapping[str, str] = {}


def read_tagged_sentences(
    data: Any,
    encoding: str,
    features: Sequence[str] = (),
    *,
    require_features: bool = False,
    word_column: ColumnSpec = None,
    tag_column: ColumnSpec = None,
) -> list[TaggedSentence]:
    """Read sentences with one tag for each word.

    Args:
        data: The path of a CoNLL-U or CoNLL file, or an iterable of sentences of (word, tag) pairs.
        encoding: The file's encoding, unless it has a byte-order mark.
        features: The CoNLL-U features to append to the part of speech, as in `NOUN|Case=Nom`, or `["all"]`.
        require_features: Whether a feature that no word has is an error.
        word_column: The file's word column, as a 1-based number or a name in the header. By default it is inferred.
        tag_column: The file's tag column, in the same form.

    Returns:
        The (word, tag) pairs of each non-empty sentence.
    """
    if isinstance(data, str | os.PathLike):
        source_name = os.fspath(data)
        sentences = _read_file(get_loadable_file(data), encoding, word_column, tag_column)
    else:
        source_name = "the data"
        sentences = list(map(_convert_sentence, iterate_records(data)))
    sentences = list(filter(None, sentences))
    if not sentences:
        raise InputError(f"There are no tagged words in {source_name}.")
    available_features = sorted({name for sentence in sentences for token in sentence for name in token.features})
    if list(features) == [_ALL_FEATURES] and available_features:
        features = available_features
    if require_features:
        _check_features(features, available_features, source_name)
    return [[(token.word, _format_tag(token, features)) for token in sentence] for sentence in sentences]


def _check_features(features: Sequence[str], available_features: Sequence[str], source_name: str) -> None:
    unknown_features = [name for name in features if name not in available_features]
    if not unknown_features:
        return
    if available_features:
        remedy = f"Pass {_ALL_FEATURES} alone, or any of {', '.join(available_features)}"
    else:
        remedy = "It has no CoNLL-U features, so omit --features"
    raise InputError(f"--features {unknown_features[0]} matches no feature in {source_name}. {remedy}.")


def _format_tag(token: _Token, features: Sequence[str]) -> str:
    assignments = [f"{name}={token.features[name]}" for name in features if name in token.features]
    return "|".join([token.tag, *assignments])


def _convert_sentence(sentence: object) -> list[_Token]:
    try:
        pairs = select_columns(sentence, {"word": ("token", "form"), "tag": ("label",)})
        return [_Token(normalize_word(word), str(tag)) for word, tag in pairs]
    except InputError as error:
        raise InputError(f"A tagged sentence is a list of (word, tag) pairs, but got {sentence!r:.80}.") from error


def _read_file(path: Path, encoding: str, word_column: ColumnSpec, tag_column: ColumnSpec) -> list[list[_Token]]:
    file_format, lines = detect_format(decode_lines(path, encoding))
    if file_format in (FileFormat.JSON, FileFormat.JSON_LINES):
        raise InputError(f"{path} contains {file_format.value}. Tagged sentences must be CoNLL-U or CoNLL.")
    blocks = list(_split_blocks(lines))
    all_lines = [line for block in blocks for _, line in block]
    header = _find_declared_columns(all_lines)
    first_line = next((line for line in all_lines if not line.startswith("#")), "")
    is_conllu = get_inner_suffix(path) == ".conllu" or CONLLU_TOKEN_LINE.fullmatch(first_line)
    if is_conllu and header in ([], list(DEFAULT_FIELDS)):
        if word_column is None and tag_column is None:
            return [list(_parse_conllu_words(path, block)) for block in blocks]
        header = list(DEFAULT_FIELDS)
        tag_column = "upos" if tag_column is None else tag_column
    return _parse_conll(path, blocks, header, word_column, tag_column)


def _split_blocks(lines: Iterable[str]) -> Iterator[_Block]:
    """Normalize the lines and group them at blank lines. The last block may be empty."""
    block: _Block = []
    for line_number, raw_line in enumerate(lines, 1):
        line = normalize_word(raw_line.lstrip(BYTE_ORDER_MARK).strip())
        if line:
            block.append((line_number, line))
        elif block:
            yield block
            block = []
    yield block


def _find_declared_columns(lines: Iterable[str]) -> _Row:
    """Return the lowercase names in the `# global.columns` comment of CoNLL-U Plus, or an empty list."""
    for line in lines:
        if declaration := _COLUMN_DECLARATION.match(line):
            return declaration[1].lower().split()
    return []


def _parse_conll(
    path: Path, blocks: list[_Block], header: _Row, word_column: ColumnSpec, tag_column: ColumnSpec
) -> list[list[_Token]]:
    blocks = [[(line_number, line) for line_number, line in block if "-DOCSTART-" not in line] for block in blocks]
    # A leading line that starts with "#" is a comment or a word such as a hashtag. The layout is inferred without them.
    bodies = [list(itertools.dropwhile(lambda entry: entry[1].startswith("#"), block)) for block in blocks]
    sentences = _split_rows(path, bodies, len(header))
    rows = [row for sentence in sentences for row in sentence]
    if not rows:
        return []
    if not header and is_header(rows):
        header = rows[0]
    sentences = [_select_word_rows(sentence, header) for sentence in sentences]
    if not any(sentences):
        return []
    try:
        word_index, tag_index = find_columns(list(filter(None, sentences)), header, word_column, tag_column)
    except InputError as error:
        raise InputError(f"{path}: {error}.") from error
    # A line that starts with "#" can be a word only if the word column is first.
    if word_index == 0:
        sentences = _restore_hashtag_rows(sentences, blocks, tag_index, column_count=len(rows[0]))
    return [[_Token(row[word_index], row[tag_index]) for row in sentence] for sentence in sentences]


def _split_rows(path: Path, blocks: list[_Block], column_count: int) -> list[list[_Row]]:
    """Split each line of each block into `column_count` cells. If `column_count` is 0, the first line sets it."""
    sentences = []
    for block in blocks:
        rows = []
        for line_number, line in block:
            if _METADATA_COMMENT.match(line):
                continue
            cells = _split_cells(line)
            column_count = column_count or max(len(cells), MIN_COLUMN_COUNT)
            if len(cells) != column_count:
                raise InputError(f"{path}, line {line_number}: {len(cells)} columns instead of {column_count}.")
            rows.append(cells)
        sentences.append(rows)
    return sentences


def _split_cells(line: str) -> _Row:
    """Split `line` at tabs if it has any, and otherwise at whitespace."""
    if "\t" in line:
        return [" ".join(cell.split()) for cell in line.split("\t")]
    return line.split()


def _select_word_rows(rows: list[_Row], header: _Row) -> list[_Row]:
    """Drop header rows and, if the first column is `id`, multiword tokens and empty nodes."""
    has_conllu_ids = header[:1] == ["id"]
    return [row for row in rows if row != header and not (has_conllu_ids and _NON_WORD_ID.fullmatch(row[0]))]


def _restore_hashtag_rows(
    sentences: list[list[_Row]], blocks: list[_Block], tag_index: int, column_count: int
) -> list[list[_Row]]:
    """Prepend to each sentence the leading "#" lines of its block that have `column_count` cells and a valid tag."""
    tags = [row[tag_index] for sentence in sentences for row in sentence]
    known_tags = set(tags)
    is_valid_tag = is_marked_tag if has_entity_tags(tags) else is_tag_shaped

    def is_word_row(row: _Row) -> bool:
        return len(row) == column_count and (row[tag_index] in known_tags or is_valid_tag(row[tag_index]))

    restored_sentences = []
    for block, sentence in zip(blocks, sentences, strict=True):
        leading_lines = itertools.takewhile(lambda line: line.startswith("#"), (line for _, line in block))
        leading_rows = [_split_cells(line) for line in leading_lines if not _METADATA_COMMENT.match(line)]
        restored_sentences.append([*filter(is_word_row, leading_rows), *sentence])
    return restored_sentences


def read_conllu_text(lines: Iterable[str], path: Path) -> Iterator[str]:
    """Reconstruct the original text of a CoNLL-U file.

    Args:
        lines: The file's decoded lines.
        path: The file's path, for error messages.

    Yields:
        One line for each sentence, and a blank line before each `# newdoc`.
    """
    for block in _split_blocks(lines):
        if any(_NEW_DOCUMENT_COMMENT.match(line) for _, line in block):
            yield ""
        text_parts = []
        for token in _parse_surface_tokens(path, block):
            annotations = token["misc"] or {}
            separator = "" if annotations.get("SpaceAfter") == "No" else " "
            text_parts.append(token["form"] + separator)
        if text_parts:
            yield "".join(text_parts).strip()


def _parse_surface_tokens(path: Path, block: _Block) -> Iterator[ConlluToken]:
    """Yield the tokens of the original text: multiword tokens replace their words, and empty nodes are skipped."""
    last_covered_id = 0
    for line_number, token in _parse_conllu_tokens(path, block):
        if token["id"] is None:
            raise InputError(f"{path}, line {line_number}: not CoNLL-U (the token has no id).")
        # The parser represents a multiword token's id as (1, "-", 2), and an empty node's as (1, ".", 1).
        if isinstance(token["id"], tuple):
            first_id, id_separator, last_id = token["id"]
            if id_separator != "-":
                continue
        else:
            first_id = token["id"]
            last_id = token["id"]
        if first_id > last_covered_id:
            yield token
            last_covered_id = last_id


def _parse_conllu_words(path: Path, block: _Block) -> Iterator[_Token]:
    """Yield the syntactic words, without multiword tokens and empty nodes."""
    for line_number, token in _parse_conllu_tokens(path, block):
        if isinstance(token["id"], int):
            if token["upos"] == "_":
                raise InputError(f"{path}, line {line_number}: the word has no part of speech.")
            yield _Token(token["form"], token["upos"], token["feats"] or {})


def _parse_conllu_tokens(path: Path, block: _Block) -> Iterator[tuple[int, ConlluToken]]:
    """Yield the line number and the parsed token of each line that is not a comment."""
    for line_number, line in block:
        if line.startswith("#"):
            continue
        try:
            if line.count("\t") != len(DEFAULT_FIELDS) - 1:
                raise ParseException(f"expected {len(DEFAULT_FIELDS)} tab-separated columns")
            cells = [cell or "_" for cell in _split_cells(line)]
            token = parse_line("\t".join(cells), DEFAULT_FIELDS)
        except ParseException as error:
            raise InputError(f"{path}, line {line_number}: not CoNLL-U ({error}).") from error
        yield line_number, token
