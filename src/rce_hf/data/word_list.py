"""Reads a text file that has one word on each line."""

from pathlib import Path

from rce_hf.data.files import decode_lines, get_loadable_file
from rce_hf.data.tables import normalize_cell
from rce_hf.utils.errors import InputError


def read_word_list(path: Path, encoding: str | None = None) -> list[str]:
    """Read the words of a file, skipping blank lines. A file without words raises `InputError`.

    Args:
        path: A text file, which may be compressed.
        encoding: The encoding to use if the file has no byte-order mark. The default is UTF-8.

    Returns:
        The words in file order, normalized like the cells of a table.
    """
    lines = decode_lines(get_loadable_file(path), encoding or "utf-8")
    words = [word for word in map(normalize_cell, lines) if word]
    if not words:
        raise InputError(f"There are no words in {path}.")
    return words
