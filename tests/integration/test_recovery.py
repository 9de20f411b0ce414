"""Interruptions, write failures and invalid arguments cause no loss of checkpoints, models or user files."""

import itertools
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
from functools import partial

import pytest
from transformers import AutoModelForPreTraining

import rce_hf
from rce_hf import InputError
from rce_hf.training.run_directory import RunDirectory
from rce_hf_cli import main
from support.helpers import (
    FAST_TRAINING_ARGUMENTS,
    FAST_VECTOR_ARGUMENTS,
    assert_same_weights,
    format_flags,
    interrupt_run,
    load_weights,
    read_files,
    run_at_step,
    write_files,
)
from support.source_models import FAST_ALIGNMENT_ARGUMENTS

SAVE_ARGUMENTS = {"max_steps": 12, "save_strategy": "steps", "save_steps": 3}
PRETRAINING_ARGUMENTS = FAST_TRAINING_ARGUMENTS | {
    "max_steps": 12,
    "save_steps": 3,
    "dropout": 0.1,
    "gradient_accumulation_steps": 2,
}
PROCESS_TIMEOUT_SECONDS = 120


@pytest.fixture(scope="module", params=["pretrain", "vectors", "align"])
def train(request, corpus, source):
    """Runs one of the training commands for 12 steps, with a checkpoint every 3 steps."""
    commands = {
        "pretrain": (rce_hf.pretrain, PRETRAINING_ARGUMENTS),
        "vectors": (rce_hf.train_vectors, FAST_VECTOR_ARGUMENTS | SAVE_ARGUMENTS),
        "align": (partial(rce_hf.align, source), FAST_ALIGNMENT_ARGUMENTS | SAVE_ARGUMENTS),
    }
    run_command, settings = commands[request.param]

    def train(output_directory, corpus=corpus, **overrides):
        return run_command(corpus, output_directory, **settings | overrides)

    return train


@pytest.fixture(scope="module")
def uninterrupted_directory(train, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    train(directory)
    return directory


def run_until_killed(function, should_kill):
    """Call `function` in a child process, send it SIGKILL at an audit event, and return the exit code."""

    def kill_at_event(event, event_arguments):
        if should_kill(event, event_arguments):
            os.kill(os.getpid(), signal.SIGKILL)

    def run_with_audit_hook():
        sys.addaudithook(kill_at_event)
        function()

    process = multiprocessing.get_context("fork").Process(target=run_with_audit_hook)
    process.start()
    process.join(PROCESS_TIMEOUT_SECONDS)
    return process.exitcode


def run_until_rename(function, rename_count):
    """Kill `function` at its `rename_count`-th rename. Renames are the critical steps of saving and publishing."""
    counter = itertools.count(1)
    return run_until_killed(function, lambda event, _: event == "os.rename" and next(counter) == rename_count)


def test_ctrl_c_saves_and_the_resumed_run_matches_an_uninterrupted_run(
    train, uninterrupted_directory, tmp_path, capsys
):
    interrupt_run(partial(train, tmp_path), 5)
    assert os.listdir(tmp_path) == ["checkpoint-5"]
    # Incomplete saves must not prevent resuming from checkpoint-5.
    for name in ("checkpoint-6", "model"):
        (tmp_path / ".unfinished" / name).mkdir(parents=True)
        (tmp_path / ".unfinished" / name / "configuration_rce.py").write_text("incomplete")
    (tmp_path / ".unfinished/lock").touch()
    (tmp_path / "checkpoint-9").mkdir()
    shutil.copy(tmp_path / "checkpoint-5/config.json", tmp_path / "checkpoint-9")
    train(tmp_path)
    assert f"Resuming from {tmp_path / 'checkpoint-5'}" in capsys.readouterr().err
    assert_same_weights(tmp_path, uninterrupted_directory)


@pytest.mark.parametrize("max_file_size", [100, 50_000])
def test_a_full_disk_preserves_the_last_checkpoint(max_file_size, train, uninterrupted_directory, tmp_path, capsys):
    """`RLIMIT_FSIZE` makes writes fail as they do on a full disk."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    _, hard_limit = original_limits
    limit_file_size = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (max_file_size, hard_limit))
    try:
        with run_at_step(5, limit_file_size), pytest.raises(OSError, match="File too large"):
            train(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert os.listdir(tmp_path) == ["checkpoint-3"]
    train(tmp_path)
    assert f"Resuming from {tmp_path / 'checkpoint-3'}" in capsys.readouterr().err
    assert_same_weights(tmp_path, uninterrupted_directory)


def test_a_resume_with_other_data_or_settings_is_refused(train, corpus, tmp_path):
    interrupt_run(partial(train, tmp_path / "run"), 5)
    modified_corpus = tmp_path / corpus.name
    modified_corpus.write_text(corpus.read_text().replace("the", "thy", 1))
    with pytest.raises(InputError, match="other data"):
        train(tmp_path / "run", modified_corpus)
    with pytest.raises(InputError, match="other learning_rate"):
        train(tmp_path / "run", learning_rate=1e-5)
    assert os.listdir(tmp_path / "run") == ["checkpoint-5"]


def test_a_finished_model_is_replaced_only_with_overwrite_output_dir(train, uninterrupted_directory, tmp_path):
    directory = shutil.copytree(uninterrupted_directory, tmp_path / "model")
    with pytest.raises(InputError, match="--overwrite_output_dir"):
        train(directory, max_steps=6)
    assert_same_weights(directory, uninterrupted_directory)
    train(directory, max_steps=6, overwrite_output_dir=True)
    assert [path.name for path in directory.glob("checkpoint-*")] == ["checkpoint-6"]
    train(tmp_path / "expected", max_steps=6)
    assert_same_weights(directory, tmp_path / "expected")


def test_divergence_stops_the_run_and_saves_only_finite_weights(train, tmp_path):
    with pytest.raises(InputError, match="diverged"):
        train(tmp_path, learning_rate=1e30, save_steps=1)
    assert not (tmp_path / "config.json").exists()
    [checkpoint] = tmp_path.iterdir()
    assert all(value.isfinite().all() for value in load_weights(checkpoint).values())


def test_a_run_killed_while_it_saves_resumes(corpus, tmp_path, tmp_path_factory, capsys):
    def is_tokenizer_write(event, event_arguments):
        # This write follows the weights, and precedes the optimizer state.
        return event == "open" and str(event_arguments[0]).endswith("checkpoint-6/tokenizer_config.json")

    uninterrupted_directory = tmp_path_factory.mktemp("uninterrupted")
    rce_hf.pretrain(corpus, uninterrupted_directory, **PRETRAINING_ARGUMENTS)
    arguments = ["pretrain", str(corpus), "--output_dir", str(tmp_path), *format_flags(PRETRAINING_ARGUMENTS)]
    assert run_until_killed(partial(main, arguments), is_tokenizer_write) == -signal.SIGKILL
    assert sorted(os.listdir(tmp_path)) == [".unfinished", "checkpoint-3"]
    assert (tmp_path / ".unfinished/checkpoint-6/model.safetensors").exists()
    assert not (tmp_path / ".unfinished/checkpoint-6/optimizer.safetensors").exists()
    main(arguments)
    assert f"Resuming from {tmp_path / 'checkpoint-3'}" in capsys.readouterr().err
    assert_same_weights(tmp_path, uninterrupted_directory)
    assert not (tmp_path / ".unfinished").exists()


def test_kills_at_random_renames_do_not_change_the_weights(train, uninterrupted_directory, tmp_path, request):
    generator = random.Random(request.node.name)
    for rename_count in (generator.randint(2, 4), generator.randint(2, 4), generator.randint(8, 20)):
        assert run_until_rename(partial(train, tmp_path), rename_count) == -signal.SIGKILL
    train(tmp_path)
    assert_same_weights(tmp_path, uninterrupted_directory)


def test_a_run_without_checkpoints_can_be_repeated_after_a_kill_while_publishing(corpus, tmp_path):
    train = partial(rce_hf.train_vectors, corpus, tmp_path, **FAST_VECTOR_ARGUMENTS, save_strategy="no")
    run_until_rename(train, rename_count=8)
    assert len(os.listdir(tmp_path)) > 2
    assert not (tmp_path / "config.json").exists()
    assert train().encode(["word"]).any()


# Each file of the previous model is moved out, and then each new file is moved in. A model has about 20 files.
@pytest.mark.parametrize("rename_count", [5, 30], ids=["moving out", "moving in"])
def test_a_kill_while_replacing_a_model_restores_the_previous_model(rename_count, corpus, tmp_path):
    train = partial(rce_hf.train_vectors, corpus, tmp_path, **FAST_VECTOR_ARGUMENTS, save_strategy="no")
    train()
    expected = read_files(tmp_path)
    overwrite = partial(train, seed=1, overwrite_output_dir=True)
    assert run_until_rename(overwrite, rename_count) == -signal.SIGKILL
    assert not (tmp_path / "config.json").exists()
    with pytest.raises(InputError, match="already holds a model"):
        train()
    assert read_files(tmp_path) == expected


def test_a_locked_output_directory_refuses_a_second_run(corpus, tmp_path):
    run_directory = RunDirectory(tmp_path)
    with run_directory.reserve(is_owner=True):
        with pytest.raises(InputError, match="Another run is using"):
            rce_hf.pretrain(corpus, tmp_path, **FAST_TRAINING_ARGUMENTS)
        assert run_directory.scratch_directory.exists()


@pytest.mark.parametrize("name", ["README.md", "configuration_rce.py", "checkpoint-6/training_args.bin"])
def test_conflicting_user_files_are_not_replaced(corpus, tmp_path, name):
    write_files(tmp_path, {name: b"user content"})
    with pytest.raises(InputError, match=f"already holds {name.partition('/')[0]}"):
        rce_hf.pretrain(corpus, tmp_path, **FAST_TRAINING_ARGUMENTS)
    assert read_files(tmp_path) == {name: b"user content"}


def test_a_loaded_model_can_be_saved_over_its_memory_mapped_weights_file(pretrained, tmp_path):
    directory = shutil.copytree(pretrained, tmp_path / "model")
    model = AutoModelForPreTraining.from_pretrained(directory)
    model.save_pretrained(directory)
    assert_same_weights(directory, pretrained)
    assert model.embedding.memory.weight.equal(load_weights(pretrained)["embedding.memory.weight"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a corpus"),
        (["missing.txt"], "No file found at 'missing.txt'"),
        (["empty.txt"], "no text in empty.txt"),
        (["words.txt", "--weights", "1", "2"], "one positive number for each"),
        (["words.txt", "--size", "huge"], "tiny, small, base"),
        (["words.txt", "--encoding", "klingon"], "unknown"),
        (["words.txt", "--mlm_head", "softmax"], "contrastive"),
        (["words.txt", "--mlm_probability", "15"], "mlm_probability"),
        (["words.txt", "--max_length", "3"], "max_length"),
        (["words.txt", "--init", "."], "not a checkpoint"),
        (["words.txt", "--load_best_model_at_end"], "does not work"),
    ],
)
def test_invalid_arguments_exit_with_one_line_and_create_no_output(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").write_text(" \n")
    (tmp_path / "words.txt").write_text("Some words.")
    with pytest.raises(SystemExit, match=f"^rce-hf: .*{message}.*$"):
        main(["pretrain", *arguments, "--output_dir", "model"])
    assert not (tmp_path / "model").exists()


def test_control_characters_in_a_file_name_are_escaped(tmp_path, capsys):
    path = tmp_path / "a\x1b[2J.txt"
    path.write_text("")
    with pytest.raises(SystemExit, match=r"no text in a\\x1b\[2J"):
        main(["pretrain", str(path), "--output_dir", str(tmp_path / "model")])
    path.write_text("Some words.")
    rce_hf.pretrain(path, tmp_path / "model", **FAST_TRAINING_ARGUMENTS)
    assert "Read a\\x1b[2J.txt" in capsys.readouterr().err
