"""Lists the files of a saved model, and replaces one model with another in a directory."""

import json
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rce_hf.model.configuration_rce import RCEConfig
from rce_hf.model.rce_serialization import (
    CODE_FILES,
    OPTIONAL_MODEL_FILES,
    OPTIONAL_TOKENIZER_FILES,
    find_legacy_code_files,
    match_files,
    read_model_type,
)

CONFIG_FILE = "config.json"
CARD_FILE = "README.md"
HEADS_FILE = "heads.safetensors"
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json"]
MODEL_FILES = [CONFIG_FILE, CARD_FILE, "model.safetensors", HEADS_FILE, *TOKENIZER_FILES, *CODE_FILES]
# Loading also applies these files if they exist.
OPTIONAL_FILES = [*OPTIONAL_MODEL_FILES, *OPTIONAL_TOKENIZER_FILES, "config_sentence_transformers.json"]
VOCABULARY_FILES = ["vocab.txt", "vocab.json", "merges.txt", "sentencepiece.bpe.model", "spiece.model", "spm.model"]
# The subdirectory of a sentence-transformers module, such as 1_Pooling.
MODULE_DIRECTORY_REGEX = re.compile(r"\d+_\w+")
_MODULE_FILES = (CONFIG_FILE, "model.safetensors", "pytorch_model.bin")
# An RCE model neither writes nor reads these, so in its directory they belong to the user.
_OTHER_ARCHITECTURE_FILES = [
    *VOCABULARY_FILES,
    "training_args.bin",
    "tf_model.h5",
    "flax_model.msgpack",
    "rust_model.ot",
    "model.fp16.safetensors",
    "onnx/model*.onnx",
    "openvino/openvino_model*",
]


def find_model_files(directory: Path) -> list[str]:
    """Find the files that belong to a saved model, or that would be loaded with one.

    Args:
        directory: The directory to search.

    Returns:
        The sorted relative paths, with the config first.
    """
    patterns = [*MODEL_FILES, *OPTIONAL_FILES, *find_legacy_code_files(directory)]
    if read_model_type(directory) not in (None, RCEConfig.model_type):
        patterns += _OTHER_ARCHITECTURE_FILES
    with suppress(OSError, ValueError, LookupError, TypeError):
        modules = [module["path"] for module in json.loads((directory / "modules.json").read_bytes())]
        patterns += [
            f"{path}/{name}" for path in filter(MODULE_DIRECTORY_REGEX.fullmatch, modules) for name in _MODULE_FILES
        ]
    return _sort_config_first(match_files(directory, patterns))


def list_files(directory: Path) -> list[str]:
    """List all files recursively.

    Args:
        directory: The directory to list.

    Returns:
        The sorted relative paths, with the config first.
    """
    return _sort_config_first(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def remove_empty_parents(directory: Path, names: Iterable[str]) -> None:
    """Remove the subdirectories that are empty after the removal of some files.

    Args:
        directory: The root directory, which is never removed.
        names: The relative paths of the removed files.
    """
    for parent in {(directory / name).parent for name in names} - {directory}:
        with suppress(OSError):
            parent.rmdir()


class ModelSwap:
    """Moves a staged model into a directory, as a transaction that `roll_back` undoes if it was interrupted.

    The old config is removed first and the new one is added last, so a mixture of the two models never loads.

    Args:
        directory: The model's destination.
        scratch_directory: Holds the staged model (in `staged`), the backup of the old one and the journal.
    """

    def __init__(self, directory: Path, scratch_directory: Path) -> None:
        self.directory = directory
        self.staging_directory = scratch_directory / "model"
        self._backup = scratch_directory / "replaced"
        self._journal = scratch_directory / "moving"

    def commit(self, old_names: list[str]) -> list[str]:
        """Replace the old model's files with the staged files.

        Args:
            old_names: The relative paths of the files to remove.

        Returns:
            The relative paths of the new files.
        """
        new_names = list_files(self.staging_directory)[::-1]
        self._journal.write_text("\n".join(new_names), encoding="utf-8")
        _move_files(_sort_config_first(old_names), self.directory, self._backup)
        _move_files(new_names, self.staging_directory, self.directory)
        self._journal.unlink()
        shutil.rmtree(self._backup, ignore_errors=True)
        remove_empty_parents(self.directory, old_names)
        return new_names

    def roll_back(self) -> None:
        """Restore the old model if a `commit` was interrupted before it moved the new config."""
        if not self._journal.exists():
            return
        if (self.staging_directory / CONFIG_FILE).exists():
            new_names = self._journal.read_text(encoding="utf-8").splitlines()
            moved_names = [
                name
                for name in new_names
                if (self.directory / name).is_file() and not (self.staging_directory / name).exists()
            ]
            _move_files(moved_names, self.directory, self.staging_directory)
            remove_empty_parents(self.directory, moved_names)
            _move_files(list_files(self._backup)[::-1], self._backup, self.directory)
        self._journal.unlink()


def _sort_config_first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name != CONFIG_FILE, name))


def _move_files(names: list[str], source: Path, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(target / name)
