"""Process setup and command-line handling for every benchmark script."""

import sys

from transformers.utils import logging

import rce_hf.evaluation.metrics  # noqa: F401  Imported once here, so that forked processes do not each import it.
from rce_hf.hardware import reuse_freed_memory

# Use the same allocator settings as the `rce-hf` command.
reuse_freed_memory()

# Train the papers' methods for their published number of steps, which needs a GPU.
_FULL_LENGTH_FLAG = "--full"
IS_FULL_LENGTH = _FULL_LENGTH_FLAG in sys.argv
FULL_LENGTH_SUFFIX = "-full" if IS_FULL_LENGTH else ""


def run_sections(sections):
    """Call the functions of `sections` whose keys are on the command line, or all of them if none is."""
    names = [argument for argument in sys.argv[1:] if argument != _FULL_LENGTH_FLAG]
    for name in names:
        if name not in sections:
            sys.exit(f"Unknown section {name!r}. The sections are: {', '.join(sections)}.")
    logging.disable_progress_bar()
    for name in names or sections:
        sections[name]()
