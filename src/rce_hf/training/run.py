"""The steps that all training commands share: validate, lock the output directory, train, save and upload."""

import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import TrainingArguments

from rce_hf.data.files import find_files
from rce_hf.data.reader import Source, describe_source, normalize_sources
from rce_hf.model.configuration_rce import RCEConfig
from rce_hf.training.arguments import WEIGHT_AFFECTING_ARGUMENTS, build_training_arguments
from rce_hf.training.digests import digest_checkpoint, digest_misspellings
from rce_hf.training.distributed import gather_values, synchronize_processes
from rce_hf.training.flags import Rule, check_flags
from rce_hf.training.hub import create_repository, upload_model
from rce_hf.training.options import CONFIG_NAMES, TrainingConfig
from rce_hf.training.run_directory import RunDirectory
from rce_hf.training.signals import catch_stop_signals
from rce_hf.training.trainer import SafeTrainer
from rce_hf.utils.process_state import preserve_random_state, preserve_trainer_state

_TrainerType = TypeVar("_TrainerType", bound=SafeTrainer)
_UNRECORDED_OPTIONS = ("overwrite_output_dir", "encoding")


def run_command(
    build_trainer: Callable[[Sequence[Source], TrainingConfig[Any], TrainingArguments, RunDirectory], _TrainerType],
    corpus: Source | Sequence[Source],
    training_config: TrainingConfig[Any],
    output_dir: str | os.PathLike[str],
    flag_rules: Sequence[Rule],
) -> _TrainerType:
    """Train or resume, save the model, and upload it if `--push_to_hub` is set.

    Args:
        build_trainer: Loads the data, and builds the model and its trainer.
        corpus: One or several text sources.
        training_config: The resolved settings of the run.
        output_dir: The directory for the model and its checkpoints.
        flag_rules: The command's rules for flags that have no effect.

    Returns:
        The trainer, after training.
    """
    sources = normalize_sources(corpus)
    uses_cuda = torch.cuda.is_available() and not training_config.arguments.get("use_cpu")
    with preserve_random_state(uses_cuda), preserve_trainer_state(), catch_stop_signals(defer=False):
        args = build_training_arguments(training_config, output_dir)
        should_upload = args.process_index == 0 and training_config.overrides.get("push_to_hub")
        with synchronize_processes(args):
            input_paths = _list_input_paths(sources, training_config)
        run_directory = RunDirectory(args.output_dir, training_config.options.overwrite_output_dir, input_paths)
        with _reserve_on_each_disk(run_directory, args):
            with synchronize_processes(args):
                check_flags(training_config, args, sources, flag_rules)
                run_directory.check_no_conflicts()
                if should_upload:
                    create_repository(args)
            with synchronize_processes(args):
                trainer = build_trainer(sources, training_config, args, run_directory)
            with _convert_write_errors(run_directory.path):
                trainer.run()
        if should_upload:
            upload_model(args, run_directory.published_files)
    return trainer


@contextmanager
def _reserve_on_each_disk(run_directory: RunDirectory, args: TrainingArguments) -> Iterator[None]:
    """Make the first process on each disk the owner of the directory. Processes share a disk if they see one marker."""
    run_id = gather_values(uuid.uuid4().int, args)[0]
    marker_file = run_directory.scratch_directory / f"run-{run_id}"
    owner_indices: list[int] = []
    is_reserved = [False] * args.world_size
    with ExitStack() as stack:
        with synchronize_processes(args):
            while not all(is_reserved):
                owner_indices.append(is_reserved.index(False))
                with synchronize_processes(args):
                    if args.process_index == owner_indices[-1]:
                        stack.enter_context(run_directory.reserve(is_owner=True))
                        marker_file.touch()
                is_reserved = gather_values(args.process_index in owner_indices or marker_file.exists(), args)
            if args.process_index not in owner_indices:
                stack.enter_context(run_directory.reserve(is_owner=False))
        yield


def _list_input_paths(sources: Sequence[Source], training_config: TrainingConfig[Any]) -> list[Path]:
    corpus_files = [file for source in sources if isinstance(source, str | os.PathLike) for file in find_files(source)]
    locations = (training_config.options.init, training_config.options.misspellings)
    return corpus_files + [Path(location) for location in locations if isinstance(location, str)]


@contextmanager
def _convert_write_errors(output_directory: Path) -> Iterator[None]:
    """Raise `OSError` for an I/O error of safetensors or tokenizers, such as a full disk."""
    try:
        yield
    except Exception as error:
        # The two libraries raise different exception types, but both include Rust's error text.
        if "(os error " not in str(error):
            raise
        raise OSError(f"Saving in {output_directory} failed: {error}. The same command resumes the run.") from error


def collect_run_settings(
    training_config: TrainingConfig[Any],
    args: TrainingArguments,
    config: RCEConfig,
    corpus_summaries: Sequence[Any],
    **effective_options: Any,
) -> dict[str, Any]:
    """Collect everything that determines the trained weights.

    Args:
        training_config: The resolved settings of the run.
        args: The training arguments, with the final step count.
        config: The model's config.
        corpus_summaries: A dataclass that describes each corpus.
        **effective_options: Values that replace or extend the options, such as those that `--init` has overridden.

    Returns:
        JSON-serializable settings. They are published with the model, so they contain no local paths.
    """
    options = asdict(training_config.options) | effective_options
    options["init_digest"] = options["init"] and digest_checkpoint(options["init"])
    options["misspellings_digest"] = options["misspellings"] and digest_misspellings(options["misspellings"])
    if options["preset"] == "char-e":
        options["glyph_model_digest"] = digest_checkpoint(options["glyph_model"])
    options |= {name: options[name] and describe_source(options[name]) for name in ("init", "misspellings")}
    return {
        "data": list(map(asdict, corpus_summaries)),
        **{name: value for name, value in options.items() if name not in _UNRECORDED_OPTIONS},
        **{name: getattr(config, name) for name in CONFIG_NAMES},
        **{name: getattr(args, name) for name in WEIGHT_AFFECTING_ARGUMENTS},
    }
