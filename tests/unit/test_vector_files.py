"""Reading word2vec, GloVe and fastText files."""

import gzip

import numpy as np
import pytest
from gensim.models import FastText, fasttext

from rce_hf import InputError
from rce_hf.evaluation.embeddings import Embedding

WORDS = ["the", "a\xa0b", "c\u3000", "#", "null", "é"]
VECTORS = np.arange(18, dtype=np.float32).reshape(6, 3) / 4 - 1
GLOVE_TEXT = "".join(f"{word} {' '.join(map(str, vector))}\n" for word, vector in zip(WORDS, VECTORS, strict=True))
BINARY_ROWS = b"".join(f"{word} ".encode() + vector.tobytes() for word, vector in zip(WORDS, VECTORS, strict=True))
FILE_CONTENTS = {
    "glove.txt": GLOVE_TEXT.encode(),
    "fasttext.vec": ("6 3\n" + GLOVE_TEXT.replace("\n", " \n")).encode(),
    "windows.txt": ("6 3\n" + GLOVE_TEXT + "\n").replace("\n", "\r\n").encode("utf-16"),
    "decomposed.vec.gz": gzip.compress((GLOVE_TEXT.replace("é", "e\u0301") + "the 9 9 9\n. . . 1 2 3").encode()),
    "word2vec.bin": b"6 3\n" + BINARY_ROWS,
}


@pytest.mark.parametrize("name", FILE_CONTENTS)
def test_each_format_gives_the_same_vectors(name, tmp_path):
    (tmp_path / name).write_bytes(FILE_CONTENTS[name])
    embedding = Embedding(tmp_path / name)
    np.testing.assert_array_equal(embedding.encode([*WORDS, "The"]), VECTORS[[*range(6), 0]])
    assert not embedding.has_vector("other")


def test_a_fasttext_model_covers_unseen_words(tmp_path):
    model = FastText([["some", "words", "here"]] * 5, vector_size=8, min_count=1, bucket=100)
    fasttext.save_facebook_model(model, str(tmp_path / "model.bin"))
    embedding = Embedding(tmp_path / "model.bin")
    np.testing.assert_allclose(embedding.encode(["words", "Wordy"]), model.wv[["words", "wordy"]])
    assert embedding.has_vector("wordy") and not embedding.is_in_vocabulary("wordy")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.vec", b"", "contains no vectors"),
        ("a.vec", b"3 2\na 1 2\nb 3 4\n", "declares 3 vectors, but the file contains 2"),
        ("a.vec", b"a 1 2\nb 3 4\nc 5", "line 3: expected a word and 2 numbers"),
        ("a.vec", b"a 1 2\nb 3,5 4\n", "line 2: expected"),
        ("a.vec", b"a nan 2\n", "'a' is not finite"),
        ("a.bin", FILE_CONTENTS["word2vec.bin"][:-5], "truncated or not a binary"),
        ("a.bin", b"PK\x03\x04 something else", "truncated or not a binary"),
    ],
)
def test_a_malformed_file_is_rejected(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        Embedding(tmp_path / name).encode(["a"])
