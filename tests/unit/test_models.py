import json

import pytest
import torch
import transformers
from torch.nn import functional
from transformers import AutoConfig, AutoModel

import rce_hf
from rce_hf import RCEConfig, RCEDataCollator, RCEModel, RCETokenizer
from rce_hf.model.configuration_rce import AUTO_CLASSES
from support.helpers import BACKBONES, TEXTS, assert_close, build_small_config, load_weights

TOKENIZER = RCETokenizer(["est", "in", "er", "."])
TASK_HEADS = ["SequenceClassification", "TokenClassification", "MultipleChoice", "QuestionAnswering"]


def encode_texts(texts=TEXTS, **options):
    return TOKENIZER(texts, padding=True, return_tensors="pt", **options)


def build_model(auto_class, backbone="bert", **settings):
    model = getattr(transformers, auto_class).from_config(build_small_config(backbone, **settings))
    model.set_dictionary(TOKENIZER)
    return model.eval()


def add_labels(head, batch):
    """Add labels for a head that do not depend on the padding side."""
    first = batch["attention_mask"].argmax(1)
    if head == "QuestionAnswering":
        return {**batch, "start_positions": first + 1, "end_positions": first + 2}
    if head == "TokenClassification":
        return {
            **batch,
            "labels": torch.where(batch["attention_mask"] == 1, batch["char_ids"][..., 2] % 2, -100).long(),
        }
    if head == "MultipleChoice":
        return {key: torch.stack([value, value.roll(1, 0)]) for key, value in batch.items()} | {"labels": first[:2] * 0}
    return {**batch, "labels": torch.arange(len(first)) % 2}


def test_defaults_work_together():
    states = RCEModel(RCEConfig())(**RCETokenizer()("Hello world", return_tensors="pt")).last_hidden_state
    assert states.shape == (1, 4, RCEConfig().hidden_size)
    assert states.isfinite().all()


def test_without_a_backbone_the_states_are_word_vectors(tmp_path):
    model = build_model("AutoModel", None)
    model.save_pretrained(tmp_path)
    states = AutoModel.from_pretrained(tmp_path)(**encode_texts(["rosa est", "est"])).last_hidden_state
    assert_close(states[0, 1:3], model.embedding(torch.from_numpy(TOKENIZER.spell(["rosa", "est"]))))
    with pytest.raises(ValueError, match="--init"):
        transformers.AutoModelForTokenClassification.from_pretrained(tmp_path)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_a_text_has_the_same_output_alone_and_padded_on_either_side(backbone):
    model = build_model("AutoModel", backbone, use_cnn=True)
    for side in ("right", "left"):
        batch = encode_texts(padding_side=side)
        batched = model(**batch, output_hidden_states=True)
        for row, text in enumerate(TEXTS):
            single = model(**encode_texts(text), output_hidden_states=True)
            is_token = batch["attention_mask"][row] == 1
            assert_close(batched.last_hidden_state[row, is_token], single.last_hidden_state[0])
            assert_close(batched.hidden_states[1][row, is_token], single.hidden_states[1][0])
            if "pooler_output" in single:
                assert_close(batched.pooler_output[row], single.pooler_output[0])
        del batch["attention_mask"]
        assert_close(model(**batch).last_hidden_state, batched.last_hidden_state)


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("head", TASK_HEADS)
def test_a_head_equals_the_transformers_model_whose_table_holds_the_word_vectors(backbone, head):
    model = build_model(f"AutoModelFor{head}", backbone)
    batch = add_labels(head, encode_texts())
    # Each word gets an id of its own in the reference model, which derives positions from the ids.
    config = model.config.backbone
    char_ids = batch.pop("char_ids")
    vectors = model.projection(model.embedding(char_ids)).flatten(0, -2)
    ids = (torch.arange(len(vectors)).view_as(batch["input_ids"]) + 2).where(
        batch["attention_mask"] == 1, config.pad_token_id
    )
    reference_model = getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()
    reference_model.load_state_dict(model.backbone.state_dict(), strict=False)
    reference_model.set_input_embeddings(torch.nn.Embedding.from_pretrained(functional.pad(vectors, (0, 0, 2, 0))))
    expected = reference_model(
        **{key: value for key, value in batch.items() if key != "token_type_ids"} | {"input_ids": ids}
    )
    actual = model(**batch, char_ids=char_ids)
    if head == "QuestionAnswering":
        is_token = batch["attention_mask"] == 1
        assert_close(actual.start_logits[is_token], expected.start_logits[is_token])
    else:
        assert_close(actual.loss, expected.loss)
        assert_close(model(**add_labels(head, encode_texts(padding_side="left"))).loss, expected.loss)


def test_answers_and_attentions_follow_left_padding():
    model = build_model("AutoModelForQuestionAnswering", attn_implementation="eager")
    right, left = (
        model(**add_labels("QuestionAnswering", encode_texts(padding_side=side)), output_attentions=True)
        for side in ("right", "left")
    )
    assert_close(left.loss, right.loss)
    assert_close(left.end_logits[2, -4:], right.end_logits[2, :4])
    assert_close(left.attentions[1][2, :, -4:, -4:], right.attentions[1][2, :, :4, :4])
    assert_close(right.attentions[1][2, :, :4, :4].sum(-1), torch.ones(2, 4))


@pytest.mark.parametrize("backbone", BACKBONES)
def test_every_head_loads_from_every_checkpoint_with_the_shared_weights(backbone, tmp_path):
    # Each class is saved once and loaded once; on BERT, from every other.
    sources = list(AUTO_CLASSES)
    for index, source in enumerate(sources):
        directory = tmp_path / source
        saved = build_model(source, backbone)
        saved.save_pretrained(directory)
        prefix = f"backbone.{saved.stock_model.base_model_prefix}."
        shared = {
            name: value
            for name, value in load_weights(directory).items()
            if name.startswith(("embedding.", "projection.", "dictionary.", prefix)) and ".pooler." not in name
        }
        assert sum(name.startswith(prefix) for name in shared) > 10
        for target in sources if backbone == "bert" else [sources[index - 1]]:
            loaded = getattr(transformers, target).from_pretrained(directory)
            assert type(loaded) is getattr(rce_hf, AUTO_CLASSES[target])
            state = loaded.state_dict()
            torch.testing.assert_close({name: state[name] for name in shared}, shared, rtol=0, atol=0)
            assert all(value.isfinite().all() and value.abs().max() < 1e5 for value in state.values())


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("auto_class", list(AUTO_CLASSES)[1:])
def test_no_parameter_is_unused(backbone, auto_class):
    model = build_model(auto_class, backbone, use_cnn=True).train()
    head = auto_class.removeprefix("AutoModelFor")
    if head in TASK_HEADS:
        batch = add_labels(head, encode_texts())
    else:
        extra = {"next_sentence_label": 0} if head == "PreTraining" else {}
        batch = RCEDataCollator(TOKENIZER)([{**TOKENIZER(text), **extra} for text in TEXTS])
    model(**batch).loss.backward()
    assert [name for name, value in model.named_parameters() if value.requires_grad and value.grad is None] == []


@pytest.mark.parametrize(
    ("labels", "problem_type", "loss"),
    [
        (torch.tensor([[0.5], [1.0], [-2.0]]), "regression", functional.mse_loss),
        (torch.eye(3), "multi_label_classification", functional.binary_cross_entropy_with_logits),
    ],
)
def test_regression_and_several_labels(labels, problem_type, loss):
    model = build_model("AutoModelForSequenceClassification", num_labels=labels.shape[1])
    outputs = model(**encode_texts(), labels=labels)
    assert_close(outputs.loss, loss(outputs.logits, labels))
    assert model.config.problem_type == problem_type


def test_special_ids_override_the_spelling():
    model = build_model("AutoModel")
    outputs = []
    for text in ("rosa est", "aqua est"):
        batch = encode_texts(text)
        batch["input_ids"][0, 1] = TOKENIZER.mask_token_id
        outputs.append(model(**batch).last_hidden_state)
    assert torch.equal(*outputs)
    assert torch.equal(outputs[0], model(**encode_texts("[MASK] est")).last_hidden_state)


def test_token_types_reach_the_backbone():
    model = build_model("AutoModel")
    batch = TOKENIZER("a b", "c d", return_tensors="pt")
    with_types = model(**batch, return_dict=False)[0]
    del batch["token_type_ids"]
    assert not torch.allclose(with_types, model(**batch).last_hidden_state, atol=1e-2)


def test_misuse_raises_an_error_with_the_correction():
    model = build_model("AutoModel", "roberta")
    batch = encode_texts()
    with pytest.raises(ValueError, match="Pass all of the tokenizer's outputs"):
        model(batch["input_ids"], batch["attention_mask"])
    for char_ids in (batch["char_ids"][:, 1:], batch["char_ids"][..., :24]):
        with pytest.raises(ValueError, match="do not fit input_ids"):
            model(batch["input_ids"], char_ids=char_ids)
    assert model(**encode_texts("a " * 126)).last_hidden_state.shape[1] == 128
    with pytest.raises(ValueError, match="truncation=True, max_length=128"):
        model(**encode_texts("a " * 127))


@pytest.mark.parametrize("version", ["format_version", "alphabet_version", "hash_version"])
def test_a_newer_checkpoint_is_refused(version, tmp_path):
    build_small_config().save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(saved | {version: saved[version] + 1}))
    with pytest.raises(ValueError, match=f"{version} 2.*Upgrade"):
        AutoConfig.from_pretrained(tmp_path)


def test_settings_of_a_bert_script_reach_the_backbone(tmp_path):
    build_model("AutoModel").save_pretrained(tmp_path)
    labels = {0: "a", 1: "b", 2: "c"}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path, id2label=labels, hidden_dropout_prob=0.3, output_hidden_states=True
    )
    outputs = model(**encode_texts())
    assert (outputs.logits.shape, len(outputs.hidden_states), model.backbone.dropout.p) == ((3, 3), 3, 0.3)
