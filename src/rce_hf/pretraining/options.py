"""The options of `pretrain`: their defaults for each size and preset, and when a flag has no effect."""

from dataclasses import dataclass
from typing import Any

from rce_hf.data.collator import check_masking
from rce_hf.model.modeling_rce import CAUSAL_BACKBONES
from rce_hf.training.flags import DECODER_RULE, MISSPELLINGS_RULE, REFUSE_OR_REPORT_DEFAULT, REPORT, Rule
from rce_hf.training.options import RunOptions, TrainingConfig, get_preset, merge_settings
from rce_hf.utils.errors import InputError
from rce_hf.utils.options import define_option

# The default regularization rates grow linearly from 0 to their maximums between these epoch counts.
_REGULARIZATION_START_EPOCHS = 5
_REGULARIZATION_END_EPOCHS = 25
_MAX_REGULARIZATION_RATES = {"noise": 0.08, "word_dropout": 0.16}


@dataclass
class PretrainOptions(RunOptions):
    """The keyword arguments of `pretrain`, besides the fields of `RCEConfig` and `TrainingArguments`."""

    trains_mlm_head = True

    size: str = define_option("small", "tiny, small (the default) or base: the model size and its hyperparameters")
    preset: str | None = define_option(None, "paper: the architecture, objective and hyperparameters as published")
    dictionary_size: int = define_option(
        20_000, "the number of frequent words that fill-mask can predict; training uses every word"
    )
    max_length: int = define_option(128, "the maximum length of a training example; longer sentences are split")

    backbone: str = define_option("bert", "the backbone's model type in transformers")
    hidden_size: int = define_option(256, "the backbone's hidden size")
    num_hidden_layers: int = define_option(4, "the backbone's number of layers")
    num_attention_heads: int = define_option(4, "the backbone's number of attention heads")
    intermediate_size: int = define_option(512, "the size of the backbone's feed-forward layers")
    count_start: bool = define_option(True, "initialize the n-gram memory from the corpus's co-occurrence counts")
    local_start: bool = define_option(True, "initialize a BERT's heads to attend to adjacent words")
    dropout: float = define_option(
        0.0, "the backbone's dropout in pretraining; the saved config keeps its default rates"
    )

    one_way_share: float = define_option(
        0.7, "the fraction of steps that use causal prediction (of the next or previous word), before masking starts"
    )
    word_dropout: float | None = define_option(
        None, "the fraction of input words to mask in causal prediction; the default grows with the number of epochs"
    )
    mlm_probability: float = define_option(0.3, "the fraction of words to predict in masked language modeling")
    mask_replace_prob: float = define_option(0.8, "the fraction of predicted words that are replaced with [MASK]")
    random_replace_prob: float = define_option(
        0.1, "the fraction of predicted words that are replaced with a random word"
    )
    word_budget: int = define_option(
        6_000_000, "the number of words to train on, unless --max_steps or --num_train_epochs is set"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_minimums(max_length=5, dictionary_size=0, word_budget=1, dropout=0)
        for name in ("one_way_share", "word_dropout"):
            value = getattr(self, name)
            if value is not None and not 0 <= value <= 1:
                raise InputError(f"--{name} {value} is not between 0 and 1.")
        check_masking(self.mlm_probability, self.mask_replace_prob, self.random_replace_prob)

    def set_default_regularization(self, epoch_count: float) -> None:
        """Set `noise` and `word_dropout` where they are `None`, to limit overfitting over many epochs.

        Args:
            epoch_count: The number of times that the run reads the corpus.
        """
        ramp_length = _REGULARIZATION_END_EPOCHS - _REGULARIZATION_START_EPOCHS
        strength = min(max(epoch_count - _REGULARIZATION_START_EPOCHS, 0) / ramp_length, 1)
        for name, max_rate in _MAX_REGULARIZATION_RATES.items():
            if getattr(self, name) is None:
                setattr(self, name, round(max_rate * strength, 3))


_COMMON_DEFAULTS: dict[str, Any] = {
    "lr_scheduler_type": "linear",
    "warmup_steps": 0.03,
    "weight_decay": 0.1,
    "adam_beta2": 0.98,
    "memory_lr_factor": 2.0,
}
SIZES: dict[str, dict[str, Any]] = {
    "tiny": {
        "hidden_size": 128,
        "intermediate_size": 384,
        "learning_rate": 3e-3,
        "memory_lr_factor": 1.0,
        "per_device_train_batch_size": 32,
        "word_budget": 3_000_000,
    },
    "small": {"learning_rate": 1.5e-3, "per_device_train_batch_size": 32},
    "base": {
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "embedding_size": 256,
        "char_hidden_size": 256,
        "char_heads": 4,
        "char_intermediate_size": 512,
        "memory_rows": 100_000,
        "dictionary_size": 50_000,
        "max_length": 256,
        "dropout": 0.1,
        "one_way_share": 0.5,
        "learning_rate": 3e-4,
        "per_device_train_batch_size": 128,
        "word_budget": 1_000_000_000,
    },
}
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {
        "hidden_size": 128,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "intermediate_size": 128,
        "local_start": False,
        "count_start": False,
        "dropout": 0.1,
        "embedding_size": 128,
        "char_hidden_size": 128,
        "char_layers": 2,
        "char_heads": 4,
        "char_intermediate_size": 128,
        "char_dropout": 0.1,
        "char_letter_positions": False,
        "use_memory": False,
        "mlm_head": "characters",
        "decoder_layers": 2,
        "one_way_share": 0.0,
        "noise": 0.0,
        "mlm_probability": 0.15,
        "mask_replace_prob": 1.0,
        "random_replace_prob": 0.0,
        "muon": False,
        "memory_lr_factor": 1.0,
        "embedding_lr_factor": 1.0,
        "per_device_train_batch_size": 12,
        "learning_rate": 1e-3,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 5000 / 300_000,
        "max_steps": 300_000,
        "weight_decay": 0.0,
        "adam_beta2": 0.999,
        "max_grad_norm": 0.0,
    }
}

FLAG_RULES = [
    DECODER_RULE,
    MISSPELLINGS_RULE,
    Rule(
        REFUSE_OR_REPORT_DEFAULT,
        "one_way_share",
        f"causal prediction needs one of these backbones: {', '.join(CAUSAL_BACKBONES)}",
        lambda run: run.backbone not in CAUSAL_BACKBONES,
    ),
    Rule(
        REFUSE_OR_REPORT_DEFAULT,
        "word_dropout",
        "it applies to causal prediction (--one_way_share), which is off",
        lambda run: not run.one_way_share or run.backbone not in CAUSAL_BACKBONES,
    ),
    Rule(
        REFUSE_OR_REPORT_DEFAULT,
        "local_start",
        "it initializes a new BERT only",
        lambda run: run.backbone != "bert" or run.init_has_backbone,
    ),
    Rule(
        REFUSE_OR_REPORT_DEFAULT,
        "count_start",
        "it initializes a new n-gram memory only",
        lambda run: run.init or not run.use_memory,
    ),
    Rule(
        REPORT,
        "mlm_probability mask_replace_prob random_replace_prob",
        "--one_way_share 1 leaves no steps for masking",
        lambda run: run.one_way_share == 1,
    ),
    Rule(
        REPORT,
        "word_budget",
        "--max_steps or --num_train_epochs sets the length",
        lambda run: run.max_steps > 0 or "num_train_epochs" in run.overrides,
    ),
]


def resolve_options(overrides: dict[str, Any]) -> TrainingConfig[PretrainOptions]:
    """Merge the user's settings over the defaults of the preset or the size.

    Args:
        overrides: The keyword arguments of `pretrain`.

    Returns:
        The resolved settings of the run.
    """
    size_defaults = get_preset("size", overrides.get("size", PretrainOptions.size), SIZES)
    preset_defaults = get_preset("preset", overrides.get("preset"), PRESETS)
    if preset_defaults and "size" in overrides:
        raise InputError(f"--preset {overrides['preset']} fixes the model's size. Leave out --size.")
    defaults = _COMMON_DEFAULTS | (preset_defaults or size_defaults)
    if "word_budget" in overrides:
        # In `pretrain`, `word_budget` sets the training length. In the other commands it only limits reading.
        defaults.pop("max_steps", None)
    return merge_settings(PretrainOptions, defaults, overrides)
