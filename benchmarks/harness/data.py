"""Access to the corpora and evaluation data under `RCE_DATA`."""

import gzip
import os
import sys
from dataclasses import asdict
from pathlib import Path

import rce_hf
from rce_hf.data.tables import read_columns

SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MULTILINGUAL_BERT = "google-bert/bert-base-multilingual-cased"
# The split of each of ten consecutive passages.
_SPLIT_CYCLE = ["pretrain"] * 8 + ["train", "test"]
_SPLIT_PASSAGE_LINES = 200


def get_data_path(relative_path):
    if "RCE_DATA" not in os.environ:
        sys.exit("Set RCE_DATA to the data directory; docs/benchmarks.md describes its layout.")
    return Path(os.environ["RCE_DATA"], relative_path)


def get_corpus_path(language):
    return get_data_path(f"corpora/{language}.txt.gz")


def open_text(path):
    open_file = gzip.open if path.suffix == ".gz" else open
    return open_file(path, "rt", encoding="utf-8")


def read_corpus_lines(language):
    with open_text(get_corpus_path(language)) as file:
        return [line.strip() for line in file if line.strip()]


def read_corpus_documents(language):
    """Return each document as a list of lines."""
    with open_text(get_corpus_path(language)) as file:
        return [document.strip().split("\n") for document in file.read().split("\n\n") if document.strip()]


def read_evaluation_columns(relative_path, *columns):
    return read_columns(get_data_path(f"eval/{relative_path}"), dict.fromkeys(columns, ()))


def read_labelled_texts(file_name):
    """Return the (label, text) rows of a classification data set."""
    return read_evaluation_columns(f"classification/{file_name}", "label", "text")


def write_documents(path, documents):
    path.write_text("\n\n".join("\n".join(lines) for lines in documents) + "\n", encoding="utf-8")
    return path


def split_into_chunks(items, chunk_size):
    return [items[start : start + chunk_size] for start in range(0, len(items), chunk_size)]


def count_words(lines):
    return sum(len(line.split()) for line in lines)


def write_corpus_splits(language, output_directory):
    """Split a corpus 8:1:1 by passage, and return the paths under the keys "pretrain", "train" and "test"."""
    documents = read_corpus_documents(language)
    passages = [passage for lines in documents for passage in split_into_chunks(lines, _SPLIT_PASSAGE_LINES)]
    splits = {split: [] for split in _SPLIT_CYCLE}
    for index, passage in enumerate(passages):
        splits[_SPLIT_CYCLE[index % len(_SPLIT_CYCLE)]].append(passage)
    return {split: write_documents(output_directory / f"{language}.{split}.txt", splits[split]) for split in splits}


def evaluate_model(task, model, data, **options):
    """Return the result of `rce_hf.evaluate` for one model as a dict. A string `data` is a path under `eval/`."""
    if isinstance(data, str):
        data = get_data_path(f"eval/{data}")
    return asdict(rce_hf.evaluate(task, {"": model}, data, **options).results[""])
