"""Do the GPU tests pass, and how fast is RCE on a GPU, compared with subword models?

python benchmarks/gpu.py [--small] [--baseline_tokenizer DIRECTORY]

It uses no network. `--small` runs the same code on tiny models and Python's documentation, on any machine.
"""

import os

# Before torch is imported: the usual check for CUDA would break the forked processes.
os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false")
# The workloads compile concurrently, and occupy all cores already.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from baselines.wordpiece import train_tokenizer
from gpu_sections.classification import measure_classifier
from gpu_sections.pretraining import measure_pretraining
from gpu_sections.scheduling import run_workloads
from harness.data import MULTILINGUAL_BERT, get_corpus_path, read_corpus_lines
from harness.tables import print_header, print_row
from speed_sections.pretraining_steps import BERT_MASKING
from transformers import AutoTokenizer

from support.helpers import ROOT, SMALL_BACKBONE, SMALL_EMBEDDING, write_python_docs

PRETRAINING_SYSTEMS = ("rce", "targets_only", "transformers")
CLASSIFIER_TASKS = {"Inference": False, "Fine-tuning": True}
LANGUAGES = ("fo", "uz", "ko", "ne", "fi")
MAX_WORKER_COUNT = 8


@dataclass
class Scale:
    """The inputs and sizes of a run. `arguments` are `TrainingArguments` for all systems."""

    pretraining_corpus: Path
    pretraining_cases: dict
    step_count: int
    classifier_size: dict
    classifier_corpora: dict
    classifier_batch_sizes: tuple
    baseline_tokenizer: object
    arguments: dict


def build_full_scale(baseline_tokenizer):
    masking = BERT_MASKING | {"noise": 0.0}
    return Scale(
        pretraining_corpus=get_corpus_path("fo"),
        pretraining_cases={
            "small, the default, 32 pairs": {},
            "small, 15% masked, 512 pairs": masking | {"per_device_train_batch_size": 512},
            "base, 15% masked, 128 pairs": masking | {"size": "base"},
        },
        step_count=64,
        classifier_size={"size": "base"},
        classifier_corpora={language: read_corpus_lines(language) for language in LANGUAGES},
        classifier_batch_sizes=(32, 512),
        baseline_tokenizer=AutoTokenizer.from_pretrained(baseline_tokenizer),
        arguments={
            "torch_compile": True,
            "bf16": True,
            "logging_nan_inf_filter": False,
            "accelerator_config": {"non_blocking": True},
            "dataloader_num_workers": min(MAX_WORKER_COUNT, os.cpu_count()),
        },
    )


def build_small_scale(directory):
    corpus = write_python_docs(directory / "docs.txt", topics=25)
    lines = [line for line in corpus.read_text(encoding="utf-8").splitlines() if line]
    size = SMALL_EMBEDDING | SMALL_BACKBONE | {"num_hidden_layers": 1, "char_layers": 1}
    return Scale(
        pretraining_corpus=corpus,
        pretraining_cases={"tiny, 4 pairs": size | BERT_MASKING | {"per_device_train_batch_size": 4}},
        step_count=2,
        classifier_size=size,
        classifier_corpora={"en": lines},
        classifier_batch_sizes=(4,),
        baseline_tokenizer=train_tokenizer(lines, 500),
        arguments={"torch_compile_backend": "eager", "bf16": False},
    )


def list_workloads(scale):
    workloads = {}
    for case, settings in scale.pretraining_cases.items():
        for system in PRETRAINING_SYSTEMS:
            arguments = (system, scale.pretraining_corpus, settings | scale.arguments, scale.step_count)
            workloads[case, system] = (measure_pretraining, *arguments)
    for task, is_training in CLASSIFIER_TASKS.items():
        for system, tokenizer in (("rce", None), ("transformers", scale.baseline_tokenizer)):
            data = (scale.classifier_corpora, scale.classifier_batch_sizes, scale.arguments)
            workloads[task, system] = (measure_classifier, is_training, scale.classifier_size, tokenizer, *data)
    return workloads


def get_best_speed(speeds, label):
    return max(speeds[label, False], speeds[label, True])


def format_speeds(speeds, labels):
    """Format the eager and the compiled speed, each as the mean over `labels`."""
    means = (statistics.mean(speeds[label, is_compiled] for label in labels) for is_compiled in (False, True))
    return " / ".join(f"{mean:,.0f}" for mean in means)


def format_baseline(rce_speeds, baseline_speeds, labels):
    """Append the mean ratio over `labels`, with each system in its faster mode."""
    ratio = statistics.mean(
        get_best_speed(rce_speeds, label) / get_best_speed(baseline_speeds, label) for label in labels
    )
    return f"{format_speeds(baseline_speeds, labels)} ({ratio:.2f}x)"


def print_tables(scale, results):
    print_header("Pretraining, words/s, eager / compiled", "RCE", "Logits at targets only", "`BertForPreTraining`")
    for case in scale.pretraining_cases:
        rce_speeds, *baselines = (results[case, system] for system in PRETRAINING_SYSTEMS)
        cells = [format_baseline(rce_speeds, speeds, [""]) for speeds in baselines]
        print_row(case, format_speeds(rce_speeds, [""]), *cells)
    print_header(f"Mean of {', '.join(scale.classifier_corpora)}, words/s, eager / compiled", "RCE", "WordPiece BERT")
    for task in CLASSIFIER_TASKS:
        rce_speeds = results[task, "rce"]
        for batch_size in scale.classifier_batch_sizes:
            labels = [(batch_size, language) for language in scale.classifier_corpora]
            baseline_cell = format_baseline(rce_speeds, results[task, "transformers"], labels)
            print_row(f"{task}, {batch_size} sentences", format_speeds(rce_speeds, labels), baseline_cell)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="use tiny models, and no data from RCE_DATA")
    parser.add_argument("--baseline_tokenizer", default=MULTILINGUAL_BERT, help="a directory, or a name in the cache")
    options = parser.parse_args()
    if not options.small and not torch.cuda.is_available():
        sys.exit("There is no CUDA device. Pass --small to run on the CPU.")
    start_time = time.perf_counter()
    failures = []

    def run_gpu_tests():
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", ROOT / "tests/integration/test_cuda.py"]
        if subprocess.run(command, check=False).returncode:
            failures.append("the tests")

    results = {}
    with tempfile.TemporaryDirectory() as directory:
        scale = build_small_scale(Path(directory)) if options.small else build_full_scale(options.baseline_tokenizer)
        for key, result in run_workloads(list_workloads(scale), run_gpu_tests):
            print(f"{time.perf_counter() - start_time:.0f} s, {', '.join(key)}: {result}", file=sys.stderr, flush=True)
            if isinstance(result, str):
                failures.append(" ".join(key))
            else:
                results[key] = result
        if len(results) == len(list_workloads(scale)):
            print_tables(scale, results)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"\n{device}, torch {torch.__version__}, {time.perf_counter() - start_time:.0f} s")
    if failures:
        sys.exit(f"Failed: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
