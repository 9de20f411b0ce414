"""Detects flags that have no effect on a run, and refuses or reports them, so that none is silently ignored."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from types import SimpleNamespace
from typing import Any

from transformers import TrainingArguments

from rce_hf.data.files import find_files
from rce_hf.data.reader import Source, is_stream
from rce_hf.loading import load_config
from rce_hf.model.configuration_rce import RCEConfig
from rce_hf.training.arguments import DISABLED_ARGUMENTS
from rce_hf.training.options import CONFIG_NAMES, TrainingConfig
from rce_hf.utils.errors import InputError
from rce_hf.utils.logging import get_logger

logger = get_logger(__name__)


class Action(Enum):
    """How to handle a flag that has no effect."""

    # Raise an error: the flag requests something that the run cannot do.
    REFUSE = auto()
    # Log a message: the flag configures a disabled component. This lets one set of flags serve several presets.
    REPORT = auto()
    # The flag enables a feature. Raise an error if the user enabled it, and log a message if a default did.
    REFUSE_OR_REPORT_DEFAULT = auto()


REFUSE = Action.REFUSE
REPORT = Action.REPORT
REFUSE_OR_REPORT_DEFAULT = Action.REFUSE_OR_REPORT_DEFAULT


@dataclass(frozen=True)
class Rule:
    """A condition under which some flags have no effect.

    Attributes:
        action: How to handle each of the flags if `condition` holds.
        flags: The flags' names, without dashes and separated by spaces.
        reason: The end of the message "--flag has no effect: ...".
        condition: Takes the namespace that `_collect_settings` describes, and returns a truthy value if the flags have
            no effect. By default they never have one.
    """

    action: Action
    flags: str
    reason: str
    condition: Callable[[SimpleNamespace], object] = lambda run: True


_ADAMW_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused")
_DECODER_OBJECTIVES = ("context_spelling", "identity")
EVALUATION_FLAGS = (
    "eval_steps eval_delay eval_on_start per_device_eval_batch_size eval_accumulation_steps eval_use_gather_object "
    "eval_do_concat_batches batch_eval_metrics prediction_loss_only"
)

_COMMON_RULES = [
    Rule(
        REFUSE,
        "hub_token hub_private_repo hub_revision",
        "nothing is uploaded without --push_to_hub",
        lambda run: not run.overrides.get("push_to_hub"),
    ),
    Rule(REFUSE, "save_strategy", "checkpoints are not ranked", lambda run: run.save_strategy == "best"),
    Rule(REFUSE, "metric_for_best_model greater_is_better", "checkpoints are not ranked"),
    Rule(REFUSE, "max_steps", "a run needs at least one step", lambda run: run.max_steps == 0),
    Rule(
        REFUSE_OR_REPORT_DEFAULT,
        "warmup_steps",
        "--lr_scheduler_type constant has no warm-up, unlike constant_with_warmup",
        lambda run: run.lr_scheduler_type == "constant",
    ),
    Rule(
        REFUSE,
        "lr_scheduler_kwargs",
        "this --lr_scheduler_type takes no arguments",
        lambda run: run.lr_scheduler_type in ("constant", "constant_with_warmup"),
    ),
    Rule(
        REFUSE,
        "optim",
        "--muon trains with Muon and AdamW",
        lambda run: run.muon and run.optim not in _ADAMW_OPTIMIZERS,
    ),
    Rule(
        REFUSE,
        "optim_args",
        "AdamW is configured by --adam_beta1, --adam_beta2 and --adam_epsilon",
        lambda run: run.optim in _ADAMW_OPTIMIZERS,
    ),
    Rule(
        REFUSE,
        "adam_beta1 adam_beta2 adam_epsilon",
        "--optim is not a variant of Adam",
        lambda run: run.optim in ("sgd", "adagrad", "adafactor", "rmsprop"),
    ),
    Rule(REFUSE, "encoding", "no corpus is a file", lambda run: not run.files),
    Rule(
        REPORT,
        "text_column",
        "plain text has no columns, unless its lines are JSON records",
        lambda run: run.has_only_files and all(".txt" in path.suffixes for path in run.files),
    ),
    Rule(REPORT, "bf16_full_eval fp16_full_eval", "evaluation would round the weights that are saved"),
    Rule(REPORT, "enable_jit_checkpoint", "SIGTERM always saves a checkpoint"),
    Rule(REPORT, "num_train_epochs", "--max_steps sets the length", lambda run: run.max_steps > 0),
    Rule(
        REPORT, "logging_steps", "--logging_strategy is not steps", lambda run: not _uses_steps_strategy(run, "logging")
    ),
    Rule(REPORT, "eval_steps", "--eval_strategy is not steps", lambda run: not _uses_steps_strategy(run, "eval")),
    Rule(REPORT, "save_steps", "--save_strategy is not steps", lambda run: not _uses_steps_strategy(run, "save")),
    Rule(REPORT, "eval_delay", "--eval_strategy is no", lambda run: run.overrides.get("eval_strategy") == "no"),
    Rule(
        REPORT,
        "run_name project trackio_space_id trackio_bucket_id trackio_static_space_id",
        "--report_to names no tracker",
        lambda run: not run.report_to,
    ),
    Rule(
        REPORT,
        "ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_timeout "
        "fsdp_config log_level_replica log_on_each_node save_on_each_node",
        "the run has one process",
        lambda run: run.world_size == 1,
    ),
    Rule(
        REPORT,
        "activation_checkpointing_kwargs gradient_checkpointing_kwargs",
        "activation checkpointing is off",
        lambda run: not run.gradient_checkpointing,
    ),
    Rule(REPORT, "dataloader_pin_memory", "the run uses the CPU", lambda run: run.use_cpu),
    Rule(
        REPORT,
        "cnn_symbol_size cnn_filters cnn_highway_layers",
        "the model has no character CNN (--use_cnn)",
        lambda run: not run.use_cnn,
    ),
    Rule(
        REPORT,
        "memory_rows memory_ngram_lengths memory_lr_factor",
        "the model has no n-gram memory (--use_memory)",
        lambda run: not run.use_memory,
    ),
    Rule(
        REPORT,
        "char_layers char_letter_positions",
        "the model has no character transformer (--use_transformer)",
        lambda run: not run.use_transformer,
    ),
    Rule(
        REPORT,
        "char_heads char_intermediate_size char_dropout",
        "the model has no character transformer (--use_transformer) or decoder",
        lambda run: not (run.use_transformer or run.has_decoder),
    ),
    Rule(
        REPORT,
        "char_hidden_size embedding_lr_factor",
        "the model has no character network",
        lambda run: not (run.use_transformer or run.use_cnn or run.has_decoder),
    ),
]

# Rules that only some commands include in their `FLAG_RULES`.
DECODER_RULE = Rule(REPORT, "decoder_layers", "no objective uses a character decoder", lambda run: not run.has_decoder)
MISSPELLINGS_RULE = Rule(
    REFUSE,
    "misspellings",
    "--noise_kinds does not list misspelling",
    lambda run: run.noise_kinds and "misspelling" not in run.noise_kinds,
)
NO_BACKBONE_RULE = Rule(
    REFUSE_OR_REPORT_DEFAULT,
    "activation_checkpointing gradient_checkpointing neftune_noise_alpha",
    "this command trains no backbone",
)
STREAM_RULE = Rule(
    REPORT,
    "word_budget",
    "it limits streamed corpora, and no corpus is streamed",
    lambda run: not any(map(is_stream, run.sources)),
)


def check_flags(
    training_config: TrainingConfig[Any],
    args: TrainingArguments,
    sources: Sequence[Source],
    command_rules: Sequence[Rule],
) -> None:
    """Raise `InputError` for the first flag that is refused. If there is none, log the flags that have no effect.

    Args:
        training_config: The resolved settings of the run.
        args: The run's training arguments.
        sources: The corpora.
        command_rules: The command's own rules, which are checked after those of all commands.
    """
    run = _collect_settings(training_config, args, sources)
    # A flag that matches several rules is reported once.
    messages = {}
    for rule in (*_COMMON_RULES, *command_rules):
        if not rule.condition(run):
            continue
        for name in rule.flags.split():
            if not _is_flag_set(run, name, rule.action):
                continue
            if run.overrides.get(name) is None:
                messages[name] = f"The default --{name} has no effect: {rule.reason}."
            elif rule.action is REPORT:
                messages[name] = f"--{name} has no effect: {rule.reason}."
            else:
                raise InputError(f"--{name} would have no effect: {rule.reason}.")
    for message in messages.values():
        logger.info(message)
    if run.init and (run.preset or "size" in run.overrides):
        logger.info("--preset and --size apply only to the settings that the --init checkpoint does not determine.")


def _is_flag_set(run: SimpleNamespace, name: str, action: Action) -> bool:
    """Whether a flag that enables a feature is on, or any other flag was passed by the user."""
    if action is REFUSE_OR_REPORT_DEFAULT or name in DISABLED_ARGUMENTS:
        # Disabling a feature that is unavailable anyway needs no message.
        return bool(run.overrides.get(name, getattr(run, name, None)))
    return run.overrides.get(name) is not None


def _uses_steps_strategy(run: SimpleNamespace, prefix: str) -> bool:
    return run.overrides.get(f"{prefix}_strategy", "steps") == "steps"


def _collect_settings(
    training_config: TrainingConfig[Any], args: TrainingArguments, sources: Sequence[Source]
) -> SimpleNamespace:
    """Build the argument of `Rule.condition`: the effective value of every flag, and the attributes assigned below."""
    options = training_config.options
    initial_config = load_config(options.init) if options.init else None
    config_fields = {name: getattr(initial_config or RCEConfig, name) for name in CONFIG_NAMES}
    for name, value in training_config.config.items():
        # The checkpoint determines the architecture, but its `mlm_head` can be replaced.
        if initial_config is None or name == "mlm_head":
            config_fields[name] = value

    run = SimpleNamespace(**vars(args) | config_fields | vars(options))
    run.overrides = training_config.overrides
    run.world_size = args.world_size

    paths = [source for source in sources if isinstance(source, str | os.PathLike)]
    run.sources = sources
    run.files = [file for path in paths for file in find_files(path)]
    run.has_only_files = len(paths) == len(sources)

    initial_backbone = None if initial_config is None else initial_config.backbone
    run.init_has_backbone = initial_backbone is not None
    if initial_backbone is not None:
        run.backbone = initial_backbone.model_type

    run.objectives = set(getattr(options, "objective_weights", ()))
    has_mlm_decoder = options.trains_mlm_head and run.mlm_head == "characters"
    run.has_decoder = has_mlm_decoder or not run.objectives.isdisjoint(_DECODER_OBJECTIVES)
    return run
