"""Add a tiny checkpoint, with its inputs and outputs, to the backward-compatibility tests.

python scripts/store_checkpoint.py NAME pretrain|vectors|align [flags of that command]

Run it once for each new format version or model type. Never regenerate or edit a stored checkpoint.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoTokenizer

from rce_hf.loading import get_saved_auto_class, load_config
from rce_hf_cli import main

CHECKPOINTS_DIRECTORY = Path(__file__).parent.parent / "tests/checkpoints"
TEXTS = [
    "Liberté, Ǣsir: İstanbul's [MASK] Maße o‘zbek the cat",
    "한국어 यहाँ 中文 👍🏽 เราทุกคนเกิดมาอย่างอิสระ Silben\u00adtrennung " + "long" * 15,
]
NOISY_TEXTS = ["The funtcion retunrs an objcet, as Zorblat sаid", "the vlaue of the statment"]
TINY_MODEL_FLAGS = """--max_steps 30 --learning_rate 1e-2 --bf16 false --embedding_size 8 --char_hidden_size 4
--char_heads 2 --char_intermediate_size 8 --memory_rows 300 --cnn_symbol_size 1 --cnn_filters 2 3 4"""
TINY_BACKBONE_FLAGS = "--hidden_size 8 --num_hidden_layers 1 --num_attention_heads 2 --intermediate_size 8"
# For each stored tensor of logits, its key in the model's output.
LOGIT_KEYS = {"word_logits": "prediction_logits", "next_sentence_logits": "seq_relationship_logits", "logits": "logits"}


def load_checkpoint(directory):
    """Return the model with its saved head, and the loading info of transformers."""
    auto_class = getattr(transformers, get_saved_auto_class(load_config(directory)))
    return auto_class.from_pretrained(directory, output_loading_info=True)


@torch.no_grad()
def compute_outputs(directory):
    """Return the tokenizer's and the model's outputs for fixed texts."""
    model, _ = load_checkpoint(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    texts = TEXTS + NOISY_TEXTS if model.config.alignment else TEXTS
    inputs = tokenizer(texts, texts[::-1], padding=True, return_tensors="pt")
    outputs = model(**inputs, output_hidden_states=True)
    is_token = inputs["attention_mask"] == 1
    logits = {name: outputs[key] for name, key in LOGIT_KEYS.items() if key in outputs}
    return {
        **inputs,
        "word_vectors": model.embed(inputs["input_ids"], inputs["char_ids"])[0],
        "states": outputs.hidden_states[-1][is_token],
        **{name: value[is_token] if value.dim() == 3 else value for name, value in logits.items()},
    }


def prepare_arguments(command, work_directory):
    """Write the corpus or the source model that `command` reads, and return the arguments that are specific to it."""
    corpus = work_directory / "corpus.txt"
    if command == "align":
        sys.path.insert(0, str(CHECKPOINTS_DIRECTORY.parent))
        from support.helpers import write_python_docs
        from support.source_models import save_source_model

        return [str(save_source_model(work_directory / "source", write_python_docs(corpus, 25), hidden_size=4))]
    corpus.write_text("\n".join([*TEXTS, "The cat sat on the mat."] * 4), encoding="utf-8")
    backbone_flags = TINY_BACKBONE_FLAGS.split() if command == "pretrain" else []
    return [str(corpus), *backbone_flags]


def store_checkpoint(name, command, *flags):
    checkpoint_directory = CHECKPOINTS_DIRECTORY / name
    checkpoint_directory.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as work_directory:
        output_directory = Path(work_directory, "model")
        arguments = prepare_arguments(command, Path(work_directory))
        main([command, *arguments, "--output_dir", str(output_directory), *TINY_MODEL_FLAGS.split(), *flags])
        for file_name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
            shutil.copy(output_directory / file_name, checkpoint_directory)
    save_file(compute_outputs(checkpoint_directory), checkpoint_directory / "expected.safetensors")


if __name__ == "__main__":
    store_checkpoint(*sys.argv[1:])
