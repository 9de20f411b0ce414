"""Safe output: atomic file writes, the overwrite check, and the escaping of control characters."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rce_hf.utils.errors import InputError
from rce_hf.utils.paths import expand_path

# C0 and C1 controls, bidirectional formatting characters, and lone surrogates.
_CONTROL_CHARACTER_REGEX = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Escape the characters that a terminal would interpret instead of displaying.

    Args:
        text: Text that may come from an untrusted file.

    Returns:
        `text` with a Python escape sequence for each control character, including line breaks.
    """
    return _CONTROL_CHARACTER_REGEX.sub(lambda match: ascii(match[0])[1:-1], text)


def check_replaceable(path: str | os.PathLike[str], overwrite: bool) -> None:
    """Raise an `InputError` unless a file may be written at `path`.

    Args:
        path: The output file.
        overwrite: Whether an existing file may be replaced. A directory is never replaced.
    """
    path = expand_path(path)
    if path.is_dir() or (path.exists() and not overwrite):
        raise InputError(f"{path} exists. Use a new path, or pass --overwrite (overwrite=True) to replace a file.")


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Write a file so that `path` never holds partial content.

    Args:
        path: The output file. Its parent directories are created if necessary.

    Yields:
        A temporary path with the same file name. Its file replaces `path` if the block raises no exception.
    """
    path = expand_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, path.name)
        yield temporary_path
        temporary_path.replace(path)
