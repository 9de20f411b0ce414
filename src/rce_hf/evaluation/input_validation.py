"""Checks that an option can take effect on the data that it was passed with."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeGuard

from rce_hf.data.files import get_inner_suffix
from rce_hf.data.formats import FORMAT_BY_SUFFIX, FileFormat
from rce_hf.utils.errors import InputError

DEFAULT_ENCODING = "utf-8"


def is_path(source: object) -> TypeGuard[str | os.PathLike[str]]:
    """Distinguish a path from an object in memory.

    Args:
        source: Data or a model, as the user passed it.

    Returns:
        Whether `source` is a string or a path object. The path need not exist.
    """
    return isinstance(source, str | os.PathLike)


def check_encoding_applies(encoding: str, inputs: Iterable[Any]) -> None:
    """Raise an `InputError` if `encoding` is not the default and no input is a text file.

    Args:
        encoding: The value of `--encoding`.
        inputs: Each a path, a list of sources, or data in memory.
    """
    if encoding != DEFAULT_ENCODING and not any(map(_has_text_file, inputs)):
        raise InputError(f"--encoding {encoding} has no effect, since none of the data is read from a text file.")


def _has_text_file(data: Any) -> bool:
    sources = data if isinstance(data, list | tuple) else [data]
    return any(is_path(source) and not _is_binary_file(Path(source)) for source in sources)


def _is_binary_file(path: Path) -> bool:
    suffix = get_inner_suffix(path)
    return suffix == ".xlsx" or FORMAT_BY_SUFFIX.get(suffix) is FileFormat.PARQUET
