"""Computes context-free word vectors from any checkpoint. Each encoder holds its own copy of the weights."""

import copy
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from rce_hf.model.modeling_rce import RCEPreTrainedModel
from rce_hf.model.rce_alphabet import normalize_word

_ALIGNED_BATCH_SIZE = 1024

_Module = TypeVar("_Module", bound=nn.Module)


class WordEncoder(Protocol):
    """The operations that `WordVectors` needs from a checkpoint."""

    @property
    def turkic_casing(self) -> bool:
        """Whether the checkpoint uses Turkic case mappings."""

    def encode_words(self, words: list[str]) -> np.ndarray:
        """Compute a vector for each word.

        Args:
            words: One or more words, without surrounding whitespace.

        Returns:
            A float32 array of shape (len(words), vector_size).
        """

    def normalize_word(self, word: str) -> str:
        """Apply the tokenizer's Unicode and case normalization.

        Args:
            word: Any string.

        Returns:
            The form under which the dictionary would list `word`.
        """

    def list_dictionary_words(self) -> list[str]:
        """List the checkpoint's dictionary.

        Returns:
            Its words, without special tokens. Empty if the checkpoint has no dictionary.
        """


def build_word_encoder(model: RCEPreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> WordEncoder:
    """Build the encoder for a checkpoint.

    Args:
        model: A model with any head, aligned or not.
        tokenizer: The model's tokenizer.

    Returns:
        An encoder that computes in float32 on the model's device.
    """
    if model.config.alignment:
        return _AlignedWordEncoder(model, tokenizer)
    return _CharacterWordEncoder(model, tokenizer)


class _CharacterWordEncoder:
    """A word's vector is the output of the character-based embedding."""

    def __init__(self, model: RCEPreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self._embedding = _copy_for_inference(model.embedding)
        self._tokenizer = tokenizer
        self._device = model.device

    @property
    def turkic_casing(self) -> bool:
        # The remote code of a 0.2.0 checkpoint lacks this attribute.
        return getattr(self._tokenizer, "turkic_casing", False)

    def encode_words(self, words: list[str]) -> np.ndarray:
        char_ids = torch.from_numpy(self._tokenizer.spell(words)).to(self._device)
        with torch.inference_mode(), torch.autocast(self._device.type, enabled=False):
            return self._embedding(char_ids).cpu().numpy()

    def normalize_word(self, word: str) -> str:
        return normalize_word(word, self._tokenizer.do_lower_case, self.turkic_casing)

    def list_dictionary_words(self) -> list[str]:
        vocabulary = self._tokenizer.get_vocab()
        special_tokens = set(self._tokenizer.all_special_tokens)
        return [word for word in sorted(vocabulary, key=vocabulary.__getitem__) if word not in special_tokens]


class _AlignedWordEncoder:
    """A word's vector is the mean of the input vectors that an aligned model passes to its backbone for the word."""

    turkic_casing = False

    def __init__(self, model: RCEPreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self._model = _copy_for_inference(model)
        self._tokenizer = tokenizer

    @torch.inference_mode()
    def encode_words(self, words: list[str]) -> np.ndarray:
        batch_means = []
        for start in range(0, len(words), _ALIGNED_BATCH_SIZE):
            # A byte-level tokenizer recognizes the start of a word by the leading space.
            texts = [f" {word}" for word in words[start : start + _ALIGNED_BATCH_SIZE]]
            batch = self._tokenizer(
                texts, padding=True, truncation=True, return_special_tokens_mask=True, return_tensors="pt"
            ).to(self._model.device)
            vectors, is_merged = self._model.embed(batch["input_ids"], batch["char_ids"])
            is_word_piece = batch["special_tokens_mask"] == 0
            if is_merged is not None:
                is_word_piece &= ~is_merged
            piece_counts = is_word_piece.sum(1, keepdim=True).clamp(min=1)
            batch_means.append((vectors * is_word_piece[..., None]).sum(1) / piece_counts)
        return torch.cat(batch_means).cpu().numpy()

    def normalize_word(self, word: str) -> str:
        piece_ids, lowercase_piece_ids = self._tokenizer([word, word.lower()])["input_ids"]
        return normalize_word(word, lowercase=piece_ids == lowercase_piece_ids)

    def list_dictionary_words(self) -> list[str]:
        if self._model.config.alignment != "retrieval":
            return []
        lexicon_char_ids = self._model.corrector.lexicon.char_ids.tolist()
        return list(dict.fromkeys(map(self._tokenizer.alphabet.decode_row, lexicon_char_ids)))


def _copy_for_inference(module: _Module) -> _Module:
    return copy.deepcopy(module).float().eval().requires_grad_(False)
