"""Reads corpora from files, directories, globs and `datasets` sources as lines with document boundaries."""

import io
import operator
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rce_hf.data.files import decode_lines, find_files, get_inner_suffix, parse_json_lines
from rce_hf.data.formats import FORMAT_BY_SUFFIX, UNSUPPORTED_SUFFIXES, WIKIEXTRACTOR_TAG, FileFormat, detect_format
from rce_hf.data.records import iterate_records
from rce_hf.data.tables import stream_columns
from rce_hf.data.tagged import read_conllu_text
from rce_hf.utils.errors import InputError
from rce_hf.utils.paths import expand_home, expand_path

_DEFAULT_TEXT_COLUMN = "text"
_LINE_BREAK = re.compile(r"\r\n|[\r\n]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_PARQUET_BATCH_SIZE = 1024
_SUPPORTED_FORMATS_HINT = "A corpus is plain text, .jsonl, .csv, .tsv, .xlsx, .parquet or .conllu."


@dataclass(frozen=True)
class HubDataset:
    """A corpus that is loaded with `datasets.load_dataset`.

    Attributes:
        name: The dataset's name on the Hub, or a local directory.
        config: The name of the dataset's configuration, or None for its default.
        split: The split to read.
        column: The column that contains the text. If None, the run's `text_column` applies.
        streaming: Whether to stream the rows instead of downloading the dataset first.
    """

    name: str
    config: str | None = None
    split: str = "train"
    column: str | None = None
    streaming: bool = False


# A path or glob, a `HubDataset`, a DataFrame, or any iterable of texts or of rows, such as a `datasets.Dataset`.
Source = str | os.PathLike[str] | HubDataset | Iterable[Any]


def normalize_sources(corpus: Source | Sequence[Source]) -> list[Source]:
    """Convert a `corpus` argument to a list of sources.

    Args:
        corpus: One source, or a list or tuple of sources.

    Returns:
        The sources, in order.
    """
    return list(corpus) if isinstance(corpus, list | tuple) else [corpus]


def describe_source(source: Source) -> str:
    """Describe a source for reports and model cards.

    Args:
        source: The corpus source.

    Returns:
        A short name without parent directories, which may be private.
    """
    if isinstance(source, str | os.PathLike):
        return expand_path(source).resolve().name
    if isinstance(source, HubDataset):
        path = expand_path(source.name)
        name = path.resolve().name if path.exists() else source.name
        return ", ".join(filter(None, [name, source.config, source.split]))
    dataset_info = getattr(source, "info", None)
    return getattr(dataset_info, "dataset_name", None) or "texts given in Python"


def is_stream(source: Source) -> bool:
    """Check whether a source has an unknown length.

    Args:
        source: The corpus source.

    Returns:
        True if the source may be infinite, or far larger than a run needs.
    """
    if isinstance(source, HubDataset):
        return source.streaming
    if isinstance(source, str | os.PathLike):
        return False
    # A list iterator has a length hint. A generator and a streamed dataset or column do not.
    return operator.length_hint(source, -1) < 0


def read_lines(source: Source, *, encoding: str = "utf-8", column: str = _DEFAULT_TEXT_COLUMN) -> Iterator[str]:
    """Read the text of a source line by line.

    Args:
        source: The corpus source.
        encoding: The encoding of files without a byte-order mark.
        column: The column that contains the text in tables, datasets and JSON Lines.

    Yields:
        Lines without line endings. A blank line ends a document, and one follows each file and each row.
    """
    if isinstance(source, str | os.PathLike):
        for path in find_files(source):
            yield from _read_file(path, encoding, column)
            yield ""
    elif isinstance(source, HubDataset):
        yield from _read_rows(_load_dataset(source), source.column or column, describe_source(source))
    elif isinstance(source, io.TextIOBase):
        file_format, lines = detect_format(source)
        if file_format is not FileFormat.TEXT:
            raise InputError(f"The open file contains {file_format.value}, not plain text. Pass its path instead.")
        yield from _read_rows(lines, column, describe_source(source))
    else:
        yield from _read_rows(iterate_records(source), column, describe_source(source))


def _read_file(path: Path, encoding: str, column: str) -> Iterator[str]:
    suffix = get_inner_suffix(path)
    if suffix in UNSUPPORTED_SUFFIXES:
        raise InputError(f"{path} is a {suffix} file. {_SUPPORTED_FORMATS_HINT}")
    file_format = FORMAT_BY_SUFFIX.get(suffix)
    if file_format is FileFormat.PARQUET:
        return _read_rows(_read_parquet_rows(path), column, str(path))
    if file_format is FileFormat.TABLE:
        rows = stream_columns(path, {column: ()}, encoding, needs_header=column != _DEFAULT_TEXT_COLUMN)
        return _read_rows((text for _, (text,) in rows), column, str(path))
    lines = decode_lines(path, encoding)
    if file_format is None:
        file_format, lines = detect_format(lines)
    if file_format is FileFormat.JSON_LINES:
        return _read_rows((row for _, row in parse_json_lines(lines, path)), column, str(path))
    if suffix == ".json":
        raise InputError(f"{path} is a .json file without one record on each line. {_SUPPORTED_FORMATS_HINT}")
    if file_format is FileFormat.CONLLU:
        return read_conllu_text(lines, path)
    if file_format is FileFormat.WIKIEXTRACTOR:
        return ("" if WIKIEXTRACTOR_TAG.fullmatch(line.strip()) else line for line in lines)
    if file_format is not FileFormat.TEXT:
        raise InputError(f"{path} contains {file_format.value}. {_SUPPORTED_FORMATS_HINT}")
    return lines


def _read_parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    from pyarrow import ArrowInvalid, parquet

    try:
        for batch in parquet.ParquetFile(path).iter_batches(_PARQUET_BATCH_SIZE):
            yield from batch.to_pylist()
    except ArrowInvalid as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from error


def _load_dataset(source: HubDataset) -> Iterable[dict[str, Any]]:
    import datasets

    try:
        name = expand_home(source.name)
        return datasets.load_dataset(name, source.config, split=source.split, streaming=source.streaming)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise InputError(f"The dataset {source.name!r} cannot be loaded: {error}") from error


def _read_rows(rows: Iterable[Any], column: str, source_name: str) -> Iterator[str]:
    """Yield the lines of each row as one document, dropping the blank lines within a row."""
    for row_number, row in enumerate(rows, 1):
        if isinstance(row, Mapping) and column not in row:
            raise InputError(
                f"{source_name}, row {row_number}: no column {column!r}. Select one of {list(row)} with --text_column."
            )
        text = row[column] if isinstance(row, Mapping) else row
        if not isinstance(text, str | None):
            raise InputError(f"{source_name}, row {row_number}: expected text, but found {type(text).__name__}.")
        if text and _SURROGATE.search(text):
            raise InputError(
                f"{source_name}, row {row_number}: the text contains an unpaired surrogate, which is not a "
                "Unicode character. Correct that row."
            )
        yield from filter(str.strip, _LINE_BREAK.split(text or ""))
        yield ""
