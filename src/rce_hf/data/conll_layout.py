"""Infers which columns of a CoNLL file contain the word and the tag, and whether its first row is a header."""

import re
from collections.abc import Mapping, Sequence

from rce_hf.data.entity_tags import has_entity_tags, is_marked_tag
from rce_hf.utils.errors import InputError

# A 1-based column number, a name in the header, or None to infer the column.
ColumnSpec = int | str | None
_Cells = Sequence[str]

# A word column and a tag column.
MIN_COLUMN_COUNT = 2
_WORD_COLUMN_NAMES = {"word", "words", "token", "tokens", "form", "wordform", "text"}
_TAG_COLUMN_NAMES = {
    *("tag", "tags", "label", "labels", "class", "pos", "upos", "xpos", "pos_tag", "pos_tags", "chunk"),
    *("ne", "ner", "ner_tag", "ner_tags", "entity", "bio", "iob"),
}
_PLACEHOLDERS = {"_", "-", "*"}
_UPPERCASE_TAG = re.compile(r"[A-Z][A-Z\d_$+.:*-]*(\|.*)?")
_MIN_TAG_FRACTION = 0.8
# A tag set is much smaller than a vocabulary.
_WORDS_PER_TAG_THRESHOLD = 2


def is_tag_shaped(cell: str) -> bool:
    """Check whether a cell has the form of a tag.

    Args:
        cell: The cell's text.

    Returns:
        True if `cell` resembles `NOUN`, `NOUN|Case=Nom` or `B-person`.
    """
    if _UPPERCASE_TAG.fullmatch(cell):
        return True
    has_marker_prefix = cell[:1].isupper() and cell[1:2] in "-_"
    return has_marker_prefix and is_marked_tag(cell)


def is_tag_column(cells: _Cells) -> bool:
    """Check whether a column contains tags.

    Args:
        cells: The column's cells, one for each row.

    Returns:
        True if the cells are entity tags, or if most distinct values with a letter have the form of a tag.
    """
    # Many tag sets tag a punctuation mark with itself.
    distinct_values = set(filter(_has_letter, cells))
    return has_entity_tags(cells) or sum(map(is_tag_shaped, distinct_values)) > _MIN_TAG_FRACTION * len(distinct_values)


def is_header(rows: Sequence[_Cells]) -> bool:
    """Check whether the first row is a header.

    Args:
        rows: All rows of the file. Repetitions of the first row, as in concatenated files, are ignored.

    Returns:
        True if the first row contains column names rather than a tagged word.
    """
    header = rows[0]
    body = [row for row in rows if row != header]
    has_word_name = any(name.casefold() in _WORD_COLUMN_NAMES for name in header)
    for name, cells in zip(header, zip(*body, strict=True), strict=False):
        if name in cells:
            continue
        if has_word_name and name.casefold() in _TAG_COLUMN_NAMES:
            return True
        if has_entity_tags(cells):
            if not is_marked_tag(name):
                return True
        elif _has_letter(name) and not is_tag_shaped(name) and _has_only_repeated_tags(cells):
            return True
    return False


def find_columns(
    sentences: Sequence[Sequence[_Cells]], header: _Cells, word_column: ColumnSpec, tag_column: ColumnSpec
) -> tuple[int, int]:
    """Find the word column and the tag column. An ambiguous layout raises an `InputError`.

    Args:
        sentences: The rows of each sentence. No sentence is empty, and all rows have the same length.
        header: The column names, or an empty sequence if the file has none.
        word_column: The value of `--word_column`, or None to infer the column.
        tag_column: The value of `--tag_column`, or None to infer the column.

    Returns:
        The 0-based indices of the word column and the tag column.
    """
    all_columns = list(zip(*(row for sentence in sentences for row in sentence), strict=True))
    names = [name.casefold() for name in header] or [""] * len(all_columns)
    word_index = _resolve_column("--word_column", word_column, names)
    tag_index = _resolve_column("--tag_column", tag_column, names)
    content_columns = _select_content_columns(sentences, all_columns)
    if word_index is None:
        candidates = {index: cells for index, cells in content_columns.items() if index != tag_index}
        word_index = _infer_word_column(candidates, names)
    if tag_index is None and word_index is not None:
        candidates = {index: cells for index, cells in content_columns.items() if index != word_index}
        first_column_words = all_columns[0] if word_index == 0 else None
        tag_index = _infer_tag_column(candidates, names, first_column_words)
    if word_index is None or tag_index is None:
        raise InputError(
            f"the word and tag columns are ambiguous in rows such as {list(sentences[0][0])!s:.120}. Pass "
            "--word_column and --tag_column, each a 1-based column number or a name in the header"
        )
    if word_index == tag_index:
        raise InputError(f"--word_column and --tag_column both select column {word_index + 1}")
    return word_index, tag_index


def _has_letter(cell: str) -> bool:
    return any(map(str.isalpha, cell))


def _has_only_repeated_tags(cells: _Cells) -> bool:
    distinct_values = set(filter(_has_letter, cells))
    has_repetitions = len(cells) >= _WORDS_PER_TAG_THRESHOLD * len(distinct_values)
    return bool(distinct_values) and has_repetitions and all(map(is_tag_shaped, distinct_values))


def _resolve_column(flag: str, column: ColumnSpec, names: _Cells) -> int | None:
    """Convert the column number or name that was passed to `flag` to a 0-based index."""
    if column is None:
        return None
    name = str(column).casefold()
    if name.isdecimal() and 1 <= int(name) <= len(names):
        return int(name) - 1
    if name and name in names:
        return names.index(name)
    choices = ", ".join([f"1 to {len(names)}", *filter(None, names)])
    raise InputError(f"{flag} {column} selects no column. The choices are {choices}")


def _select_content_columns(sentences: Sequence[Sequence[_Cells]], columns: Sequence[_Cells]) -> dict[int, _Cells]:
    """Map indices to columns, without leading identifier columns and columns that contain only placeholders."""
    first_index = 0
    while len(columns) - first_index > MIN_COLUMN_COUNT and _is_identifier_column(sentences, first_index):
        first_index += 1
    return {
        index: cells
        for index, cells in enumerate(columns)
        if index >= first_index and not _PLACEHOLDERS.issuperset(cells)
    }


def _is_identifier_column(sentences: Sequence[Sequence[_Cells]], index: int) -> bool:
    """Whether the column contains token numbers or offsets, or one sentence or document id for each sentence."""
    cells_by_sentence = [[row[index] for row in sentence] for sentence in sentences]
    if not any(_has_letter(cell) for cells in cells_by_sentence for cell in cells):
        return True
    return max(map(len, sentences)) > 1 and all(len(set(cells)) == 1 for cells in cells_by_sentence)


def _infer_word_column(columns: Mapping[int, _Cells], names: _Cells) -> int | None:
    """Return the index of the word column among `columns`, or None if it is ambiguous."""
    named_indices = [index for index in columns if names[index] in _WORD_COLUMN_NAMES]
    if len(named_indices) == 1:
        return named_indices[0]
    if not columns:
        return None
    first_index = min(columns)
    distinct_counts = {index: len(set(cells)) for index, cells in columns.items()}
    text_indices = [index for index, cells in columns.items() if not is_tag_column(cells)]
    if text_indices and first_index not in text_indices:
        # Either the tag is first, or the words are in upper case.
        word_index = text_indices[0]
        has_enough_distinct_words = distinct_counts[word_index] >= distinct_counts[first_index]
        is_tag_first = has_entity_tags(columns[first_index]) or has_enough_distinct_words
        return word_index if len(text_indices) == 1 and is_tag_first else None
    last_index = max(columns)
    last_column_resembles_words = distinct_counts[last_index] > _WORDS_PER_TAG_THRESHOLD * distinct_counts[first_index]
    if last_column_resembles_words and not has_entity_tags(columns[last_index]):
        return None
    return first_index if any(map(_has_letter, columns[first_index])) else None


def _infer_tag_column(columns: Mapping[int, _Cells], names: _Cells, first_column_words: _Cells | None) -> int | None:
    """Return the index of the tag column among `columns`, or None if it is ambiguous.

    `first_column_words` is the word column if that is the file's first column. By convention, the tag is then last.
    """
    if len(columns) <= 1:
        return next(iter(columns), None)
    last_index = max(columns)
    tag_indices = [
        index for index, cells in columns.items() if names[index] in _TAG_COLUMN_NAMES or is_tag_column(cells)
    ]
    entity_indices = [index for index, cells in columns.items() if has_entity_tags(cells)]
    if first_column_words is not None:
        has_few_distinct_values = _WORDS_PER_TAG_THRESHOLD * len(set(columns[last_index])) <= len(
            set(first_column_words)
        )
        if last_index in tag_indices or not tag_indices:
            return last_index
        if not any(names):
            return last_index if has_few_distinct_values and not entity_indices else None
    if len(tag_indices) == 1:
        return tag_indices[0]
    return last_index if entity_indices == [last_index] else None
