"""Each flag either takes effect, is refused, or is reported as having no effect."""

import dataclasses
import os
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModel

import rce_hf
from rce_hf import InputError
from rce_hf.alignment import flag_rules as alignment_flag_rules
from rce_hf.alignment import options as alignment_options
from rce_hf.pretraining import options as pretraining_options
from rce_hf.training.flags import _COMMON_RULES
from rce_hf.training.options import ARGUMENT_NAMES, CONFIG_NAMES
from rce_hf.vector_training import options as vector_options
from rce_hf_cli import main
from support.helpers import (
    FAST_TRAINING_ARGUMENTS,
    FAST_VECTOR_ARGUMENTS,
    assert_same_weights,
    build_small_config,
    format_flags,
    load_weights,
)
from support.source_models import FAST_ALIGNMENT_ARGUMENTS

GERMAN_TEXT = "Herr Dr. Meier kam am 3. Mai. Er blieb."
FAST_ARGUMENTS_BY_SUBCOMMAND = {
    "pretrain": FAST_TRAINING_ARGUMENTS,
    "vectors": FAST_VECTOR_ARGUMENTS,
    "align": FAST_ALIGNMENT_ARGUMENTS,
}


@pytest.fixture
def run_command(corpus, source, tmp_path):
    """Runs a subcommand with the flags of a command line, for one step."""

    def run_command(command_line):
        subcommand, *flags = command_line.split()
        settings = FAST_ARGUMENTS_BY_SUBCOMMAND[subcommand] | {"max_steps": 1, "output_dir": tmp_path / "model"}
        input_path = source if subcommand == "align" else corpus
        main([subcommand, str(input_path), *format_flags(settings), *flags])

    return run_command


@pytest.mark.parametrize(
    "command_line",
    [
        "pretrain --streaming",
        "vectors --dataset_config fo",
        "align --dataset_split train",
        "vectors --mlm_head characters",
        "vectors --next_sentence false",
        "vectors --eval_steps 1",
        "vectors --warmup_steps 10 --preset paper",
        "vectors --adam_beta1 0.5 --preset graphemes",
        "vectors --misspellings pairs.csv --noise 0.1 --noise_kinds keyboard",
        "align --decoder_layers 3",
        "align --eval_strategy steps",
        "align --glyph_model vit",
        "align --max_lexicon 500 --preset char",
        "align --weights 1",
        "align --encoding latin-1",
        "align --noise 0",
        "pretrain --hub_private_repo true",
        "pretrain --hub_strategy checkpoint",
        "pretrain --do_predict",
        "pretrain --remove_unused_columns true",
        "pretrain --metric_for_best_model loss",
        "pretrain --save_strategy best",
        "pretrain --max_steps 0",
        "pretrain --optim sgd --muon",
        "pretrain --optim_args momentum=0.9",
        "pretrain --word_dropout 0.1 --one_way_share 0",
        "pretrain --local_start true --backbone roberta",
        "pretrain --count_start true --no_use_memory",
    ],
)
def test_a_flag_that_cannot_take_effect_is_refused(command_line, run_command, tmp_path):
    refused_flag = command_line.split()[1]
    with pytest.raises(SystemExit, match=f"^rce-hf: {refused_flag} .*(no effect|does not work)"):
        run_command(command_line)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("pretrain", []),
        ("vectors", []),
        ("align", []),
        ("pretrain --backbone modernbert", ["The default --one_way_share", "The default --local_start"]),
        ("pretrain --backbone modernbert --one_way_share 0 --no_local_start", []),
        (
            "pretrain --word_budget 9 --decoder_layers 1 --cnn_filters 4",
            ["--word_budget", "--decoder_layers", "--cnn_filters"],
        ),
        ("vectors --lstm_size 8 --word_budget 9 --run_name a", ["--lstm_size", "--word_budget", "--run_name"]),
        ("align --save_steps 2 --num_train_epochs 1", ["--save_steps", "--num_train_epochs"]),
    ],
)
def test_exactly_the_settings_without_effect_are_reported(command_line, expected, run_command, capsys):
    run_command(command_line)
    lines = capsys.readouterr().err.splitlines()
    actual = [line.partition(" has no effect")[0] for line in lines if " has no effect" in line]
    assert sorted(actual) == sorted(expected)


@pytest.mark.parametrize(
    ("options_class", "command_rules"),
    [
        (pretraining_options.PretrainOptions, pretraining_options.FLAG_RULES),
        (vector_options.VectorOptions, vector_options.FLAG_RULES),
        (alignment_options.AlignOptions, alignment_flag_rules.FLAG_RULES),
    ],
    ids=["pretrain", "vectors", "align"],
)
def test_the_rules_name_existing_flags(options_class, command_rules):
    # Not all supported releases of transformers have these arguments.
    optional_names = {"activation_checkpointing_kwargs", "gradient_checkpointing_kwargs", "ddp_static_graph"}
    optional_names |= {"trackio_bucket_id", "trackio_static_space_id"}
    known_names = {*ARGUMENT_NAMES, *CONFIG_NAMES, *(field.name for field in dataclasses.fields(options_class))}
    names = {name for rule in (*_COMMON_RULES, *command_rules) for name in rule.flags.split()}
    assert names - known_names <= optional_names


def test_the_word_budget_sets_the_length_of_pretraining_only():
    assert alignment_options.resolve_options({"word_budget": 1000}).arguments["max_steps"] == 2000
    assert vector_options.resolve_options({"preset": "paper", "word_budget": 1000}).arguments["max_steps"] == 100_000
    assert "max_steps" not in pretraining_options.resolve_options({"preset": "paper", "word_budget": 1000}).arguments


@pytest.mark.parametrize("flag", ["bf16_full_eval", "fp16_full_eval"])
def test_half_precision_evaluation_does_not_round_the_weights(flag, corpus, tmp_path):
    settings = FAST_TRAINING_ARGUMENTS | {"eval_strategy": "no", "count_start": False}
    rce_hf.pretrain(corpus, tmp_path / "expected", **settings)
    rce_hf.pretrain(corpus, tmp_path / "actual", **settings, **{flag: True})
    assert load_weights(tmp_path / "actual")["projection.weight"].dtype == torch.float32
    assert_same_weights(tmp_path / "actual", tmp_path / "expected")


def test_a_tilde_expands_to_the_home_directory(corpus, source, tmp_path, monkeypatch):
    home = tmp_path / "home"
    shutil.copytree(source, home / "source")
    rce_hf.RCEModel(build_small_config(None)).save_pretrained(home / "init")
    rce_hf.RCETokenizer().save_pretrained(home / "init")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    settings = FAST_VECTOR_ARGUMENTS | {"init": "~/init", "save_steps": 6}
    rce_hf.train_vectors(corpus, "~/first", **settings)
    rce_hf.train_vectors(corpus, "~/second", **settings, resume_from_checkpoint="~/first/checkpoint-6")
    rce_hf.align("~/source", None, "~/aligned", **FAST_ALIGNMENT_ARGUMENTS)
    assert os.listdir(tmp_path) == ["home"]
    assert all((home / name / "config.json").exists() for name in ("first", "second", "aligned"))


@pytest.mark.parametrize(
    ("tag", "expected_tag", "expected_bcp47"), [("de-DE", "de-DE", ["de-DE"]), ("DE", "de", None), ("deu", "de", None)]
)
def test_a_language_tag_selects_its_sentence_rules_and_card_metadata(tag, expected_tag, expected_bcp47, tmp_path):
    arguments = FAST_TRAINING_ARGUMENTS | {"max_steps": 1, "language": tag}
    result = rce_hf.pretrain(iter([GERMAN_TEXT]), tmp_path, **arguments)
    settings = result.model.config.pretraining["settings"]
    assert settings["language"] == expected_tag
    assert settings["data"][0]["sentences"] == 2
    metadata = ModelCard.load(tmp_path / "README.md").data
    assert metadata.language == "de"
    assert metadata.get("language_bcp47") == expected_bcp47


@pytest.mark.parametrize("options_module", [pretraining_options, vector_options, alignment_options])
def test_each_command_normalizes_the_language_tag(options_module):
    for tag, expected in {"pt_br": "pt-BR", "tur": "tr", "swh": "sw", "iw": "he", "kab": "kab"}.items():
        assert options_module.resolve_options({"language": tag}).options.language == expected
    for tag in ("german", "xx", "", "de_DE.UTF-8", "x-mine"):
        with pytest.raises(InputError, match="not a BCP 47 language tag"):
            options_module.resolve_options({"language": tag})


@pytest.mark.parametrize(("tag", "expected"), [("PT_BR", "pt"), ("german", None)])
def test_an_unnormalized_tag_in_a_checkpoint_gives_a_valid_card(tag, expected, pretrained, tmp_path):
    model = AutoModel.from_pretrained(pretrained)
    model.config.pretraining["settings"]["language"] = tag
    model.save_pretrained(tmp_path)
    assert ModelCard.load(tmp_path / "README.md").data.language == expected
