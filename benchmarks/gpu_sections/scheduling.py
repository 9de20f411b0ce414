"""Compiles all workloads concurrently, and then times them one at a time.

Compilation takes minutes for each model, and timing takes seconds. Each workload is a single `Trainer` run in its own
process, which pauses after its warm-up until it has the machine to itself.
"""

import multiprocessing
import time
import traceback
from dataclasses import dataclass

import torch
from transformers import TrainerCallback, logging

from rce_hf.training.compilation import mark_dynamic_axes


@dataclass
class Window:
    """Consecutive steps in one mode. A window with a `label` is timed, and reads `word_count` words."""

    step_count: int
    is_compiled: bool
    label: str | None = None
    word_count: int = 0


class WindowTimer(TrainerCallback):
    """Switches between compiled and eager execution, and calls `wait_for_turn` after the first window."""

    def __init__(self, windows, wait_for_turn):
        self.windows = windows
        self.wait_for_turn = wait_for_turn
        self.speeds = {}
        self.window_index = 0
        self.start_window()

    def start_window(self):
        window = self.windows[self.window_index]
        torch.compiler.set_stance("default" if window.is_compiled else "force_eager")
        self.remaining_steps = window.step_count
        self.start_time = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.remaining_steps -= 1
        if self.remaining_steps:
            return
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        window = self.windows[self.window_index]
        if window.label is not None:
            self.speeds[window.label, window.is_compiled] = window.word_count / (time.perf_counter() - self.start_time)
        if self.window_index == 0:
            torch.cuda.empty_cache()
            self.wait_for_turn()
        self.window_index += 1
        if self.window_index < len(self.windows):
            self.start_window()

    on_prediction_step = on_step_end


def attach_timer(trainer, windows, wait_for_turn, has_dynamic_batch_size=False):
    """Replace the callbacks of `trainer` by a `WindowTimer`, which is returned, and let one compilation suffice."""
    timer = WindowTimer(windows, wait_for_turn)
    # The first callback is `DefaultFlowCallback`, which ends the run.
    trainer.callback_handler.callbacks[1:] = [timer]
    compute_loss = trainer.compute_loss

    def compute_loss_with_dynamic_axes(model, inputs, **kwargs):
        mark_dynamic_axes(inputs)
        for tensor in inputs.values() if has_dynamic_batch_size else ():
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compute_loss(model, inputs, **kwargs)

    trainer.compute_loss = compute_loss_with_dynamic_axes
    return timer


def _run_workload(connection, function, arguments):
    def wait_for_turn():
        connection.send(None)
        connection.recv()

    logging.set_verbosity_error()
    torch.set_num_threads(1)
    try:
        connection.send(function(wait_for_turn, *arguments))
    except Exception:
        connection.send(traceback.format_exc())


def run_workloads(workloads, run_during_compilation):
    """Yield each key of `workloads` with its `WindowTimer.speeds`, or with the traceback of its failure.

    `workloads` maps keys to `(function, *arguments)`. Each function gets `wait_for_turn` before its arguments.
    """
    context = multiprocessing.get_context("fork")
    processes = {}
    for key, (function, *arguments) in workloads.items():
        connection, child_connection = context.Pipe()
        process = context.Process(target=_run_workload, args=(child_connection, function, arguments))
        process.start()
        child_connection.close()
        processes[key] = process, connection
    try:
        run_during_compilation()
        errors = {key: connection.recv() for key, (_, connection) in processes.items()}
        for key, (process, connection) in processes.items():
            if errors[key] is None:
                connection.send(None)
            yield key, errors[key] or connection.recv()
            process.terminate()
    finally:
        for process, _ in processes.values():
            process.kill()
