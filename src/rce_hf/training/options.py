"""The options that all training commands share, and the merging of their defaults with the user's settings."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import langcodes
from transformers import PreTrainedConfig, TrainingArguments

from rce_hf.data.noise import NOISE_TYPES, TYPO_NOISE_TYPES, Noise
from rce_hf.model.configuration_rce import RCEConfig
from rce_hf.utils.errors import InputError
from rce_hf.utils.options import check_minimum, define_option
from rce_hf.utils.paths import expand_home

_ALIGNMENT_CONFIG_NAMES = ("alignment", "lexicon_size", "extra_word_count", "noisy_text_share")
# The settings in which a leading `~` is expanded.
_PATH_NAMES = ("init", "misspellings", "glyph_model", "resume_from_checkpoint", "accelerator_config", "fsdp_config")
_COMMON_DEFAULTS = {"per_device_eval_batch_size": 256, "save_total_limit": 1}


@dataclass
class RunOptions:
    """The keyword arguments of every training command, besides the fields of `RCEConfig` and `TrainingArguments`."""

    # Whether the command trains the head that `mlm_head` selects.
    trains_mlm_head: ClassVar[bool] = False

    overwrite_output_dir: bool = define_option(
        False, "start a new run, and replace the model and checkpoints in --output_dir"
    )
    weights: list[float] | None = define_option(
        None, "a sampling weight for each corpus; by default the corpora are concatenated"
    )
    encoding: str = define_option("utf-8", "the encoding of text files that have no byte-order mark")
    text_column: str = define_option("text", "the column that contains the text in datasets and tables")
    language: str | None = define_option(
        None, "a BCP 47 tag, for sentence splitting, Turkic casing, and the model card"
    )
    init: str | None = define_option(
        None, "a checkpoint to initialize from; it determines the architecture and the tokenizer's settings"
    )
    do_lower_case: bool = define_option(False, "convert all words to lower case")
    word_characters: str = define_option("", "punctuation to treat as letters, such as a glottal apostrophe")
    muon: bool = define_option(True, "train hidden weight matrices with Muon; otherwise all parameters use --optim")
    embedding_lr_factor: float = define_option(
        1.0, "the character networks' learning rate, relative to --learning_rate"
    )
    memory_lr_factor: float = define_option(1.0, "the n-gram memory's learning rate, relative to --learning_rate")
    noise: float | None = define_option(None, "the fraction of letters to corrupt in the training inputs")
    noise_kinds: list[str] | None = define_option(
        None, f"the noise types: any of {', '.join(NOISE_TYPES)}; by default {', '.join(TYPO_NOISE_TYPES)}"
    )
    misspellings: str | None = define_option(
        None, "a table of correct and misspelled words, for the noise type misspelling"
    )

    def __post_init__(self) -> None:
        if self.language is not None:
            self.language = _normalize_language_tag(self.language)

    def build_noise(self) -> Noise | None:
        """Build the corruption that is applied to the training inputs.

        Returns:
            The noise, or `None` if `noise` is `None` or 0.
        """
        if self.noise:
            return Noise(self.noise, self.noise_kinds, self.misspellings)
        if self.noise_kinds or self.misspellings:
            raise InputError("--noise_kinds and --misspellings need a rate, as in --noise 0.05.")
        return None

    def check_minimums(self, **minimums: float) -> None:
        """Raise `InputError` if an option is below its minimum.

        Args:
            **minimums: The smallest valid value of each option, by name.
        """
        for name, minimum in minimums.items():
            check_minimum(name, getattr(self, name), minimum)


def _normalize_language_tag(tag: str) -> str:
    """Return the canonical BCP 47 form, which has the shortest language code: `deu_at` becomes `de-AT`."""
    # A private-use tag is valid, but identifies no language.
    if not langcodes.tag_is_valid(tag) or tag.lower().startswith(("x-", "x_")):
        raise InputError(f"--language {tag!r} is not a BCP 47 language tag, such as de, fao or pt-BR.")
    return langcodes.standardize_tag(tag, macro=True)


def _get_field_names(dataclass_type: type) -> list[str]:
    return [field.name for field in dataclasses.fields(dataclass_type) if field.init]


ARGUMENT_NAMES = _get_field_names(TrainingArguments)
_INTERNAL_CONFIG_NAMES = {
    *_get_field_names(PreTrainedConfig),
    *_ALIGNMENT_CONFIG_NAMES,
    "backbone",
    "vocab_size",
    "pretraining",
}
# The fields of `RCEConfig` that are flags. Each configures either a head or the embedding.
CONFIG_NAMES = [
    name
    for name in _get_field_names(RCEConfig)
    if name not in _INTERNAL_CONFIG_NAMES and not name.endswith(("_version", "_id"))
]
HEAD_NAMES = ("mlm_head", "decoder_layers", "next_sentence")
EMBEDDING_NAMES = [name for name in CONFIG_NAMES if name not in HEAD_NAMES]

_OptionsT = TypeVar("_OptionsT", bound=RunOptions)


@dataclass
class TrainingConfig(Generic[_OptionsT]):
    """The resolved settings of a run, grouped by the class that receives them.

    Attributes:
        options: The command's own options.
        config: Keyword arguments for `RCEConfig`.
        arguments: Keyword arguments for `TrainingArguments`.
        overrides: The settings of all three groups that the user passed, without defaults.
    """

    options: _OptionsT
    config: dict[str, Any]
    arguments: dict[str, Any]
    overrides: dict[str, Any]


def get_preset(flag: str, name: str | None, presets: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """Look up the default settings of a preset or a size.

    Args:
        flag: The flag's name without dashes, for the error message.
        name: The flag's value.
        presets: The settings for each valid value.

    Returns:
        The settings for `name`, or an empty dictionary if `name` is `None`.
    """
    if name is None:
        return {}
    if name not in presets:
        raise InputError(f"--{flag} {name} is not one of {', '.join(presets)}.")
    return presets[name]


def merge_settings(
    options_class: type[_OptionsT], defaults: dict[str, Any], overrides: dict[str, Any]
) -> TrainingConfig[_OptionsT]:
    """Merge the user's settings over a command's defaults, and split the result into its groups.

    Args:
        options_class: The command's subclass of `RunOptions`.
        defaults: The command's defaults, for any of the groups.
        overrides: The settings that the user passed. An unknown name raises `TypeError`.

    Returns:
        The resolved settings of the run.
    """
    option_names = _get_field_names(options_class)
    unknown_names = sorted(set(overrides).difference(option_names, CONFIG_NAMES, ARGUMENT_NAMES))
    if unknown_names:
        raise TypeError(f"Unexpected options: {', '.join(unknown_names)}.")
    overrides = _expand_paths(overrides)
    defaults = _COMMON_DEFAULTS | defaults
    # These defaults would take precedence over the user's setting.
    if "num_train_epochs" in overrides:
        defaults.pop("max_steps", None)
    if "optim" in overrides:
        defaults["muon"] = False
    settings = defaults | overrides
    return TrainingConfig(
        options=options_class(**_select_settings(settings, option_names)),
        config=_select_settings(settings, CONFIG_NAMES),
        arguments=_select_settings(settings, ARGUMENT_NAMES),
        overrides=overrides,
    )


def _expand_paths(settings: dict[str, Any]) -> dict[str, Any]:
    path_names = [name for name in _PATH_NAMES if isinstance(settings.get(name), str | os.PathLike)]
    return settings | {name: expand_home(settings[name]) for name in path_names}


def _select_settings(settings: dict[str, Any], names: list[str]) -> dict[str, Any]:
    return {name: settings[name] for name in names if name in settings}
