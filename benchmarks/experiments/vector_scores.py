"""Quality scores for word vectors, overall and separately for the words seen and unseen in the training corpus."""

from collections import Counter
from functools import cache

import numpy as np
import torch
from baselines.word_vectors import MIN_COUNT, read_normalized_sentences
from harness.data import evaluate_model, get_data_path, open_text
from scipy.stats import spearmanr
from sklearn.preprocessing import normalize

from rce_hf.evaluation import metrics
from rce_hf.evaluation.embeddings import Embedding
from rce_hf.model.rce_alphabet import fold_case

SIMILARITY_DATASETS = {"en": ("en_rw", "en_simlex999", "en_ws353"), "ko": ("ko_ws353",), "uz": ("uz_simreluz",)}
MISSPELLING_FILES = {"de": "de.tsv", "en": "en.tsv.gz"}
_ODD_ONE_OUT_SET_COUNT = 5000
_MIN_CORRELATION_PAIRS = 3
_LATIN_LEMMA_COUNT = 3000
_MAX_MISSPELLING_COUNT = 2000
_NEIGHBOR_COUNT = 5


def _read_tsv_rows(relative_path):
    with open_text(get_data_path(f"eval/{relative_path}")) as file:
        return [line.rstrip("\n").split("\t") for line in file if line.strip()]


@cache
def count_corpus_words(corpus):
    return Counter(word for words in read_normalized_sentences(corpus) for word in words)


def _mark_seen_words(words, word_counts):
    return np.array([fold_case(word) in word_counts for word in words])


def _score_subsets(name, compute_score, is_seen, min_size):
    """Apply `compute_score` to a mask of all items, and of the seen and the unseen ones if there are `min_size`."""
    scores = {name: compute_score(np.ones_like(is_seen))}
    for subset, mask in (("seen", is_seen), ("unseen", ~is_seen)):
        if mask.sum() >= min_size:
            scores[f"{name}_{subset}"] = compute_score(mask)
    return scores


def _score_categories(encode, language, word_counts):
    """TopK and Odd-One-Out by cosine, among the data set's words. A set counts as seen if its outlier is."""
    categories, words = zip(*_read_tsv_rows(f"categories/{language}.tsv"), strict=True)
    inputs = {"predictions": encode(words), "references": categories, "distance": "cosine"}
    is_seen = _mark_seen_words(words, word_counts)
    topk = metrics.TopK().compute(**inputs)
    odd_one_out = metrics.OddOneOut().compute(**inputs, draws=_ODD_ONE_OUT_SET_COUNT)
    is_outlier_seen = is_seen[odd_one_out["sets"][:, -1]]
    scores = {"seen_share": is_seen.mean()}
    scores |= _score_subsets("topk", lambda mask: topk["by_word"][mask].mean(), is_seen, min_size=1)
    scores |= _score_subsets("ooo", lambda mask: odd_one_out["found"][mask].mean(), is_outlier_seen, min_size=1)
    return scores


def _score_similarity(encode, dataset, word_counts):
    """Spearman's correlation of cosines with human ratings. A pair counts as seen if both of its words are."""
    first_words, second_words, ratings = zip(*_read_tsv_rows(f"similarity/{dataset}.tsv"), strict=True)
    ratings = np.array(ratings, float)
    cosines = (normalize(encode(first_words)) * normalize(encode(second_words))).sum(1)
    is_seen = _mark_seen_words(first_words, word_counts) & _mark_seen_words(second_words, word_counts)
    return _score_subsets(
        dataset, lambda mask: spearmanr(cosines[mask], ratings[mask]).statistic, is_seen, _MIN_CORRELATION_PAIRS
    )


def evaluate_latin_inflection(vectors):
    """Run the `case-number` task on the forms of a fixed sample of Latin lemmas."""
    rows = _read_tsv_rows("inflection/la.tsv.gz")
    lemmas = sorted({row[0] for row in rows})
    sampled_lemmas = set(np.random.default_rng(0).permutation(lemmas)[:_LATIN_LEMMA_COUNT])
    return evaluate_model("case-number", vectors, [row for row in rows if row[0] in sampled_lemmas], folds=3)


def _score_misspellings(encode, file_name, word_counts):
    """Return how often the correct word is among the nearest vocabulary words of an out-of-vocabulary misspelling."""
    words = [word for word, count in word_counts.items() if count >= MIN_COUNT]
    word_to_index = {word: index for index, word in enumerate(words)}
    pairs = sorted({tuple(map(fold_case, row)) for row in _read_tsv_rows(f"noise/{file_name}")})
    cases = [
        (word_to_index[correct], misspelling)
        for correct, misspelling in pairs
        if correct in word_to_index and misspelling not in word_to_index
    ]
    stride = len(cases) // _MAX_MISSPELLING_COUNT + 1
    expected_indices, misspellings = zip(*cases[::stride], strict=True)
    cosines = torch.from_numpy(normalize(encode(misspellings))) @ torch.from_numpy(normalize(encode(words))).T
    is_match = cosines.topk(_NEIGHBOR_COUNT).indices == torch.tensor(expected_indices)[:, None]
    return is_match.any(1).float().mean().item()


def score_vectors(vectors, language, corpus):
    """Return every score for which `language` has data. `corpus` is the training corpus."""
    word_counts = count_corpus_words(corpus)
    encode = Embedding(vectors).encode
    scores = _score_categories(encode, language, word_counts)
    for dataset in SIMILARITY_DATASETS.get(language, ()):
        scores |= _score_similarity(encode, dataset, word_counts)
    if language == "la":
        scores["case_error"] = 1 - evaluate_latin_inflection(vectors)["scores"]["accuracy"]["mean"]
    if language in MISSPELLING_FILES:
        scores["misspellings"] = _score_misspellings(encode, MISSPELLING_FILES[language], word_counts)
    return {name: float(value) for name, value in scores.items()}
