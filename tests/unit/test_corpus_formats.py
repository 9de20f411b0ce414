"""Structured data is parsed or rejected regardless of its suffix, and is never read as plain text."""

import bz2
import itertools
import json

import datasets
import pandas as pd
import pyarrow as pa
import pytest

import rce_hf
from rce_hf import InputError
from rce_hf.data.reader import is_stream, read_lines
from rce_hf.evaluation import base_tasks
from rce_hf.evaluation.task_registry import get_task_class
from support.helpers import FAST_TRAINING_ARGUMENTS, FAST_VECTOR_ARGUMENTS, build_pretraining_trainer

TEXTS = ["Река течёт.", "Дом стоит."]
EXPECTED_LINES = [TEXTS[0], "", TEXTS[1], ""]
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def write_file(path, text):
    path.write_bytes(bz2.compress(text.encode()) if path.suffix == ".bz2" else text.encode())
    return path


@pytest.mark.parametrize("name", ["wiki_00", "wiki_00.bz2", "a.txt", "a.ndjson", "a.jl", "a.jsonlines", "a.json.bz2"])
def test_json_lines_are_parsed_under_any_suffix(name, tmp_path):
    assert list(read_lines(write_file(tmp_path / name, "\n" + JSON_LINES))) == [*EXPECTED_LINES, ""]


def test_a_truncated_record_in_json_lines_without_a_suffix_is_an_error(tmp_path):
    with pytest.raises(InputError, match="line 3: not JSON"):
        list(read_lines(write_file(tmp_path / "wiki_00", JSON_LINES + '{"text": "cut')))


def test_conllu_is_parsed_under_a_plain_suffix(tmp_path):
    empty_fields = "\t_" * 8
    text = f"# sent_id = 1\n1\ta{empty_fields}\n2\tb{empty_fields}\n"
    assert list(read_lines(write_file(tmp_path / "a.txt", text))) == ["a b", ""]


def test_wikiextractor_tags_end_documents(tmp_path):
    content = "".join(f'<doc id="1" url="https://example.org" title="T">\n{text}\n</doc>\n' for text in TEXTS)
    lines = read_lines(write_file(tmp_path / "wiki_00", content))
    assert "|".join(lines).strip("|") == "|||".join(TEXTS)


@pytest.mark.parametrize("suffix", ["iob", "iob2", "bio", "conllup", "html", "HTM", "xml.bz2", "tmx", "srt", "epub"])
def test_a_structured_suffix_is_rejected(suffix, tmp_path):
    with pytest.raises(InputError, match="A corpus is plain text"):
        list(read_lines(write_file(tmp_path / f"a.{suffix}", "some words")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(RECORDS, indent=2), "a JSON document"),
        (json.dumps(RECORDS * 500, indent=2), "a JSON document"),
        (json.dumps(RECORDS), "expected text, but found list"),
        ('<?xml version="1.0"?>\n<a>text</a>', "markup"),
        ("<!DOCTYPE html>\n<p>text", "markup"),
        ('<mediawiki xml:lang="fo">\n<page>\ntext\n', "markup"),
        ("<p>One.</p>\n<p>Two.</p>\n", "markup"),
        ("-DOCSTART- -X- O\n\nAnna NNP B-PER\nleft VBD O\n", "CoNLL columns"),
        ("# id 1\n1\tAnna\tB-PER\n2\tleft\tO\n", "CoNLL columns"),
        ("The\tDET\ndog\tNOUN\nbarks\tVERB\n.\tPUNCT\n\n" * 3, "CoNLL columns"),
    ],
    ids=itertools.count(),
)
def test_structured_content_under_a_plain_suffix_is_rejected(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        list(read_lines(write_file(tmp_path / "a.txt", text)))


@pytest.mark.parametrize(
    "text",
    [
        "{Editor's note} The letter begins here.\nIt goes on.",
        '{"a": 1} is an object.\nSo is the next line.',
        '{"a": 1}\nThat was an object.\nThis is prose.',
        "[1]\n[2]\nThose were references.",
        '"Come," he said.\n"No."\n"Why?"',
        "<unk> went home\nthe <unk> left <unk>",
        "<alice> hello\n<bob> hi",
        "<i>A title</i>\nA sentence.\nAnother sentence.",
        "<<Bonjour>>, dit-il.\nElle sourit.",
        "<html> is the root element of a page.\nIt has two children.",
        "Vitamin B\nVitamin C\nPlan B\n",
        "THE END\nNO WAY\n\nGO ON\nTHE END\n" * 4,
    ],
)
def test_plain_text_that_resembles_a_structured_format_is_read_unchanged(text, tmp_path):
    assert list(read_lines(write_file(tmp_path / "a.txt", text))) == [*text.split("\n"), ""]


def test_an_open_file_of_json_lines_is_rejected(tmp_path):
    with write_file(tmp_path / "a.jsonl", JSON_LINES).open() as file, pytest.raises(InputError, match="Pass its path"):
        list(read_lines(file))


@pytest.mark.parametrize("create_table", [pd.DataFrame, pa.table, pa.record_batch])
def test_an_in_memory_table_yields_its_text_column(create_table):
    table = create_table({"id": [1, 2, 3], "text": [*TEXTS, None]})
    assert list(read_lines(table)) == list(read_lines(table["text"])) == [*EXPECTED_LINES, ""]
    with pytest.raises(InputError, match=r"no column 'body'.*\['id', 'text'\]"):
        list(read_lines(table, column="body"))


@pytest.mark.parametrize("create_table", [pd.DataFrame, pa.Table.from_pylist, datasets.Dataset.from_list, list])
def test_a_task_selects_the_columns_of_an_in_memory_table(create_table):
    records = [{"Word": word, "category": category} for category, word in zip("aabb", "wxyz", strict=True)]
    task = get_task_class("topk")(create_table(records))
    assert (task.words, task.categories) == (list("wxyz"), list("aabb"))
    with pytest.raises(InputError, match="Row 5 needs a value"):
        get_task_class("topk")(create_table([*records, {"Word": None, "category": "b"}]))


def test_a_table_is_not_read_as_tagged_sentences():
    with pytest.raises(InputError, match=r"list of \(word, tag\) pairs"):
        get_task_class("tagging")(pd.DataFrame({"word": ["ab", "cd"], "tag": ["NN", "VB"]}))


def generate_texts():
    """Simulate an infinite generator, but fail the test after 5,000 rows instead of filling the disk."""
    yield from (f"Row {index} starts. It ends." for index in range(5000))
    pytest.fail("The stream was read without a limit.")


def test_a_source_of_unknown_length_is_a_stream():
    dataset = datasets.Dataset.from_list(RECORDS)
    iterable_dataset = dataset.to_iterable_dataset()
    assert all(map(is_stream, [generate_texts(), itertools.cycle(TEXTS), iterable_dataset, iterable_dataset["text"]]))
    assert not any(map(is_stream, ["a.txt", iter(TEXTS), dataset, dataset["text"], pd.DataFrame(RECORDS)]))


@pytest.mark.parametrize(
    ("overrides", "expected_sentence_count"),
    [({"max_steps": 6}, 1000), ({"max_steps": -1, "num_train_epochs": 1, "word_budget": 672}, 192)],
)
def test_pretraining_stops_reading_a_generator_and_logs_it(overrides, expected_sentence_count, tmp_path, capsys):
    arguments = FAST_TRAINING_ARGUMENTS | overrides
    trainer = build_pretraining_trainer(generate_texts(), tmp_path, **arguments, count_start=False)
    assert trainer.train_dataset.parts[0].corpus.summary.sentences == expected_sentence_count
    assert "Stopped reading the stream" in capsys.readouterr().err


def test_vector_training_stops_reading_a_generator_and_logs_it(tmp_path, capsys):
    vectors = rce_hf.train_vectors(generate_texts(), tmp_path, **FAST_VECTOR_ARGUMENTS, word_budget=500)
    assert "starts" in vectors.key_to_index
    assert "Stopped reading the stream" in capsys.readouterr().err


@pytest.mark.parametrize("task", ["perplexity", "next-sentence"])
def test_a_task_rejects_a_stream_above_the_word_limit(task, monkeypatch):
    monkeypatch.setattr(base_tasks, "_MAX_STREAM_WORDS", 1000, raising=False)
    with pytest.raises(InputError, match="more than 1,000 words"):
        get_task_class(task)(generate_texts())
