"""Finds and validates checkpoints, and reads which files and settings a run wrote into them."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from rce_hf.loading import check_file_integrity, load_tokenizer
from rce_hf.model.rce_model_card import is_generated_card
from rce_hf.training.model_files import CARD_FILE, CONFIG_FILE, find_model_files, list_files
from rce_hf.utils.errors import InputError

WEIGHTS_FILE = "model.safetensors"
OPTIMIZER_FILE = "optimizer.safetensors"
TRAINER_STATE_FILE = "trainer_state.json"
MANIFEST_FILE = "run_manifest.json"
# A checkpoint has the numeric suffix if its usual name was in use.
CHECKPOINT_NAME_REGEX = re.compile(r"checkpoint-(?P<step>\d+)(\.\d+)?")
_REQUIRED_FILES = (CONFIG_FILE, WEIGHTS_FILE, OPTIMIZER_FILE, TRAINER_STATE_FILE)


@dataclass
class Manifest:
    """The content of a checkpoint's `MANIFEST_FILE`.

    Attributes:
        file_sizes: The size in bytes of each file that the run wrote, by relative path.
        is_overwrite_pending: Whether the run has `--overwrite_output_dir`, and has not saved its final model yet.
    """

    file_sizes: dict[str, int]
    is_overwrite_pending: bool = False

    @classmethod
    def read(cls, checkpoint: Path) -> Self:
        """Read a manifest, or reconstruct it for a checkpoint of release 0.2.0, which has none.

        Args:
            checkpoint: A complete checkpoint.

        Returns:
            Its manifest.
        """
        if (checkpoint / MANIFEST_FILE).exists():
            return cls(**_read_json(checkpoint / MANIFEST_FILE))
        names = {*find_model_files(checkpoint), *_REQUIRED_FILES}
        if not is_generated_card(checkpoint / CARD_FILE):
            names.discard(CARD_FILE)
        return cls({name: (checkpoint / name).stat().st_size for name in names})

    def write(self, directory: Path) -> Path:
        """Write `MANIFEST_FILE`.

        Args:
            directory: An existing directory.

        Returns:
            The path of the file.
        """
        path = directory / MANIFEST_FILE
        path.write_text(json.dumps(asdict(self)), encoding="utf-8")
        return path


def find_checkpoints(directory: Path) -> list[Path]:
    """Find the complete checkpoints that a training command wrote.

    Args:
        directory: The output directory, which need not exist.

    Returns:
        The checkpoints in ascending order of their steps.
    """
    steps = {
        path: int(match["step"])
        for path in directory.glob("checkpoint-*")
        if (match := CHECKPOINT_NAME_REGEX.fullmatch(path.name)) and not path.is_symlink() and is_checkpoint(path)
    }
    return sorted(steps, key=lambda path: (steps[path], path.name))


def is_checkpoint(directory: Path) -> bool:
    """Check that a training command wrote a directory, and that no required file is missing.

    Args:
        directory: Any path.

    Returns:
        Whether it is a complete checkpoint.
    """
    # Checkpoints are published atomically, but a copy from another disk may be incomplete.
    is_complete = all((directory / name).exists() for name in _REQUIRED_FILES)
    return is_complete and ((directory / MANIFEST_FILE).exists() or bool(read_run_metadata(directory)))


def check_checkpoint_integrity(checkpoint: Path) -> None:
    """Raise `InputError` if a file that the run wrote is corrupt.

    Args:
        checkpoint: A complete checkpoint.
    """
    for name in Manifest.read(checkpoint).file_sizes:
        if (checkpoint / name).exists():
            check_file_integrity(checkpoint / name)


def check_same_vocabulary(checkpoint: Path, vocabulary: dict[str, int]) -> None:
    """Raise `InputError` if a checkpoint has another vocabulary, because its heads are indexed by word id.

    Args:
        checkpoint: A checkpoint, possibly of a release that selects other words from the same corpus.
        vocabulary: The id of each word in the current run.
    """
    if load_tokenizer(checkpoint).get_vocab() != vocabulary:
        raise InputError(
            f"{checkpoint} has another vocabulary than this release builds. Finish the run with the release that "
            "started it, or pass the checkpoint as --init with a new --output_dir."
        )


def list_written_files(checkpoint: Path) -> list[str]:
    """List the files that the run wrote.

    Args:
        checkpoint: A complete checkpoint.

    Returns:
        The relative paths, without the files that a user has added or resized.
    """
    file_sizes = Manifest.read(checkpoint).file_sizes
    return [
        name
        for name in list_files(checkpoint)
        if name == MANIFEST_FILE or (checkpoint / name).stat().st_size == file_sizes.get(name)
    ]


def read_run_metadata(checkpoint: Path) -> dict[str, Any]:
    """Read the settings and the progress of the run that wrote a checkpoint.

    Args:
        checkpoint: A directory with a config.

    Returns:
        The config's `pretraining` entry. It is empty for another program's checkpoint.
    """
    return _read_json(checkpoint / CONFIG_FILE).get("pretraining") or {}


def find_changed_settings(checkpoint: Path, settings: dict[str, Any]) -> list[str]:
    """Compare a checkpoint's settings with those of the current run.

    Args:
        checkpoint: A directory with a config.
        settings: The result of `collect_run_settings`.

    Returns:
        The sorted names of the settings that differ.
    """
    return compare_settings(read_run_metadata(checkpoint).get("settings", {}), settings)


def compare_settings(reference: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    """Compare two results of `collect_run_settings` in their JSON form.

    Args:
        reference: The settings of a checkpoint or of another process.
        settings: The settings to compare with them.

    Returns:
        The sorted names of the settings that differ.
    """
    expected = _normalize_settings(reference)
    actual = _normalize_settings(settings)
    # Ignore settings that a later release has added, and the name of an input that has a digest.
    keys = [key for key in expected or actual if f"{key}_digest" not in expected]
    return sorted({key.removesuffix("_digest") for key in keys if expected.get(key) != actual.get(key)})


def _normalize_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Convert to JSON types and omit the corpus names, because a corpus is identified by its content."""
    settings = json.loads(json.dumps(settings))
    if "data" not in settings:
        return settings
    return settings | {"data": [corpus | {"name": None} for corpus in settings["data"]]}


def _read_json(path: Path) -> dict[str, Any]:
    check_file_integrity(path)
    return json.loads(path.read_bytes())
