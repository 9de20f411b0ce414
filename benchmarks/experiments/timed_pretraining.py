"""Pretraining within a time budget that includes reading, counting, training and saving.

`settings` are the keyword arguments of `rce_hf.pretrain`. If they contain "pieces", a vocabulary size, they select the
WordPiece baseline.
"""

import tempfile
import time

import numpy as np
import torch
from baselines import wordpiece
from transformers import TrainerCallback

import rce_hf
from rce_hf.data.pairs import BATCHES_PER_POOL
from rce_hf.hardware import reuse_freed_memory
from support.helpers import build_pretraining_trainer

ESTIMATED_STEPS_PER_SECOND = 7
QUIET_SETTINGS = {"eval_strategy": "no", "save_strategy": "no", "disable_tqdm": True}


class StepTimer(TrainerCallback):
    def __init__(self):
        self.end_times = []

    def on_step_end(self, *_, **__):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.end_times.append(time.perf_counter())


def build_system_trainer(corpus, output_directory, settings):
    if "pieces" in settings:
        return wordpiece.build_baseline_trainer(corpus, output_directory, **settings)
    return build_pretraining_trainer(corpus, output_directory, **settings)


def get_sentence_pairs(trainer):
    dataset = trainer.train_dataset
    return dataset.pairs if isinstance(dataset, wordpiece.TokenizedPairs) else dataset


def pretrain_system(corpus, output_directory, settings):
    """Return the "seconds" and "steps" of the run, and for RCE also its held-out metrics."""
    start_time = time.perf_counter()
    settings = QUIET_SETTINGS | settings
    if "pieces" in settings:
        metrics = {"step": wordpiece.pretrain_baseline(corpus, output_directory, **settings)}
    else:
        metrics = rce_hf.pretrain(corpus, output_directory, overwrite_output_dir=True, **settings).held_out
    return metrics | {"seconds": time.perf_counter() - start_time, "steps": metrics["step"]}


def measure_pilot_run(corpus, budget_seconds, settings):
    """Return the setup seconds and the seconds per step, from the start of a run of about `budget_seconds`."""
    settings = QUIET_SETTINGS | settings | {"max_steps": budget_seconds * ESTIMATED_STEPS_PER_SECOND}
    with tempfile.TemporaryDirectory() as output_directory:
        start_time = time.perf_counter()
        trainer = build_system_trainer(corpus, output_directory, settings)
        setup_seconds = time.perf_counter() - start_time
        # A pool contains batches of all lengths. The first pool is the warm-up and the second is timed, so move the
        # change of objective to the same fraction of the second pool as it has in a full run.
        trainer.args.max_steps = 2 * BATCHES_PER_POOL
        pairs = get_sentence_pairs(trainer)
        pairs.one_way_share = (1 + pairs.one_way_share) * BATCHES_PER_POOL * pairs.batch_size / pairs.length
        reuse_freed_memory()
        timer = StepTimer()
        trainer.add_callback(timer)
        trainer.train()
    return setup_seconds, float(np.diff(timer.end_times)[-BATCHES_PER_POOL:].mean())


def estimate_max_steps(budget_seconds, pilot_timing):
    setup_seconds, step_seconds = pilot_timing
    return int((budget_seconds - setup_seconds) / step_seconds)
