"""The aligned models in `runs/alignment` and their test samples, for `alignment.py` and `papers.py`."""

import random

import numpy as np
from harness.cache import ResultCache
from harness.data import SENTIMENT_MODEL, read_labelled_texts
from harness.measurement import measure_seconds

import rce_hf

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# These differ from the seed of training.
NOISE_SEEDS = (101, 102)
SAMPLE_SIZE = 500
cache = ResultCache("alignment")


def sample_items(items, count=SAMPLE_SIZE):
    return random.Random(0).sample(items, count)


def sample_news_texts(count=SAMPLE_SIZE):
    return sample_items([text for _, text in read_labelled_texts("ag_news.test.csv.gz")], count)


def add_test_noise(texts, noise_level, noise_type=None):
    return rce_hf.add_noise(texts, noise_level, noise_type, seed=NOISE_SEEDS[0])


def compute_accuracy(classifier, texts, labels):
    return float(np.mean(classifier(texts) == classifier.get_label_ids(labels)))


def _measure_alignment(source, output_directory, read_corpus, settings):
    def run_alignment():
        corpus = iter(read_corpus()) if read_corpus else None
        rce_hf.align(source, corpus, output_directory, overwrite_output_dir=True, save_strategy="no", **settings)

    return measure_seconds(run_alignment)


def align_model(name, source, read_corpus=None, **settings):
    """Align `source` unless `name` is cached, and return the model's directory. `read_corpus` returns lines."""
    cache.compute_result(f"align-{name}", _measure_alignment, source, cache.directory / name, read_corpus, settings)
    return str(cache.directory / name)


def read_alignment_seconds(name):
    return cache.read_result(f"align-{name}")


def align_sentiment_model():
    return align_model("sentiment", SENTIMENT_MODEL)


def transfer_sentiment_alignment(name, source):
    """Reuse the alignment for a `source` with DistilBERT's vocabulary. Retrieval depends on the vocabulary only."""
    return align_model(name, source, init=align_sentiment_model(), max_steps=1, learning_rate=0.0)
