"""Pretraining throughput, for RCE and for two WordPiece BERTs with the same backbone.

The systems are "rce"; "targets_only", which has RCE's optimizer and batches and computes logits only at its targets;
and "transformers", an unmodified `BertForPreTraining` with AdamW and shuffled batches.
"""

import random
import tempfile
from dataclasses import dataclass

import torch
from experiments.timed_pretraining import QUIET_SETTINGS, StepTimer, build_system_trainer, get_sentence_pairs
from harness.data import get_corpus_path, split_into_chunks
from harness.measurement import get_peak_megabytes
from harness.tables import print_header, print_row
from transformers import BertForPreTraining, Trainer

from rce_hf.data.pairs import BATCHES_PER_POOL
from rce_hf.hardware import reuse_freed_memory, speed_up_attention
from rce_hf.pretraining.options import PRESETS
from speed_sections.comparison import BASELINE_VOCABULARY_SIZE, DEVICE, compare_systems, format_baseline_speed

STEP_COUNT_MULTIPLIER = 1 if DEVICE == "cpu" else 8
SHORT_WARM_UP_STEPS = 2


@dataclass(frozen=True)
class StepCase:
    """A row of the table. `settings` are those of `rce_hf.pretrain`, and the step counts are those timed on a CPU."""

    language: str
    settings: dict
    step_count: int
    # The "transformers" system is too slow for `step_count`. With 0, it is skipped.
    transformers_step_count: int = 0


PAPER_SIZE = {
    name: PRESETS["paper"][name] for name in ("hidden_size", "intermediate_size", "per_device_train_batch_size")
}
BASE_SIZE = {"size": "base", "per_device_train_batch_size": 64}
BERT_MASKING = {"one_way_share": 0.0, "mlm_probability": 0.15}
STEP_CASES = {
    "The paper's size, 15% masked": StepCase("la", PAPER_SIZE | BERT_MASKING, 128, 32),
    "`--preset paper`": StepCase("la", {"preset": "paper"}, 128, 32),
    "`--size small`, the default": StepCase("la", {}, 64, 8),
    **{
        f"`--size base`, 15% masked, {language}": StepCase(language, BASE_SIZE | BERT_MASKING, 4)
        for language in ("fo", "uz", "ne")
    },
}


def _build_transformers_trainer(wordpiece_trainer):
    """Return a `Trainer` for a copy of the baseline's `BertForPreTraining`, on examples tokenized in advance."""
    source = wordpiece_trainer.model.pretraining_model
    model = BertForPreTraining(source.config)
    model.load_state_dict(source.state_dict())
    for module, source_module in zip(model.modules(), source.modules(), strict=True):
        if isinstance(module, torch.nn.Dropout):
            module.p = source_module.p
    speed_up_attention(model, wordpiece_trainer.args)
    examples = wordpiece_trainer.train_dataset
    for example in examples:
        example.pop("direction", None)
    return Trainer(model, wordpiece_trainer.args, wordpiece_trainer.data_collator.masking_collator, examples)


def build_step_trainer(system, corpus, output_directory, settings, step_count):
    """Return a system's `Trainer` for `step_count` steps, and the number of words in each step."""
    settings = QUIET_SETTINGS | settings
    settings |= {"max_steps": max(step_count, BATCHES_PER_POOL), "count_start": False, "logging_strategy": "no"}
    if system != "rce":
        settings |= {"pieces": BASELINE_VOCABULARY_SIZE, "use_sampled_softmax": False}
    trainer = build_system_trainer(corpus, output_directory, settings)
    pairs = get_sentence_pairs(trainer)
    batch_size = trainer.args.train_batch_size
    example_indices = range(step_count * batch_size)
    if system == "transformers":
        example_indices = random.Random(0).sample(range(len(pairs)), len(example_indices))
    # Examples are sampled in pools, so they are fastest to read in order.
    ordered_indices = sorted(example_indices)
    word_counts = {index: sum(map(len, pairs.sample_pair(index)[:2])) for index in ordered_indices}
    if system != "rce":
        examples = dict(zip(ordered_indices, trainer.train_dataset.__getitems__(ordered_indices), strict=True))
        trainer.train_dataset = [examples[index] for index in example_indices]
    if system == "transformers":
        trainer = _build_transformers_trainer(trainer)
    trainer.args.max_steps = step_count
    return trainer, [sum(map(word_counts.get, batch)) for batch in split_into_chunks(example_indices, batch_size)]


def measure_pretraining_steps(system, case):
    """Return the words per second through `Trainer`, including data loading, and the peak memory in MB."""
    timed_steps = case.transformers_step_count if system == "transformers" else case.step_count
    timed_steps *= STEP_COUNT_MULTIPLIER
    # A pool of batches contains all sequence lengths, so it is the warm-up wherever the run is long enough.
    is_short_run = system == "transformers" or timed_steps < BATCHES_PER_POOL
    warm_up_steps = SHORT_WARM_UP_STEPS if is_short_run else BATCHES_PER_POOL

    with tempfile.TemporaryDirectory() as output_directory:
        corpus = get_corpus_path(case.language)
        total_steps = warm_up_steps + timed_steps
        trainer, step_word_counts = build_step_trainer(system, corpus, output_directory, case.settings, total_steps)
        timer = StepTimer()
        # The first callback is `DefaultFlowCallback`, which ends the run.
        trainer.callback_handler.callbacks[1:] = [timer]
        reuse_freed_memory()
        trainer.train()
    seconds = timer.end_times[-1] - timer.end_times[warm_up_steps - 1]
    return sum(step_word_counts[warm_up_steps:]) / seconds, get_peak_megabytes()


def report_pretraining_steps():
    print_header("Words per second", "RCE", "Logits at targets only", "`BertForPreTraining`", "Peak MB")
    for label, case in STEP_CASES.items():
        systems = ["rce", "targets_only"]
        if case.transformers_step_count:
            systems.append("transformers")
        results = compare_systems(f"steps {label}", measure_pretraining_steps, systems, case)
        (rce_speed, *baseline_speeds), peaks = zip(*results, strict=True)
        cells = [format_baseline_speed(speed, rce_speed) for speed in baseline_speeds]
        if not case.transformers_step_count:
            cells.append("")
        print_row(label, round(rce_speed), *cells, ", ".join(f"{peak:,.0f}" for peak in peaks))
