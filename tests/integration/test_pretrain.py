"""`pretrain`: its metrics, presets, inputs, initialization and optimizer."""

import itertools
import json
import math
import tracemalloc
from collections import Counter

import datasets
import pytest
import torch
from huggingface_hub import ModelCard
from torch.nn import functional
from torch.optim._muon import _zeropower_via_newtonschulz
from transformers import AutoConfig, AutoModel, AutoModelForPreTraining, AutoTokenizer

import rce_hf
from rce_hf import RCEDataCollator, RCEModel, RCETokenizer
from rce_hf.data.vocabulary import is_publishable
from rce_hf.model.rce_alphabet import SPECIAL_TOKENS
from rce_hf.model.rce_layers import IGNORE_INDEX
from rce_hf.pretraining.build import build_config
from rce_hf.pretraining.options import SIZES, resolve_options
from rce_hf.training.muon import MuonAdamW, orthogonalize
from rce_hf_cli import main
from support.helpers import (
    FAST_TRAINING_ARGUMENTS,
    SMALL_EMBEDDING,
    assert_close,
    assert_same_weights,
    build_pretraining_trainer,
    build_small_config,
    format_flags,
    load_weights,
)


def load_run_record(directory):
    return AutoConfig.from_pretrained(directory).pretraining


def load_weights_without_dictionary(directory):
    return {key: value for key, value in load_weights(directory).items() if "dictionary" not in key}


def test_the_model_outperforms_the_unigram_baseline_without_embedding_collapse(pretrained):
    metrics = load_run_record(pretrained)["held_out"]
    assert metrics["mlm_loss"] < metrics["unigram_loss"] - 0.2
    assert metrics["scored"] > 50
    model = AutoModel.from_pretrained(pretrained)
    vectors = functional.normalize(model.embedding(model.dictionary.char_ids[len(SPECIAL_TOKENS) :]))
    assert (vectors @ vectors.T).mean() < 0.8


def test_held_out_metrics_match_those_from_dense_logits(corpus, tmp_path):
    trainer = build_pretraining_trainer(corpus, tmp_path, **FAST_TRAINING_ARGUMENTS | {"per_device_eval_batch_size": 7})
    metrics = trainer.evaluate()
    examples = list(trainer.eval_dataset)
    batch = RCEDataCollator(trainer.processing_class, mask_replace_prob=1, random_replace_prob=0)(examples)
    assert (batch["input_ids"][batch["target_char_ids"][..., 0] != 0] == trainer.processing_class.mask_token_id).all()
    outputs = trainer.model.eval()(**batch)
    labels = batch["labels"]
    loss = functional.cross_entropy(outputs.prediction_logits.flatten(0, 1), labels.flatten())
    assert metrics["eval_mlm_loss"] == pytest.approx(loss.item(), rel=1e-4)
    is_correct = outputs.seq_relationship_logits.argmax(1) == batch["next_sentence_label"]
    assert metrics["eval_nsp_accuracy"] == pytest.approx(is_correct.sum() / (batch["next_sentence_label"] >= 0).sum())

    [part] = trainer.train_dataset.parts
    sentence_indices = part.get_sentence_indices(torch.arange(len(part)).numpy())
    counts = Counter(word for index in sentence_indices for word in part.corpus.read_words(index))
    total_count = sum(count for word, count in counts.items() if count > 1 and is_publishable(word))
    words = trainer.processing_class.convert_ids_to_tokens(labels[labels != IGNORE_INDEX])
    unigram_loss = sum(-math.log(counts[word] / total_count) for word in words) / len(words)
    assert metrics["eval_unigram_loss"] == pytest.approx(unigram_loss, rel=1e-4)


def test_evaluation_stores_under_64_bytes_per_example(corpus, tmp_path):
    trainer = build_pretraining_trainer(corpus, tmp_path, **FAST_TRAINING_ARGUMENTS)
    output = trainer.predict(trainer.eval_dataset)
    assert output.predictions.nbytes + output.label_ids.nbytes < 64 * len(trainer.eval_dataset)


def test_the_cli_and_the_function_give_the_same_weights_for_one_seed(corpus, tmp_path, capsys):
    settings = FAST_TRAINING_ARGUMENTS | {"dropout": 0.1, "char_dropout": 0.1, "use_cnn": True}
    main(["pretrain", str(corpus), "--output_dir", str(tmp_path / "command"), *format_flags(settings)])
    log = capsys.readouterr().err
    assert all(fragment in log for fragment in ("Read docs.txt: ", "Expected time", "unigram", "next sentence"))
    result = rce_hf.pretrain(corpus, tmp_path / "function", **settings)
    assert_same_weights(tmp_path / "command", tmp_path / "function")
    inputs = result.tokenizer("A [MASK] statement", return_tensors="pt")
    reloaded = AutoModelForPreTraining.from_pretrained(tmp_path / "function")
    torch.testing.assert_close(dict(result.model(**inputs)), dict(reloaded(**inputs)), rtol=0, atol=0)
    rce_hf.pretrain(corpus, tmp_path / "other", **settings, seed=1)
    assert not torch.equal(*(load_weights(tmp_path / name)["projection.weight"] for name in ("function", "other")))


def test_the_checkpoint_contains_no_pickles_or_local_paths(pretrained, corpus):
    files = [path for path in pretrained.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".md", ".py", ".safetensors"}
    assert not any(str(corpus.parent.parent).encode() in path.read_bytes() for path in files)


def test_the_model_card_reports_the_run_and_sets_no_license(pretrained):
    card = ModelCard.load(pretrained / "README.md")
    metrics = load_run_record(pretrained)["held_out"]
    assert card.data.license is None
    assert all(fragment in card.text for fragment in (f"{metrics['mlm_loss']:.3f}", "`docs.txt`", "`max_steps=300`"))
    example_code = card.text.split("```")[1].removeprefix("python")
    namespace = {}
    exec(example_code.replace('"docs-model"', repr(str(pretrained))), namespace)
    assert namespace["outputs"][0].isfinite().all()


def test_the_paper_preset_uses_the_published_settings(corpus, tmp_path):
    trainer = build_pretraining_trainer(corpus, tmp_path / "full", preset="paper")
    args = trainer.args
    config = trainer.model.config
    collator = trainer.data_collator
    assert (args.max_steps, args.get_warmup_steps(args.max_steps), args.train_batch_size) == (300_000, 5000, 12)
    assert (args.learning_rate, args.lr_scheduler_type, args.weight_decay) == (1e-3, "cosine", 0)
    backbone = config.backbone
    assert (backbone.model_type, backbone.num_hidden_layers, backbone.num_attention_heads) == ("bert", 4, 4)
    assert backbone.hidden_size == backbone.intermediate_size == config.embedding_size == 128
    assert (config.char_layers, len(trainer.model.mlm_head.layers), trainer.model.embedding.memory) == (2, 2, None)
    assert (collator.mlm_probability, collator.mask_replace_prob) == (0.15, 1)
    assert collator.noise is None and "direction" not in trainer.train_dataset[0]
    assert {module.p for module in trainer.model.modules() if isinstance(module, torch.nn.Dropout)} == {0.1}
    assert type(trainer.create_optimizer()) is torch.optim.AdamW
    metrics = rce_hf.pretrain(corpus, tmp_path / "short", preset="paper", max_steps=2, eval_steps=2).held_out
    assert math.isfinite(metrics["mlm_loss"])


def test_many_epochs_enable_regularization_unless_it_is_set_explicitly(corpus, tmp_path):
    def get_regularization_rates(name, **overrides):
        settings = FAST_TRAINING_ARGUMENTS | {"count_start": False} | overrides
        collator = build_pretraining_trainer(corpus, tmp_path / name, **settings).data_collator
        noise_rate = None if collator.noise is None else collator.noise.rate
        return noise_rate, collator.word_dropout

    assert get_regularization_rates("short") == (None, 0)
    assert get_regularization_rates("long", max_steps=100_000) == (0.08, 0.16)
    assert get_regularization_rates("explicit", max_steps=100_000, noise=0, word_dropout=0.5) == (None, 0.5)


def test_the_parameter_count_increases_with_size():
    with torch.device("meta"):
        backbones = [RCEModel(build_config(resolve_options({"size": size}))[0]).backbone for size in SIZES]
    parameter_counts = [sum(parameter.numel() for parameter in backbone.parameters()) for backbone in backbones]
    assert 2 * parameter_counts[0] < parameter_counts[1] < 80e6 < parameter_counts[2]


@pytest.mark.parametrize("backbone", ["bert", "distilbert", "roberta", "deberta-v2"])
def test_each_backbone_trains_and_loads_as_a_classifier(backbone, corpus, tmp_path):
    rce_hf.pretrain(corpus, tmp_path, **FAST_TRAINING_ARGUMENTS | {"max_steps": 2, "backbone": backbone})
    model = rce_hf.RCEForSequenceClassification.from_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert model.config.backbone.model_type == backbone
    assert model(**tokenizer("a " * 600, truncation=True, return_tensors="pt")).logits.isfinite().all()


def test_next_sentence_prediction_is_disabled_by_its_flag_or_by_single_sentence_documents(corpus, tmp_path, capsys):
    flags = ["--no_next_sentence", *format_flags(FAST_TRAINING_ARGUMENTS)]
    main(["pretrain", str(corpus), "--output_dir", str(tmp_path / "flag"), *flags])
    records = (f"record number {index % 9}" for index in range(400))
    rce_hf.pretrain(records, tmp_path / "records", **FAST_TRAINING_ARGUMENTS)
    assert "next-sentence prediction is off" in capsys.readouterr().err
    for name in ("flag", "records"):
        assert not any(key.startswith("nsp_head") for key in load_weights(tmp_path / name))
        assert {"mlm_loss", "nsp_accuracy"} & set(load_run_record(tmp_path / name)["held_out"]) == {"mlm_loss"}


@pytest.mark.parametrize("text", ["Hi", "One sentence.\nAnd [MASK] another."])
def test_a_tiny_corpus_gives_finite_weights(text, tmp_path):
    (tmp_path / "tiny.txt").write_text(text)
    rce_hf.pretrain(tmp_path / "tiny.txt", tmp_path / "model", **FAST_TRAINING_ARGUMENTS)
    assert "Nothing has been measured" in (tmp_path / "model/README.md").read_text()
    assert all(value.isfinite().all() for value in load_weights(tmp_path / "model").values())


def test_max_steps_limits_reading_of_an_infinite_stream(tmp_path):
    def generate_rows():
        yield from ({"text": f"Row {index} starts. It ends."} for index in itertools.count())

    rce_hf.pretrain(datasets.IterableDataset.from_generator(generate_rows), tmp_path, **FAST_TRAINING_ARGUMENTS)
    # Two sentences for each example, in 6 steps of 8 examples.
    assert load_run_record(tmp_path)["settings"]["data"][0]["sentences"] == 2 * 6 * 8


def test_peak_memory_does_not_grow_with_corpus_size(tmp_path):
    def measure_peak_bytes(line_count):
        tracemalloc.start()
        lines = iter(["These words repeat " * 10] * line_count)
        build_pretraining_trainer(lines, tmp_path / str(line_count), **FAST_TRAINING_ARGUMENTS, count_start=False)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    # A warm-up run makes the one-time allocations.
    measure_peak_bytes(10)
    # The larger corpus has 1.7 MB more text.
    assert measure_peak_bytes(10_000) - measure_peak_bytes(1000) < 800_000


def test_a_dataset_and_a_file_are_mixed_by_weight(corpus, tmp_path):
    dataset = datasets.Dataset.from_dict({"body": ["Føroyar eru oyggjar. Har búgva fólk."] * 20})
    dataset.to_parquet(tmp_path / "fo/test.parquet")
    flags = ["--dataset", tmp_path / "fo", "--dataset_split", "test", "--text_column", "body", "--streaming"]
    flags += ["--weights", 1, 9, "--output_dir", tmp_path / "model"]
    main(["pretrain", str(corpus), *map(str, flags), *format_flags(FAST_TRAINING_ARGUMENTS)])
    summaries = load_run_record(tmp_path / "model")["settings"]["data"]
    assert [summary["name"] for summary in summaries] == ["docs.txt", "fo, test"]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    assert len(SPECIAL_TOKENS) <= tokenizer.convert_tokens_to_ids("Føroyar") < tokenizer.convert_tokens_to_ids("the")


def test_an_epoch_has_one_example_per_sentence(corpus, tmp_path):
    settings = {name: value for name, value in FAST_TRAINING_ARGUMENTS.items() if name != "max_steps"}
    trainer = build_pretraining_trainer(corpus, tmp_path, **settings, num_train_epochs=2, gradient_accumulation_steps=3)
    examples_per_step = 3 * settings["per_device_train_batch_size"]
    assert trainer.args.max_steps == math.ceil(2 * len(trainer.train_dataset.parts[0]) / examples_per_step)


def test_init_loads_all_weights_and_rebuilds_the_dictionary(pretrained, tmp_path):
    texts = iter(["Hetta er ein setningur. Hetta er ein annar."] * 30)
    rce_hf.pretrain(texts, tmp_path, init=str(pretrained), max_steps=1, learning_rate=0)
    initial_weights = load_weights_without_dictionary(pretrained)
    assert any(key.startswith("mlm_head") for key in initial_weights)
    assert_close(load_weights_without_dictionary(tmp_path), initial_weights)
    assert "setningur" in AutoTokenizer.from_pretrained(tmp_path).get_vocab()
    with pytest.raises(rce_hf.InputError, match="hangul='imf', which cannot change"):
        rce_hf.pretrain(texts, tmp_path / "other", init=str(pretrained), hangul="cv")


def test_init_adds_a_backbone_to_word_vectors(corpus, tmp_path):
    RCEModel(build_small_config(None)).save_pretrained(tmp_path / "vectors")
    RCETokenizer(do_lower_case=True).save_pretrained(tmp_path / "vectors")
    settings = {name: value for name, value in FAST_TRAINING_ARGUMENTS.items() if name not in SMALL_EMBEDDING}
    result = rce_hf.pretrain(corpus, tmp_path / "model", init=str(tmp_path / "vectors"), **settings, learning_rate=0)
    initial_weights = load_weights(tmp_path / "vectors")
    final_weights = load_weights(tmp_path / "model")
    assert_close({key: final_weights[key] for key in initial_weights}, initial_weights)
    assert result.tokenizer.tokenize("Word") == ["word"]


def test_the_bf16_loss_is_close_to_the_float32_loss(corpus, tmp_path):
    losses = [
        rce_hf.pretrain(corpus, tmp_path / str(bf16), **FAST_TRAINING_ARGUMENTS | {"bf16": bf16}).held_out["mlm_loss"]
        for bf16 in (False, True)
    ]
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.01)
    assert json.loads((tmp_path / "True/config.json").read_text())["dtype"] == "float32"


@pytest.mark.parametrize("shape", [(24, 60), (60, 24)])
def test_the_optimizer_matches_torch_muon_and_adamw_with_equal_orthogonalization(shape, monkeypatch):
    def orthogonalize_like_torch(matrices):
        return torch.stack(
            [_zeropower_via_newtonschulz(matrix, (3.4445, -4.7750, 2.0315), 5, 1e-7) for matrix in matrices]
        )

    monkeypatch.setattr("rce_hf.training.muon.orthogonalize", orthogonalize_like_torch)
    actual = [torch.nn.Parameter(torch.ones(shape)) for _ in range(3)]
    expected = [torch.nn.Parameter(torch.ones(shape)) for _ in range(3)]
    optimizers = [
        MuonAdamW([{"params": actual[:2], "muon": True}, {"params": actual[2:]}], lr=0.1, weight_decay=0.1),
        torch.optim.Muon(expected[:2], lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(expected[2:], lr=0.1, weight_decay=0.1),
    ]
    for _ in range(4):
        for parameter, reference_parameter in zip(actual, expected, strict=True):
            parameter.grad = torch.randn(shape)
            reference_parameter.grad = parameter.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(actual[2], expected[2])
    torch.testing.assert_close(actual[:2], expected[:2], rtol=0, atol=1e-3)


def test_orthogonalize_preserves_singular_vectors_and_equalizes_singular_values():
    left, _, right = torch.linalg.svd(torch.randn(32, 48), full_matrices=False)
    matrix = left * torch.logspace(0, -1.5, 32) @ right
    result = orthogonalize(matrix[None] * 1e-3)[0].float()
    projection = left.T @ result @ right.T
    singular_values = projection.diag()
    assert 0.6 < singular_values.min() < singular_values.max() < 1.25
    assert (projection - singular_values.diag()).abs().max() < 0.1
    assert orthogonalize(torch.zeros(1, 4, 4)).count_nonzero() == 0


def test_a_new_bert_attends_to_adjacent_words(corpus, tmp_path):
    trainer = build_pretraining_trainer(corpus, tmp_path, size="tiny")
    trainer.model.set_attn_implementation("eager")
    inputs = trainer.processing_class(corpus.read_text(), truncation=True, max_length=300, return_tensors="pt")
    for attention in trainer.model.eval()(**inputs, output_attentions=True).attentions:
        previous_word_weights = attention[0, 0].diagonal(-1)
        next_word_weights = attention[0, 1].diagonal(1)
        assert min(previous_word_weights.mean(), next_word_weights.mean()) > 0.2
