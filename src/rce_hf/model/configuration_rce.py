"""`RCEConfig`: the embedding's architecture, with the backbone's config inside."""

import os
from dataclasses import field
from typing import Any

from transformers import AutoConfig, BertConfig, PreTrainedConfig

from .rce_alphabet import (
    ALPHABET_VERSION,
    CLS_ID,
    DEFAULT_WIDTH,
    MASK_ID,
    PAD_ID,
    SEP_ID,
    SPECIAL_TOKENS,
    UNKNOWN_ID,
    Alphabet,
)
from .rce_serialization import RCESerializationMixin, check_no_conflicting_code_files

FORMAT_VERSION = 1
HASH_VERSION = 1
MLM_HEADS = ("contrastive", "characters")
ALIGNMENTS = ("retrieval", "regression")

AUTO_CLASSES = {
    "AutoModel": "RCEModel",
    "AutoModelForPreTraining": "RCEBertForPreTraining",
    "AutoModelForMaskedLM": "RCEForMaskedLM",
    "AutoModelForSequenceClassification": "RCEForSequenceClassification",
    "AutoModelForTokenClassification": "RCEForTokenClassification",
    "AutoModelForMultipleChoice": "RCEForMultipleChoice",
    "AutoModelForQuestionAnswering": "RCEForQuestionAnswering",
}
_AUTO_MAP = {"AutoConfig": "configuration_rce.RCEConfig"} | {
    auto: f"modeling_rce.{name}" for auto, name in AUTO_CLASSES.items()
}


def _build_default_backbone() -> PreTrainedConfig:
    return BertConfig(
        vocab_size=len(SPECIAL_TOKENS),
        hidden_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        intermediate_size=512,
    )


def _delegate_to_backbone(name: str) -> property:
    """Let scripts written for BERT read and set a field of the backbone on the outer config."""
    return property(lambda self: getattr(self.backbone, name), lambda self, value: setattr(self.backbone, name, value))


class RCEConfig(RCESerializationMixin, PreTrainedConfig):
    """The configuration of every RCE model.

    Args:
        backbone: The config of the transformers encoder, or None for word vectors only.
        vocab_size: The number of ids of the tokenizer.
        width: The slots per word, as in the tokenizer.
        hangul: The decomposition of Korean syllables, as in the tokenizer.
        embedding_size: The size of a word vector.
        use_transformer: Whether the embedding has a character transformer.
        use_cnn: Whether it has a character CNN.
        use_memory: Whether it has an n-gram memory.
        char_hidden_size: The output size of the character transformer and of the CNN.
        char_layers: The depth of the character transformer.
        char_heads: Its number of attention heads.
        char_intermediate_size: The size of its feed-forward layers.
        char_dropout: Its dropout rate.
        char_letter_positions: Whether positions are learned and counted from both ends of a word, or sinusoidal.
        cnn_symbol_size: The size of the CNN's symbol vectors.
        cnn_filters: Its number of filters of width 1, 2, and so on.
        cnn_highway_layers: Its number of highway layers.
        memory_rows: The size of the n-gram table.
        memory_ngram_lengths: The lengths of its n-grams.
        mlm_head: "contrastive", or "characters" for the paper's decoder.
        decoder_layers: The depth of that decoder.
        next_sentence: Whether `RCEBertForPreTraining` has a next-sentence head.
        alignment: How an aligned model replaces its source's pieces: "retrieval" or "regression". Otherwise None.
        lexicon_size: The number of words that retrieval selects from.
        extra_word_count: The number of less frequent words that count as correct, but are never selected.
        noisy_text_share: Retrieval's prior probability that a text is noisy.
        pretraining: The data, settings and results of the training run, for the model card.
        format_version: The version of the checkpoint layout.
        alphabet_version: The version of the alphabet.
        hash_version: The version of the n-gram hash.
        pad_token_id: The id of the padding token.
        unk_token_id: The id of the unknown token.
        cls_token_id: The id of the first token.
        sep_token_id: The id of the separator.
        mask_token_id: The id of the mask token.
    """

    model_type = "rce"
    sub_configs = {"backbone": AutoConfig}
    _auto_class = "AutoConfig"

    backbone: Any = field(default_factory=_build_default_backbone)

    vocab_size: int = len(SPECIAL_TOKENS)
    width: int = DEFAULT_WIDTH
    hangul: str = "imf"

    embedding_size: int = 128
    use_transformer: bool = True
    use_cnn: bool = False
    use_memory: bool = True

    char_hidden_size: int = 64
    char_layers: int = 2
    char_heads: int = 2
    char_intermediate_size: int = 128
    char_dropout: float = 0.0
    char_letter_positions: bool = True

    cnn_symbol_size: int = 15
    cnn_filters: tuple[int, ...] = (25, 50, 75, 100, 125, 150)
    cnn_highway_layers: int = 1

    memory_rows: int = 50_000
    memory_ngram_lengths: tuple[int, ...] = (2, 3, 4, 5)

    mlm_head: str = "contrastive"
    decoder_layers: int = 2
    next_sentence: bool = True

    alignment: str | None = None
    lexicon_size: int = 0
    extra_word_count: int = 0
    noisy_text_share: float = 0.3

    pretraining: dict[str, Any] | None = None

    format_version: int = FORMAT_VERSION
    alphabet_version: int = ALPHABET_VERSION
    hash_version: int = HASH_VERSION

    pad_token_id: int = PAD_ID
    unk_token_id: int | None = UNKNOWN_ID
    cls_token_id: int = CLS_ID
    sep_token_id: int = SEP_ID
    mask_token_id: int | None = MASK_ID

    num_hidden_layers = _delegate_to_backbone("num_hidden_layers")
    intermediate_size = _delegate_to_backbone("intermediate_size")
    num_attention_heads = _delegate_to_backbone("num_attention_heads")
    max_position_embeddings = _delegate_to_backbone("max_position_embeddings")
    hidden_dropout_prob = _delegate_to_backbone("hidden_dropout_prob")
    attention_probs_dropout_prob = _delegate_to_backbone("attention_probs_dropout_prob")
    classifier_dropout = _delegate_to_backbone("classifier_dropout")

    def __post_init__(self, **kwargs: Any) -> None:
        self._check_versions()
        if isinstance(self.backbone, dict):
            self.backbone = AutoConfig.for_model(**self.backbone)
        self.cnn_filters = tuple(self.cnn_filters)
        self.memory_ngram_lengths = tuple(self.memory_ngram_lengths)
        self.validate_fields()
        super().__post_init__(**{**kwargs, "auto_map": dict(_AUTO_MAP)})

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save the config and the code files.

        Args:
            save_directory: The output directory.
            *args: As in transformers.
            **kwargs: As in transformers.
        """
        check_no_conflicting_code_files(save_directory)
        super().save_pretrained(save_directory, *args, **kwargs)

    def _check_versions(self) -> None:
        supported_versions = {
            "format_version": FORMAT_VERSION,
            "alphabet_version": ALPHABET_VERSION,
            "hash_version": HASH_VERSION,
        }
        for name, version in supported_versions.items():
            if getattr(self, name) != version:
                raise ValueError(
                    f"This checkpoint has {name} {getattr(self, name)}, and this code reads {version}. Upgrade rce_hf."
                )

    def validate_fields(self) -> None:
        """Raise a `ValueError` if the fields describe no model."""
        Alphabet(self.width, self.hangul)
        if not (self.use_transformer or self.use_cnn or self.use_memory):
            raise ValueError("Enable at least one of use_transformer, use_cnn and use_memory.")
        if self.mlm_head not in MLM_HEADS:
            raise ValueError(f"mlm_head={self.mlm_head!r} is not one of {MLM_HEADS}.")
        if self.alignment not in (None, *ALIGNMENTS):
            raise ValueError(f"alignment={self.alignment!r} is not one of {ALIGNMENTS}. Upgrade rce_hf.")
        if not 0 <= self.noisy_text_share <= 1:
            raise ValueError(f"noisy_text_share={self.noisy_text_share} must lie between 0 and 1.")
        if self.char_layers < 1:
            raise ValueError(f"char_layers={self.char_layers} must be at least 1; or set use_transformer=False.")
        if self.char_hidden_size % 2 or self.char_hidden_size % self.char_heads:
            raise ValueError(
                f"char_hidden_size={self.char_hidden_size} must be even and a multiple of char_heads={self.char_heads}."
            )
        if not all(1 <= length <= self.width for length in self.memory_ngram_lengths):
            raise ValueError(f"memory_ngram_lengths={self.memory_ngram_lengths} must lie between 1 and the width.")

    @property
    def hidden_size(self) -> int:
        """The size of the vectors in `last_hidden_state`."""
        return self.embedding_size if self.backbone is None else self.backbone.hidden_size

    @hidden_size.setter
    def hidden_size(self, size: int) -> None:
        if self.backbone is None:
            self.embedding_size = size
        else:
            self.backbone.hidden_size = size

    @property
    def alphabet_size(self) -> int:
        """The number of symbols that `char_ids` can hold."""
        return len(Alphabet(self.width, self.hangul))
