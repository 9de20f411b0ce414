"""Two CPU processes on the loopback address, started by `accelerate launch`."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from safetensors.torch import load_file
from transformers import AutoModelForPreTraining

import rce_hf
from support.helpers import ROOT, assert_close, assert_same_weights, format_flags, load_weights, read_files, run_python
from support.source_models import save_source_model
from support.two_processes import EXAMPLE_COUNT, SETTINGS, compute_outputs, train_on_fixed_masks

CONFIG_DIRECTORY = ROOT / "examples/accelerate"


def build_launch_arguments(config_name):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = ["--main_process_ip", "127.0.0.1", "--main_process_port", server.getsockname()[1]]
    # The tests compare weights, so they use float32.
    options = [*address, "--mixed_precision", "no"]
    return ["-m", "accelerate.commands.launch", "--config_file", CONFIG_DIRECTORY / config_name, *options]


def build_environment():
    """pytest's `pythonpath` option does not apply to subprocesses, which must import `support` too."""
    paths = [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def launch_on_two_machines(*command, timeout):
    launch_arguments = [*build_launch_arguments("ddp_many_nodes.yaml"), "--num_processes", 2]

    def launch(rank):
        run_python(*launch_arguments, "--machine_rank", rank, *command, env=build_environment(), timeout=timeout)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(launch, (0, 1)))


def read_errors(directory, name):
    return [(directory / f"{name}{rank}.txt").read_text() for rank in (0, 1)]


@pytest.fixture(scope="module")
def results(corpus, tmp_path_factory):
    """The directory with the outputs of `support.two_processes`."""
    directory = tmp_path_factory.mktemp("distributed")
    save_source_model(directory / "source", corpus)
    command = ["-m", "support.two_processes", "one_machine", corpus, directory]
    run_python(*build_launch_arguments("ddp_one_node.yaml"), *command, env=build_environment(), timeout=480)
    return directory


@pytest.fixture(scope="module")
def two_machine_results(corpus, tmp_path_factory):
    """The outputs of `support.two_processes` on machines without a shared disk."""
    directory = tmp_path_factory.mktemp("two_machines")
    launch_on_two_machines("-m", "support.two_processes", "two_machines", corpus, directory, timeout=480)
    return directory


def test_pretraining_on_two_processes_equals_two_accumulation_steps(results, corpus, tmp_path):
    """Dropout is off by default."""
    rce_hf.pretrain(corpus, tmp_path, **SETTINGS, gradient_accumulation_steps=2)
    assert_close(load_weights(results / "ddp/uninterrupted"), load_weights(tmp_path))


def test_two_processes_equal_one_with_twice_the_batch_size(results, tmp_path):
    train_on_fixed_masks(tmp_path, batch_size=8)
    assert_close(load_weights(results / "fixed_masks"), load_weights(tmp_path))


def test_each_process_reads_its_own_shard_and_their_weights_stay_identical(results):
    first, second = (load_file(results / f"pretrained{rank}.safetensors") for rank in (0, 1))
    shards = [set(state.pop("sampled_indices").tolist()) for state in (first, second)]
    assert len(shards[0]) == len(shards[1]) == EXAMPLE_COUNT // 2
    assert shards[0] | shards[1] == set(range(EXAMPLE_COUNT))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, load_weights(results / "ddp/uninterrupted"), rtol=0, atol=0)


def test_word_vectors_and_alignment_are_identical_in_both_processes(results):
    first, second = (load_file(results / f"vectors_and_lexicon{rank}.safetensors") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert_close(first["lexicon"], load_weights(results / "aligned")["corrector.lexicon.vectors"])


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("run_name", ["resumed", "interrupted"])
def test_resuming_is_exact(results, strategy, run_name):
    assert_same_weights(results / strategy / "uninterrupted", results / strategy / run_name)


def test_two_machines_with_one_process_each_train_like_one_with_two(results, corpus, tmp_path):
    command = ["-m", "rce_hf", "pretrain", corpus, "--output_dir", tmp_path, *format_flags(SETTINGS)]
    launch_on_two_machines(*command, timeout=120)
    assert_same_weights(tmp_path, results / "ddp/uninterrupted")


def test_reading_and_counting_may_exceed_the_timeout(results):
    assert (results / "slow_reader/model.safetensors").exists()


def test_a_failure_in_one_process_stops_both_and_leaves_no_files(results):
    assert read_errors(results, "reader") == [
        "LookupError: no such record",
        "RuntimeError: Process 0: LookupError: no such record",
    ]
    assert read_errors(results, "input") == ["InputError: invalid record", "InputError: Process 0: invalid record"]
    assert all("diverged by step 1:" in error for error in read_errors(results, "divergence"))
    assert not (results / "failed").exists()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("missing_checkpoint", "InputError: Process 0 would resume from step 1, but process 1 from step 0. Copy"),
        ("full_disk", "No space left on device"),
        ("different_corpora", "InputError: Processes 0 and 1 differ in data"),
        ("missing_corpus", "No file found"),
    ],
)
def test_machines_without_a_shared_disk_stop_with_the_same_error(two_machine_results, name, expected):
    assert all(expected in error for error in read_errors(two_machine_results, name))


def test_a_checkpoint_that_is_copied_to_each_machine_resumes(results, two_machine_results):
    assert_same_weights(two_machine_results / "machine0/first_node", results / "ddp/uninterrupted")
    assert os.listdir(two_machine_results / "machine1/first_node") == ["checkpoint-1"]


@pytest.mark.parametrize(("name", "strategy"), [("each_node", "ddp"), ("fsdp", "fsdp")])
@pytest.mark.parametrize("machine", ["machine0", "machine1"])
def test_save_on_each_node_resumes_and_writes_all_files(results, two_machine_results, machine, name, strategy):
    actual_directory = two_machine_results / machine / name
    expected_directory = results / strategy / "uninterrupted"
    assert_same_weights(actual_directory, expected_directory)
    assert read_files(actual_directory).keys() == read_files(expected_directory).keys()


def test_save_on_each_node_writes_once_to_a_shared_disk(results, two_machine_results):
    assert read_files(two_machine_results / "shared").keys() == read_files(results / "ddp/uninterrupted").keys()
    assert_same_weights(two_machine_results / "shared", results / "ddp/uninterrupted")


def test_no_machine_retains_temporary_files(two_machine_results):
    assert not list(two_machine_results.rglob(".unfinished"))
    assert not list(two_machine_results.glob("machine*/failed"))


TERMINATE_WHILE_READING_SCRIPT = """
import os, signal, sys, time
import rce_hf

def generate_texts():
    yield "A private sentence."
    # As a scheduler does, signal the launcher, which forwards the signal to each process.
    os.kill(os.getppid(), signal.SIGTERM)
    time.sleep(60)

rce_hf.pretrain(generate_texts(), sys.argv[1], use_cpu=True)
"""


def test_terminating_the_launcher_during_reading_leaves_no_corpus(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(TERMINATE_WHILE_READING_SCRIPT)
    output_directory = tmp_path / "model"
    output_directory.mkdir()
    command = [sys.executable, *build_launch_arguments("ddp_one_node.yaml"), script, output_directory]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120)
    assert list(output_directory.iterdir()) == []
    assert "StopSignal" in result.stderr


@pytest.mark.parametrize("rank", [0, 1])
def test_the_results_of_fsdp_equal_the_saved_models(results, rank):
    model = AutoModelForPreTraining.from_pretrained(results / "fsdp/uninterrupted")
    vectors = rce_hf.WordVectors.from_pretrained(results / "fsdp/vectors")
    actual = load_file(results / f"fsdp_outputs{rank}.safetensors")
    torch.testing.assert_close(actual, compute_outputs(model, vectors), rtol=0, atol=1e-6)


def test_align_refuses_fsdp(results):
    assert all("InputError: align does not support FSDP" in error for error in read_errors(results, "fsdp_align"))


def test_fsdp_trains_like_ddp(results):
    torch.testing.assert_close(
        load_weights(results / "fsdp/uninterrupted"), load_weights(results / "ddp/uninterrupted"), rtol=0, atol=5e-4
    )


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize(("topology", "machine_count"), [("one_node", 1), ("many_nodes", 2)])
def test_accelerate_reads_the_config_files(strategy, topology, machine_count):
    config = load_config_from_file(str(CONFIG_DIRECTORY / f"{strategy}_{topology}.yaml"))
    assert config.distributed_type == ("FSDP" if strategy == "fsdp" else "MULTI_GPU")
    assert config.num_machines == machine_count
