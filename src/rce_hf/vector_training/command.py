"""`train_vectors`: trains a character-based embedding without a backbone on raw text."""

import math
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TrainingArguments, set_seed

from rce_hf.data.reader import Source
from rce_hf.data.word_stream import WordStream
from rce_hf.hardware import describe_hardware
from rce_hf.model.modeling_rce import RCEModel
from rce_hf.training.arguments import count_examples_per_step, set_training_length
from rce_hf.training.batches import SampledBatchDataset, convert_to_tensors
from rce_hf.training.heads import HeadsTrainer
from rce_hf.training.initialization import build_tokenizer, load_initial_config
from rce_hf.training.optimizer import build_optimizer
from rce_hf.training.options import TrainingConfig
from rce_hf.training.progress import ProgressCallback
from rce_hf.training.run import collect_run_settings, run_command
from rce_hf.training.run_directory import RunDirectory
from rce_hf.training.sources import load_word_stream
from rce_hf.utils.errors import InputError
from rce_hf.utils.logging import get_logger
from rce_hf.vector_training.initialization import initialize_from_counts, load_initial_weights
from rce_hf.vector_training.objectives import UNKNOWN_LABEL, VectorTrainingModel
from rce_hf.vector_training.options import FLAG_RULES, TYPE_OBJECTIVES, VectorOptions, resolve_options
from rce_hf.vector_training.sampling import ExampleSampler, TypeTargets
from rce_hf.word_vectors import WordVectors

logger = get_logger(__name__)

# The default length of a run that samples running text.
_TEXT_EPOCHS = 5
# As in Kim et al. (2016).
_PRESET_TEXT_EPOCHS = 25
# The default length of a run that samples only word types.
_TYPE_EPOCHS = 3
_MIN_TYPE_STEPS = 200
_MAX_TYPE_STEPS = 900
# This shortens the run on a small corpus, whose many rare words have too few occurrences to justify `_TYPE_EPOCHS`.
_MIN_CORPUS_WORDS_PER_EXAMPLE = 7

_MAX_HELD_OUT_WORDS = 20_000
# Keeps the perplexity of a diverging run from overflowing.
_MAX_REPORTED_LOSS = 99


def train_vectors(
    corpus: Source | Sequence[Source], output_dir: str | os.PathLike[str], **settings: Any
) -> WordVectors:
    """Train word vectors on a corpus and save them.

    Args:
        corpus: A file, directory or glob, a `HubDataset`, a `datasets` dataset or an iterator of texts; or a list of
            such sources.
        output_dir: The directory for the model and its checkpoints. An unfinished run there is resumed.
        **settings: The flags of `rce-hf vectors`: fields of `VectorOptions`, `RCEConfig` and `TrainingArguments`.

    Returns:
        The trained vectors.
    """
    training_config = resolve_options(settings)
    # `run_command` calls `build_trainer` to load the data and build the model. It then trains and saves.
    trainer = run_command(build_trainer, corpus, training_config, output_dir, FLAG_RULES)
    return WordVectors(trainer.saved_model, trainer.processing_class)


def build_trainer(
    sources: Sequence[Source],
    training_config: TrainingConfig[VectorOptions],
    args: TrainingArguments,
    run_directory: RunDirectory,
) -> "VectorTrainer":
    """Load the corpora, and build the model and its trainer.

    Args:
        sources: The text sources.
        training_config: The resolved settings of the run.
        args: The training arguments. The step count and the logging, evaluation and save intervals are set in place.
        run_directory: The output directory, which also holds the run's temporary files.

    Returns:
        A trainer that has not started.
    """
    options = training_config.options
    objectives = set(options.objective_weights)

    # Validate the settings first, because reading the corpora can take long.
    noise = options.build_noise()
    config, tokenizer_settings = load_initial_config(training_config)
    config.backbone = None

    # Load the corpora.
    word_splitter = build_tokenizer(config, tokenizer_settings, [])
    stream = load_word_stream(sources, word_splitter, options, args, run_directory, options.word_budget)
    if all(summary.words == summary.documents for summary in stream.summaries):
        raise InputError("Each document has only one word, so no word has a context. Word vectors need running text.")
    held_out_spans = stream.hold_out_spans(_MAX_HELD_OUT_WORDS) if "language_model" in objectives else None
    dictionary_ids = stream.select_dictionary_words(options.dictionary_size, options.min_count)
    tokenizer = build_tokenizer(config, tokenizer_settings, [stream.words[index] for index in dictionary_ids.tolist()])
    labels, label_counts = _build_softmax_labels(stream, options)

    # Build the model.
    set_seed(args.seed)
    config.vocab_size = len(tokenizer)
    training_model = VectorTrainingModel(RCEModel(config), options, label_counts)
    if options.init is not None:
        load_initial_weights(options.init, training_model)
    type_targets = None
    if objectives & TYPE_OBJECTIVES:
        type_targets = initialize_from_counts(training_model.model, stream, options, args.seed)
    _set_trainable_parameters(training_model, options)

    # Set the length of the run.
    _plan_training_length(training_config, args, stream, type_targets, has_evaluation=bool(held_out_spans))
    hardware = describe_hardware(args)
    parameter_count = training_model.model.num_parameters()
    logger.info(f"Training {parameter_count:,} parameters for {args.max_steps:,} steps on {hardware}.")

    # Build the trainer.
    build_sampler = partial(
        ExampleSampler, stream=stream, tokenizer=tokenizer, labels=labels, window_size=options.window
    )
    train_sampler = build_sampler(objectives, spans=stream.spans, type_targets=type_targets, noise=noise)
    eval_dataset = None
    if held_out_spans:
        eval_sampler = build_sampler(["language_model"], spans=held_out_spans)
        eval_dataset = SampledBatchDataset(eval_sampler, args, sum(map(len, held_out_spans)))
    run_settings = collect_run_settings(training_config, args, config, stream.summaries, **tokenizer_settings)
    return VectorTrainer(
        model=training_model,
        args=args,
        processing_class=tokenizer,
        data_collator=convert_to_tensors,
        train_dataset=SampledBatchDataset(train_sampler, args),
        eval_dataset=eval_dataset,
        callbacks=[ProgressCallback(_describe_perplexity)],
        build_optimizer=partial(build_optimizer, args=args, options=options),
        run_directory=run_directory,
        run_metadata={"command": "vectors", "settings": run_settings, "hardware": hardware},
    )


class VectorTrainer(HeadsTrainer):
    """Saves the final model in float16, so that an n-gram memory of twice the size fits in the same file size.

    Intermediate checkpoints and the heads stay in float32.
    """

    _is_finished = False

    def compute_final_metrics(self) -> None:
        """Round the weights to float16 first, so that the final metrics are those of the saved model."""
        self._is_finished = True
        # Under FSDP, `parameters()` can be temporary copies, but the state dict holds the shards themselves.
        for weight in self.saved_model.state_dict().values():
            weight.copy_(weight.half())
        super().compute_final_metrics()

    def _write_weights(self, directory: Path, weights: dict[str, Tensor]) -> None:
        if self._is_finished:
            weights = weights | {key: value.half() for key, value in weights.items() if key.startswith("model.")}
        super()._write_weights(directory, weights)


def _build_softmax_labels(stream: WordStream, options: VectorOptions) -> tuple[np.ndarray, Tensor]:
    """Return the softmax label of each word id of `stream`, and the corpus count of each label."""
    softmax_word_ids = stream.select_softmax_words(options.softmax_size, options.min_count)
    labels = np.full(len(stream.words), UNKNOWN_LABEL)
    labels[softmax_word_ids] = 1 + np.arange(len(softmax_word_ids))
    label_counts = torch.from_numpy(np.bincount(labels, stream.compute_weighted_counts()))
    # The end of a document has this label too.
    label_counts[UNKNOWN_LABEL] += sum(summary.documents for summary in stream.summaries)
    return labels, label_counts


def _set_trainable_parameters(training_model: VectorTrainingModel, options: VectorOptions) -> None:
    """Skip the gradient of an n-gram memory whose learning rate is zero."""
    memory = training_model.model.embedding.memory
    if memory is not None:
        memory.requires_grad_(options.memory_lr_factor > 0)
    if not any(parameter.requires_grad for parameter in training_model.parameters()):
        # `Trainer` needs a trainable parameter, even if its learning rate is zero.
        training_model.requires_grad_(True)


def _plan_training_length(
    training_config: TrainingConfig[VectorOptions],
    args: TrainingArguments,
    stream: WordStream,
    type_targets: TypeTargets | None,
    has_evaluation: bool,
) -> None:
    """Set the step count and the logging, evaluation and save intervals in `args`."""
    options = training_config.options
    examples_per_step = count_examples_per_step(args)
    if type_targets is not None and options.has_only_type_objectives:
        epoch_size = len(type_targets.words)
        example_count = min(_TYPE_EPOCHS * epoch_size, len(stream) / _MIN_CORPUS_WORDS_PER_EXAMPLE)
        default_steps = float(np.clip(example_count / examples_per_step, _MIN_TYPE_STEPS, _MAX_TYPE_STEPS))
    else:
        epoch_size = len(stream)
        epoch_count = _PRESET_TEXT_EPOCHS if options.preset else _TEXT_EPOCHS
        default_steps = epoch_count * epoch_size / examples_per_step
    set_training_length(
        args,
        training_config.overrides,
        default_steps,
        epoch_size=epoch_size,
        has_evaluation=has_evaluation,
        is_short_run=options.has_only_type_objectives,
    )


def _describe_perplexity(metrics: dict[str, float]) -> str:
    perplexity = math.exp(min(metrics["eval_loss"], _MAX_REPORTED_LOSS))
    return f"perplexity {perplexity:.1f}"
