"""A checkpoint contains its code and model card, and loads from the Hub without this package."""

import json
import re
import sys

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from rce_hf import RCEModel, RCETokenizer
from rce_hf.model.rce_serialization import CODE_FILES
from rce_hf.training.model_files import HEADS_FILE, MODEL_FILES
from support.helpers import FAST_TRAINING_ARGUMENTS, ROOT, assert_close, build_small_config, run_python
from support.mock_hub import get_client_environment, run_mock_hub

TEXT = "Tórshavn raises an exception."

UPLOAD_SCRIPT = """
import json, sys
import rce_hf
from transformers import AutoModelForTokenClassification

result = rce_hf.pretrain(sys.argv[1], "run", push_to_hub=True, hub_model_id="org/base", **json.loads(sys.argv[2]))
tagger = AutoModelForTokenClassification.from_pretrained("org/base")
tagger.push_to_hub("org/tagger", tags=["latin"])
result.tokenizer.push_to_hub("org/tagger")
tagger.save_pretrained("saved", push_to_hub=True, repo_id="org/saved")
"""

REMOTE_CODE_SCRIPT = """
import json, sys
sys.modules["rce_hf"] = sys.modules["sentencex"] = sys.modules["webencodings"] = None
import transformers
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

remote_options = {"trust_remote_code": True}
tokenizer = AutoTokenizer.from_pretrained("org/tagger", **remote_options)
inputs = tokenizer(sys.argv[1], return_tensors="pt")
states = AutoModel.from_pretrained("org/base", **remote_options)(**inputs).last_hidden_state
model = AutoModelForSequenceClassification.from_pretrained("org/base", **remote_options)
examples = [{**tokenizer(text), "label": label} for label, text in enumerate(["no", sys.argv[1]])]
arguments = TrainingArguments("tuned", max_steps=30, learning_rate=1e-2, use_cpu=True)
Trainer(model, arguments, train_dataset=examples, processing_class=tokenizer).train()
scores = transformers.pipeline("text-classification", "tuned/checkpoint-30", **remote_options)(sys.argv[1])
transformers.AutoModelForQuestionAnswering.from_pretrained("tuned/checkpoint-30", **remote_options)
print(json.dumps([states.tolist(), scores]))
"""


def test_an_uploaded_model_is_loaded_and_fine_tuned_without_the_package(corpus, tmp_path):
    with run_mock_hub() as hub:
        options = {"cwd": tmp_path, "env": get_client_environment(hub, tmp_path / "cache")}
        run_python("-c", UPLOAD_SCRIPT, corpus, json.dumps(FAST_TRAINING_ARGUMENTS), **options)
        output = run_python("-c", REMOTE_CODE_SCRIPT, TEXT, **options)
    assert set(hub.repositories["org/base"]) == set(hub.repositories["org/tagger"]) == set(MODEL_FILES) - {HEADS_FILE}
    for name, files in hub.repositories.items():
        card = ModelCard(files["README.md"].decode())
        assert all(part in card.text for part in (f'name = "{name}"', "`docs.txt`", "unigram"))
        assert ("latin" in card.data.tags) == (name == "org/tagger")
        assert set(CODE_FILES) <= set(files)

    states, [score] = json.loads(output.splitlines()[-1])
    inputs = AutoTokenizer.from_pretrained(tmp_path / "run")(TEXT, return_tensors="pt")
    assert torch.equal(torch.tensor(states), AutoModel.from_pretrained(tmp_path / "run")(**inputs).last_hidden_state)
    tuned_directory = tmp_path / "tuned/checkpoint-30"
    assert "AutoModelForSequenceClassification" in (tuned_directory / "README.md").read_text()
    classifier = AutoModelForSequenceClassification.from_pretrained(tuned_directory)
    probability = classifier(**inputs).logits.softmax(1)[0, 1].item()
    assert score == {"label": "LABEL_1", "score": pytest.approx(probability, abs=1e-5)}
    assert probability > 0.7


def test_remote_code_beside_the_package_gives_the_same_outputs(pretrained):
    # The Auto classes prefer a registered class to the checkpoint's code, even with `trust_remote_code`.
    config_class, model_class, tokenizer_class = (
        get_class_from_dynamic_module(reference, pretrained)
        for reference in ("configuration_rce.RCEConfig", "modeling_rce.RCEModel", "tokenization_rce.RCETokenizer")
    )
    remote_model = model_class.from_pretrained(pretrained, config=config_class.from_pretrained(pretrained))
    remote_tokenizer = tokenizer_class.from_pretrained(pretrained)
    for instance in (remote_model, remote_model.embedding, remote_tokenizer):
        assert type(instance).__module__.startswith("transformers_modules.")
    actual = remote_model(**remote_tokenizer(TEXT, return_tensors="pt"))[0]
    inputs = RCETokenizer.from_pretrained(pretrained)(TEXT, return_tensors="pt")
    assert_close(actual, RCEModel.from_pretrained(pretrained)(**inputs)[0])


def test_the_model_code_imports_only_siblings_and_what_transformers_installs():
    allowed_modules = {*sys.stdlib_module_names, "huggingface_hub", "numpy", "tokenizers", "torch", "transformers"}
    allowed_modules |= {f".{name.removesuffix('.py')}" for name in CODE_FILES}
    for name in CODE_FILES:
        source = (ROOT / "src/rce_hf/model" / name).read_text(encoding="utf-8")
        imported = re.findall(r"^ *(?:from (\.?\w*)\S* import|import (\w+))", source, re.MULTILINE)
        assert {"".join(groups) for groups in imported} <= allowed_modules, name


def test_saving_preserves_user_edits_of_the_card(tmp_path):
    path = tmp_path / "README.md"
    model = RCEModel(build_small_config())
    model.save_pretrained(tmp_path)
    path.write_text(path.read_text().replace("---\n", "---\nlicense: mit\n", 1))
    AutoModelForSequenceClassification.from_pretrained(tmp_path).save_pretrained(tmp_path)
    card = ModelCard.load(path)
    assert (card.data.license, card.data.pipeline_tag) == ("mit", "text-classification")
    for edited in (path.read_text().replace("## Usage", "User notes."), path.read_text() + "More.\n", "User card."):
        path.write_text(edited)
        model.save_pretrained(tmp_path)
        assert path.read_text() == edited


def test_corpus_names_are_escaped_in_the_card(pretrained, tmp_path):
    model = AutoModel.from_pretrained(pretrained)
    model.config.pretraining["settings"]["data"][0]["name"] = "a|`b`\n<script>{x}"
    model.save_pretrained(tmp_path)
    assert "| `` a\\|`b` <script>{x} `` |" in (tmp_path / "README.md").read_text()
