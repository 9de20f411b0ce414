"""Every save writes the code files that remote code needs, and replaces those of release 0.2.0 and earlier."""

import hashlib
import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from store_checkpoint import CHECKPOINTS_DIRECTORY
from transformers import AutoConfig, AutoModel, AutoTokenizer
from transformers.utils import PushToHubMixin

import rce_hf
from rce_hf import InputError, RCETokenizer
from rce_hf.model import rce_serialization
from rce_hf.model.rce_serialization import CODE_FILES
from support.helpers import FAST_VECTOR_ARGUMENTS, ROOT, assert_close, read_files, run_python, write_files
from support.mock_hub import get_client_environment, run_mock_hub

AUTO_CLASSES = {"config": AutoConfig, "model": AutoModel, "tokenizer": AutoTokenizer}
# The `auto_map` of these stored checkpoints names the legacy modules.
CHECKPOINT_NAMES = ["v1-default", "v1-aligned"]
TEXT = "The funtcion retunrs an objcet."
LEGACY_CODE = b"raise RuntimeError('legacy code was run')\n"
LEGACY_DIGEST = hashlib.sha256(LEGACY_CODE).hexdigest()[:8]
LEGACY_FILES = dict.fromkeys(
    ["config.py", "modeling.py", "tokenizer.py", "aligned_tokenizer.py", "left_padding.py", "rce_homoglyphs.py"],
    LEGACY_CODE,
)
USER_FILES = {"words.py": b"WORDS = ['a']\n", "train.py": LEGACY_CODE}

# Arguments: a text and the directories to load. Prints the hidden states for each directory and for a copy of it.
REMOTE_CODE_SCRIPT = """
import json, sys
from pathlib import Path
sys.modules["rce_hf"] = None
from transformers import AutoConfig, AutoModel, AutoTokenizer

def compute_states(directory):
    tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=True)
    model = AutoModel.from_pretrained(directory, trust_remote_code=True)
    return model(**tokenizer(sys.argv[1], return_tensors="pt"))[0].tolist()

states = []
for directory in sys.argv[2:]:
    for name, auto_class in {"config": AutoConfig, "model": AutoModel, "tokenizer": AutoTokenizer}.items():
        instance = auto_class.from_pretrained(directory, trust_remote_code=True)
        Path(sys.modules[instance.__module__].__file__).with_name("unrelated.py").touch()
        instance.save_pretrained(f"{directory}-{name}")
        instance.save_pretrained(f"{directory}-copy")
    states.append([compute_states(directory), compute_states(f"{directory}-copy")])
print(json.dumps(states))
"""

UPLOAD_SCRIPT = """
import json, sys
import rce_hf
from transformers import AutoModel, AutoTokenizer

directory, legacy_digest, settings = sys.argv[1:]
rce_hf.model.rce_serialization._LEGACY_CODE_DIGESTS.append(legacy_digest)
model = AutoModel.from_pretrained(directory)
model.push_to_hub("legacy/model")
AutoTokenizer.from_pretrained(directory).push_to_hub("legacy/tokenizer")
model.save_pretrained(directory, push_to_hub=True, repo_id="new/model")
model.save_pretrained("saved", push_to_hub=True, repo_id="legacy/saved")
texts = iter(["a b c a b c"] * 10)
rce_hf.train_vectors(texts, "run", push_to_hub=True, hub_model_id="legacy/command", **json.loads(settings))
"""


@pytest.fixture(autouse=True)
def register_legacy_digest(monkeypatch):
    monkeypatch.setattr(rce_serialization, "_LEGACY_CODE_DIGESTS", [LEGACY_DIGEST])


def create_legacy_checkpoint(directory, name="v1-default"):
    shutil.copytree(CHECKPOINTS_DIRECTORY / name, directory)
    write_files(directory, LEGACY_FILES | USER_FILES)
    return directory


def list_python_files(directory):
    return sorted(path.name for path in directory.glob("*.py"))


def assert_auto_maps_name_current_code(files):
    model_references = json.loads(files["config.json"])["auto_map"].values()
    assert {reference.split(".")[0] for reference in model_references} == {"configuration_rce", "modeling_rce"}
    tokenizer_reference, _ = json.loads(files["tokenizer_config.json"])["auto_map"]["AutoTokenizer"]
    assert tokenizer_reference in ("tokenization_rce.RCETokenizer", "tokenization_rce_aligned.RCEAlignedTokenizer")
    assert set(CODE_FILES) <= files.keys()


def assert_legacy_code_is_replaced(files):
    assert_auto_maps_name_current_code(files)
    assert files.keys().isdisjoint(LEGACY_FILES)
    assert USER_FILES.items() <= files.items()


def test_the_manifest_lists_all_code_files_and_at_most_16():
    assert list_python_files(ROOT / "src/rce_hf/model") == ["__init__.py", *CODE_FILES]
    assert len(CODE_FILES) <= 16


@pytest.mark.parametrize("object_name", AUTO_CLASSES)
def test_each_object_saves_all_code_files(object_name, tmp_path):
    AUTO_CLASSES[object_name].from_pretrained(CHECKPOINTS_DIRECTORY / "v1-default").save_pretrained(tmp_path)
    assert list_python_files(tmp_path) == CODE_FILES


def test_a_non_main_process_changes_no_file(tmp_path):
    directory = create_legacy_checkpoint(tmp_path / "model")
    expected = read_files(directory)
    AutoModel.from_pretrained(directory).save_pretrained(directory, is_main_process=False)
    assert read_files(directory) == expected


def test_remote_code_loads_saves_and_reloads_without_the_package(tmp_path):
    directories = []
    expected = []
    for name in CHECKPOINT_NAMES:
        model = AutoModel.from_pretrained(CHECKPOINTS_DIRECTORY / name)
        tokenizer = AutoTokenizer.from_pretrained(CHECKPOINTS_DIRECTORY / name)
        for object_name, instance in {"model": model, "tokenizer": tokenizer}.items():
            directory = create_legacy_checkpoint(tmp_path / f"{name}-{object_name}-only", name)
            instance.save_pretrained(directory)
            directories.append(directory)
            expected.append(model(**tokenizer(TEXT, return_tensors="pt"))[0])
    environment = os.environ | {"HF_HOME": str(tmp_path / "cache")}
    output = run_python("-c", REMOTE_CODE_SCRIPT, TEXT, *directories, env=environment)
    for states, expected_states in zip(json.loads(output.splitlines()[-1]), expected, strict=True):
        assert_close(list(torch.tensor(states)), [expected_states] * 2)
    for directory in directories:
        for suffix in (*AUTO_CLASSES, "copy"):
            assert list_python_files(tmp_path / f"{directory.name}-{suffix}") == CODE_FILES


@pytest.mark.parametrize("object_names", [["config"], ["model"], ["tokenizer"], ["model", "tokenizer"]], ids="+".join)
@pytest.mark.parametrize("checkpoint_name", CHECKPOINT_NAMES)
def test_saving_replaces_legacy_code(checkpoint_name, object_names, tmp_path):
    directory = create_legacy_checkpoint(tmp_path / "model", checkpoint_name)
    for object_name in object_names:
        AUTO_CLASSES[object_name].from_pretrained(directory).save_pretrained(directory)
    assert_legacy_code_is_replaced(read_files(directory))


def test_legacy_code_is_identified_by_content_with_any_line_ending(tmp_path):
    user_files = {"config.py": b"from .words import WORDS\n", "words.py": LEGACY_CODE + b"# edited\n", "base.py": b""}
    write_files(tmp_path, user_files | {"modeling.py": LEGACY_CODE.replace(b"\n", b"\r\n")})
    RCETokenizer().save_pretrained(tmp_path)
    assert user_files.items() <= read_files(tmp_path).items()
    assert not (tmp_path / "modeling.py").exists()


def test_a_training_command_replaces_a_legacy_run_only_with_overwrite(corpus, tmp_path):
    directory = create_legacy_checkpoint(tmp_path / "model")
    # Release 0.2.0 wrote no manifest into the checkpoints of a run.
    checkpoint = shutil.copytree(CHECKPOINTS_DIRECTORY / "v1-default", directory / "checkpoint-30")
    (checkpoint / "expected.safetensors").rename(checkpoint / "optimizer.safetensors")
    write_files(checkpoint, LEGACY_FILES | {"trainer_state.json": b"{}"})
    with pytest.raises(InputError, match="already holds a model"):
        rce_hf.train_vectors(corpus, directory, **FAST_VECTOR_ARGUMENTS)
    rce_hf.train_vectors(corpus, directory, overwrite_output_dir=True, **FAST_VECTOR_ARGUMENTS)
    assert_legacy_code_is_replaced(read_files(directory))
    assert not checkpoint.exists()


def test_uploading_replaces_legacy_code(tmp_path):
    directory = create_legacy_checkpoint(tmp_path / "model")
    names = ["legacy/model", "legacy/tokenizer", "legacy/saved", "legacy/command"]
    with run_mock_hub() as hub:
        hub.repositories = {name: read_files(directory) for name in names}
        hub.is_private = dict.fromkeys(names, True)
        environment = get_client_environment(hub, tmp_path / "cache")
        settings = json.dumps(FAST_VECTOR_ARGUMENTS | {"max_steps": 1})
        run_python("-c", UPLOAD_SCRIPT, directory, LEGACY_DIGEST, settings, cwd=tmp_path, env=environment)
    for name in names:
        assert_legacy_code_is_replaced(hub.repositories[name])
    # The local tokenizer_config.json was updated, but is not part of the model's upload.
    assert hub.repositories["new/model"].keys() == {*CODE_FILES, "config.json", "model.safetensors", "README.md"}


@pytest.mark.parametrize(
    ("options", "pr_revision", "expected"),
    [
        ({"revision": "dev"}, None, {"revision": "dev", "create_pr": False}),
        ({"create_pr": True}, "refs/pr/1", {"revision": "refs/pr/1", "create_pr": False}),
        ({"create_pr": True}, None, {"revision": None, "create_pr": True}),
    ],
)
def test_legacy_code_is_replaced_in_the_revision_of_the_upload(options, pr_revision, expected, monkeypatch, tmp_path):
    calls = []
    commit = SimpleNamespace(pr_revision=pr_revision)
    monkeypatch.setattr(PushToHubMixin, "_upload_modified_files", lambda *_, **__: commit)
    monkeypatch.setattr(rce_serialization, "replace_legacy_hub_code", lambda _, **kwargs: calls.append(kwargs))
    RCETokenizer()._upload_modified_files(tmp_path, "org/model", {}, **options)
    assert calls == [expected | {"token": None}]
