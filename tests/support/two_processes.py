"""The program that test_distributed.py launches: `python -m support.two_processes TOPOLOGY CORPUS DIRECTORY`."""

import errno
import os
import shutil
import signal
import sys
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from accelerate import DistributedType
from accelerate.state import AcceleratorState
from accelerate.utils import FullyShardedDataParallelPlugin
from safetensors.torch import save_file
from transformers import Trainer, TrainingArguments

import rce_hf
from rce_hf.data.pairs import SentencePairs
from rce_hf.pretraining import count_initialization
from rce_hf.training import trainer as trainer_module
from rce_hf.training.trainer import SafeTrainer
from support.helpers import FAST_TRAINING_ARGUMENTS, FAST_VECTOR_ARGUMENTS, ROOT, build_small_config, run_at_step
from support.source_models import FAST_ALIGNMENT_ARGUMENTS

TOKENIZER = rce_hf.RCETokenizer()
SETTINGS = FAST_TRAINING_ARGUMENTS | {"max_steps": 4, "save_steps": 2, "save_total_limit": 2, "use_cpu": True}
# The examples of a run on two processes.
EXAMPLE_COUNT = 2 * SETTINGS["max_steps"] * SETTINGS["per_device_train_batch_size"]

VECTOR_SETTINGS = FAST_VECTOR_ARGUMENTS | {
    "objectives": ["counts", "grammar", "context_dictionary", "language_model"],
    "lstm_size": 8,
}
TEXT = "The [MASK] statement"
SHORT_TIMEOUT_SECONDS = 1


def train_on_fixed_masks(output_directory, batch_size):
    """The decoder's loss is a mean over the targets, so every text has one target, of equal length."""
    torch.manual_seed(0)
    config = build_small_config("modernbert", mlm_head="characters", use_cnn=True)
    collator = rce_hf.RCEDataCollator(TOKENIZER, mlm_probability=0.01, random_replace_prob=0)
    examples = [
        {
            **TOKENIZER("abc cab", " ".join(["bca"] * (1 + index % 3))),
            "mask_seed": index,
            "next_sentence_label": index % 2,
        }
        for index in range(16)
    ]
    arguments = TrainingArguments(
        output_directory,
        per_device_train_batch_size=batch_size,
        max_steps=2,
        optim="sgd",
        learning_rate=0.1,
        use_cpu=True,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        ddp_find_unused_parameters=False,
    )
    trainer = Trainer(rce_hf.RCEBertForPreTraining(config), arguments, collator, examples)
    trainer.train()
    trainer.save_model()


def get_rank():
    return int(os.environ["RANK"])


def terminate_second_process():
    if get_rank() == 1:
        signal.raise_signal(signal.SIGTERM)


def pretrain_and_resume(corpus, directory):
    """Run without interruption, from a named checkpoint, and after a signal. Return the first run's model."""
    result = rce_hf.pretrain(corpus, directory / "uninterrupted", **SETTINGS)
    checkpoint = directory / "uninterrupted/checkpoint-2"
    rce_hf.pretrain(corpus, directory / "resumed", **SETTINGS, resume_from_checkpoint=str(checkpoint))
    with run_at_step(1, terminate_second_process), pytest.raises(KeyboardInterrupt):
        rce_hf.pretrain(corpus, directory / "interrupted", **SETTINGS)
    assert (directory / "interrupted/checkpoint-1").exists()
    rce_hf.pretrain(corpus, directory / "interrupted", **SETTINGS)
    return result.model


def pretrain_with_ddp(corpus, directory):
    sampled_indices = []
    sample_pair = SentencePairs.sample_pair

    def record_sample(dataset, index):
        is_training_set = len(dataset) == EXAMPLE_COUNT
        if is_training_set:
            sampled_indices.append(index)
        return sample_pair(dataset, index)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SentencePairs, "sample_pair", record_sample)
        model = pretrain_and_resume(corpus, directory / "ddp")
    tensors = {**model.state_dict(), "sampled_indices": torch.tensor(sampled_indices)}
    save_file(tensors, directory / f"pretrained{get_rank()}.safetensors")


def train_vectors_and_align(corpus, directory):
    vectors = rce_hf.train_vectors(corpus, directory / "vectors", **VECTOR_SETTINGS)
    aligned = rce_hf.align(directory / "source", corpus, directory / "aligned", **FAST_ALIGNMENT_ARGUMENTS).model
    tensors = {"vectors": torch.from_numpy(vectors.vectors), "lexicon": aligned.corrector.lexicon.vectors}
    save_file(tensors, directory / f"vectors_and_lexicon{get_rank()}.safetensors")


def record_error(directory, name, function):
    """Write the error that `function` must raise in this process, for `read_errors` in test_distributed.py."""
    with pytest.raises((Exception, KeyboardInterrupt)) as raised:
        function()
    (directory / f"{name}{get_rank()}.txt").write_text(f"{raised.typename}: {raised.value}")


def pretrain_with_slow_first_process(corpus, directory):
    """Until training starts, the default group has a short timeout, which reading and counting both exceed."""
    set_timeout = torch.distributed.group.WORLD.set_timeout
    fit_count_vectors = count_initialization.fit_count_vectors

    def read_slowly():
        time.sleep(2 * SHORT_TIMEOUT_SECONDS)
        yield from corpus.read_text().splitlines()

    def count_slowly(*args, **kwargs):
        if get_rank() == 0:
            time.sleep(2 * SHORT_TIMEOUT_SECONDS)
        fit_count_vectors(*args, **kwargs)

    def train_with_default_timeout(trainer, **kwargs):
        set_timeout(trainer.args.ddp_timeout_delta)
        Trainer.train(trainer, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(count_initialization, "fit_count_vectors", count_slowly)
        patch.setattr(SafeTrainer, "train", train_with_default_timeout)
        set_timeout(timedelta(seconds=SHORT_TIMEOUT_SECONDS))
        rce_hf.pretrain(read_slowly(), directory / "slow_reader", **SETTINGS)


def fail_in_one_process(corpus, directory):
    def read_until_error(error):
        yield "A private sentence."
        raise error

    def diverge_in_second_process(trainer, *args, **kwargs):
        loss = Trainer.compute_loss(trainer, *args, **kwargs)
        # The gradients stay finite, so the first process cannot detect this by itself.
        return loss + torch.inf if get_rank() == 1 else loss

    output_directory = directory / "failed"
    texts = read_until_error(LookupError("no such record"))
    record_error(directory, "reader", partial(rce_hf.pretrain, texts, output_directory, **SETTINGS))
    texts = read_until_error(rce_hf.InputError("invalid record"))
    record_error(directory, "input", partial(rce_hf.train_vectors, texts, output_directory, **VECTOR_SETTINGS))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SafeTrainer, "compute_loss", diverge_in_second_process)
        record_error(directory, "divergence", partial(rce_hf.pretrain, corpus, output_directory, **SETTINGS))


def enable_fsdp_on_cpu():
    """accelerate starts FSDP on accelerators only, but FSDP 2 itself runs on CPUs too."""
    fsdp_config = yaml.safe_load((ROOT / "examples/accelerate/fsdp_one_node.yaml").read_text())["fsdp_config"]
    os.environ.update({name.upper(): str(value) for name, value in fsdp_config.items()})
    initialize = AcceleratorState.__init__

    def initialize_with_fsdp(self, *args, **kwargs):
        initialize(self, *args, **kwargs)
        if self.distributed_type != DistributedType.FSDP:
            self.distributed_type = DistributedType.FSDP
            self.fsdp_plugin = FullyShardedDataParallelPlugin()

    AcceleratorState.__init__ = initialize_with_fsdp


def train_with_fsdp(corpus, directory):
    local_row_counts = set()

    def record_shard_size(trainer):
        local_row_counts.add(len(trainer.model.state_dict()["embedding.memory.weight"].to_local()))
        compute_final_metrics(trainer)

    compute_final_metrics = SafeTrainer.compute_final_metrics
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SafeTrainer, "compute_final_metrics", record_shard_size)
        model = pretrain_and_resume(corpus, directory / "fsdp")
    assert local_row_counts == {FAST_TRAINING_ARGUMENTS["memory_rows"] // 2}

    vectors = rce_hf.train_vectors(corpus, directory / "fsdp/vectors", **VECTOR_SETTINGS)
    # The processes take turns, because a result must be usable without the other process.
    for rank in (0, 1):
        if rank == get_rank():
            save_file(compute_outputs(model, vectors), directory / f"fsdp_outputs{rank}.safetensors")
        torch.distributed.barrier()
    align = partial(rce_hf.align, directory / "source", corpus, directory / "fsdp/aligned", **FAST_ALIGNMENT_ARGUMENTS)
    record_error(directory, "fsdp_align", align)


@torch.no_grad()
def compute_outputs(model, vectors):
    logits = model(**TOKENIZER(TEXT, return_tensors="pt")).prediction_logits
    return {"logits": logits, "vectors": torch.from_numpy(vectors.encode(TEXT.split()))}


def run_on_one_machine(corpus, directory):
    train_on_fixed_masks(directory / "fixed_masks", batch_size=4)
    pretrain_with_ddp(corpus, directory)
    train_vectors_and_align(corpus, directory)
    pretrain_with_slow_first_process(corpus, directory)
    fail_in_one_process(corpus, directory)
    enable_fsdp_on_cpu()
    train_with_fsdp(corpus, directory)


def run_on_two_machines(corpus, directory):
    """Each machine has its own directory, as if there were no shared disk."""
    disk = directory / f"machine{get_rank()}"

    def pretrain(name, corpus=corpus, **overrides):
        rce_hf.pretrain(corpus, disk / name, **SETTINGS, **overrides)

    def pretrain_until_signal(name, **overrides):
        with run_at_step(1, terminate_second_process), pytest.raises(KeyboardInterrupt):
            pretrain(name, **overrides)

    def fail_to_write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    pretrain_until_signal("first_node")
    record_error(directory, "missing_checkpoint", partial(pretrain, "first_node"))
    if get_rank() == 1:
        shutil.copytree(directory / "machine0/first_node/checkpoint-1", disk / "first_node/checkpoint-1")
    pretrain("first_node")

    pretrain_until_signal("each_node", save_on_each_node=True)
    with pytest.MonkeyPatch.context() as patch:
        if get_rank() == 1:
            patch.setattr(trainer_module, "save_file", fail_to_write)
        record_error(directory, "full_disk", partial(pretrain, "each_node", save_on_each_node=True))
    assert [path.name for path in (disk / "each_node").glob("checkpoint-*")] == ["checkpoint-1"]
    pretrain("each_node", save_on_each_node=True)

    rce_hf.pretrain(corpus, directory / "shared", **SETTINGS, save_on_each_node=True)

    lines = corpus.read_text().splitlines()
    record_error(directory, "different_corpora", partial(pretrain, "failed", iter(lines[get_rank() :])))
    corpus_path = corpus if get_rank() == 0 else disk / "missing.txt"
    record_error(directory, "missing_corpus", partial(pretrain, "failed", corpus_path))

    enable_fsdp_on_cpu()
    pretrain_until_signal("fsdp", save_on_each_node=True)
    pretrain("fsdp", save_on_each_node=True)


if __name__ == "__main__":
    run = {"one_machine": run_on_one_machine, "two_machines": run_on_two_machines}[sys.argv[1]]
    run(Path(sys.argv[2]), Path(sys.argv[3]))
