"""Loads the source model, and builds the aligned model and tokenizer from it."""

import hashlib
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file

from rce_hf.loading import check_not_only_pickled_weights, load_model, load_model_and_missing_keys
from rce_hf.model.configuration_rce import AUTO_CLASSES, RCEConfig
from rce_hf.model.modeling_rce import RCEPreTrainedModel
from rce_hf.model.tokenization_rce_aligned import RCEAlignedTokenizer
from rce_hf.training.digests import digest_checkpoint
from rce_hf.training.model_files import MODULE_DIRECTORY_REGEX
from rce_hf.utils.errors import InputError
from rce_hf.utils.paths import expand_home

_MODULES_FILE = "modules.json"
_SENTENCE_TRANSFORMERS_FILES = (_MODULES_FILE, "sentence_bert_config.json", "config_sentence_transformers.json")
_COPIED_CONFIG_FIELDS = ("id2label", "label2id", "problem_type")
_COPIED_TOKENIZER_FIELDS = ("model_max_length", "padding_side", "truncation_side", "clean_up_tokenization_spaces")
_SPECIAL_TOKEN_ID_FIELDS = ("pad_token_id", "cls_token_id", "sep_token_id", "mask_token_id", "unk_token_id")


@dataclass
class SourceModel:
    """The pretrained encoder that is aligned.

    Attributes:
        location: Its directory or Hub repository.
        model: The model, with the head that it was saved with.
        tokenizer: Its tokenizer.
        auto_class: The name of the Auto class that loads `model`.
    """

    location: str
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    auto_class: str

    @property
    def name(self) -> str:
        """The name for the model card, without parent directories, which may be private."""
        path = Path(self.location)
        return path.resolve().name if path.exists() else self.location

    def compute_digest(self) -> str:
        """Hash the files and the loaded weights, which for an adapter include those of its base model.

        Returns:
            A hexadecimal SHA-256 digest.
        """
        digest = hashlib.sha256(digest_checkpoint(self.location).encode())
        for weight in self.model.state_dict().values():
            digest.update(weight.contiguous().numpy())
        return digest.hexdigest()


def load_source(location: str | os.PathLike[str]) -> SourceModel:
    """Load an encoder without unpickling any file or running its code.

    Args:
        location: A directory or a Hub repository.

    Returns:
        The model, with the head that it was saved with, and its tokenizer.
    """
    location = expand_home(location)
    try:
        config = AutoConfig.from_pretrained(location, trust_remote_code=False)
        _check_encoder(config, location)
        tokenizer = AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"{location} cannot be loaded: {error}") from error
    for auto_class in _list_auto_classes(config, location):
        model, missing_keys = load_model_and_missing_keys(location, auto_class)
        if not missing_keys:
            break
    if missing_keys:
        raise InputError(f"{location} lacks {len(missing_keys)} of its weights, such as {missing_keys[0]}.")
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{location} has no tokenizer that returns character offsets. align needs a fast tokenizer.")
    return SourceModel(location, model, tokenizer, auto_class)


def _check_encoder(config: PreTrainedConfig, location: str) -> None:
    if isinstance(config, RCEConfig):
        raise InputError(f"{location} is already an RCE model. Pass a model with a subword embedding table.")
    is_encoder = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if not is_encoder or config.is_encoder_decoder or getattr(config, "is_decoder", False):
        raise InputError(f"{location} is a {config.model_type} model. Only text encoders like BERT can be aligned.")


def _list_auto_classes(config: PreTrainedConfig, location: str) -> list[str]:
    """Return the names of the Auto classes that may load the saved head, in order of preference."""
    architecture = config.architectures[0] if config.architectures else "Model"
    if architecture.endswith("MaskedLM"):
        # BERT's checkpoints also contain a next-sentence head, although `architectures` does not name it.
        pretraining_class = modeling_auto.MODEL_FOR_PRETRAINING_MAPPING_NAMES.get(config.model_type, "")
        if pretraining_class.endswith("PreTraining"):
            return ["AutoModelForPreTraining", "AutoModelForMaskedLM"]
        return ["AutoModelForMaskedLM"]
    matches = [name for name in AUTO_CLASSES if architecture.endswith(name.removeprefix("AutoModel") or "Model")]
    if not matches:
        raise InputError(f"{location} has the head {architecture}, which an aligned model does not support.")
    return matches


def build_aligned_tokenizer(source: SourceModel, config: RCEConfig, **speller_settings: Any) -> RCEAlignedTokenizer:
    """Build a tokenizer that returns the outputs of the source's tokenizer, and `char_ids`.

    Args:
        source: Provides the backend, the special tokens and the settings.
        config: Provides `width` and `hangul`.
        **speller_settings: `look_alikes`, `native` or `spells_all` for `RCEAlignedTokenizer`.

    Returns:
        The tokenizer of the aligned model.
    """
    source_tokenizer = source.tokenizer
    return RCEAlignedTokenizer(
        tokenizer_object=source_tokenizer.backend_tokenizer,
        width=config.width,
        hangul=config.hangul,
        model_input_names=[*source_tokenizer.model_input_names, "char_ids"],
        add_prefix_space=getattr(source_tokenizer, "add_prefix_space", False),
        extra_special_tokens=list(source_tokenizer.extra_special_tokens),
        **{name: getattr(source_tokenizer, name) for name in _COPIED_TOKENIZER_FIELDS},
        **source_tokenizer.special_tokens_map,
        **speller_settings,
    )


def build_aligned_model(source: SourceModel, config: RCEConfig, init: str | None) -> RCEPreTrainedModel:
    """Build a model with the source's weights as its frozen backbone.

    Args:
        source: The model to align.
        config: The config of the embedding. The source's config, labels and special token ids are added in place.
        init: An aligned checkpoint to initialize the other parameters from, or `None` for random values.

    Returns:
        The model, with the source's head.
    """
    config.backbone = AutoConfig.for_model(**source.model.config.to_dict() | {"_name_or_path": ""})
    config.update({name: getattr(source.model.config, name) for name in _COPIED_CONFIG_FIELDS})
    config.update({name: getattr(source.tokenizer, name) for name in _SPECIAL_TOKEN_ID_FIELDS})
    config.vocab_size = config.backbone.vocab_size
    model = getattr(transformers, source.auto_class).from_config(config)
    model.stock_model.load_state_dict(source.model.state_dict())
    if init is not None:
        trained_names = {name for name, _ in model.named_parameters() if not name.startswith("backbone.")}
        init_weights = {name: weight for name, weight in load_model(init).named_parameters() if name in trained_names}
        if any(weight.shape != model.get_parameter(name).shape for name, weight in init_weights.items()):
            raise InputError(f"--init {init} was aligned to a source with a different embedding size.")
        model.load_state_dict(init_weights, strict=False)
    model.requires_grad_(True)
    model.backbone.requires_grad_(False)
    return model


def find_sentence_transformers_files(source: SourceModel) -> dict[str, Path]:
    """Find the files that make the source a sentence-transformers model, and download them if necessary.

    Args:
        source: The model to align.

    Returns:
        The local path of each file, by its path relative to the model's directory. Empty for any other model.
    """
    modules_path = cached_file(source.location, _MODULES_FILE, _raise_exceptions_for_missing_entries=False)
    if modules_path is None:
        return {}
    directories = [module["path"] for module in json.loads(Path(modules_path).read_text(encoding="utf-8"))]
    encoder_directory, *module_directories = directories
    if encoder_directory or not all(map(MODULE_DIRECTORY_REGEX.fullmatch, module_directories)):
        raise InputError(f"{source.location} has sentence-transformers modules at unsupported paths: {directories}.")
    patterns = list(_SENTENCE_TRANSFORMERS_FILES)
    for directory in module_directories:
        patterns += [f"{directory}/*.json", f"{directory}/*.safetensors"]
    root = Path(source.location)
    if not root.is_dir():
        # Pickled weights are downloaded only so that the check below can report them.
        pickle_patterns = [f"{directory}/pytorch_model.bin" for directory in module_directories]
        root = Path(snapshot_download(source.location, allow_patterns=patterns + pickle_patterns))
    for directory in module_directories:
        check_not_only_pickled_weights(root / directory)
    return {path.relative_to(root).as_posix(): path for pattern in patterns for path in root.glob(pattern)}


def copy_files(files: dict[str, Path], output_directory: Path) -> None:
    """Copy files into a directory.

    Args:
        files: The result of `find_sentence_transformers_files`.
        output_directory: The directory that the keys of `files` are relative to.
    """
    for relative_path, source_path in files.items():
        output_path = output_directory / relative_path
        output_path.parent.mkdir(exist_ok=True)
        shutil.copyfile(source_path, output_path)
