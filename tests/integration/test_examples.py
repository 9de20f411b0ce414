"""Each example learns a small synthetic task, and is tested on unseen words."""

import ast
import gzip
import json
import random

import classification
import demo
import multiple_choice
import nepali_preprocessing
import own_network
import pytest
import question_answering
import sentence_embeddings
import tagging
from transformers import pipeline

import rce_hf
from support.helpers import FAST_TRAINING_ARGUMENTS, ROOT

FINE_TUNING_OPTIONS = {"epochs": 5, "learning_rate": 3e-3}
RECORD_COUNTS = {"train": 320, "test": 40}


@pytest.fixture
def run_example(pretrained, tmp_path):
    """Run an example on generated files. `format_record(sample_word, index)` returns the text of one record."""

    def run_on_generated_files(example, file_suffix, format_record, header="", **overrides):
        generator = random.Random(0)

        def sample_word(ending=""):
            return "".join(generator.choices("bdfgklmnprt", k=4)) + ending

        paths = []
        for split, record_count in RECORD_COUNTS.items():
            path = tmp_path / f"{split}{file_suffix}"
            path.write_text(header + "".join(format_record(sample_word, index) + "\n" for index in range(record_count)))
            paths.append(str(path))
        return example.main(str(pretrained), *paths, str(tmp_path / "tuned"), **FINE_TUNING_OPTIONS | overrides)

    return run_on_generated_files


def test_classification_learns_suffixes_and_keeps_na_as_a_label(run_example, tmp_path):
    def format_record(sample_word, index):
        return f"null {sample_word('ing')},NA" if index % 2 else f"null {sample_word('ed')},past"

    metrics = run_example(classification, ".csv", format_record, header="text,label\n")
    assert metrics == {"accuracy": 1, "majority class": 0.5}
    assert pipeline("text-classification", str(tmp_path / "tuned"))("null blrting")[0]["label"] == "NA"


@pytest.mark.parametrize("file_suffix", [".conll", ".conllu"])
def test_tagging_outperforms_the_most_frequent_tag(run_example, file_suffix):
    def format_record(sample_word, index):
        tokens = [(sample_word("us"), "B-PER", "Case=Nom"), (sample_word("at"), "O", "_"), ("U.S.", "B-LOC", "_")]
        tokens = tokens[index % 2 :]
        if file_suffix == ".conll":
            return "".join(f"{form} {tag}\n" for form, tag, _ in tokens)
        rows = [f"{word_id}\t{form}\t_\t{tag}\t_\t{case}\n" for word_id, (form, tag, case) in enumerate(tokens, 1)]
        return "# text = a comment\n" + "".join(rows)

    metrics = run_example(tagging, file_suffix, format_record)
    assert metrics["accuracy"] == 1
    assert metrics["most frequent tag"] < 0.85


def test_tagging_skips_conll_metadata(tmp_path):
    path = tmp_path / "train.conll"
    path.write_text("-DOCSTART- -X- O\n\n# sent_id = 1\nRome NNP B-LOC\n#news NN O\n\n\nfell VBD O\n")
    assert tagging.read_tagged_sentences(path) == [[("Rome", "B-LOC"), ("#news", "O")], [("fell", "O")]]


def test_tagging_skips_conllu_multiword_ranges(tmp_path):
    path = tmp_path / "train.conllu.gz"
    text = "1-2 zum _ _ _ _\n1 zu _ ADP _ _\n2 dem _ DET _ Case=Dat|Gender=Masc|Number=Sing\n".replace(" ", "\t")
    path.write_bytes(gzip.compress(text.encode()))
    assert tagging.read_tagged_sentences(path) == [[("zu", "ADP"), ("dem", "DET|Case=Dat|Number=Sing")]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 Rome B-LOC\n2 fell O\n", "contains indices or tags"),
        ("O It\nO fell\n", "contains indices or tags"),
        ("Rome B-LOC\nfell\n", "same column count"),
    ],
)
def test_tagging_rejects_other_conll_layouts(text, message, tmp_path):
    path = tmp_path / "train.conll"
    path.write_text(text)
    with pytest.raises(ValueError, match=message):
        tagging.read_tagged_sentences(path)


def test_multiple_choice_learns_suffixes(run_example):
    def format_record(sample_word, index):
        label = index % 3
        choices = [f"it {sample_word('ed' if choice_index == label else 'ing')}" for choice_index in range(3)]
        return json.dumps({"context": f"{sample_word()} then", "choices": choices, "label": label})

    assert run_example(multiple_choice, ".jsonl", format_record, epochs=2)["accuracy"] > 0.9


def test_question_answering_finds_answers_in_any_window(run_example):
    def format_record(sample_word, index):
        # Every 20th answer is beyond the first window.
        prefix = "the " * (150 if index % 20 == 0 else index % 5)
        answer = sample_word("ing")
        answers = {"text": [answer], "answer_start": [len(prefix)]}
        context = f"{prefix}{answer} {sample_word('ed')}."
        return json.dumps({"question": "What?", "context": context, "answers": answers})

    assert run_example(question_answering, ".jsonl", format_record, epochs=2)["exact match"] > 0.9


def test_sentence_embeddings_improve_retrieval(run_example):
    def format_record(sample_word, index):
        anchor = f"{sample_word()} k{index % 40}"
        positive = f"{sample_word()} the {(index + 7) % 40}"
        return json.dumps({"anchor": anchor, "positive": positive})

    metrics = run_example(sentence_embeddings, ".jsonl", format_record, epochs=12)
    assert metrics["accuracy"] > 0.6 > 3 * metrics["before training"]


def test_own_network_classifies_unseen_verbs():
    assert own_network.main()["accuracy"] > 0.95


def test_demo_prints_the_correct_spelling_as_a_neighbor(tmp_path, capsys):
    demo.main(str(tmp_path), **FAST_TRAINING_ARGUMENTS)
    lines = capsys.readouterr().out.splitlines()
    assert any(line.split()[:1] == ["statment"] and "statement" in line for line in lines)


def test_nepali_preprocessing_filters_words_and_keeps_documents(tmp_path):
    text = "नेपालका विद्यार्थीहरूले २०७४ मा Tokyo पुगेर, खेल जिते र पदक पाए। छोटो वाक्य हो।\n\nआमा आज बजार गइन्\n"
    (tmp_path / "raw.txt").write_text(text, encoding="utf-8")
    nepali_preprocessing.main(tmp_path / "raw.txt", tmp_path / "clean.txt")
    cleaned_text = (tmp_path / "clean.txt").read_text(encoding="utf-8")
    assert cleaned_text.strip() == "नेपाल विद्यार्थी पुगेर खेल जिते पदक पाए\n\nआमा आज बजार गइन्"


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples_import_only_public_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("rce_hf.") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("rce_hf"):
            assert node.module == "rce_hf"
            assert {alias.name for alias in node.names} <= set(rce_hf.__all__)
