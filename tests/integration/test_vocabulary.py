"""The corpus words that `pretrain` and `vectors` list in a checkpoint."""

import pytest
from transformers import AutoTokenizer

import rce_hf
from rce_hf import RCETokenizer
from rce_hf.data.word_stream import WordStream, write_stream
from support.helpers import FAST_TRAINING_ARGUMENTS, FAST_VECTOR_ARGUMENTS

IDENTIFIERS = [
    "4111111111111111",
    "5500 1234 5678 9012",
    "912-345-678",
    "hunter2",
    "пароль7",
    "۶۰۳۷۹۹۷۵۱۲۳۴۵۶۷۸",
    "९८४१२३४५६७",
    "４１１１",
    "pin۱۲",
    "4111'1111",
]
PUBLISHABLE_WORDS = ["word", "don't", "한국어", "7", "42", "05", "100", "250", "000", "1999", "2024", "۱۴۰۲", "२०८०"]


@pytest.fixture(params=["pretrain", "vectors"])
def train_vocabulary(request, tmp_path):
    def train_on_texts(*texts, **settings):
        paths = [tmp_path / f"{index}.txt" for index in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text, encoding="utf-8")
        output_directory = tmp_path / "model"
        overrides = {"max_steps": 1} | settings
        if request.param == "pretrain":
            rce_hf.pretrain(paths, output_directory, **FAST_TRAINING_ARGUMENTS | overrides)
        else:
            rce_hf.train_vectors(paths, output_directory, **FAST_VECTOR_ARGUMENTS | overrides)
        tokenizer = AutoTokenizer.from_pretrained(output_directory)
        return tokenizer.convert_ids_to_tokens(range(len(tokenizer.all_special_ids), len(tokenizer)))

    return train_on_texts


def test_identifiers_are_excluded_and_do_not_count_toward_the_dictionary_size(train_vocabulary):
    text = "\n".join(IDENTIFIERS * 3 + PUBLISHABLE_WORDS * 2)
    # 5500 is a round number.
    expected = {*PUBLISHABLE_WORDS, "-", "5500"}
    assert set(train_vocabulary(text, dictionary_size=len(expected))) == expected


def test_the_word_order_does_not_disclose_a_repeated_sequence(train_vocabulary):
    vocabulary = train_vocabulary("zero zero 06 78 12 56 34 staple horse battery\n" * 2)
    assert vocabulary == ["zero", "06", "12", "34", "56", "78", "battery", "horse", "staple"]


def test_the_minimum_count_applies_before_corpus_weights(train_vocabulary):
    large_corpus = "the cat sat\n" * 100 + "thrice thrice thrice shared"
    small_corpus = "dog dog once shared"
    vocabulary = train_vocabulary(large_corpus, small_corpus, weights=[1, 20])
    assert vocabulary == ["dog", "shared", "cat", "sat", "the", "thrice"]


def test_softmax_words_include_identifiers(tmp_path):
    write_stream(tmp_path, [("", ["3월 3월 3월 눈 눈 비"])], RCETokenizer())
    stream = WordStream(tmp_path)
    assert [stream.words[word_id] for word_id in stream.select_softmax_words(max_size=5, min_count=2)] == ["3월", "눈"]
    assert [stream.words[word_id] for word_id in stream.select_dictionary_words(max_size=5, min_count=2)] == ["눈"]
