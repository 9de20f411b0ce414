"""The options, defaults and presets of `align`."""

from dataclasses import dataclass
from typing import Any

from rce_hf.data.noise import Noise
from rce_hf.training.options import RunOptions, TrainingConfig, get_preset, merge_settings
from rce_hf.utils.errors import InputError
from rce_hf.utils.options import define_option

_RETRIEVAL_SETTINGS: dict[str, Any] = {
    "embedding_size": 64,
    "char_hidden_size": 64,
    "char_layers": 1,
    "char_heads": 4,
    "memory_rows": 30_000,
    "memory_ngram_lengths": (2, 3, 4),
    "per_device_train_batch_size": 256,
    "max_steps": 2000,
    "learning_rate": 1e-2,
    "memory_lr_factor": 0.3,
    "embedding_lr_factor": 0.5,
    "lr_scheduler_type": "linear",
    "warmup_steps": 0.03,
    "muon": False,
}
# The embedding of CharacterBERT.
_REGRESSION_SETTINGS: dict[str, Any] = {
    "use_transformer": False,
    "use_memory": False,
    "use_cnn": True,
    "cnn_symbol_size": 16,
    "cnn_filters": (32, 32, 64, 128, 256, 512, 1024),
    "cnn_highway_layers": 2,
    "embedding_size": 768,
    "char_hidden_size": 768,
    "per_device_train_batch_size": 256,
    "learning_rate": 1e-3,
    "lr_scheduler_type": "linear",
    "warmup_steps": 0.01,
    "muon": False,
}
_PRESETS: dict[str, dict[str, Any]] = dict.fromkeys(
    ("paper", "char", "char-r", "char-s", "char-e"), _REGRESSION_SETTINGS
)
# The published schedule. Only the presets in `PRESET_NOISE_TYPES` have the noisy epochs.
CLEAN_EPOCHS = 10_000
NOISY_EPOCHS = 3_000
PRESET_NOISE_TYPES = {"char-r": ("substitution", "symbol"), "char-s": ("lookalike",)}


@dataclass
class AlignOptions(RunOptions):
    """The options of `align`, besides the fields of `RCEConfig` and of `TrainingArguments`."""

    preset: str | None = define_option(None, "a published method: char (or paper), char-r, char-s or char-e")
    max_lexicon: int = define_option(70_000, "the maximum number of words that a misspelling can be corrected to")
    min_count: int = define_option(2, "the minimum corpus count for a word to count as correct and be saved")
    dictionary: bool = define_option(
        True, "also accept the words of a dictionary, if there is one for --language or English"
    )
    word_budget: int = define_option(100_000_000, "the maximum number of words to read from a stream")
    glyph_model: str = define_option("google/vit-base-patch16-224", "the image model that embeds glyphs for char-e")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_minimums(max_lexicon=100, min_count=1, word_budget=1)
        if self.do_lower_case or self.word_characters:
            raise InputError("--do_lower_case and --word_characters do not apply: align uses the source's tokenizer.")

    def build_noise(self) -> Noise | None:
        """Build the noise that overrides the built-in noise rate and noise types, or adds listed misspellings.

        Returns:
            `None` if none of `noise`, `noise_kinds` and `misspellings` is set.
        """
        if not (self.noise or self.noise_kinds or self.misspellings):
            return None
        return Noise(self.noise or 0, self.noise_kinds, self.misspellings)


def resolve_options(overrides: dict[str, Any]) -> TrainingConfig[AlignOptions]:
    """Merge the user's settings with those of the preset, or with the defaults.

    Args:
        overrides: The settings that the user passed, by name.

    Returns:
        The complete settings of the run.
    """
    defaults = get_preset("preset", overrides.get("preset"), _PRESETS) or _RETRIEVAL_SETTINGS
    return merge_settings(AlignOptions, defaults, overrides)
