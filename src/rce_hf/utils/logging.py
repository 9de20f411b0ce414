"""The package's logger, which follows the verbosity of transformers."""

import logging
import os
import sys
from contextlib import suppress

from tqdm.auto import tqdm
from transformers.utils import logging as transformers_logging

from rce_hf.utils.output import escape_control_characters


class _ProgressBarHandler(logging.Handler):
    """Writes to standard error above any progress bar, from one process on each machine."""

    def emit(self, record: logging.LogRecord) -> None:
        # Progress is visible at transformers' default verbosity, and `set_verbosity_error()` hides it.
        verbosity = transformers_logging.get_verbosity()
        is_silenced = verbosity > logging.WARNING and record.levelno < verbosity
        if is_silenced or os.environ.get("LOCAL_RANK", "0") != "0":
            return
        # After SIGHUP the terminal is closed, and the run must still reach its next save.
        with suppress(OSError):
            tqdm.write(self.format(record), file=sys.stderr)


def _escape_message(record: logging.LogRecord) -> bool:
    record.msg = escape_control_characters(record.getMessage())
    record.args = None
    return True


def get_logger(name: str) -> logging.Logger:
    """Return the logger of a module of this package.

    Args:
        name: The module's `__name__`.

    Returns:
        A descendant of the logger `rce_hf`, which escapes control characters in its messages.
    """
    logger = transformers_logging.get_logger(name)
    # A filter applies to the handlers that users add, too.
    logger.addFilter(_escape_message)
    return logger


_package_logger = get_logger("rce_hf")
_package_logger.addHandler(_ProgressBarHandler())
_package_logger.propagate = False
if _package_logger.level == logging.NOTSET:
    _package_logger.setLevel(logging.INFO)
