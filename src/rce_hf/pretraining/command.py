"""`pretrain`: trains a character-based embedding and a backbone on raw text."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import ConcatDataset
from transformers import TrainingArguments, set_seed

from rce_hf.data.collator import RCEDataCollator
from rce_hf.data.corpus import CorpusPart
from rce_hf.data.noise import Noise
from rce_hf.data.pairs import SentencePairs
from rce_hf.data.reader import Source
from rce_hf.hardware import describe_hardware, speed_up_attention
from rce_hf.model.modeling_rce import CAUSAL_BACKBONES, RCEBertForPreTraining
from rce_hf.model.tokenization_rce import RCETokenizer
from rce_hf.pretraining.build import build_config, build_model, get_backbone_settings
from rce_hf.pretraining.corpora import load_corpora, plan_training_length
from rce_hf.pretraining.count_initialization import initialize_memory_from_counts, sample_sentences
from rce_hf.pretraining.held_out import PretrainingTrainer, describe_metrics
from rce_hf.pretraining.options import FLAG_RULES, PretrainOptions, resolve_options
from rce_hf.training.arguments import count_examples_per_step, get_data_seed
from rce_hf.training.initialization import build_tokenizer
from rce_hf.training.optimizer import build_optimizer
from rce_hf.training.options import TrainingConfig
from rce_hf.training.progress import ProgressCallback
from rce_hf.training.run import collect_run_settings, run_command
from rce_hf.training.run_directory import RunDirectory
from rce_hf.utils.logging import get_logger

logger = get_logger(__name__)

# Half-precision kernels are fastest with few distinct shapes, whose sizes are multiples of this.
_BF16_PADDING_MULTIPLE = 8


@dataclass
class PretrainingResult:
    """The return value of `pretrain`.

    Attributes:
        model: The trained model, in evaluation mode.
        tokenizer: Its tokenizer.
        held_out: The metrics on the held-out sentences. Empty if the corpus is too small to hold out any.
    """

    model: RCEBertForPreTraining
    tokenizer: RCETokenizer
    held_out: dict[str, float]


def pretrain(
    corpus: Source | Sequence[Source], output_dir: str | os.PathLike[str], **settings: Any
) -> PretrainingResult:
    """Pretrain a model on a corpus and save it.

    Args:
        corpus: A file, directory or glob, a `HubDataset`, a `datasets` dataset or an iterator of texts; or a list of
            such sources.
        output_dir: The directory for the model and its checkpoints. An unfinished run there is resumed.
        **settings: The flags of `rce-hf pretrain`: fields of `PretrainOptions`, `RCEConfig` and `TrainingArguments`.

    Returns:
        The trained model, its tokenizer and its held-out metrics.
    """
    training_config = resolve_options(settings)
    # `run_command` calls `build_trainer` to load the data and build the model. It then trains and saves.
    trainer = run_command(build_trainer, corpus, training_config, output_dir, FLAG_RULES)
    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    return PretrainingResult(model.eval(), trainer.processing_class, trainer.held_out_metrics)


def build_trainer(
    sources: Sequence[Source],
    training_config: TrainingConfig[PretrainOptions],
    args: TrainingArguments,
    run_directory: RunDirectory,
) -> PretrainingTrainer:
    """Load the corpora, and build the model and its trainer.

    Args:
        sources: The text sources.
        training_config: The resolved settings. Options that depend on the backbone or the corpus are set in place.
        args: The training arguments. The step count and the logging, evaluation and save intervals are set in place.
        run_directory: The output directory, which also holds the run's temporary files.

    Returns:
        A trainer that has not started.
    """
    options = training_config.options
    scratch_directory = run_directory.scratch_directory

    # Validate the settings first, because reading the corpora can take long.
    explicit_noise = options.build_noise()
    config, tokenizer_settings = build_config(training_config)
    if config.backbone.model_type not in CAUSAL_BACKBONES:
        options.one_way_share = 0.0

    # Load the corpora.
    word_splitter = build_tokenizer(config, tokenizer_settings, [])
    corpora, word_counts = load_corpora(sources, word_splitter, training_config, args, scratch_directory)
    training_parts, held_out_parts = zip(*(corpus.split_held_out() for corpus in corpora), strict=True)
    if config.next_sentence and not any(part.estimate_paired_fraction() for part in training_parts):
        logger.info("No document has two sentences, so next-sentence prediction is off.")
        config.next_sentence = False

    # Build the model.
    set_seed(args.seed)
    tokenizer = build_tokenizer(config, tokenizer_settings, list(word_counts))
    model = build_model(config, tokenizer, list(word_counts.values()), options)
    if options.count_start and config.use_memory and options.init is None:
        texts = [sample_sentences(part) for part in training_parts]
        initialize_memory_from_counts(
            model.embedding, config, tokenizer, texts, options.weights, args, scratch_directory
        )
    speed_up_attention(model.stock_model, args)

    # Set the length of the run, and the regularization that depends on it.
    training_word_count = plan_training_length(training_config, args, corpora, config.next_sentence)
    epoch_count = training_word_count / sum(corpus.summary.words for corpus in corpora)
    options.set_default_regularization(epoch_count)
    hardware = describe_hardware(args)
    logger.info(
        f"Training {model.num_parameters():,} parameters for {args.max_steps:,} steps, which read about "
        f"{training_word_count:,} words ({epoch_count:.2g} times the corpus), on {hardware}."
    )
    if options.one_way_share:
        causal_step_count = options.one_way_share * args.max_steps
        logger.info(f"Until step {causal_step_count:,.0f}, training predicts next and previous words, not masked ones.")

    # Build the trainer.
    summaries = [corpus.summary for corpus in corpora]
    run_settings = collect_run_settings(
        training_config, args, model.config, summaries, **tokenizer_settings, **get_backbone_settings(config)
    )
    return PretrainingTrainer(
        model=model,
        args=args,
        processing_class=tokenizer,
        data_collator=_build_collator(tokenizer, options, args, explicit_noise or options.build_noise()),
        train_dataset=_build_train_dataset(training_parts, tokenizer, options, args, config.next_sentence),
        eval_dataset=_build_eval_dataset(held_out_parts, tokenizer, args, config.next_sentence),
        callbacks=[ProgressCallback(describe_metrics)],
        build_optimizer=partial(build_optimizer, args=args, options=options),
        run_directory=run_directory,
        run_metadata={"settings": run_settings, "hardware": hardware, "words_read": training_word_count},
    )


def _build_collator(
    tokenizer: RCETokenizer, options: PretrainOptions, args: TrainingArguments, noise: Noise | None
) -> RCEDataCollator:
    pads_to_multiple = args.bf16 and options.max_length % _BF16_PADDING_MULTIPLE == 0
    return RCEDataCollator(
        tokenizer,
        mlm_probability=options.mlm_probability,
        mask_replace_prob=options.mask_replace_prob,
        random_replace_prob=options.random_replace_prob,
        pad_to_multiple_of=_BF16_PADDING_MULTIPLE if pads_to_multiple else None,
        noise=noise,
        word_dropout=options.word_dropout or 0.0,
        deduplicate=args.torch_compile or args.device.type != "cpu",
    )


def _build_train_dataset(
    parts: Sequence[CorpusPart],
    tokenizer: RCETokenizer,
    options: PretrainOptions,
    args: TrainingArguments,
    next_sentence: bool,
) -> SentencePairs:
    return SentencePairs(
        parts,
        tokenizer,
        length=args.max_steps * count_examples_per_step(args),
        # The examples then do not depend on how a step is split between processes and accumulation.
        batch_size=count_examples_per_step(args),
        weights=options.weights,
        next_sentence=next_sentence,
        one_way_share=options.one_way_share,
        seed=get_data_seed(args),
    )


def _build_eval_dataset(
    parts: Sequence[CorpusPart], tokenizer: RCETokenizer, args: TrainingArguments, next_sentence: bool
) -> ConcatDataset[dict[str, Any]] | None:
    datasets = [
        SentencePairs([part], tokenizer, length=len(part), batch_size=args.eval_batch_size, next_sentence=next_sentence)
        for part in parts
        if len(part) > 0
    ]
    return ConcatDataset(datasets) if datasets else None
