"""Detects misspelt words, and finds the lexicon entries that they were intended to be.

`find_misspellings` is the entry point. It has four steps:

1. `AlignedLexicon` retrieves candidate entries for each suspect word: one that is in neither the lexicon nor the
   source model's vocabulary.
2. `Corrector` scores the candidates against the alternatives that the word is correct, or that no candidate matches.
3. `infer_corruption` combines the scores of a text's words into the text's noise level.
4. The segment filter rejects all corrections in a segment that is clean, or not in a language of the lexicon.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from .configuration_rce import RCEConfig
from .rce_alphabet import DIACRITIC_IDS, HOMOGLYPH_MARKER_ID, PAD, UP
from .rce_embedding import hash_ngrams
from .rce_layers import MASKED_LOGIT, extract_letters, gather_rows, hash_spellings, is_letter

# Every spelling has [BEG] and [END].
_DELIMITER_COUNT = 2

# The lexicon.
CANDIDATE_COUNT = 16
MAX_PIECES = 8
NO_PIECE = -1
_NGRAM_LENGTHS = (2, 3, 4)
_NGRAM_TABLE_SIZE = 1 << 19
_COSINE_LOGIT_SCALE = 20.0
_SEARCH_BLOCK_SIZE = 64
# Bounds the memory of scoring, on any device.
_MAX_WORDS_PER_PASS = 1024
_CPU_WORDS_PER_PASS = 96

# The edit distance.
_SYMBOL_VECTOR_SIZE = 12
_INITIAL_EDIT_COST = 5.0
_FORBIDDEN_EDIT_COST = 1e4
# Indices into `EditCosts.base`.
_EDIT_TYPE_COUNT = 6
_SUBSTITUTION, _TRANSPOSITION, _INSERTION, _DOUBLING, _DELETION, _UNDOUBLING = range(_EDIT_TYPE_COUNT)

# The corrector. Its logits have a column for each candidate, and then these two.
UNCHANGED_INDEX = -2
NO_MATCH_INDEX = -1
_SCORER_HIDDEN_SIZE = 48
_SCORER_OUTPUT_SCALE = 4
# No capital letter, one, or several.
_CASE_COUNT = 3
_CANDIDATE_FEATURE_COUNT = 7 + _CASE_COUNT**2
_WORD_FEATURE_COUNT = 3 * len(_NGRAM_LENGTHS) + 5 + _CASE_COUNT
_LOG_PROBABILITY_PER_SYMBOL = -2
# A candidate must contain this fraction of the word's letters, so a word of another script is never replaced.
_MIN_SHARED_LETTER_FRACTION = 0.4

# The noise level: the fraction of corrupted words in a text. The first is that of a clean text; the others are equally
# probable.
_NOISE_LEVELS = (0.0005, 0.03, 0.15, 0.45)
# The fraction of correct words outside the lexicon, for texts that it covers well, badly or not at all.
_UNKNOWN_WORD_RATES = (0.03, 0.15, 0.6)
_UNKNOWN_WORD_RATE_PRIOR = (0.7, 0.25, 0.05)
# The fraction of corrupted words that are outside the lexicon.
_NON_WORD_ERROR_FRACTION = 0.85

# The decision for each word.
MIN_CORRECTION_PROBABILITY = 0.5
# A text with a higher noise level counts as noisy.
_NOISY_TEXT_THRESHOLD = 0.1
_NO_MATCH_LOGIT_PENALTY = 3.0
# A short word is an abbreviation more often than in the training examples, by these log-odds.
_ABBREVIATION_LOG_ODDS = 2.0
_MAX_ABBREVIATION_LETTERS = 4
# A real-word error is a typo that produces another valid word. A longer word is hardly ever one.
MAX_REAL_WORD_ERROR_LETTERS = 5
# The log-prior of about the 100th most frequent word.
_FREQUENT_WORD_LOG_PRIOR = -7.0

# The segment filter. docs/alignment.md describes how its weights were fitted.
# About a long sentence. In a whole document, the correct words would outweigh a few typos.
_MAX_SEGMENT_WORDS = 32
# The prior log-odds of the language test and the noise test, for a segment of one word and for a long one.
_SINGLE_WORD_BIASES = (0.0, -1.55)
_LONG_SEGMENT_BIASES = (-4.2, -0.35)
_FITTED_NOISY_TEXT_SHARE = 0.3
_LOGIT_EPSILON = 1e-3

# The language test. A word is positive evidence if it is frequent for its length: short strings match by chance.
_LANGUAGE_WEIGHTS = {"log_prior": 1.12, "length": 1.47, "edit_cost": -0.9}
_KNOWN_WORD_BIAS = 5.4
_CORRECTED_WORD_BIAS = 7.45
_MAX_WORD_EVIDENCE = 3.0
_MIN_KNOWN_EVIDENCE = -2.2
_MIN_CORRECTED_EVIDENCE = -0.8
_UNLISTED_WORD_EVIDENCE = -2.4

# The noise test. A word is positive evidence if its correction is probable and has fewer pieces.
_NOISE_WEIGHTS = {
    "log_odds": 0.43,
    "length": 0.06,
    "saved_pieces": 1.04,
    "pieces_per_letter": -3.35,
    "is_capitalized": -1.1,
    # Related languages differ in their diacritics, and typos seldom add one.
    "adds_diacritic": -2.3,
}
_TYPO_BIAS = 1.5
_UNKNOWN_WORD_EVIDENCE = -1.85
_CORRECT_WORD_EVIDENCE = -0.03
_MAX_LOG_ODDS = 15
_MAX_SAVED_PIECES = 4
_TYPICAL_PIECES_PER_LETTER = 0.4


class AlignedLexicon(nn.Module):
    """The entries that a misspelling can be corrected to, and the hashes of all words that count as correct.

    Args:
        config: Provides `lexicon_size`, `extra_word_count`, `width` and `embedding_size`.
    """

    char_ids: Tensor  # (entries, width)
    pieces: Tensor  # (entries, MAX_PIECES): the source model's token ids, padded with `NO_PIECE`
    log_prior: Tensor  # (entries,)
    vectors: Tensor  # (entries, embedding_size): L2-normalized
    known: Tensor  # (entries + extra words,): sorted results of `hash_spellings`
    known_prior: Tensor  # (entries + extra words,): for each hash, the log-prior of its most frequent word
    ngram_counts: Tensor  # (_NGRAM_TABLE_SIZE,): the number of entries with each hashed n-gram

    def __init__(self, config: RCEConfig) -> None:
        super().__init__()
        entry_count = config.lexicon_size
        known_word_count = entry_count + config.extra_word_count
        # int16 would suffice here and for `ngram_counts`, but neither NCCL nor Gloo can broadcast it.
        self.register_buffer("char_ids", torch.zeros(entry_count, config.width, dtype=torch.int32))
        self.register_buffer("pieces", torch.zeros(entry_count, MAX_PIECES, dtype=torch.int32))
        self.register_buffer("log_prior", torch.zeros(entry_count))
        self.register_buffer("vectors", torch.zeros(entry_count, config.embedding_size))
        self.register_buffer("known", torch.zeros(known_word_count, dtype=torch.int64))
        self.register_buffer("known_prior", torch.zeros(known_word_count))
        self.register_buffer("ngram_counts", torch.zeros(_NGRAM_TABLE_SIZE, dtype=torch.int32))

    def get_log_prior(self, char_ids: Tensor) -> Tensor:
        """Look up words, ignoring letter case.

        Args:
            char_ids: Shape (words, width).

        Returns:
            The log-priors, of shape (words,). `MASKED_LOGIT` marks a word that is unknown or has a homoglyph.
        """
        hashes = hash_spellings(char_ids)
        indices = torch.searchsorted(self.known, hashes).clamp(max=len(self.known) - 1)
        is_known = (self.known[indices] == hashes) & ~_has_homoglyph(char_ids)
        return self.known_prior[indices].float().masked_fill(~is_known, MASKED_LOGIT)

    def count_pieces(self, entries: Tensor) -> Tensor:
        """Count the subword pieces of entries.

        Args:
            entries: Entry indices, of any shape.

        Returns:
            The counts, in the shape of `entries`.
        """
        return (self.pieces[entries] != NO_PIECE).sum(-1)

    def find_nearest_entries(self, queries: Tensor, count: int) -> Tensor:
        """Find the entries with the highest `score_entries`.

        Args:
            queries: The vectors of written words, of shape (words, embedding_size).
            count: The number of entries for each word.

        Returns:
            Entry indices of shape (words, count), by descending score.
        """
        if len(queries) > _CPU_WORDS_PER_PASS and queries.is_cpu:
            # The scores of one chunk fit into the CPU cache.
            return torch.cat([self.find_nearest_entries(chunk, count) for chunk in queries.split(_CPU_WORDS_PER_PASS)])
        scores = self.score_entries(queries)
        entry_count = scores.shape[1]
        block_count = entry_count // _SEARCH_BLOCK_SIZE
        if block_count <= count:
            return scores.topk(count).indices

        # The top entries are in the blocks with the top maxima, which are several times faster to find.
        # Block `b` has the entries `b`, `b + block_count`, `b + 2 * block_count`, and so on.
        remainder_start = block_count * _SEARCH_BLOCK_SIZE
        block_maxima = scores[:, :remainder_start].unflatten(1, (_SEARCH_BLOCK_SIZE, block_count)).amax(1)
        top_blocks = block_maxima.topk(count).indices
        offsets = block_count * torch.arange(_SEARCH_BLOCK_SIZE, device=scores.device)
        block_entries = (top_blocks[..., None] + offsets).flatten(1)
        remainder = torch.arange(remainder_start, entry_count, device=scores.device).expand(len(scores), -1)
        entries = torch.cat([block_entries, remainder], 1)
        return entries.gather(1, scores.gather(1, entries).topk(count).indices)

    def score_entries(self, queries: Tensor, entries: Tensor | None = None, vectors: Tensor | None = None) -> Tensor:
        """Compute retrieval logits: the scaled cosine similarity plus the entry's log-prior.

        Args:
            queries: The vectors of written words, of shape (words, embedding_size).
            entries: The indices of the entries to score, of shape (entries,). By default all entries.
            vectors: The vectors of `entries`, of shape (entries, embedding_size). Required with `entries`.

        Returns:
            Logits of shape (words, entries).
        """
        log_prior = self.log_prior if entries is None else self.log_prior[entries]
        vectors = self.vectors if vectors is None else functional.normalize(vectors)
        return torch.addmm(log_prior, functional.normalize(queries), vectors.T, alpha=_COSINE_LOGIT_SCALE)


def hash_lexicon_ngrams(char_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Hash the character n-grams of words.

    Args:
        char_ids: Shape (words, width).

    Returns:
        Indices into `AlignedLexicon.ngram_counts`, and a mask of the n-grams that exist. Both have shape
        (words, n-gram lengths, symbols of the longest word).
    """
    max_length = int(char_ids.count_nonzero(1).max())
    indices, exists = hash_ngrams(char_ids[:, :max_length], _NGRAM_LENGTHS, _NGRAM_TABLE_SIZE, max_length)
    # The first column is the hash of the whole word.
    shape = (len(_NGRAM_LENGTHS), -1)
    return indices[:, 1:].unflatten(1, shape), exists[:, 1:].unflatten(1, shape)


def _has_homoglyph(char_ids: Tensor) -> Tensor:
    return (char_ids == HOMOGLYPH_MARKER_ID).any(1)


class EditCosts(nn.Module):
    """An edit distance with transpositions and learnt costs.

    The cost of a substitution depends on both symbols. That of an insertion or deletion depends on the symbol, and on
    whether it is doubled.

    Args:
        alphabet_size: The number of symbol ids.
    """

    def __init__(self, alphabet_size: int) -> None:
        super().__init__()
        # Column 0 is the symbol's insertion or deletion cost, and the others are its vector for substitutions.
        self.written = nn.Embedding(alphabet_size, _SYMBOL_VECTOR_SIZE + 1)
        self.meant = nn.Embedding(alphabet_size, _SYMBOL_VECTOR_SIZE + 1)
        self.base = nn.Parameter(torch.empty(_EDIT_TYPE_COUNT))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.base, _INITIAL_EDIT_COST)
        for table in (self.written, self.meant):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, written: Tensor, intended: Tensor) -> Tensor:
        """Compute the minimum cost of editing each candidate into its written word.

        Args:
            written: Symbol ids of shape (words, m).
            intended: Symbol ids of shape (words, candidates, n). They start with the same symbol as `written`.

        Returns:
            Costs of shape (words, candidates).
        """
        substitution, transposition, insertion, deletion = self._compute_operation_costs(written, intended)
        # The dynamic-programming table holds costs relative to deleting all of one word and inserting all of the
        # other, so insertions and deletions add nothing to it.
        gap = insertion[..., None] + deletion[:, :, None]
        is_padding = (written == PAD)[:, None, :, None] | (intended == PAD)[:, :, None]
        substitution = (substitution - gap).masked_fill(is_padding, _FORBIDDEN_EDIT_COST)
        substitution_rows = substitution.unbind(2)
        transposition = (transposition - gap - gap.roll((1, 1), (2, 3))).masked_fill(is_padding, _FORBIDDEN_EDIT_COST)
        transposition_rows = transposition.unbind(2)

        # Rows have two leading zeros, because a transposition refers to the cell two rows and two columns back.
        previous_row = deletion.new_zeros(*deletion.shape[:2], deletion.shape[2] + 2)
        second_previous_row = previous_row
        for substitution_row, transposition_row in zip(substitution_rows, transposition_rows, strict=True):
            substituted = previous_row[..., 1:-1] + substitution_row
            transposed = second_previous_row[..., :-2] + transposition_row
            row = torch.minimum(substituted, transposed)
            row = torch.minimum(row, previous_row[..., 2:]).cummin(2).values
            second_previous_row = previous_row
            previous_row = functional.pad(row, (2, 0))
        return previous_row[..., -1] + insertion.sum(2) + deletion.sum(2)

    def _compute_operation_costs(self, written: Tensor, intended: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the costs of single operations.

        Substitutions and transpositions have shape (words, candidates, m, n), insertions (words, 1, m), and deletions
        (words, candidates, n). A transposition is indexed by its second symbol in both words.
        """
        written_rows = gather_rows(self.written.weight, written).float()
        intended_rows = gather_rows(self.meant.weight, intended).float()
        base = self.base.float()
        similarity = written_rows[..., 1:] @ intended_rows[..., 1:].flatten(1, 2).mT
        similarity = similarity.unflatten(2, intended.shape[1:]).transpose(1, 2)
        is_equal = written[:, None, :, None] == intended[:, :, None, :]
        substitution = functional.softplus(base[_SUBSTITUTION] - similarity) * ~is_equal
        is_transposed = is_equal.roll(1, 2) & is_equal.roll(1, 3)
        transposition = torch.where(is_transposed, functional.softplus(base[_TRANSPOSITION]), _FORBIDDEN_EDIT_COST)
        insertion = _compute_gap_costs(written, written_rows[..., 0], base[_INSERTION], base[_DOUBLING])[:, None]
        deletion = _compute_gap_costs(intended, intended_rows[..., 0], base[_DELETION], base[_UNDOUBLING])
        return substitution, transposition, insertion, deletion


def _compute_gap_costs(symbols: Tensor, symbol_costs: Tensor, single_cost: Tensor, doubled_cost: Tensor) -> Tensor:
    """Return the cost of inserting or deleting each of `symbols`. Padding costs nothing."""
    is_doubled = symbols == symbols.roll(1, -1)
    return functional.softplus(symbol_costs + torch.where(is_doubled, doubled_cost, single_cost)) * (symbols != PAD)


@dataclass
class _Spellings:
    """Words with their letters separated from their case."""

    letters: Tensor  # (..., longest word): from [BEG] to [END]
    lengths: Tensor  # (...,): including [BEG] and [END]
    case: Tensor  # (..., _CASE_COUNT): one-hot

    @classmethod
    def from_char_ids(cls, char_ids: Tensor) -> "_Spellings":
        letters = extract_letters(char_ids.flatten(0, -2)).view(char_ids.shape)
        lengths = letters.count_nonzero(-1)
        capital_counts = (char_ids == UP).sum(-1)
        case = functional.one_hot(capital_counts.clamp(max=_CASE_COUNT - 1), _CASE_COUNT)
        return cls(letters[..., : int(lengths.max())], lengths, case)


class _Scorer(nn.Module):
    """The sum of a linear layer, which extrapolates, and a small MLP."""

    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__()
        self.linear = nn.Linear(input_size, output_size)
        self.network = nn.Sequential(
            nn.Linear(input_size, _SCORER_HIDDEN_SIZE), nn.Tanh(), nn.Linear(_SCORER_HIDDEN_SIZE, output_size)
        )

    def forward(self, features: list[Tensor]) -> Tensor:
        # The `weight` of a dynamically quantized layer is a method, and its input is float32.
        dtype = getattr(self.linear.weight, "dtype", torch.float32)
        inputs = torch.cat([feature.to(dtype) for feature in features], -1)
        return _SCORER_OUTPUT_SCALE * (self.linear(inputs) + self.network(inputs)).float()


class Corrector(nn.Module):
    """Scores the candidate corrections of single words.

    It is trained on equal numbers of corrupted words, correct entries, and correct words outside the lexicon.

    Args:
        config: Provides the sizes of the lexicon and the alphabet.
    """

    def __init__(self, config: RCEConfig) -> None:
        super().__init__()
        self.lexicon = AlignedLexicon(config)
        self.edits = EditCosts(config.alphabet_size)
        self.candidate = _Scorer(_CANDIDATE_FEATURE_COUNT, 1)
        self.word = _Scorer(_WORD_FEATURE_COUNT, 2)

    def forward(self, char_ids: Tensor, word_log_prior: Tensor, entries: Tensor) -> Tensor:
        """Score the candidates of each word, and the two alternatives to them.

        Args:
            char_ids: The written words, of shape (words, width).
            word_log_prior: Their `AlignedLexicon.get_log_prior`, of shape (words,).
            entries: The candidates' entry indices, of shape (words, candidates).

        Returns:
            Logits of shape (words, candidates + 2). The last two columns are `UNCHANGED_INDEX`, for a correct word,
            and `NO_MATCH_INDEX`, for a misspelling of none of the candidates.
        """
        if len(char_ids) > _CPU_WORDS_PER_PASS and char_ids.is_cpu:
            # Group words of similar length, because the edit distance is quadratic in the length of the longest.
            order = char_ids.count_nonzero(1).argsort()
            chunks = order.tensor_split(math.ceil(len(order) / _CPU_WORDS_PER_PASS))
            logits = torch.cat([self(char_ids[chunk], word_log_prior[chunk], entries[chunk]) for chunk in chunks])
            return gather_rows(logits, order.argsort())
        written = _Spellings.from_char_ids(char_ids)
        intended = _Spellings.from_char_ids(gather_rows(self.lexicon.char_ids, entries))
        logits, has_same_letters = self._score_candidates(written, intended, self.lexicon.log_prior[entries].float())
        # A known word is not a misspelling of itself.
        is_known = word_log_prior > MASKED_LOGIT
        logits = logits.masked_fill(has_same_letters & is_known[:, None], MASKED_LOGIT)
        return torch.cat([logits, self._score_alternatives(char_ids, written, word_log_prior[:, None])], 1)

    def compute_edit_cost(self, char_ids: Tensor, entries: Tensor) -> Tensor:
        """Compute the edit distance between each word and one entry.

        Args:
            char_ids: The written words, of shape (words, width).
            entries: An entry index for each word, of shape (words,).

        Returns:
            Costs of shape (words,).
        """
        if not len(entries):
            return torch.zeros(0, device=entries.device)
        written = _Spellings.from_char_ids(char_ids)
        intended = _Spellings.from_char_ids(self.lexicon.char_ids[entries, None])
        return self.edits(written.letters, intended.letters)[:, 0]

    def _score_candidates(self, written: _Spellings, intended: _Spellings, log_prior: Tensor) -> tuple[Tensor, Tensor]:
        """Return the candidates' logits, and whether each has exactly the word's letters: (words, candidates)."""
        edit_cost = self.edits(written.letters, intended.letters)
        prefix_lengths = _measure_common_prefixes(written.letters, intended.letters)
        lengths = written.lengths[:, None].expand_as(prefix_lengths)
        # The literals scale each feature to about unit range. Saved weights depend on them.
        features = [
            edit_cost / 8,
            _scale_log_prior(log_prior),
            _scale_length(lengths),
            (lengths - intended.lengths) / 2,
            # Only [BEG] is in common, so the first letters differ.
            prefix_lengths == 1,
            # Words that differ only in their suffixes are often both correct.
            (prefix_lengths - intended.lengths).exp(),
            (prefix_lengths - lengths).exp(),
        ]
        case_pairs = (written.case[:, None, :, None] * intended.case[:, :, None]).flatten(2)
        scores = self.candidate([*(feature[..., None] for feature in features), case_pairs])[..., 0]
        logits = scores + log_prior - edit_cost

        is_shared = (written.letters[:, None, :, None] == intended.letters[:, :, None]).any(3)
        shared_letter_counts = (is_shared & (written.letters != PAD)[:, None]).sum(2) - _DELIMITER_COUNT
        is_dissimilar = shared_letter_counts < _MIN_SHARED_LETTER_FRACTION * (lengths - _DELIMITER_COUNT)
        return logits.masked_fill(is_dissimilar, MASKED_LOGIT), prefix_lengths == lengths

    def _score_alternatives(self, char_ids: Tensor, written: _Spellings, word_log_prior: Tensor) -> Tensor:
        """Return the logits of `UNCHANGED_INDEX` and `NO_MATCH_INDEX`, from the word's frequency or its n-grams'."""
        ngram_indices, ngram_exists = hash_lexicon_ngrams(char_ids)
        ngram_counts = self.lexicon.ngram_counts[ngram_indices].float()
        log_counts = ngram_counts.log1p()
        log_count_sums = (log_counts * ngram_exists).sum(2)
        unseen_ngram_counts = ((ngram_counts == 0) & ngram_exists).sum(2)
        min_log_counts = log_counts.masked_fill(~ngram_exists, 8).amin(2)
        lengths = written.lengths[:, None].float()
        is_known = word_log_prior > MASKED_LOGIT
        # The literals scale each feature to about unit range. Saved weights depend on them.
        features = [
            log_count_sums / 30 - 1,
            unseen_ngram_counts / 2,
            min_log_counts / 3 - 1,
            _scale_length(lengths),
            4 / lengths,
            _has_homoglyph(char_ids)[:, None],
            written.case,
            is_known,
            _scale_log_prior(word_log_prior) * is_known,
        ]
        is_unchanged_column = torch.arange(2, device=char_ids.device) == 0
        log_prior = torch.where(is_known & is_unchanged_column, word_log_prior, _LOG_PROBABILITY_PER_SYMBOL * lengths)
        return self.word(features) + log_prior


def _measure_common_prefixes(written: Tensor, intended: Tensor) -> Tensor:
    """Return the lengths of the common prefixes of `written` (words, m) and `intended` (words, candidates, n)."""
    width = min(written.shape[-1], intended.shape[-1])
    written = written[:, None, :width]
    is_equal = (written == intended[..., :width]) & (written != PAD)
    return is_equal.cumprod(-1).sum(-1)


def _scale_length(lengths: Tensor) -> Tensor:
    return lengths / 8 - 1


def _scale_log_prior(log_prior: Tensor) -> Tensor:
    return log_prior / 4 + 2


class CandidateCorrections(NamedTuple):
    """The lexicon entries that some words may be misspellings of.

    Attributes:
        word_indices: Indices into the words that were checked, of shape (words,).
        entries: Entry indices of shape (words, candidates).
        probabilities: The probability that each entry was intended, of shape (words, candidates).
    """

    word_indices: Tensor
    entries: Tensor
    probabilities: Tensor


@dataclass
class _ScoredWords:
    """The corrector's results for a subset of the words."""

    word_indices: Tensor  # (words,)
    entries: Tensor  # (words, candidates)
    logits: Tensor  # (words, candidates + 1): the last column is `NO_MATCH_INDEX`
    log_odds: Tensor  # (words,): that the word is corrupted, against that it is correct


@dataclass
class _BestCandidates:
    """Features of the best entry for each suspect word that has one. All tensors have shape (words,)."""

    word_indices: Tensor
    log_prior: Tensor
    edit_cost: Tensor
    log_odds: Tensor  # that the word is a misspelling of an entry, against that it is correct
    piece_counts: Tensor  # of the written word
    saved_pieces: Tensor
    is_capitalized: Tensor
    has_homoglyph: Tensor
    adds_diacritic: Tensor  # whether the written word has a diacritic that the entry lacks


def find_misspellings(
    model: PreTrainedModel, char_ids: Tensor, piece_counts: Tensor, text_indices: Tensor, sequence_indices: Tensor
) -> CandidateCorrections | None:
    """Find the words that may be misspelt, and their candidate corrections.

    Args:
        model: A model that was aligned by retrieval.
        char_ids: The words of a batch, of shape (words, width).
        piece_counts: The number of subword pieces of each word, of shape (words,).
        text_indices: The batch row of each word, of shape (words,), sorted. Each row has its own noise level.
        sequence_indices: Like `text_indices`, with different values for the two texts of a pair.

    Returns:
        The candidates, or `None` if no word needs a correction.
    """
    noisy_text_share = model.config.noisy_text_share
    log_prior = model.corrector.lexicon.get_log_prior(char_ids)
    has_homoglyph = _has_homoglyph(char_ids)
    is_suspect = (log_prior <= MASKED_LOGIT) & ((piece_counts > 1) | has_homoglyph)
    suspect_indices = is_suspect.nonzero()[:, 0]
    if not len(suspect_indices):
        return None
    suspects = _score_words(model, char_ids, log_prior, suspect_indices)

    letter_counts = is_letter(char_ids).sum(1) - _DELIMITER_COUNT
    may_be_abbreviation = (letter_counts <= _MAX_ABBREVIATION_LETTERS) & ~has_homoglyph
    log_odds = suspects.log_odds - _ABBREVIATION_LOG_ODDS * may_be_abbreviation[suspect_indices]
    text_count = int(text_indices[-1]) + 1
    known_word_counts = text_indices[~is_suspect].bincount(minlength=text_count)
    suspect_text_indices = text_indices[suspect_indices]
    corruption_probabilities, noise_levels = infer_corruption(
        log_odds, suspect_text_indices, known_word_counts, noisy_text_share
    )
    probabilities = _compute_probabilities(suspects, corruption_probabilities, noise_levels[suspect_text_indices])
    is_noisy_text = (noise_levels > _NOISY_TEXT_THRESHOLD) & (suspect_text_indices.bincount(minlength=text_count) > 0)
    if not is_noisy_text.any() and not (probabilities.sum(1) > MIN_CORRECTION_PROBABILITY).any():
        return None

    best = _describe_best_candidates(model.corrector, suspects, char_ids, piece_counts)
    is_correctable = _filter_segments(sequence_indices, letter_counts, log_prior, is_suspect, best, noisy_text_share)
    probabilities = probabilities * is_correctable[suspect_indices, None]
    non_word_errors = CandidateCorrections(suspect_indices, suspects.entries, probabilities)

    # In a noisy text, a short and infrequent valid word may be a misspelling of a frequent one.
    is_short = (letter_counts > 1) & (letter_counts <= MAX_REAL_WORD_ERROR_LETTERS)
    is_infrequent = log_prior < _FREQUENT_WORD_LOG_PRIOR
    may_be_real_word_error = ~is_suspect & is_short & is_infrequent & is_noisy_text[text_indices] & is_correctable
    word_indices = may_be_real_word_error.nonzero()[:, 0]
    if not len(word_indices):
        return non_word_errors
    words = _score_words(model, char_ids, log_prior, word_indices)
    real_word_errors = _find_real_word_errors(words, noise_levels[text_indices[word_indices]])
    return CandidateCorrections(*map(torch.cat, zip(non_word_errors, real_word_errors, strict=True)))


def _score_words(model: PreTrainedModel, char_ids: Tensor, log_prior: Tensor, word_indices: Tensor) -> _ScoredWords:
    """Retrieve and score the candidates of the words at `word_indices`."""
    entry_chunks = []
    logit_chunks = []
    for indices in word_indices.split(_MAX_WORDS_PER_PASS):
        spellings = char_ids[indices]
        entries = model.corrector.lexicon.find_nearest_entries(model.embedding(spellings), CANDIDATE_COUNT)
        entry_chunks.append(entries)
        logit_chunks.append(model.corrector(spellings, log_prior[indices], entries))
    logits = torch.cat(logit_chunks)
    candidate_logits = logits[:, :UNCHANGED_INDEX]
    corruption_logits = torch.cat([candidate_logits, logits[:, NO_MATCH_INDEX:]], 1)
    log_odds = corruption_logits.logsumexp(1) - logits[:, UNCHANGED_INDEX]
    # A word that resembles no entry, such as one in another script, is not evidence of noise.
    log_odds = log_odds.masked_fill((candidate_logits <= MASKED_LOGIT).all(1), MASKED_LOGIT)
    return _ScoredWords(word_indices, torch.cat(entry_chunks), corruption_logits, log_odds)


def _compute_probabilities(words: _ScoredWords, corruption_probabilities: Tensor, noise_levels: Tensor) -> Tensor:
    """Return the probability that each candidate was intended, of shape (words, candidates)."""
    # At a high noise level, prefer a low-confidence candidate to the word's subword pieces.
    penalty = _NO_MATCH_LOGIT_PENALTY * (noise_levels / _NOISY_TEXT_THRESHOLD).clamp(max=1)
    no_match_logits = words.logits[:, NO_MATCH_INDEX] - penalty
    logits = torch.cat([words.logits[:, :NO_MATCH_INDEX], no_match_logits[:, None]], 1)
    return logits.softmax(1)[:, :NO_MATCH_INDEX] * corruption_probabilities[:, None]


def _find_real_word_errors(words: _ScoredWords, noise_levels: Tensor) -> CandidateCorrections:
    """Use the noise level of each word's text as the prior probability that the word is corrupted."""
    corruption_probabilities = (words.log_odds + noise_levels.logit()).sigmoid()
    probabilities = _compute_probabilities(words, corruption_probabilities, noise_levels)
    return CandidateCorrections(words.word_indices, words.entries, probabilities)


def infer_corruption(
    log_odds: Tensor, text_indices: Tensor, known_word_counts: Tensor, noisy_text_share: float
) -> tuple[Tensor, Tensor]:
    """Apply Bayes' rule over a grid of noise levels and unknown-word rates, for each text.

    Args:
        log_odds: For each word outside the lexicon, the log-likelihood ratio of corrupted to correct. Shape (words,).
        text_indices: The text of each of these words, of shape (words,).
        known_word_counts: The number of other words in each text, of shape (texts,).
        noisy_text_share: The prior probability that a text is noisy.

    Returns:
        The probability that each word is corrupted, of shape (words,), and the expected fraction of corrupted words in
        each text, of shape (texts,).
    """
    # The last two axes of the tensors below are (noise levels, unknown-word rates).
    noise_levels = log_odds.new_tensor(_NOISE_LEVELS)[:, None]
    unknown_rates = log_odds.new_tensor(_UNKNOWN_WORD_RATES)
    noisy_level_count = len(_NOISE_LEVELS) - 1
    level_prior = [1 - noisy_text_share] + [noisy_text_share / noisy_level_count] * noisy_level_count
    prior = log_odds.new_tensor(level_prior)[:, None] * log_odds.new_tensor(_UNKNOWN_WORD_RATE_PRIOR)

    log_corrupted = (noise_levels * _NON_WORD_ERROR_FRACTION).log() + log_odds[:, None, None]
    log_unknown = torch.logaddexp(log_corrupted, ((1 - noise_levels) * unknown_rates).log())
    log_known = (noise_levels * (1 - _NON_WORD_ERROR_FRACTION) + (1 - noise_levels) * (1 - unknown_rates)).log()
    log_joint = (prior.log() + known_word_counts[:, None, None] * log_known).index_add(0, text_indices, log_unknown)
    posterior = log_joint.flatten(1).softmax(1).view_as(log_joint)

    corruption_probabilities = (posterior[text_indices] * (log_corrupted - log_unknown).exp()).sum((1, 2))
    return corruption_probabilities, (posterior * noise_levels).sum((1, 2))


def _describe_best_candidates(
    corrector: Corrector, suspects: _ScoredWords, char_ids: Tensor, piece_counts: Tensor
) -> _BestCandidates:
    """Compute the segment filter's features. `char_ids` and `piece_counts` cover all words, not only `suspects`."""
    lexicon = corrector.lexicon
    candidate_logits = suspects.logits[:, :NO_MATCH_INDEX]
    best_entries = suspects.entries.gather(1, candidate_logits.argmax(1, keepdim=True))[:, 0]
    log_odds = suspects.log_odds + candidate_logits.logsumexp(1) - suspects.logits.logsumexp(1)
    has_candidate = (candidate_logits > MASKED_LOGIT).any(1)
    word_indices = suspects.word_indices[has_candidate]
    best_entries = best_entries[has_candidate]
    spellings = char_ids[word_indices]
    is_diacritic = (spellings >= DIACRITIC_IDS.start) & (spellings < DIACRITIC_IDS.stop)
    is_in_entry = (spellings[:, :, None] == lexicon.char_ids[best_entries, None]).any(2)
    return _BestCandidates(
        word_indices=word_indices,
        log_prior=lexicon.log_prior[best_entries].float(),
        edit_cost=corrector.compute_edit_cost(spellings, best_entries),
        log_odds=log_odds[has_candidate],
        piece_counts=piece_counts[word_indices],
        saved_pieces=piece_counts[word_indices] - lexicon.count_pieces(best_entries),
        is_capitalized=(spellings == UP).any(1),
        has_homoglyph=_has_homoglyph(spellings),
        adds_diacritic=(is_diacritic & ~is_in_entry).any(1),
    )


def _filter_segments(
    sequence_indices: Tensor,
    letter_counts: Tensor,
    log_prior: Tensor,
    is_suspect: Tensor,
    best: _BestCandidates,
    noisy_text_share: float,
) -> Tensor:
    """Return whether each word's segment passes the language test and the noise test. Tensors have shape (words,).

    The corrector scores each word alone, so to it a rare inflection or a word of a related language resembles a typo.
    Each test sums log-odds over a segment. A suspect word that is not in `best` is of another script, and adds nothing.
    """
    is_known = log_prior > MASKED_LOGIT
    language_evidence = _score_language(log_prior, letter_counts, _KNOWN_WORD_BIAS, _MIN_KNOWN_EVIDENCE)
    language_evidence = torch.where(is_known, language_evidence, _UNLISTED_WORD_EVIDENCE * ~is_suspect)
    corrected_bias = _CORRECTED_WORD_BIAS + _LANGUAGE_WEIGHTS["edit_cost"] * best.edit_cost
    suspect_letter_counts = letter_counts[best.word_indices]
    language_evidence[best.word_indices] = _score_language(
        best.log_prior, suspect_letter_counts, corrected_bias, _MIN_CORRECTED_EVIDENCE
    )
    noise_evidence = _CORRECT_WORD_EVIDENCE * ~is_suspect
    noise_evidence[best.word_indices] = _score_typos(best, suspect_letter_counts)

    segment_ids = _assign_segments(sequence_indices)
    evidence = torch.stack([language_evidence, noise_evidence], 1)
    totals = torch.zeros_like(evidence).index_add(0, segment_ids, evidence)[segment_ids]
    segment_sizes = segment_ids.bincount()[segment_ids, None]
    biases = totals.new_tensor(_LONG_SEGMENT_BIASES).lerp(totals.new_tensor(_SINGLE_WORD_BIASES), 1 / segment_sizes)
    actual_logit, fitted_logit = totals.new_tensor([noisy_text_share, _FITTED_NOISY_TEXT_SHARE]).logit(_LOGIT_EPSILON)
    biases[:, 1] += actual_logit - fitted_logit
    return (totals + biases > 0).all(1)


def _score_language(log_prior: Tensor, letter_counts: Tensor, bias: Tensor | float, minimum: float) -> Tensor:
    evidence = _LANGUAGE_WEIGHTS["log_prior"] * log_prior + _LANGUAGE_WEIGHTS["length"] * letter_counts + bias
    return torch.logaddexp(evidence, evidence.new_tensor(minimum)).clamp(max=_MAX_WORD_EVIDENCE)


def _score_typos(best: _BestCandidates, letter_counts: Tensor) -> Tensor:
    pieces_per_letter = best.piece_counts / letter_counts.clamp(min=1)
    # Many pieces indicate a foreign word, unless a homoglyph explains them.
    pieces_per_letter = pieces_per_letter.masked_fill(best.has_homoglyph, _TYPICAL_PIECES_PER_LETTER)
    features = {
        "log_odds": best.log_odds.clamp(-_MAX_LOG_ODDS, _MAX_LOG_ODDS),
        "length": letter_counts,
        "saved_pieces": best.saved_pieces.clamp(max=_MAX_SAVED_PIECES),
        "pieces_per_letter": pieces_per_letter,
        "is_capitalized": best.is_capitalized,
        "adds_diacritic": best.adds_diacritic,
    }
    logits = torch.stack([weight * features[name] for name, weight in _NOISE_WEIGHTS.items()]).sum(0) + _TYPO_BIAS
    return functional.softplus(logits) + _UNKNOWN_WORD_EVIDENCE


def _assign_segments(sequence_indices: Tensor) -> Tensor:
    """Split each sequence into segments of equal size, and return each word's segment id, below the word count."""
    first_indices = torch.searchsorted(sequence_indices, sequence_indices)
    word_counts = torch.searchsorted(sequence_indices, sequence_indices, right=True) - first_indices
    segment_counts = (word_counts + _MAX_SEGMENT_WORDS - 1) // _MAX_SEGMENT_WORDS
    offsets = torch.arange(len(sequence_indices), device=sequence_indices.device) - first_indices
    return first_indices + offsets * segment_counts // word_counts
