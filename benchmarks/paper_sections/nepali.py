"""The experiments of Pande and Shakya, *Efficient Word Embedding for Nepali*.

The paper's methods always train at full length. There is no public Nepali similarity data set, so the Hindi pairs are
used unchanged.
"""

import nepali_preprocessing
from baselines.word_vectors import CLASSIC_TRAINERS, read_split_sentences
from harness.cache import ResultCache
from harness.data import evaluate_model, get_corpus_path
from harness.tables import append_published_values, format_chance, format_score, print_header, print_row

import rce_hf

SYSTEMS = (*CLASSIC_TRAINERS, "Default")
VECTOR_SIZES = (50, 100, 150, 200, 300)
WINDOWS = (2, 3, 5, 10, 15)
ENTITY_METRICS = ("token_accuracy", "token_precision", "token_recall", "token_f1", "entity_f1")
ENTITY_VECTOR_SIZE = 200
ENTITY_WINDOW = 10
# The published scores are percentages, in the order of `VECTOR_SIZES`, `WINDOWS` and `ENTITY_METRICS`.
PUBLISHED_SIZES = {
    "CBOW": (65.14, 64.45, 64.02, 63.78, 63.37),
    "Skip-gram": (75.6, 75.17, 75.85, 75.64, 74.33),
    "fastText": (81.79, 81.68, 82.63, 82.62, 82.37),
    "GloVe": (67.17, 67.57, 67.75, 68.69, 68.76),
}
PUBLISHED_WINDOWS = {
    "CBOW": (64.27, 64.01, 64.08, 65.17, 65.76),
    "Skip-gram": (70.3, 72.25, 75.96, 79.73, 80.24),
    "fastText": (77.48, 80.39, 81.57, 80.41, 79.58),
    "GloVe": (62.95, 65.88, 69.15, 71.51, 71.71),
}
PUBLISHED_ENTITIES = {
    "CBOW": (94.22, 83.40, 60.82, 70.34),
    "Skip-gram": (94.60, 83.35, 65.17, 73.11),
    "fastText": (94.59, 83.47, 65.60, 73.46),
    "GloVe": (93.96, 69.33, 64.08, 66.59),
}
cache = ResultCache("paper-nepali")


def get_published_fractions(published_percentages, system):
    return [percentage / 100 for percentage in published_percentages.get(system, ())]


def write_preprocessed_corpus():
    path = cache.directory / "cleaned.txt"
    path.unlink(missing_ok=True)
    nepali_preprocessing.main(get_corpus_path("ne"), path)
    return path


def train_and_evaluate_vectors(system, corpus, size, window, task, data):
    if system in CLASSIC_TRAINERS:
        sentences = [words for words in read_split_sentences(corpus) if words]
        vectors = CLASSIC_TRAINERS[system](sentences, size, window)
    else:
        output_directory = cache.directory / f"{corpus.stem}-{size}-{window}"
        vectors = rce_hf.train_vectors(
            corpus, output_directory, embedding_size=size, window=window, overwrite_output_dir=True
        )
    return evaluate_model(task, vectors, data)


def report_sweep(title, corpus, settings, published_percentages):
    """Print one table. `settings` maps each column to its (vector size, window)."""
    results = cache.compute_in_parallel(
        {
            f"{system} {setting}": (
                train_and_evaluate_vectors,
                system,
                corpus,
                *setting,
                "similarity",
                "similarity/hi.tsv",
            )
            for system in SYSTEMS
            for setting in settings.values()
        }
    )
    print_header(title, *settings, "Covered")
    for system in SYSTEMS:
        row = [results[f"{system} {setting}"] for setting in settings.values()]
        error_cells = [format_score(result["scores"]["one_minus_error"]) for result in row]
        error_cells = append_published_values(error_cells, get_published_fractions(published_percentages, system))
        spearman_cells = [format_score(result["scores"]["spearman"]) for result in row]
        print_row(system, *map(", ".join, zip(error_cells, spearman_cells, strict=True)), f"{row[0]['covered']:.0%}")
    print(f"\nA constant cosine for every pair scores {format_chance(row[0]['scores']['one_minus_error'])}.")


def report_similarity():
    corpus = write_preprocessed_corpus()
    report_sweep("Size, at a window of 5", corpus, {size: (size, 5) for size in VECTOR_SIZES}, PUBLISHED_SIZES)
    report_sweep("Window, at a size of 100", corpus, {window: (100, window) for window in WINDOWS}, PUBLISHED_WINDOWS)


def report_entities():
    def build_job(system, corpus, data):
        return train_and_evaluate_vectors, system, corpus, ENTITY_VECTOR_SIZE, ENTITY_WINDOW, "ner", data

    corpus = write_preprocessed_corpus()
    jobs = {system: build_job(system, corpus, "ner/ne_stemmed.conll.gz") for system in SYSTEMS}
    jobs["Default, no preprocessing"] = build_job("Default", get_corpus_path("ne"), "ner/ne.conll.gz")
    results = cache.compute_in_parallel({f"ner {label}": job for label, job in jobs.items()})
    print_header("", *ENTITY_METRICS, "Covered")
    for label, result in zip(jobs, results.values(), strict=True):
        scores = result["scores"]
        cells = [format_score(scores[metric], digits=3, show_spread=metric == "entity_f1") for metric in ENTITY_METRICS]
        cells = append_published_values(cells, get_published_fractions(PUBLISHED_ENTITIES, label), digits=3)
        print_row(label, *cells, f"{result['covered']:.0%}")
    print_row("Chance", *(format_chance(scores[metric], digits=3) for metric in ENTITY_METRICS), "")
