"""A run's output directory. Checkpoints and models appear in it atomically, and no user file is replaced."""

import itertools
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from rce_hf.model.rce_model_card import is_generated_card
from rce_hf.model.rce_serialization import find_conflicting_code_files, read_model_type
from rce_hf.training.checkpoints import (
    CHECKPOINT_NAME_REGEX,
    MANIFEST_FILE,
    Manifest,
    check_checkpoint_integrity,
    find_changed_settings,
    find_checkpoints,
    is_checkpoint,
    list_written_files,
)
from rce_hf.training.model_files import (
    CARD_FILE,
    CONFIG_FILE,
    ModelSwap,
    find_model_files,
    list_files,
    remove_empty_parents,
)
from rce_hf.training.scratch import clear_scratch_directory, lock_scratch_directory
from rce_hf.training.signals import catch_stop_signals
from rce_hf.utils.errors import InputError
from rce_hf.utils.logging import get_logger

logger = get_logger(__name__)


class _FileVersion(NamedTuple):
    size: int
    modification_time_ns: int


class RunDirectory:
    """Selects, publishes and deletes the checkpoints and the model of a run.

    Args:
        path: The output directory.
        overwrite: The value of `--overwrite_output_dir`.
        inputs: The files and directories that the run reads, and must therefore not delete.

    Attributes:
        is_owner: Whether this process may write. Of the processes that share a disk, only one may.
        scratch_directory: The subdirectory for temporary files.
        model_swap: Moves the final model from its staging directory into `path`.
        published_files: The files of the final model by name. A value is a path, or the content of the generated
            card if a user's README.md has its name.
    """

    def __init__(self, path: str | os.PathLike[str], overwrite: bool = False, inputs: Iterable[Path] = ()) -> None:
        self.path = Path(path)
        self.overwrite = overwrite
        self.is_owner = True
        self.scratch_directory = self.path / ".unfinished"
        self.model_swap = ModelSwap(self.path, self.scratch_directory)
        self.published_files: dict[str, Path | bytes] = {}
        self._input_paths = {input_path.resolve() for input_path in inputs}
        self._replaceable_files: dict[str, _FileVersion] = {}
        self._superseded_checkpoints: list[Path] = []

    @contextmanager
    def reserve(self, is_owner: bool) -> Iterator[None]:
        """Reserve the directory for the duration of a run.

        Args:
            is_owner: Whether this process holds the lock that excludes other runs. On entry and on exit, the owner
                removes temporary files. It also removes a directory that it created, if that is empty.

        Yields:
            Nothing.
        """
        if self.path.is_file():
            raise InputError(f"--output_dir {self.path} is a file, but must be a directory.")
        scratch_directory = self.scratch_directory.resolve()
        self._check_not_inputs(path for path in self._input_paths if path.is_relative_to(scratch_directory))
        self.is_owner = is_owner
        if not is_owner:
            yield
            return
        is_new = not self.path.exists()
        try:
            with lock_scratch_directory(self.scratch_directory):
                try:
                    self._remove_temporary_files()
                    yield
                finally:
                    self._remove_temporary_files()
        finally:
            if is_new:
                with suppress(OSError):
                    self.path.rmdir()

    def _remove_temporary_files(self) -> None:
        with catch_stop_signals(defer=True):
            self.model_swap.roll_back()
            clear_scratch_directory(self.scratch_directory)

    def check_no_conflicts(self, extra_files: Iterable[str] = ()) -> None:
        """Raise `InputError` if saving the model would replace a file that the run may not replace.

        Args:
            extra_files: The relative paths of files that are saved in addition to the usual ones.
        """
        existing_files = self._stat_model_files(extra_files)
        checkpoints = find_checkpoints(self.path)

        # Not even `--overwrite_output_dir` replaces these.
        user_files = find_conflicting_code_files(self.path)
        user_files += [name for name in existing_files if (self.path / name).is_dir()]
        if CONFIG_FILE in existing_files and read_model_type(self.path) is None:
            user_files.append(CONFIG_FILE)
        if user_files:
            raise InputError(f"{self.path} already holds {user_files[0]}. Move it, or choose another --output_dir.")

        if self.overwrite:
            self._check_not_inputs(self.path / name for name in existing_files)
            self._check_not_inputs(checkpoints)
            self._check_not_inputs(path / name for path in checkpoints for name in list_written_files(path))
            self._replaceable_files = existing_files
            return

        has_model = CONFIG_FILE in existing_files
        conflicts = ["a model"] if has_model else list(existing_files)
        if checkpoints and conflicts and not has_model:
            raise InputError(f"{self.path} already holds {conflicts[0]}. Move it to resume the stopped run.")
        if not checkpoints:
            names = (path.name for path in self.path.glob("checkpoint-*"))
            conflicts += filter(CHECKPOINT_NAME_REGEX.fullmatch, names)
        if conflicts:
            raise InputError(
                f"{self.path} already holds {conflicts[0]}. "
                "Choose another --output_dir, or pass --overwrite_output_dir."
            )

    def _check_not_inputs(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path.resolve() in self._input_paths:
                raise InputError(f"The run would delete its input {path}. Move it, or choose another --output_dir.")

    def _stat_model_files(self, extra_files: Iterable[str]) -> dict[str, _FileVersion]:
        """Return the version of each file that saving a model would replace or remove."""
        names = [name for name in (*find_model_files(self.path), *extra_files) if (self.path / name).exists()]
        stats = {name: (self.path / name).stat() for name in names}
        return {name: _FileVersion(stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}

    def select_checkpoint(self, settings: dict[str, Any], requested: Path | bool = False) -> Path | None:
        """Select the checkpoint to resume from. Raise `InputError` if it has other settings, or is corrupt.

        Args:
            settings: The result of `collect_run_settings`.
            requested: The value of `--resume_from_checkpoint`. If it is false and `overwrite` is set, only an
                interrupted run that also had `overwrite` is resumed.

        Returns:
            `requested` if it is a path, otherwise the latest checkpoint, or `None` to start at step 0.
        """
        explicit = requested if isinstance(requested, Path) else None
        if explicit is not None and not is_checkpoint(explicit):
            raise InputError(
                f"{explicit} is not a complete checkpoint of this command. To start from a model, use --init."
            )
        checkpoints = find_checkpoints(self.path)
        if self.overwrite:
            self._superseded_checkpoints = [
                path for path in checkpoints if _is_superseded(path, settings, is_resume_requested=bool(requested))
            ]
        latest = next((path for path in reversed(checkpoints) if path not in self._superseded_checkpoints), None)
        for checkpoint in filter(None, (explicit, latest)):
            check_checkpoint_integrity(checkpoint)
            if changed_settings := find_changed_settings(checkpoint, settings):
                raise InputError(
                    f"{checkpoint} comes from a run with other {', '.join(changed_settings)}. Repeat that run's "
                    "command to resume it, choose another --output_dir, or pass --overwrite_output_dir to restart."
                )
        for path in self._superseded_checkpoints:
            logger.info(
                f"--overwrite_output_dir: {path} is not resumed, and will be deleted when this run first saves."
            )
        return explicit or latest

    def publish_checkpoint(self, staging_directory: Path, total_limit: int | None) -> None:
        """Move a checkpoint into the output directory, and delete the checkpoints that it replaces.

        Args:
            staging_directory: The complete checkpoint, in `scratch` under its final name.
            total_limit: The number of checkpoints to retain. `None` and 0 retain all.
        """
        file_sizes = {name: (staging_directory / name).stat().st_size for name in list_files(staging_directory)}
        Manifest(file_sizes, is_overwrite_pending=self.overwrite).write(staging_directory)
        _flush_files(staging_directory)
        self._delete_superseded_checkpoints()
        if self.path / staging_directory.name in find_checkpoints(self.path):
            self._delete_checkpoint(self.path / staging_directory.name)
        staging_directory.rename(self._find_unused_path(staging_directory.name))
        if total_limit:
            for checkpoint in find_checkpoints(self.path)[:-total_limit]:
                self._delete_checkpoint(checkpoint)

    def publish_model(self) -> None:
        """Move the model from the staging directory of `model_swap` into the output directory.

        If a conflicting file has appeared during the run, move it into a subdirectory and raise `InputError`.
        """
        staging_directory = self.model_swap.staging_directory
        _flush_files(staging_directory)
        old_files = self._stat_model_files(list_files(staging_directory))
        has_user_readme = CARD_FILE in old_files and not is_generated_card(self.path / CARD_FILE)
        if has_user_readme:
            del old_files[CARD_FILE]
        conflicts = [name for name, version in old_files.items() if version != self._replaceable_files.get(name)]
        if conflicts:
            directory = staging_directory.rename(self._find_unused_path("model"))
            raise InputError(
                f"{self.path / conflicts[0]} was written during training, so the model was saved in {directory}."
            )
        if has_user_readme:
            self.published_files[CARD_FILE] = (staging_directory / CARD_FILE).read_bytes()
            (staging_directory / CARD_FILE).unlink()
            logger.info(f"Kept {self.path / CARD_FILE} instead of the generated model card.")
        self.published_files |= {name: self.path / name for name in self.model_swap.commit(list(old_files))}
        self._delete_superseded_checkpoints()
        self._mark_overwrite_complete()

    def _mark_overwrite_complete(self) -> None:
        for checkpoint in find_checkpoints(self.path):
            manifest = Manifest.read(checkpoint)
            if manifest.is_overwrite_pending:
                staged_manifest = replace(manifest, is_overwrite_pending=False).write(self.scratch_directory)
                staged_manifest.replace(checkpoint / MANIFEST_FILE)

    def _delete_superseded_checkpoints(self) -> None:
        for checkpoint in set(self._superseded_checkpoints).intersection(find_checkpoints(self.path)):
            self._delete_checkpoint(checkpoint)
        self._superseded_checkpoints = []

    def _delete_checkpoint(self, checkpoint: Path) -> None:
        """Delete only the files that a run wrote."""
        names = list_written_files(checkpoint)
        if names == list_files(checkpoint):
            # Rename first, so that a kill leaves no partial checkpoint.
            shutil.rmtree(checkpoint.rename(self.scratch_directory / "discarded"))
            return
        for name in names:
            (checkpoint / name).unlink()
        remove_empty_parents(checkpoint, names)

    def _find_unused_path(self, name: str) -> Path:
        candidates = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(1)))
        return next(self.path / candidate for candidate in candidates if not os.path.lexists(self.path / candidate))


def _is_superseded(checkpoint: Path, settings: dict[str, Any], is_resume_requested: bool) -> bool:
    """Return whether a run with `--overwrite_output_dir` replaces `checkpoint` instead of resuming it."""
    is_resumable = is_resume_requested or Manifest.read(checkpoint).is_overwrite_pending
    return not is_resumable or bool(find_changed_settings(checkpoint, settings))


def _flush_files(directory: Path) -> None:
    """Without this, a power failure can persist a later rename but not the contents."""
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("ab") as file:
            os.fsync(file.fileno())
