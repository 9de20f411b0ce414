"""The base class of the tokenizers that return `char_ids`, and the cached word encoding of `RCETokenizer`.

A "sample" is one input of a batch: a text, a list of words, or a tuple of two of these.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Encoding, Tokenizer
from transformers import BatchEncoding, TokenizersBackend
from transformers.tokenization_utils_base import PaddingStrategy, TruncationStrategy

from .rce_alphabet import (
    BYTES_PER_ID,
    CLS_ID,
    PACKED_DTYPE,
    PAD,
    PAD_ID,
    SEP_ID,
    SPECIAL_TOKENS,
    UNKNOWN_ID,
    Alphabet,
    normalize_word,
)
from .rce_serialization import (
    OPTIONAL_TOKENIZER_FILES,
    RCESerializationMixin,
    check_no_conflicting_code_files,
    remove_stale_files,
)

Sample = str | Sequence[str] | Sequence[Sequence[str]]

# For fewer samples, the base class pads faster than numpy.
_MIN_VECTORIZED_SAMPLES = 8
_MAX_CACHE_BYTES = 1 << 25
# A call with one of these options needs the Rust backend.
_BACKEND_OPTIONS = ("is_split_into_words", "return_overflowing_tokens", "return_special_tokens_mask", "return_length")
_SPECIAL_TOKEN_OFFSETS = [(0, 0)]


class SpellingTokenizer(RCESerializationMixin, TokenizersBackend):
    """The base class of the tokenizers that return `char_ids`. A subclass sets `alphabet`."""

    alphabet: Alphabet

    @property
    def width(self) -> int:
        """The number of symbols in a row of `char_ids`."""
        return self.alphabet.width

    @property
    def hangul(self) -> str:
        """How Korean syllables are spelled."""
        return self.alphabet.hangul

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> tuple[str, ...]:
        """Save the tokenizer and the code files, and remove the optional files of an earlier tokenizer.

        Args:
            save_directory: The directory to write.
            *args: Passed to the base class.
            **kwargs: Passed to the base class.

        Returns:
            The paths of the tokenizer's files.
        """
        check_no_conflicting_code_files(save_directory)
        stale_files = () if kwargs.get("filename_prefix") else OPTIONAL_TOKENIZER_FILES
        with remove_stale_files(Path(save_directory), stale_files):
            return super().save_pretrained(save_directory, *args, **kwargs)

    def _collect_samples(self, text: Any, text_pair: Any, is_split_into_words: bool) -> tuple[list[Sample], bool]:
        """Return the samples of a call, and whether `text` is a batch."""
        is_batch = isinstance(text, list | tuple)
        if is_batch and is_split_into_words:
            is_batch = bool(text) and isinstance(text[0], list | tuple)
        if not is_batch:
            text = [text]
            text_pair = [text_pair] if text_pair else None
        if text_pair is None:
            return list(text), is_batch
        if isinstance(text_pair, str) or len(text_pair) != len(text):
            raise ValueError(f"text_pair must be a list with one entry for each of the {len(text)} texts.")
        return list(zip(text, text_pair, strict=True)), is_batch

    @staticmethod
    def _remove_batch_dimension(encoding: BatchEncoding) -> None:
        """Unwrap the lists of a single sample in place, unless it may have overflowed into several rows."""
        if "overflow_to_sample_mapping" not in encoding:
            encoding.data = {key: value if key == "length" else value[0] for key, value in encoding.items()}

    def pad(
        self,
        encoded_inputs: Any,
        padding: bool | str | PaddingStrategy = True,
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        return_attention_mask: bool | None = None,
        return_tensors: str | None = None,
        verbose: bool = True,
    ) -> BatchEncoding:
        """Pad as the base class does, and pad `char_ids` to the same length on the same side.

        Args:
            encoded_inputs: One encoded sample, a list of them, or a mapping of batched columns.
            padding: The padding strategy.
            max_length: The padded length for `padding="max_length"`.
            pad_to_multiple_of: Rounds the padded length up to a multiple of this.
            padding_side: `"right"` or `"left"`. None uses the tokenizer's setting.
            return_attention_mask: Whether to return `attention_mask`.
            return_tensors: `"pt"`, `"np"` or None.
            verbose: Whether to log warnings.

        Returns:
            The padded columns. `char_ids` has shape (batch_size, length, width), or (length, width) for one sample.
        """
        pad_columns = partial(
            super().pad,
            padding=padding,
            max_length=max_length,
            pad_to_multiple_of=pad_to_multiple_of,
            padding_side=padding_side,
            return_attention_mask=return_attention_mask,
            verbose=verbose,
        )
        if not isinstance(encoded_inputs, Mapping) and len(encoded_inputs):
            encoded_inputs = {key: [example[key] for example in encoded_inputs] for key in encoded_inputs[0]}
        if "char_ids" not in encoded_inputs or "input_ids" not in encoded_inputs:
            return pad_columns(encoded_inputs, return_tensors=return_tensors)
        columns = dict(encoded_inputs)
        char_ids = columns.pop("char_ids")
        _check_equal_lengths([char_ids], [columns["input_ids"]])
        if not len(char_ids):
            return pad_columns(encoded_inputs, return_tensors=return_tensors)
        first_item = columns["input_ids"][0]
        is_batch = isinstance(first_item, list) or np.ndim(first_item) > 0
        if is_batch:
            _check_equal_lengths(char_ids, columns["input_ids"])

        # For lists, this module's `convert_to_tensors` is several times faster than the base class's conversion.
        tensor_type = return_tensors if isinstance(first_item, list) else None
        side = padding_side or self.padding_side
        is_default_padding = padding in (True, "longest") and max_length is None and return_attention_mask is None
        if tensor_type and is_default_padding and len(char_ids) >= _MIN_VECTORIZED_SAMPLES:
            padded = self._pad_to_arrays(columns, pad_to_multiple_of or 1, side)
        else:
            padded = pad_columns(columns, return_tensors=None if tensor_type else return_tensors)
        input_ids = padded["input_ids"]
        if not is_batch:
            char_ids = self._pad_char_ids([char_ids], [input_ids], side)[0]
        elif len(set(map(len, input_ids))) > 1 or (isinstance(input_ids, list) and not tensor_type):
            pairs = zip(char_ids, input_ids, strict=True)
            char_ids = [self._pad_char_ids([rows], [sample_ids], side)[0] for rows, sample_ids in pairs]
        else:
            char_ids = self._pad_char_ids(char_ids, input_ids, side)
        padded["char_ids"] = torch.from_numpy(char_ids) if torch.is_tensor(input_ids) else char_ids
        if tensor_type and not isinstance(char_ids, list):
            model_inputs = {key: padded[key] for key in self.model_input_names if key in padded}
            padded.update(convert_to_tensors(model_inputs, tensor_type))
        return padded.convert_to_tensors(tensor_type)

    def _pad_to_arrays(self, columns: dict[str, Any], multiple: int, side: str) -> BatchEncoding:
        """Pad lists to the longest, as the base class does, but without its loop over the samples."""
        lengths = np.array([len(ids) for ids in columns["input_ids"]])
        padded_length = lengths.max() + -lengths.max() % multiple
        is_token = np.arange(padded_length) < lengths[:, None]
        if side == "left":
            is_token = is_token[:, ::-1]
        padding_values = {
            "input_ids": self.pad_token_id,
            "attention_mask": 0,
            "token_type_ids": self.pad_token_type_id,
            "special_tokens_mask": 1,
        }
        padded = dict(columns)
        for key in padding_values.keys() & columns.keys():
            padded[key] = np.full(is_token.shape, padding_values[key], np.int64)
            padded[key][is_token] = np.fromiter(chain.from_iterable(columns[key]), np.int64)
        if "attention_mask" in self.model_input_names:
            padded.setdefault("attention_mask", is_token.astype(np.int64))
        return BatchEncoding(padded)

    def _pad_char_ids(self, char_ids: Sequence[Any], padded_input_ids: Sequence[Any], side: str) -> np.ndarray:
        """Pad each sample's `char_ids` into one array of shape (batch_size, length, width)."""
        padded = np.full((len(padded_input_ids), len(padded_input_ids[0]), self.width), PAD, np.int32)
        for padded_rows, rows in zip(padded, char_ids, strict=True):
            if len(rows):
                positions = slice(len(rows)) if side == "right" else slice(-len(rows), None)
                padded_rows[positions] = np.asarray(rows)
        return padded


def _check_equal_lengths(char_id_sequences: Iterable[Any], input_id_sequences: Iterable[Any]) -> None:
    for char_ids, input_ids in zip(char_id_sequences, input_id_sequences, strict=True):
        if len(char_ids) != len(input_ids):
            raise ValueError(
                f"char_ids has length {len(char_ids)}, but input_ids has length {len(input_ids)}. "
                "Slice or filter both columns in the same way."
            )


def convert_to_tensors(columns: Mapping[str, Any], tensor_type: str) -> dict[str, np.ndarray | torch.Tensor]:
    """Convert the columns of a batch to tensors.

    Args:
        columns: Arrays, or lists of integers whose rows have equal lengths.
        tensor_type: `"pt"` for torch tensors. Any other value gives NumPy arrays.

    Returns:
        The columns with unchanged shapes. Lists become int64.
    """
    arrays = {key: np.asarray(rows, np.int64) if isinstance(rows, list) else rows for key, rows in columns.items()}
    return {key: torch.as_tensor(array) if tensor_type == "pt" else array for key, array in arrays.items()}


class _BoundedCache(dict[str, bytes]):
    """A cache that is cleared when full. A hit is a plain `dict` lookup, several times faster than `lru_cache`."""

    def __init__(self, compute_value: Callable[[str], bytes]) -> None:
        self._compute_value = compute_value
        self._byte_count = 0

    def __missing__(self, key: str) -> bytes:
        value = self._compute_value(key)
        if self._byte_count > _MAX_CACHE_BYTES:
            self.clear()
            self._byte_count = 0
        self._byte_count += len(key) + len(value)
        self[key] = value
        return value


class Lexicon:
    """Encodes each word as a packed row: its dictionary id, then its spelling. Rows are bytes, which concatenate fast.

    Args:
        alphabet: Spells the words.
        word_pattern: The regular expression that matches words.
        lowercase: Whether to lower-case words.
        turkic_casing: Whether lower-casing maps I to ı and İ to i.
        dictionary: The backend that has the ids of dictionary words and added tokens.
    """

    def __init__(
        self, alphabet: Alphabet, word_pattern: str, lowercase: bool, turkic_casing: bool, dictionary: Tokenizer
    ) -> None:
        self._alphabet = alphabet
        self._word_pattern = word_pattern
        self._lowercase = lowercase
        self._turkic_casing = turkic_casing
        self._dictionary = dictionary
        self._word_cache = _BoundedCache(self._pack_word)
        self._chunk_cache = _BoundedCache(self._pack_chunk)
        self.added_tokens = [token.content for token in dictionary.get_added_tokens_decoder().values()]
        self.bytes_per_row = BYTES_PER_ID * (1 + alphabet.width)
        spellings = alphabet.spell_special_tokens()
        # Shape (special_token_count, 1 + width).
        self.special_rows = np.column_stack([np.arange(len(spellings)), spellings]).astype(PACKED_DTYPE)

    @cached_property
    def _word_regex(self) -> re.Pattern[str]:
        return re.compile(self._word_pattern)

    @cached_property
    def split_words(self) -> Callable[[str], list[str]]:
        """The function that splits a text into words."""
        return self._word_regex.findall

    def find_word_offsets(self, text: str) -> list[tuple[int, int]]:
        """Locate the words of a text.

        Args:
            text: The text to split.

        Returns:
            The start and end offset of each word.
        """
        return list(map(re.Match.span, self._word_regex.finditer(text)))

    def pack_words(self, words: Iterable[str]) -> bytes:
        """Encode words without splitting them.

        Args:
            words: Strings, each of which is treated as one word.

        Returns:
            One packed row per string.
        """
        return b"".join(map(self._word_cache.__getitem__, words))

    def pack_text(self, text: str) -> bytes:
        """Split a text into words and encode them.

        Args:
            text: The text to encode.

        Returns:
            One packed row per word.
        """
        # No word contains whitespace, so the result for each whitespace-separated chunk can be cached.
        return b"".join(map(self._chunk_cache.__getitem__, text.split()))

    def view_rows(self, packed_rows: bytes) -> np.ndarray:
        """View packed rows as an array, without copying.

        Args:
            packed_rows: The concatenated rows.

        Returns:
            An int32 array of shape (word_count, 1 + width).
        """
        return np.frombuffer(packed_rows, PACKED_DTYPE).reshape(-1, 1 + self._alphabet.width)

    def unpack_rows(self, packed_rows: bytes) -> tuple[np.ndarray, np.ndarray]:
        """Convert packed rows to model inputs.

        Args:
            packed_rows: The concatenated rows.

        Returns:
            `input_ids` (int64) of shape (word_count,), and `char_ids` (int32) of shape (word_count, width).
        """
        rows = self.view_rows(packed_rows)
        return rows[:, 0].astype(np.int64), rows[:, 1:].copy()

    def _pack_word(self, word: str) -> bytes:
        word = normalize_word(word, self._lowercase, self._turkic_casing)
        word_id = None if word in SPECIAL_TOKENS else self._dictionary.token_to_id(word)
        return (word_id or UNKNOWN_ID).to_bytes(BYTES_PER_ID, "little") + self._alphabet.spell_packed(word)

    def _pack_chunk(self, chunk: str) -> bytes:
        words = [chunk] if chunk.isascii() and chunk.isalnum() else self.split_words(chunk)
        return self._pack_word(chunk) if len(words) == 1 else self.pack_words(words)


class WordEncoding(BatchEncoding):
    """A `BatchEncoding` whose `tokens()` are the words of the text, including those outside the dictionary.

    Attributes:
        compute_encodings: Runs the backend on first use of `encodings`, because most callers never need offsets.
        samples: The input of each row.
        is_split_into_words: Whether the samples are lists of words.
        lowercase: Whether the tokenizer lower-cases words.
        turkic_casing: Whether it does so with Turkic casing.
    """

    compute_encodings: Callable[[], list[Encoding]] | None = None
    samples: Sequence[Sample] = ()
    is_split_into_words = False
    lowercase = False
    turkic_casing = False
    _cached_encodings: list[Encoding] | None

    @property
    def _encodings(self) -> list[Encoding] | None:
        if compute_encodings := self.compute_encodings:
            self._cached_encodings = compute_encodings()
            self.compute_encodings = None
        return self._cached_encodings

    @_encodings.setter
    def _encodings(self, encodings: list[Encoding] | None) -> None:
        self._cached_encodings = encodings

    @property
    def n_sequences(self) -> int | None:
        """The number of texts per sample."""
        return self._encodings[0].n_sequences if self._encodings else None

    def tokens(self, batch_index: int = 0) -> list[str]:
        """List the tokens of one row.

        Args:
            batch_index: The row's index.

        Returns:
            The special token or the normalized word at each position.
        """
        backend_tokens = super().tokens(batch_index)
        encoding = self[batch_index]
        words = extract_words(encoding, encoding.offsets, self.samples[batch_index], self.is_split_into_words)
        return [
            normalize_word(word, self.lowercase, self.turkic_casing) if token == SPECIAL_TOKENS[UNKNOWN_ID] else token
            for token, word in zip(backend_tokens, words, strict=True)
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cached_encodings": self._encodings, "compute_encodings": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)


def extract_words(
    encoding: Encoding, offsets: list[tuple[int, int]], sample: Any, is_split_into_words: bool
) -> list[str]:
    """Slice the text of each position out of a sample.

    Args:
        encoding: The backend's output for the sample.
        offsets: The start and end offset of each position.
        sample: A text, a list of words, or a tuple of two of these.
        is_split_into_words: Whether the sample consists of lists of words.

    Returns:
        One string per position. It is empty where the tokenizer inserted a token.
    """
    if isinstance(sample, str):
        return [sample[start:end] for start, end in offsets]
    if is_split_into_words:
        word_lists = [sample] if not sample or isinstance(sample[0], str) else sample
        return [
            "" if word_id is None else word_lists[sequence_id or 0][word_id][start:end]
            for sequence_id, word_id, (start, end) in zip(
                encoding.sequence_ids, encoding.word_ids, offsets, strict=True
            )
        ]
    positions = zip(encoding.sequence_ids, offsets, strict=True)
    return [sample[sequence_id or 0][start:end] for sequence_id, (start, end) in positions]


def encode_without_backend(
    tokenizer: SpellingTokenizer, samples: list[Sample], options: dict[str, Any]
) -> tuple[list[bytes], dict[str, Any]] | None:
    """Encode, truncate and pad from the lexicon's cache alone. This is the fast path of `RCETokenizer`.

    Args:
        tokenizer: An `RCETokenizer`.
        samples: The samples of the batch.
        options: The keyword arguments of `_encode_plus`.

    Returns:
        Each sample's packed rows and the other output columns, or None if the call needs the backend.
    """
    if any(map(options.get, _BACKEND_OPTIONS)):
        return None
    segments = _pack_segments(tokenizer, samples, options)
    if not segments:
        return None
    lexicon = tokenizer.lexicon
    bytes_per_row = lexicon.bytes_per_row
    lengths = [(len(first) + len(second)) // bytes_per_row for first, second in segments]
    tokenizer._eventual_warn_about_too_long_sequence(
        range(max(lengths)), options.get("max_length"), options.get("verbose", True)
    )
    padded_length = _compute_padded_length(max(lengths), options)
    padding_row = lexicon.special_rows[PAD_ID].tobytes()
    pads_left = (options.get("padding_side") or tokenizer.padding_side) == "left"

    packed_samples = []
    token_type_ids = []
    attention_mask = []
    offset_mapping = []
    for sample, (first, second), length in zip(samples, segments, lengths, strict=True):
        padding_length = max(padded_length - length, 0)
        left = padding_length if pads_left else 0
        right = padding_length - left
        first_length = len(first) // bytes_per_row
        packed_samples.append(padding_row * left + first + second + padding_row * right)
        token_type_ids.append([0] * (left + first_length) + [1] * (length - first_length) + [0] * right)
        attention_mask.append([0] * left + [1] * length + [0] * right)
        if options.get("return_offsets_mapping"):
            offsets = _compute_offsets(lexicon, sample, options)
            offset_mapping.append(_SPECIAL_TOKEN_OFFSETS * left + offsets + _SPECIAL_TOKEN_OFFSETS * right)
    optional_columns = {"token_type_ids": token_type_ids, "attention_mask": attention_mask}
    columns: dict[str, Any] = {
        name: column for name, column in optional_columns.items() if _is_requested(name, tokenizer, options)
    }
    if offset_mapping:
        columns["offset_mapping"] = offset_mapping
    return packed_samples, columns


def _pack_segments(
    tokenizer: SpellingTokenizer, samples: list[Sample], options: dict[str, Any]
) -> list[tuple[bytes, bytes]] | None:
    """The truncated rows of each sample's first and second text, with special tokens. None if the backend is needed."""
    lexicon = tokenizer.lexicon
    is_pair = bool(samples) and isinstance(samples[0], tuple)
    if is_pair and not all(isinstance(sample, tuple) and len(sample) == 2 for sample in samples):
        return None
    texts: list[Any] = [text for sample in samples for text in sample] if is_pair else samples
    if not all(isinstance(text, str) for text in texts):
        return None
    joined_texts = "\n".join(texts)
    if any(token in joined_texts for token in lexicon.added_tokens):
        return None

    cls_row = b""
    sep_row = b""
    if options.get("add_special_tokens", True):
        cls_row = lexicon.special_rows[CLS_ID].tobytes()
        sep_row = lexicon.special_rows[SEP_ID].tobytes()
    packed_texts = list(map(lexicon.pack_text, texts))
    strategy = options.get("truncation_strategy", TruncationStrategy.DO_NOT_TRUNCATE)
    if strategy != TruncationStrategy.DO_NOT_TRUNCATE:
        separator_count = 2 if is_pair else 1
        max_bytes = options["max_length"] * lexicon.bytes_per_row - len(cls_row) - len(sep_row) * separator_count
        truncation_needs_backend = (
            is_pair
            or max_bytes <= 0
            or strategy == TruncationStrategy.ONLY_SECOND
            or options.get("return_offsets_mapping")
        )
        if truncation_needs_backend:
            packed_samples = map(bytes.__add__, packed_texts[::2], packed_texts[1::2]) if is_pair else packed_texts
            if max(map(len, packed_samples), default=0) > max_bytes:
                return None
        elif tokenizer.truncation_side == "right":
            packed_texts = [rows[:max_bytes] for rows in packed_texts]
        else:
            packed_texts = [rows[-max_bytes:] for rows in packed_texts]
    if is_pair:
        pairs = zip(packed_texts[::2], packed_texts[1::2], strict=True)
        return [(cls_row + first + sep_row, second + sep_row) for first, second in pairs]
    return [(cls_row + rows + sep_row, b"") for rows in packed_texts]


def _compute_offsets(lexicon: Lexicon, sample: Any, options: dict[str, Any]) -> list[tuple[int, int]]:
    """The offsets of a text or a pair of texts, without padding."""
    special_offsets = _SPECIAL_TOKEN_OFFSETS if options.get("add_special_tokens", True) else []
    texts = (sample,) if isinstance(sample, str) else sample
    offsets = [*special_offsets]
    for text in texts:
        offsets += lexicon.find_word_offsets(text) + special_offsets
    return offsets


def _compute_padded_length(longest_length: int, options: dict[str, Any]) -> int:
    strategy = options.get("padding_strategy", PaddingStrategy.DO_NOT_PAD)
    if strategy == PaddingStrategy.DO_NOT_PAD:
        return 0
    length = options["max_length"] if strategy == PaddingStrategy.MAX_LENGTH else longest_length
    multiple = options.get("pad_to_multiple_of") or 1
    return length + -length % multiple


def _is_requested(column_name: str, tokenizer: SpellingTokenizer, options: dict[str, Any]) -> bool:
    is_requested = options.get(f"return_{column_name}")
    return column_name in tokenizer.model_input_names if is_requested is None else is_requested
