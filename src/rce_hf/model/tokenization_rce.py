"""`RCETokenizer`, which splits text into words and returns one dictionary id and one spelling per word."""

import copy
import itertools
import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from tokenizers import AddedToken, Encoding, Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import BatchEncoding, PreTrainedTokenizer, PreTrainedTokenizerBase
from transformers.utils import to_py_obj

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
    build_word_pattern,
    check_alphabet_version,
    normalize_word,
)
from .rce_word_encoding import (
    Lexicon,
    Sample,
    SpellingTokenizer,
    WordEncoding,
    convert_to_tensors,
    encode_without_backend,
    extract_words,
)

# Truncation and padding are state of the Rust tokenizer, which each call overwrites.
_BACKEND_LOCK = threading.Lock()
# The caches are stored outside the tokenizer. Otherwise each call would change its `datasets` fingerprint.
_LEXICONS: "WeakKeyDictionary[RCETokenizer, Lexicon]" = WeakKeyDictionary()
# The saved `alphabet_version` of a tokenizer that lower-cases with Turkic casing. Releases that would ignore
# `turkic_casing` refuse this value.
_TURKIC_ALPHABET_VERSION = f"{ALPHABET_VERSION}+turkic"
_DEFAULT_MAX_LENGTH = 512


class _PythonBackendMarker(PreTrainedTokenizer):
    """Keeps `isinstance(tokenizer, PreTrainedTokenizer)` true without initializing the Python backend."""

    def __init__(self, **kwargs: Any) -> None:
        PreTrainedTokenizerBase.__init__(self, **kwargs)


class RCETokenizer(SpellingTokenizer, _PythonBackendMarker):
    """Splits text into words, and returns `input_ids` and `char_ids` for them.

    Args:
        vocab: The dictionary: the words that a masked-LM head can predict. It does not limit the model's input.
        width: Symbols per row of `char_ids`.
        do_lower_case: Whether to lower-case words.
        turkic_casing: Whether I pairs with ı and İ with i, as in Turkish and Azerbaijani.
        hangul: `"imf"` (initial, medial and final jamo), `"cv"` (consonants and vowels) or `"syllable"`.
        word_characters: Punctuation to treat as letters, such as `"'-"`.
        alphabet_version: The version of a saved tokenizer. An unsupported one raises `ValueError`.
        **kwargs: Passed to `TokenizersBackend`.
    """

    vocab_files_names = {"tokenizer_file": "tokenizer.json"}
    model_input_names = ["input_ids", "char_ids", "token_type_ids", "attention_mask"]
    model = models.WordPiece
    _auto_class = "AutoTokenizer"
    # For tokenizers that were pickled without this attribute.
    turkic_casing = False

    def __init__(
        self,
        vocab: Iterable[str] | Mapping[str, int] | None = None,
        *,
        width: int = DEFAULT_WIDTH,
        do_lower_case: bool = False,
        turkic_casing: bool = False,
        hangul: str = "imf",
        word_characters: str = "",
        alphabet_version: int | str = ALPHABET_VERSION,
        **kwargs: Any,
    ) -> None:
        if alphabet_version != _TURKIC_ALPHABET_VERSION:
            check_alphabet_version(alphabet_version)
        self.alphabet = Alphabet(width, hangul)
        self.do_lower_case = do_lower_case
        self.turkic_casing = turkic_casing
        self.word_characters = word_characters
        self._tokenizer = self._build_backend(vocab)
        defaults = {
            "pad_token": SPECIAL_TOKENS[PAD_ID],
            "unk_token": SPECIAL_TOKENS[UNKNOWN_ID],
            "cls_token": SPECIAL_TOKENS[CLS_ID],
            "sep_token": SPECIAL_TOKENS[SEP_ID],
            "mask_token": SPECIAL_TOKENS[MASK_ID],
            "model_max_length": _DEFAULT_MAX_LENGTH,
        }
        super().__init__(
            width=width,
            do_lower_case=do_lower_case,
            turkic_casing=turkic_casing,
            hangul=hangul,
            word_characters=word_characters,
            alphabet_version=_TURKIC_ALPHABET_VERSION if do_lower_case and turkic_casing else ALPHABET_VERSION,
            **(defaults | kwargs),
        )

    def normalize_word(self, word: str) -> str:
        """Apply this tokenizer's Unicode normalization and casing.

        Args:
            word: The word to normalize.

        Returns:
            The form that is spelled and looked up in the dictionary.
        """
        return normalize_word(word, self.do_lower_case, self.turkic_casing)

    def _build_backend(self, vocab: Iterable[str] | Mapping[str, int] | None) -> Tokenizer:
        if isinstance(vocab, str):
            raise TypeError(f"vocab={vocab!r} must be a list of words. To load a tokenizer, use from_pretrained.")
        if isinstance(vocab, Mapping):
            words: Iterable[str] = sorted(vocab, key=vocab.__getitem__)
        else:
            words = map(self.normalize_word, vocab or ())
        word_to_id = {word: index for index, word in enumerate(dict.fromkeys([*SPECIAL_TOKENS, *words]))}
        # The backend only splits the text. The lexicon looks the words up, because a Rust normalizer corrupts offsets.
        # With any model but WordPiece, the token-classification pipeline joins `Paris .` into one word.
        backend = Tokenizer(models.WordPiece(word_to_id, unk_token="[UNK]", max_input_chars_per_word=0))
        pattern = Regex(build_word_pattern(self.width, self.word_characters))
        backend.pre_tokenizer = pre_tokenizers.Split(pattern, "removed", invert=True)
        backend.post_processor = processors.BertProcessing(("[SEP]", SEP_ID), ("[CLS]", CLS_ID))
        backend.decoder = decoders.WordPiece(cleanup=False)
        return backend

    @property
    def lexicon(self) -> Lexicon:
        """The cached encoder from words to ids and spellings."""
        if self not in _LEXICONS:
            pattern = build_word_pattern(self.width, self.word_characters)
            _LEXICONS[self] = Lexicon(self.alphabet, pattern, self.do_lower_case, self.turkic_casing, self._tokenizer)
        return _LEXICONS[self]

    def spell(self, words: Iterable[str]) -> np.ndarray:
        """Convert words to `char_ids`, without splitting them.

        Args:
            words: Strings, each of which is treated as one word.

        Returns:
            An int32 array of shape (word_count, width).
        """
        _, char_ids = self.lexicon.unpack_rows(self.lexicon.pack_words(words))
        return char_ids

    def _add_tokens(self, new_tokens: list[str | AddedToken], special_tokens: bool = False) -> int:
        _LEXICONS.pop(self, None)
        return super()._add_tokens(new_tokens, special_tokens)

    def _convert_token_to_id_with_added_voc(self, token: str) -> int:
        if self._tokenizer.token_to_id(token) is None:
            token = self.normalize_word(token)
        return super()._convert_token_to_id_with_added_voc(token)

    def _encode_plus(
        self, text: Any, text_pair: Any = None, *, return_tensors: str | None = None, **options: Any
    ) -> BatchEncoding:
        is_split_into_words = options.get("is_split_into_words", False)
        samples, is_batch = self._collect_samples(text, text_pair, is_split_into_words)

        result = WordEncoding()
        packed_samples: Sequence[bytes | np.ndarray]
        if fast_output := encode_without_backend(self, samples, options):
            packed_samples, columns = fast_output
            result.compute_encodings = partial(
                self._compute_encodings, samples, options, self.padding_side, self.truncation_side
            )
        else:
            backend_output = self._run_backend(samples, options)
            sample_indices = backend_output.get("overflow_to_sample_mapping", range(len(samples)))
            samples = [samples[index] for index in sample_indices]
            packed_samples = self._pack_backend_output(backend_output, samples, is_split_into_words)
            columns = backend_output.data
            result._encodings = backend_output.encodings
        result.samples = samples
        result.is_split_into_words = is_split_into_words
        result.lowercase = self.do_lower_case
        result.turkic_casing = self.turkic_casing
        result.data = self._build_columns(packed_samples, columns, return_tensors)
        if not is_batch and return_tensors is None:
            self._remove_batch_dimension(result)
        return result.convert_to_tensors(return_tensors)

    def _run_backend(self, samples: list[Sample], options: dict[str, Any]) -> BatchEncoding:
        with _BACKEND_LOCK:
            return super()._encode_plus(samples, **options)

    def _compute_encodings(
        self, samples: list[Sample], options: dict[str, Any], padding_side: str, truncation_side: str
    ) -> list[Encoding]:
        """Run the backend with the settings that the tokenizer had at the time of the call."""
        tokenizer = copy.copy(self)
        tokenizer.padding_side = padding_side
        tokenizer.truncation_side = truncation_side
        return tokenizer._run_backend(samples, {**options, "verbose": False}).encodings

    def _pack_backend_output(
        self, output: BatchEncoding, samples: list[Sample], is_split_into_words: bool
    ) -> list[np.ndarray]:
        """For each sample, the rows of the words that the backend found, with shape (length, 1 + width)."""
        # Each access to `encoding.offsets` builds a new list.
        offsets = output.get("offset_mapping") or (encoding.offsets for encoding in output.encodings)
        word_lists = map(extract_words, output.encodings, offsets, samples, itertools.repeat(is_split_into_words))
        words = list(itertools.chain.from_iterable(word_lists))
        rows = self.lexicon.view_rows(self.lexicon.pack_words(words)).copy()
        if "offset_mapping" in output and "special_tokens_mask" in output:
            # The token-classification pipeline requests both. It treats a word whose length differs from that of its
            # dictionary entry as a subword. With the unknown id, the word stays separate and has the same vector.
            rows[[len(word) != len(self.normalize_word(word)) for word in words], 0] = UNKNOWN_ID
        # The backend returns the ids of special and added tokens only.
        backend_ids = np.fromiter(itertools.chain.from_iterable(output["input_ids"]), np.int64, len(words))
        has_backend_id = backend_ids != UNKNOWN_ID
        rows[has_backend_id, 0] = backend_ids[has_backend_id]
        is_special = has_backend_id & (backend_ids < len(SPECIAL_TOKENS))
        rows[is_special] = self.lexicon.special_rows[backend_ids[is_special]]
        return [rows[start:end] for start, end in _compute_spans(map(len, output["input_ids"]))]

    def _build_columns(
        self, packed_samples: Sequence[Any], other_columns: dict[str, Any], tensor_type: str | None
    ) -> dict[str, Any]:
        """`input_ids` and `char_ids` from each sample's packed rows, followed by `other_columns`."""
        input_ids, char_ids = self.lexicon.unpack_rows(b"".join(packed_samples))
        bytes_per_row = self.lexicon.bytes_per_row
        lengths = [memoryview(rows).nbytes // bytes_per_row for rows in packed_samples]
        other_columns = {key: value for key, value in other_columns.items() if key != "input_ids"}
        if tensor_type is None or len(set(lengths)) != 1:
            spans = _compute_spans(lengths)
            input_id_list = input_ids.tolist()
            return {
                "input_ids": [input_id_list[start:end] for start, end in spans],
                "char_ids": [char_ids[start:end] for start, end in spans],
                **other_columns,
            }
        shape = (len(packed_samples), lengths[0])
        arrays = {"input_ids": input_ids.reshape(shape), "char_ids": char_ids.reshape(*shape, self.width)}
        return convert_to_tensors(arrays | other_columns, tensor_type)

    def get_special_tokens_mask(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None, already_has_special_tokens: bool = False
    ) -> list[int]:
        """Mark the special tokens of a sequence. The unknown id counts as a word.

        Args:
            token_ids_0: The ids of the first sequence.
            token_ids_1: The ids of the second sequence of a pair.
            already_has_special_tokens: Whether `token_ids_0` is a complete model input.

        Returns:
            For each position of the model input, 1 for a special token and 0 for a word.
        """
        if not already_has_special_tokens:
            mask = [1] + [0] * len(token_ids_0) + [1]
            if token_ids_1 is not None:
                mask += [0] * len(token_ids_1) + [1]
            return mask
        if token_ids_1 is not None:
            raise ValueError("token_ids_1 must be None with already_has_special_tokens=True.")
        structural_ids = get_structural_ids(self)
        return [int(int(token_id) in structural_ids) for token_id in token_ids_0]

    def convert_ids_to_tokens(self, ids: int | Iterable[int], skip_special_tokens: bool = False) -> Any:
        """Look up the dictionary entries of ids.

        Args:
            ids: One id or a sequence of ids.
            skip_special_tokens: Whether to omit the special tokens other than the unknown token.

        Returns:
            One token for one id, and otherwise a list of tokens.
        """
        if skip_special_tokens and not isinstance(ids, int):
            structural_ids = get_structural_ids(self)
            ids = [token_id for token_id in ids if int(token_id) not in structural_ids]
        return super().convert_ids_to_tokens(ids)

    def decode(
        self, token_ids: Any = None, skip_special_tokens: bool = False, char_ids: Any = None, **kwargs: Any
    ) -> Any:
        """Convert ids to words joined by spaces.

        Args:
            token_ids: One id, ids of shape (length,) or (batch_size, length), or the tokenizer's output.
            skip_special_tokens: Whether to omit the special tokens other than the unknown token.
            char_ids: Spellings of shape (..., width), from which words outside the dictionary are decoded. If they
                are passed, `token_ids` is optional.
            **kwargs: Only `clean_up_tokenization_spaces` is used.

        Returns:
            A string, or a list of strings for a batch.
        """
        if isinstance(token_ids, Mapping):
            if char_ids is None:
                char_ids = token_ids.get("char_ids")
            token_ids = token_ids["input_ids"]
        if token_ids is None:
            token_ids = self._infer_token_ids(char_ids)
        token_ids = to_py_obj(token_ids)
        if isinstance(token_ids, int):
            token_ids = [token_ids]
            char_ids = None if char_ids is None else [char_ids]
        if token_ids and isinstance(token_ids[0], list):
            batch_char_ids = itertools.repeat(None) if char_ids is None else char_ids
            return [
                self.decode(sample_ids, skip_special_tokens, sample_char_ids, **kwargs)
                for sample_ids, sample_char_ids in zip(token_ids, batch_char_ids, strict=False)
            ]
        skipped_ids = get_structural_ids(self) if skip_special_tokens else set()
        unknown_id = self.unk_token_id
        words = []
        for position, token_id in enumerate(token_ids):
            if token_id in skipped_ids:
                continue
            if token_id == unknown_id and char_ids is not None:
                words.append(self.alphabet.decode_row(to_py_obj(char_ids[position])))
            else:
                words.append(self._convert_id_to_token(token_id) or self.unk_token)
        text = " ".join(words)
        clean_up_spaces = kwargs.get("clean_up_tokenization_spaces")
        # `batch_decode` passes None to select the tokenizer's setting.
        if clean_up_spaces is None:
            clean_up_spaces = self.clean_up_tokenization_spaces
        return self.clean_up_tokenization(text) if clean_up_spaces else text

    def _infer_token_ids(self, char_ids: Any) -> np.ndarray:
        """For each row of `char_ids`, the id of the special token that it spells, or else the unknown id."""
        special_spellings = self.lexicon.special_rows[:, 1:]
        matches = (np.asarray(to_py_obj(char_ids))[..., None, :] == special_spellings).all(-1)
        return np.where(matches.any(-1), matches.argmax(-1), UNKNOWN_ID)


def get_structural_ids(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """Get the special ids that represent no word.

    Args:
        tokenizer: Any transformers tokenizer.

    Returns:
        All special ids except the unknown id.
    """
    return set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}


def _compute_spans(lengths: Iterable[int]) -> list[tuple[int, int]]:
    """The start and end index of consecutive segments with these `lengths`."""
    return list(itertools.pairwise(itertools.accumulate(lengths, initial=0)))
