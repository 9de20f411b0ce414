"""Concurrent calls on one object return the single-threaded results, even while its caches are being evicted."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import rce_hf
from rce_hf.model import rce_word_encoding
from rce_hf.word_vectors import vectors
from support.helpers import FAST_VECTOR_ARGUMENTS, assert_close
from support.source_models import FAST_ALIGNMENT_ARGUMENTS, save_source_model

CALL_COUNT = 150
OPTIONS = [
    {"padding": True},
    {"padding": "max_length", "truncation": True, "max_length": 9},
    {"padding": True, "truncation": True, "max_length": 20, "return_offsets_mapping": True},
    {"padding": True, "truncation": True, "max_length": 7, "return_offsets_mapping": True},
]


@pytest.fixture
def texts(corpus, monkeypatch):
    """Noisy texts. Also shrinks the caches and makes threads switch often."""
    monkeypatch.setattr(rce_word_encoding, "_MAX_CACHE_BYTES", 3000)
    monkeypatch.setattr(vectors, "_CACHE_CAPACITY", 64)
    monkeypatch.setattr(vectors, "_ENCODE_BATCH_SIZE", 32)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield rce_hf.add_noise([line[:120] for line in corpus.read_text().splitlines() if line][:160], 0.05)
    sys.setswitchinterval(interval)


def assert_thread_safe(function, call_count):
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(function, range(call_count)))
    assert_close(actual, list(map(function, range(call_count))))


@pytest.mark.parametrize("model_type", ["pretrained", "aligned"])
def test_a_tokenizer_and_a_model_are_thread_safe(model_type, texts, pretrained, corpus, tmp_path):
    directory = pretrained
    if model_type == "aligned":
        directory = tmp_path / "aligned"
        rce_hf.align(save_source_model(tmp_path / "source", corpus), None, directory, **FAST_ALIGNMENT_ARGUMENTS)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    model = AutoModel.from_pretrained(directory)

    @torch.inference_mode()
    def encode_batch(index):
        batch = dict(tokenizer(texts[index : index + 3], return_tensors="pt", **OPTIONS[index % len(OPTIONS)]))
        return batch, model(**{key: value for key, value in batch.items() if key != "offset_mapping"})[0]

    assert_thread_safe(encode_batch, CALL_COUNT)


def test_word_vectors_are_thread_safe(texts, corpus, tmp_path):
    word_vectors = rce_hf.train_vectors(corpus, tmp_path, **FAST_VECTOR_ARGUMENTS)

    def look_up_words(index):
        return word_vectors.encode(texts[index].split()), word_vectors[texts[index][:5]]

    assert_thread_safe(look_up_words, CALL_COUNT)
