"""The output files of `export`, `plot` and `evaluate`, their flag validation, and the global state they preserve."""

import csv
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from accelerate.state import AcceleratorState
from gensim.models import KeyedVectors
from matplotlib import font_manager
from transformers import TrainingArguments

import rce_hf
from rce_hf import InputError, RCEForSequenceClassification, RCETokenizer, WordVectors
from rce_hf.data.reader import read_lines
from rce_hf.evaluation.robustness import Robustness
from rce_hf.evaluation.word_map import WordMap
from rce_hf_cli import main
from support.helpers import build_small_config, run_python

WORDS = ["one", "two", "three", "four", "five", "six"]
DATA_FILES = {
    "words.txt": "\n".join(WORDS),
    "categories.csv": "a,one\na,two\nb,three\nb,four\n",
    "labeled.csv": "0,one two\n1,three\n" * 5,
    "pairs.csv": "one,onr\n",
    "corpus.txt": "".join(f"This is the line {number}\n" for number in range(200)),
}
WORD_MAP = WordMap(WORDS[:2], np.eye(2), np.arange(2))
ROBUSTNESS = Robustness([0, 0.1], {"model": {"keyboard": [[1.0], [0.5]]}}, 10, 0.5)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoint")
    tokenizer = RCETokenizer(WORDS)
    model = RCEForSequenceClassification(build_small_config())
    model.set_dictionary(tokenizer)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


@pytest.fixture
def home_directory(checkpoint, tmp_path, monkeypatch):
    """A home directory with a model and data files. The working directory is a separate, empty directory."""
    directory = tmp_path / "home"
    shutil.copytree(checkpoint, directory / "model")
    for name, text in DATA_FILES.items():
        (directory / name).write_text(text)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(directory))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return directory


def get_random_state():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.mark.parametrize("write_file", [WORD_MAP.save, ROBUSTNESS.plot], ids=["WordMap.save", "Robustness.plot"])
def test_a_writer_replaces_a_file_only_with_overwrite(write_file, home_directory):
    (home_directory / "a.png").write_text("the user's file")
    with pytest.raises(InputError, match="overwrite=True"):
        write_file(home_directory / "a.png")
    assert (home_directory / "a.png").read_text() == "the user's file"
    write_file("~/a.png", overwrite=True)
    assert (home_directory / "a.png").read_bytes().startswith(b"\x89PNG")


def test_save_word2vec_format_replaces_a_file_as_in_gensim(home_directory):
    (home_directory / "a.vec").write_text("an earlier export")
    WordVectors.from_pretrained("~/model").save_word2vec_format("~/a.vec")
    assert KeyedVectors.load_word2vec_format(home_directory / "a.vec").index_to_key == WORDS


def test_onnx_has_no_local_path_and_its_export_preserves_the_random_state(home_directory):
    random_state = get_random_state()
    rce_hf.export_onnx(home_directory / "model", home_directory / "model.onnx")
    assert get_random_state() == random_state
    content = (home_directory / "model.onnx").read_bytes()
    for directory in (home_directory, Path(torch.__file__).parent, Path(rce_hf.__file__).parent):
        assert content.count(bytes(directory)) == 0


def test_results_name_models_without_their_parent_directories(home_directory, capsys):
    models = [
        str(shutil.copytree(home_directory / "model", home_directory / name / "final")) for name in ("first", "second")
    ]
    main(
        [
            "evaluate",
            "topk",
            *models,
            str(home_directory / "model"),
            "--data",
            str(home_directory / "categories.csv"),
            "--json",
        ]
    )
    assert list(json.loads(capsys.readouterr().out)["results"]) == ["first/final", "second/final", "model"]
    rce_hf.evaluate_robustness(models, home_directory / "labeled.csv").plot(home_directory / "plot.svg")
    svg_text = (home_directory / "plot.svg").read_text()
    assert "first/final" in svg_text
    assert str(home_directory) not in svg_text


@pytest.mark.parametrize("name", ["v.vec.bz2", "v.txt.xz", "v.bin.bz2"])
def test_export_infers_format_and_compression_from_the_suffixes(name, home_directory):
    main(["export", str(home_directory / "model"), "--output", name])
    assert KeyedVectors.load_word2vec_format(name, binary=".bin" in name).index_to_key == WORDS


@pytest.mark.parametrize(
    ("command", "output_name"),
    [
        ("export ~/model --output ~/out.vec --words ~/words.txt", "out.vec"),
        ("export ~/model --output ~/out.json --format onnx", "out.json"),
        ("plot ~/model --output ~/out.html --words ~/words.txt", "out.html"),
        ("evaluate robustness ~/model --data ~/labeled.csv --plot ~/out.png", "out.png"),
        ("evaluate next-sentence ~/model --data ~/corpus.txt --seeds 1 --epochs 0.1", None),
        ("neighbors ~/model one", None),
    ],
)
def test_a_tilde_expands_to_the_home_directory(command, output_name, home_directory):
    main(command.split())
    assert not list(Path().iterdir())
    if output_name:
        assert (home_directory / output_name).stat().st_size
        with pytest.raises(SystemExit, match="--overwrite"):
            main(command.split())


def test_a_file_name_may_start_with_a_tilde(home_directory):
    Path("~draft.txt").write_text("some words")
    assert list(read_lines("~draft.txt")) == ["some words", ""]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("export model --output v.tsv", "names no export format"),
        ("export model --output v.onnx.gz", "names a compressed file"),
        ("export model --output v.vec.br --format word2vec", "no codec for .br"),
        ("export model --output v.vec --encoding cp1252", "no effect without --words"),
        ("export model --output a.vec --output b.vec", "--output is repeated"),
        ("plot model --output a.html --encoding cp1252", "no effect without --words"),
        ("plot model --output a.html --words words.txt --count 4", "no effect with --words"),
        ("plot model --output a.html --clusters 5", "--clusters 5 is not between 1 and 3"),
        ("neighbors model one -k 1 --topn 2", "--topn is repeated"),
        ("evaluate topk model --data other.csv --data categories.csv", "--data is repeated"),
        ("evaluate topk model --data categories.csv --k 4", "--k 4 exceeds the 3"),
        ("evaluate classification model --data labeled.csv --seed 2", "unrecognized arguments: --seed"),
        ("evaluate robustness model --data labeled.csv --overwrite", "no effect without --plot"),
        ("evaluate robustness model --data labeled.csv --misspellings pairs.csv --kinds vowel", "no effect unless"),
        ("evaluate robustness model --data labeled.csv --levels 0 --seeds 2", "no effect unless --levels"),
        ("evaluate robustness model --data labeled.csv --text_column body", "no header that names"),
        ("evaluate robustness model --data labeled.csv --text_column label", "both name the column"),
    ],
)
def test_a_flag_that_cannot_take_effect_is_an_error(command, message, home_directory, monkeypatch, capsys):
    monkeypatch.chdir(home_directory)
    with pytest.raises(SystemExit) as exit_info:
        main(command.split())
    assert message in f"{exit_info.value} {capsys.readouterr().err}"
    assert {path.name for path in home_directory.iterdir()} == {"model", *DATA_FILES}


def test_file_options_are_rejected_for_data_in_memory(checkpoint):
    with pytest.raises(InputError, match="--encoding cp1252 has no effect"):
        rce_hf.evaluate("topk", checkpoint, list(zip("aabb", WORDS, strict=False)), encoding="cp1252")
    with pytest.raises(InputError, match="select columns of a file"):
        rce_hf.evaluate("tagging", checkpoint, [[("a", "X"), ("b", "Y")]] * 5, tag_column=2)


def test_robustness_selects_the_named_columns_of_a_dataframe(checkpoint):
    table = pd.DataFrame({"body": WORDS[:3], "class": [0, 1, 1]})
    result = rce_hf.evaluate_robustness(checkpoint, table, text_column="body", label_column="class")
    assert result.texts == 3
    assert result.chance == 2 / 3


def test_the_epochs_of_an_lstm_task_take_effect_on_small_data(home_directory):
    def compute_perplexity(epochs):
        [result] = rce_hf.evaluate(
            "perplexity", home_directory / "model", home_directory / "corpus.txt", epochs=epochs
        ).results.values()
        return result.scores["perplexity"].mean

    assert compute_perplexity(5) < compute_perplexity(1)


def test_the_import_leaves_the_csv_field_size_limit_unchanged():
    code = "import csv; limit = csv.field_size_limit(); import rce_hf; print(csv.field_size_limit() - limit)"
    assert run_python("-c", code).strip() == "0"


def test_a_long_cell_is_read_without_changing_the_csv_field_size_limit(tmp_path):
    (tmp_path / "a.csv").write_text("text\n" + "x" * 200_000)
    original_limit = csv.field_size_limit(1000)
    try:
        assert len(next(read_lines(tmp_path / "a.csv"))) == 200_000
        assert csv.field_size_limit() == 1000
    finally:
        csv.field_size_limit(original_limit)


def test_fine_tuning_preserves_the_random_state_and_the_accelerator_state(home_directory):
    TrainingArguments(home_directory, use_cpu=True)
    accelerate_state = dict(AcceleratorState._shared_state)
    random_state = get_random_state()
    rce_hf.evaluate("classification", home_directory / "model", home_directory / "labeled.csv", seeds=1)
    assert get_random_state() == random_state
    assert AcceleratorState._shared_state == accelerate_state


def test_a_plot_leaves_no_font_registered(tmp_path, monkeypatch):
    # matplotlib ships this font. It has script letters that DejaVu Sans lacks.
    font_path = str(font_manager.findfont("STIXGeneral"))
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [font_path])
    original_fonts = list(font_manager.fontManager.ttflist)
    WordMap(["\N{MATHEMATICAL SCRIPT CAPITAL A}", "a"], np.eye(2), np.arange(2)).save(tmp_path / "map.png")
    assert font_manager.fontManager.ttflist == original_fonts
