"""Input that exceeds a documented size limit is rejected before it is loaded into memory."""

import gzip
import os

import pytest

import rce_hf
from rce_hf import InputError
from rce_hf.data import files
from rce_hf.data.reader import read_lines
from rce_hf.data.tables import read_columns


def test_a_line_above_the_length_limit_is_rejected_before_the_rest_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK_BYTES", 64)
    monkeypatch.setattr(files, "MAX_LINE_CHARACTERS", 1000)
    path = tmp_path / "long.txt"
    path.write_bytes(b"a" * 1000 + b"\n" + b"b" * 1001 + b"\n" + b"c" * 200 + b"\xff")
    lines = read_lines(path)
    assert next(lines) == "a" * 1000
    with pytest.raises(InputError, match=r"long.txt, line 2: more than 1,000 characters"):
        next(lines)


@pytest.mark.parametrize(("task", "file_name"), [("topk", "a.csv"), ("tagging", "a.conllu"), ("chiasmus", "a.jsonl")])
def test_labelled_data_of_over_500_mb_is_rejected(task, file_name, pretrained, tmp_path):
    (tmp_path / file_name).touch()
    os.truncate(tmp_path / file_name, 500_000_001)
    with pytest.raises(InputError, match=f"{file_name} exceeds the limit of 500 MB"):
        rce_hf.evaluate(task, pretrained, tmp_path / file_name)


def test_the_size_limit_counts_decompressed_bytes_and_does_not_apply_to_corpora(tmp_path, monkeypatch):
    path = tmp_path / "a.csv.gz"
    content = b"text\n" + b"word\n" * 199
    path.write_bytes(gzip.compress(content))
    monkeypatch.setattr(files, "_MAX_LOADED_BYTES", len(content))
    assert len(read_columns(path, {"text": ()})) == 199
    monkeypatch.setattr(files, "_MAX_LOADED_BYTES", len(content) - 1)
    with pytest.raises(InputError, match="exceeds the limit"):
        read_columns(path, {"text": ()})
    assert list(read_lines(path)).count("word") == 199
