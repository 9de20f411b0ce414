"""The entry point of `rce-hf`. It is outside the package, whose import takes seconds, so that `--help` is instant."""

import argparse
import pkgutil
import signal
import sys
from collections.abc import Sequence

# For each subcommand, the module of `rce_hf.cli` that defines `run_<subcommand>`, and its help text.
_SUBCOMMANDS = {
    "pretrain": ("training", "pretrain an encoder on text"),
    "vectors": ("training", "train word vectors on text"),
    "align": ("training", "make a pretrained encoder robust to noisy text"),
    "evaluate": ("evaluation", "compare models on a task"),
    "neighbors": ("tools", "show the nearest neighbors of any words"),
    "plot": ("tools", "plot word vectors, as an image or an interactive page"),
    "export": ("tools", "export a model to ONNX, or its word vectors to word2vec's formats"),
}
# By shell convention, a process that a signal stops exits with this offset plus the signal's number.
_SIGNAL_EXIT_CODE_OFFSET = 128


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a subcommand. Invalid input and I/O errors exit with a one-line message instead of a traceback.

    Args:
        arguments: The command-line arguments after the program's name. The default is `sys.argv[1:]`.
    """
    parser = argparse.ArgumentParser(
        prog="rce-hf",
        description="Rich Character Embeddings for Hugging Face Transformers.",
        epilog="\n".join(f"{name:11}{summary}" for name, (_, summary) in _SUBCOMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("subcommand", choices=_SUBCOMMANDS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see rce-hf SUBCOMMAND --help")
    args = parser.parse_args(arguments)
    try:
        _run_subcommand(args.subcommand, args.arguments)
    except KeyboardInterrupt as interrupt:
        signal_number = getattr(interrupt, "signal_number", signal.SIGINT)
        sys.exit(_SIGNAL_EXIT_CODE_OFFSET + signal_number)


def _run_subcommand(name: str, arguments: Sequence[str]) -> None:
    from transformers.utils import logging

    from rce_hf import InputError
    from rce_hf.utils.output import escape_control_characters

    logging.disable_progress_bar()
    module_name, _ = _SUBCOMMANDS[name]
    try:
        run_subcommand = pkgutil.resolve_name(f"rce_hf.cli.{module_name}:run_{name}")
        run_subcommand(arguments)
    except (InputError, OSError) as error:
        message = " ".join(str(error).split())
        sys.exit(f"rce-hf: {escape_control_characters(message)}")
