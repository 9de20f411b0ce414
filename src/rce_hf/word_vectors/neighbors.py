"""A nearest-neighbor search that merges the case variants of a word."""

from rce_hf.word_vectors.vectors import WordVectors

# The number of candidates to retrieve for each result, since several may be case variants of one word.
_CANDIDATES_PER_RESULT = 4


def find_distinct_neighbors(vectors: WordVectors, word: str, count: int) -> list[tuple[str, float]]:
    """Find the nearest dictionary words, each only in the case variant that is nearest.

    Args:
        vectors: The vectors to search.
        word: Any string. Its own case variants are excluded.
        count: The maximum number of results.

    Returns:
        (word, cosine similarity) pairs in descending order of similarity.
    """
    seen_keys = {vectors.fold_word(word)}
    neighbors = []
    for candidate, similarity in vectors.most_similar(word, topn=_CANDIDATES_PER_RESULT * (count + 1)):
        key = vectors.fold_word(candidate)
        if key not in seen_keys:
            seen_keys.add(key)
            neighbors.append((candidate, similarity))
    return neighbors[:count]
