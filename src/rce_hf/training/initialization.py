"""Builds a run's model config and tokenizer, from its options or from the `--init` checkpoint."""

from typing import Any

from rce_hf.loading import load_config, load_tokenizer
from rce_hf.model.configuration_rce import RCEConfig
from rce_hf.model.tokenization_rce import RCETokenizer
from rce_hf.training.casing import uses_turkic_casing
from rce_hf.training.options import EMBEDDING_NAMES, HEAD_NAMES, RunOptions, TrainingConfig
from rce_hf.utils.errors import InputError

_TOKENIZER_OPTION_NAMES = ("do_lower_case", "word_characters")


def load_initial_config(training_config: TrainingConfig[Any]) -> tuple[RCEConfig, dict[str, Any]]:
    """Load the config of the `--init` checkpoint, or create one if there is no checkpoint.

    Args:
        training_config: The resolved settings of the run.

    Returns:
        The model config, which has a backbone only if the checkpoint has one, and the `tokenizer_settings` for
        `build_tokenizer`.
    """
    options = training_config.options
    config_fields = training_config.config
    try:
        if options.init is None:
            tokenizer_settings = _get_tokenizer_settings(options, uses_turkic_casing(options.language))
            return RCEConfig(backbone=None, **config_fields), tokenizer_settings
        config = load_config(options.init)
        if config.alignment:
            raise InputError(
                f"--init {options.init} is an aligned model, which reads its source model's subwords. "
                "Fine-tune it instead."
            )
        tokenizer = load_tokenizer(options.init)
    except (OSError, ValueError) as error:
        raise InputError(str(error)) from error
    # The embedding was trained with the checkpoint's casing, so `--language` must not change it.
    tokenizer_settings = _get_tokenizer_settings(tokenizer, tokenizer.turkic_casing)
    embedding_settings = {name: getattr(config, name) for name in EMBEDDING_NAMES}
    check_overrides_match_checkpoint(training_config, tokenizer_settings | embedding_settings)
    config.update({name: config_fields[name] for name in HEAD_NAMES if name in config_fields})
    return config, tokenizer_settings


def _get_tokenizer_settings(source: RunOptions | RCETokenizer, turkic_casing: bool) -> dict[str, Any]:
    settings = {name: getattr(source, name) for name in _TOKENIZER_OPTION_NAMES}
    # These settings are recorded with the run. The default is omitted, so that a record without this key can resume.
    if turkic_casing:
        settings["turkic_casing"] = True
    return settings


def check_overrides_match_checkpoint(training_config: TrainingConfig[Any], checkpoint_settings: dict[str, Any]) -> None:
    """Raise `InputError` if the user passed a value that contradicts the `--init` checkpoint.

    Args:
        training_config: The resolved settings of the run.
        checkpoint_settings: The checkpoint's value of each setting that cannot change.
    """
    overrides = training_config.overrides
    for name in checkpoint_settings.keys() & overrides.keys():
        expected = checkpoint_settings[name]
        # The command line yields a list where the config stores a tuple.
        actual = tuple(overrides[name]) if isinstance(overrides[name], list) else overrides[name]
        if actual != expected:
            raise InputError(
                f"--init {training_config.options.init} has {name}={expected!r}, which cannot change. Omit --{name}."
            )


def build_tokenizer(config: RCEConfig, tokenizer_settings: dict[str, Any], words: list[str]) -> RCETokenizer:
    """Build a tokenizer that matches a model config.

    Args:
        config: Provides `width` and `hangul`.
        tokenizer_settings: The other keyword arguments of `RCETokenizer`, from `load_initial_config`.
        words: The dictionary. It may be empty if the tokenizer is only used to split text.

    Returns:
        The tokenizer.
    """
    try:
        return RCETokenizer(words, width=config.width, hangul=config.hangul, **tokenizer_settings)
    except ValueError as error:
        raise InputError(str(error)) from error
