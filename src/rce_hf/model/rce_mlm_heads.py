"""Heads that predict masked words. Both train on every word, and both score the dictionary in evaluation."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional

from .configuration_rce import RCEConfig
from .rce_alphabet import PAD, SPECIAL_TOKENS
from .rce_compaction import PackedWords, WordIndex, list_symbols
from .rce_cpu_backend import disable_cpu_autocast, pad_rows_to_multiple
from .rce_embedding import CharacterLayer, RCEEmbedding
from .rce_layers import (
    IGNORE_INDEX,
    MASKED_LOGIT,
    WeightKeyedCache,
    compute_sinusoids,
    copy_to_device,
    declare_lookup_table,
    gather_rows,
)

_DECODER_CHUNK_SIZE = 256
_DECODER_WORD_MULTIPLE = 8


def compute_mean_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Compute a cross-entropy that is zero, not NaN, when all labels are `IGNORE_INDEX`.

    Args:
        logits: Shape (..., class_count).
        labels: Shape (...).

    Returns:
        A float32 scalar.
    """
    total = functional.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), reduction="sum")
    return total / (labels != IGNORE_INDEX).sum().clamp(min=1)


class Dictionary(nn.Module):
    """The spelling and corpus count of each word that the tokenizer has an id for.

    Args:
        config: Gives `vocab_size` and `width`.
    """

    char_ids: Tensor
    counts: Tensor

    def __init__(self, config: RCEConfig) -> None:
        super().__init__()
        self.register_buffer("char_ids", torch.zeros(config.vocab_size, config.width, dtype=torch.int32))
        self.register_buffer("counts", torch.zeros(config.vocab_size, dtype=torch.int64))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.char_ids)
        nn.init.zeros_(self.counts)

    @property
    def word_mask(self) -> Tensor:
        """Which ids are words, not special tokens or padding, of shape (vocab_size,)."""
        return self.char_ids[:, 0] != PAD

    def compute_log_frequencies(self) -> Tensor:
        """Compute the unigram model.

        Returns:
            Log-probabilities of shape (vocab_size,).
        """
        return self.mask_non_words(self.counts.clamp(min=1).float().log()).log_softmax(0)

    def mask_non_words(self, logits: Tensor) -> Tensor:
        """Exclude the ids outside `word_mask`.

        Args:
            logits: Shape (..., vocab_size).

        Returns:
            The same shape.
        """
        return logits.masked_fill(~self.word_mask, MASKED_LOGIT)

    def check_initialized(self) -> None:
        """Raise a `ValueError` if the vocabulary has words whose spellings were never set."""
        if len(self.char_ids) > len(SPECIAL_TOKENS) and not self.word_mask.any():
            raise ValueError("This model's dictionary has no spellings. Call model.set_dictionary(tokenizer).")


class ContrastiveHead(nn.Module):
    """Selects the masked word among the words of the batch, by their vectors.

    Each candidate is weighted by its count in the batch, so the score estimates pointwise mutual information. Adding
    the dictionary's log-frequencies gives logits.

    Args:
        config: Gives `hidden_size` and `embedding_size`.
    """

    def __init__(self, config: RCEConfig) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        key_size = config.embedding_size
        self.context = nn.Sequential(
            nn.Linear(hidden_size, hidden_size), nn.GELU(), nn.LayerNorm(hidden_size), nn.Linear(hidden_size, key_size)
        )
        self.word = nn.Sequential(nn.Linear(key_size, key_size), nn.GELU(), nn.LayerNorm(key_size))
        self._dictionary_keys = WeightKeyedCache()

    def compute_loss(self, states: Tensor, word_index: WordIndex, vectors: Tensor, negative_mask: Tensor) -> Tensor:
        """Compute the in-batch softmax loss.

        Args:
            states: The hidden state of each target, of shape (target_count, hidden_size).
            word_index: The words of the batch.
            vectors: The vectors of the unique words, of shape (unique_count, embedding_size).
            negative_mask: The input positions that serve as negatives, of shape (batch_size, length).

        Returns:
            A scalar.
        """
        batch_size, length = negative_mask.shape
        target_positions, labels = word_index.target_indices.unbind(1)
        counts_by_text = torch.zeros(batch_size, len(vectors), device=states.device)
        counts_by_text = counts_by_text.scatter_add(1, word_index.word_indices, negative_mask.float())
        total_counts = counts_by_text.sum(0).scatter_add(0, labels.clamp(min=0), (labels != IGNORE_INDEX).float())
        # As negatives, a text's own words would teach the model that no word occurs twice.
        log_counts = (total_counts - counts_by_text).log().clamp(min=MASKED_LOGIT)
        scores = self._score_candidates(pad_rows_to_multiple(states), self.word(pad_rows_to_multiple(vectors)))
        logits = gather_rows(log_counts, target_positions // length).add_(scores[: len(states), : len(vectors)])
        return compute_mean_cross_entropy(logits, labels)

    def compute_logits(self, states: Tensor, dictionary: Dictionary, embedding: RCEEmbedding) -> Tensor:
        """Score the dictionary.

        Args:
            states: Shape (position_count, hidden_size).
            dictionary: The words to score.
            embedding: Computes their vectors.

        Returns:
            Shape (position_count, vocab_size).
        """
        # Embedding the dictionary takes a hundred times as long as encoding a sentence.
        keys = self._dictionary_keys.get(
            lambda: self.word(embedding(dictionary.char_ids)), embedding, self.word, dictionary
        )
        return self._score_candidates(states, keys) + dictionary.compute_log_frequencies()

    def _score_candidates(self, states: Tensor, keys: Tensor) -> Tensor:
        return (self.context(states) * keys.shape[1] ** -0.5) @ keys.T


class CharacterDecoder(nn.Module):
    """The paper's head: a transformer maps copies of a hidden state, one for each slot, to the word's symbols.

    The softmax covers the symbols of the batch or the dictionary, not the thousands of other scripts.

    Args:
        config: Gives `decoder_layers` and the `char_*` sizes.
    """

    def __init__(self, config: RCEConfig) -> None:
        super().__init__()
        self.width = config.width
        self.context = nn.Linear(config.hidden_size, config.char_hidden_size)
        self.layers = nn.ModuleList(CharacterLayer(config) for _ in range(config.decoder_layers))
        self.symbols = declare_lookup_table(nn.Linear(config.char_hidden_size, config.alphabet_size))

    def compute_loss(self, states: Tensor, word_index: WordIndex, vectors: Tensor, negative_mask: Tensor) -> Tensor:
        """Compute the mean cross-entropy of the targets' symbols.

        Args:
            states: The hidden state of each target, of shape (target_count, hidden_size).
            word_index: The words of the batch.
            vectors: Unused by this head.
            negative_mask: Unused by this head.

        Returns:
            A scalar.
        """
        rows = word_index.target_indices[:, 1]
        char_ids = gather_rows(word_index.unique_char_ids, rows.clamp(min=0)) * (rows != IGNORE_INDEX)[:, None]
        use_cpu_autocast = self.training and torch.is_autocast_enabled("cpu")
        with disable_cpu_autocast():
            return self.compute_spelling_loss(states, char_ids, word_index.symbol_ids, use_cpu_autocast)

    def compute_spelling_loss(
        self, states: Tensor, char_ids: Tensor, symbol_ids: Tensor | None = None, use_cpu_autocast: bool = False
    ) -> Tensor:
        """Compute the mean cross-entropy of the symbols of one word for each state.

        Args:
            states: Shape (word_count, hidden_size).
            char_ids: The words to predict, of shape (word_count, width).
            symbol_ids: The classes of the softmax, from `list_symbols`; by default the symbols in `char_ids`.
            use_cpu_autocast: Whether the layers run in bfloat16 on the CPU.

        Returns:
            A scalar.
        """
        symbol_ids = _list_symbols_on_host(char_ids) if symbol_ids is None else symbol_ids
        log_probabilities = self._compute_log_probabilities(states, symbol_ids, use_cpu_autocast)
        classes = self._map_to_classes(char_ids, symbol_ids)
        is_symbol = char_ids != PAD
        total = (log_probabilities.gather(2, classes[..., None])[..., 0] * is_symbol).sum()
        return -total / is_symbol.sum().clamp(min=1)

    def compute_logits(self, states: Tensor, dictionary: Dictionary, embedding: RCEEmbedding) -> Tensor:
        """Score each word of the dictionary by the sum of its symbols' log-probabilities.

        Args:
            states: Shape (position_count, hidden_size).
            dictionary: The words to score.
            embedding: Unused by this head.

        Returns:
            Shape (position_count, vocab_size).
        """
        symbol_ids = _list_symbols_on_host(dictionary.char_ids)
        is_symbol = dictionary.char_ids != PAD
        slot_offsets = torch.arange(self.width, device=symbol_ids.device) * len(symbol_ids)
        indices = (self._map_to_classes(dictionary.char_ids, symbol_ids) + slot_offsets)[is_symbol]
        lengths = is_symbol.sum(1)
        offsets = lengths.cumsum(0) - lengths
        logits = []
        for chunk in states.split(_DECODER_CHUNK_SIZE):
            table = self._compute_log_probabilities(chunk, symbol_ids).flatten(1).T.contiguous()
            logits.append(functional.embedding_bag(indices, table, offsets, mode="sum").T)
        return dictionary.mask_non_words(torch.cat(logits))

    def _map_to_classes(self, char_ids: Tensor, symbol_ids: Tensor) -> Tensor:
        """Return the index of each symbol in `symbol_ids`."""
        classes = torch.arange(len(symbol_ids), device=symbol_ids.device) * (symbol_ids != PAD)
        return gather_rows(classes.new_zeros(self.symbols.out_features).scatter(0, symbol_ids, classes), char_ids)

    def _compute_log_probabilities(self, states: Tensor, symbol_ids: Tensor, use_cpu_autocast: bool = False) -> Tensor:
        """Return shape (word_count, width, symbol_count)."""
        context = pad_rows_to_multiple(self.context(states), _DECODER_WORD_MULTIPLE if use_cpu_autocast else 1)
        # Every word gets all slots, since fewer would reveal its length.
        words = PackedWords.from_single_bucket(symbol_ids.new_ones(len(context), self.width))
        words.mask = None
        slots = (context[:, None] + compute_sinusoids(self.width, context.shape[1], states)).flatten(0, 1)
        with torch.autocast("cpu") if use_cpu_autocast else nullcontext():
            for layer in self.layers:
                slots = layer(slots, words)
        # `[PAD]` is the first class. Its repetitions only fill a static capacity.
        is_filler = (symbol_ids == PAD) & (torch.arange(len(symbol_ids), device=symbol_ids.device) > 0)
        bias = gather_rows(self.symbols.bias, symbol_ids).masked_fill(is_filler, MASKED_LOGIT)
        weight = gather_rows(self.symbols.weight, symbol_ids)
        logits = functional.linear(slots[: len(states) * self.width], weight, bias)
        return logits.float().log_softmax(1).unflatten(0, (-1, self.width))


@torch.compiler.disable
def _list_symbols_on_host(char_ids: Tensor) -> Tensor:
    return copy_to_device(torch.from_numpy(list_symbols(char_ids.cpu().numpy(), is_static=False)), char_ids.device)


MLM_HEAD_CLASSES: dict[str, type[ContrastiveHead | CharacterDecoder]] = {
    "contrastive": ContrastiveHead,
    "characters": CharacterDecoder,
}
