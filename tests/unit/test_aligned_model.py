"""An aligned model's outputs for a corrected text equal its source model's outputs for the clean text."""

import copy
import itertools
import random
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from datasets import Dataset
from rapidfuzz.distance import OSA
from transformers import AutoTokenizer, Trainer, TrainingArguments, pipeline

import rce_hf
from rce_hf.model import rce_input_strategies
from rce_hf.model.rce_alphabet import BEG, Alphabet
from rce_hf.model.rce_spelling_correction import CandidateCorrections, EditCosts, infer_corruption
from support.helpers import assert_close
from support.source_models import FAST_ALIGNMENT_ARGUMENTS, save_source_model

TOKENIZER_TYPES = ["uncased", "cased", "bpe", "unigram"]
CLEAN_TEXTS = ["A function returns the object", "the statement"]
NOISY_TEXTS = ["A fuqnctixn returns the objzect", "the statqemzent"]
CORRECTIONS = {"fuqnctixn": "function", "objzect": "object", "statqemzent": "statement"}
HEADS = [
    "",
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForQuestionAnswering",
    "ForMultipleChoice",
    "ForMaskedLM",
    "ForPreTraining",
]


class Checkpoints(NamedTuple):
    source: Path
    aligned: Path


@pytest.fixture(scope="module")
def get_checkpoints(corpus, tmp_path_factory):
    """A function that saves a source model and aligns it for one step, once for each set of arguments."""
    cache = {}

    def get_checkpoints(tokenizer_type="uncased", head="ForSequenceClassification", **settings):
        key = (tokenizer_type, head, *settings.values())
        if key not in cache:
            directory = tmp_path_factory.mktemp("aligned")
            source = save_source_model(directory / "source", corpus, tokenizer_type, f"AutoModel{head}")
            rce_hf.align(source, corpus, directory / "model", **FAST_ALIGNMENT_ARGUMENTS | {"max_steps": 1} | settings)
            cache[key] = Checkpoints(source, directory / "model")
        return cache[key]

    return get_checkpoints


@pytest.fixture
def mock_corrector(monkeypatch):
    """Replaces the trained spelling correction by a lookup in `CORRECTIONS`."""

    def find_misspellings(model, char_ids, *_):
        alphabet = model.embedding.alphabet
        words = [alphabet.decode_row(row) for row in char_ids.tolist()]
        word_indices = [index for index, word in enumerate(words) if word in CORRECTIONS]
        if not word_indices:
            return None
        lexicon_words = [alphabet.decode_row(row) for row in model.corrector.lexicon.char_ids.tolist()]
        entries = [[lexicon_words.index(CORRECTIONS[words[index]])] for index in word_indices]
        return CandidateCorrections(torch.tensor(word_indices), torch.tensor(entries), torch.ones(len(entries), 1))

    monkeypatch.setattr(rce_input_strategies, "find_misspellings", find_misspellings)


def load_checkpoint(directory, head="ForSequenceClassification", **settings):
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(directory, **settings)
    return model, AutoTokenizer.from_pretrained(directory)


def encode_texts(tokenizer, texts, **options):
    return tokenizer(texts, padding=True, return_tensors="pt", **options)


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
def test_tokenizer_adds_char_ids_to_the_source_outputs(get_checkpoints, tokenizer_type):
    source_tokenizer, tokenizer = map(AutoTokenizer.from_pretrained, get_checkpoints(tokenizer_type))
    text = f"Zxqv ,  12 ( naïve ) {source_tokenizer.mask_token} b@d\n中 doesn't"
    calls = [
        ((text,), {}),
        (([text, "", "z"], ["x y", text, ""]), {"padding": True, "return_offsets_mapping": True}),
        (([text],), {"truncation": True, "max_length": 9, "stride": 2, "return_overflowing_tokens": True}),
        ((text.split(),), {"is_split_into_words": True}),
    ]
    for arguments, options in calls:
        actual = tokenizer(*arguments, **options)
        expected = source_tokenizer(*arguments, **options)
        assert {key: actual[key] for key in expected} == dict(expected)
    for encoding in (tokenizer(text), tokenizer(text.split(), is_split_into_words=True)):
        words = [tokenizer.alphabet.decode_row(row) for row in encoding["char_ids"].tolist() if row[0] == BEG]
        assert words[:4] == ["Zxqv", "naïve", "b@d", "中"]
    padded = tokenizer.pad([tokenizer(text), tokenizer("a")], return_tensors="pt")
    assert_close(dict(padded), dict(encode_texts(tokenizer, [text, "a"])))


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
def test_corrected_text_has_the_logits_of_the_clean_text(get_checkpoints, tokenizer_type, mock_corrector):
    checkpoints = get_checkpoints(tokenizer_type)
    source_model, source_tokenizer = load_checkpoint(checkpoints.source)
    model, tokenizer = load_checkpoint(checkpoints.aligned)
    expected = source_model(**encode_texts(source_tokenizer, CLEAN_TEXTS)).logits
    assert not torch.allclose(source_model(**encode_texts(source_tokenizer, NOISY_TEXTS)).logits, expected, atol=0.01)
    for texts, padding_side in itertools.product((CLEAN_TEXTS, NOISY_TEXTS), ("right", "left")):
        assert_close(model(**encode_texts(tokenizer, texts, padding_side=padding_side)).logits, expected)
    assert model.config.id2label == source_model.config.id2label


def compute_head_outputs(directory, head, texts):
    """Return the logits and the loss, or for a model without a head the hidden states and their mean.

    Per-position labels and outputs are those at the first piece of each text's last word.
    """
    model, tokenizer = load_checkpoint(directory, head)
    inputs = encode_texts(tokenizer, texts)
    rows = torch.arange(len(texts))
    positions = torch.tensor([inputs.char_to_token(row, text.rindex(" ") + 1) for row, text in enumerate(texts)])
    if head == "":
        states = model(**inputs).last_hidden_state
        mask = inputs["attention_mask"][..., None]
        return states[rows, positions], (states * mask).sum(1) / mask.sum(1)

    token_labels = torch.full_like(inputs["input_ids"], -100).scatter(1, positions[:, None], 2)
    labels = {
        "ForSequenceClassification": {"labels": torch.tensor([0, 2])},
        "ForTokenClassification": {"labels": token_labels},
        "ForQuestionAnswering": {"start_positions": positions, "end_positions": positions},
        "ForMultipleChoice": {"labels": torch.tensor([1])},
        "ForMaskedLM": {"labels": token_labels},
        "ForPreTraining": {"labels": token_labels, "next_sentence_label": torch.tensor([0, 1])},
    }[head]
    if head == "ForMultipleChoice":
        inputs = {name: value[None] for name, value in inputs.items()}
    loss, logits = model(**inputs, **labels)[:2]
    if logits.shape[:2] == token_labels.shape:
        logits = logits[rows, positions]
    return logits, loss


@pytest.mark.parametrize("head", HEADS)
def test_every_head_matches_the_source_outputs_and_loss(get_checkpoints, head, mock_corrector):
    checkpoints = get_checkpoints(head=head)
    actual = compute_head_outputs(checkpoints.aligned, head, NOISY_TEXTS)
    expected = compute_head_outputs(checkpoints.source, head, CLEAN_TEXTS)
    assert_close(actual, expected)


def predict_entities(directory, texts):
    """Return the text span and the group of each entity, for each text."""
    tagger = pipeline("token-classification", str(directory), aggregation_strategy="first", ignore_labels=[])
    return [
        [(text[entity["start"] : entity["end"]], entity["entity_group"]) for entity in entities]
        for text, entities in zip(texts, tagger(texts, batch_size=2), strict=True)
    ]


def apply_corrections(text):
    return " ".join(CORRECTIONS.get(word, word) for word in text.split())


def test_entity_spans_cover_complete_words(get_checkpoints, mock_corrector):
    checkpoints = get_checkpoints(head="ForTokenClassification")
    actual_lists = predict_entities(checkpoints.aligned, NOISY_TEXTS)
    expected_lists = predict_entities(checkpoints.source, CLEAN_TEXTS)
    for actual, expected in zip(actual_lists, expected_lists, strict=True):
        assert [(apply_corrections(span), group) for span, group in actual] == expected


def test_answer_spans_cover_complete_words(get_checkpoints, mock_corrector):
    model, tokenizer = load_checkpoint(get_checkpoints(head="ForQuestionAnswering").aligned, "ForQuestionAnswering")
    outputs = model(**encode_texts(tokenizer, NOISY_TEXTS[1]))
    # The misspelt word has the positions from 2 to -2.
    assert outputs.start_logits[0, 3:-1].max() < -100 < outputs.start_logits[0, 2]
    assert outputs.end_logits[0, 2:-2].max() < -100 < outputs.end_logits[0, -2]


@pytest.mark.parametrize("tokenizer_type", ["uncased", "bpe"])
def test_masked_lm_matches_the_source_and_loads_with_a_new_head(get_checkpoints, tokenizer_type, mock_corrector):
    checkpoints = get_checkpoints(tokenizer_type, "ForMaskedLM")
    source_pipeline = pipeline("fill-mask", str(checkpoints.source))
    aligned_pipeline = pipeline("fill-mask", str(checkpoints.aligned))
    expected = source_pipeline(f"{CLEAN_TEXTS[1]} {source_pipeline.tokenizer.mask_token}")
    actual = aligned_pipeline(f"{NOISY_TEXTS[1]} {aligned_pipeline.tokenizer.mask_token}")
    assert [prediction["token"] for prediction in actual] == [prediction["token"] for prediction in expected]
    backbone = aligned_pipeline.model.stock_model
    assert backbone.get_output_embeddings().weight is backbone.get_input_embeddings().weight
    classifier, tokenizer = load_checkpoint(checkpoints.aligned, num_labels=4)
    assert classifier(**encode_texts(tokenizer, NOISY_TEXTS)).logits.shape == (2, 4)


@pytest.mark.parametrize("settings", [{}, {"preset": "char", "cnn_filters": (4, 4)}])
def test_fine_tuning_uses_every_trainable_weight_and_reloads(get_checkpoints, settings, mock_corrector, tmp_path):
    model, tokenizer = load_checkpoint(get_checkpoints(**settings).aligned)
    model(**encode_texts(tokenizer, NOISY_TEXTS), labels=torch.tensor([0, 1])).loss.backward()
    assert all(weight.grad is not None for weight in model.parameters() if weight.requires_grad)
    dataset = Dataset.from_dict({"text": NOISY_TEXTS, "label": [2, 1]}).map(lambda row: tokenizer(row["text"]))
    arguments = TrainingArguments(tmp_path, use_cpu=True, max_steps=25, learning_rate=5e-3, save_strategy="no")
    trainer = Trainer(model, arguments, train_dataset=dataset, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    assert [row["label"] for row in pipeline("text-classification", str(tmp_path))(NOISY_TEXTS)] == ["I-X", "B-X"]


def test_regression_embeds_each_word_as_one_vector(get_checkpoints):
    model, tokenizer = load_checkpoint(get_checkpoints(preset="char", cnn_filters=(4, 4)).aligned)
    char_ids = torch.from_numpy(tokenizer.alphabet.spell([*NOISY_TEXTS[1].split(), "12", "!"]))
    word_vectors = model.projection(model.embedding(char_ids))
    special_ids = torch.tensor([[tokenizer.cls_token_id], [tokenizer.sep_token_id]])
    cls_vector, sep_vector = model.get_input_embeddings()(special_ids)
    expected = model.stock_model(inputs_embeds=torch.cat([cls_vector, word_vectors, sep_vector])[None]).logits
    assert_close(model(**encode_texts(tokenizer, f"{NOISY_TEXTS[1]} 12!")).logits, expected)


def test_masked_piece_is_not_restored_from_char_ids(get_checkpoints, mock_corrector):
    model, tokenizer = load_checkpoint(get_checkpoints().aligned)
    inputs = encode_texts(tokenizer, NOISY_TEXTS[1])
    inputs["input_ids"][0, 3] = tokenizer.mask_token_id
    _, is_merged = model.embed(inputs["input_ids"], inputs["char_ids"])
    assert is_merged is None


def test_missing_char_ids_raise_an_error(get_checkpoints):
    model, tokenizer = load_checkpoint(get_checkpoints().aligned)
    with pytest.raises(ValueError, match="char_ids"):
        model(encode_texts(tokenizer, NOISY_TEXTS[1])["input_ids"])


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
def test_homoglyphs_are_restored_only_in_a_disguised_text(get_checkpoints, tokenizer_type):
    source_tokenizer, tokenizer = map(AutoTokenizer.from_pretrained, get_checkpoints(tokenizer_type))
    for text, expected_text in [
        ("а Ꮓebra оf 𝐛𝐨𝐥𝐝 Xyzzу", "a Zebra of bold Xyzzy"),
        ("one fаke", "one fake"),
        ("TNFα and σ", "TNFα and σ"),
        ("привет мир, naïve", "привет мир, naïve"),
    ]:
        actual = tokenizer(text, return_offsets_mapping=True)
        expected = source_tokenizer(expected_text, return_offsets_mapping=True)
        assert (actual["input_ids"], actual["offset_mapping"]) == (expected["input_ids"], expected["offset_mapping"])


def test_added_token_works_after_resizing_and_copying_the_tokenizer(get_checkpoints):
    model, tokenizer = load_checkpoint(get_checkpoints().aligned)
    tokenizer.add_tokens(["<e1>"])
    model.resize_token_embeddings(len(tokenizer))
    inputs = encode_texts(copy.deepcopy(tokenizer), "a <e1>")
    assert inputs["input_ids"][0, 2] == len(model.get_input_embeddings().weight) - 1
    assert model(**inputs).logits.isfinite().all()


def test_uniform_edit_costs_give_the_optimal_string_alignment_distance():
    alphabet = Alphabet()
    edit_costs = EditCosts(len(alphabet))
    for weight in (edit_costs.written.weight, edit_costs.meant.weight):
        torch.nn.init.zeros_(weight)
    rng = random.Random(0)
    words = ["".join(rng.choices("abc", k=rng.randint(1, 7))) for _ in range(40)]
    char_ids = torch.from_numpy(alphabet.spell(words)).long()[:, :10]
    unit_cost = torch.nn.functional.softplus(edit_costs.base[0])
    actual = edit_costs(char_ids, char_ids.expand(len(words), -1, -1)) / unit_cost
    expected = torch.tensor([[float(OSA.distance(written, intended)) for intended in words] for written in words])
    assert_close(actual, expected)


def test_corruption_probability_depends_on_the_other_words_and_the_prior():
    def infer_probabilities(log_odds, known_word_count, noisy_text_share=0.3):
        text_indices = torch.zeros(len(log_odds), dtype=int)
        known_word_counts = torch.tensor([known_word_count])
        return infer_corruption(torch.tensor(log_odds), text_indices, known_word_counts, noisy_text_share)[0]

    assert infer_probabilities([1.0], 20)[0] < 0.5 < infer_probabilities([1.0, 6, 6, 6, 6], 16)[0]
    assert infer_probabilities([8.0], 20) > 0.5 > infer_probabilities([-2.0] * 10, 5).max()
    assert infer_probabilities([2.0], 20, noisy_text_share=0) < 0.5 < infer_probabilities([2.0], 20, noisy_text_share=1)
