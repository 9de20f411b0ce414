"""The progress bar and the log lines of a training run."""

import time
from collections.abc import Callable
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from rce_hf.utils.logging import get_logger

logger = get_logger(__name__)

# The first steps are slower, so they are not timed.
_WARM_UP_STEPS = 2
# The remaining time is estimated after this many seconds or this fraction of the steps, whichever comes first.
_TIMED_SECONDS = 4
_TIMED_STEP_FRACTION = 0.05
# A duration of this many seconds or minutes is shown in the next larger unit.
_UNIT_THRESHOLD = 100


class ProgressCallback(TrainerCallback):
    """Logs the estimated duration, the training loss and the held-out metrics, and shows a bar on a terminal.

    Args:
        describe_metrics: Formats the metrics of an evaluation as one line.
    """

    def __init__(self, describe_metrics: Callable[[dict[str, float]], str]) -> None:
        self.describe_metrics = describe_metrics
        self._first_timed_step = 0
        self._timer_start: float | None = None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # With `disable=None`, tqdm shows the bar only on a terminal.
        disable = True if args.disable_tqdm or not state.is_world_process_zero else None
        self._bar = tqdm(total=state.max_steps, initial=state.global_step, disable=disable, leave=False, smoothing=0.01)
        self._first_timed_step = state.global_step + _WARM_UP_STEPS

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._bar.update()
        if state.global_step == self._first_timed_step and state.is_world_process_zero:
            self._timer_start = time.monotonic()
        elif self._timer_start is not None:
            elapsed_seconds = time.monotonic() - self._timer_start
            timed_step_count = state.global_step - self._first_timed_step
            if elapsed_seconds > _TIMED_SECONDS or timed_step_count / state.max_steps >= _TIMED_STEP_FRACTION:
                remaining_seconds = elapsed_seconds / timed_step_count * (state.max_steps - state.global_step)
                logger.info(f"Expected time: about {_format_duration(remaining_seconds)}.")
                self._timer_start = None

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any
    ) -> None:
        if not state.is_world_process_zero:
            return
        if "loss" in logs:
            logger.info(f"Step {state.global_step:,} of {state.max_steps:,}: training loss {logs['loss']:.3f}")
        elif "eval_runtime" in logs:
            logger.info(f"  Held out: {self.describe_metrics(logs)}")

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._bar.close()


def _format_duration(seconds: float) -> str:
    if seconds < _UNIT_THRESHOLD:
        return f"{seconds:.0f} s"
    minutes = seconds / 60
    if minutes < _UNIT_THRESHOLD:
        return f"{minutes:.0f} min"
    return f"{minutes / 60:.1f} h"
