"""The `evaluate` subcommand."""

import argparse
import dataclasses
import json
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rce_hf.cli.parser import create_parser
from rce_hf.data.noise import NOISE_TYPES
from rce_hf.evaluation.plotting import check_plot_output
from rce_hf.evaluation.results import Comparison
from rce_hf.evaluation.robustness import DEFAULT_NOISE_LEVELS, Robustness, evaluate_robustness
from rce_hf.evaluation.task_registry import TASKS, evaluate, get_task_class
from rce_hf.utils.errors import InputError
from rce_hf.utils.output import check_replaceable

_TASK_SUMMARIES = {name: summary for name, (_, summary) in TASKS.items()}
_TASK_SUMMARIES["robustness"] = "the accuracy of text classifiers at each noise level"


def run_evaluate(arguments: Sequence[str]) -> None:
    """Run `rce-hf evaluate`, and print the result to standard output.

    Args:
        arguments: The command-line arguments after the subcommand, starting with the task's name.
    """
    parser = argparse.ArgumentParser(
        prog="rce-hf evaluate",
        description="Compare models on a task.",
        epilog="\n".join(f"{name:15}{summary}" for name, summary in _TASK_SUMMARIES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("task", choices=_TASK_SUMMARIES, metavar="TASK")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see rce-hf evaluate TASK --help")
    args = parser.parse_args(arguments)
    if args.task == "robustness":
        _run_robustness(args.arguments)
    else:
        _run_task(args.task, args.arguments)


def _create_task_parser(task_name: str, model_types: str, data_help: str | None) -> argparse.ArgumentParser:
    """Create a parser with the arguments that all tasks share."""
    parser = create_parser(f"rce-hf evaluate {task_name}", _TASK_SUMMARIES[task_name])
    parser.add_argument("models", nargs="+", metavar="MODEL", help=f"{model_types}: local paths, or names on the Hub")
    parser.add_argument("--json", dest="as_json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--data", required=True, metavar="FILE", help=data_help)
    return parser


def _print_result(result: Comparison | Robustness, as_json: bool) -> None:
    print(json.dumps(dataclasses.asdict(result)) if as_json else result.table())


def _run_task(task_name: str, arguments: Sequence[str]) -> None:
    task_class = get_task_class(task_name)
    is_fine_tuning_task = hasattr(task_class, "auto_class")
    model_types = "encoders" if is_fine_tuning_task else "word2vec, GloVe or fastText files, or checkpoints"
    parser = _create_task_parser(task_name, model_types, task_class.__doc__)
    for field in dataclasses.fields(task_class):
        if field.name != "data":
            _add_field_flag(parser, field)
    settings = vars(parser.parse_intermixed_args(arguments))
    as_json = settings.pop("as_json")
    _print_result(evaluate(task_name, **settings), as_json)


def _add_field_flag(parser: argparse.ArgumentParser, field: dataclasses.Field[Any]) -> None:
    """Add the flag for a field of a task's dataclass."""
    # For a union such as `int | None`, the first member is the type to parse.
    union_members = typing.get_args(field.type)
    value_type: Any = union_members[0] if union_members else field.type
    help_text = field.metadata["help"]
    if field.default is not None:
        help_text += f" (default: {field.default})"
    if typing.get_origin(value_type) is list:
        parser.add_argument(f"--{field.name}", nargs="*", default=field.default, help=help_text)
    else:
        parser.add_argument(f"--{field.name}", type=value_type, default=field.default, help=help_text)


def _create_robustness_parser() -> argparse.ArgumentParser:
    parser = _create_task_parser("robustness", "any text classifiers", "a table with a label and a text in each row")
    parser.add_argument(
        "--kinds",
        nargs="+",
        choices=NOISE_TYPES,
        metavar="TYPE",
        help=f"the noise types: any of {', '.join(NOISE_TYPES)}",
    )
    parser.add_argument(
        "--levels", nargs="+", type=float, default=DEFAULT_NOISE_LEVELS, help="the fractions of letters to corrupt"
    )
    parser.add_argument("--seeds", type=int, default=1, help="the number of random seeds to sample the noise with")
    parser.add_argument("--misspellings", metavar="FILE", help="a table of correct and misspelled words")
    parser.add_argument("--max_texts", type=int, help="score a random sample of this size")
    parser.add_argument("--text_column", default="text", help="the column that contains the text")
    parser.add_argument("--label_column", default="label", help="the column that contains the label")
    parser.add_argument("--encoding", default="utf-8", help="the encoding of a file that has no byte-order mark")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also plot the accuracies, as PNG, SVG or PDF")
    parser.add_argument("--overwrite", action="store_true", help="replace the --plot file if it exists")
    return parser


def _run_robustness(arguments: Sequence[str]) -> None:
    settings = vars(_create_robustness_parser().parse_intermixed_args(arguments))
    as_json = settings.pop("as_json")
    plot_path = settings.pop("plot")
    overwrite = settings.pop("overwrite")
    # The evaluation is slow, so the output path is checked first.
    if plot_path is not None:
        check_plot_output(plot_path)
        check_replaceable(plot_path, overwrite)
    elif overwrite:
        raise InputError("--overwrite has no effect without --plot.")
    result = evaluate_robustness(**settings)
    _print_result(result, as_json)
    if plot_path is not None:
        result.plot(plot_path, overwrite)
