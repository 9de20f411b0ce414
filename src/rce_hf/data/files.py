"""Resolves paths, and decompresses and decodes files into lines of text for all readers."""

import glob
import io
import json
import lzma
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import fsspec
import webencodings
from fsspec.utils import infer_compression

from rce_hf.utils.errors import InputError
from rce_hf.utils.paths import expand_path

BYTE_ORDER_MARK = "\ufeff"
# A line, and a file of labelled data, take several times their size in memory.
MAX_LINE_CHARACTERS = 250_000_000
_MAX_LOADED_BYTES = 500_000_000
_CHUNK_BYTES = 1 << 20
_COMPRESSION_SUFFIXES = {".7z", ".br", ".bz2", ".gz", ".lz4", ".lzma", ".xz", ".zip", ".zst", ".zstd"}
_SYSTEM_FILE_NAMES = {"Thumbs.db", "desktop.ini"}
# Old corpora contain isolated null bytes. A larger fraction indicates binary data, or UTF-16 in the wrong decoder.
_MAX_NULL_FRACTION = 0.01
_READ_ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error)


def get_loadable_file(name: str | os.PathLike[str]) -> Path:
    """Check that a file exists and that its decompressed content is small enough to load into memory.

    Args:
        name: The file's path, which may start with `~`.

    Returns:
        The expanded path.
    """
    path = expand_path(name)
    if not path.is_file():
        raise InputError(f"No file found at {os.fspath(name)!r}.")
    # Read errors are left to the reader, which reports the line number.
    with suppress(*_READ_ERRORS), open_bytes(path) as file:
        file.seek(_MAX_LOADED_BYTES)
        if file.read(1):
            raise InputError(
                f"{path} exceeds the limit of {_MAX_LOADED_BYTES / 1e6:g} MB for data that is loaded into memory. "
                "Use a subset of it."
            )
    return path


def find_files(pattern: str | os.PathLike[str]) -> list[Path]:
    """List the files that a path, directory or glob matches.

    Args:
        pattern: The path or glob. Directories are searched recursively, without hidden files and system files.

    Returns:
        At least one file, in a deterministic order and without duplicates.
    """
    path = expand_path(pattern)
    matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207
    files = dict.fromkeys(file for match in matches for file in _iterate_files(match))
    if not files:
        raise InputError(f"No file found at {os.fspath(pattern)!r}. For a dataset on the Hub, use --dataset NAME.")
    return list(files)


def _iterate_files(path: Path) -> Iterator[Path]:
    """Yield `path` if it is not a directory, and otherwise the non-hidden files below it."""
    if not path.is_dir():
        yield path
        return
    for child in sorted(path.iterdir()):
        if not child.name.startswith(".") and child.name not in _SYSTEM_FILE_NAMES:
            yield from _iterate_files(child)


def get_inner_suffix(path: Path) -> str:
    """Get the suffix that identifies a file's format, such as `.csv` for `a.csv.gz`.

    Args:
        path: The file's path. `.zip` counts as a format, not as compression.

    Returns:
        The last suffix before any compression suffix, in lower case.
    """
    if infer_compression(path.name) and path.suffix != ".zip":
        path = Path(path.stem)
    return path.suffix.lower()


def has_compression_suffix(path: Path) -> bool:
    """Check whether a file name indicates compression.

    Args:
        path: The file's path.

    Returns:
        True for the suffix of a known codec, even if the codec is not installed.
    """
    return path.suffix.lower() in _COMPRESSION_SUFFIXES


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for binary reading.

    Args:
        path: The file's path, whose suffix selects the decompression codec, if any.

    Yields:
        A file object of the decompressed bytes.
    """
    open_decompressed = fsspec.compression.compr[infer_compression(path.name)]
    with path.open("rb") as raw_file, open_decompressed(raw_file, mode="rb") as file:
        yield file


def decode_lines(path: Path, encoding: str | None = "utf-8") -> Iterator[str]:
    """Read a text file line by line.

    Args:
        path: The file, which may be compressed.
        encoding: The value of `--encoding`, or None for a UTF-8 file to which that flag does not apply. A byte-order
            mark takes precedence.

    Yields:
        Each line without its line ending. After a final line ending, the last line is empty.
    """
    if encoding:
        remedy = "Specify the file's encoding with --encoding, as in --encoding windows-1252"
    else:
        encoding = "utf-8"
        remedy = "Save the file as UTF-8"
    if webencodings.lookup(encoding) is None:
        raise InputError(f"--encoding {encoding} is unknown. Use a name such as utf-8, utf-16le or windows-1252.")
    newline_decoder = io.IncrementalNewlineDecoder(None, translate=True)
    line_number = 1
    # The start of the current line, which may span several chunks.
    fragments: list[str] = []
    try:
        for chunk in _decode_chunks(path, encoding):
            _check_null_fraction(chunk, path, line_number, encoding)
            *line_ends, remainder = newline_decoder.decode(chunk).split("\n")
            continuation = line_ends[0] if line_ends else remainder
            _check_line_length([*fragments, continuation], path, line_number)
            for line_end in line_ends:
                yield "".join([*fragments, line_end])
                line_number += 1
                fragments = []
            fragments.append(remainder)
    except UnicodeDecodeError as error:
        line_number += newline_decoder.decode(_decode_valid_prefix(error), final=True).count("\n")
        raise InputError(
            f"{path}, line {line_number}: the bytes are not valid {error.encoding}. {remedy}, or correct that line."
        ) from error
    except _READ_ERRORS as error:
        raise InputError(f"{path} cannot be read after line {line_number - 1}: {error}") from error
    yield "".join(fragments)


def _decode_chunks(path: Path, encoding: str) -> Iterator[str]:
    with open_bytes(path) as file:
        byte_chunks = iter(partial(file.read, _CHUNK_BYTES), b"")
        text_chunks, _ = webencodings.iter_decode(byte_chunks, encoding, "strict")
        yield from text_chunks


def _check_null_fraction(chunk: str, path: Path, first_line_number: int, encoding: str) -> None:
    if chunk.count("\0") > len(chunk) * _MAX_NULL_FRACTION:
        line_number = first_line_number + chunk[: chunk.index("\0")].count("\n")
        raise InputError(
            f"{path}, line {line_number}: the file contains null bytes, so it is not {encoding} text. "
            "If it is UTF-16, pass --encoding utf-16le."
        )


def _check_line_length(fragments: list[str], path: Path, line_number: int) -> None:
    if sum(map(len, fragments)) > MAX_LINE_CHARACTERS:
        raise InputError(f"{path}, line {line_number}: more than {MAX_LINE_CHARACTERS:,} characters. Add line breaks.")


def _decode_valid_prefix(error: UnicodeDecodeError) -> str:
    """Decode the bytes before the invalid one, accurately enough to count their line endings."""
    encoding = error.encoding if "utf" in error.encoding else "latin-1"
    return error.object[: error.start].decode(encoding)


def read_json_lines(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    """Read a JSON Lines file.

    Args:
        path: The file, which may be compressed.
        encoding: The file's encoding, unless it has a byte-order mark.

    Returns:
        An iterator over the 1-based line number and the parsed value of each non-blank line.
    """
    return parse_json_lines(decode_lines(path, encoding), path)


def parse_json_lines(lines: Iterable[str], path: Path) -> Iterator[tuple[int, Any]]:
    """Parse lines that each contain one JSON value.

    Args:
        lines: The decoded lines.
        path: The file's path, for error messages.

    Yields:
        The 1-based line number and the parsed value of each non-blank line.
    """
    for line_number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield line_number, json.loads(line.lstrip(BYTE_ORDER_MARK))
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {line_number}: not JSON ({error.msg}).") from error
