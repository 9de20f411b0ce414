"""`RCEEmbedding` and its components: the character transformer, the character CNN and the n-gram memory."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .configuration_rce import RCEConfig
from .rce_alphabet import BEG, PAD, SPECIAL_TOKENS, UNKNOWN_ID, Alphabet
from .rce_compaction import MIN_BUCKETED_WORDS, PackedWords, are_valid_spellings, deduplicate_words
from .rce_cpu_backend import (
    FastDropout,
    disable_cpu_autocast,
    is_exporting,
    prefers_onednn,
    prefers_static_shapes,
    use_onednn_matmul,
)
from .rce_layers import (
    ScaledEmbedding,
    compute_attention,
    compute_sinusoids,
    create_constant,
    declare_lookup_table,
    extract_letters,
    gather_rows,
    initialize_normal,
    is_letter,
)

# Hash version 1. Every product stays within int64, so all runtimes agree.
_HASH_MODULUS = 2**31 - 1
_HASH_BASE = 1_103_515_245

# Chunks bound the memory of inference. On the CPU they count unique words and also keep the activations in the cache.
_CPU_CHUNK_SIZE = 4096
_ACCELERATOR_CHUNK_SIZE = 32_768
# [BEG] and [END].
_MIN_SLOT_COUNT = 2
# A new highway layer passes on most of its input.
_HIGHWAY_GATE_OFFSET = 2


class CharacterLayer(nn.Module):
    """A post-norm transformer encoder layer over packed words.

    Args:
        config: Its `char_*` fields give the sizes and the dropout rate.
    """

    def __init__(self, config: RCEConfig) -> None:
        super().__init__()
        size = config.char_hidden_size
        self.head_count = config.char_heads
        # Not an `nn.Linear`: `encode_first_slots` reads the matrix, and would bypass an adapter around a module.
        self.qkv_weight = nn.Parameter(torch.empty(3 * size, size))
        self.qkv_bias = nn.Parameter(torch.empty(3 * size))
        self.attention_output = nn.Linear(size, size)
        self.attention_norm = nn.LayerNorm(size)
        self.expand = nn.Linear(size, config.char_intermediate_size)
        self.contract = nn.Linear(config.char_intermediate_size, size)
        self.output_norm = nn.LayerNorm(size)
        self.dropout = FastDropout(config.char_dropout)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.qkv_weight)
        nn.init.zeros_(self.qkv_bias)

    def forward(self, states: Tensor, words: PackedWords) -> Tensor:
        """Encode every slot.

        Args:
            states: Shape (slot_count, char_hidden_size).
            words: The layout of the slots.

        Returns:
            The shape of `states`.
        """
        projections = functional.linear(states, self.qkv_weight, self.qkv_bias).to(states.dtype)
        attended = []
        for bucket, mask in zip(words.split_slots(projections), words.get_attention_masks(), strict=True):
            query, key, value = (
                part.transpose(1, 2) for part in bucket.unflatten(2, (3, self.head_count, -1)).unbind(2)
            )
            attended.append(compute_attention(query, key, value, mask).transpose(1, 2).flatten(2))
        return self._apply_output_block(states, words.join_slots(attended))

    def encode_first_slots(self, states: Tensor, words: PackedWords) -> Tensor:
        """Compute the output of `forward` at `[BEG]` only.

        With one query per word, the key matrix folds into the query and the value matrix applies after pooling, so no
        slot needs a projection. The key's bias shifts all scores of a word equally, and cancels.

        Args:
            states: Shape (slot_count, char_hidden_size).
            words: The layout of the slots.

        Returns:
            Shape (word_count, char_hidden_size).
        """
        by_head = (self.head_count, -1)
        first_states = gather_rows(states, words.first_slots)
        query_weight, key_weight, value_weight = self.qkv_weight.chunk(3)
        query_bias, _, value_bias = self.qkv_bias.chunk(3)
        queries = functional.linear(first_states, query_weight, query_bias).unflatten(1, by_head)
        folded_queries = _multiply_per_head(queries, key_weight.unflatten(0, by_head))[:, None]
        scale = queries.shape[2] ** -0.5
        buckets = zip(
            words.split_words(folded_queries), words.split_slots(states), words.get_attention_masks(), strict=True
        )
        pooled = [
            compute_attention(query, slots[:, None], slots[:, None], mask, scale) for query, slots, mask in buckets
        ]
        values = _multiply_per_head(torch.cat(pooled).squeeze(1), value_weight.unflatten(0, by_head).mT)
        return self._apply_output_block(first_states, values.flatten(1) + value_bias)

    def _apply_output_block(self, states: Tensor, attended: Tensor) -> Tensor:
        states = self.attention_norm(states + self.dropout(self.attention_output(attended)))
        return self.output_norm(states + self.dropout(self.contract(self.expand(states).relu_())))


def _multiply_per_head(vectors: Tensor, matrices: Tensor) -> Tensor:
    """Multiply (word_count, head_count, input_size) by (head_count, input_size, output_size)."""
    return torch.bmm(vectors.transpose(0, 1), matrices).transpose(0, 1)


class LetterPositions(nn.Module):
    """Learned positions, counted from both ends of a word, because inflection has a fixed distance from the end.

    A typographic modifier shares the position of the letter after it, so `Rosa` and `rosa` are aligned.

    Args:
        config: Gives `width` and `char_hidden_size`.
    """

    def __init__(self, config: RCEConfig) -> None:
        super().__init__()
        self.from_start = ScaledEmbedding(config.width, config.char_hidden_size)
        self.from_end = ScaledEmbedding(config.width + 1, config.char_hidden_size)

    def forward(self, symbol_vectors: Tensor, words: PackedWords) -> Tensor:
        """Add position vectors.

        Args:
            symbol_vectors: Shape (slot_count, char_hidden_size).
            words: The layout of the slots.

        Returns:
            The shape of `symbol_vectors`.
        """
        letters = is_letter(words.char_ids).long()
        preceding_counts = letters.cumsum(1) - letters
        end_distances = words.pack(letters.sum(1, keepdim=True) - preceding_counts)
        start_distances = words.pack(preceding_counts)
        states = symbol_vectors + (self.from_start(start_distances) + self.from_end(end_distances)) / 2
        # The input at [BEG] is zeroed. It is the same for all words, and would make their outputs nearly equal.
        return states * (start_distances > 0)[:, None]


class SlotPositions(nn.Module):
    """The paper's sinusoidal positional encoding."""

    def forward(self, symbol_vectors: Tensor, words: PackedWords) -> Tensor:
        """Add position vectors.

        Args:
            symbol_vectors: Shape (slot_count, char_hidden_size).
            words: The layout of the slots.

        Returns:
            The shape of `symbol_vectors`.
        """
        width = words.char_ids.shape[1]
        positions = words.pack(torch.arange(width, device=symbol_vectors.device).expand_as(words.char_ids))
        sinusoids = compute_sinusoids(width, symbol_vectors.shape[1], symbol_vectors)
        return symbol_vectors + gather_rows(sinusoids, positions)


class CharacterTransformer(nn.Module):
    """The paper's Rich Character Embedding: a transformer over a word's symbols, pooled at `[BEG]`.

    Args:
        config: Its `char_*` fields give the architecture.
    """

    def __init__(self, config: RCEConfig) -> None:
        super().__init__()
        self.symbols = ScaledEmbedding(config.alphabet_size, config.char_hidden_size)
        self.positions = LetterPositions(config) if config.char_letter_positions else SlotPositions()
        self.layers = nn.ModuleList(CharacterLayer(config) for _ in range(config.char_layers))

    def forward(self, words: PackedWords) -> Tensor:
        """Encode words.

        Args:
            words: The spellings.

        Returns:
            Shape (word_count, char_hidden_size).
        """
        states = self.positions(self.symbols(words.pack(words.char_ids)), words)
        *inner_layers, last_layer = self.layers
        # Only the slot count is padded, so only these layers gain from CPU kernels that are compiled for a shape.
        if not words.has_padded_slot_count:
            kernel_context = disable_cpu_autocast()
        elif self.training:
            kernel_context = torch.autocast("cpu")
        else:
            kernel_context = use_onednn_matmul(states)
        with kernel_context:
            for layer in inner_layers:
                states = layer(states, words)
        return last_layer.encode_first_slots(states, words)  # type: ignore[operator]


class _Highway(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.transform = nn.Linear(size, size)
        self.gate = nn.Linear(size, size)

    def forward(self, features: Tensor) -> Tensor:
        gate = torch.sigmoid(self.gate(features) - _HIGHWAY_GATE_OFFSET)
        return gate * self.transform(features).relu() + (1 - gate) * features


class CharacterCNN(nn.Module):
    """The character CNN with highway layers of Kim et al. (2016), which the paper calls c2v.

    Filters of widths 1, 2, ... start at each symbol of a word, and read zeros past its end.

    Args:
        config: Its `cnn_*` fields give the architecture.
    """

    def __init__(self, config: RCEConfig) -> None:
        super().__init__()
        feature_count = sum(config.cnn_filters)
        self.symbols = ScaledEmbedding(config.alphabet_size, config.cnn_symbol_size)
        self.filters = nn.ModuleList(
            nn.Linear(span * config.cnn_symbol_size, filter_count)
            for span, filter_count in enumerate(config.cnn_filters, 1)
        )
        self.highways = nn.Sequential(*(_Highway(feature_count) for _ in range(config.cnn_highway_layers)))
        self.output = nn.Linear(feature_count, config.char_hidden_size)

    def forward(self, words: PackedWords) -> Tensor:
        """Encode words.

        Args:
            words: The spellings.

        Returns:
            Shape (word_count, char_hidden_size).
        """
        max_span = len(self.filters)
        symbol_size = self.symbols.embedding_dim
        width = words.char_ids.shape[1]
        padded_ids = functional.pad(words.char_ids, (0, max_span))
        window_ids = words.pack(torch.stack([padded_ids[:, shift : shift + width] for shift in range(max_span)], 2))
        windows = (self.symbols(window_ids) * (window_ids != PAD)[..., None]).flatten(1)
        responses = torch.cat([conv(windows[:, : span * symbol_size]) for span, conv in enumerate(self.filters, 1)], 1)
        if words.mask is not None:
            responses = responses.masked_fill(~words.pack(words.mask)[:, None], -torch.inf)
        # tanh is monotonic, so it can follow the maximum.
        pooled = torch.cat([bucket.max(1).values for bucket in words.split_slots(responses)]).tanh()
        return self.output(self.highways(pooled))


def hash_ngrams(char_ids: Tensor, lengths: tuple[int, ...], row_count: int, max_width: int) -> tuple[Tensor, Tensor]:
    """Map each word and its n-grams to rows of a table. Only the symbols that `is_letter` accepts count.

    Args:
        char_ids: Shape (word_count, width).
        lengths: The n-gram lengths, which count `[BEG]` and `[END]`.
        row_count: The size of the table.
        max_width: An upper bound of `width`, which is symbolic in an exported graph.

    Returns:
        The row indices, and a mask of the n-grams that exist. Both have shape (word_count, 1 + length_count * width):
        the whole word, then the n-grams by length and start.
    """
    width = char_ids.shape[1]
    max_length = max(lengths, default=1)
    symbols = functional.pad(extract_letters(char_ids), (0, max_length))

    powers = [_HASH_BASE**2 % _HASH_MODULUS]
    for _ in range(max_width - 1):
        powers.append(powers[-1] * _HASH_BASE % _HASH_MODULUS)
    factors = create_constant(tuple(powers), torch.int64, char_ids.device)[:width]
    hashes = [(symbols[:, :width] * factors).sum(1, keepdim=True) % _HASH_MODULUS]
    masks = [symbols[:, :1] != PAD]
    rolling_hashes = torch.zeros_like(symbols[:, :width])
    for length in range(1, max_length + 1):
        last_symbols = symbols[:, length - 1 : length - 1 + width]
        rolling_hashes = (rolling_hashes + last_symbols) * _HASH_BASE % _HASH_MODULUS
        if length in lengths:
            hashes.append(rolling_hashes)
            masks.append(last_symbols != PAD)
    return torch.cat(hashes, 1) % row_count, torch.cat(masks, 1)


class NgramMemory(nn.Module):
    """A table of hashed character n-grams, which stores lexical meaning. A word gets the mean of its rows.

    Args:
        config: Its `memory_*` fields and `embedding_size` give the table's shape.
    """

    learning_rate_group = "memory"

    def __init__(self, config: RCEConfig) -> None:
        super().__init__()
        self.lengths = tuple(sorted(set(config.memory_ngram_lengths)))
        self.width = config.width
        self.weight = nn.Parameter(torch.empty(config.memory_rows, config.embedding_size))
        declare_lookup_table(self)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialize_normal(self.weight, 0.02)

    def forward(self, words: PackedWords) -> Tensor:
        """Look up words.

        Args:
            words: The spellings.

        Returns:
            Shape (word_count, embedding_size), scaled like the output of a `ScaledEmbedding`.
        """
        row_indices, mask = hash_ngrams(words.char_ids, self.lengths, len(self.weight), self.width)
        ngram_counts = mask.sum(1)
        if is_exporting():
            totals = (mask[:, None].to(self.weight.dtype) @ gather_rows(self.weight, row_indices * mask))[:, 0]
        elif prefers_static_shapes(row_indices):
            totals = self._sum_padded_bags(row_indices, mask, words)
        else:
            indices = torch.from_numpy(np.extract(mask.numpy(), row_indices.numpy()))
            totals = self._sum_bags(indices, ngram_counts)
        return totals * self.weight.shape[1] ** 0.5 / ngram_counts.clamp(min=1)[:, None]

    def _sum_bags(self, indices: Tensor, bag_sizes: Tensor, weights: Tensor | None = None) -> Tensor:
        offsets = bag_sizes.cumsum(0) - bag_sizes
        return functional.embedding_bag(indices, self.weight, offsets, mode="sum", per_sample_weights=weights)

    def _sum_padded_bags(self, row_indices: Tensor, mask: Tensor, words: PackedWords) -> Tensor:
        """Use one lookup for all buckets, since the backward pass of each allocates a gradient of the whole table."""
        full_width = words.char_ids.shape[1]
        entries = []
        bag_sizes = []
        for bucket, (_, width) in zip(
            words.split_words(torch.stack([row_indices, mask], 2)), words.buckets, strict=True
        ):
            # A word of `width` slots has at most `width - length + 1` n-grams of each length.
            parts = [bucket[:, :1]]
            for index, length in enumerate(self.lengths):
                parts.append(bucket.narrow(1, 1 + index * full_width, max(width - length + 1, 0)))
            bags = torch.cat(parts, 1)
            entries.append(bags.flatten(0, 1))
            bag_sizes.append(bags.new_full(bags.shape[:1], bags.shape[1]))
        indices, weights = torch.cat(entries).unbind(1)
        return self._sum_bags(indices, torch.cat(bag_sizes), weights.to(self.weight.dtype))


class RCEEmbedding(nn.Module):
    """A replacement for `nn.Embedding` that computes each word's vector from its spelling.

    The outputs of the character transformer and the character CNN are concatenated, and the n-gram memory is added.

    Args:
        config: The architecture; by default that of `RCEConfig()`.
    """

    learning_rate_group = "embedding"

    def __init__(self, config: RCEConfig | None = None) -> None:
        super().__init__()
        config = config or RCEConfig(backbone=None)
        config.validate_fields()
        self.embedding_dim = config.embedding_size
        self.alphabet = Alphabet(config.width, config.hangul)
        self.width = config.width
        self.alphabet_size = len(self.alphabet)
        self._special_char_ids = tuple(map(tuple, self.alphabet.spell_special_tokens().tolist()))
        self.transformer = CharacterTransformer(config) if config.use_transformer else None
        self.cnn = CharacterCNN(config) if config.use_cnn else None
        concatenated_size = config.char_hidden_size * len(self._get_networks())
        needs_projection = concatenated_size not in (0, self.embedding_dim)
        self.merge = nn.Linear(concatenated_size, self.embedding_dim) if needs_projection else nn.Identity()
        self.memory = NgramMemory(config) if config.use_memory else None

    def forward(self, char_ids: Tensor, is_deduplicated: bool = False) -> Tensor:
        """Compute word vectors.

        Args:
            char_ids: Spellings of shape (..., width).
            is_deduplicated: Whether `char_ids` are validated rows from `deduplicate_words`, whose `is_static` followed
                `prefers_static_shapes`. They are then encoded without synchronization.

        Returns:
            Shape (..., embedding_dim). Padding gets a vector of zeros.
        """
        if char_ids.shape[-1] != self.width:
            raise ValueError(
                f"Expected char_ids with a last axis of {self.width}, but got shape {tuple(char_ids.shape)}. "
                "Pass the char_ids of the tokenizer that was saved with this model."
            )
        rows = char_ids.reshape(-1, self.width)
        if is_deduplicated:
            vectors = self._encode_unique_rows(rows)
        elif is_exporting():
            vectors = self._encode_for_export(rows)
        elif torch.compiler.is_compiling():
            vectors = self._encode_rows(rows)
        elif not len(rows):
            vectors = self._encode_rows(rows.new_zeros(1, self.width))[:0]
        elif len(rows) < MIN_BUCKETED_WORDS and not self.training:
            # Among a few words, finding the duplicates costs more than encoding them.
            self.validate_spellings(rows)
            vectors = self._encode_unique_rows(rows)
        elif rows.is_cpu or len(rows) <= _ACCELERATOR_CHUNK_SIZE:
            vectors = self._encode_rows(rows)
        else:
            vectors = torch.cat([self._encode_rows(chunk) for chunk in rows.split(_ACCELERATOR_CHUNK_SIZE)])
        return vectors.view(*char_ids.shape[:-1], self.embedding_dim)

    def validate_spellings(self, char_ids: Tensor) -> None:
        """Raise a `ValueError` unless each row is padding or a word of this model's alphabet.

        Args:
            char_ids: Shape (word_count, width).
        """
        if not are_valid_spellings(char_ids, self.alphabet_size).numpy(force=True):
            raise ValueError(
                f"These char_ids are not spellings in this model's alphabet (version {BEG}, hangul="
                f"{self.alphabet.hangul!r}). Use the tokenizer that was saved with this model."
            )

    def resolve_spellings(self, input_ids: Tensor | None, char_ids: Tensor | None) -> Tensor:
        """Return the spellings that the model reads. A special id overrides its spelling, so a masked word never leaks.

        Args:
            input_ids: Shape (..., length), or None to leave `char_ids` unchanged.
            char_ids: Shape (..., length, width), or (..., length * width) from transformers' multiple-choice collator.

        Returns:
            Shape (..., length, width).
        """
        if char_ids is None:
            raise ValueError(
                "An RCE model reads words from char_ids, which are missing. Pass all of the tokenizer's outputs, "
                "as in model(**tokenizer(text, return_tensors='pt')), and keep the char_ids column of a data set."
            )
        if input_ids is None:
            return char_ids
        shape = (*input_ids.shape, self.width)
        if char_ids.shape != shape and char_ids.shape != (*shape[:-2], shape[-2] * shape[-1]):
            raise ValueError(
                f"char_ids of shape {tuple(char_ids.shape)} do not fit input_ids of shape {tuple(input_ids.shape)} and "
                f"this model's width of {shape[-1]}. Use the tokenizer that was saved with this model, and pad and "
                "slice the two together."
            )
        is_special = (input_ids < len(SPECIAL_TOKENS)) & (input_ids != UNKNOWN_ID)
        special_rows = create_constant(self._special_char_ids, char_ids.dtype, char_ids.device)
        overrides = gather_rows(special_rows, input_ids * is_special)
        return torch.where(is_special[..., None], overrides, char_ids.reshape(shape))

    def _get_networks(self) -> list[nn.Module]:
        return [network for network in (self.transformer, self.cnn) if network is not None]

    def _encode_for_export(self, rows: Tensor) -> Tensor:
        """A graph has a fixed number of buckets, so all unique words get the slot count of the longest."""
        is_used_slot = (rows.amax(0) != PAD) | (torch.arange(self.width, device=rows.device) < _MIN_SLOT_COUNT)
        trimmed_rows = rows.index_select(1, is_used_slot.nonzero()[:, 0]).long()
        unique_rows, inverse_indices = trimmed_rows.unique(dim=0, return_inverse=True)
        if torch.compiler.is_exporting():
            torch._check(unique_rows.shape[0] >= 1)
            torch._check(unique_rows.shape[1] >= _MIN_SLOT_COUNT)
        return gather_rows(self._encode_packed(PackedWords.from_single_bucket(unique_rows)), inverse_indices)

    def _encode_rows(self, rows: Tensor) -> Tensor:
        unique_rows, inverse_indices = self._deduplicate_rows(rows, prefers_static_shapes(rows))
        return gather_rows(self._encode_unique_rows(unique_rows), inverse_indices)

    @torch.compiler.disable
    def _deduplicate_rows(self, rows: Tensor, is_static: bool) -> tuple[Tensor, Tensor]:
        unique_rows, inverse_indices = deduplicate_words(rows, is_static)
        self.validate_spellings(unique_rows)
        # A compiled caller then needs no second compilation when the capacity first changes.
        torch._dynamo.maybe_mark_dynamic(unique_rows, 0)
        torch._dynamo.maybe_mark_dynamic(inverse_indices, 0)
        return unique_rows, inverse_indices

    def _encode_unique_rows(self, rows: Tensor) -> Tensor:
        if not prefers_static_shapes(rows):
            pad_slot_count = torch.is_autocast_enabled("cpu") if self.training else prefers_onednn()
            chunks = [PackedWords.from_exact_lengths(chunk, pad_slot_count) for chunk in rows.split(_CPU_CHUNK_SIZE)]
        elif len(rows) < MIN_BUCKETED_WORDS:
            chunks = [PackedWords.from_single_bucket(rows)]
        else:
            chunks = [PackedWords.from_static_buckets(rows)]
        with disable_cpu_autocast():
            vectors = [self._encode_packed(words) for words in chunks]
        return vectors[0] if len(vectors) == 1 else torch.cat(vectors)

    def _encode_packed(self, words: PackedWords) -> Tensor:
        outputs = [network(words) for network in self._get_networks()]
        vectors = self.merge(torch.cat(outputs, 1)) if outputs else 0
        if self.memory is not None:
            vectors = vectors + self.memory(words)
        return vectors * (words.char_ids[:, :1] != PAD)
