"""Does `rce-hf pretrain` give a better encoder than a WordPiece BERT that is pretrained for the same time?

python benchmarks/pretraining.py [baseline] [la] [fo] [fi] [ne] [ko] [de] [summary] [curve] [multilingual]

Both are fine-tuned by `rce_hf.evaluate`. The language sections rewrite model_cards/, and `curve` rewrites its plot.
"""

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from common import run_sections
from experiments.pretraining_tasks import prepare_task
from experiments.timed_pretraining import estimate_max_steps, measure_pilot_run, pretrain_system
from harness.cache import ResultCache, slugify_label
from harness.data import MULTILINGUAL_BERT, evaluate_model
from harness.tables import format_score, print_header, print_row
from matplotlib.figure import Figure
from transformers import AutoConfig

from rce_hf.loading import load_model
from rce_hf.pretraining.held_out import describe_metrics

SYSTEMS = ("RCE", "WordPiece")
BUDGET_SECONDS = 600
CURVE_SECONDS = (60, 180)
TRIAL_SECONDS = 150
# The vocabulary sizes and learning rates of the baseline's hyperparameter search.
TRIALS = [
    *((pieces, 1.5e-3) for pieces in (1000, 2000, 4000, 12_000)),
    *((12_000, learning_rate) for learning_rate in (7e-4, 3e-3, 6e-3)),
    *((pieces, 3e-3) for pieces in (30_000, 60_000, 120_000)),
]
TRIAL_ACCURACY_TOLERANCE = 0.01
NOISE_LEVEL = 0.05
TAGGING_LANGUAGES = ("la", "fo", "fi")
TASK_TITLES = {language: f"Tagging, {language}" for language in TAGGING_LANGUAGES}
TASK_TITLES |= {"ne": "NER, ne", "ko": "NSMC, ko", "de": "Next sentence, de"}
UNTRAINED_SETTINGS = {"max_steps": 1, "learning_rate": 0.0, "count_start": False}
VECTORS_ONLY_LABEL = "RCE, word vectors alone"
CURVE_PATH = "docs/learning-curve.png"
BASELINE_CARD_TEMPLATE = """\
# `{name}`

A `BertForPreTraining` with {pieces:,} cased pieces, and the corpus, backbone and training procedure of
[`rce-{language}-600`](rce-{language}-600.md). It was trained by `benchmarks/baselines/wordpiece.py` at a learning
rate of {learning_rate:g}, for {steps:,} steps and {seconds:.0f} s.

"""
cache = ResultCache("pretraining")


@dataclass(frozen=True)
class PretrainedModel:
    """`name` is a directory in the cache, and `metrics` is the result of `pretrain_system`."""

    name: str
    metrics: dict


@dataclass(frozen=True)
class FineTuningResult:
    model: PretrainedModel
    clean_score: dict
    noisy_score: dict

    @property
    def noise_loss(self):
        return self.clean_score["mean"] - self.noisy_score["mean"]


def format_percent(score):
    return format_score(score, digits=1, scale=100)


def run_trial(name, settings):
    """Pretrain on Latin, and return the accuracy on the last third of the training split with the run's metrics."""
    task = prepare_task("la", cache.directory)
    max_steps = estimate_max_steps(TRIAL_SECONDS, measure_pilot_run(task.pretraining_corpus, TRIAL_SECONDS, settings))
    metrics = pretrain_system(task.pretraining_corpus, cache.directory / name, settings | {"max_steps": max_steps})
    train_count = len(task.train_data) * 2 // 3
    result = evaluate_model(
        "tagging", cache.directory / name, task.train_data[:train_count], test=task.train_data[train_count:], seeds=1
    )
    return settings | metrics | {"accuracy": result["scores"]["accuracy"]["mean"]}


def run_trials():
    # Write the corpus before forking, so that parallel trials do not write it at the same time.
    prepare_task("la", cache.directory)
    jobs = {}
    for pieces, learning_rate in TRIALS:
        name = f"trial-{pieces}-{learning_rate}"
        jobs[name] = (run_trial, name, {"pieces": pieces, "learning_rate": learning_rate})
    return list(cache.compute_in_parallel(jobs).values())


def select_settings(system):
    """RCE has its defaults. The baseline has the smallest vocabulary whose accuracy is close to the best trial's.

    A vocabulary that contains every word of a small corpus would leave the pieces of unseen words untrained.
    """
    if system == "RCE":
        return {}
    trials = run_trials()
    min_accuracy = max(trial["accuracy"] for trial in trials) - TRIAL_ACCURACY_TOLERANCE
    candidates = [trial for trial in trials if trial["accuracy"] > min_accuracy]
    best = min(candidates, key=lambda trial: (trial["pieces"], -trial["accuracy"]))
    return {"pieces": best["pieces"], "learning_rate": best["learning_rate"], "min_count": 2}


def pretrain_model(name, language, settings):
    corpus = prepare_task(language, cache.directory).pretraining_corpus
    return PretrainedModel(name, cache.compute_result(name, pretrain_system, corpus, cache.directory / name, settings))


def pretrain_within_budget(system, language, budget_seconds):
    corpus = prepare_task(language, cache.directory).pretraining_corpus
    settings = select_settings(system)
    timing = cache.compute_result(f"pace-{system}-{language}", measure_pilot_run, corpus, BUDGET_SECONDS, settings)
    settings["max_steps"] = estimate_max_steps(budget_seconds, timing)
    if system == "WordPiece":
        # RCE runs for a fixed number of steps, as it does for users. The baseline gets the time that RCE took.
        settings["budget_seconds"] = pretrain_within_budget("RCE", language, budget_seconds).metrics["seconds"]
    return pretrain_model(f"{system}-{language}-{budget_seconds}".lower(), language, settings)


def fine_tune_checkpoint(checkpoint, language, seed_count=3):
    task = prepare_task(language, cache.directory)
    return evaluate_model(task.name, checkpoint, task.train_data, noise=NOISE_LEVEL, seeds=seed_count, **task.options)


def fine_tune_models(models, language):
    """Map a dict of `PretrainedModel` to a dict of `FineTuningResult` with the same keys."""
    jobs = {
        f"tuned-{model.name}": (fine_tune_checkpoint, cache.directory / model.name, language)
        for model in models.values()
    }
    evaluations = cache.compute_in_parallel(jobs)
    metric = "entity_f1" if language == "ne" else "accuracy"
    results = {}
    for key, model in models.items():
        scores = evaluations[f"tuned-{model.name}"]["scores"]
        results[key] = FineTuningResult(model, scores[metric], scores[f"{metric}_noisy"])
    return results


def run_task(language):
    """Return the `FineTuningResult` of each system, and for tagging also of each control, by label."""
    models = {system: pretrain_within_budget(system, language, BUDGET_SECONDS) for system in SYSTEMS}
    if language in TAGGING_LANGUAGES:
        controls = {f"{system}, untrained": select_settings(system) | UNTRAINED_SETTINGS for system in SYSTEMS}
        controls[VECTORS_ONLY_LABEL] = UNTRAINED_SETTINGS | {"count_start": True}
        for label, settings in controls.items():
            models[label] = pretrain_model(slugify_label(f"{label} {language}"), language, settings)
    return fine_tune_models(models, language)


def write_model_card(system, language, result):
    model = result.model
    model_directory = cache.directory / model.name
    if system == "RCE":
        card = (model_directory / "README.md").read_text(encoding="utf-8").partition("<!-- Generated")[0]
    else:
        card = BASELINE_CARD_TEMPLATE.format(
            name=model.name,
            language=language,
            pieces=AutoConfig.from_pretrained(model_directory).vocab_size,
            learning_rate=select_settings(system)["learning_rate"],
            steps=model.metrics["steps"],
            seconds=model.metrics["seconds"],
        )
    card += (
        f"## Fine-tuned\n\n{TASK_TITLES[language]}: {format_percent(result.clean_score)} on clean text, "
        f"and {format_percent(result.noisy_score)} with {NOISE_LEVEL:.0%} typos.\n"
    )
    Path("model_cards", f"{model.name}.md").write_text(card, encoding="utf-8")


def report_baseline_trials():
    trials = run_trials()
    print_header("Pieces", "Learning rate", "Seconds", "Development accuracy")
    for trial in trials:
        print_row(trial["pieces"], f"{trial['learning_rate']:g}", f"{trial['seconds']:.0f}", f"{trial['accuracy']:.1%}")


def report_task(language):
    results = run_task(language)
    print_header(TASK_TITLES[language], "Seconds", "Steps", "Clean", "Noisy", "Loss to noise")
    for label, result in results.items():
        metrics = result.model.metrics
        scores = map(format_percent, (result.clean_score, result.noisy_score))
        print_row(label, round(metrics["seconds"]), metrics["steps"], *scores, f"{100 * result.noise_loss:.1f}")
    print("\nRCE, held out:", describe_metrics(results["RCE"].model.metrics))
    for system in SYSTEMS:
        write_model_card(system, language, results[system])


def format_error_ratios(errors):
    labels = ("WordPiece", VECTORS_ONLY_LABEL)
    return [f"{errors['RCE'] / errors[label]:.2f}" if label in errors else "" for label in labels]


def report_summary():
    print_header("RCE as a fraction of", "WordPiece's error", "The vectors-only error", "WordPiece's loss to noise")
    errors = {}
    for language, title in TASK_TITLES.items():
        results = run_task(language)
        errors[language] = {label: 1 - result.clean_score["mean"] for label, result in results.items()}
        noise_loss_ratio = results["RCE"].noise_loss / results["WordPiece"].noise_loss
        print_row(title, *format_error_ratios(errors[language]), f"{noise_loss_ratio:.2f}")
    mean_errors = {
        label: np.mean([errors[language][label] for language in TAGGING_LANGUAGES]) for label in errors["la"]
    }
    print_row("Tagging, mean error", *format_error_ratios(mean_errors), "")


def report_learning_curve():
    task_results = run_task("la")
    short_models = {
        (system, seconds): pretrain_within_budget(system, "la", seconds)
        for system in SYSTEMS
        for seconds in CURVE_SECONDS
    }
    short_results = fine_tune_models(short_models, "la")
    figure = Figure((5.5, 3.4), layout="constrained")
    axes = figure.subplots()
    print_header("Latin tagging", *(f"{seconds} s" for seconds in (0, *CURVE_SECONDS, BUDGET_SECONDS)))
    for system in SYSTEMS:
        trained = [*(short_results[system, seconds] for seconds in CURVE_SECONDS), task_results[system]]
        minutes = [0, *(result.model.metrics["seconds"] / 60 for result in trained)]
        scores = [result.clean_score for result in (task_results[f"{system}, untrained"], *trained)]
        print_row(system, *map(format_percent, scores))
        axes.plot(minutes, [100 - 100 * score["mean"] for score in scores], "o-", label=system)
    axes.set(xlabel="Minutes of pretraining on 2 cores", ylabel="Tagging error on Latin, %", ylim=0)
    axes.legend(frameon=False)
    figure.savefig(CURVE_PATH, dpi=130)


def fine_tune_multilingual_bert():
    start_time = time.perf_counter()
    scores = fine_tune_checkpoint(MULTILINGUAL_BERT, "la", seed_count=1)["scores"]
    seconds = time.perf_counter() - start_time
    return scores | {"seconds": seconds, "size": load_model(MULTILINGUAL_BERT).num_parameters()}


def report_multilingual_bert():
    result = cache.compute_result("multilingual", fine_tune_multilingual_bert)
    print_header("Latin tagging", "Parameters", "Seconds to fine-tune and test", "Clean", "Noisy")
    scores = map(format_percent, (result["accuracy"], result["accuracy_noisy"]))
    print_row(MULTILINGUAL_BERT, result["size"], round(result["seconds"]), *scores)


SECTIONS = {
    "baseline": report_baseline_trials,
    **{language: partial(report_task, language) for language in TASK_TITLES},
    "summary": report_summary,
    "curve": report_learning_curve,
    "multilingual": report_multilingual_bert,
}

if __name__ == "__main__":
    run_sections(SECTIONS)
