"""The options of `train_vectors`: their defaults and presets, and when a flag has no effect."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rce_hf.training.flags import (
    DECODER_RULE,
    EVALUATION_FLAGS,
    MISSPELLINGS_RULE,
    NO_BACKBONE_RULE,
    REFUSE,
    REPORT,
    STREAM_RULE,
    Rule,
)
from rce_hf.training.options import RunOptions, TrainingConfig, get_preset, merge_settings
from rce_hf.utils.errors import InputError
from rce_hf.utils.options import define_option

OBJECTIVES = ("counts", "grammar", "context_spelling", "identity", "context_dictionary", "language_model")
# The objectives that sample word types (distinct words). The others sample running text.
TYPE_OBJECTIVES = {"counts", "grammar"}
LANGUAGE_MODEL_SEQUENCE_LENGTH = 35
_MAX_WINDOW_SIZE = 200


@dataclass
class VectorOptions(RunOptions):
    """The keyword arguments of `train_vectors`, besides the fields of `RCEConfig` and `TrainingArguments`."""

    preset: str | None = define_option(
        None, "a published method: paper, paper-c2v, paper-rce+c2v, graphemes or syllables"
    )
    objectives: list[str] | None = define_option(
        None, f"the training objectives, each as NAME or NAME=WEIGHT, from: {', '.join(OBJECTIVES)}"
    )
    window: int = define_option(20, "the number of context words on each side of a word")
    dictionary_size: int = define_option(
        100_000, "the number of frequent words that searches and exports cover; any string has a vector"
    )
    min_count: int = define_option(2, "the minimum corpus count of a word in the dictionary or the softmax")
    softmax_size: int = define_option(
        20_000, "the number of frequent words that context_dictionary and language_model predict"
    )
    lstm_size: int = define_option(650, "the hidden size of the language model's two LSTM layers")
    word_budget: int = define_option(100_000_000, "the number of words to read from a streamed corpus")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_minimums(window=1, dictionary_size=0, min_count=1, softmax_size=1, lstm_size=1, word_budget=1)
        if self.window > _MAX_WINDOW_SIZE:
            raise InputError(f"--window {self.window} is above its maximum of {_MAX_WINDOW_SIZE}.")
        self.objectives = [f"{name}={weight!r}" for name, weight in self.objective_weights.items()]

    @property
    def objective_weights(self) -> dict[str, float]:
        """The objectives that have a positive weight, in the order of `OBJECTIVES`."""
        return _parse_objectives(self.objectives or ())

    @property
    def has_only_type_objectives(self) -> bool:
        """Whether no objective samples running text."""
        return TYPE_OBJECTIVES.issuperset(self.objective_weights)


def _parse_objectives(objectives: Mapping[str, float] | Iterable[str]) -> dict[str, float]:
    if isinstance(objectives, Mapping):
        objectives = [f"{name}={weight}" for name, weight in objectives.items()]
    elif isinstance(objectives, str):
        objectives = objectives.split()
    weights = dict(map(_parse_objective, objectives))
    if not any(weights.values()):
        raise InputError("--objectives needs at least one objective with a positive weight.")
    return {name: weights[name] for name in OBJECTIVES if weights.get(name)}


def _parse_objective(objective: str) -> tuple[str, float]:
    """Parse `NAME` or `NAME=WEIGHT`."""
    name, _, weight_text = objective.partition("=")
    if name not in OBJECTIVES:
        raise InputError(f"--objectives {objective}: the name must be one of {', '.join(OBJECTIVES)}.")
    try:
        weight = float(weight_text or 1)
    except ValueError:
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise InputError(f"--objectives {objective}: the weight must be a non-negative number, as in {name}=0.5.")
    return name, weight


_DEFAULTS: dict[str, Any] = {
    "objectives": ["counts", "grammar"],
    "char_hidden_size": 64,
    "char_layers": 1,
    "char_heads": 4,
    "char_intermediate_size": 256,
    "memory_rows": 96_000,
    "memory_ngram_lengths": (3, 4, 5),
    "per_device_train_batch_size": 512,
    "learning_rate": 1e-2,
    "lr_scheduler_type": "linear",
    "warmup_steps": 0.05,
    "max_grad_norm": 0.0,
}
_COMMON_PRESET_SETTINGS: dict[str, Any] = {
    "use_memory": False,
    "muon": False,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
}
_PAPER_SETTINGS = _COMMON_PRESET_SETTINGS | {
    "objectives": ["context_spelling", "identity", "context_dictionary"],
    "window": 5,
    "embedding_size": 64,
    "char_hidden_size": 64,
    "char_layers": 3,
    "char_heads": 2,
    "char_intermediate_size": 256,
    "char_dropout": 0.1,
    "char_letter_positions": False,
    "per_device_train_batch_size": 512,
    "learning_rate": 1e-3,
    "max_steps": 100_000,
}
# The language model of Kim et al. (2016).
_LANGUAGE_MODEL_SETTINGS = _COMMON_PRESET_SETTINGS | {
    # The published learning rate assumes a loss that is summed over the words of a sequence.
    "objectives": [f"language_model={LANGUAGE_MODEL_SEQUENCE_LENGTH}"],
    "use_transformer": False,
    "use_cnn": True,
    "cnn_highway_layers": 2,
    "embedding_size": 650,
    "char_hidden_size": 650,
    "min_count": 5,
    "softmax_size": 100_000,
    "per_device_train_batch_size": 20 * LANGUAGE_MODEL_SEQUENCE_LENGTH,
    "optim": "sgd",
    "learning_rate": 1.0,
    "lr_scheduler_type": "linear",
    "max_grad_norm": 5.0,
}
PRESETS: dict[str, dict[str, Any]] = {
    "paper": _PAPER_SETTINGS,
    "paper-c2v": _PAPER_SETTINGS | {"use_transformer": False, "use_cnn": True},
    "paper-rce+c2v": _PAPER_SETTINGS | {"use_cnn": True, "embedding_size": 128},
    "graphemes": _LANGUAGE_MODEL_SETTINGS | {"cnn_symbol_size": 15, "cnn_filters": (50, 100, 150, 200, 200, 200, 200)},
    "syllables": _LANGUAGE_MODEL_SETTINGS
    | {"cnn_symbol_size": 150, "cnn_filters": (50, 100, 150, 200), "hangul": "syllable"},
}

FLAG_RULES = [
    DECODER_RULE,
    MISSPELLINGS_RULE,
    STREAM_RULE,
    NO_BACKBONE_RULE,
    Rule(REFUSE, "mlm_head next_sentence", "word vectors have no pretraining heads"),
    Rule(
        REFUSE,
        f"{EVALUATION_FLAGS} eval_strategy",
        "only the language_model objective is evaluated",
        lambda run: "language_model" not in run.objectives and run.overrides.get("eval_strategy") != "no",
    ),
    Rule(REPORT, "lstm_size", "--objectives lacks language_model", lambda run: "language_model" not in run.objectives),
    Rule(
        REPORT,
        "softmax_size",
        "--objectives lacks context_dictionary and language_model",
        lambda run: not run.objectives & {"context_dictionary", "language_model"},
    ),
    Rule(
        REPORT,
        "window",
        "no objective reads a window of context",
        lambda run: not run.objectives & {"counts", "context_spelling", "context_dictionary"},
    ),
]


def resolve_options(overrides: dict[str, Any]) -> TrainingConfig[VectorOptions]:
    """Merge the user's settings over the preset or the defaults.

    Args:
        overrides: The keyword arguments of `train_vectors`.

    Returns:
        The resolved settings of the run.
    """
    defaults = get_preset("preset", overrides.get("preset"), PRESETS) or _DEFAULTS
    training_config = merge_settings(VectorOptions, defaults, overrides)
    options = training_config.options
    fits_memory = "counts" in options.objective_weights
    if fits_memory and options.has_only_type_objectives and "memory_lr_factor" not in overrides:
        # Ridge regression has fitted the memory already, and gradient steps would only overfit rare words.
        options.memory_lr_factor = 0.0
    return training_config
