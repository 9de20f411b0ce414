"""Safe loading, saving and uploading of configs, models and tokenizers.

Loading refuses pickled weights. Saving writes the code files that `trust_remote_code=True` runs, and replaces those
of release 0.2.0 and earlier ("legacy" code). Uploads are private by default.
"""

import hashlib
import inspect
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi
from transformers import utils

# transformers finds the files of remote code by searching its text for relative imports, and caches only those. This
# notation makes it cache all files, so that a config or a tokenizer that runs as remote code can save all of them.
_CODE_MANIFEST = """
from .configuration_rce import *
from .modeling_rce import *
from .rce_alphabet import *
from .rce_compaction import *
from .rce_cpu_backend import *
from .rce_embedding import *
from .rce_input_strategies import *
from .rce_layers import *
from .rce_mlm_heads import *
from .rce_model_card import *
from .rce_serialization import *
from .rce_spelling_correction import *
from .rce_unicode_tables import *
from .rce_word_encoding import *
from .tokenization_rce import *
from .tokenization_rce_aligned import *
"""
CODE_FILES = [f"{module}.py" for module in re.findall(r"\.(\w+)", _CODE_MANIFEST)]
_CODE_DIRECTORY = Path(__file__).parent

# Loading applies these files if they exist, even if an earlier tokenizer or model left them.
OPTIONAL_TOKENIZER_FILES = (
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
SHARD_INDEX_FILE = "model.safetensors.index.json"
OPTIONAL_MODEL_FILES = (
    SHARD_INDEX_FILE,
    "model-?????-of-?????.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "pytorch_model-?????-of-?????.bin",
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
)

_AUTO_MAP_FILES = ("config.json", "tokenizer_config.json")
# For each module that a legacy `auto_map` names, the module that has its classes.
_RENAMED_MODULES = {
    "config": "configuration_rce",
    "modeling": "modeling_rce",
    "tokenizer": "tokenization_rce",
    "aligned_tokenizer": "tokenization_rce_aligned",
}
_LEGACY_CODE_FILES = """
aligned_tokenizer.py alphabet.py base.py card.py char_cnn.py char_transformer.py code_files.py compaction.py config.py
corrector.py edit_costs.py embedding.py encoding.py kept_result.py layers.py left_padding.py lexicon.py masked_words.py
memory.py modeling.py noise_level.py packing.py pickles.py plain_encoding.py pretraining_heads.py products.py
rce_homoglyphs.py rce_replacement_listing.py rce_segment_filter.py replacement.py spelling_tokenizer.py tokenizer.py
unicode14.py words.py
""".split()  # noqa: SIM905
# The SHA-256 prefix of every version of those files. Names such as config.py are common, so a file is deleted only
# if its content is listed here.
_LEGACY_CODE_DIGESTS = """
9d438b16 b25464bd ddbdc9dc 6720e9f9 ab57af64 46602ff9 9406b14a 11d5cc7d 9a5899df 58e2821c 62875d83 6383cbe9 e2648de0
27f0c600 9f8d0796 798e2ed5 f1c99a83 b1a1fb47 60e4b5f8 ad9bf2cf 1e3e155f 624be56f 79c6657a b35ece62 a77faf88 aebff3d5
1fe79b0e e17d7cae 4ed87679 7985c7d2 2e3df312 b95d20c0 dd28d7e8 5d47281b 3847ed4b 54e28b1b 6ee73241 ed6faf3a 45af4d1a
568bb30c 8615764e 7576397b b39b3a7b cb4f5964 e39a4c37 bc988a23 f81977cb e2cd54d0 8c1779e8 a4b79cb7 d6398bcb 54bd11c3
d544548f 6d67539a 41ce495b f56124fa c9fd5369 385cf840 82479dcb af58884f 6e1917c6 21fade51 8319a1de 20bb48de 34b5a2ce
7e1e2f8f 6ae71a6c 08d00d01 15c56d79 a8b43d93 c83c2453 1783ed4c 39a7dd97 34a263c9 a68b1ab9 1717d09b d182c690 cd3055a4
64f51b32 da31f099 0787dc0a 55e85583 0f2c206e ef17ea77 cccd2f6b 1c844c3e e58bb842 485f3f6c 99dd7acf bfbbb14a 3ec5fb87
62b74eeb 27291572 1cc93179 4da59448 dd72f64f 16144e70 97d912cf ae7586ac d40e974a 9d5897ad 1792d375 46630a28 ec97e373
dee5a5b7 d695ac89 96df370a 208fecf3 da195c5b eea64bfe 5a290bc0 42423529 e0382355 5e587de7 f5ba9873 2fc8cb5a d3248997
9e2a5a6f 44e7ecdc 01b58d98 4f30fd48 91ceeabc 71810f0e 7a522962 1d28c23b f40d1ddf a360a76c 6216d338 4f80a1c3 096f69df
4578ff44 d74c8a6e fb6384c8 02d30249 37c761d3 fa79fdcb 9d45cba9 798a1a93 869b5b09 643e3d66 c5c39efb 66780a89 d7b231c0
47f11df0 4d7d8f14 779b8264 99684e91 2ca2631c 817ceea5 0af1fe94 0eeeacb0 998f3a2f c37dc37e d6218fc2 2fba8dae
""".split()  # noqa: SIM905
_DIGEST_LENGTH = 8

_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")


class RCESerializationMixin:
    """Saves the code files, and makes uploads private unless the caller passes `private=False`.

    It must precede the transformers base class of a config, a model or a tokenizer.
    """

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        """Save as the base class does, with the code files.

        Args:
            save_directory: The directory to write. Legacy code in it is replaced.
            *args: Passed to the base class.
            **kwargs: Passed to the base class.

        Returns:
            The result of the base class.
        """
        save = super().save_pretrained  # type: ignore[misc]
        arguments = inspect.signature(save).bind(save_directory, *args, **kwargs).arguments
        if arguments.get("push_to_hub"):
            repo_id = kwargs.setdefault("repo_id", Path(save_directory).resolve().name)
            create_hub_repository(repo_id, private=kwargs.get("private"), token=kwargs.get("token"))
        result = save(save_directory, *args, **kwargs)
        self._save_code(Path(save_directory))
        return result

    def push_to_hub(self, repo_id: str, *args: Any, **kwargs: Any) -> CommitInfo:
        """Upload as the base class does, to a private repository unless `private=False`.

        Args:
            repo_id: The repository's name. Legacy code in it is replaced.
            *args: Passed to the base class.
            **kwargs: Passed to the base class.

        Returns:
            The commit of the upload.
        """
        create_hub_repository(repo_id, private=kwargs.get("private"), token=kwargs.get("token"))
        return super().push_to_hub(repo_id, *args, **kwargs)  # type: ignore[misc]

    def _upload_modified_files(
        self, working_dir: str | os.PathLike[str], repo_id: str, *args: Any, **kwargs: Any
    ) -> CommitInfo:
        # `save_pretrained(push_to_hub=True)` uploads before it returns.
        self._save_code(Path(working_dir))
        commit = super()._upload_modified_files(working_dir, repo_id, *args, **kwargs)  # type: ignore[misc]
        replace_legacy_hub_code(
            repo_id,
            token=kwargs.get("token"),
            revision=commit.pr_revision or kwargs.get("revision"),
            # An upload that changes no file opens no pull request.
            create_pr=bool(kwargs.get("create_pr")) and not commit.pr_revision,
        )
        return commit

    def _save_code(self, directory: Path) -> None:
        # A model leaves this to its config, which transformers saves on the main process only, and not for an adapter.
        if directory.is_dir() and not isinstance(self, torch.nn.Module):
            _write_code_files(directory)


def _write_code_files(directory: Path) -> None:
    """Write the code files, point each `auto_map` at them, and then delete the legacy code."""
    for name in CODE_FILES:
        shutil.copyfile(_CODE_DIRECTORY / name, directory / name)
    for name in _AUTO_MAP_FILES:
        if (directory / name).is_file():
            _update_auto_map(directory / name)
    for name in find_legacy_code_files(directory):
        (directory / name).unlink(missing_ok=True)


def _update_auto_map(path: Path) -> None:
    """Rename the legacy modules in the config file `path`, and change nothing else."""
    original = path.read_bytes()
    updated = original
    for legacy_module, module in _RENAMED_MODULES.items():
        updated = updated.replace(f'"{legacy_module}.RCE'.encode(), f'"{module}.RCE'.encode())
    if updated == original:
        return
    # The replacement is atomic, because several processes may save a tokenizer into one directory.
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    temporary_path.write_bytes(updated)
    # transformers uploads each file with a new modification time, and this one belongs to another object.
    shutil.copystat(path, temporary_path)
    temporary_path.replace(path)


def find_legacy_code_files(directory: Path) -> list[str]:
    """Find the unedited code files that release 0.2.0 or an earlier one saved.

    Args:
        directory: The directory to search.

    Returns:
        The file names.
    """
    return [name for name in _LEGACY_CODE_FILES if _compute_code_digest(directory / name) in _LEGACY_CODE_DIGESTS]


def _compute_code_digest(path: Path) -> str | None:
    """The SHA-256 prefix of a code file, or None if it cannot be read."""
    try:
        # Git converts line endings on Windows.
        content = path.read_bytes().replace(b"\r\n", b"\n")
    except OSError:
        return None
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


def find_conflicting_code_files(directory: Path) -> list[str]:
    """Find the files that have the name of a code file, but that no save wrote.

    Args:
        directory: The directory to search.

    Returns:
        The file names.
    """
    contents = {name: (directory / name).read_bytes() for name in CODE_FILES if (directory / name).is_file()}
    saved_manifest = contents.get(Path(__file__).name, b"")

    def is_saved(name: str) -> bool:
        # A killed save leaves a prefix of the file.
        if (_CODE_DIRECTORY / name).read_bytes().startswith(contents[name]):
            return True
        # Another release's file is in that release's manifest. Without the rce_ prefix, it also defines an RCE class.
        is_listed = f"from .{Path(name).stem} import".encode() in saved_manifest
        return is_listed and (name.startswith("rce_") or b"class RCE" in contents[name])

    return [name for name in contents if not is_saved(name)]


def check_no_conflicting_code_files(directory: str | os.PathLike[str]) -> None:
    """Raise `FileExistsError` if saving would overwrite a user's file that has the name of a code file.

    Args:
        directory: The directory to save into.
    """
    if names := find_conflicting_code_files(Path(directory)):
        raise FileExistsError(f"Saving would overwrite {Path(directory, names[0])}. Save into another directory.")


def match_files(directory: Path, patterns: Iterable[str]) -> list[str]:
    """Find the files that match any of several patterns.

    Args:
        directory: The directory to search.
        patterns: Glob patterns, relative to `directory`.

    Returns:
        The sorted relative paths.
    """
    return sorted({path.relative_to(directory).as_posix() for pattern in patterns for path in directory.glob(pattern)})


def read_model_type(directory: Path) -> str | None:
    """Read the `model_type` of a saved model.

    Args:
        directory: The directory that may contain a `config.json`.

    Returns:
        The model type, or None if that file is missing or is not a model's config.
    """
    try:
        return json.loads((directory / "config.json").read_bytes())["model_type"]
    except (OSError, ValueError, LookupError, TypeError):
        return None


@contextmanager
def remove_stale_files(directory: Path, patterns: Iterable[str]) -> Iterator[None]:
    """Remove files before the `with` block saves, and restore them if it raises.

    Args:
        directory: The directory that the block saves into.
        patterns: Glob patterns of the files to remove.
    """
    names = match_files(directory, patterns)
    if not names:
        yield
        return
    with tempfile.TemporaryDirectory(prefix=".replaced-", dir=directory) as backup_directory:
        backups = {}
        try:
            for index, name in enumerate(names):
                backups[name] = (directory / name).rename(Path(backup_directory, str(index)))
            yield
        except BaseException:
            for name, backup in backups.items():
                backup.replace(directory / name)
            raise


@contextmanager
def replace_saved_model(directory: Path) -> Iterator[None]:
    """Remove the files of an existing model that would be loaded with the one that the `with` block saves.

    Args:
        directory: The directory that the block saves into.
    """
    # An adapter or a pooling module beside an RCE model may belong to the model that is saved again.
    is_other_architecture = read_model_type(directory) not in (None, "rce")
    with remove_stale_files(directory, OPTIONAL_MODEL_FILES if is_other_architecture else [SHARD_INDEX_FILE]):
        yield
    if (directory / SHARD_INDEX_FILE).exists():
        # Loading prefers a single file to shards.
        (directory / "model.safetensors").unlink(missing_ok=True)


def create_hub_repository(repo_id: str, *, private: bool | None, token: str | bool | None) -> str:
    """Create a Hub repository unless it exists.

    Args:
        repo_id: The repository's name.
        private: Unless this is False, a new repository is private and a public one raises `PermissionError`.
        token: The Hub access token.

    Returns:
        The repository's name, with its namespace.
    """
    api = HfApi(token=token)
    repo_id = api.create_repo(repo_id, private=private is not False, exist_ok=True).repo_id
    if private is not False and not api.model_info(repo_id).private:
        raise PermissionError(
            f"The repository {repo_id} is public, and a vocabulary contains words of its training corpus. To upload "
            "there, pass private=False (to a training command: --hub_private_repo false)."
        )
    return repo_id


def replace_legacy_hub_code(
    repo_id: str, *, token: str | bool | None, revision: str | None, create_pr: bool = False
) -> None:
    """If a Hub repository contains legacy code, replace it in one commit, as saving does in a directory.

    Args:
        repo_id: The repository's name, with its namespace.
        token: The Hub access token.
        revision: The branch or pull request to update. None is the default branch.
        create_pr: Whether to open a pull request for the commit.
    """
    api = HfApi(token=token)
    repository_files = set(api.list_repo_files(repo_id, revision=revision))
    if repository_files.isdisjoint(_LEGACY_CODE_FILES):
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        for name in repository_files.intersection([*_LEGACY_CODE_FILES, *_AUTO_MAP_FILES]):
            api.hf_hub_download(repo_id, name, revision=revision, local_dir=directory)
        deletions = [CommitOperationDelete(name) for name in find_legacy_code_files(directory)]
        if not deletions:
            return
        _write_code_files(directory)
        names = match_files(directory, [*CODE_FILES, *_AUTO_MAP_FILES])
        additions = [CommitOperationAdd(name, directory / name) for name in names]
        api.create_commit(
            repo_id,
            [*additions, *deletions],
            commit_message="Replace the code of an earlier rce_hf release",
            revision=revision,
            create_pr=create_pr,
        )


def check_no_pickled_weights(checkpoint: str | os.PathLike[str] | None, **options: Any) -> None:
    """Raise `OSError` if a config, a shard index or a PEFT adapter names weights that are not in safetensors format.

    Args:
        checkpoint: A directory or a Hub repository. None and a file are not checked.
        **options: The keyword arguments of `from_pretrained`.
    """
    if checkpoint is None or Path(checkpoint).is_file():
        return
    base_model_name = _check_weight_files(checkpoint, options)
    # For an adapter, the Auto classes pass its base model as `checkpoint`, and its own name in `adapter_kwargs`.
    adapter_options = options.get("adapter_kwargs") or {}
    if adapter_name := adapter_options.get("_adapter_model_path"):
        _check_weight_files(adapter_name, adapter_options)
    elif base_model_name and not Path(checkpoint, utils.CONFIG_NAME).exists():
        _check_weight_files(base_model_name, options)


def _check_weight_files(checkpoint: str | os.PathLike[str], options: dict[str, Any]) -> str | None:
    """Check one checkpoint, and return the name of its base model if it is an adapter."""
    find_file = partial(
        utils.cached_file,
        checkpoint,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **{name: options[name] for name in _HUB_OPTIONS if name in options},
    )
    index_file = Path(utils.SAFE_WEIGHTS_INDEX_NAME)
    if options.get("variant") is not None:
        index_file = index_file.with_suffix(f".{options['variant']}.json")
    weights_name = _read_optional_json(find_file(utils.CONFIG_NAME)).get("transformers_weights") or str(index_file)
    if weights_name.endswith(".json"):
        weight_files = list(_read_optional_json(find_file(weights_name)).get("weight_map", {}).values())
    else:
        weight_files = [weights_name]
    adapter_config_path = find_file(utils.ADAPTER_CONFIG_NAME) if utils.is_peft_available() else None
    if adapter_config_path and not find_file(utils.ADAPTER_SAFE_WEIGHTS_NAME):
        weight_files.append(utils.ADAPTER_WEIGHTS_NAME)
    if pickled_files := [name for name in weight_files if not name.endswith(".safetensors")]:
        raise OSError(f"{checkpoint} stores weights in {pickled_files[0]}, which is not a safetensors file.")
    return _read_optional_json(adapter_config_path).get("base_model_name_or_path")


def _read_optional_json(path: str | None) -> dict[str, Any]:
    return json.loads(Path(path).read_bytes()) if path else {}
