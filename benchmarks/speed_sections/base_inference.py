"""Inference throughput at base size, for RCE, multilingual BERT and CANINE."""

import copy
import random
import time

import numpy as np
from harness.data import MULTILINGUAL_BERT, count_words, read_corpus_lines, split_into_chunks
from harness.measurement import get_peak_megabytes
from harness.tables import print_header, print_row
from matplotlib.figure import Figure
from transformers import AutoModel, AutoTokenizer, logging

import rce_hf
from rce_hf.pretraining.build import build_config
from rce_hf.pretraining.options import resolve_options
from speed_sections.comparison import DEVICE, compare_systems, format_baseline_speed
from speed_sections.inference import wrap_text_inference, wrap_with_rce_kernel

BASELINES = (MULTILINGUAL_BERT, "google/canine-c")
BASELINE_LABELS = [checkpoint.partition("/")[2] for checkpoint in BASELINES]
LANGUAGES = ("fo", "uz", "ko", "ne", "fi", "en")
SENTENCE_COUNT = 192 if DEVICE == "cpu" else 4096
BATCH_SIZE = 16 if DEVICE == "cpu" else 128
PLOT_PATH = "docs/inference.png"


def measure_base_inference(system, language, sentence_count=SENTENCE_COUNT, batch_size=BATCH_SIZE):
    """Time two passes from text to hidden states. `system` is "rce" or the name of a checkpoint.

    Returns the words per second of each pass, and the peak memory in MB after the first. In the second pass, RCE has
    a warm tokenizer cache, and a baseline uses RCE's matrix kernel.
    """
    logging.set_verbosity_error()
    if system == "rce":
        tokenizer = rce_hf.RCETokenizer()
        model = rce_hf.RCEModel(build_config(resolve_options({"size": "base"}))[0])
    else:
        tokenizer = AutoTokenizer.from_pretrained(system)
        model = AutoModel.from_pretrained(system)
    warm_up_line, *lines = random.Random(0).sample(read_corpus_lines(language), sentence_count + 1)
    # Sort by this system's sequence lengths to minimize its padding. Use a copy to keep the tokenizer's cache empty.
    lengths = dict(zip(lines, map(len, copy.deepcopy(tokenizer)(lines)["input_ids"]), strict=True))
    batches = split_into_chunks(sorted(lines, key=lengths.get), batch_size)
    word_count = count_words(lines)

    def measure_pass(run_model):
        run_model([warm_up_line])
        start_time = time.perf_counter()
        for batch in batches:
            run_model(batch)
        return word_count / (time.perf_counter() - start_time)

    run_model = wrap_text_inference(tokenizer, model)
    first_speed = measure_pass(run_model)
    peak_megabytes = get_peak_megabytes()
    second_speed = measure_pass(run_model if system == "rce" else wrap_with_rce_kernel(run_model))
    return first_speed, second_speed, peak_megabytes


def print_speeds(speeds, peaks):
    """`speeds` has the shape (language, system, pass), and `peaks` (language, system). RCE is system 0."""
    baseline_columns = [column for label in BASELINE_LABELS for column in (label, "same kernel")]
    print_header("Words per second", "RCE, cold", "RCE, warm", *baseline_columns)
    speedups = []
    for language, language_speeds in zip(LANGUAGES, speeds, strict=True):
        cold_speed, warm_speed = language_speeds[0]
        baseline_speeds = language_speeds[1:].flatten()
        cells = [format_baseline_speed(speed, cold_speed) for speed in baseline_speeds]
        print_row(language, round(cold_speed), round(warm_speed), *cells)
        if language != "en":
            speedups.append(cold_speed / baseline_speeds)
    print_row("Mean without en", "", "", *(f"{speedup:.2f}x" for speedup in np.mean(speedups, axis=0)))
    print_row("Peak MB", *(cell for peak in peaks.max(axis=0) for cell in (round(peak), "")))


def plot_speeds(speeds, path):
    """`speeds` is as in `print_speeds`."""
    bar_width = 0.27
    figure = Figure((5.5, 3), layout="constrained")
    axes = figure.subplots()
    for index, label in enumerate(["RCE", *BASELINE_LABELS]):
        positions = np.arange(len(LANGUAGES)) + (index - 1) * bar_width
        if label != "RCE":
            axes.bar(positions, speeds[:, index, 1], bar_width, color=f"C{index}", alpha=0.35)
        axes.bar(positions, speeds[:, index, 0], bar_width, color=f"C{index}", label=label)
    axes.set_title("Light bars: the baseline with the same matrix kernel as RCE", fontsize="small")
    axes.set(xticks=range(len(LANGUAGES)), xticklabels=LANGUAGES, ylabel="Words per second, base size")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=130)


def report_base_inference():
    systems = ("rce", *BASELINES)
    results = np.array(
        [compare_systems(f"base {language}", measure_base_inference, systems, language) for language in LANGUAGES]
    )
    speeds = results[..., :2]
    print_speeds(speeds, peaks=results[..., 2])
    plot_speeds(speeds, PLOT_PATH)
