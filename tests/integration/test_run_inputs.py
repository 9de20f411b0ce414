"""A run resumes only with the inputs that it started with, and `--overwrite_output_dir` starts a new run."""

import json
import os
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from transformers import ViTConfig, ViTModel

import rce_hf
from rce_hf import InputError, RCEModel, RCETokenizer
from support.helpers import FAST_VECTOR_ARGUMENTS, assert_same_weights, build_small_config, interrupt_run, read_files
from support.source_models import FAST_ALIGNMENT_ARGUMENTS

SETTINGS = FAST_VECTOR_ARGUMENTS | {"objectives": ["identity"], "save_steps": 3}


def save_initial_checkpoint(directory):
    RCEModel(build_small_config(None)).save_pretrained(directory)
    RCETokenizer().save_pretrained(directory)
    return directory


@pytest.fixture
def train(corpus, tmp_path):
    return partial(rce_hf.train_vectors, corpus, tmp_path / "run", **SETTINGS)


@pytest.mark.parametrize(
    "modify_checkpoint",
    [
        lambda directory: RCEModel(build_small_config(None)).save_pretrained(directory),
        lambda directory: RCETokenizer(["word"]).save_pretrained(directory),
        lambda directory: save_file({"identity.decoder.context.bias": torch.ones(32)}, directory / "heads.safetensors"),
    ],
    ids=["weights", "tokenizer", "heads"],
)
def test_a_changed_init_checkpoint_with_the_same_name_is_refused(modify_checkpoint, train, tmp_path):
    init = save_initial_checkpoint(tmp_path / "a/vectors")
    interrupt_run(partial(train, init=init), 2)
    other_init = shutil.copytree(init, tmp_path / "b/vectors")
    modify_checkpoint(other_init)
    with pytest.raises(InputError, match="other init"):
        train(init=other_init)


def test_a_run_resumes_with_renamed_inputs(corpus, train, tmp_path, capsys):
    init = save_initial_checkpoint(tmp_path / "vectors")
    interrupt_run(partial(train, init=init), 2)
    renamed_corpus = shutil.copy(corpus, tmp_path / "renamed.txt")
    renamed_init = init.rename(tmp_path / "renamed")
    rce_hf.train_vectors(renamed_corpus, tmp_path / "run", **SETTINGS, init=renamed_init)
    assert "Resuming from" in capsys.readouterr().err


def test_a_checkpoint_with_another_vocabulary_is_refused(train, tmp_path):
    interrupt_run(train, 3)
    RCETokenizer(["word"]).save_pretrained(tmp_path / "run/checkpoint-3")
    with pytest.raises(InputError, match="another vocabulary"):
        train()


def test_changed_misspellings_are_refused(train, tmp_path):
    misspellings_path = tmp_path / "pairs.csv"
    misspellings_path.write_text("correct,misspelt\nthe,teh\n")
    interrupt_run(partial(train, noise=0.1, misspellings=misspellings_path), 2)
    misspellings_path.write_text("correct,misspelt\nthe,hte\n")
    with pytest.raises(InputError, match="other misspellings"):
        train(noise=0.1, misspellings=misspellings_path)


def test_a_changed_source_tokenizer_is_refused(source, tmp_path):
    directory = shutil.copytree(source, tmp_path / "source")
    align = partial(rce_hf.align, directory, None, tmp_path / "run", **FAST_ALIGNMENT_ARGUMENTS)
    interrupt_run(align, 2)
    config_path = directory / "tokenizer_config.json"
    tokenizer_config = json.loads(config_path.read_text())
    config_path.write_text(json.dumps(tokenizer_config | {"do_lower_case": False}))
    with pytest.raises(InputError, match="other source"):
        align()


def test_a_changed_glyph_model_is_refused(source, tmp_path):
    dimensions = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = ViTConfig(image_size=16, patch_size=8, **dimensions)
    settings = FAST_ALIGNMENT_ARGUMENTS | {
        "preset": "char-e",
        "cnn_filters": (4, 4),
        "glyph_model": str(tmp_path / "vit"),
    }
    align = partial(rce_hf.align, source, None, tmp_path / "run", **settings)
    ViTModel(config).save_pretrained(tmp_path / "vit")
    interrupt_run(align, 2)
    # A new instance has different random weights.
    ViTModel(config).save_pretrained(tmp_path / "vit")
    with pytest.raises(InputError, match="other glyph_model"):
        align()


def test_overwriting_uses_a_retrained_init(corpus, train, tmp_path):
    init = save_initial_checkpoint(tmp_path / "vectors")
    train(init=init)
    save_initial_checkpoint(init)
    train(init=init, overwrite_output_dir=True)
    rce_hf.train_vectors(corpus, tmp_path / "expected", **SETTINGS, init=init)
    assert_same_weights(tmp_path / "run", tmp_path / "expected")


@pytest.mark.parametrize("first_run", ["finished", "finished with overwrite", "interrupted"])
def test_overwriting_starts_a_new_run(first_run, train, capsys):
    if first_run == "interrupted":
        interrupt_run(train, 2)
    else:
        train(overwrite_output_dir=first_run == "finished with overwrite")
    capsys.readouterr()
    train(overwrite_output_dir=True)
    messages = capsys.readouterr().err
    assert "Step 1 of 6" in messages
    assert "is not resumed" in messages


def test_an_interrupted_overwrite_keeps_the_old_model_and_resumes(corpus, train, tmp_path, capsys):
    train(seed=1)
    old_weights = (tmp_path / "run/model.safetensors").read_bytes()
    interrupt_run(partial(train, overwrite_output_dir=True), 2)
    assert "Keep --overwrite_output_dir to resume" in capsys.readouterr().err
    assert (tmp_path / "run/model.safetensors").read_bytes() == old_weights
    train(overwrite_output_dir=True)
    assert f"Resuming from {tmp_path / 'run/checkpoint-2'}" in capsys.readouterr().err
    rce_hf.train_vectors(corpus, tmp_path / "expected", **SETTINGS)
    assert_same_weights(tmp_path / "run", tmp_path / "expected")


def test_an_overwrite_that_fails_before_its_first_save_changes_no_file(train, tmp_path):
    interrupt_run(train, 2)
    expected = read_files(tmp_path / "run")
    with pytest.raises(InputError, match="diverged"):
        train(overwrite_output_dir=True, learning_rate=1e30, save_steps=6)
    assert read_files(tmp_path / "run") == expected


def test_a_checkpoint_without_a_manifest_resumes_and_is_rotated(train, tmp_path, capsys):
    interrupt_run(train, 2)
    (tmp_path / "run/checkpoint-2/run_manifest.json").unlink()
    train()
    assert "Resuming from" in capsys.readouterr().err
    assert [name for name in os.listdir(tmp_path / "run") if name.startswith("checkpoint")] == ["checkpoint-6"]
