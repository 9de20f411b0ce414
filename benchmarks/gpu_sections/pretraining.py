"""Pretraining throughput, eager and compiled, for the systems of `speed.py steps`."""

import tempfile

from speed_sections.pretraining_steps import build_step_trainer

from gpu_sections.scheduling import Window, attach_timer


def measure_pretraining(wait_for_turn, system, corpus, settings, step_count):
    """Return the words per second through `Trainer`, including data loading, by `("", is_compiled)`."""
    # The untimed windows use up the batches that were prefetched, and plan attention for each length.
    windows = [
        Window(step_count, is_compiled=True),
        Window(step_count // 2, is_compiled=True),
        Window(step_count, is_compiled=True, label=""),
        Window(step_count // 2, is_compiled=False),
        Window(step_count, is_compiled=False, label=""),
    ]
    with tempfile.TemporaryDirectory() as output_directory:
        total_steps = sum(window.step_count for window in windows)
        trainer, step_word_counts = build_step_trainer(system, corpus, output_directory, settings, total_steps)
        first_step = 0
        for window in windows:
            window.word_count = sum(step_word_counts[first_step : first_step + window.step_count])
            first_step += window.step_count
        timer = attach_timer(trainer, windows, wait_for_turn)
        trainer.train()
    return timer.speeds
