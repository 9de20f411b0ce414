import random

import pytest
import torch
from torch.nn import functional

from rce_hf import RCEEmbedding, RCETokenizer
from rce_hf.model import rce_embedding as embedding_module
from rce_hf.model.rce_cpu_backend import FastDropout
from support.helpers import assert_close, build_small_config
from support.literal import compute_literal_embedding

VARIANTS = {
    "default": {},
    "paper": {"use_memory": False, "char_letter_positions": False, "char_layers": 3},
    "one layer": {"char_layers": 1, "memory_ngram_lengths": (1, 3)},
    "cnn": {"use_transformer": False, "use_cnn": True, "use_memory": False, "cnn_highway_layers": 2},
    "memory": {"use_transformer": False},
    "all": {"use_cnn": True},
}


def spell_words(words):
    return torch.from_numpy(RCETokenizer().spell(words))


def sample_words(count):
    generator = random.Random(0)
    words = ["".join(generator.choices("abcDÉß’한中", k=generator.choice([1, 2, 3, 5, 8, 40]))) for _ in range(count)]
    return words + generator.choices(words, k=count // 2)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("count", [5, 90])
def test_outputs_and_gradients_equal_the_literal_method(variant, count):
    embedding = RCEEmbedding(build_small_config(None, **VARIANTS[variant]))
    for parameter in embedding.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    char_ids = spell_words(sample_words(count))
    output_weights = torch.randn(len(char_ids), embedding.embedding_dim)
    results = []
    for vectors in (embedding(char_ids), compute_literal_embedding(embedding, char_ids)):
        results.append([vectors, *torch.autograd.grad((vectors * output_weights).sum(), list(embedding.parameters()))])
    assert_close(*results)


@pytest.mark.parametrize("variant", ["default", "paper", "all"])
def test_cpu_autocast_approximates_the_literal_method_in_training_and_does_not_affect_inference(variant):
    embedding = RCEEmbedding(build_small_config(None, **VARIANTS[variant]))
    char_ids = spell_words(sample_words(90))
    output_weights = torch.randn(len(char_ids), embedding.embedding_dim)
    with torch.autocast("cpu"):
        mixed = embedding.train()(char_ids)
        inferred = embedding.eval()(char_ids)
    literal = compute_literal_embedding(embedding, char_ids)
    assert_close(inferred, literal)
    assert 1e-5 < (mixed - literal).norm() / literal.norm() < 0.02
    gradients = (
        torch.autograd.grad((vectors * output_weights).sum(), list(embedding.parameters()))
        for vectors in (mixed, literal)
    )
    for actual, expected in zip(*gradients, strict=True):
        assert (actual - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_word_vector_is_independent_of_the_batch(variant, monkeypatch):
    embedding = RCEEmbedding(build_small_config(None, **VARIANTS[variant]))
    char_ids = spell_words(sample_words(120))
    expected = torch.stack([embedding(row) for row in char_ids[:8]])
    assert_close(embedding.eval()(char_ids[:8]), expected)
    assert_close(embedding(char_ids)[:8], expected)
    monkeypatch.setattr(embedding_module, "_CPU_CHUNK_SIZE", 50)
    assert_close(embedding(char_ids.view(3, -1, 48))[0, :8], expected)
    monkeypatch.setattr(embedding_module, "is_exporting", lambda: True)
    assert_close(embedding(char_ids)[:8], expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_trace_generalizes_to_more_and_longer_words(variant):
    embedding = RCEEmbedding(build_small_config(None, **VARIANTS[variant]))
    char_ids = spell_words(sample_words(20))
    assert_close(torch.jit.trace(embedding, spell_words(["a", "bc"]))(char_ids), embedding(char_ids))


@pytest.mark.parametrize("variant", VARIANTS)
def test_short_and_empty_words_get_finite_vectors(variant):
    embedding = RCEEmbedding(build_small_config(None, **VARIANTS[variant]))
    vectors = embedding(functional.pad(spell_words(["a", "zq", "", "\u200d"]), (0, 0, 0, 1)))
    assert vectors.isfinite().all()
    assert (vectors[:2].norm(dim=1) > 0.01).all()
    assert not vectors[-1].any()
    assert embedding(spell_words([])).shape == (0, embedding.embedding_dim)


@pytest.mark.parametrize("rate", [0.1, 0.7])
def test_dropout_drops_each_value_independently_at_its_rate(rate):
    dropout = FastDropout(rate)
    ones = torch.ones(40_001, 7)
    values = dropout(ones)
    assert_close(values.unique(), torch.tensor([0, 1 / (1 - rate)]))
    lanes = values.flatten()[:280_000].view(-1, 4)
    torch.testing.assert_close((lanes == 0).float().mean(0), torch.full([4], rate), rtol=0, atol=0.006)
    torch.testing.assert_close(lanes.T.corrcoef(), torch.eye(4), rtol=0, atol=0.02)
    assert dropout.eval()(ones).equal(ones)


def test_the_memory_ignores_typography_and_nothing_else():
    memory = RCEEmbedding(build_small_config(None, use_transformer=False))
    first, *same, other = memory(spell_words(["o'zbek", "oʻzbek", "o‘zbek", "O’ZBEK", "o'z\u00adbek", "ó'zbek"]))
    assert_close(torch.stack(same), first.expand(4, -1))
    assert functional.cosine_similarity(first, other, 0) < 0.9


def test_uzbek_apostrophes_give_close_vectors():
    vectors = RCEEmbedding()(spell_words(["oʻzbek", "o‘zbek", "o'zbek", "kitob", "shahar", "tilida", "o'rmon"]))
    distances = torch.cdist(vectors, vectors)
    assert distances[:3, :3].max() < distances[:3, 3:].min()


def test_char_ids_of_another_alphabet_are_refused():
    embedding = RCEEmbedding(build_small_config(None))
    other_version = spell_words(["word"])
    other_version[:, 0] += 1
    syllables = torch.from_numpy(RCETokenizer(hangul="syllable").spell(["한"]))
    for char_ids in (other_version, syllables, spell_words(["word"])[:, :32]):
        with pytest.raises(ValueError, match="tokenizer that was saved with this model"):
            embedding(char_ids)
