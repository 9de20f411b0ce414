"""The directory of a run's temporary files. Its lock excludes other runs from the output directory."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from rce_hf.training.checkpoints import MANIFEST_FILE
from rce_hf.utils.errors import InputError

_LOCK_FILE = "lock"
_TEMPORARY_NAME_REGEX = re.compile(
    rf"(checkpoint|corpus|run)-\d+|counts|discarded|model|moving|replaced|{MANIFEST_FILE}"
)


@contextmanager
def lock_scratch_directory(directory: Path) -> Iterator[None]:
    """Hold the lock, or raise `InputError` if another run holds it.

    Args:
        directory: The scratch directory. It is created on entry, and removed on exit if it is empty.

    Yields:
        Nothing.
    """
    lock_file = directory / _LOCK_FILE
    if conflicts := _find_user_entries(directory):
        raise InputError(f"The run would replace {conflicts[0]}. Move it, or choose another --output_dir.")
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_file)
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        message = f"Another run is using {directory.parent}. Stop it, or choose another --output_dir."
        raise InputError(message) from error
    except (NotImplementedError, OSError):
        # Some cluster file systems have no locks.
        lock_file.touch()
    try:
        yield
    finally:
        if not _find_temporary_entries(directory):
            # Windows cannot delete an open file. There, `release` deletes it.
            with suppress(OSError):
                lock_file.unlink()
        lock.release()
        with suppress(OSError):
            directory.rmdir()


def clear_scratch_directory(directory: Path) -> None:
    """Delete the temporary files of this run or of a killed one, and no other files.

    Args:
        directory: The scratch directory.
    """
    for path in _find_temporary_entries(directory):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def _find_user_entries(directory: Path) -> list[Path]:
    """Return the paths that the run would replace, but that no run wrote."""
    if directory.is_file():
        return [directory]
    # A killed run leaves its lock file, so entries without a lock file belong to the user.
    return [] if (directory / _LOCK_FILE).exists() else _find_temporary_entries(directory)


def _find_temporary_entries(directory: Path) -> list[Path]:
    return [path for path in sorted(directory.glob("*")) if _TEMPORARY_NAME_REGEX.fullmatch(path.name)]
