import pickle
from collections import Counter
from functools import partial

import numpy as np
import pytest

from rce_hf import RCETokenizer
from rce_hf.data import corpus as corpus_module
from rce_hf.data.corpus import Corpus, write_corpus
from rce_hf.data.pairs import SentencePairs
from rce_hf.data.sentences import Sentence

TOKENIZER = RCETokenizer()


def build_corpus(directory, document_sizes, name="c"):
    """Each sentence names its corpus, its document and its index there."""
    sentences = (
        Sentence([name, str(document), str(index)] + ["word"] * ((document + 7 * index) % 30), index == 0)
        for document, size in enumerate(document_sizes)
        for index in range(size)
    )
    write_corpus(directory / name, name, sentences)
    return Corpus(directory / name)


def sample_examples(parts, length, **settings):
    pairs = SentencePairs(parts, TOKENIZER, length=length, batch_size=8, **settings)
    return [pairs.sample_pair(index) for index in range(length)]


def parse_location(words):
    return words[0], int(words[1]), int(words[2])


def test_pairs_respect_documents_and_are_balanced(tmp_path):
    training, _ = build_corpus(tmp_path, [1, 2, 3, 40] * 30).split_held_out()
    labels = Counter()
    for first, second, label, _ in sample_examples([training], 6000):
        _, document, number = parse_location(first)
        labels[label] += 1
        if label == 0:
            assert parse_location(second) == ("c", document, number + 1)
        elif label == 1:
            assert parse_location(second)[1] != document
        else:
            assert second == []
    assert labels[0] / (labels[0] + labels[1]) == pytest.approx(0.5, abs=0.025)
    assert 0 < labels[-100] < 250


def test_one_document_still_gives_both_labels(tmp_path):
    training, _ = build_corpus(tmp_path, [50]).split_held_out()
    gaps = {0: set(), 1: set()}
    for first, second, label, _ in sample_examples([training], 500):
        gaps[label].add(parse_location(second)[2] - parse_location(first)[2])
    assert gaps[0] == {1}
    assert len(gaps[1]) > 20
    assert not gaps[1] & {-1, 0, 1}


def test_held_out_sentences_never_reach_training(tmp_path):
    corpus = build_corpus(tmp_path, [130] * 8)
    seen = [
        {parse_location(words) for example in sample_examples([part], 3 * len(part)) for words in example[:2] if words}
        for part in corpus.split_held_out()
    ]
    assert not seen[0] & seen[1]
    assert [len(sentences) for sentences in seen] == [1000, 40]


def test_an_epoch_takes_each_sentence_once_and_pairs_are_resampled(tmp_path):
    training, _ = build_corpus(tmp_path, [16] * 10).split_held_out()
    single = [parse_location(first) for first, *_ in sample_examples([training], 320, next_sentence=False)]
    assert len(set(single[:160])) == len(set(single[160:])) == 160
    assert single[:160] != single[160:]
    pairs = [(parse_location(first), parse_location(second)) for first, second, *_ in sample_examples([training], 320)]
    assert len(set(pairs[:160]) & set(pairs[160:])) < 70


def test_an_example_depends_only_on_seed_and_index(tmp_path):
    parts = build_corpus(tmp_path, [30] * 30).split_held_out()[:1]
    expected = sample_examples(parts, 2000)
    pairs = pickle.loads(pickle.dumps(SentencePairs(parts, TOKENIZER, length=2000, batch_size=8)))
    assert [pairs.sample_pair(index) for index in (1999, 3, 700)] == [expected[1999], expected[3], expected[700]]
    assert sample_examples(parts, 2000, seed=1)[:8] != expected[:8]


def test_weights_set_the_mixture_and_pairs_stay_within_a_corpus(tmp_path):
    parts = [
        build_corpus(tmp_path, [10] * size, name).split_held_out()[0] for name, size in (("small", 5), ("large", 200))
    ]
    examples = sample_examples(parts, 2048, weights=[3, 1])
    assert all(first[0] == second[0] for first, second, *_ in examples if second)
    assert np.mean([first[0] == "small" for first, *_ in examples]) == pytest.approx(0.75, abs=0.01)


def test_batches_need_little_padding(tmp_path):
    examples = sample_examples(build_corpus(tmp_path, [30] * 40).split_held_out()[:1], 1024)
    lengths = np.array([len(first) + len(second) for first, second, *_ in examples]).reshape(-1, 8)
    assert lengths.max(1).mean() < 1.05 * lengths.mean()


def test_the_order_of_a_large_corpus_does_not_overflow_32_bit_integers(tmp_path, monkeypatch):
    parts = build_corpus(tmp_path, [100_000]).split_held_out()[:1]
    settings = {"length": 200_000, "batch_size": 8}
    expected = SentencePairs(parts, TOKENIZER, **settings).sample_pair(90_000)
    # The default integer of numpy 1 on Windows.
    monkeypatch.setattr(np, "arange", partial(np.arange, dtype=np.int32))
    assert SentencePairs(parts, TOKENIZER, **settings).sample_pair(90_000) == expected


def test_an_example_is_what_the_tokenizer_returns_for_the_pair(tmp_path):
    pairs = SentencePairs(build_corpus(tmp_path, [5, 5]).split_held_out()[:1], TOKENIZER, length=8, batch_size=8)
    first, second, label, _ = pairs.sample_pair(3)
    expected = TOKENIZER(first, second, is_split_into_words=True, return_attention_mask=False)
    np.testing.assert_equal({key: pairs[3][key] for key in expected}, dict(expected))
    assert pairs[3]["next_sentence_label"] == label


def test_counting_is_bounded_and_keeps_common_words(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_module, "_MAX_COUNTED_WORDS", 100)
    counts = write_corpus(tmp_path, "c", (Sentence(["common", f"rare{number}"], False) for number in range(5000)))
    assert len(counts) <= 100
    assert counts["common"] == 5000


@pytest.mark.parametrize("step", [1, -1])
def test_counting_is_exact_in_any_sentence_order(tmp_path, monkeypatch, step):
    monkeypatch.setattr(corpus_module, "_MAX_COUNTED_WORDS", 100)
    early_sentences = [[f"early{index}"] * 5 for index in range(60)]
    late_sentences = [["late", *(f"rare{index}x{offset}" for offset in range(20))] for index in range(50)]
    sentences = (early_sentences + late_sentences)[::step]
    counts = write_corpus(tmp_path, "c", (Sentence(words, False) for words in sentences))
    assert dict(counts.most_common(61)) == {"late": 50} | {f"early{index}": 5 for index in range(60)}
