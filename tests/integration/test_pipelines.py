"""Batched transformers pipelines give the same results as the model on one text at a time."""

import unicodedata

import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer, pipeline

from rce_hf import RCEForSequenceClassification, RCEForTokenClassification, RCEModel, RCETokenizer
from support.helpers import TEXTS, assert_close, build_small_config

PADDING_SIDES = ["right", "left"]


def build_tokenizer(padding_side="right", **settings):
    return RCETokenizer(["in", "Tórshavn", "Paris", ".", "est"], padding_side=padding_side, **settings)


def build_token_classifier():
    # With only B- tags, each word is a separate entity, unless the pipeline treats it as a subword of another.
    return RCEForTokenClassification(build_small_config(id2label={0: "B-A", 1: "B-B", 2: "B-C"})).eval()


def run_unbatched(model, text, text_pair=None):
    return model.eval()(**build_tokenizer()(text, text_pair, return_tensors="pt"))


@pytest.mark.parametrize("padding_side", PADDING_SIDES)
def test_feature_extraction_matches_the_unbatched_model(padding_side):
    model = RCEModel(build_small_config()).eval()
    extract_features = pipeline("feature-extraction", model, tokenizer=build_tokenizer(padding_side))
    for text, [features] in zip(TEXTS, extract_features(TEXTS, batch_size=3), strict=True):
        expected = run_unbatched(model, text).last_hidden_state[0]
        length = len(expected)
        unpadded_features = features[:length] if padding_side == "right" else features[-length:]
        assert_close(torch.tensor(unpadded_features), expected)


@pytest.mark.parametrize("padding_side", PADDING_SIDES)
def test_text_classification_matches_the_unbatched_model(padding_side):
    model = RCEForSequenceClassification(build_small_config(id2label={0: "no", 1: "yes"})).eval()
    classify_texts = pipeline("text-classification", model, tokenizer=build_tokenizer(padding_side))
    for text, predictions in zip(TEXTS, classify_texts(TEXTS, batch_size=3, top_k=None), strict=True):
        probabilities = run_unbatched(model, text).logits[0].softmax(0)
        expected = dict(zip(["no", "yes"], probabilities.tolist(), strict=True))
        actual = {prediction["label"]: prediction["score"] for prediction in predictions}
        assert actual == pytest.approx(expected, abs=1e-5)


def test_zero_shot_classification_matches_the_unbatched_model():
    model = RCEForSequenceClassification(build_small_config(label2id={"contradiction": 0, "entailment": 1})).eval()
    classify_texts = pipeline("zero-shot-classification", model, tokenizer=build_tokenizer())
    labels = ["war", "a long voyage"]
    results = classify_texts(TEXTS, labels, hypothesis_template="On {}.", batch_size=4)
    for text, result in zip(TEXTS, results, strict=True):
        entailment_logits = torch.stack([run_unbatched(model, text, f"On {label}.").logits[0, 1] for label in labels])
        expected = dict(zip(labels, entailment_logits.softmax(0).tolist(), strict=True))
        actual = dict(zip(result["labels"], result["scores"], strict=True))
        assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("aggregation_strategy", ["none", "simple", "first", "average", "max"])
@pytest.mark.parametrize("normalization_form", ["NFC", "NFD"])
def test_token_classification_neither_splits_nor_merges_words(aggregation_strategy, normalization_form):
    model = build_token_classifier()
    texts = [unicodedata.normalize(normalization_form, text) for text in ("Þóra in Tórshavn, in Paris.", "한국어")]
    find_entities = pipeline("token-classification", model, tokenizer=build_tokenizer())
    results = find_entities(texts, aggregation_strategy=aggregation_strategy, batch_size=2)
    for text, entities in zip(texts, results, strict=True):
        words = text.replace(",", " ,").replace(".", " .").split()
        assert [text[entity["start"] : entity["end"]] for entity in entities] == words
        assert [entity["word"] for entity in entities] == words
        expected_scores = run_unbatched(model, text).logits[0, 1:-1].softmax(1).amax(1).tolist()
        assert [entity["score"] for entity in entities] == pytest.approx(expected_scores, abs=1e-5)


def test_token_classification_with_a_stride_covers_a_long_text():
    words = [f"wørd{index}" for index in range(300)]
    model = build_token_classifier()
    find_entities = pipeline("token-classification", model, tokenizer=build_tokenizer(model_max_length=64))
    entities = find_entities(" ".join(words), aggregation_strategy="first", stride=8, batch_size=3)
    assert [entity["word"] for entity in entities] == words


def test_fill_mask_matches_the_unbatched_model(pretrained):
    model = AutoModelForMaskedLM.from_pretrained(pretrained)
    tokenizer = AutoTokenizer.from_pretrained(pretrained)
    fill_mask = pipeline("fill-mask", str(pretrained))
    texts = ["Tórshavn is [MASK] object.", "If [MASK] exception is raised, the loop ends."]
    for text, predictions in zip(texts, fill_mask(texts, batch_size=2), strict=True):
        # `[CLS]` precedes the tokens.
        mask_index = tokenizer.tokenize(text).index("[MASK]") + 1
        logits = model(**tokenizer(text, return_tensors="pt")).logits[0, mask_index]
        expected_scores, expected_ids = logits.softmax(0).topk(5)
        expected_words = tokenizer.convert_ids_to_tokens(expected_ids)
        assert [prediction["token_str"] for prediction in predictions] == expected_words
        assert [prediction["score"] for prediction in predictions] == pytest.approx(expected_scores.tolist(), abs=1e-5)
