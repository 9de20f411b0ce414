"""`align` and `evaluate robustness`, on small source models."""

import json
import signal

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModel, GPT2Config, ViTConfig, ViTModel, pipeline

import rce_hf
from rce_hf import InputError, add_noise
from rce_hf_cli import main
from support.helpers import assert_close, assert_same_weights, format_flags, load_weights, run_at_step, run_python
from support.source_models import FAST_ALIGNMENT_ARGUMENTS, save_source_model

TEXTS = [
    "the function returns the value of the expression",
    "an exception is raised when the attribute is not defined",
    "each statement in the class is executed once",
    "the object has a method with the same name",
]
SMALL_CNN_ARGUMENTS = FAST_ALIGNMENT_ARGUMENTS | {
    "cnn_filters": (16, 32, 32),
    "cnn_highway_layers": 1,
    "learning_rate": 1e-2,
}


@pytest.fixture(scope="module")
def alignment(source, corpus, tmp_path_factory):
    """The output directory and the result of one run of `align`."""
    directory = tmp_path_factory.mktemp("aligned")
    return directory, rce_hf.align(source, corpus, directory, **FAST_ALIGNMENT_ARGUMENTS | {"max_steps": 200})


@pytest.fixture(scope="module")
def aligned_directory(alignment):
    return alignment[0]


def test_alignment_improves_fidelity_on_noisy_text_and_reports_it(alignment):
    directory, result = alignment
    metrics = result.fidelity
    assert metrics["aligned_clean"] > 0.995
    assert 1 - metrics["aligned_typos"] < (1 - metrics["source_typos"]) / 2
    assert 1 - metrics["aligned_lookalikes"] < (1 - metrics["source_lookalikes"]) / 5
    assert f"{metrics['aligned_typos']:.3f} with typos" in (directory / "README.md").read_text()


def test_saved_files_do_not_contain_the_source_path(aligned_directory, source):
    for name in ("README.md", "config.json", "tokenizer_config.json"):
        assert str(source.parent) not in (aligned_directory / name).read_text()


def test_backbone_weights_equal_the_source_weights(aligned_directory, source):
    actual = {key: value for key, value in load_weights(aligned_directory).items() if key.startswith("backbone.")}
    expected = {f"backbone.{key}": value for key, value in load_weights(source).items()}
    assert_close(actual, expected)


def test_batched_logits_equal_unbatched_logits_after_reloading(alignment):
    directory, result = alignment
    texts = [*add_noise(TEXTS, 0.1), "", "привет 中文 12"]
    inputs = result.tokenizer(texts, padding=True, return_tensors="pt")
    batched_logits = result.model(**inputs).logits.detach()
    # The batch must mix texts with and without merged positions.
    _, is_merged = result.model.embed(inputs["input_ids"], inputs["char_ids"])
    assert is_merged[: len(TEXTS)].any()
    assert not is_merged[len(TEXTS) :].any()
    classifier = pipeline("text-classification", str(directory), function_to_apply="none")
    assert_close(torch.tensor([row["score"] for row in classifier(texts)]), batched_logits.max(1).values)


def test_checkpoint_loads_without_the_package(alignment):
    directory, result = alignment
    script = """
import sys, transformers
sys.modules["rce_hf"] = None
print(transformers.pipeline("text-classification", sys.argv[1], trust_remote_code=True)(sys.argv[2])[0]["score"])
"""
    text = "the functoin retunrs the vаlue"
    expected = result.model(**result.tokenizer(text, return_tensors="pt")).logits.softmax(1).max().item()
    assert float(run_python("-c", script, directory, text)) == pytest.approx(expected, abs=1e-5)


def test_word_vectors_search_the_lexicon(aligned_directory):
    vectors = rce_hf.WordVectors.from_pretrained(aligned_directory)
    assert vectors.most_similar("expresssion", topn=1)[0][0] == "expression"
    assert "expression" not in dict(vectors.most_similar("Expression"))


def test_english_lexicon_includes_informal_words(source, aligned_directory, tmp_path):
    rce_hf.align(source, None, tmp_path, **FAST_ALIGNMENT_ARGUMENTS, language="en", max_lexicon=6000)
    informal_words = {"lol", "ppl", "dont", "thats"}
    assert informal_words <= set(rce_hf.WordVectors.from_pretrained(tmp_path))
    assert informal_words.isdisjoint(rce_hf.WordVectors.from_pretrained(aligned_directory))


def test_resumed_run_equals_an_uninterrupted_run(source, tmp_path):
    misspellings_path = tmp_path / "list.csv"
    misspellings_path.write_text("correct,misspelt\nthe,teh\n")
    flags = format_flags(FAST_ALIGNMENT_ARGUMENTS | {"max_steps": 13, "misspellings": misspellings_path})

    def run_align(directory_name):
        main(["align", str(source), *flags, "--output_dir", str(tmp_path / directory_name)])

    run_align("uninterrupted")
    with run_at_step(10, lambda: signal.raise_signal(signal.SIGINT)), pytest.raises(SystemExit, match="130"):
        run_align("resumed")
    run_align("resumed")
    assert_same_weights(tmp_path / "resumed", tmp_path / "uninterrupted")
    assert str(tmp_path) not in (tmp_path / "resumed/config.json").read_text()


def test_sentence_transformers_modules_are_preserved(corpus, tmp_path):
    encoder = modules.Transformer(str(save_source_model(tmp_path / "encoder", corpus, auto_class="AutoModel")))
    source_model = SentenceTransformer(
        modules=[encoder, modules.Pooling(32, "max"), modules.Dense(32, 5), modules.Normalize()]
    )
    source_model.save_pretrained(str(tmp_path / "source"))
    rce_hf.align(tmp_path / "source", corpus, tmp_path / "model", **FAST_ALIGNMENT_ARGUMENTS)
    aligned_model = SentenceTransformer(str(tmp_path / "model"))
    np.testing.assert_allclose(aligned_model.encode(TEXTS), source_model.encode(TEXTS), atol=1e-5)


def compute_mean_cosine(result, words, spellings):
    """Compare the source's embeddings of `words` with the vectors that regression predicts from `spellings`."""
    model = result.model
    targets = model.get_input_embeddings()(torch.tensor(result.tokenizer.convert_tokens_to_ids(words)))
    vectors = model.projection(model.embedding(torch.from_numpy(result.tokenizer.alphabet.spell(spellings))))
    return torch.cosine_similarity(vectors, targets).mean()


def test_regression_approximates_embeddings_and_noisy_epochs_add_robustness(source, tmp_path):
    settings = SMALL_CNN_ARGUMENTS | {"max_steps": 400, "per_device_train_batch_size": 128}
    char_result = rce_hf.align(source, None, tmp_path / "char", **settings, preset="char")
    char_s_result = rce_hf.align(source, None, tmp_path / "char-s", **settings, preset="char-s")
    words = [word for word in char_result.tokenizer.get_vocab() if word.isalpha() and len(word) > 3]
    noisy_words = add_noise(words, 0.2, "lookalike")
    assert compute_mean_cosine(char_result, words, words) > 0.4
    assert compute_mean_cosine(char_s_result, words, noisy_words) > compute_mean_cosine(char_result, words, noisy_words)


def test_glyph_preset_gives_homoglyphs_similar_vectors(source, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    ViTModel(ViTConfig(image_size=32, patch_size=8, **sizes)).save_pretrained(tmp_path / "vit")
    settings = SMALL_CNN_ARGUMENTS | {"preset": "char-e", "glyph_model": str(tmp_path / "vit")}
    rce_hf.align(source, None, tmp_path / "model", **settings)
    embedding = AutoModel.from_pretrained(tmp_path / "model").embedding
    latin, cyrillic, unrelated = embedding(torch.from_numpy(embedding.alphabet.spell(["pea", "реа", "tin"])))
    assert (latin - cyrillic).norm() < (latin - unrelated).norm() / 10


def test_align_rejects_unsupported_models_and_options(source, pretrained, tmp_path):
    GPT2Config().save_pretrained(tmp_path / "gpt")
    for model, settings, message in [
        (tmp_path / "gpt", {}, "Only text encoders"),
        (tmp_path, {}, "cannot be loaded"),
        (pretrained, {}, "already an RCE model"),
        (source, {"init": str(pretrained)}, "not aligned"),
        (source, {"preset": "char", "noise": 0.1}, "defines its own noise"),
    ]:
        with pytest.raises(InputError, match=message):
            rce_hf.align(model, None, tmp_path / "model", **settings)
    assert not (tmp_path / "model").exists()


def test_pretrain_and_export_reject_an_aligned_model(aligned_directory, tmp_path):
    with pytest.raises(InputError, match="aligned model"):
        rce_hf.pretrain(iter(TEXTS), tmp_path / "model", init=str(aligned_directory))
    with pytest.raises(InputError, match="aligned model"):
        rce_hf.export_onnx(aligned_directory, tmp_path / "model.onnx")


def test_robustness_accuracy_matches_pipeline_predictions(source, aligned_directory, corpus, tmp_path, capsys):
    word_lists = [line.split() for line in corpus.read_text().splitlines()]
    texts = [" ".join(words[:12]) for words in word_lists if len(words) > 20][:60]
    classifier = pipeline("text-classification", str(source))
    labels = [row["label"] for row in classifier(texts)]
    data_path = tmp_path / "data.tsv"
    data_path.write_text("".join(f"{label.lower()}\t{text}\n" for label, text in zip(labels, texts, strict=True)))
    arguments = ["evaluate", "robustness", str(source), str(aligned_directory), "--data", str(data_path)]
    arguments += ["--kinds", "keyboard", "lookalike", "--levels", "0.2", "--seeds", "2"]

    main([*arguments, "--json", "--plot", str(tmp_path / "plot.png")])
    # Accuracies are indexed by noise type, noise level and seed.
    source_accuracy, aligned_accuracy = json.loads(capsys.readouterr().out)["accuracy"].values()
    predictions = [row["label"] for row in classifier(add_noise(texts, 0.2, "keyboard", seed=1))]
    assert source_accuracy["keyboard"][0] == [1.0]
    assert source_accuracy["keyboard"][1][1] == np.mean(np.equal(predictions, labels))
    assert min(aligned_accuracy["lookalike"][1]) >= max(source_accuracy["lookalike"][1])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    main(arguments)
    expected_row = f"| keyboard | {source.name} | 100.0% | {np.mean(source_accuracy['keyboard'][1]):.1%} ±"
    assert expected_row in capsys.readouterr().out


def test_robustness_rejects_unknown_labels_and_models_without_a_head(source, pretrained):
    with pytest.raises(InputError, match="no label 'spam'"):
        rce_hf.evaluate_robustness(source, [("0", "a"), ("spam", "b")])
    with pytest.raises(InputError, match="lacks 2 weights"):
        rce_hf.evaluate_robustness(pretrained, [("0", "a")])
