"""One interface to the word vectors of a checkpoint, a vector file, or an object like gensim's `KeyedVectors`."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np

from rce_hf.model.rce_alphabet import fold_case, normalize_word
from rce_hf.utils.errors import InputError
from rce_hf.utils.paths import expand_path
from rce_hf.word_vectors.file_formats import read_vectors
from rce_hf.word_vectors.vectors import WordVectors

# The number of vectors from which the mean and standard deviation of random vectors are estimated.
_MAX_SAMPLE_SIZE = 1000


class KeyedVectorsLike(Protocol):
    """The part of the interface of gensim's `KeyedVectors` that evaluation uses."""

    @property
    def index_to_key(self) -> Sequence[str]: ...

    @property
    def vector_size(self) -> int: ...

    def __contains__(self, word: str, /) -> bool: ...

    def __getitem__(self, words: list[str], /) -> np.ndarray: ...


VectorModel = str | os.PathLike[str] | KeyedVectorsLike


class Embedding:
    """Word vectors with fallbacks: a missing word is looked up in other letter cases, or else gets a random vector.

    Args:
        model: A checkpoint, a word2vec, GloVe or fastText file, `WordVectors`, or gensim's `KeyedVectors`.
    """

    def __init__(self, model: VectorModel) -> None:
        if isinstance(model, str | os.PathLike):
            path = expand_path(model)
            model = read_vectors(path) if path.is_file() else WordVectors.from_pretrained(model)
        self._vectors = model
        self.fold_word: Callable[[str], str] = model.fold_word if isinstance(model, WordVectors) else fold_case
        self._key_by_normalized_word = {normalize_word(key): key for key in model.index_to_key}
        self._key_by_folded_word: dict[str, str] = {}
        for key in model.index_to_key:
            self._key_by_folded_word.setdefault(self.fold_word(key), key)

    @property
    def vocabulary(self) -> list[str]:
        """Each word once, in its most frequent letter case, by descending frequency."""
        return list(self._key_by_folded_word.values())

    def has_vector(self, word: str) -> bool:
        """Test whether the model has a vector for a word, or can compute one from its characters.

        Args:
            word: A word in any letter case.

        Returns:
            False if `encode` gives the word a random vector.
        """
        return self._find_key(word) in self._vectors

    def is_in_vocabulary(self, word: str) -> bool:
        """Test whether a word is in the model's vocabulary.

        Args:
            word: A word in any letter case.

        Returns:
            Whether `vocabulary` has the word in some letter case.
        """
        return self.fold_word(word) in self._key_by_folded_word

    def encode(self, words: Iterable[str]) -> np.ndarray:
        """Look up or compute word vectors.

        Args:
            words: Any words. One without a vector gets a random vector that is seeded by the word.

        Returns:
            A float32 array of shape (word_count, vector_size).
        """
        keys = list(map(self._find_key, words))
        has_vector = np.array([key in self._vectors for key in keys], bool)
        vectors = np.empty((len(keys), self._vectors.vector_size), np.float32)
        if has_vector.any():
            vectors[has_vector] = self._vectors[[key for key in keys if key in self._vectors]]
        if not has_vector.all():
            vectors[~has_vector] = self._generate_random_vectors([key for key in keys if key not in self._vectors])
        is_finite = np.isfinite(vectors).all(axis=1)
        if not is_finite.all():
            raise InputError(f"The vector of {keys[is_finite.argmin()]!r} is not finite.")
        return vectors

    @cached_property
    def _is_lowercase(self) -> bool:
        return all(word == word.lower() for word in self._key_by_normalized_word)

    def _find_key(self, word: str) -> str:
        """Return the spelling under which the model is queried for `word`."""
        if isinstance(self._vectors, WordVectors):
            return word
        folded_word = fold_case(word)
        if key := self._key_by_normalized_word.get(word) or self._key_by_folded_word.get(folded_word):
            return key
        return folded_word if self._is_lowercase else word

    def _generate_random_vectors(self, words: Sequence[str]) -> np.ndarray:
        """Sample vectors with the mean and standard deviation of the model's vectors.

        With zero vectors, all missing words would be each other's nearest neighbors.
        """
        vocabulary = self.vocabulary
        stride = len(vocabulary) // _MAX_SAMPLE_SIZE + 1
        sample = self._vectors[vocabulary[::stride]]
        generators = (np.random.default_rng(list(fold_case(word).encode())) for word in words)
        standard_vectors = np.array([generator.standard_normal(sample.shape[1]) for generator in generators])
        return sample.mean(axis=0) + sample.std(axis=0) * standard_vectors
