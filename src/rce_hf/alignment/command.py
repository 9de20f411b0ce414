"""The `align` command: loads a source model, builds the aligned model, trains it and saves it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import (
    PreTrainedTokenizerBase,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
    set_seed,
)

from rce_hf.alignment.fidelity import measure_fidelity, read_held_out_sentences
from rce_hf.alignment.flag_rules import FLAG_RULES
from rce_hf.alignment.options import CLEAN_EPOCHS, NOISY_EPOCHS, PRESET_NOISE_TYPES, AlignOptions, resolve_options
from rce_hf.alignment.regression import PieceSampler, RegressionObjective, prepare_regression
from rce_hf.alignment.retrieval import RetrievalObjective, prepare_retrieval
from rce_hf.alignment.source import copy_files, find_sentence_transformers_files, load_source
from rce_hf.data.reader import Source
from rce_hf.hardware import describe_hardware
from rce_hf.loading import load_config
from rce_hf.model.configuration_rce import RCEConfig
from rce_hf.model.modeling_rce import RCEPreTrainedModel
from rce_hf.model.rce_model_card import describe_fidelity
from rce_hf.model.tokenization_rce import RCETokenizer
from rce_hf.model.tokenization_rce_aligned import RCEAlignedTokenizer
from rce_hf.training.arguments import count_examples_per_step, set_training_length
from rce_hf.training.batches import SampledBatchDataset, convert_to_tensors
from rce_hf.training.heads import HeadsTrainer
from rce_hf.training.initialization import check_overrides_match_checkpoint
from rce_hf.training.optimizer import build_optimizer
from rce_hf.training.options import EMBEDDING_NAMES, TrainingConfig
from rce_hf.training.progress import ProgressCallback
from rce_hf.training.run import collect_run_settings, run_command
from rce_hf.training.run_directory import RunDirectory
from rce_hf.training.sources import load_word_stream
from rce_hf.utils.errors import InputError
from rce_hf.utils.logging import get_logger

logger = get_logger(__name__)

# Enough sentences to measure whether under 1% of them change.
_MAX_HELD_OUT_WORDS = 20_000


@dataclass
class AlignmentResult:
    """The result of `align`.

    Attributes:
        model: The aligned model, in evaluation mode.
        tokenizer: Its tokenizer.
        fidelity: The metrics of `measure_fidelity`.
    """

    model: RCEPreTrainedModel
    tokenizer: RCEAlignedTokenizer
    fidelity: dict[str, float]


def align(
    model: str | os.PathLike[str],
    corpus: Source | Sequence[Source] | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> AlignmentResult:
    """Make a pretrained encoder robust to typos and homoglyphs, and save it.

    Args:
        model: A directory or a Hub repository. Its head, labels and sentence-transformers modules are preserved.
        corpus: Optional text without typos from the model's target domain, in any form that `pretrain` accepts.
        output_dir: The directory for the aligned model. It is required.
        **settings: The flags of `rce-hf align`: fields of `AlignOptions`, `RCEConfig` and `TrainingArguments`.

    Returns:
        The aligned model, its tokenizer and its fidelity metrics.
    """
    if output_dir is None:
        raise TypeError("align() needs an output_dir.")
    corpus = [] if corpus is None else corpus
    trainer = run_command(partial(_build_trainer, model), corpus, resolve_options(settings), output_dir, FLAG_RULES)
    logger.info(describe_fidelity(trainer.held_out_metrics))
    aligned_model = trainer.saved_model.eval()
    aligned_model.requires_grad_(True)
    aligned_model.freeze_unused_parameters()
    return AlignmentResult(aligned_model, trainer.processing_class, trainer.held_out_metrics)


class _DerivedWeightsCallback(TrainerCallback):
    """Updates the weights that are computed from the trained ones."""

    def __init__(self, objective: RetrievalObjective | RegressionObjective) -> None:
        self.objective = objective

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.objective.update_derived_weights(state.global_step, is_last_step=state.global_step == state.max_steps)


class _AlignmentTrainer(HeadsTrainer):
    """Evaluates with `measure_fidelity`, and saves `extra_files` with the model."""

    def __init__(
        self,
        *,
        source_tokenizer: PreTrainedTokenizerBase,
        held_out_sentences: list[str] | None,
        extra_files: dict[str, Path],
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if self.is_fsdp_enabled:
            raise InputError("align does not support FSDP, because it trains few parameters. Launch it with DDP.")
        self.source_tokenizer = source_tokenizer
        self.held_out_sentences = held_out_sentences
        self.extra_files = extra_files

    def compute_final_metrics(self) -> None:
        self.held_out_metrics = measure_fidelity(
            self.saved_model, self.processing_class, self.source_tokenizer, self.held_out_sentences
        )

    def _write_weights(self, directory: Path, weights: dict[str, torch.Tensor]) -> None:
        super()._write_weights(directory, weights)
        copy_files(self.extra_files, directory)


def _build_trainer(
    location: str | os.PathLike[str],
    corpora: Sequence[Source],
    training_config: TrainingConfig[AlignOptions],
    args: TrainingArguments,
    run_directory: RunDirectory,
) -> _AlignmentTrainer:
    options = training_config.options
    config = _build_config(training_config)
    source = load_source(location)
    extra_files = find_sentence_transformers_files(source)
    run_directory.check_no_conflicts(extra_files)
    stream = None
    held_out_sentences = None
    if corpora:
        stream = load_word_stream(corpora, RCETokenizer(), options, args, run_directory, options.word_budget)
    if stream and (held_out_spans := stream.hold_out_spans(_MAX_HELD_OUT_WORDS)):
        held_out_sentences = read_held_out_sentences(stream, held_out_spans, options.language)

    set_seed(args.seed)
    prepare_method = prepare_retrieval if config.alignment == "retrieval" else prepare_regression
    objective, tokenizer, sampler, epoch_size = prepare_method(source, config, options, stream)
    epoch_count = CLEAN_EPOCHS + NOISY_EPOCHS if options.preset in PRESET_NOISE_TYPES else CLEAN_EPOCHS
    examples_per_step = count_examples_per_step(args)
    default_steps = epoch_count * epoch_size / examples_per_step
    set_training_length(args, training_config.overrides, default_steps, epoch_size=epoch_size, has_evaluation=False)
    if isinstance(sampler, PieceSampler):
        sampler.first_noisy_index = args.max_steps * examples_per_step * CLEAN_EPOCHS // epoch_count

    hardware = describe_hardware(args)
    logger.info(f"Aligning {source.name} on {epoch_size:,} words, for {args.max_steps:,} steps on {hardware}.")
    summaries = stream.summaries if stream else []
    settings = collect_run_settings(
        training_config, args, config, summaries, source=source.name, source_digest=source.compute_digest()
    )
    # The settings are published with the model, so they must not contain local paths.
    settings["glyph_model"] = Path(options.glyph_model).name
    return _AlignmentTrainer(
        model=objective,
        args=args,
        processing_class=tokenizer,
        data_collator=convert_to_tensors,
        train_dataset=SampledBatchDataset(sampler, args),
        callbacks=[ProgressCallback(str), _DerivedWeightsCallback(objective)],
        build_optimizer=partial(build_optimizer, args=args, options=options),
        run_directory=run_directory,
        run_metadata={"command": "align", "settings": settings, "hardware": hardware},
        source_tokenizer=source.tokenizer,
        held_out_sentences=held_out_sentences,
        extra_files=extra_files,
    )


def _build_config(training_config: TrainingConfig[AlignOptions]) -> RCEConfig:
    """Build the config of the embedding, from `--init` if it is set. `build_aligned_model` adds the backbone."""
    options = training_config.options
    alignment = "retrieval" if options.preset is None else "regression"
    fields = training_config.config
    if options.init:
        init_config = load_config(options.init)
        if init_config.alignment != alignment:
            raise InputError(
                f"--init {options.init} was not aligned by {alignment}. Pass the --preset that it was aligned with."
            )
        fields = {name: getattr(init_config, name) for name in EMBEDDING_NAMES}
        check_overrides_match_checkpoint(training_config, fields)
    try:
        return RCEConfig(backbone=None, alignment=alignment, **fields)
    except ValueError as error:
        raise InputError(str(error)) from error
