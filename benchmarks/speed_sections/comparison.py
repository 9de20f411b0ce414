"""The device, result cache and measurement protocol that the speed sections share."""

import numpy as np
import torch
from harness.cache import ResultCache, slugify_label
from harness.measurement import run_in_new_process

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUND_COUNT = 3
BASELINE_VOCABULARY_SIZE = 30_522
PADDED_TENSOR_OPTIONS = {"padding": True, "truncation": True, "return_tensors": "pt"}
cache = ResultCache(f"speed-{DEVICE}")


def compare_systems(label, measure, systems, *arguments):
    """Return, for each of `systems`, the medians of the values that `measure(system, *arguments)` returns.

    Each measurement runs in a new process. The systems alternate for `ROUND_COUNT` rounds, because the speed of a
    machine drifts. The result is cached under `label`.
    """

    def measure_medians():
        rounds = [[run_in_new_process(measure, system, *arguments) for system in systems] for _ in range(ROUND_COUNT)]
        return np.median(rounds, axis=0).tolist()

    return cache.compute_in_current_process(slugify_label(label), measure_medians)


def format_baseline_speed(baseline_speed, rce_speed):
    return f"{baseline_speed:,.0f} ({rce_speed / baseline_speed:.2f}x)"
