"""The downstream task of each language, and a pretraining corpus that excludes its test text."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from harness.data import get_data_path, read_corpus_documents, read_labelled_texts, write_corpus_splits, write_documents

from rce_hf.data.tagged import read_tagged_sentences

OVERLAP_NGRAM_LENGTH = 6
_WORD_PATTERN = re.compile(r"[^\s!-/:-@\[-`{-~«»„“”।]+")


@dataclass(frozen=True)
class DownstreamTask:
    """`name`, `train_data` and `options` are arguments of `rce_hf.evaluate`."""

    pretraining_corpus: Path
    name: str
    train_data: Path | list
    options: dict


def _extract_ngrams(text):
    """Return the word n-grams of `text`. A text of fewer than `OVERLAP_NGRAM_LENGTH` words is one n-gram."""
    # Latin editions differ in their use of u and v, and of i and j.
    words = _WORD_PATTERN.findall(text.lower().replace("v", "u").replace("j", "i"))
    ngram_count = max(len(words) - OVERLAP_NGRAM_LENGTH, 0) + 1
    return {tuple(words[start : start + OVERLAP_NGRAM_LENGTH]) for start in range(ngram_count)}


def _remove_overlapping_lines(documents, test_texts):
    test_ngrams = set().union(*map(_extract_ngrams, test_texts))
    filtered = ([line for line in lines if test_ngrams.isdisjoint(_extract_ngrams(line))] for lines in documents)
    return [lines for lines in filtered if lines]


def _read_sentences(relative_path):
    return read_tagged_sentences(get_data_path(f"eval/{relative_path}"), "utf-8", ("Case", "Number"))


def _read_tagging_splits(language):
    if language == "ne":
        sentences = _read_sentences("ner/ne.conll.gz")
        train_count = len(sentences) * 4 // 5
        return sentences[:train_count], sentences[train_count:]
    return _read_sentences(f"pos/{language}.train.conllu.gz"), _read_sentences(f"pos/{language}.test.conllu.gz")


@functools.cache
def prepare_task(language, output_directory):
    """Write the pretraining corpus of `language` to `output_directory`, and return its `DownstreamTask`."""
    if language == "de":
        splits = write_corpus_splits(language, output_directory)
        options = {"test": splits["test"], "pretraining": [splits["pretrain"]]}
        return DownstreamTask(splits["pretrain"], "next-sentence", splits["train"], options)

    documents = read_corpus_documents(language)
    if language == "ko":
        task_name = "classification"
        train_data = read_labelled_texts("nsmc.train.csv.gz")
        test_data = read_labelled_texts("nsmc.test.csv.gz")
        test_texts = [text for _, text in test_data]
        documents += [[text] for _, text in train_data]
    else:
        task_name = "tagging"
        train_data, test_data = _read_tagging_splits(language)
        test_texts = [" ".join(word for word, _ in sentence) for sentence in test_data]
    corpus = write_documents(output_directory / f"{language}.txt", _remove_overlapping_lines(documents, test_texts))
    return DownstreamTask(corpus, task_name, train_data, {"test": test_data})
