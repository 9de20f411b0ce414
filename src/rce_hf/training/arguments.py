"""Builds the `TrainingArguments` of a run, and sets its step count and intervals."""

import math
import os
from typing import Any

from transformers import TrainingArguments
from transformers.trainer_utils import IntervalStrategy, SaveStrategy

from rce_hf.hardware import apply_precision_flags, get_device_arguments
from rce_hf.training.options import TrainingConfig
from rce_hf.utils.errors import InputError
from rce_hf.utils.logging import get_logger

logger = get_logger(__name__)

# By default, a run logs, evaluates and saves this many times, or more often if the interval exceeds the maximum.
_DEFAULT_INTERVAL_COUNT = 10
_MAX_DEFAULT_INTERVAL_STEPS = 2000
_SAVE_ARGUMENTS = {"save_strategy", "save_steps", "save_total_limit"}
# These follow a held-out loss, which not every run has, and which rises in the causal phase of pretraining.
_METRIC_SCHEDULERS = ("reduce_lr_on_plateau", "greedy")
# The only value that the commands support for each of these arguments.
_FIXED_ARGUMENTS: dict[str, Any] = {
    "auto_find_batch_size": False,
    "average_tokens_across_devices": True,
    "deepspeed": None,
    "do_eval": True,
    "do_predict": False,
    "do_train": True,
    "hub_always_push": False,
    "hub_strategy": "end",
    "ignore_data_skip": False,
    "include_for_metrics": [],
    "label_names": None,
    "label_smoothing_factor": 0,
    "length_column_name": None,
    "liger_kernel_config": None,
    "load_best_model_at_end": False,
    "optim_target_modules": None,
    "remove_unused_columns": False,
    "save_only_model": False,
    "train_sampling_strategy": None,
    "use_cache": False,
    "use_liger_kernel": False,
}
# With these arguments, `Trainer` would cast the weights in place or replace the SIGTERM handler.
DISABLED_ARGUMENTS = {"bf16_full_eval": False, "fp16_full_eval": False, "enable_jit_checkpoint": False}
# The arguments that affect the trained weights.
WEIGHT_AFFECTING_ARGUMENTS = (
    "max_steps",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "world_size",
    "learning_rate",
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
    "warmup_steps",
    "optim",
    "optim_args",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "max_grad_norm",
    "seed",
    "data_seed",
)


def build_training_arguments(
    training_config: TrainingConfig[Any], output_dir: str | os.PathLike[str]
) -> TrainingArguments:
    """Validate and build the arguments of `Trainer`, with defaults for the available device.

    Args:
        training_config: The resolved settings of the run.
        output_dir: The run's output directory.

    Returns:
        Arguments whose step count and intervals are still to be set by `set_training_length`.
    """
    arguments = training_config.arguments
    for name, supported_value in _FIXED_ARGUMENTS.items():
        if arguments.get(name) not in (None, supported_value):
            raise InputError(f"--{name} {arguments[name]} does not work with this command.")
    scheduler = getattr(arguments.get("lr_scheduler_type"), "value", arguments.get("lr_scheduler_type"))
    if scheduler in _METRIC_SCHEDULERS:
        raise InputError(f"--lr_scheduler_type {scheduler} does not work with this command, whose length is fixed.")
    defaults = {"ddp_find_unused_parameters": False, "ddp_broadcast_buffers": False, **get_device_arguments(arguments)}
    # `Trainer` would upload the entire output directory, including the stored corpus. `upload_model` is used instead.
    forced_arguments = {"output_dir": os.fspath(output_dir), "push_to_hub": False, "remove_unused_columns": False}
    try:
        args = TrainingArguments(**defaults | arguments | forced_arguments | DISABLED_ARGUMENTS)
    except ValueError as error:
        raise InputError(str(error)) from error
    apply_precision_flags(args)
    return args


def get_data_seed(args: TrainingArguments) -> int:
    """Return the seed of a run's examples.

    Args:
        args: The run's arguments.

    Returns:
        `data_seed`, or `seed` if that is not set.
    """
    return args.seed if args.data_seed is None else args.data_seed


def count_examples_per_step(args: TrainingArguments) -> int:
    """Compute the effective batch size.

    Args:
        args: The run's training arguments.

    Returns:
        The number of examples in one optimizer step, over all processes and accumulated batches.
    """
    return args.train_batch_size * args.gradient_accumulation_steps * args.world_size


def set_training_length(
    args: TrainingArguments,
    overrides: dict[str, Any],
    default_steps: float,
    *,
    epoch_size: int,
    has_evaluation: bool,
    is_short_run: bool = False,
) -> None:
    """Set `max_steps`, and the strategies and intervals of logging, evaluation and saving.

    Args:
        args: The run's training arguments, which are modified in place.
        overrides: The settings that the user passed.
        default_steps: The step count to use if neither `max_steps` nor `num_train_epochs` is set.
        epoch_size: The number of examples in one pass over the data.
        has_evaluation: Whether the run has evaluation data.
        is_short_run: Whether a run of `default_steps` takes only seconds, and so needs no checkpoints by default.
    """
    steps_per_epoch = epoch_size / count_examples_per_step(args)
    if args.max_steps <= 0:
        step_count = args.num_train_epochs * steps_per_epoch if "num_train_epochs" in overrides else default_steps
        args.max_steps = math.ceil(step_count)
    if args.max_steps <= 0:
        raise InputError("The run has no steps. --num_train_epochs must be positive.")

    strategies = {action: overrides.get(f"{action}_strategy", "steps") for action in ("logging", "eval", "save")}
    if is_short_run and args.max_steps <= math.ceil(default_steps) and _SAVE_ARGUMENTS.isdisjoint(overrides):
        strategies["save"] = "no"
    if not has_evaluation:
        if strategies["eval"] != "no" and overrides.keys() & {"eval_steps", "eval_strategy"}:
            logger.info(
                "--eval_steps and --eval_strategy have no effect: the corpus is too small to hold out any text."
            )
        strategies["eval"] = "no"
    _set_intervals(args, strategies, overrides, steps_per_epoch)


def _set_intervals(
    args: TrainingArguments, strategies: dict[str, str], overrides: dict[str, Any], steps_per_epoch: float
) -> None:
    """Convert each strategy to `"steps"` or `"no"`, because `Trainer` sees the entire run as one epoch."""
    default_interval = min(math.ceil(args.max_steps / _DEFAULT_INTERVAL_COUNT), _MAX_DEFAULT_INTERVAL_STEPS)
    for action, strategy in strategies.items():
        if strategy == "epoch":
            interval = math.ceil(steps_per_epoch)
        else:
            interval = overrides.get(f"{action}_steps") or default_interval
        strategy_class = SaveStrategy if action == "save" else IntervalStrategy
        setattr(args, f"{action}_strategy", strategy_class("no" if strategy == "no" else "steps"))
        setattr(args, f"{action}_steps", interval)
