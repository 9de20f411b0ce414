"""Converts `input_ids` and `char_ids` into the backbone's `inputs_embeds`.

A model that reads characters has one position per word, whose vector comes from `RCEEmbedding`.

An aligned model starts from the source model's embeddings of the subword pieces. Regression replaces the pieces of each
word by one vector. Retrieval replaces only those of a misspelt word, by the pieces of its correction. The positions
that a replacement leaves unused are called merged, and `rce_compaction` hides them from the backbone.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from .rce_alphabet import BEG
from .rce_cpu_backend import use_onednn_matmul
from .rce_mlm_heads import Dictionary
from .rce_spelling_correction import (
    MAX_PIECES,
    MIN_CORRECTION_PROBABILITY,
    CandidateCorrections,
    Corrector,
    find_misspellings,
)
from .tokenization_rce_aligned import CONTINUATION_MARKER, RCEAlignedTokenizer, Speller

_REPLACEMENT_BATCH_SIZE = 32


@dataclass(frozen=True)
class Replacement:
    """A word that an aligned model reads differently from its source model.

    Attributes:
        start: The offset of the word's first character in the text.
        end: The offset after its last character.
        word: `text[start:end]`.
        replacement: The word that the model reads instead.
    """

    start: int
    end: int
    word: str
    replacement: str


@dataclass
class _Corrections:
    """The words that retrieval replaces."""

    first_positions: Tensor  # (words,): in the flattened batch
    old_piece_counts: Tensor  # (words,)
    new_piece_counts: Tensor  # (words,)
    entries: Tensor  # (words, candidates): indices into the lexicon
    weights: Tensor  # (words, candidates): each row sums to 1


def _reshape_char_ids(input_ids: Tensor | None, char_ids: Tensor | None, width: int) -> Tensor:
    """Raise a `ValueError` unless `char_ids` has one row for each of `input_ids`.

    Args:
        input_ids: Shape (..., positions).
        char_ids: Any shape with `width` elements for each of `input_ids`.
        width: The number of symbols in a row.

    Returns:
        `char_ids`, reshaped to (..., positions, width).
    """
    if input_ids is None or char_ids is None or char_ids.numel() != input_ids.numel() * width:
        raise ValueError(
            "An aligned model needs input_ids and the corresponding char_ids. Pass all outputs of the tokenizer "
            "that was saved with it, as in model(**tokenizer(text, return_tensors='pt'))."
        )
    return char_ids.reshape(*input_ids.shape, width)


def _embed_by_regression(model: PreTrainedModel, input_ids: Tensor, char_ids: Tensor) -> tuple[Tensor, Tensor | None]:
    """Replace the pieces of each word by one vector, computed from its spelling. This is the published method.

    Args:
        model: A model that was aligned by regression.
        input_ids: Shape (..., positions).
        char_ids: Shape (..., positions, width).

    Returns:
        `inputs_embeds` of shape (..., positions, size), and a mask of the merged positions, of shape (..., positions).
        The mask is `None` if there is no word.
    """
    inputs_embeds = model.get_input_embeddings()(input_ids)
    first_positions, piece_counts = _locate_words(input_ids, char_ids, model.config.mask_token_id)
    if not len(first_positions):
        return inputs_embeds, None
    word_vectors = model.projection(model.embedding(char_ids.flatten(0, -2)[first_positions]))
    new_piece_counts = torch.ones_like(piece_counts)
    return _replace_pieces(inputs_embeds, first_positions, piece_counts, new_piece_counts, word_vectors[:, None])


@torch.compiler.disable
def _embed_by_retrieval(model: PreTrainedModel, input_ids: Tensor, char_ids: Tensor) -> tuple[Tensor, Tensor | None]:
    """Replace the pieces of each misspelt word by the weighted mean of its candidates'. This is the default method.

    Args:
        model: A model that was aligned by retrieval.
        input_ids: Shape (..., positions).
        char_ids: Shape (..., positions, width).

    Returns:
        `inputs_embeds` of shape (..., positions, size), and a mask of the merged positions, of shape (..., positions).
        The mask is `None` if no word is replaced.
    """
    piece_embedding = model.get_input_embeddings()
    inputs_embeds = piece_embedding(input_ids)
    corrections = _select_corrections(model, input_ids, char_ids)
    if corrections is None:
        return inputs_embeds, None
    max_piece_count = int(corrections.new_piece_counts.max())
    piece_ids = model.corrector.lexicon.pieces[corrections.entries].long()[..., :max_piece_count]
    piece_vectors = piece_embedding(piece_ids.clamp(min=0))  # (words, candidates, pieces, size)
    weights = corrections.weights[..., None, None]
    # Averaging reduces the norm, so without rescaling the position embedding would dominate the mean.
    norms = (piece_vectors.norm(dim=3, keepdim=True) * weights).sum(1)
    means = functional.normalize((piece_vectors * weights).sum(1), dim=2) * norms
    return _replace_pieces(
        inputs_embeds, corrections.first_positions, corrections.old_piece_counts, corrections.new_piece_counts, means
    )


def _locate_words(input_ids: Tensor, char_ids: Tensor, mask_token_id: int | None) -> tuple[Tensor, Tensor]:
    """Return the first position of each word, in the flattened batch, and its number of pieces."""
    first_symbols = char_ids[..., 0].flatten()
    first_positions = (first_symbols != CONTINUATION_MARKER).nonzero()[:, 0]
    piece_counts = first_positions.diff(append=first_positions.new_tensor([len(first_symbols)]))
    is_word = first_symbols[first_positions] == BEG
    if mask_token_id is not None:
        # A collator that masks a piece leaves `char_ids` unchanged, which must not leak the masked word.
        preceding_mask_counts = functional.pad((input_ids.flatten() == mask_token_id).cumsum(0), (1, 0))
        is_word &= preceding_mask_counts[first_positions + piece_counts] == preceding_mask_counts[first_positions]
    # A row that is a slice of a longer text may start with continuation pieces. They are not part of the previous row.
    row_length = input_ids.shape[-1]
    piece_counts = piece_counts.minimum(row_length - first_positions % row_length)
    return first_positions[is_word], piece_counts[is_word]


def _replace_pieces(
    inputs_embeds: Tensor, first_positions: Tensor, old_counts: Tensor, new_counts: Tensor, new_vectors: Tensor
) -> tuple[Tensor, Tensor]:
    """Overwrite each word's first `new_counts` pieces with `new_vectors`, of shape (words, pieces, size).

    Return the result, and a mask of the remaining positions of the `old_counts` pieces, which are merged.
    """
    max_new_count = new_vectors.shape[1]
    offsets = torch.arange(max(int(old_counts.max()), max_new_count), device=old_counts.device)
    positions = first_positions[:, None] + offsets
    is_new = offsets < new_counts[:, None]
    is_old = offsets < old_counts[:, None]
    new_rows = new_vectors[is_new[:, :max_new_count]].type_as(inputs_embeds)
    rows = inputs_embeds.flatten(0, -2).index_copy(0, positions[is_new], new_rows)
    is_merged = rows.new_zeros(len(rows), dtype=torch.bool)
    is_merged[positions[is_old & ~is_new]] = True
    return rows.view_as(inputs_embeds), is_merged.view(inputs_embeds.shape[:-1])


@torch.no_grad()
def _select_corrections(model: PreTrainedModel, input_ids: Tensor, char_ids: Tensor) -> _Corrections | None:
    """Select the words that are probably misspellings of lexicon entries, or return `None` if there are none."""
    first_positions, old_piece_counts = _locate_words(input_ids, char_ids, model.config.mask_token_id)
    candidates = _find_candidates(model, input_ids, char_ids, first_positions, old_piece_counts)
    if candidates is None:
        return None
    candidate_piece_counts = model.corrector.lexicon.count_pieces(candidates.entries)
    # A correction never adds pieces, so that the text stays within the model's maximum length.
    fits = candidate_piece_counts <= old_piece_counts[candidates.word_indices, None]
    probabilities = candidates.probabilities * fits
    is_replaced = probabilities.sum(1) > MIN_CORRECTION_PROBABILITY
    if not is_replaced.any():
        return None
    word_indices = candidates.word_indices[is_replaced]
    probabilities = probabilities[is_replaced]
    candidate_piece_counts = candidate_piece_counts[is_replaced]

    # Only candidates with equally many pieces can be averaged, so keep those with the most probable count.
    count_probabilities = probabilities.new_zeros(len(probabilities), MAX_PIECES + 1)
    new_piece_counts = count_probabilities.scatter_add_(1, candidate_piece_counts, probabilities).argmax(1)
    weights = functional.normalize(probabilities * (candidate_piece_counts == new_piece_counts[:, None]), p=1)
    return _Corrections(
        first_positions=first_positions[word_indices],
        old_piece_counts=old_piece_counts[word_indices],
        new_piece_counts=new_piece_counts,
        entries=candidates.entries[is_replaced],
        weights=weights,
    )


def _find_candidates(
    model: PreTrainedModel, input_ids: Tensor, char_ids: Tensor, first_positions: Tensor, piece_counts: Tensor
) -> CandidateCorrections | None:
    """Call `find_misspellings` on the words at `first_positions`, with autocast disabled."""
    flat_ids = input_ids.flatten()
    if model.config.unk_token_id is not None:
        # A word of one piece counts as being in the vocabulary, which the unknown token is not.
        piece_counts = piece_counts + (flat_ids[first_positions] == model.config.unk_token_id)
    text_indices = first_positions // input_ids.shape[-1]
    # The two texts of a pair may be in different languages.
    sequence_indices = text_indices + (flat_ids == model.config.sep_token_id).cumsum(0)[first_positions]
    spellings = char_ids.flatten(0, -2)[first_positions]
    with torch.autocast(input_ids.device.type, enabled=False):
        return find_misspellings(model, spellings, piece_counts, text_indices, sequence_indices)


def list_replacements(
    model: PreTrainedModel, tokenizer: RCEAlignedTokenizer, texts: Sequence[str]
) -> list[list[Replacement]]:
    """List the words that are corrected by retrieval, or whose homoglyphs the tokenizer restores.

    Args:
        model: A model that was aligned by retrieval.
        tokenizer: The tokenizer that was saved with `model`.
        texts: The texts to check.

    Returns:
        For each text, its replacements in the order of their offsets.
    """
    if model.config.alignment != "retrieval":
        raise ValueError(
            f"This model has alignment={model.config.alignment!r}. Only a model that was aligned without --preset "
            "replaces words by other words."
        )
    replacement_lists = []
    for start in range(0, len(texts), _REPLACEMENT_BATCH_SIZE):
        batch = list(texts[start : start + _REPLACEMENT_BATCH_SIZE])
        for text, corrected_words in zip(batch, _find_corrected_words(model, tokenizer, batch), strict=True):
            replacement_lists.append(list(_generate_replacements(tokenizer.speller, text, corrected_words)))
    return replacement_lists


def _find_corrected_words(
    model: PreTrainedModel, tokenizer: RCEAlignedTokenizer, texts: list[str]
) -> list[dict[int, str]]:
    """For each text, map the offset of each corrected word's last character to its most probable entry."""
    inputs = tokenizer(texts, padding=True, return_tensors="pt", verbose=False).to(model.device)
    corrected_words: list[dict[int, str]] = [{} for _ in texts]
    corrections = _select_corrections(model, inputs["input_ids"], inputs["char_ids"])
    if corrections is None:
        return corrected_words
    best_entries = corrections.entries.gather(1, corrections.weights.argmax(1, keepdim=True))[:, 0]
    spellings = model.corrector.lexicon.char_ids[best_entries].tolist()
    last_positions = corrections.first_positions + corrections.old_piece_counts - 1
    for position, spelling in zip(last_positions.tolist(), spellings, strict=True):
        row, column = divmod(position, inputs["input_ids"].shape[1])
        last_offset = inputs.token_to_chars(row, column).end - 1
        corrected_words[row][last_offset] = tokenizer.alphabet.decode_row(spelling)
    return corrected_words


def _generate_replacements(speller: Speller, text: str, corrected_words: dict[int, str]) -> Iterator[Replacement]:
    [normalized_text] = speller.homoglyph_normalizer.normalize_texts([text])
    for match in speller.word_regex.finditer(normalized_text):
        start, end = match.span()
        word = text[start:end]
        corrections = [corrected_words[offset] for offset in range(start, end) if offset in corrected_words]
        if corrections:
            yield Replacement(start, end, word, corrections[0])
        elif match[0] != word:
            yield Replacement(start, end, word, match[0])


class InputStrategy(ABC):
    """How a model turns ids into the backbone's `inputs_embeds`. It has no state: the weights belong to the model."""

    # Whether the backbone keeps its source's subword table and masked-LM head.
    is_aligned: bool

    @abstractmethod
    def add_modules(self, model: PreTrainedModel, backbone: PreTrainedModel) -> None:
        """Add the modules that this strategy needs besides `model.embedding`.

        Args:
            model: The model under construction.
            backbone: Its transformers encoder.
        """

    @abstractmethod
    def embed(self, model: PreTrainedModel, input_ids: Any, char_ids: Any) -> tuple[Tensor, Tensor | None]:
        """Compute the vector at each position.

        Args:
            model: The model.
            input_ids: Shape (..., length).
            char_ids: Shape (..., length, width).

        Returns:
            Vectors of shape (..., length, size), and a mask of shape (..., length) of the positions that were merged
            into the preceding word, or None if there are none.
        """

    @abstractmethod
    def project(self, model: PreTrainedModel, vectors: Tensor) -> Tensor:
        """Map the result of `embed` to the backbone's input size.

        Args:
            model: The model.
            vectors: Shape (..., length, size).

        Returns:
            Shape (..., length, backbone_input_size).
        """

    @abstractmethod
    def infer_attention_mask(self, vectors: Tensor) -> Tensor:
        """Build the mask for a caller who passes none.

        Args:
            vectors: The result of `embed`, of shape (..., length, size).

        Returns:
            int64 values of shape (..., length).
        """

    @abstractmethod
    def select_kernels(self, inputs_embeds: Tensor) -> AbstractContextManager[Any]:
        """Select the backbone's matrix kernel.

        Args:
            inputs_embeds: The result of `project`, of shape (..., length, backbone_input_size).

        Returns:
            The context in which to run the backbone.
        """

    @abstractmethod
    def get_input_embeddings(self, model: PreTrainedModel) -> nn.Module:
        """Find the module that `model.get_input_embeddings()` returns.

        Args:
            model: The model.

        Returns:
            The module.
        """

    @abstractmethod
    def set_input_embeddings(self, model: PreTrainedModel, module: nn.Module) -> None:
        """Replace the module that `get_input_embeddings` returns.

        Args:
            model: The model.
            module: The replacement.
        """

    @abstractmethod
    def resize_vocabulary(self, model: PreTrainedModel, size: int, mean_resizing: bool) -> None:
        """Resize the tensors that have a row for each id.

        Args:
            model: The model.
            size: The new number of ids.
            mean_resizing: As in `PreTrainedModel.resize_token_embeddings`.
        """

    def list_frozen_modules(self, model: PreTrainedModel) -> list[nn.Module]:
        """List the modules that get no gradient in fine-tuning.

        Args:
            model: The model.

        Returns:
            The modules.
        """
        return []


class _CharacterStrategy(InputStrategy):
    """Each position is a word, and its vector comes from its spelling."""

    is_aligned = False

    def add_modules(self, model: PreTrainedModel, backbone: PreTrainedModel) -> None:
        model.projection = _build_projection(model, backbone)
        model.dictionary = Dictionary(model.config)
        backbone.set_input_embeddings(nn.Identity())

    def embed(self, model: PreTrainedModel, input_ids: Any, char_ids: Any) -> tuple[Tensor, None]:
        return model.embedding(model.embedding.resolve_spellings(input_ids, char_ids)), None

    def project(self, model: PreTrainedModel, vectors: Tensor) -> Tensor:
        return model.projection(vectors)

    def infer_attention_mask(self, vectors: Tensor) -> Tensor:
        return (vectors != 0).any(-1).long()

    def select_kernels(self, inputs_embeds: Tensor) -> AbstractContextManager[Any]:
        return use_onednn_matmul(inputs_embeds)

    def get_input_embeddings(self, model: PreTrainedModel) -> nn.Module:
        return model.embedding

    def set_input_embeddings(self, model: PreTrainedModel, module: nn.Module) -> None:
        model.embedding = module

    def resize_vocabulary(self, model: PreTrainedModel, size: int, mean_resizing: bool) -> None:
        if model.config.backbone is not None:
            dictionary = model.dictionary
            added_count = size - len(dictionary.counts)
            dictionary.char_ids = functional.pad(dictionary.char_ids, (0, 0, 0, added_count))
            dictionary.counts = functional.pad(dictionary.counts, (0, added_count))


class _AlignedStrategy(InputStrategy):
    """Each position is a subword piece of the source model, and the pieces of some words are replaced."""

    is_aligned = True

    def project(self, model: PreTrainedModel, vectors: Tensor) -> Tensor:
        return vectors

    def infer_attention_mask(self, vectors: Tensor) -> Tensor:
        return torch.ones_like(vectors[..., 0], dtype=torch.int64)

    def select_kernels(self, inputs_embeds: Tensor) -> AbstractContextManager[Any]:
        # An aligned model must round exactly as its source does.
        return nullcontext()

    def get_input_embeddings(self, model: PreTrainedModel) -> nn.Module:
        return model.stock_model.get_input_embeddings()

    def set_input_embeddings(self, model: PreTrainedModel, module: nn.Module) -> None:
        model.stock_model.set_input_embeddings(module)

    def resize_vocabulary(self, model: PreTrainedModel, size: int, mean_resizing: bool) -> None:
        model.stock_model.resize_token_embeddings(size, mean_resizing=mean_resizing)


class _RegressionStrategy(_AlignedStrategy):
    def add_modules(self, model: PreTrainedModel, backbone: PreTrainedModel) -> None:
        model.projection = _build_projection(model, backbone)

    def embed(self, model: PreTrainedModel, input_ids: Any, char_ids: Any) -> tuple[Tensor, Tensor | None]:
        return _embed_by_regression(model, input_ids, _reshape_char_ids(input_ids, char_ids, model.config.width))


class _RetrievalStrategy(_AlignedStrategy):
    def add_modules(self, model: PreTrainedModel, backbone: PreTrainedModel) -> None:
        model.corrector = Corrector(model.config)

    def embed(self, model: PreTrainedModel, input_ids: Any, char_ids: Any) -> tuple[Tensor, Tensor | None]:
        return _embed_by_retrieval(model, input_ids, _reshape_char_ids(input_ids, char_ids, model.config.width))

    def list_frozen_modules(self, model: PreTrainedModel) -> list[nn.Module]:
        return [model.corrector, model.embedding]


def _build_projection(model: PreTrainedModel, backbone: PreTrainedModel) -> nn.Linear:
    return nn.Linear(model.config.embedding_size, backbone.get_input_embeddings().embedding_dim)


# By the value of `config.alignment`.
INPUT_STRATEGIES: dict[str | None, type[InputStrategy]] = {
    None: _CharacterStrategy,
    "regression": _RegressionStrategy,
    "retrieval": _RetrievalStrategy,
}
