"""A run replaces only the files of a model or of a run, and no file of a replaced model affects the new one."""

import json
import shutil
from functools import partial

import pytest
from transformers import AutoModel, AutoTokenizer

import rce_hf
from rce_hf import InputError, RCEModel, RCETokenizer, WordVectors
from support.helpers import (
    FAST_VECTOR_ARGUMENTS,
    assert_close,
    build_small_config,
    interrupt_run,
    read_files,
    run_at_step,
    write_files,
)

SETTINGS = FAST_VECTOR_ARGUMENTS | {"objectives": ["identity"], "save_steps": 3}
USER_CONTENT = b"user content"
USER_JSON = b'{"user_key": 1}'
# Files of a previous model that would affect how the new model loads.
STALE_FILES = {
    "special_tokens_map.json": b'{"mask_token": "<mask>"}',
    "added_tokens.json": b'{"<stale>": 9999}',
    "chat_template.jinja": b"stale",
    "adapter_config.json": b'{"base_model_name_or_path": "missing"}',
    "adapter_model.bin": b"stale",
    "pytorch_model.bin": b"stale",
    "model.safetensors.index.json": b'{"weight_map": {"a": "pytorch_model.bin"}}',
    "modules.json": json.dumps([{"path": ""}, {"path": "1_Pooling"}]).encode(),
    "sentence_bert_config.json": b'{"do_lower_case": true}',
}


@pytest.fixture
def train(corpus, tmp_path):
    return partial(rce_hf.train_vectors, corpus, tmp_path, **SETTINGS)


def assert_files_unchanged(directory, expected):
    actual = {name: content for name, content in read_files(directory).items() if name in expected}
    assert actual == expected


@pytest.mark.parametrize("name", ["checkpoint-3/notes.txt", ".unfinished/model/notes.txt", "special_tokens_map.json"])
def test_a_conflicting_file_is_refused_before_training(name, train, tmp_path, capsys):
    write_files(tmp_path, {name: b"{}"})
    with pytest.raises(InputError, match=name.partition("/")[0]):
        train()
    assert read_files(tmp_path) == {name: b"{}"}
    assert "Read " not in capsys.readouterr().err


def test_overwriting_preserves_user_files(train, tmp_path):
    train(seed=1)
    names = ["checkpoint-3/notes.txt", "checkpoint-6/notes.json", ".unfinished/notes.txt", "README.md", "vocab.txt"]
    user_files = dict.fromkeys(names, USER_CONTENT)
    write_files(tmp_path, user_files)
    train(overwrite_output_dir=True)
    assert_files_unchanged(tmp_path, user_files)
    assert read_files(tmp_path / "checkpoint-6") == {"notes.json": USER_CONTENT}
    assert AutoModel.from_pretrained(tmp_path).config.pretraining["settings"]["seed"] == 42


@pytest.mark.parametrize("name", ["configuration_rce.py", "config.json"])
def test_overwriting_refuses_a_user_file_with_the_name_of_a_model_file(name, train, tmp_path):
    write_files(tmp_path, {name: USER_JSON})
    with pytest.raises(InputError, match=f"already holds {name}"):
        train(overwrite_output_dir=True)
    assert read_files(tmp_path) == {name: USER_JSON}


@pytest.mark.parametrize("name", ["README.md", "configuration_rce.py", "tokenizer.json"])
def test_a_file_added_to_an_interrupted_run_is_not_replaced(name, train, tmp_path):
    interrupt_run(train, 2)
    write_files(tmp_path, {name: USER_CONTENT})
    expected = read_files(tmp_path)
    with pytest.raises(InputError, match=f"already holds {name}. Move it"):
        train()
    assert read_files(tmp_path) == expected


def test_rotation_preserves_user_files_in_a_checkpoint(train, tmp_path):
    interrupt_run(train, 2)
    user_files = {"notes.json": b"not JSON", "README.md": USER_CONTENT, "plots/loss.txt": USER_CONTENT}
    write_files(tmp_path / "checkpoint-2", user_files)
    train()
    assert read_files(tmp_path / "checkpoint-2") == user_files


def test_a_checkpoint_with_a_name_conflict_gets_a_suffix_and_resumes(train, tmp_path, capsys):
    user_files = {"checkpoint-3/notes.txt": USER_CONTENT}
    interrupt_run(train, 2)
    write_files(tmp_path, user_files)
    interrupt_run(train, 3)
    train()
    assert f"Resuming from {tmp_path / 'checkpoint-3.1'}" in capsys.readouterr().err
    assert_files_unchanged(tmp_path, user_files)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_conflict_during_training_preserves_the_user_file_and_the_model(overwrite, train, tmp_path):
    user_files = {"configuration_rce.py": USER_CONTENT}
    with (
        run_at_step(2, partial(write_files, tmp_path, user_files)),
        pytest.raises(InputError, match="model was saved in"),
    ):
        train(overwrite_output_dir=overwrite)
    assert_files_unchanged(tmp_path, user_files)
    assert WordVectors.from_pretrained(tmp_path / "model").encode(["word"]).any()


def test_a_readme_written_during_training_is_preserved(train, tmp_path):
    with run_at_step(2, partial(write_files, tmp_path, {"README.md": USER_CONTENT})):
        train()
    assert (tmp_path / "README.md").read_bytes() == USER_CONTENT
    assert WordVectors.from_pretrained(tmp_path).encode(["word"]).any()


def test_inputs_in_the_output_directory_are_not_deleted(corpus, train, tmp_path):
    train()
    write_files(tmp_path, {".unfinished/corpus.txt": corpus.read_bytes()})
    expected = read_files(tmp_path)
    for corpus_path, init in [
        (corpus, tmp_path / "checkpoint-6"),
        (tmp_path / "README.md", None),
        (tmp_path / ".unfinished/corpus.txt", None),
    ]:
        with pytest.raises(InputError, match="would delete its input"):
            rce_hf.train_vectors(corpus_path, tmp_path, **SETTINGS, init=init, overwrite_output_dir=True)
        assert read_files(tmp_path) == expected


def test_a_model_can_be_trained_further_in_its_own_directory(train, tmp_path):
    expected = train().encode(["word"])
    actual = train(init=tmp_path, learning_rate=0, overwrite_output_dir=True).encode(["word"])
    assert_close(actual, expected)


def test_overwriting_a_transformers_model_leaves_none_of_its_files(corpus, source, tmp_path):
    directory = shutil.copytree(source, tmp_path / "transformers-model")
    unloaded_files = ["vocab.txt", "merges.txt", "1_Pooling/config.json", "model-00001-of-00002.safetensors"]
    write_files(directory, STALE_FILES | dict.fromkeys([*unloaded_files, "notes.txt"], b"{}"))
    rce_hf.train_vectors(corpus, directory, **SETTINGS, overwrite_output_dir=True)
    rce_hf.train_vectors(corpus, tmp_path / "expected", **SETTINGS)
    assert AutoTokenizer.from_pretrained(directory).mask_token == "[MASK]"
    assert set(read_files(directory)) == {*read_files(tmp_path / "expected"), "notes.txt"}


def test_saving_over_a_transformers_model_leaves_no_file_that_affects_loading(source, tmp_path):
    directory = shutil.copytree(source, tmp_path / "transformers-model")
    write_files(directory, STALE_FILES)
    model = RCEModel(build_small_config(None))
    model.save_pretrained(directory)
    RCETokenizer().save_pretrained(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    assert tokenizer.mask_token == "[MASK]"
    assert len(tokenizer) == len(RCETokenizer())
    assert_close(AutoModel.from_pretrained(directory).state_dict(), model.state_dict())
    assert STALE_FILES.keys().isdisjoint(read_files(directory))


def test_a_failed_save_restores_the_stale_files(source, tmp_path):
    directory = shutil.copytree(source, tmp_path / "transformers-model")
    write_files(directory, STALE_FILES)
    with pytest.raises(ValueError):
        RCEModel(build_small_config(None)).save_pretrained(directory, max_shard_size="invalid")
    assert_files_unchanged(directory, STALE_FILES)


def test_sharded_and_single_file_weights_replace_each_other(tmp_path):
    for max_shard_size in ("1GB", "100KB", "1GB"):
        model = RCEModel(build_small_config(None))
        model.save_pretrained(tmp_path, max_shard_size=max_shard_size)
        assert_close(AutoModel.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_saving_a_tokenizer_in_a_model_directory_preserves_a_user_module(tmp_path):
    RCEModel(build_small_config(None)).save_pretrained(tmp_path)
    write_files(tmp_path, {"tokenization_rce.py": USER_CONTENT})
    with pytest.raises(FileExistsError, match=r"tokenization_rce\.py"):
        RCETokenizer().save_pretrained(tmp_path)
    assert (tmp_path / "tokenization_rce.py").read_bytes() == USER_CONTENT


def test_saving_replaces_the_code_of_another_release(pretrained, tmp_path):
    directory = shutil.copytree(pretrained, tmp_path / "model")
    for path in directory.glob("*.py"):
        path.write_bytes(b"# Another release.\n" + path.read_bytes())
    AutoModel.from_pretrained(directory).save_pretrained(directory)
    AutoTokenizer.from_pretrained(directory).save_pretrained(directory)
    assert (directory / "tokenization_rce.py").read_bytes() == (pretrained / "tokenization_rce.py").read_bytes()
