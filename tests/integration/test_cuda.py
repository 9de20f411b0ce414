"""A GPU gives the results of the CPU. These tests are skipped without one."""

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForPreTraining, AutoModelForSequenceClassification, AutoTokenizer

import rce_hf
from support.helpers import (
    BACKBONES,
    FAST_TRAINING_ARGUMENTS,
    FAST_VECTOR_ARGUMENTS,
    TEXTS,
    build_small_config,
    load_weights,
)
from support.literal import compute_literal_pretraining_loss
from support.source_models import FAST_ALIGNMENT_ARGUMENTS, save_source_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
GPU_ARGUMENTS = {"use_cpu": False, "bf16": True, "dataloader_num_workers": 2}


def assert_matches_cpu(model, batch, key):
    is_token = batch["attention_mask"] == 1 if key == "last_hidden_state" else ...
    with torch.no_grad():
        expected = model.eval()(**batch)[key][is_token]
        actual = model.cuda()(**batch.to("cuda"))[key].cpu()[is_token]
        with torch.autocast("cuda", torch.bfloat16):
            autocast_outputs = model(**batch)[key].float().cpu()[is_token]
        bfloat16_outputs = model.bfloat16()(**batch)[key].float().cpu()[is_token]
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    for outputs in (autocast_outputs, bfloat16_outputs):
        assert torch.cosine_similarity(outputs, expected, -1).min() > 0.98


@pytest.mark.parametrize("backbone", BACKBONES)
def test_the_encoder_matches_the_cpu(backbone):
    batch = rce_hf.RCETokenizer()(TEXTS, padding=True, padding_side="left", return_tensors="pt")
    assert_matches_cpu(AutoModel.from_config(build_small_config(backbone, use_cnn=True)), batch, "last_hidden_state")


@pytest.mark.parametrize("head", ["contrastive", "characters"])
def test_pretraining_learns(corpus, tmp_path, head):
    settings = FAST_TRAINING_ARGUMENTS | GPU_ARGUMENTS | {"per_device_train_batch_size": 16, "mlm_head": head}
    untrained = rce_hf.pretrain(corpus, tmp_path / "untrained", **settings | {"max_steps": 1, "learning_rate": 0.0})
    trained = rce_hf.pretrain(corpus, tmp_path / "trained", **settings | {"max_steps": 300, "learning_rate": 5e-3})
    assert trained.held_out["mlm_loss"] < untrained.held_out["mlm_loss"] - 0.1


@pytest.mark.parametrize("head", ["contrastive", "characters"])
def test_pretraining_resumes(corpus, tmp_path, head):
    settings = (
        FAST_TRAINING_ARGUMENTS
        | GPU_ARGUMENTS
        | {"max_steps": 100, "save_steps": 50, "save_total_limit": 2, "mlm_head": head}
    )
    result = rce_hf.pretrain(corpus, tmp_path / "uninterrupted", **settings)
    rce_hf.pretrain(
        corpus, tmp_path / "resumed", **settings, resume_from_checkpoint=tmp_path / "uninterrupted/checkpoint-50"
    )
    # A GPU sums gradients in no fixed order.
    torch.testing.assert_close(
        load_weights(tmp_path / "resumed"), load_weights(tmp_path / "uninterrupted"), rtol=0, atol=0.03
    )
    batch = result.tokenizer(TEXTS, padding=True, return_tensors="pt")
    assert_matches_cpu(AutoModelForPreTraining.from_pretrained(tmp_path / "uninterrupted"), batch, "prediction_logits")


def collate_paragraphs(corpus, start):
    tokenizer = rce_hf.RCETokenizer()
    texts = [line for line in corpus.read_text(encoding="utf-8").splitlines() if line][start : start + 8]
    features = [{**tokenizer(text, truncation=True, max_length=64), "next_sentence_label": 0} for text in texts]
    return {key: values.cuda() for key, values in rce_hf.RCEDataCollator(tokenizer)(features).items()}


def build_pretraining_model(head):
    config = build_small_config(mlm_head=head)
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0.0
    return rce_hf.RCEBertForPreTraining(config).cuda()


@pytest.mark.parametrize("head", ["contrastive", "characters"])
def test_a_training_step_synchronizes_once(corpus, head):
    model = build_pretraining_model(head)
    batch = collate_paragraphs(corpus, 0)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning) as records:
            model(**batch).loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len([record for record in records if "called a synchronizing" in str(record.message)]) == 1


def test_eager_and_compiled_losses_equal_the_literal_loss(corpus):
    model = build_pretraining_model("contrastive")
    compiled = torch.compile(model, fullgraph=True)
    batch = collate_paragraphs(corpus, 0)
    weights = [model.embedding.memory.weight, model.embedding.transformer.symbols.weight]
    losses = (compute_literal_pretraining_loss(model, batch), model(**batch).loss, compiled(**batch).loss)
    expected, *actual = ([loss, *torch.autograd.grad(loss, weights)] for loss in losses)
    torch.testing.assert_close(actual, 2 * [expected], rtol=1e-2, atol=1e-3)


def test_data_parallel_replicas_read_their_own_rows(corpus):
    model = build_pretraining_model("contrastive")
    batch = collate_paragraphs(corpus, 0)
    halves = [{key: values.chunk(2)[index] for key, values in batch.items()} for index in range(2)]
    expected = torch.stack([model(**half).loss for half in halves])
    torch.testing.assert_close(torch.nn.DataParallel(model, [0, 0])(**batch).loss, expected)


def test_fp16_pretraining_skips_overflows_and_learns(corpus, tmp_path):
    settings = (
        FAST_TRAINING_ARGUMENTS | GPU_ARGUMENTS | {"bf16": False, "fp16": True, "per_device_train_batch_size": 16}
    )
    trained = rce_hf.pretrain(corpus, tmp_path, **settings | {"max_steps": 300, "learning_rate": 5e-3})
    assert trained.held_out["mlm_loss"] < trained.held_out["unigram_loss"] + 1


def test_word_vectors(corpus, tmp_path):
    objectives = ["counts", "grammar", "context_spelling", "identity", "context_dictionary", "language_model"]
    trained = rce_hf.train_vectors(
        corpus, tmp_path, **FAST_VECTOR_ARGUMENTS | GPU_ARGUMENTS, objectives=objectives, lstm_size=16
    )
    words = " ".join(TEXTS).split()
    np.testing.assert_allclose(trained[words], rce_hf.WordVectors.from_pretrained(tmp_path)[words], atol=1e-4)


@pytest.mark.parametrize("settings", [{"max_steps": 100}, {"preset": "char-r", "cnn_filters": [4, 4]}])
def test_alignment(corpus, tmp_path, settings):
    rce_hf.align(
        save_source_model(tmp_path / "source", corpus),
        corpus,
        tmp_path / "model",
        **FAST_ALIGNMENT_ARGUMENTS | GPU_ARGUMENTS | settings,
    )
    texts = ["The funtcion retunrs an objcet", "a statement"]
    batch = AutoTokenizer.from_pretrained(tmp_path / "model")(texts, padding=True, return_tensors="pt")
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    assert model.embed(batch["input_ids"], batch["char_ids"])[1].any()
    assert_matches_cpu(model, batch, "logits")


def test_replacements_equal_those_on_the_cpu(source, corpus, tmp_path):
    generator_state = torch.cuda.get_rng_state()
    result = rce_hf.align(source, corpus, tmp_path, **FAST_ALIGNMENT_ARGUMENTS | GPU_ARGUMENTS | {"max_steps": 200})
    assert torch.equal(torch.cuda.get_rng_state(), generator_state)
    texts = ["The funtcion retunrs an objcet", "a statement", "한국어"]
    expected = AutoModel.from_pretrained(tmp_path).list_replacements(result.tokenizer, texts)
    assert expected[0]
    assert result.model.cuda().list_replacements(result.tokenizer, texts) == expected


def test_evaluation_tasks_train(pretrained):
    sentences = [[("the", "O"), (name, "B-X"), (str(number), "O")] for number in range(200) for name in ("a", "bc")]
    for task, options in (("ner", {"folds": 2}), ("tagging", {"seeds": 1, "learning_rate": 5e-3})):
        [result] = rce_hf.evaluate(task, pretrained, sentences, **options).results.values()
        assert result.scores["entity_f1"].mean > 0.95
