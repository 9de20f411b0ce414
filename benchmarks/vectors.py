"""How do the quality and speed of `rce-hf vectors` compare with fastText and floret?

python benchmarks/vectors.py [languages] [seeds] [encoding] [curve] [ablation]

Results and models are kept in runs/vectors. A fastText model takes 1 GB.
"""

import statistics

from baselines.word_vectors import read_normalized_sentences
from common import run_sections
from experiments.vector_models import cache, load_vector_model, train_vector_model
from experiments.vector_scores import MISSPELLING_FILES, SIMILARITY_DATASETS, count_corpus_words, score_vectors
from harness.cache import slugify_label
from harness.data import count_words, get_corpus_path, read_corpus_lines, split_into_chunks, write_documents
from harness.measurement import measure_seconds
from harness.tables import print_header, print_row

import rce_hf

LANGUAGES = ("la", "de", "fo", "uz", "ko", "ne", "is", "en")
SYSTEM_LABELS = {
    "rce": "RCE",
    "fasttext-tuned": "fastText, tuned",
    "fasttext": "fastText, defaults",
    "floret": "floret",
}
CURVE_WORD_COUNTS = (10_000, 100_000, 1_000_000)
SAMPLE_PASSAGE_LINES = 20
ABLATION_WORD_COUNT = 1_000_000
SHORT_RUN = {"max_steps": 100, "per_device_train_batch_size": 256}
ABLATIONS = {
    "Default: transformer and memory; `counts` and `grammar`": {},
    "Default with the CNN": {"use_cnn": True},
    "CNN instead of the transformer": {"use_cnn": True, "use_transformer": False},
    "Memory only, `counts`": {"use_transformer": False, "objectives": ["counts"], "max_steps": 1},
    "Transformer only": {"use_memory": False},
    "`counts` only": {"objectives": ["counts"]},
    "`grammar` only": {"objectives": ["grammar"]},
    "Default, short run": SHORT_RUN,
    **{
        f"Short run with `{objective}`": SHORT_RUN
        | {"objectives": ["counts", "grammar", f"{objective}=0.1"], "memory_lr_factor": 0}
        for objective in ("identity", "context_spelling", "context_dictionary", "language_model")
    },
    **{
        f"`--preset {preset}`, short run": SHORT_RUN | {"preset": preset}
        for preset in ("paper", "paper-c2v", "paper-rce+c2v")
    },
}
# The language of each model, and that of the corpus from which its unseen words are taken.
ENCODING_LANGUAGES = {"fo": "is", "ne": "ko"}


def score_saved_model(system, model_path, language, corpus):
    return score_vectors(load_vector_model(system, model_path), language, corpus)


def train_and_score_latin(system, name_suffix="", corpus=None, **settings):
    corpus = corpus or get_corpus_path("la")
    model_path, cost = train_vector_model(system, "la", name_suffix, corpus, **settings)
    return cost | cache.compute_result(f"score-{model_path.stem}", score_saved_model, system, model_path, "la", corpus)


def train_and_score_languages():
    """Return the training cost and the scores, as `results[language][system]`."""
    # Training is timed, so it runs sequentially. Scoring runs in parallel.
    models = {
        (system, language): train_vector_model(system, language) for system in SYSTEM_LABELS for language in LANGUAGES
    }
    scores = cache.compute_in_parallel(
        {
            f"score-{model_path.stem}": (score_saved_model, system, model_path, language, get_corpus_path(language))
            for (system, language), (model_path, _) in models.items()
        }
    )
    results = {language: {} for language in LANGUAGES}
    for (system, language), (model_path, cost) in models.items():
        results[language][system] = cost | scores[f"score-{model_path.stem}"]
    return results


def format_with_subsets(scores, metric):
    """Format a score, followed in brackets by its values for the seen and the unseen words."""
    subsets = [f"{scores[key]:.2f}" if key in scores else "-" for key in (f"{metric}_seen", f"{metric}_unseen")]
    return f"{scores[metric]:.3f} ({', '.join(subsets)})"


def format_system_means(results, language_metric_pairs):
    return [
        f"{statistics.mean(results[language][system][metric] for language, metric in language_metric_pairs):.3f}"
        for system in SYSTEM_LABELS
    ]


def print_category_table(results, metric, title):
    print_header(title, "Seen", *SYSTEM_LABELS.values())
    for language, system_results in results.items():
        cells = [format_with_subsets(scores, metric) for scores in system_results.values()]
        print_row(language, f"{system_results['rce']['seen_share']:.0%}", *cells)
    print_row("Mean", "", *format_system_means(results, [(language, metric) for language in results]))


def print_similarity_table(results):
    datasets = [(language, dataset) for language, names in SIMILARITY_DATASETS.items() for dataset in names]
    print_header("Word similarity", *SYSTEM_LABELS.values())
    for language, dataset in datasets:
        print_row(dataset, *(format_with_subsets(scores, dataset) for scores in results[language].values()))
    print_row("Mean", *format_system_means(results, datasets))


def print_word_form_table(results):
    print_header("", *SYSTEM_LABELS.values())
    print_row("Latin case and number, error", *(f"{scores['case_error']:.1%}" for scores in results["la"].values()))
    for language in MISSPELLING_FILES:
        recalls = [f"{scores['misspellings']:.1%}" for scores in results[language].values()]
        print_row(f"Misspellings, {language}: recall at 5", *recalls)


def print_training_table(results):
    print_header("Training", "Words", *SYSTEM_LABELS.values(), "RCE, MB")
    for language, system_results in results.items():
        rce_seconds, *baseline_seconds = (result["seconds"] for result in system_results.values())
        cells = [f"{seconds:.0f} s ({seconds / rce_seconds:.1f}x)" for seconds in baseline_seconds]
        word_count = count_words(read_corpus_lines(language))
        print_row(language, word_count, f"{rce_seconds:.1f} s", *cells, f"{system_results['rce']['mb']:.1f}")


def report_languages():
    results = train_and_score_languages()
    print_category_table(results, "topk", "TopK")
    print_category_table(results, "ooo", "Odd-One-Out")
    print_similarity_table(results)
    print_word_form_table(results)
    print_training_table(results)


def print_latin_table(title, scores_by_label):
    print_header(title, "TopK", "Odd-One-Out", "Case and number, error")
    for label, scores in scores_by_label.items():
        print_row(label, f"{scores['topk']:.3f}", f"{scores['ooo']:.3f}", f"{scores['case_error']:.1%}")


def report_seeds():
    results = {"42, the default": train_and_score_latin("rce")}
    for seed in (1, 2):
        results[str(seed)] = train_and_score_latin("rce", f"-seed{seed}", seed=seed)
    print_latin_table("Seed", results)


def write_latin_sample(word_count):
    """Write about `word_count` words of the Latin corpus, as evenly spaced passages."""
    lines = read_corpus_lines("la")
    passages = split_into_chunks(lines, SAMPLE_PASSAGE_LINES)
    sample_size = round(len(passages) * word_count / count_words(lines))
    sample = [passages[index * len(passages) // sample_size] for index in range(sample_size)]
    return write_documents(cache.directory / f"la-{word_count}.txt", sample)


def report_learning_curve():
    results = {}
    for word_count in CURVE_WORD_COUNTS:
        corpus = write_latin_sample(word_count)
        for system in ("rce", "fasttext-tuned"):
            result = train_and_score_latin(system, f"-{word_count}", corpus)
            results[f"{word_count:,}: {SYSTEM_LABELS[system]}, {result['seconds']:.0f} s"] = result
    print_latin_table("Words of Latin", results)


def run_ablation(corpus, output_directory, settings):
    vectors = rce_hf.train_vectors(corpus, output_directory, overwrite_output_dir=True, save_strategy="no", **settings)
    return score_vectors(vectors, "la", corpus)


def report_ablations():
    corpus = write_latin_sample(ABLATION_WORD_COUNT)
    jobs = {}
    for label, settings in ABLATIONS.items():
        name = slugify_label(f"ablation {label}")
        jobs[name] = (run_ablation, corpus, cache.directory / name, settings)
    results = cache.compute_in_parallel(jobs)
    print_latin_table("A million words of Latin", dict(zip(ABLATIONS, results.values(), strict=True)))


def encode_with_rce(vectors, words, words_per_call):
    for start in range(0, len(words), words_per_call):
        vectors.encode(words[start : start + words_per_call])


def encode_with_fasttext(get_word_vector, words):
    for word in words:
        get_word_vector(word)


def measure_encoding_speeds(language, rce_path, fasttext_path):
    """Return the words per second of RCE and of fastText for each case."""
    sentences = read_normalized_sentences(get_corpus_path(language))
    running_words = [word for words in sentences for word in words][:1_000_000]
    seen_words = set(running_words)
    foreign_words = count_corpus_words(get_corpus_path(ENCODING_LANGUAGES[language]))
    unseen_words = [word for word in foreign_words if word not in seen_words][:50_000]
    get_word_vector = load_vector_model("fasttext", fasttext_path).model.get_word_vector
    cases = {
        "Running text, in one call": (running_words, len(running_words)),
        "Running text, 1,000 words a call": (running_words, 1000),
        "Running text, 20 words a call": (running_words[:200_000], 20),
        "Distinct unseen words, in one call": (unseen_words, len(unseen_words)),
    }
    speeds = {}
    for label, (words, words_per_call) in cases.items():
        # Reload the model, so that each case starts with empty caches.
        vectors = load_vector_model("rce", rce_path)
        rce_seconds = measure_seconds(encode_with_rce, vectors, words, words_per_call)
        fasttext_seconds = measure_seconds(encode_with_fasttext, get_word_vector, words)
        speeds[label] = (len(words) / rce_seconds, len(words) / fasttext_seconds)
    return speeds


def report_encoding():
    print_header("Words per second", "RCE", "fastText", "Speedup")
    for language in ENCODING_LANGUAGES:
        rce_path, _ = train_vector_model("rce", language)
        fasttext_path, _ = train_vector_model("fasttext", language)
        speeds = cache.compute_result(
            f"encoding-{language}", measure_encoding_speeds, language, rce_path, fasttext_path
        )
        for label, (rce_speed, fasttext_speed) in speeds.items():
            rounded_speeds = [int(round(speed, -3)) for speed in (rce_speed, fasttext_speed)]
            print_row(f"{language}: {label}", *rounded_speeds, f"{rce_speed / fasttext_speed:.2f}x")


SECTIONS = {
    "languages": report_languages,
    "seeds": report_seeds,
    "encoding": report_encoding,
    "curve": report_learning_curve,
    "ablation": report_ablations,
}

if __name__ == "__main__":
    run_sections(SECTIONS)
