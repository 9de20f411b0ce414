"""The experiments of *Beyond Subtokens*, the RCE paper."""

import time
from functools import partial

from baselines.wordpiece import pretrain_baseline
from common import FULL_LENGTH_SUFFIX, IS_FULL_LENGTH
from experiments.vector_models import load_vector_model, train_vector_model
from experiments.vector_scores import evaluate_latin_inflection
from harness.cache import ResultCache
from harness.data import evaluate_model, get_corpus_path, write_corpus_splits
from harness.measurement import measure_seconds
from harness.tables import append_published_values, format_chance, format_score, print_header, print_row

import rce_hf

VECTOR_PRESETS = {"RCE": "paper", "c2v": "paper-c2v", "RCE+c2v": "paper-rce+c2v"}
VECTOR_SYSTEMS = (*VECTOR_PRESETS, "fastText", "Default")
# By task, then by the languages of the data and of the corpus. The scores are for RCE, c2v, RCE+c2v and fastText.
PUBLISHED_WORD_SCORES = {
    "topk": {
        ("fo", "fo"): (0.26, 0.20, 0.25, 0.21),
        ("fo", "no"): (0.22, 0.20, 0.24, 0.24),
        ("fo", "is"): (0.24, 0.22, 0.26, 0.22),
        ("la", "la"): (0.23, 0.25, 0.27, 0.25),
        ("la", "it"): (0.16, 0.26, 0.24, 0.15),
        ("uz", "uz"): (0.20, 0.25, 0.25, 0.20),
    },
    "odd-one-out": {
        ("fo", "fo"): (0.13, 0.12, 0.29, 0.08),
        ("fo", "no"): (0.22, 0.29, 0.24, 0.09),
        ("fo", "is"): (0.11, 0.14, 0.16, 0.09),
        ("la", "la"): (0.25, 0.60, 0.30, 0.10),
        ("la", "it"): (0.18, 0.35, 0.31, 0.08),
        ("uz", "uz"): (0.17, 0.36, 0.39, 0.10),
    },
    "declension": {("la", "la"): (0.85, 0.90, 0.90, 0.85), ("la", "it"): (0.85, 0.88, 0.84, 0.50)},
    "case-number": {("la", "la"): (), ("la", "it"): ()},
    "chiasmus": {("de", "de"): (0.34, 0.32, 0.30, 0.31)},
    "metaphor": {("en", "en"): (0.73, 0.71, 0.74, 0.67)},
}
PUBLISHED_CHIASMUS_VECTORS_ONLY = (0.19, 0.02, 0.32, 0.02)
TASK_FILES = {
    "topk": "categories/{}.tsv",
    "odd-one-out": "categories/{}.tsv",
    "declension": "declension/{}.tsv",
    "chiasmus": "chiasmus/{}.jsonl.gz",
    "metaphor": "metaphor/{}.train.tsv",
}
# By the languages of pretraining, fine-tuning and test. The accuracies are for WordPiece and RCE.
PUBLISHED_NEXT_SENTENCE = {
    "en en en": (0.561, 0.578),
    "de de de": (0.542, 0.628),
    "fo fo fo": (0.279, 0.265),
    "no no fo": (0.277, 0.285),
    "no fo fo": (0.266, 0.256),
    "is is fo": (0.244, 0.280),
    "is fo fo": (0.275, 0.241),
    "no no no": (0.537, 0.561),
    "no fo no": (0.282, 0.253),
    "is is is": (0.353, 0.391),
    "is fo is": (0.274, 0.333),
}

VECTOR_SETTINGS = {"overwrite_output_dir": True, "save_strategy": "no"}
PAPER_ENCODER_SETTINGS = {"preset": "paper", "eval_strategy": "no", "save_strategy": "no"}
if IS_FULL_LENGTH:
    DEFAULT_ENCODER_SETTINGS = {}
    NEXT_SENTENCE_OPTIONS = {"train_questions": 50_000}
else:
    VECTOR_SETTINGS |= {"max_steps": 600, "per_device_train_batch_size": 64, "learning_rate": 3e-3}
    PAPER_ENCODER_SETTINGS |= {"max_steps": 600, "warmup_steps": 0.1}
    DEFAULT_ENCODER_SETTINGS = {"size": "tiny", "word_budget": 800_000, "eval_strategy": "no"}
    NEXT_SENTENCE_OPTIONS = {"train_questions": 480, "test_questions": 1000, "seeds": 1}
ENCODER_TRAINERS = {
    "WordPiece": partial(pretrain_baseline, pieces=8000, **PAPER_ENCODER_SETTINGS),
    "RCE": partial(rce_hf.pretrain, overwrite_output_dir=True, **PAPER_ENCODER_SETTINGS),
    "Default": partial(rce_hf.pretrain, overwrite_output_dir=True, **DEFAULT_ENCODER_SETTINGS),
}
cache = ResultCache(f"paper-rce{FULL_LENGTH_SUFFIX}")
measure_processor_seconds = partial(measure_seconds, clock=time.process_time)


def print_training_time_range(seconds_by_model):
    seconds = seconds_by_model.values()
    print(f"\nTraining took {min(seconds):.0f} to {max(seconds):.0f} s of processor time per model.")


def train_preset_vectors(preset, language):
    output_directory = cache.directory / f"{preset}-{language}"
    rce_hf.train_vectors(get_corpus_path(language), output_directory, preset=preset, **VECTOR_SETTINGS)


def prepare_vector_model(system, language):
    """Return the model's path. fastText and the default are shared with `vectors.py`, and are trained on demand."""
    if system in VECTOR_PRESETS:
        return cache.directory / f"{VECTOR_PRESETS[system]}-{language}"
    model_path, _ = train_vector_model("rce" if system == "Default" else "fasttext-tuned", language)
    return model_path


def evaluate_word_task(task, vectors, language):
    if task == "case-number":
        return evaluate_latin_inflection(vectors)
    return evaluate_model(task, vectors, TASK_FILES[task].format(language))


def evaluate_word_tasks(system, model_path, model_language):
    vectors = load_vector_model("fasttext" if system == "fastText" else "rce", model_path)
    return {
        f"{task} {language}": evaluate_word_task(task, vectors, language)
        for task, rows in PUBLISHED_WORD_SCORES.items()
        for language, corpus_language in rows
        if corpus_language == model_language
    }


def select_published_scores(metric, row_scores):
    """Return the published scores that use the definition of `metric`, if any."""
    if metric == "average_precision_vectors":
        return PUBLISHED_CHIASMUS_VECTORS_ONLY
    if metric == "average_precision_all" or metric.endswith(("euclidean", "accuracy")):
        return row_scores
    return ()


def print_word_task_table(task, results):
    print_header(task, "Corpus", *VECTOR_SYSTEMS, "Chance")
    show_spread = task not in ("topk", "odd-one-out")
    for (language, corpus_language), published_scores in PUBLISHED_WORD_SCORES[task].items():
        row = [results[f"{system} {corpus_language}"][f"{task} {language}"]["scores"] for system in VECTOR_SYSTEMS]
        for metric in row[0]:
            cells = [format_score(scores[metric], show_spread=show_spread) for scores in row]
            cells = append_published_values(cells, select_published_scores(metric, published_scores))
            print_row(f"{language}, {metric}", corpus_language, *cells, format_chance(row[0][metric]))


def report_word_tasks():
    languages = dict.fromkeys(language for rows in PUBLISHED_WORD_SCORES.values() for _, language in rows)
    training_seconds = cache.compute_in_parallel(
        {
            f"train-{preset}-{language}": (measure_processor_seconds, train_preset_vectors, preset, language)
            for language in languages
            for preset in VECTOR_PRESETS.values()
        }
    )
    results = cache.compute_in_parallel(
        {
            f"{system} {language}": (evaluate_word_tasks, system, prepare_vector_model(system, language), language)
            for language in languages
            for system in VECTOR_SYSTEMS
        }
    )
    for task in PUBLISHED_WORD_SCORES:
        print_word_task_table(task, results)
    print_training_time_range(training_seconds)


def evaluate_next_sentence(system, languages, splits):
    pretraining_language, train_language, test_language = languages.split()
    return evaluate_model(
        "next-sentence",
        cache.directory / f"{system}-{pretraining_language}",
        splits[train_language]["train"],
        test=splits[test_language]["test"],
        pretraining=[splits[pretraining_language]["pretrain"]],
        **NEXT_SENTENCE_OPTIONS,
    )


def report_next_sentence():
    splits = {language: write_corpus_splits(language, cache.directory) for language in ("en", "de", "fo", "no", "is")}
    training_jobs = {}
    for language, paths in splits.items():
        for system, train_encoder in ENCODER_TRAINERS.items():
            name = f"{system}-{language}"
            job = (measure_processor_seconds, train_encoder, paths["pretrain"], cache.directory / name)
            training_jobs[f"pretrain-{name}"] = job
    training_seconds = cache.compute_in_parallel(training_jobs)
    results = cache.compute_in_parallel(
        {
            f"{system} {languages}": (evaluate_next_sentence, system, languages, splits)
            for languages in PUBLISHED_NEXT_SENTENCE
            for system in ENCODER_TRAINERS
        }
    )
    print_header("Pretraining", "Fine-tuning", "Test", *ENCODER_TRAINERS)
    for languages, published_scores in PUBLISHED_NEXT_SENTENCE.items():
        cells = [format_score(results[f"{system} {languages}"]["scores"]["accuracy"]) for system in ENCODER_TRAINERS]
        print_row(*languages.split(), *append_published_values(cells, published_scores))
    print_training_time_range(training_seconds)
