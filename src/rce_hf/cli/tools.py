"""The subcommands that use a trained model: `export`, `plot` and `neighbors`."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from rce_hf.cli.parser import create_parser
from rce_hf.data.files import BYTE_ORDER_MARK, get_inner_suffix
from rce_hf.data.word_list import read_word_list
from rce_hf.evaluation.word_map import plot
from rce_hf.export import export_onnx
from rce_hf.utils.errors import InputError
from rce_hf.utils.logging import get_logger
from rce_hf.utils.options import check_minimum
from rce_hf.utils.output import check_replaceable, escape_control_characters
from rce_hf.word_vectors import WordVectors
from rce_hf.word_vectors.neighbors import find_distinct_neighbors

logger = get_logger(__name__)

_EXPORT_FORMATS_BY_SUFFIX = {".onnx": "onnx", ".vec": "word2vec", ".txt": "word2vec", ".bin": "word2vec-binary"}


def run_export(arguments: Sequence[str]) -> None:
    """Run `rce-hf export`.

    Args:
        arguments: The command-line arguments after the subcommand.
    """
    parser = _create_model_parser("export", "Export a model to ONNX, or its word vectors to word2vec's formats.")
    parser.add_argument("--output", required=True, type=Path, metavar="FILE", help="the file to write")
    parser.add_argument(
        "--format",
        choices=dict.fromkeys(_EXPORT_FORMATS_BY_SUFFIX.values()),
        help="by default, onnx for .onnx or no suffix, word2vec for .vec and .txt, and word2vec-binary for .bin",
    )
    _add_word_list_flags(parser, "the words to export instead of the dictionary, one on each line")
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    args = parser.parse_args(arguments)

    output_format = args.format or _infer_export_format(args.output)
    if output_format == "onnx" and args.words:
        raise InputError("--words is for word vectors. Pass --format word2vec.")
    words = _parse_word_list_flags(args)
    if output_format == "onnx":
        export_onnx(args.checkpoint, args.output, args.overwrite)
    else:
        check_replaceable(args.output, args.overwrite)
        vectors = WordVectors.from_pretrained(args.checkpoint)
        vectors.save_word2vec_format(args.output, binary=output_format == "word2vec-binary", words=words)
    logger.info(f"Wrote {args.output}.")


def run_plot(arguments: Sequence[str]) -> None:
    """Run `rce-hf plot`.

    Args:
        arguments: The command-line arguments after the subcommand.
    """
    parser = _create_model_parser(
        "plot", "Plot word vectors with t-SNE. MODEL may also be a word2vec, GloVe or fastText file."
    )
    parser.add_argument("--output", required=True, nargs="+", type=Path, metavar="FILE", help="PNG, SVG, PDF or HTML")
    parser.add_argument("--count", type=int, help="the number of most frequent words to plot (default: 1000)")
    _add_word_list_flags(parser, "the words to plot, one on each line")
    parser.add_argument("--clusters", type=int, help="the k of k-means (default: 10, or half of the words)")
    parser.add_argument("--seed", type=int, default=0, help="the random seed (default: 0)")
    parser.add_argument("--overwrite", action="store_true", help="replace an output that exists")
    args = parser.parse_args(arguments)

    plot(
        args.checkpoint,
        *args.output,
        words=_parse_word_list_flags(args),
        count=args.count,
        clusters=args.clusters,
        seed=args.seed,
        overwrite=args.overwrite,
    )
    logger.info(f"Wrote {', '.join(map(str, args.output))}.")


def run_neighbors(arguments: Sequence[str]) -> None:
    """Run `rce-hf neighbors`, and print a tab-separated line of word, neighbor and similarity for each result.

    Args:
        arguments: The command-line arguments after the subcommand.
    """
    parser = _create_model_parser("neighbors", "Show the nearest dictionary words and their cosine similarities.")
    parser.add_argument(
        "words", nargs="*", default=[], help="any strings; by default they are read from standard input"
    )
    parser.add_argument("--topn", "-k", type=int, default=10, help="the number of neighbors to show for each word")
    args = parser.parse_intermixed_args(arguments)
    check_minimum("topn", args.topn, 1)

    vectors = WordVectors.from_pretrained(args.checkpoint)
    for word in args.words or _read_words_from_stdin():
        for neighbor, similarity in find_distinct_neighbors(vectors, word, args.topn):
            columns = (escape_control_characters(word), escape_control_characters(neighbor), f"{similarity:.3f}")
            print("\t".join(columns), flush=True)


def _create_model_parser(subcommand: str, description: str) -> argparse.ArgumentParser:
    parser = create_parser(f"rce-hf {subcommand}", description)
    parser.add_argument("checkpoint", metavar="MODEL", help="a directory, or a name on the Hub")
    return parser


def _add_word_list_flags(parser: argparse.ArgumentParser, words_help: str) -> None:
    parser.add_argument("--words", type=Path, metavar="FILE", help=words_help)
    parser.add_argument("--encoding", help="the encoding of the --words file (default: utf-8)")


def _parse_word_list_flags(args: argparse.Namespace) -> list[str] | None:
    """Return the words of the `--words` file, or `None` without that flag."""
    if args.words is not None:
        return read_word_list(args.words, args.encoding)
    if args.encoding is not None:
        raise InputError(f"--encoding {args.encoding} has no effect without --words.")
    return None


def _infer_export_format(output_path: Path) -> str:
    suffix = get_inner_suffix(output_path) or ".onnx"
    if suffix not in _EXPORT_FORMATS_BY_SUFFIX:
        raise InputError(
            f"The suffix of --output {output_path.name} names no export format. "
            f"Use {', '.join(_EXPORT_FORMATS_BY_SUFFIX)}, or pass --format."
        )
    return _EXPORT_FORMATS_BY_SUFFIX[suffix]


def _read_words_from_stdin() -> Iterator[str]:
    for line in sys.stdin:
        yield from line.lstrip(BYTE_ORDER_MARK).split()
