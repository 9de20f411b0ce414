"""Data that is sorted by label or by source gives a representative test set."""

import itertools
from collections import Counter

import numpy as np

from rce_hf.evaluation.metrics import OddOneOut
from rce_hf.evaluation.task_registry import get_task_class


def generate_sorted_corpus():
    return iter(["\n".join(f"The {source} line is {index}" for index in range(500)) for source in ("first", "second")])


def test_classification_has_a_seeded_stratified_split():
    row_counts = {"a": 70, "b": 20, "c": 10}
    rows = [(label, f"{label} {index}") for label, row_count in row_counts.items() for index in range(row_count)]
    task = get_task_class("classification")(rows)
    assert Counter(label for label, _ in task.test_rows) == {"a": 14, "b": 4, "c": 2}
    assert sorted(task.train_rows + task.test_rows) == sorted(rows)
    assert get_task_class("classification")(rows).test_rows == task.test_rows


def test_classification_trains_on_every_label_of_a_small_table():
    rows = [(label, f"text {index}") for label in "abcde" for index in range(2)]
    assert sorted(label for label, _ in get_task_class("classification")(rows).train_rows) == list("abcde")


def test_tagging_tests_on_all_parts_of_the_data():
    sentences = [[(f"word{index}", "FIRST" if index < 100 else "SECOND")] for index in range(200)]
    task = get_task_class("tagging")(sentences)
    assert len(task.test_tags) == 40
    assert 12 < task.test_tags.count(["FIRST"]) < 28
    assert len({word for [word] in task.train_words + task.test_words}) == 200


def test_perplexity_tests_on_all_parts_of_the_corpus():
    train_indices, test_indices = get_task_class("perplexity")(generate_sorted_corpus()).split
    assert sorted([*train_indices, *test_indices]) == list(range(1000))
    assert len(test_indices) == 100
    assert 35 < (test_indices < 500).sum() < 65


def test_next_sentence_tests_on_all_parts_of_the_corpus_and_pairs_consecutive_sentences():
    task = get_task_class("next-sentence")(generate_sorted_corpus())
    assert {question.context.split()[1] for question in task.test_set} == {"first", "second"}
    for context, choices, label in itertools.chain(task.train_set, task.test_set):
        prefix, index = context.rsplit(" ", 1)
        assert choices[label] == f"{prefix} {int(index) + 1}"


def test_odd_one_out_samples_from_all_categories():
    vectors = np.random.default_rng(0).standard_normal((200, 4))
    categories = [f"{index // 2:03}" for index in range(200)]
    sets = OddOneOut().compute(predictions=vectors, references=categories, size=2, draws=20)["sets"]
    assert sets[:, 0].max() > 100
