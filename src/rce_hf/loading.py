"""Loads a checkpoint that a user has named, and raises `InputError` if it is invalid."""

import json
import math
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from rce_hf.model.configuration_rce import AUTO_CLASSES, RCEConfig
from rce_hf.model.rce_serialization import check_no_pickled_weights
from rce_hf.utils.errors import InputError
from rce_hf.utils.paths import expand_home

# RoBERTa-style models reserve two rows of their position embeddings.
_RESERVED_POSITION_COUNT = 2


def load_config(checkpoint: str | os.PathLike[str]) -> RCEConfig:
    """Load the config of an RCE model.

    Args:
        checkpoint: A directory or a Hub repository.

    Returns:
        The config.
    """
    try:
        fields, _ = RCEConfig.get_config_dict(expand_home(checkpoint))
        if fields.get("model_type") == RCEConfig.model_type:
            return RCEConfig.from_dict(fields)
    except (OSError, ValueError) as error:
        raise InputError(f"{checkpoint} cannot be loaded: {error}") from error
    raise InputError(f"{checkpoint} is not a checkpoint of rce_hf.")


def get_saved_auto_class(config: RCEConfig) -> str:
    """Get the Auto class that loads a checkpoint with its saved head.

    Args:
        config: The checkpoint's config.

    Returns:
        The name of the class in transformers.
    """
    architectures = config.architectures or ()
    return next((name for name, class_name in AUTO_CLASSES.items() if class_name in architectures), "AutoModel")


def load_model(
    checkpoint: str | os.PathLike[str], auto_class: str = "AutoModel", require_head: bool = False, **overrides: Any
) -> PreTrainedModel:
    """Load a model in float32, without unpickling or remote code. Only a head may be initialized randomly.

    Args:
        checkpoint: A directory or a Hub repository.
        auto_class: The name of the Auto class in transformers.
        require_head: Whether the weights of the head are required too.
        **overrides: Passed to `from_pretrained`.

    Returns:
        The model.
    """
    model, missing_keys = load_model_and_missing_keys(checkpoint, auto_class, **overrides)
    if not require_head and model.base_model is not model:
        prefix = f"{model.base_model_prefix}."
        missing_keys = [key for key in missing_keys if key.startswith(prefix) and ".pooler." not in key]
    # An RCE model's `from_pretrained` has already checked all weights except those of the head.
    if missing_keys and (require_head or model.config.model_type != RCEConfig.model_type):
        raise InputError(
            f"{checkpoint} lacks {len(missing_keys)} weights that {auto_class} needs, such as {missing_keys[0]}."
        )
    return model


def load_model_and_missing_keys(
    checkpoint: str | os.PathLike[str], auto_class: str, **overrides: Any
) -> tuple[PreTrainedModel, list[str]]:
    """Load a model as `load_model` does, but return the missing keys. The loading report of transformers is not logged.

    Args:
        checkpoint: A directory or a Hub repository.
        auto_class: The name of the Auto class in transformers.
        **overrides: Passed to `from_pretrained`.

    Returns:
        The model, and the sorted keys of the weights that are missing or have another shape.
    """
    checkpoint = expand_home(checkpoint)
    model_class = getattr(transformers, auto_class)
    options = {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True, **overrides}
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        check_no_pickled_weights(checkpoint)
        model, loading_info = model_class.from_pretrained(checkpoint, dtype=torch.float32, **options)
    except (OSError, ValueError, SafetensorError) as error:
        check_not_only_pickled_weights(Path(checkpoint))
        raise InputError(f"{checkpoint} cannot be loaded: {error}") from error
    finally:
        logging.set_verbosity(verbosity)
    missing_keys = [*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])]
    # Many sentence encoders are saved without the pooler, which they do not use.
    return model, sorted(key for key in missing_keys if not key.startswith("pooler."))


def load_tokenizer(checkpoint: str | os.PathLike[str]) -> PreTrainedTokenizerBase:
    """Load the tokenizer of any model, without remote code.

    Args:
        checkpoint: A directory or a Hub repository.

    Returns:
        A tokenizer that pads on the right, and whose `model_max_length` fits the model's position embeddings.
    """
    checkpoint = expand_home(checkpoint)
    try:
        config = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{checkpoint} cannot be loaded: {error}") from error
    # If the tokenizer's files are missing, transformers builds a default one that has only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) < getattr(config, "vocab_size", math.inf):
        raise InputError(f"{checkpoint} has no tokenizer. Save it beside the model.")
    position_count = getattr(config, "max_position_embeddings", None) or math.inf
    if tokenizer.model_max_length > position_count:
        tokenizer.model_max_length = position_count - _RESERVED_POSITION_COUNT
    tokenizer.padding_side = "right"
    return tokenizer


def check_file_integrity(path: Path) -> None:
    """Raise `InputError` if a safetensors or JSON file is truncated or corrupt, as after an interrupted copy.

    Args:
        path: The file to check. Other file types are ignored.
    """
    try:
        if path.suffix == ".safetensors":
            safe_open(path, "pt")
        elif path.suffix == ".json":
            json.loads(path.read_bytes())
    except (SafetensorError, ValueError) as error:
        raise InputError(f"{path} is truncated or corrupt. Copy it again, or delete its directory.") from error


def check_not_only_pickled_weights(directory: Path) -> None:
    """Raise `InputError` if a directory has pickled weights and no safetensors file.

    Args:
        directory: The directory of a model or of a sentence-transformers module.
    """
    if any(directory.glob("pytorch_model*.bin")) and not any(directory.glob("*.safetensors")):
        raise InputError(
            f"{directory} has only pickled weights, which are never loaded. If you trust it, load it yourself and save "
            "it again with save_pretrained."
        )
