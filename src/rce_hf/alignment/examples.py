"""Training examples for retrieval: corrupted entries, correct entries, and correct words outside the lexicon."""

import random
import string
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rce_hf.alignment.lexicon import LexiconEntries
from rce_hf.alignment.options import AlignOptions
from rce_hf.data.noise import edit_word
from rce_hf.model.rce_spelling_correction import MAX_REAL_WORD_ERROR_LETTERS
from rce_hf.model.tokenization_rce_aligned import RCEAlignedTokenizer
from rce_hf.training.batches import Batch, sample_indices

NO_ENTRY = -1

# Corrupted words.
_NOISE_TYPE_WEIGHTS = {
    "substitution": 30,
    "symbol": 4,
    "lookalike": 6,
    "keyboard": 10,
    "vowel": 12,
    "insertion": 8,
    "deletion": 14,
    "doubling": 8,
    "transposition": 8,
}
# For each letter after the first.
_EXTRA_EDIT_PROBABILITY = 0.06
# Not every type of edit applies to every letter.
_EXTRA_EDIT_ATTEMPTS = 6
# Typos occur per letter, so an entry's sampling weight grows with its length, up to this one.
_MAX_WEIGHTED_LENGTH = 8
# The fraction that comes from `--misspellings`.
_LISTED_MISSPELLING_FRACTION = 0.25
# The fraction whose entry is excluded from the candidates, so that none of them matches.
_NO_MATCH_FRACTION = 0.1

# Correct words outside the lexicon.
_UNKNOWN_WORD_TYPE_WEIGHTS = {"entry": 35, "derived": 15, "name": 35, "acronym": 12, "code": 3}
# A vocabulary has nearly all short words, so they seldom serve as examples of unknown ones.
_MAX_SHORT_WORD_LENGTH = 4
_SHORT_WORD_WEIGHT = 0.3
# The corpus's rare words teach the scorer its inflections. Fewer words get a lower probability, so that none is
# memorized: some are typos or private names.
_MAX_CORPUS_PROBABILITY = 0.6
_MIN_CORPUS_WORDS = 20_000
_PLURAL_SUFFIX_PROBABILITY = 0.3
_GREEK_LETTERS = "αβγμνορσ"


class _CaseProbabilities(NamedTuple):
    capitalized: float
    upper: float


_KNOWN_WORD_CASE = _CaseProbabilities(capitalized=0.12, upper=0.02)
_UNKNOWN_WORD_CASE = _CaseProbabilities(capitalized=0.3, upper=0.03)
_DERIVED_WORD_CASE = _CaseProbabilities(capitalized=0.1, upper=0.02)
_NAME_CASE = _CaseProbabilities(capitalized=0.92, upper=0.05)
_CODE_CASE = _CaseProbabilities(capitalized=0.2, upper=0.4)


class RetrievalSampler:
    """Samples batches for `RetrievalObjective`.

    Half of a batch is corrupted entries, and half is correct words outside the lexicon. As many correct entries as
    corrupted ones are sampled too, and the short ones among them are appended.

    Args:
        entries: The lexicon.
        suffixes: Frequent suffixes, which are appended to entries to derive new words.
        rare_words: The corpus's words below `--min_count`.
        tokenizer: Encodes the words.
        options: Provides the noise options.
    """

    def __init__(
        self,
        entries: LexiconEntries,
        suffixes: Sequence[str],
        rare_words: Sequence[str],
        tokenizer: RCEAlignedTokenizer,
        options: AlignOptions,
    ) -> None:
        self.words = entries.words
        self.lowercase_words = {word.lower() for word in entries.words}
        self.suffixes = suffixes
        self.tokenizer = tokenizer
        self.rare_words = [word for word in rare_words if word.lower() not in self.lowercase_words]
        self.rare_word_probability = _MAX_CORPUS_PROBABILITY * min(len(self.rare_words) / _MIN_CORPUS_WORDS, 1)

        self.noise = options.build_noise()
        requested_types = [name for name in options.noise_kinds or () if name in _NOISE_TYPE_WEIGHTS]
        self.noise_type_weights = dict.fromkeys(requested_types, 1) or _NOISE_TYPE_WEIGHTS
        self.extra_edit_probability = options.noise or _EXTRA_EDIT_PROBABILITY

        # The weights below are cumulative, as `sample_indices` requires.
        lengths = np.array([len(word) for word in entries.words])
        prior = np.exp(entries.log_prior)
        self.correct_weights = prior.cumsum()
        self.corrupted_weights = (prior * lengths.clip(max=_MAX_WEIGHTED_LENGTH) ** 0.5).cumsum()
        # A vocabulary has all frequent words, so the weight of a held-out entry grows with its rank.
        self.held_out_indices = entries.held_out_indices
        length_weights = np.where(lengths[self.held_out_indices] > _MAX_SHORT_WORD_LENGTH, 1, _SHORT_WORD_WEIGHT)
        self.held_out_weights = (length_weights * (self.held_out_indices + 1) ** 0.5).cumsum()
        misspellings = self.noise.misspellings if self.noise else {}
        self.listed_indices = np.flatnonzero([word.lower() in misspellings for word in entries.words])
        self.listed_weights = np.exp(entries.log_prior[self.listed_indices] / 2).cumsum()

    def __call__(self, generator: np.random.Generator, indices: range) -> Batch:
        """Return the arguments of `RetrievalObjective.forward`, for at least `len(indices)` words."""
        rng = random.Random(int(generator.integers(2**62)))
        half_size = max(len(indices) // 2, 1)
        no_match_count = int(half_size * _NO_MATCH_FRACTION)
        targets = sample_indices(generator, self.corrupted_weights, half_size - no_match_count)
        listed_count = int(len(targets) * _LISTED_MISSPELLING_FRACTION) if len(self.listed_indices) else 0
        if listed_count:
            targets[:listed_count] = self.listed_indices[sample_indices(generator, self.listed_weights, listed_count)]
        excluded = self.held_out_indices[sample_indices(generator, self.held_out_weights, no_match_count + half_size)]

        words = [self._corrupt_entry(index, rng, use_list=True) for index in targets[:listed_count]]
        words += [self._corrupt_entry(index, rng) for index in targets[listed_count:]]
        words += [self._corrupt_entry(index, rng) for index in excluded[:no_match_count]]
        words += [self._sample_unknown_word(self.words[index], rng) for index in excluded[no_match_count:]]
        for index in sample_indices(generator, self.correct_weights, half_size):
            if len(self.words[index]) <= MAX_REAL_WORD_ERROR_LETTERS:
                words.append(_randomize_case(self.words[index], _KNOWN_WORD_CASE, rng))
        return {
            "char_ids": self.tokenizer.speller.spell(words),
            "target_entries": np.pad(targets, (0, len(words) - len(targets)), constant_values=NO_ENTRY),
            "excluded_entries": np.pad(excluded, (len(targets), len(words) - 2 * half_size), constant_values=NO_ENTRY),
            "is_correct": np.arange(len(words)) >= half_size,
        }

    def _corrupt_entry(self, index: int, rng: random.Random, use_list: bool = False) -> str:
        """Apply random edits to an entry, or with `use_list` replace it by one of its listed misspellings."""
        word = _randomize_case(self.words[index], _KNOWN_WORD_CASE, rng)
        if use_list and self.noise:
            return self.noise.misspell_word(word, rng)
        remaining_edits = 1 + sum(rng.random() < self.extra_edit_probability for _ in word[1:])
        attempt_count = remaining_edits + _EXTRA_EDIT_ATTEMPTS
        for noise_type in _sample_keys(self.noise_type_weights, attempt_count, rng):
            previous_word = word
            word = edit_word(word, [rng.randrange(len(word))], noise_type, rng)
            if word.lower() != previous_word.lower():
                remaining_edits -= 1
            if not remaining_edits:
                break
        return word

    def _sample_unknown_word(self, held_out_word: str, rng: random.Random) -> str:
        """Return a rare word of the corpus, a synthetic word outside the lexicon, or `held_out_word`."""
        if self.rare_words and rng.random() < self.rare_word_probability:
            return rng.choice(self.rare_words)
        [word_type] = _sample_keys(_UNKNOWN_WORD_TYPE_WEIGHTS, 1, rng)
        other_word = rng.choice(self.words)
        if word_type != "entry":
            synthetic_word = self._synthesize_word(word_type, held_out_word, other_word, rng)
            if synthetic_word.lower() not in self.lowercase_words:
                return synthetic_word
        return _randomize_case(held_out_word, _UNKNOWN_WORD_CASE, rng)

    def _synthesize_word(self, word_type: str, word: str, other_word: str, rng: random.Random) -> str:
        if word_type == "derived":
            suffix = "s" if rng.random() < _PLURAL_SUFFIX_PROBABILITY else rng.choice(self.suffixes)
            derived_word = other_word + suffix if other_word.isascii() == suffix.isascii() else word
            return _randomize_case(derived_word, _DERIVED_WORD_CASE, rng)
        if word_type == "name":
            prefix = word[: rng.randint(2, 4)]
            suffix = other_word[-rng.randint(2, 5) :].lower()
            return _randomize_case(prefix + suffix, _NAME_CASE, rng)
        if word_type == "acronym":
            return "".join(rng.choice(self.words)[0] for _ in range(rng.randint(2, 5))).upper()
        # A code, such as B52, 3rd, TNFα or σ.
        symbol = rng.choice(rng.choice([string.digits, string.digits, _GREEK_LETTERS]))
        prefix = word[: rng.randrange(4)]
        return _randomize_case("".join(rng.sample([prefix, symbol], 2)), _CODE_CASE, rng)


def _sample_keys(weights: dict[str, int], count: int, rng: random.Random) -> list[str]:
    return rng.choices(list(weights), list(weights.values()), k=count)


def _randomize_case(word: str, probabilities: _CaseProbabilities, rng: random.Random) -> str:
    sample = rng.random()
    if sample < probabilities.upper:
        return word.upper()
    if sample < probabilities.upper + probabilities.capitalized:
        return word[0].upper() + word[1:]
    return word
