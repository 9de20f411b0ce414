"""`WordVectors`, compared with gensim's `KeyedVectors` on the exported vectors."""

import io
import pickle
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gensim.models import KeyedVectors
from transformers import AutoModel, AutoTokenizer

from rce_hf import InputError
from rce_hf.word_vectors import WordVectors
from rce_hf.word_vectors import vectors as vectors_module
from rce_hf_cli import main

WORDS = ["class", "function", "object", "value", "is"]


@pytest.fixture(scope="module")
def rce_vectors(pretrained):
    return WordVectors.from_pretrained(pretrained)


@pytest.fixture(scope="module")
def gensim_vectors(rce_vectors, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "vectors.bin"
    rce_vectors.save_word2vec_format(path, binary=True)
    return KeyedVectors.load_word2vec_format(path, binary=True)


@pytest.mark.parametrize("name", ["a.vec", "a.txt.gz", "a.bin", "a.bin.gz"])
def test_gensim_reads_the_export_exactly(rce_vectors, pretrained, tmp_path, name):
    arguments = ["export", str(pretrained), "--output", str(tmp_path / name)]
    main(arguments)
    exported = KeyedVectors.load_word2vec_format(tmp_path / name, binary=".bin" in name)
    assert exported.index_to_key == rce_vectors.index_to_key
    np.testing.assert_allclose(exported.vectors, rce_vectors.vectors, atol=1e-5)
    with pytest.raises(SystemExit, match="--overwrite"):
        main(arguments)


def test_export_writes_the_listed_words_and_rejects_whitespace(rce_vectors, pretrained, tmp_path):
    (tmp_path / "words.txt").write_bytes("null \r\n\r\n한국어\r\nnull\r\ne\u0301".encode("utf-8-sig"))
    main(["export", str(pretrained), "--output", str(tmp_path / "a.vec"), "--words", str(tmp_path / "words.txt")])
    assert KeyedVectors.load_word2vec_format(tmp_path / "a.vec").index_to_key == ["null", "한국어", "é"]
    (tmp_path / "empty.txt").write_text(" \n")
    with pytest.raises(SystemExit, match="no words in"):
        main(["export", str(pretrained), "--output", str(tmp_path / "b.vec"), "--words", str(tmp_path / "empty.txt")])
    with pytest.raises(InputError, match="no spaces"):
        rce_vectors.save_word2vec_format(tmp_path / "a.vec", words=["a", "b\xa0c"])
    assert "한국어" in (tmp_path / "a.vec").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("most_similar", {"positive": "class"}),
        ("most_similar", {"positive": WORDS[:2], "negative": WORDS[2:3], "topn": 4, "restrict_vocab": 200}),
        ("most_similar", {"positive": [("class", 0.3), np.linspace(-0.1, 0.2, 32)]}),
        ("most_similar_cosmul", {"positive": WORDS[:2], "negative": WORDS[2:3]}),
        ("similar_by_vector", {"vector": np.linspace(-1, 2, 32)}),
        ("similar_by_key", {"key": "value", "topn": 3}),
        ("similar_by_word", {"word": "value", "topn": 3}),
    ],
)
def test_searches_match_gensim(rce_vectors, gensim_vectors, method, arguments):
    words, scores = zip(*getattr(rce_vectors, method)(**arguments), strict=True)
    expected_words, expected_scores = zip(*getattr(gensim_vectors, method)(**arguments), strict=True)
    assert words == expected_words
    assert scores == pytest.approx(expected_scores, abs=1e-4)


def test_similarities_match_gensim(rce_vectors, gensim_vectors):
    for method, arguments in (
        ("similarity", WORDS[:2]),
        ("distance", WORDS[:2]),
        ("n_similarity", (WORDS[:2], WORDS[2:])),
    ):
        expected = getattr(gensim_vectors, method)(*arguments)
        assert getattr(rce_vectors, method)(*arguments) == pytest.approx(expected, abs=1e-5)
    for start in range(0, 200, 5):
        words = rce_vectors.index_to_key[start : start + 5]
        assert rce_vectors.doesnt_match(words) == gensim_vectors.doesnt_match(words)
    np.testing.assert_allclose(
        rce_vectors.most_similar("is", topn=None), gensim_vectors.most_similar("is", topn=None), atol=1e-5
    )
    np.testing.assert_allclose(
        rce_vectors.get_vector("is", norm=True), gensim_vectors.get_vector("is", norm=True), atol=1e-6
    )


def test_any_string_has_a_vector(rce_vectors):
    vectors = rce_vectors.encode(
        ["", "x", "two words", "[MASK]", "👍🏽", "a" * 999, "é", unicodedata.normalize("NFD", " é\n")]
    )
    assert vectors.dtype == np.float32
    assert np.linalg.norm(vectors, axis=1).min() > 0
    np.testing.assert_array_equal(vectors[-2], vectors[-1])
    assert rce_vectors.encode([]).shape == (0, 32)
    for invalid_words in ("word", ["a", float("nan")]):
        with pytest.raises(TypeError):
            rce_vectors.encode(invalid_words)


def test_cache_eviction_and_threads_do_not_change_vectors(pretrained, rce_vectors, monkeypatch):
    monkeypatch.setattr(vectors_module, "_CACHE_CAPACITY", 16)
    monkeypatch.setattr(vectors_module, "_ENCODE_BATCH_SIZE", 8)
    small_cache_vectors = WordVectors.from_pretrained(pretrained)
    words = rce_vectors.index_to_key[:30] * 2
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda shift: small_cache_vectors.encode(words[shift:] + words[:shift]), range(8)))
    for shift, result in enumerate(results):
        np.testing.assert_allclose(np.roll(result, shift, 0), rce_vectors.encode(words), atol=1e-5)


def test_mutating_a_result_or_the_model_does_not_change_later_vectors(pretrained, rce_vectors):
    model = AutoModel.from_pretrained(pretrained)
    vectors = WordVectors(model, AutoTokenizer.from_pretrained(pretrained))
    vectors["class"][:] = 0
    vectors.encode(["class"])[:] = 0
    torch.nn.init.zeros_(model.embedding.memory.weight)
    np.testing.assert_allclose(vectors[WORDS], rce_vectors[WORDS], atol=1e-5)


def test_pickling_preserves_vectors(rce_vectors):
    np.testing.assert_allclose(pickle.loads(pickle.dumps(rce_vectors))[WORDS], rce_vectors[WORDS], atol=1e-5)


def test_neighbors_lists_each_word_once_and_escapes_control_characters(pretrained, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("The \x1b[2J\n"))
    main(["neighbors", str(pretrained), "--topn", "30"])
    rows = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert [row[0] for row in rows] == ["The"] * 30 + ["\\x1b[2J"] * 30
    assert len({"the", *(row[1].lower() for row in rows[:30])}) == 31
    assert [row[2] for row in rows[:30]] == sorted((row[2] for row in rows[:30]), reverse=True)
