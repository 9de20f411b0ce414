import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics as python_docs

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from rce_hf import RCEConfig
from rce_hf.model.rce_compaction import WordIndex
from rce_hf.pretraining.command import build_trainer
from rce_hf.pretraining.options import resolve_options
from rce_hf.training.arguments import build_training_arguments
from rce_hf.training.progress import ProgressCallback
from rce_hf.training.run_directory import RunDirectory

ROOT = Path(__file__).parents[2]
SMALL_EMBEDDING = {
    "embedding_size": 32,
    "char_hidden_size": 32,
    "char_heads": 2,
    "char_intermediate_size": 48,
    "memory_rows": 2000,
}
SMALL_BACKBONE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
# Settings with which `pretrain` takes about a second.
FAST_TRAINING_ARGUMENTS = {
    **SMALL_EMBEDDING,
    **SMALL_BACKBONE,
    "max_steps": 6,
    "per_device_train_batch_size": 8,
    "eval_steps": 100,
    "save_steps": 1000,
    "bf16": False,
}
FAST_VECTOR_ARGUMENTS = SMALL_EMBEDDING | {"max_steps": 6, "per_device_train_batch_size": 70, "bf16": False}
BACKBONES = ["bert", "distilbert", "roberta", "xlm-roberta", "electra", "modernbert", "deberta-v2", "mpnet"]
TEXTS = ["Gallia est omnis divisa in partes tres.", "Tórshavn er høvuðsstaður", "한국어 a"]

_BACKBONE_SETTINGS = {
    "distilbert": {"hidden_dim": 64},
    "electra": {"embedding_size": 16},
    "modernbert": {"local_attention": 4, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3},
    "deberta-v2": {"pooler_hidden_size": 32, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
}
_BACKBONE_SETTINGS["modernbert"] |= {"cls_token_id": 2, "sep_token_id": 3}


def build_small_config(backbone="bert", **settings):
    if backbone is not None:
        # Large initial weights make every input matter, so that a mistake shows in the outputs.
        shape = SMALL_BACKBONE | {"vocab_size": 5, "max_position_embeddings": 130, "initializer_range": 0.2}
        backbone = AutoConfig.for_model(backbone, **shape | _BACKBONE_SETTINGS.get(backbone, {}))
    return RCEConfig(backbone=backbone, **SMALL_EMBEDDING | settings)


def write_python_docs(path, topics):
    """Write Python's English documentation, with one paragraph per line and one topic per document."""
    documents = [python_docs[name] for name in sorted(python_docs)[:topics]]
    paragraphs = [[" ".join(part.split()) for part in text.split("\n\n") if part.strip()] for text in documents]
    path.write_text("\n\n".join("\n".join(lines) for lines in paragraphs), encoding="utf-8")
    return path


def build_pretraining_trainer(corpus, directory, **settings):
    training_config = resolve_options(settings)
    return build_trainer(
        [corpus], training_config, build_training_arguments(training_config, directory), RunDirectory(directory)
    )


@contextmanager
def run_at_step(step, action):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == step:
            action()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ProgressCallback, "on_step_end", on_step_end)
        yield


def interrupt_run(train, step, signal_number=signal.SIGINT):
    with run_at_step(step, partial(signal.raise_signal, signal_number)), pytest.raises(KeyboardInterrupt):
        train()


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def remove_word_index(batch):
    return {key: values for key, values in batch.items() if key not in WordIndex._fields}


def format_flags(settings):
    return [str(part) for name, value in settings.items() for part in (f"--{name}", value)]


def run_python(*arguments, **options):
    """Run a new interpreter, and return its standard output."""
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    if result.returncode:
        pytest.fail(result.stdout[-2000:] + result.stderr[-4000:], pytrace=False)
    return result.stdout


def load_weights(directory):
    return load_file(Path(directory, "model.safetensors"))


def assert_same_weights(first_directory, second_directory):
    torch.testing.assert_close(load_weights(first_directory), load_weights(second_directory), rtol=0, atol=0)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)
