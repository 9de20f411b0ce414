"""Builds the config and the initial model for pretraining."""

from typing import Any

from torch import nn
from transformers import AutoConfig, PreTrainedConfig

from rce_hf.loading import get_saved_auto_class, load_config, load_model
from rce_hf.model.configuration_rce import RCEConfig
from rce_hf.model.modeling_rce import RCEBertForPreTraining
from rce_hf.model.rce_alphabet import CLS_ID, PAD_ID, SEP_ID, SPECIAL_TOKENS
from rce_hf.model.tokenization_rce import RCETokenizer
from rce_hf.pretraining.local_attention import initialize_local_attention
from rce_hf.pretraining.options import PretrainOptions
from rce_hf.training.initialization import check_overrides_match_checkpoint, load_initial_config
from rce_hf.training.options import TrainingConfig
from rce_hf.utils.errors import InputError

_MIN_POSITION_COUNT = 512
_BACKBONE_SIZE_FIELDS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")


def build_config(training_config: TrainingConfig[PretrainOptions]) -> tuple[RCEConfig, dict[str, Any]]:
    """Build the model's config. A backbone is added unless the `--init` checkpoint has one.

    Args:
        training_config: The resolved settings of the run.

    Returns:
        The config, and the keyword arguments for the tokenizer.
    """
    config, tokenizer_settings = load_initial_config(training_config)
    if config.backbone is not None:
        check_overrides_match_checkpoint(training_config, get_backbone_settings(config))
        return config, tokenizer_settings
    try:
        config.backbone = _build_backbone_config(training_config.options)
    except ValueError as error:
        raise InputError(str(error)) from error
    return config, tokenizer_settings


def get_backbone_settings(config: RCEConfig) -> dict[str, Any]:
    """Read the backbone's type and sizes from a config.

    Args:
        config: A config that has a backbone.

    Returns:
        The values under their names in `PretrainOptions`. A size that this backbone lacks is `None`.
    """
    sizes = {name: getattr(config.backbone, name, None) for name in _BACKBONE_SIZE_FIELDS}
    return sizes | {"backbone": config.backbone.model_type}


def _build_backbone_config(options: PretrainOptions) -> PreTrainedConfig:
    if options.hidden_size % options.num_attention_heads:
        raise InputError(
            f"--hidden_size {options.hidden_size} is not a multiple of "
            f"--num_attention_heads {options.num_attention_heads}."
        )
    sizes = {name: getattr(options, name) for name in _BACKBONE_SIZE_FIELDS}
    position_count = max(_MIN_POSITION_COUNT, options.max_length + 1)
    config = AutoConfig.for_model(options.backbone, **sizes, max_position_embeddings=position_count)
    optional_fields = {
        "vocab_size": len(SPECIAL_TOKENS),
        # DistilBERT's name for `intermediate_size`.
        "hidden_dim": options.intermediate_size,
        "pad_token_id": PAD_ID,
        "bos_token_id": CLS_ID,
        "cls_token_id": CLS_ID,
        "eos_token_id": SEP_ID,
        "sep_token_id": SEP_ID,
    }
    config.update({name: value for name, value in optional_fields.items() if getattr(config, name, None) is not None})
    return config


def build_model(
    config: RCEConfig, tokenizer: RCETokenizer, word_counts: list[int], options: PretrainOptions
) -> RCEBertForPreTraining:
    """Build the model, and load the weights of the `--init` checkpoint if there is one.

    Args:
        config: The config from `build_config`.
        tokenizer: Provides the dictionary. Its `model_max_length` is set to the model's limit.
        word_counts: The corpus count of each dictionary word, without the special tokens.
        options: The options of the run.

    Returns:
        The model, with `options.dropout` applied to its backbone.
    """
    model = RCEBertForPreTraining(config)
    if config.backbone.model_type == "bert" and options.local_start:
        initialize_local_attention(model.stock_model, model.projection.weight, model.projection.bias)
    if options.init is not None:
        _load_initial_weights(options.init, model)
    model.set_dictionary(tokenizer, [0] * len(SPECIAL_TOKENS) + word_counts)
    if options.max_length > model.max_words:
        raise InputError(f"--max_length {options.max_length} is more than the model's {model.max_words} positions.")
    tokenizer.model_max_length = model.max_words
    # Set on the modules, so that the saved config keeps the dropout rates that fine-tuning expects.
    for module in model.backbone.modules():
        if isinstance(module, nn.Dropout):
            module.p = options.dropout
    return model


def _load_initial_weights(checkpoint: str, model: RCEBertForPreTraining) -> None:
    """Load the checkpoint's embedding into `model`, and its backbone and heads if it has them."""
    has_heads = get_saved_auto_class(load_config(checkpoint)) in ("AutoModelForPreTraining", "AutoModelForMaskedLM")
    initial_model = load_model(checkpoint, "AutoModelForPreTraining" if has_heads else "AutoModel")
    has_same_head = initial_model.config.mlm_head == model.config.mlm_head
    skipped_prefixes = ("dictionary.",) if has_same_head else ("dictionary.", "mlm_head.")
    weights = {key: value for key, value in initial_model.state_dict().items() if not key.startswith(skipped_prefixes)}
    model.load_state_dict(weights, strict=False)
