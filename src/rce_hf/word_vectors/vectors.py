"""`WordVectors`: the embedding of any checkpoint, with the interface of gensim's `KeyedVectors`."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from rce_hf.loading import load_config, load_model, load_tokenizer
from rce_hf.model.modeling_rce import RCEPreTrainedModel
from rce_hf.model.rce_alphabet import fold_case
from rce_hf.utils.errors import InputError
from rce_hf.word_vectors.encoders import build_word_encoder
from rce_hf.word_vectors.file_formats import write_word2vec

_CACHE_CAPACITY = 1 << 17
# A batch must fit in the cache.
_ENCODE_BATCH_SIZE = 1 << 15
_MIN_NORM = 1e-12
# Prevents a division by zero in `most_similar_cosmul`. The value is gensim's.
_COSMUL_EPSILON = 1e-6

# A word, or a vector of shape (vector_size,).
Key = str | np.ndarray
Terms = Key | Iterable[Key | tuple[Key, float]] | None
# A list of (word, score) pairs, or an array of scores if `topn` is `None`. A union would make every caller narrow it.
SearchResult = Any


class WordVectors:
    """Computes a vector for any string. Searches and exports cover the dictionary, `index_to_key`.

    Args:
        model: A model with any head. Its embedding is copied, so later training does not change these vectors.
        tokenizer: The model's tokenizer.

    Attributes:
        vector_size: The size of a vector.
    """

    def __init__(self, model: RCEPreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self._encoder = build_word_encoder(model, tokenizer)
        self.vector_size: int = model.get_input_embeddings().embedding_dim
        self._create_cache()

    @classmethod
    def from_pretrained(cls, checkpoint: str | os.PathLike[str], device: str | torch.device = "cpu") -> "WordVectors":
        """Load the context-free vectors of a checkpoint, with or without a backbone.

        Args:
            checkpoint: A directory, or a model id on the Hub.
            device: The device that computes the vectors.

        Returns:
            The checkpoint's vectors.
        """
        # This rejects a checkpoint of another model type.
        load_config(checkpoint)
        return cls(load_model(checkpoint).to(device), load_tokenizer(checkpoint))

    def __getstate__(self) -> dict[str, Any]:
        # Without the caches, worker processes get a small pickle, and `datasets` computes a stable fingerprint.
        return {"_encoder": self._encoder, "vector_size": self.vector_size}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._create_cache()

    def _create_cache(self) -> None:
        self._lock = threading.Lock()
        self._cache_indices: dict[str, int] = {}
        # The operating system allocates a page only when it is first written.
        self._cache = np.empty((_CACHE_CAPACITY, self.vector_size), np.float32)

    def _add_to_cache(self, words: list[str]) -> None:
        """Ensure that all `words` are cached, clearing the cache if it is full. The caller holds the lock."""
        missing_words = [word for word in dict.fromkeys(words) if word not in self._cache_indices]
        if not missing_words:
            return
        if len(self._cache_indices) + len(missing_words) > _CACHE_CAPACITY:
            self._cache_indices.clear()
            missing_words = list(dict.fromkeys(words))
        for word in missing_words:
            if not isinstance(word, str):
                raise TypeError(f"A word must be a string, but {word!r} is a {type(word).__name__}.")
        start = len(self._cache_indices)
        stop = start + len(missing_words)
        self._cache[start:stop] = self._encoder.encode_words([word.strip() for word in missing_words])
        self._cache_indices.update(zip(missing_words, range(start, stop), strict=True))

    def encode(self, words: Iterable[str]) -> np.ndarray:
        """Compute the vectors of several words.

        Args:
            words: Each string is read as one word, without its surrounding whitespace.

        Returns:
            A float32 array of shape (word_count, vector_size).
        """
        if isinstance(words, str):
            raise TypeError(f"encode takes a list of words. For one word, use get_vector({words!r}).")
        words = list(words)
        vectors = np.empty((len(words), self.vector_size), np.float32)
        with self._lock:
            for start in range(0, len(words), _ENCODE_BATCH_SIZE):
                batch = words[start : start + _ENCODE_BATCH_SIZE]
                self._add_to_cache(batch)
                indices = np.fromiter(map(self._cache_indices.__getitem__, batch), np.int64, len(batch))
                # Writing to newly allocated pages dominates a large call, and torch copies with several threads.
                output = torch.from_numpy(vectors[start : start + len(batch)])
                torch.index_select(torch.from_numpy(self._cache), 0, torch.from_numpy(indices), out=output)
        return vectors

    def get_vector(self, key: str, norm: bool = False) -> np.ndarray:
        """Compute the vector of one word.

        Args:
            key: Any string.
            norm: Whether to scale the vector to unit length.

        Returns:
            A float32 array of shape (vector_size,).
        """
        with self._lock:
            if key not in self._cache_indices:
                self._add_to_cache([key])
            vector = self._cache[self._cache_indices[key]].copy()
        return _normalize_vectors(vector) if norm else vector

    def __getitem__(self, keys: str | Iterable[str]) -> np.ndarray:
        return self.get_vector(keys) if isinstance(keys, str) else self.encode(keys)

    def __contains__(self, key: object) -> bool:
        """True for every string, as with gensim's fastText vectors. Use `key_to_index` to query the dictionary."""
        return isinstance(key, str)

    def __len__(self) -> int:
        return len(self.index_to_key)

    def __iter__(self) -> Iterator[str]:
        return iter(self.index_to_key)

    @cached_property
    def index_to_key(self) -> list[str]:
        """The dictionary: the words of the corpus, most frequent first."""
        return self._encoder.list_dictionary_words()

    @cached_property
    def key_to_index(self) -> dict[str, int]:
        """The index of each word in `index_to_key`."""
        return {word: index for index, word in enumerate(self.index_to_key)}

    @cached_property
    def vectors(self) -> np.ndarray:
        """The vectors of `index_to_key`, of shape (dictionary_size, vector_size)."""
        return self.encode(self.index_to_key)

    @cached_property
    def _unit_vectors(self) -> np.ndarray:
        if not self.index_to_key:
            raise InputError("This checkpoint's tokenizer has no dictionary, so there are no words to search.")
        return _normalize_vectors(self.encode(self.index_to_key))

    def fold_word(self, word: str) -> str:
        """Case-fold a word with this checkpoint's case mappings.

        Args:
            word: Any string.

        Returns:
            A key that is equal for all letter cases of `word`.
        """
        return fold_case(word, self._encoder.turkic_casing)

    def similarity(self, w1: str, w2: str) -> float:
        """Compare two words.

        Args:
            w1: The first word.
            w2: The second word.

        Returns:
            The cosine similarity of their vectors.
        """
        first_vector, second_vector = _normalize_vectors(self.encode([w1, w2]))
        return float(first_vector @ second_vector)

    def distance(self, w1: str, w2: str) -> float:
        """Compare two words.

        Args:
            w1: The first word.
            w2: The second word.

        Returns:
            The cosine distance, `1 - similarity(w1, w2)`.
        """
        return 1 - self.similarity(w1, w2)

    def n_similarity(self, ws1: Sequence[str], ws2: Sequence[str]) -> float:
        """Compare two lists of words.

        Args:
            ws1: One or more words.
            ws2: One or more words.

        Returns:
            The cosine similarity of the two mean vectors.
        """
        if len(ws1) == 0 or len(ws2) == 0:
            raise ValueError("ws1 and ws2 must each contain at least one word.")
        first_mean = self.encode(ws1).mean(0)
        second_mean = self.encode(ws2).mean(0)
        return float(_normalize_vectors(first_mean) @ _normalize_vectors(second_mean))

    def doesnt_match(self, words: Sequence[str]) -> str:
        """Find the outlier in a list of words.

        Args:
            words: One or more words.

        Returns:
            The word with the lowest cosine similarity to the mean of all their unit vectors.
        """
        if len(words) == 0:
            raise ValueError("words must contain at least one word.")
        vectors = _normalize_vectors(self.encode(words))
        similarities = vectors @ vectors.mean(0)
        return words[int(similarities.argmin())]

    def most_similar(
        self, positive: Terms = None, negative: Terms = None, topn: int | None = 10, restrict_vocab: int | None = None
    ) -> SearchResult:
        """Find the dictionary words that are nearest to the sum of `positive` minus the sum of `negative`.

        For example, `most_similar(["king", "woman"], ["man"])` solves an analogy.

        Args:
            positive: A word, a vector of shape (vector_size,), or a list of words, vectors and (word or vector, weight)
                pairs. The default weight is 1.
            negative: As `positive`, with a default weight of -1.
            topn: The maximum number of results.
            restrict_vocab: Search only the first this many words of the dictionary.

        Returns:
            (word, cosine similarity) pairs in descending order, without the query's words. With `topn=None`, an array
            with the similarity of each searched word.
        """
        terms = _parse_terms(positive, 1.0) + _parse_terms(negative, -1.0)
        if not terms:
            raise ValueError("positive or negative must contain at least one word or vector.")
        weighted_vectors = [weight * self._get_query_vector(key) for key, weight in terms]
        query = _normalize_vectors(np.stack(weighted_vectors).sum(0, np.float32))
        return self._select_top_words(self._unit_vectors[:restrict_vocab] @ query, terms, topn)

    def most_similar_cosmul(
        self, positive: Terms = None, negative: Terms = None, topn: int | None = 10, restrict_vocab: int | None = None
    ) -> SearchResult:
        """Search by Levy and Goldberg's 3CosMul, a product of similarities in which no single term can dominate.

        Args:
            positive: The terms of the numerator, as for `most_similar`. Only the sign of a weight is used.
            negative: The terms of the denominator.
            topn: The maximum number of results.
            restrict_vocab: Search only the first this many words of the dictionary.

        Returns:
            As `most_similar`, with 3CosMul scores.
        """
        terms = _parse_terms(positive, 1.0) + _parse_terms(negative, -1.0)
        is_positive = np.array([weight > 0 for _, weight in terms])
        if not is_positive.any():
            raise ValueError("positive must contain at least one word or vector.")
        query_vectors = np.stack([self._get_query_vector(key) for key, _ in terms], 1)
        # Cosines are mapped from [-1, 1] to [0, 1].
        similarities = (1 + self._unit_vectors[:restrict_vocab] @ query_vectors) / 2
        scores = similarities[:, is_positive].prod(1) / (similarities[:, ~is_positive].prod(1) + _COSMUL_EPSILON)
        return self._select_top_words(scores, terms, topn)

    def similar_by_word(self, word: str, topn: int | None = 10, restrict_vocab: int | None = None) -> SearchResult:
        """Find the dictionary words that are nearest to a word.

        Args:
            word: Any string.
            topn: The maximum number of results.
            restrict_vocab: Search only the first this many words of the dictionary.

        Returns:
            As `most_similar`.
        """
        return self.most_similar([word], topn=topn, restrict_vocab=restrict_vocab)

    def similar_by_key(self, key: str, topn: int | None = 10, restrict_vocab: int | None = None) -> SearchResult:
        """The same as `similar_by_word`. gensim has both names.

        Args:
            key: Any string.
            topn: The maximum number of results.
            restrict_vocab: Search only the first this many words of the dictionary.

        Returns:
            As `most_similar`.
        """
        return self.most_similar([key], topn=topn, restrict_vocab=restrict_vocab)

    def similar_by_vector(
        self, vector: np.ndarray, topn: int | None = 10, restrict_vocab: int | None = None
    ) -> SearchResult:
        """Find the dictionary words that are nearest to a vector.

        Args:
            vector: Of shape (vector_size,).
            topn: The maximum number of results.
            restrict_vocab: Search only the first this many words of the dictionary.

        Returns:
            As `most_similar`.
        """
        return self.most_similar([vector], topn=topn, restrict_vocab=restrict_vocab)

    def _get_query_vector(self, key: Key) -> np.ndarray:
        return self.get_vector(key, norm=True) if isinstance(key, str) else np.asarray(key, np.float32)

    def _select_top_words(self, scores: np.ndarray, terms: list[tuple[Key, float]], topn: int | None) -> SearchResult:
        if topn is None:
            return scores
        result_count = max(topn, 0)
        query_words = {self._encoder.normalize_word(key.strip()) for key, _ in terms if isinstance(key, str)}
        candidate_count = min(result_count + len(query_words), len(scores))
        top_indices = torch.from_numpy(scores).topk(candidate_count).indices.tolist()
        candidates = [(self.index_to_key[index], float(scores[index])) for index in top_indices]
        return [(word, score) for word, score in candidates if word not in query_words][:result_count]

    def save_word2vec_format(
        self, fname: str | os.PathLike[str], binary: bool = False, *, words: Iterable[str] | None = None
    ) -> None:
        """Write vectors in the word2vec format.

        Args:
            fname: The output file. As in gensim, an existing file is replaced, and a name that ends in `.gz`, `.bz2` or
                `.xz` is compressed.
            binary: Whether to write the binary format instead of text.
            words: The words to write, by default `index_to_key`. They must not contain whitespace.
        """
        unique_words = self.index_to_key if words is None else list(dict.fromkeys(words))
        write_word2vec(fname, unique_words, self.encode(unique_words), binary)


def _normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=_MIN_NORM)


def _parse_terms(terms: Terms, default_weight: float) -> list[tuple[Key, float]]:
    """Convert a query argument to (word or vector, weight) pairs."""
    if terms is None:
        return []
    if isinstance(terms, str) or (isinstance(terms, np.ndarray) and terms.ndim == 1 and terms.dtype.kind == "f"):
        return [(terms, default_weight)]
    return [(term, default_weight) if isinstance(term, str | np.ndarray) else (term[0], term[1]) for term in terms]
