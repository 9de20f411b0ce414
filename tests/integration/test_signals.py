"""SIGTERM and SIGHUP stop a run as Ctrl-C does, and a run restores the global state of its process."""

import errno
import multiprocessing
import os
import random
import signal
import sys
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from filelock import FileLock
from transformers.utils import logging

import rce_hf
from rce_hf import hardware
from rce_hf.vector_training.command import VectorTrainer
from rce_hf_cli import main
from support.helpers import (
    FAST_TRAINING_ARGUMENTS,
    FAST_VECTOR_ARGUMENTS,
    assert_same_weights,
    format_flags,
    interrupt_run,
    run_at_step,
)

SETTINGS = FAST_VECTOR_ARGUMENTS | {"objectives": ["identity"]}


def fail_on_signal(signal_number, _):
    pytest.fail(f"The run did not handle signal {signal_number}.")


def raise_signal_twice(signal_number):
    signal.raise_signal(signal_number)
    signal.raise_signal(signal_number)


@pytest.fixture(params=[signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def stop_signal(request):
    """A signal whose default action, which would terminate the test process, is replaced with a test failure."""
    previous_handler = signal.signal(request.param, fail_on_signal)
    yield request.param
    assert signal.signal(request.param, previous_handler) is fail_on_signal


@pytest.fixture
def train(corpus, tmp_path):
    return partial(rce_hf.train_vectors, corpus, tmp_path, **SETTINGS)


@pytest.fixture(scope="module")
def uninterrupted_directory(corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    rce_hf.train_vectors(corpus, directory, **SETTINGS)
    return directory


def test_a_repeated_signal_saves_and_the_run_resumes(stop_signal, train, uninterrupted_directory, tmp_path):
    with run_at_step(2, partial(raise_signal_twice, stop_signal)), pytest.raises(KeyboardInterrupt):
        train()
    assert os.listdir(tmp_path) == ["checkpoint-2"]
    train()
    assert_same_weights(tmp_path, uninterrupted_directory)


def test_a_signal_during_reading_deletes_the_stored_corpus(stop_signal, tmp_path):
    def generate_texts():
        yield "A private sentence."
        signal.raise_signal(stop_signal)
        pytest.fail("Reading continued.")

    with pytest.raises(KeyboardInterrupt):
        rce_hf.pretrain(generate_texts(), tmp_path, **FAST_TRAINING_ARGUMENTS)
    assert os.listdir(tmp_path) == []


def test_a_signal_after_the_last_step_is_deferred_until_the_model_is_saved(stop_signal, train, tmp_path, monkeypatch):
    monkeypatch.setattr(VectorTrainer, "compute_final_metrics", lambda self: signal.raise_signal(stop_signal))
    with pytest.raises(KeyboardInterrupt):
        train(save_strategy="no")
    assert rce_hf.WordVectors.from_pretrained(tmp_path).encode(["word"]).any()


def test_a_second_ctrl_c_stops_without_saving(train, tmp_path):
    with run_at_step(1, partial(raise_signal_twice, signal.SIGINT)), pytest.raises(KeyboardInterrupt):
        train()
    assert os.listdir(tmp_path) == []


def test_a_closed_terminal_does_not_prevent_the_save(stop_signal, train, tmp_path, monkeypatch):
    def raise_io_error(_):
        raise OSError(errno.EIO, "Input/output error")

    def close_terminal_and_signal():
        monkeypatch.setattr(sys.stderr, "write", raise_io_error)
        signal.raise_signal(stop_signal)

    with run_at_step(2, close_terminal_and_signal), pytest.raises(KeyboardInterrupt):
        train(save_steps=100)
    assert os.listdir(tmp_path) == ["checkpoint-2"]


def test_an_ignored_sighup_stays_ignored(train, uninterrupted_directory, tmp_path):
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with run_at_step(2, partial(signal.raise_signal, signal.SIGHUP)):
            train()
    finally:
        assert signal.signal(signal.SIGHUP, previous_handler) == signal.SIG_IGN
    assert_same_weights(tmp_path, uninterrupted_directory)


def test_the_command_saves_when_its_workers_are_signalled_too(stop_signal, corpus, tmp_path):
    def signal_worker_and_main_process():
        workers = multiprocessing.active_children()
        assert len(workers) == 1
        os.kill(workers[0].pid, stop_signal)
        workers[0].join(timeout=0.3)
        assert workers[0].is_alive()
        signal.raise_signal(stop_signal)

    def run_command():
        flags = format_flags(FAST_VECTOR_ARGUMENTS | {"dataloader_num_workers": 1, "output_dir": tmp_path})
        with run_at_step(2, signal_worker_and_main_process):
            main(["vectors", str(corpus), *flags])

    process = multiprocessing.get_context("fork").Process(target=run_command)
    process.start()
    process.join(timeout=60)
    process.kill()
    assert process.exitcode == 128 + stop_signal
    assert os.listdir(tmp_path) == ["checkpoint-2"]


def get_process_state():
    return {
        "random": random.getstate(),
        "numpy": np.random.get_state()[1].tolist(),
        "torch": torch.get_rng_state().tolist(),
        "environment": dict(os.environ),
        "verbosity": logging.get_verbosity(),
        "determinism": (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.deterministic),
        "handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
    }


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_run_restores_the_state_of_its_process(is_interrupted, train):
    expected = get_process_state()
    run = partial(train, full_determinism=True, log_level="critical")
    if is_interrupted:
        interrupt_run(run, 2)
    else:
        run()
    assert get_process_state() == expected


def test_a_run_does_not_modify_an_existing_accelerator(train):
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    train(bf16=True)
    assert accelerator.mixed_precision == "no"
    assert accelerator.gradient_accumulation_steps == 3


def test_only_the_command_line_tunes_the_allocator(corpus, train, tmp_path, monkeypatch):
    mock_ctypes = Mock()
    mallopt = mock_ctypes.CDLL.return_value.mallopt
    monkeypatch.setattr(hardware.platform, "libc_ver", lambda: ("glibc", "2.36"))
    monkeypatch.setattr(hardware, "ctypes", mock_ctypes)
    train()
    assert mallopt.call_count == 0
    main(["vectors", str(corpus), "--output_dir", str(tmp_path / "command"), *format_flags(FAST_VECTOR_ARGUMENTS)])
    assert mallopt.call_count == 2


def test_the_output_directory_is_locked_without_fcntl(train, tmp_path, monkeypatch):
    """Windows has no `fcntl` module."""
    (tmp_path / ".unfinished").mkdir()
    with FileLock(tmp_path / ".unfinished/lock"):
        monkeypatch.setitem(sys.modules, "fcntl", None)
        with pytest.raises(rce_hf.InputError, match="Another run is using"):
            train()
