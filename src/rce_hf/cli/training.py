"""The training subcommands. Their flags are the keyword arguments of `pretrain`, `train_vectors` and `align`."""

import argparse
from collections.abc import Sequence
from typing import Any

from transformers import HfArgumentParser, TrainingArguments
from transformers.hf_argparser import string_to_bool

from rce_hf.alignment.command import align
from rce_hf.alignment.options import AlignOptions
from rce_hf.data.reader import HubDataset, Source
from rce_hf.hardware import reuse_freed_memory
from rce_hf.model.configuration_rce import RCEConfig
from rce_hf.pretraining.command import pretrain
from rce_hf.pretraining.options import PretrainOptions
from rce_hf.training.options import ARGUMENT_NAMES, CONFIG_NAMES, RunOptions
from rce_hf.utils.errors import InputError
from rce_hf.vector_training.command import train_vectors
from rce_hf.vector_training.options import VectorOptions

_DATASET_FLAGS = ("dataset", "dataset_config", "dataset_split", "streaming")
_HANGUL_HELP = "the encoding of Hangul syllables: imf (the default), cv or syllable"


def run_pretrain(arguments: Sequence[str]) -> None:
    """Run `rce-hf pretrain`.

    Args:
        arguments: The command-line arguments after the subcommand.
    """
    config_help = {
        "hangul": _HANGUL_HELP,
        "next_sentence": "predict whether the second sentence follows the first",
        "mlm_head": "contrastive (the default) or characters, the paper's decoder",
    }
    description = "Pretrain an encoder that computes word vectors from characters."
    parser = _create_training_parser("pretrain", description, PretrainOptions, config_help)
    sources, settings = _parse_arguments(parser, arguments)
    reuse_freed_memory()
    pretrain(sources, **settings)


def run_vectors(arguments: Sequence[str]) -> None:
    """Run `rce-hf vectors`.

    Args:
        arguments: The command-line arguments after the subcommand.
    """
    config_help = {"hangul": _HANGUL_HELP, "embedding_size": "the size of a vector, 128 by default"}
    description = "Train word vectors that are computed from characters."
    parser = _create_training_parser("vectors", description, VectorOptions, config_help)
    sources, settings = _parse_arguments(parser, arguments)
    reuse_freed_memory()
    train_vectors(sources, **settings)


def run_align(arguments: Sequence[str]) -> None:
    """Run `rce-hf align`.

    Args:
        arguments: The command-line arguments after the subcommand.
    """
    description = "Make a pretrained encoder robust to noisy text."
    model_help = "the encoder to align: a directory, or a name on the Hub"
    parser = _create_training_parser("align", description, AlignOptions, config_help={}, model_help=model_help)
    sources, settings = _parse_arguments(parser, arguments)
    source_model = settings.pop("model")
    reuse_freed_memory()
    align(source_model, sources, **settings)


def _create_training_parser(
    subcommand: str,
    description: str,
    options_class: type[RunOptions],
    config_help: dict[str, str],
    model_help: str | None = None,
) -> argparse.ArgumentParser:
    """Create a parser whose result contains only the flags that the user passed.

    Args:
        subcommand: The subcommand's name.
        description: The first sentence of `--help`.
        options_class: The subcommand's own options.
        config_help: The help text of each `RCEConfig` field that `--help` lists. The other fields are hidden flags.
        model_help: If set, the help text of a MODEL argument that precedes the corpora.
    """
    positional_usage = "MODEL [CORPUS ...]" if model_help else "[CORPUS ...]"
    parser = HfArgumentParser(
        [options_class, TrainingArguments],
        prog=f"rce-hf {subcommand}",
        usage=f"%(prog)s {positional_usage} --output_dir DIR [options]",
        description=f"{description} Repeating a command resumes it.",
        epilog="Every field of RCEConfig and of transformers.TrainingArguments is a flag too, such as --use_cnn, "
        "--max_steps, --learning_rate and --per_device_train_batch_size.",
        formatter_class=argparse.HelpFormatter,
        allow_abbrev=False,
    )
    _adjust_dataclass_flags(parser)
    if model_help:
        parser.add_argument("model", help=model_help)
    parser.add_argument("corpus", nargs="*", default=[], help="text files, directories or globs, compressed or not")
    _add_dataset_flags(parser)
    _add_config_flags(parser, config_help)
    return parser


def _adjust_dataclass_flags(parser: HfArgumentParser) -> None:
    """Remove the defaults of the generated flags, and hide those of `TrainingArguments` from `--help`."""
    for action in parser._actions:
        # A parser default would override the settings of `--size` and `--preset`.
        action.default = argparse.SUPPRESS
        action.required = action.dest == "output_dir"
        if action.dest == "output_dir":
            action.help = "the directory to save the model in"
        elif action.dest in ARGUMENT_NAMES:
            action.help = argparse.SUPPRESS
        elif action.option_strings[0].startswith("--no_"):
            action.help = f"disable --{action.dest}"


def _add_dataset_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a dataset on the Hub", argument_default=argparse.SUPPRESS)
    group.add_argument("--dataset", "--dataset_name", metavar="NAME", help="the dataset's name")
    group.add_argument(
        "--dataset_config", "--dataset_config_name", nargs="+", help="the dataset's configurations; each is a corpus"
    )
    group.add_argument("--dataset_split", help=f"the split to read (default: {HubDataset.split})")
    group.add_argument("--streaming", action="store_true", help="download only as much as the run uses")


def _add_config_flags(parser: argparse.ArgumentParser, config_help: dict[str, str]) -> None:
    """Add a flag for each field of `RCEConfig`, with the type of the field's default."""
    group = parser.add_argument_group("the model", argument_default=argparse.SUPPRESS)
    for name in CONFIG_NAMES:
        default = getattr(RCEConfig, name)
        help_text = config_help.get(name, argparse.SUPPRESS)
        if isinstance(default, bool):
            negation_help = f"disable --{name}" if name in config_help else argparse.SUPPRESS
            group.add_argument(f"--{name}", type=string_to_bool, nargs="?", const=True, help=help_text)
            group.add_argument(f"--no_{name}", dest=name, action="store_false", help=negation_help)
        elif isinstance(default, tuple):
            group.add_argument(f"--{name}", type=int, nargs="*", help=help_text)
        else:
            group.add_argument(f"--{name}", type=type(default), help=help_text)


def _parse_arguments(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> tuple[list[Source], dict[str, Any]]:
    """Return the corpora, and the keyword arguments for the training function."""
    settings = vars(parser.parse_intermixed_args(arguments))
    sources = list(settings.pop("corpus"))
    dataset_flags = {name: settings.pop(name) for name in _DATASET_FLAGS if name in settings}
    if "dataset" in dataset_flags:
        split = dataset_flags.get("dataset_split", HubDataset.split)
        is_streaming = "streaming" in dataset_flags
        for config_name in dataset_flags.get("dataset_config", [None]):
            sources.append(HubDataset(dataset_flags["dataset"], config_name, split, streaming=is_streaming))
    elif dataset_flags:
        first_flag = next(iter(dataset_flags))
        raise InputError(f"--{first_flag} would have no effect: it needs --dataset NAME.")
    return sources, settings
