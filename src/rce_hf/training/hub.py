"""Uploads a trained model to the Hub, without the other files in its output directory."""

from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from transformers import TrainingArguments

from rce_hf.model.rce_serialization import create_hub_repository, replace_legacy_hub_code
from rce_hf.training.model_files import HEADS_FILE, OPTIONAL_FILES
from rce_hf.utils.errors import InputError


def create_repository(args: TrainingArguments) -> str:
    """Create the Hub repository if it does not exist.

    Call this before training, so that a missing login or an unexpectedly public repository fails early.

    Args:
        args: Provides the `hub_*` arguments. Without `hub_model_id`, the name is that of the output directory.

    Returns:
        The repository's name, with its namespace.
    """
    name = args.hub_model_id or Path(args.output_dir).resolve().name
    try:
        return create_hub_repository(name, private=args.hub_private_repo, token=args.hub_token)
    except PermissionError as error:
        raise InputError(str(error)) from error


def upload_model(args: TrainingArguments, files: dict[str, Path | bytes]) -> None:
    """Commit a model's files, and delete the files of an earlier model that would be loaded with them.

    Args:
        args: Provides the `hub_*` arguments.
        files: The local path or the content of each file, by its name in the repository.
    """
    # The repository may have become public during training.
    repository = create_repository(args)
    api = HfApi(token=args.hub_token)
    stale_names = [
        name
        for name in api.list_repo_files(repository, revision=args.hub_revision)
        if name not in files and any(fnmatchcase(name, pattern) for pattern in (*OPTIONAL_FILES, HEADS_FILE))
    ]
    additions = [CommitOperationAdd(name, content) for name, content in files.items()]
    deletions = [CommitOperationDelete(name) for name in stale_names]
    api.create_commit(repository, [*additions, *deletions], commit_message="Upload model", revision=args.hub_revision)
    replace_legacy_hub_code(repository, token=args.hub_token, revision=args.hub_revision)
