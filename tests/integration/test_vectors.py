"""`train_vectors`, on a synthetic language with known topics and suffixes."""

import math
import random
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer

import rce_hf
from rce_hf import InputError, WordVectors
from rce_hf.vector_training.options import OBJECTIVES, PRESETS
from rce_hf_cli import main
from support.helpers import (
    FAST_TRAINING_ARGUMENTS,
    FAST_VECTOR_ARGUMENTS,
    assert_same_weights,
    format_flags,
    load_weights,
    run_at_step,
)

TOPIC_COUNT = 5
STEMS_PER_TOPIC = 12
ARTICLES_BY_SUFFIX = {"us": "ho", "am": "ten", "ibus": "tois"}
SUFFIXES = list(ARTICLES_BY_SUFFIX)
# The last quarter of the 32 dimensions.
GRAMMAR_DIMENSIONS = slice(-8, None)
# Enough steps to learn the synthetic language.
CONVERGING_ARGUMENTS = FAST_VECTOR_ARGUMENTS | {"max_steps": 150, "per_device_train_batch_size": 128}
NO_UPDATE_ARGUMENTS = {"max_steps": 1, "learning_rate": 0.0}
# One of 3 articles, then one of the topic's 12 stems.
OPTIMAL_PERPLEXITY = math.sqrt(3 * 12)
# A unigram model spreads half of the probability over 3 articles, and half over 180 nouns.
UNIGRAM_PERPLEXITY = math.sqrt(6 * 360)


def generate_topics():
    generator = random.Random(0)
    return [
        ["".join(generator.choices("bdfgklmnprtaeiou", k=6)) for _ in range(STEMS_PER_TOPIC)]
        for _ in range(TOPIC_COUNT)
    ]


TOPICS = generate_topics()


@pytest.fixture(scope="module")
def synthetic_corpus(tmp_path_factory):
    """Each document uses the stems of one topic, and each suffix follows its own article."""
    generator = random.Random(1)
    documents = []
    for index in range(600):
        stems = TOPICS[index % TOPIC_COUNT]
        suffixes = generator.choices(SUFFIXES, k=25)
        phrases = [f"{ARTICLES_BY_SUFFIX[suffix]} {generator.choice(stems)}{suffix}" for suffix in suffixes]
        documents.append(" ".join(phrases))
    path = tmp_path_factory.mktemp("synthetic") / "synthetic.txt"
    path.write_text("\n\n".join(documents))
    return path


@pytest.fixture(scope="module")
def trained_run(synthetic_corpus, tmp_path_factory):
    """The output directory and the vectors of a run with the default objectives."""
    directory = tmp_path_factory.mktemp("vectors")
    return directory, rce_hf.train_vectors(synthetic_corpus, directory, **CONVERGING_ARGUMENTS)


def compute_topic_accuracy(vectors, suffix="us"):
    """The fraction of stems whose nearest neighbor has the same topic. Chance is 0.19."""
    words = [stem + suffix for stems in TOPICS for stem in stems]
    unit_vectors = torch.nn.functional.normalize(torch.from_numpy(vectors[words]))
    nearest_indices = (unit_vectors @ unit_vectors.T).fill_diagonal_(-1).argmax(1)
    topic_ids = torch.arange(len(words)) // STEMS_PER_TOPIC
    return (topic_ids[nearest_indices] == topic_ids).float().mean()


def test_topics_generalize_to_unseen_suffixes_and_letter_cases(trained_run):
    _, vectors = trained_run
    assert compute_topic_accuracy(vectors) > 0.95
    assert compute_topic_accuracy(vectors, "orum") > 0.9
    assert min(vectors.similarity(f"{stem}us", f"{stem}us".upper()) for stem in TOPICS[0]) > 0.95


def test_the_grammar_dimensions_encode_the_suffix_of_an_unseen_stem(trained_run):
    _, vectors = trained_run
    centroids = np.stack([vectors[[stem + suffix for stem in TOPICS[0]]].mean(0) for suffix in SUFFIXES])
    unseen_vectors = vectors[[stem + suffix for stem in ("dalemo", "kirpet", "nofuga") for suffix in SUFFIXES]]
    differences = unseen_vectors[:, None] - centroids
    distances = np.linalg.norm(differences[..., GRAMMAR_DIMENSIONS], axis=2)
    assert distances.argmin(1).tolist() == [0, 1, 2] * 3


def test_the_saved_model_gives_the_same_vectors_through_both_interfaces(trained_run):
    directory, vectors = trained_run
    model = AutoModel.from_pretrained(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    hidden_states = model(**tokenizer("ho Unseen", return_tensors="pt")).last_hidden_state[0, 1:3]
    assert hidden_states.dtype == torch.float32
    np.testing.assert_allclose(hidden_states.detach(), vectors[["ho", "Unseen"]], atol=1e-5)
    np.testing.assert_allclose(WordVectors.from_pretrained(directory).vectors, vectors.vectors, atol=1e-5)
    assert "rce-hf vectors" in (directory / "README.md").read_text()
    assert not list(directory.glob("checkpoint-*"))


def test_the_default_model_is_at_most_30_mb(synthetic_corpus, tmp_path):
    rce_hf.train_vectors(synthetic_corpus, tmp_path, max_steps=1)
    # A full dictionary takes about 3 MB more.
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 27e6


@pytest.mark.parametrize(("objective", "steps"), [("context_spelling", 300), ("context_dictionary", 150)])
def test_each_context_objective_learns_the_topics(synthetic_corpus, tmp_path, objective, steps):
    settings = {"objectives": [objective], "width": 16, "decoder_layers": 1, "window": 4, "learning_rate": 2e-2}
    vectors = rce_hf.train_vectors(synthetic_corpus, tmp_path, **CONVERGING_ARGUMENTS | settings | {"max_steps": steps})
    assert compute_topic_accuracy(vectors) > 0.7


def test_the_language_model_outperforms_the_unigram_baseline_and_reports_its_perplexity(synthetic_corpus, tmp_path):
    rce_hf.train_vectors(
        synthetic_corpus, tmp_path, **CONVERGING_ARGUMENTS, objectives=["language_model=2"], lstm_size=32
    )
    perplexity = math.exp(AutoModel.from_pretrained(tmp_path).config.pretraining["held_out"]["loss"])
    assert OPTIMAL_PERPLEXITY < perplexity < 0.7 * UNIGRAM_PERPLEXITY
    assert f"{perplexity:.1f}" in (tmp_path / "README.md").read_text()


def test_the_language_model_is_initialized_to_the_unigram_distribution(synthetic_corpus, tmp_path):
    settings = CONVERGING_ARGUMENTS | NO_UPDATE_ARGUMENTS
    rce_hf.train_vectors(synthetic_corpus, tmp_path, **settings, objectives=["language_model"], lstm_size=32)
    loss = AutoModel.from_pretrained(tmp_path).config.pretraining["held_out"]["loss"]
    assert math.exp(loss) == pytest.approx(UNIGRAM_PERPLEXITY, rel=0.1)


def test_the_loss_is_a_weighted_sum_and_the_identity_loss_decreases(synthetic_corpus, tmp_path, capsys):
    def collect_losses(objectives, **settings):
        settings |= {"objectives": objectives, "width": 16, "overwrite_output_dir": True, "logging_steps": 1}
        rce_hf.train_vectors(synthetic_corpus, tmp_path, **FAST_VECTOR_ARGUMENTS | settings)
        return [float(line.split()[-1]) for line in capsys.readouterr().err.splitlines() if "training loss" in line]

    losses = {weight: collect_losses({"counts": 1, "identity": weight}, max_steps=1)[0] for weight in (1, 2, 3)}
    assert losses[3] - losses[2] == pytest.approx(losses[2] - losses[1], abs=0.01)
    assert losses[2] - losses[1] > 2
    identity_losses = collect_losses(["identity"], max_steps=80)
    assert identity_losses[-1] < identity_losses[0] / 2


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_builds_its_networks_and_heads(corpus, tmp_path, preset):
    small_sizes = {"lstm_size": 8, "embedding_size": 16, "char_hidden_size": 16, "per_device_train_batch_size": 35}
    flags = format_flags(
        small_sizes | {"preset": preset, "max_steps": 1, "bf16": False, "eval_strategy": "no", "softmax_size": 50}
    )
    main(["vectors", str(corpus), "--output_dir", str(tmp_path), *flags, "--cnn_filters", "4", "4"])
    embedding = AutoModel.from_pretrained(tmp_path).embedding
    assert embedding.memory is None
    assert (embedding.transformer is not None) == (preset in ("paper", "paper-rce+c2v"))
    assert (embedding.cnn is not None) == (preset != "paper")
    heads = {key.partition(".")[0] for key in load_file(tmp_path / "heads.safetensors")}
    expected_heads = {"context_spelling", "identity", "context_dictionary"} if "paper" in preset else {"language_model"}
    assert heads == expected_heads


def test_a_resumed_run_matches_an_uninterrupted_run(synthetic_corpus, tmp_path):
    settings = FAST_VECTOR_ARGUMENTS | {"objectives": OBJECTIVES, "lstm_size": 8, "width": 16, "noise": 0.1}
    rce_hf.train_vectors(synthetic_corpus, tmp_path / "uninterrupted", **settings)
    with run_at_step(3, lambda: signal.raise_signal(signal.SIGINT)), pytest.raises(KeyboardInterrupt):
        rce_hf.train_vectors(synthetic_corpus, tmp_path / "resumed", **settings)
    with pytest.raises(InputError, match="other noise"):
        rce_hf.train_vectors(synthetic_corpus, tmp_path / "resumed", **settings | {"noise": 0.2})
    rce_hf.train_vectors(synthetic_corpus, tmp_path / "resumed", **settings)
    assert_same_weights(tmp_path / "resumed", tmp_path / "uninterrupted")


def test_line_breaks_and_encodings_do_not_change_the_weights(synthetic_corpus, tmp_path):
    wrapped_corpus = tmp_path / synthetic_corpus.name
    wrapped_corpus.write_bytes(
        synthetic_corpus.read_text().replace(" ho", " \nho").replace("\n", "\r\n").encode("utf-16")
    )
    for name, path in (("clean", synthetic_corpus), ("wrapped", wrapped_corpus)):
        rce_hf.train_vectors(path, tmp_path / name, **FAST_VECTOR_ARGUMENTS)
    assert_same_weights(tmp_path / "clean", tmp_path / "wrapped")


def test_continued_training_preserves_the_basis_and_the_learned_words(trained_run, corpus, synthetic_corpus, tmp_path):
    directory, initial_vectors = trained_run
    settings = {"init": str(directory), "max_steps": 10, "bf16": False, "learning_rate": 1e-3}
    continued_vectors = rce_hf.train_vectors(synthetic_corpus, tmp_path / "continued", **settings, seed=1)
    cosines = torch.cosine_similarity(torch.tensor(continued_vectors.vectors), torch.tensor(initial_vectors.vectors))
    assert cosines.mean() > 0.8
    english_vectors = rce_hf.train_vectors(corpus, tmp_path / "english", **settings)
    assert "statement" in english_vectors.key_to_index
    assert compute_topic_accuracy(english_vectors) > 0.6


def test_pretraining_initializes_the_embedding_from_init_or_from_counts(trained_run, synthetic_corpus, tmp_path):
    directory, vectors = trained_run
    settings = FAST_TRAINING_ARGUMENTS | NO_UPDATE_ARGUMENTS
    rce_hf.pretrain(synthetic_corpus, tmp_path / "init", **settings, init=str(directory))
    np.testing.assert_allclose(WordVectors.from_pretrained(tmp_path / "init")["ho"], vectors["ho"], atol=1e-5)
    for count_start in (True, False):
        result = rce_hf.pretrain(synthetic_corpus, tmp_path / str(count_start), **settings, count_start=count_start)
        assert (compute_topic_accuracy(WordVectors(result.model, result.tokenizer)) > 0.7) == count_start


@pytest.mark.parametrize("text", ["Two words", "a a a a a", "One short sentence."])
def test_a_tiny_corpus_gives_finite_vectors(text, tmp_path):
    vectors = rce_hf.train_vectors(iter([text]), tmp_path, **FAST_VECTOR_ARGUMENTS)
    assert np.linalg.norm(vectors[["a", "words", "new"]], axis=1).min() > 0
    assert all(value.isfinite().all() for value in load_weights(tmp_path).values())


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (" \n", [], "no text"),
        ("one\n\ntwo\n", [], "running text"),
        ("a b", ["--objectives", "skipgram"], "must be one of counts"),
        ("a b", ["--objectives", "counts=0,5"], "must be a non-negative number"),
        ("a b", ["--objectives", "counts=0"], "at least one"),
        ("a b", ["--window", "1000"], "maximum"),
        ("a b", ["--noise_kinds", "keyboard"], "need a rate"),
    ],
)
def test_invalid_input_gives_a_one_line_error_and_no_output_directory(text, flags, message, tmp_path):
    (tmp_path / "text.txt").write_text(text)
    with pytest.raises(SystemExit, match=f"^rce-hf: .*{message}.*$"):
        main(["vectors", str(tmp_path / "text.txt"), *flags, "--output_dir", str(tmp_path / "model")])
    assert not (tmp_path / "model").exists()
