"""Identifies a run's inputs by content, so that a run resumes only with the inputs that it started with."""

import hashlib
import json
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from rce_hf.data.noise import Misspellings, read_misspellings
from rce_hf.model.rce_serialization import SHARD_INDEX_FILE
from rce_hf.training.model_files import CONFIG_FILE, HEADS_FILE, TOKENIZER_FILES, VOCABULARY_FILES

_SINGLE_WEIGHTS_FILE = "model.safetensors"
# The files that affect a loaded checkpoint, besides its weights and vocabulary files.
_LOADED_FILES = (
    CONFIG_FILE,
    HEADS_FILE,
    *TOKENIZER_FILES,
    "adapter_config.json",
    "adapter_model.safetensors",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
)


def digest_checkpoint(location: str) -> str:
    """Hash the config, weights, heads and tokenizer of a checkpoint.

    Args:
        location: A directory or a Hub repository.

    Returns:
        A hexadecimal SHA-256 digest that does not depend on `location`.
    """
    file_names = {*_LOADED_FILES, *_list_weight_files(location)}
    if not _find_file(location, "tokenizer.json"):
        file_names.update(VOCABULARY_FILES)
    digests = {}
    for name in file_names:
        if path := _find_file(location, name):
            with Path(path).open("rb") as file:
                digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return _digest_json(digests)


def digest_misspellings(misspellings: Misspellings) -> str:
    """Hash the parsed content of a table of misspellings.

    Args:
        misspellings: The table, in any form that `read_misspellings` accepts.

    Returns:
        A hexadecimal SHA-256 digest.
    """
    return _digest_json(read_misspellings(misspellings))


def _list_weight_files(location: str) -> list[str]:
    """Return the name of the weights file, or the names of the shard index and its shards."""
    default_name = _SINGLE_WEIGHTS_FILE if _find_file(location, _SINGLE_WEIGHTS_FILE) else SHARD_INDEX_FILE
    name = _read_json(location, CONFIG_FILE).get("transformers_weights") or default_name
    if not name.endswith(".json"):
        return [name]
    weight_map = _read_json(location, name).get("weight_map", {})
    return [name, *weight_map.values()]


def _find_file(location: str, name: str) -> str | None:
    """Return the local path of a checkpoint's file, or `None` if the file is unavailable."""
    return cached_file(
        location, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )


def _read_json(location: str, name: str) -> dict[str, Any]:
    path = _find_file(location, name)
    return json.loads(Path(path).read_bytes()) if path else {}


def _digest_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
