"""No command unpickles a checkpoint or runs its code, and every command rejects a corrupt one."""

import json
import os
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModel, ViTConfig, ViTModel

import rce_hf
from rce_hf import InputError
from rce_hf.loading import load_model_and_missing_keys
from rce_hf_cli import main
from support.helpers import FAST_TRAINING_ARGUMENTS, FAST_VECTOR_ARGUMENTS, format_flags, load_weights
from support.source_models import FAST_ALIGNMENT_ARGUMENTS

# For each command, the fixture that provides its model, and its command line.
COMMANDS = {
    "pretrain": ("pretrained", "pretrain words.txt --init model --output_dir out --max_steps 1"),
    "vectors": ("pretrained", "vectors words.txt --init model --output_dir out --max_steps 1"),
    "neighbors": ("pretrained", "neighbors model word"),
    "export": ("pretrained", "export model --output out --format word2vec"),
    "onnx": ("pretrained", "export model --output out"),
    "tagging": ("pretrained", "evaluate tagging model --data tags.conll --seeds 1"),
    "transformers tagging": ("source", "evaluate tagging model --data tags.conll --seeds 1"),
    "robustness": ("source", "evaluate robustness model --data labels.csv"),
    "align": ("source", f"align model --output_dir out {' '.join(format_flags(FAST_ALIGNMENT_ARGUMENTS))}"),
}


def update_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def pickle_weights(directory):
    torch.save({key: value.clone() for key, value in load_weights(directory).items()}, directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()


def reference_pickle_in_config(directory):
    pickle_weights(directory)
    (directory / "pytorch_model.bin").rename(directory / "adapter_model.bin")
    update_json(directory / "config.json", transformers_weights="adapter_model.bin")


def reference_pickle_in_index(directory):
    index = {"metadata": {}, "weight_map": dict.fromkeys(load_weights(directory), "pytorch_model.bin")}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    pickle_weights(directory)


def delete_weight(directory):
    weights = {key: value.clone() for key, value in load_weights(directory).items()}
    del weights[next(key for key in weights if "position_embeddings" in key)]
    save_file(weights, directory / "model.safetensors")


def delete_tokenizer(directory):
    for path in directory.glob("tokenizer*.json"):
        path.unlink()


CORRUPTIONS = {
    "pickled": (pickle_weights, "only pickled weights"),
    "pickle in the config": (reference_pickle_in_config, "adapter_model.bin, which is not a safetensors file"),
    "pickle in the index": (reference_pickle_in_index, "pickled weights"),
    "truncated weights": (lambda directory: os.truncate(directory / "model.safetensors", 50_000), "cannot be loaded"),
    "truncated config": (lambda directory: os.truncate(directory / "config.json", 100), "cannot be loaded"),
    "missing weight": (delete_weight, "lacks 1 .*position_embeddings"),
    "newer format": (
        lambda directory: update_json(directory / "config.json", format_version=2),
        "format_version 2.*Upgrade",
    ),
    "truncated tokenizer": (lambda directory: os.truncate(directory / "tokenizer.json", 100), "cannot be loaded"),
    "no tokenizer": (delete_tokenizer, "has no tokenizer"),
}
CASES = [
    (command, corruption)
    for command, (fixture_name, _) in COMMANDS.items()
    for corruption in CORRUPTIONS
    if not (corruption == "newer format" and fixture_name == "source")
    and not (command == "onnx" and "tokenizer" in corruption)
]


@pytest.fixture
def arguments(command, request, tmp_path, monkeypatch):
    """The arguments of `command`. Also writes its inputs, with its model in the directory `model`."""
    fixture_name, command_line = COMMANDS[command]
    shutil.copytree(request.getfixturevalue(fixture_name), tmp_path / "model")
    (tmp_path / "words.txt").write_text("Some words. And more words.")
    (tmp_path / "tags.conll").write_text("".join(f"the O\nw{number} B-X\n\n" for number in range(20)))
    (tmp_path / "labels.csv").write_text("O,the function\nB-X,an object\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a file was unpickled"))
    return command_line.split()


@pytest.mark.parametrize(("command", "corruption"), CASES)
def test_a_corrupt_checkpoint_gives_a_one_line_error_and_no_output(arguments, corruption, tmp_path):
    corrupt_checkpoint, message = CORRUPTIONS[corruption]
    corrupt_checkpoint(tmp_path / "model")
    with pytest.raises(SystemExit, match=f"^rce-hf: .*{message}.*$"):
        main(arguments)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", [name for name in COMMANDS if name != "onnx"])
def test_the_remote_code_of_a_checkpoint_is_not_run(arguments, tmp_path):
    directory = tmp_path / "model"
    marker = tmp_path / "has run"
    for name in ("config", "modeling", "tokenizer"):
        (directory / f"{name}.py").write_text(f"open({str(marker)!r}, 'w').close()")
    classes = dict.fromkeys(["AutoModel", "AutoModelForSequenceClassification"], "modeling.Custom")
    update_json(directory / "config.json", auto_map=classes | {"AutoConfig": "config.Custom"})
    update_json(directory / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "tokenizer.Custom"]})
    main(arguments)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("corrupt_checkpoint", "message"),
    [
        (pickle_weights, r"model\.safetensors"),
        (reference_pickle_in_config, r"adapter_model\.bin, which is not a safetensors file"),
        (reference_pickle_in_index, r"pytorch_model\.bin, which is not a safetensors file"),
    ],
)
def test_from_pretrained_loads_a_pickle_only_on_request(corrupt_checkpoint, message, pretrained, tmp_path):
    directory = shutil.copytree(pretrained, tmp_path / "model")
    corrupt_checkpoint(directory)
    with pytest.raises(OSError, match=message):
        AutoModel.from_pretrained(directory)
    memory = AutoModel.from_pretrained(directory, use_safetensors=False).embedding.memory
    assert memory.weight.equal(load_weights(pretrained)["embedding.memory.weight"])


def test_an_adapter_is_loaded_unless_it_is_a_pickle(pretrained, tmp_path):
    lora_config = LoraConfig(target_modules=["query"], init_lora_weights=False)
    adapted_model = get_peft_model(AutoModel.from_pretrained(pretrained), lora_config)
    adapted_model.save_pretrained(tmp_path / "safe")
    adapted_model.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    with pytest.raises(OSError, match=r"adapter_model\.bin, which is not"):
        AutoModel.from_pretrained(tmp_path / "pickled")
    key, weight = next(
        (key, weight) for key, weight in adapted_model.base_model.model.named_parameters() if "lora_B" in key
    )
    assert AutoModel.from_pretrained(tmp_path / "safe").get_parameter(key).equal(weight)
    peft_model = PeftModel.from_pretrained(AutoModel.from_pretrained(pretrained), tmp_path / "pickled")
    assert peft_model.base_model.model.get_parameter(key).equal(weight)


@pytest.mark.parametrize("corrupt_checkpoint", [reference_pickle_in_config, reference_pickle_in_index])
def test_the_base_model_of_an_adapter_is_loaded_unless_it_is_a_pickle(corrupt_checkpoint, source, tmp_path):
    base = shutil.copytree(source, tmp_path / "base")
    adapter = tmp_path / "adapter"
    get_peft_model(AutoModel.from_pretrained(base), LoraConfig(target_modules=["query"])).save_pretrained(adapter)
    assert any("lora_B" in key for key in load_model_and_missing_keys(adapter, "AutoModel")[0].state_dict())
    corrupt_checkpoint(base)
    with pytest.raises(InputError, match=r"base stores weights in .*, which is not a safetensors file"):
        load_model_and_missing_keys(adapter, "AutoModel")


def test_a_pickle_in_the_index_of_a_variant_is_rejected(pretrained, tmp_path):
    directory = shutil.copytree(pretrained, tmp_path / "model")
    reference_pickle_in_index(directory)
    (directory / "model.safetensors.index.json").rename(directory / "model.safetensors.index.fp16.json")
    with pytest.raises(OSError, match=r"pytorch_model\.bin, which is not"):
        AutoModel.from_pretrained(directory, variant="fp16")


def test_shards_of_safetensors_are_loaded(pretrained, tmp_path):
    AutoModel.from_pretrained(pretrained).save_pretrained(tmp_path, max_shard_size="20kB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    memory = AutoModel.from_pretrained(tmp_path).embedding.memory
    assert memory.weight.equal(load_weights(pretrained)["embedding.memory.weight"])


def test_from_pretrained_rejects_missing_weights(pretrained, tmp_path):
    directory = shutil.copytree(pretrained, tmp_path / "model")
    delete_weight(directory)
    with pytest.raises(ValueError, match=r"lacks 1 .*position_embeddings"):
        AutoModel.from_pretrained(directory)


def test_a_sentence_encoder_with_a_pickled_module_is_rejected_before_training(source, tmp_path):
    encoder_modules = [modules.Transformer(str(source)), modules.Pooling(32), modules.Dense(32, 5)]
    SentenceTransformer(modules=encoder_modules).save_pretrained(str(tmp_path / "source"))
    pickle_weights(tmp_path / "source/2_Dense")
    with pytest.raises(InputError, match="2_Dense has only pickled weights"):
        rce_hf.align(tmp_path / "source", None, tmp_path / "out", **FAST_ALIGNMENT_ARGUMENTS)


def test_an_image_model_that_lacks_a_weight_is_rejected(source, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    ViTModel(ViTConfig(image_size=32, patch_size=8, **sizes)).save_pretrained(tmp_path / "vit")
    delete_weight(tmp_path / "vit")
    with pytest.raises(InputError, match="lacks 1 weights"):
        rce_hf.align(source, None, tmp_path / "out", preset="char-e", glyph_model=str(tmp_path / "vit"), max_steps=1)


def test_truncated_heads_of_word_vectors_are_rejected(corpus, tmp_path):
    rce_hf.train_vectors(corpus, tmp_path / "first", **FAST_VECTOR_ARGUMENTS, objectives=["identity"])
    os.truncate(tmp_path / "first/heads.safetensors", 500)
    with pytest.raises(InputError, match=r"heads\.safetensors is truncated"):
        rce_hf.train_vectors(corpus, tmp_path / "second", init=str(tmp_path / "first"), max_steps=1)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "config.json", "trainer_state.json"])
def test_a_run_does_not_resume_from_a_truncated_file(name, corpus, tmp_path):
    rce_hf.pretrain(corpus, tmp_path, **FAST_TRAINING_ARGUMENTS)
    for path in filter(os.path.isfile, tmp_path.iterdir()):
        path.unlink()
    os.truncate(tmp_path / "checkpoint-6" / name, 100)
    with pytest.raises(InputError, match=f"checkpoint-6.{name} is truncated"):
        rce_hf.pretrain(corpus, tmp_path, **FAST_TRAINING_ARGUMENTS)
