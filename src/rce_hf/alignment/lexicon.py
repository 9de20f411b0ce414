"""Builds an aligned model's lexicon from the source model's vocabulary, a dictionary and the corpus."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from spellchecker import SpellChecker
from transformers import PreTrainedTokenizerBase

from rce_hf.alignment.informal_english import list_informal_words
from rce_hf.alignment.options import AlignOptions
from rce_hf.data.homoglyphs import load_ascii_equivalents
from rce_hf.data.vocabulary import select_vocabulary
from rce_hf.data.word_stream import WordStream
from rce_hf.model.rce_alphabet import Alphabet
from rce_hf.model.rce_layers import hash_spellings
from rce_hf.model.rce_spelling_correction import MAX_PIECES, NO_PIECE, AlignedLexicon, hash_lexicon_ngrams
from rce_hf.model.tokenization_rce_aligned import Speller
from rce_hf.utils.errors import InputError
from rce_hf.utils.logging import get_logger

logger = get_logger(__name__)

# The vocabulary's frequencies, and the dictionary's, each have the weight of a corpus of this many words.
_PRIOR_WORD_COUNT = 200_000
# Flattens the frequencies, because the less frequent words carry most of a text's meaning.
_FREQUENCY_EXPONENT = 0.8
_ZIPF_OFFSET = 10
_SINGLE_LETTER_WEIGHT = 1.0
_SINGLE_LETTER_WORDS = "aIi"
_SINGLE_LETTER_WORD_WEIGHT = 3000.0
# Ranks an informal word among the 5,000 most frequent.
_INFORMAL_WORD_WEIGHT = 2.0
# A vocabulary is English if it has these words, and more than this many in total.
_ENGLISH_MARKER_WORDS = ("the", "of", "and", "which", "people")
_MIN_ENGLISH_VOCABULARY_SIZE = 5000
_MIN_ENTRY_COUNT = 50
# The limit for corpus words beyond the lexicon. Each takes 12 bytes in the checkpoint.
_MAX_EXTRA_CORPUS_WORDS = 500_000
_HELD_OUT_PERIOD = 6
_MIN_NATIVE_LETTER_COUNT = 20
_SUFFIX_COUNT = 12
_WORDS_PER_PASS = 8192


@dataclass
class SourceVocabulary:
    """The source model's pieces by ascending id, which is descending frequency in all common tokenizers.

    Attributes:
        piece_texts: The text of each token id, with a leading space if the piece starts a word.
        word_ids: The token id of each piece that is a complete word.
        suffixes: The most frequent pieces that continue a word.
    """

    piece_texts: dict[int, str]
    word_ids: dict[str, int]
    suffixes: list[str]


@dataclass
class CorpusWords:
    """The corpus's words, split at `--min_count`.

    Attributes:
        frequent_counts: The weighted count of each word that reaches it, in descending order.
        rare_words: The words below it. They are a sample of the correct words that the lexicon lacks.
    """

    frequent_counts: dict[str, float] = field(default_factory=dict)
    rare_words: list[str] = field(default_factory=list)


@dataclass
class LexiconEntries:
    """The contents of an `AlignedLexicon`, by descending frequency.

    Attributes:
        words: The entries.
        pieces: The source model's token ids for each entry.
        log_prior: Shape (entries,).
        extra_words: Words that exceed the lexicon's limits. They count as correct, but are never retrieved.
        extra_log_prior: Shape (extra words,).
    """

    words: list[str]
    pieces: list[list[int]]
    log_prior: np.ndarray
    extra_words: list[str]
    extra_log_prior: np.ndarray

    @property
    def held_out_indices(self) -> np.ndarray:
        """The entries whose n-grams are not counted, so that training can use them as words outside the lexicon."""
        return np.arange(_HELD_OUT_PERIOD - 1, len(self.words), _HELD_OUT_PERIOD)

    def find_native_homoglyphs(self) -> str:
        """Find the homoglyphs of ASCII letters that are regular letters in one of the lexicon's languages.

        Returns:
            The characters, concatenated.
        """
        counts = Counter(char for word in self.words if len(word) > 2 and not word.isascii() for char in word)
        return "".join(char for char in load_ascii_equivalents() if counts[char] >= _MIN_NATIVE_LETTER_COUNT)


def read_vocabulary(tokenizer: PreTrainedTokenizerBase, speller: Speller) -> SourceVocabulary:
    """Decode the pieces of a tokenizer, except added tokens, whitespace and incomplete UTF-8 sequences.

    Args:
        tokenizer: The source model's tokenizer.
        speller: Defines what a word is.

    Returns:
        The pieces, and the words and suffixes among them.
    """
    backend = tokenizer.backend_tokenizer
    token_ids = sorted(set(backend.get_vocab().values()) - set(tokenizer.added_tokens_decoder))
    # Decoding shows whether a piece starts a word only if another piece precedes it.
    prefix_id = tokenizer("a", add_special_tokens=False)["input_ids"][-1]
    prefix_length = len(backend.decode([prefix_id]))
    decoded_pairs = backend.decode_batch([[prefix_id, token_id] for token_id in token_ids])
    piece_texts: dict[int, str] = {}
    word_ids: dict[str, int] = {}
    for token_id, decoded_pair in zip(token_ids, decoded_pairs, strict=True):
        text = decoded_pair[prefix_length:]
        if not text.strip() or "\N{REPLACEMENT CHARACTER}" in text:
            continue
        piece_texts[token_id] = text
        if text[0] == " " and _is_word(text[1:], speller):
            word_ids.setdefault(text[1:], token_id)
    suffixes = [text for text in piece_texts.values() if text.isalpha() and text.islower() and len(text) > 1]
    return SourceVocabulary(piece_texts, word_ids, [*suffixes[:_SUFFIX_COUNT], "s"])


def count_corpus_words(stream: WordStream, speller: Speller, options: AlignOptions) -> CorpusWords:
    """Count the words of a corpus, in one pass.

    Args:
        stream: The corpus.
        speller: Defines what a word is.
        options: Provides `min_count` and `max_lexicon`.

    Returns:
        The frequent words with their counts, and the rare words.
    """
    counts, weighted_counts = stream.count_words()
    max_size = _MAX_EXTRA_CORPUS_WORDS + options.max_lexicon
    frequent_ids = select_vocabulary(stream.words, counts, weighted_counts, max_size, options.min_count)
    rare_ids = np.flatnonzero((counts > 0) & (counts < options.min_count))
    return CorpusWords(
        frequent_counts={stream.words[index]: weighted_counts[index] for index in frequent_ids.tolist()},
        rare_words=[stream.words[index] for index in rare_ids.tolist() if _is_word(stream.words[index], speller)],
    )


def select_entries(
    tokenizer: PreTrainedTokenizerBase,
    speller: Speller,
    vocabulary: SourceVocabulary,
    corpus_counts: dict[str, float],
    options: AlignOptions,
) -> LexiconEntries:
    """Select the most frequent words that the source model can represent.

    Args:
        tokenizer: The source model's tokenizer.
        speller: Defines what a word is.
        vocabulary: The source model's pieces.
        corpus_counts: `CorpusWords.frequent_counts`.
        options: Provides `max_lexicon`, `dictionary` and `language`.

    Returns:
        Up to `max_lexicon` entries, and all other words as extra words.
    """
    weights = _sum_word_weights(speller, vocabulary, corpus_counts, options)
    ranked_words = [word for word in sorted(weights, key=weights.__getitem__, reverse=True) if _is_word(word, speller)]
    word_pieces = _tokenize_words(tokenizer, ranked_words)

    # An uncased tokenizer maps several spellings to the same pieces. They become one entry.
    entry_weights: dict[tuple[int, ...], float] = {}
    spellings: dict[tuple[int, ...], str] = {}
    for word, pieces in word_pieces.items():
        if 0 < len(pieces) <= MAX_PIECES and tokenizer.unk_token_id not in pieces:
            entry_weights[pieces] = entry_weights.get(pieces, 0) + weights[word]
            spellings.setdefault(pieces, word)
    if len(entry_weights) < _MIN_ENTRY_COUNT:
        raise InputError(
            f"The source's tokenizer can represent only {len(entry_weights)} lexicon words, and {_MIN_ENTRY_COUNT} are "
            "required. Pass a corpus in the source's language."
        )

    entry_pieces = sorted(entry_weights, key=entry_weights.__getitem__, reverse=True)[: options.max_lexicon]
    words = [spellings[pieces] for pieces in entry_pieces]
    is_uncased = tokenizer("The")["input_ids"] == tokenizer("the")["input_ids"]
    if is_uncased:
        words = [word.lower() for word in words]
    prior = np.array([entry_weights[pieces] for pieces in entry_pieces], float) ** _FREQUENCY_EXPONENT
    selected_pieces = set(entry_pieces)
    extra_words = [word for word, pieces in word_pieces.items() if pieces not in selected_pieces]
    extra_prior = np.array([weights[word] for word in extra_words], float) ** _FREQUENCY_EXPONENT
    return LexiconEntries(
        words=words,
        pieces=[list(pieces) for pieces in entry_pieces],
        log_prior=np.log(prior / prior.sum()),
        extra_words=extra_words,
        extra_log_prior=np.log(extra_prior / prior.sum()),
    )


def fill_lexicon(lexicon: AlignedLexicon, entries: LexiconEntries, alphabet: Alphabet) -> None:
    """Set all buffers of a lexicon except `vectors`, which depend on the trained embedding.

    Args:
        lexicon: A lexicon with the sizes of `entries`.
        entries: Its contents.
        alphabet: Encodes the words.
    """
    char_ids = alphabet.spell(entries.words)
    padded_pieces = [pieces + [NO_PIECE] * (MAX_PIECES - len(pieces)) for pieces in entries.pieces]
    lexicon.char_ids.copy_(torch.from_numpy(char_ids))
    lexicon.pieces.copy_(torch.tensor(padded_pieces))
    lexicon.log_prior.copy_(torch.from_numpy(entries.log_prior))

    known_char_ids = torch.from_numpy(alphabet.spell(entries.words + entries.extra_words))
    known_log_prior = torch.from_numpy(np.concatenate([entries.log_prior, entries.extra_log_prior]))
    hashes = torch.cat([hash_spellings(chunk) for chunk in known_char_ids.split(_WORDS_PER_PASS)])
    # Among equal hashes the most frequent word stays first, where a binary search finds it.
    sorted_hashes, order = hashes.sort(stable=True)
    lexicon.known.copy_(sorted_hashes)
    lexicon.known_prior.copy_(known_log_prior[order])

    counted_char_ids = torch.from_numpy(np.delete(char_ids, entries.held_out_indices, 0))
    ngram_counts = torch.zeros(len(lexicon.ngram_counts), dtype=torch.int64)
    for chunk in counted_char_ids.split(_WORDS_PER_PASS):
        ngram_indices, ngram_exists = hash_lexicon_ngrams(chunk)
        ngram_counts += ngram_indices[ngram_exists].bincount(minlength=len(ngram_counts))
    lexicon.ngram_counts.copy_(ngram_counts)


def _is_word(text: str, speller: Speller) -> bool:
    """Whether `text` is exactly one word, starts with a letter and has no digit."""
    match = speller.word_regex.match(text)
    return match is not None and match[0] == text and text[0].isalpha() and not any(map(str.isdigit, text))


def _tokenize_words(tokenizer: PreTrainedTokenizerBase, words: list[str]) -> dict[str, tuple[int, ...]]:
    """Map each word to the token ids that it has after a space."""
    if not words:
        return {}
    input_ids = tokenizer([f" {word}" for word in words], add_special_tokens=False)["input_ids"]
    return dict(zip(words, map(tuple, input_ids), strict=True))


def _sum_word_weights(
    speller: Speller, vocabulary: SourceVocabulary, corpus_counts: dict[str, float], options: AlignOptions
) -> dict[str, float]:
    """Add up the frequencies from the vocabulary, the dictionary and the corpus."""
    weights = _estimate_vocabulary_weights(list(vocabulary.word_ids))
    language = options.language
    if not language and _is_english(vocabulary):
        language = "en"
    dictionary_weights = _load_dictionary_weights(language) if options.dictionary and language else {}
    for counts in (dictionary_weights, corpus_counts):
        for text, count in counts.items():
            # `doesn't` is two words here, as it is for the source's tokenizer.
            for word in speller.word_regex.findall(text):
                weights[word] = weights.get(word, 0) + count
    return weights


def _is_english(vocabulary: SourceVocabulary) -> bool:
    has_marker_words = all(word in vocabulary.word_ids for word in _ENGLISH_MARKER_WORDS)
    return has_marker_words and len(vocabulary.word_ids) > _MIN_ENGLISH_VOCABULARY_SIZE


def _load_dictionary_weights(language: str) -> dict[str, float]:
    """Return the frequencies of pyspellchecker's words, except those that it lists with a placeholder count."""
    language_code = language.partition("-")[0]
    if language_code not in SpellChecker.languages():
        logger.info(f"There is no dictionary for --language {language}: the words come from the source and the corpus.")
        return {}
    counts = SpellChecker(language_code).word_frequency.dictionary
    scale = _PRIOR_WORD_COUNT / sum(counts.values())
    placeholder_count = min(counts.values())
    weights = {word: count * scale for word, count in counts.items() if count > placeholder_count}
    if language_code == "en":
        return dict.fromkeys(list_informal_words(counts), _INFORMAL_WORD_WEIGHT) | weights
    return weights


def _estimate_vocabulary_weights(words: Sequence[str]) -> dict[str, float]:
    """Apply Zipf's law to the ranks. Single letters come first in any vocabulary, so they get fixed weights."""
    multi_letter_words = [word for word in words if len(word) > 1]
    zipf_weights = 1 / (np.arange(len(multi_letter_words)) + _ZIPF_OFFSET)
    zipf_weights *= _PRIOR_WORD_COUNT / max(zipf_weights.sum(), 1)
    weights = dict(zip(multi_letter_words, zipf_weights.tolist(), strict=True))
    for word in words:
        if len(word) == 1:
            weights[word] = _SINGLE_LETTER_WORD_WEIGHT if word in _SINGLE_LETTER_WORDS else _SINGLE_LETTER_WEIGHT
    return weights
