"""Training and loading of the word-vector models in `runs/vectors`, for `vectors.py` and `papers.py`."""

import torch
from baselines.word_vectors import THREAD_COUNT, SubwordVectors, train_subword_model
from harness.cache import ResultCache
from harness.data import get_corpus_path
from harness.measurement import measure_seconds

import rce_hf

cache = ResultCache("vectors")


def _train_rce(corpus, output_directory, settings):
    torch.set_num_threads(THREAD_COUNT)
    # The lambda makes the timing include the lazy import of `rce_hf.train_vectors`.
    seconds = measure_seconds(
        lambda: rce_hf.train_vectors(corpus, output_directory, overwrite_output_dir=True, use_cpu=True, **settings)
    )
    byte_count = sum(path.stat().st_size for path in output_directory.iterdir() if path.is_file())
    return {"seconds": seconds, "mb": byte_count / 1e6}


def _train_baseline(system, corpus, model_path):
    seconds = train_subword_model(system, corpus, model_path)
    return {"seconds": seconds, "mb": model_path.stat().st_size / 1e6}


def train_vector_model(system, language, name_suffix="", corpus=None, **settings):
    """Train a model unless it is cached. Return its path, and a dict of its training "seconds" and its size in "mb".

    `system` is "rce", "fasttext", "fasttext-tuned" or "floret". `settings` apply to "rce" only.
    """
    name = f"{system}-{language}{name_suffix}"
    corpus = corpus or get_corpus_path(language)
    if system == "rce":
        model_path = cache.directory / name
        job = (_train_rce, corpus, model_path, settings)
    else:
        model_path = cache.directory / f"{name}.bin"
        job = (_train_baseline, system, corpus, model_path)
    return model_path, cache.compute_result(f"train-{name}", *job)


def load_vector_model(system, model_path):
    if system == "rce":
        return rce_hf.WordVectors.from_pretrained(model_path)
    return SubwordVectors(system, model_path)
