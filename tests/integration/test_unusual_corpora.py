"""Each training command either reads all of an unusual corpus, or rejects it with a one-line error."""

import json
import random
import tracemalloc

import pytest

from rce_hf import RCETokenizer
from rce_hf.data.sentences import read_corpus_sentences
from rce_hf.data.word_stream import WordStream, write_stream
from rce_hf_cli import main
from support.helpers import FAST_TRAINING_ARGUMENTS, FAST_VECTOR_ARGUMENTS, format_flags, load_weights
from support.source_models import FAST_ALIGNMENT_ARGUMENTS

SETTINGS_BY_COMMAND = {
    "pretrain": FAST_TRAINING_ARGUMENTS,
    "vectors": FAST_VECTOR_ARGUMENTS,
    "align": FAST_ALIGNMENT_ARGUMENTS,
}
# The text and its word count.
VALID_CORPORA = {
    "one sentence": ("Only one sentence here.", 5),
    "no blank lines": ("A line of five words\n" * 300, 1500),
    "one line": ("many words and no end " * 2000, 10_000),
}
# The content of the file and a pattern of the error message.
INVALID_CORPORA = {
    "empty.txt": (b"", "no text in empty.txt"),
    "blank.txt": (b"\xef\xbb\xbf \r\n\r\n", "no text in blank.txt"),
    "binary.txt": (bytes(range(256)) * 9, "binary.txt, line"),
    "latin.txt": ("fine\nGröße".encode("latin-1"), "latin.txt, line 2: .*--encoding"),
    "columns.csv": (b"id,body\n1,words", "columns.csv.*text"),
}
MAX_MEMORY_PER_INPUT_BYTE = 6


@pytest.fixture(params=SETTINGS_BY_COMMAND)
def train_model(request, source, tmp_path):
    command = request.param
    source_arguments = [str(source)] if command == "align" else []
    flags = ["--output_dir", str(tmp_path / "model"), *format_flags(SETTINGS_BY_COMMAND[command])]
    return lambda corpus_path: main([command, *source_arguments, str(corpus_path), *flags])


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return peak_bytes


@pytest.mark.parametrize("corpus_name", VALID_CORPORA)
def test_every_word_is_read_and_reported(train_model, corpus_name, tmp_path, capsys):
    text, word_count = VALID_CORPORA[corpus_name]
    corpus_path = tmp_path / "corpus.txt"
    corpus_path.write_text(text)
    train_model(corpus_path)
    assert f"Read corpus.txt: {word_count:,} words" in capsys.readouterr().err
    config = json.loads((tmp_path / "model/config.json").read_text())
    assert config["pretraining"]["settings"]["data"][0]["words"] == word_count
    assert all(weight.isfinite().all() for weight in load_weights(tmp_path / "model").values())


@pytest.mark.parametrize("file_name", INVALID_CORPORA)
def test_an_invalid_corpus_gives_a_one_line_error_and_no_output_directory(train_model, file_name, tmp_path):
    content, message = INVALID_CORPORA[file_name]
    corpus_path = tmp_path / file_name
    corpus_path.write_bytes(content)
    with pytest.raises(SystemExit, match=f"^rce-hf: .*{message}.*$"):
        train_model(corpus_path)
    assert not (tmp_path / "model").exists()


def test_a_100_mb_line_is_read_completely(tmp_path):
    sentence = "Donaudampfschifffahrtsgesellschaft " * 20 + "fährt. "
    words_per_sentence = 22
    sentence_count = 100_000_000 // len(sentence) + 1
    corpus_path = tmp_path / "line.txt"
    corpus_path.write_text(sentence * sentence_count, encoding="utf-8")
    word_count = sum(len(words) for words, _ in read_corpus_sentences(corpus_path, "utf-8"))
    assert word_count == words_per_sentence * sentence_count


@pytest.mark.parametrize("sentence", ["It is so. ", "你好。", "你好吗"])
def test_splitting_a_long_line_uses_bounded_memory(sentence, tmp_path):
    corpus_path = tmp_path / "line.txt"
    corpus_path.write_text(sentence * 200_000, encoding="utf-8")
    sentences = read_corpus_sentences(corpus_path, "utf-8")
    peak_bytes = measure_peak_bytes(lambda: next(sentences))
    assert peak_bytes < MAX_MEMORY_PER_INPUT_BYTE * corpus_path.stat().st_size


def test_a_stream_stores_a_long_line_without_spaces_completely_in_bounded_memory(tmp_path):
    line = "".join(random.Random(0).choices(["你", "好", "吗", "。", "ok好"], k=1_000_000))
    tokenizer = RCETokenizer()
    expected_words = tokenizer.lexicon.split_words(line)
    peak_bytes = measure_peak_bytes(lambda: write_stream(tmp_path, [("line", [line])], tokenizer))
    stream = WordStream(tmp_path)
    # The last position holds the document boundary.
    word_ids = stream.read_ids(stream.spans[0][:-1])
    assert [stream.words[word_id] for word_id in word_ids] == expected_words
    assert peak_bytes < MAX_MEMORY_PER_INPUT_BYTE * len(line.encode())
