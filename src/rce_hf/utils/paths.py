"""Expansion of the paths that users pass."""

import os
from pathlib import Path


def expand_home(location: str | os.PathLike[str]) -> str:
    """Replace a leading `~` with the home directory.

    Args:
        location: A path or a Hub repository id.

    Returns:
        The expanded path. A repository id, or a file name such as `~draft.txt`, is unchanged.
    """
    # `Path.expanduser` raises an error for `~draft.txt`, which names no user.
    return os.path.expanduser(location)  # noqa: PTH111


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Convert a user's path to a `Path`.

    Args:
        path: A path that may start with `~`.

    Returns:
        The result of `expand_home`, as a `Path`.
    """
    return Path(expand_home(path))
