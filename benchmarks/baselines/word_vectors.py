"""Word-vector baselines.

`train_subword_model` runs the `fasttext` and `floret` packages, the baselines of `rce-hf vectors`. These two cannot be
imported into the same process. `CLASSIC_TRAINERS` holds the baselines of the Nepali and Korean papers.
"""

import importlib
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from gensim.models import FastText, KeyedVectors, Word2Vec
from harness.data import open_text
from scipy import sparse

from rce_hf import RCETokenizer
from rce_hf.data.reader import read_lines
from rce_hf.model.rce_alphabet import fold_case

THREAD_COUNT = 2
MIN_COUNT = 2
_TUNED_SETTINGS = {"epoch": 15, "ws": 10, "minCount": MIN_COUNT}
# The package and the settings of each system.
_SUBWORD_SYSTEMS = {
    "fasttext": ("fasttext", {}),
    "fasttext-tuned": ("fasttext", _TUNED_SETTINGS),
    # The hash table settings that floret's authors recommend.
    "floret": ("floret", _TUNED_SETTINGS | {"mode": "floret", "hashCount": 2, "bucket": 50_000, "minn": 4, "maxn": 5}),
}
_GLOVE_BATCH_SIZE = 8192
_GLOVE_LEARNING_RATE = 0.05
# x_max and alpha of GloVe's weighting function.
_GLOVE_MAX_COUNT = 10
_GLOVE_EXPONENT = 0.75


def read_normalized_sentences(corpus):
    """Yield each line as a list of lower-case words, without punctuation."""
    split_words = RCETokenizer().lexicon.split_words
    for line in filter(None, read_lines(corpus)):
        yield [word for word in split_words(fold_case(line)) if any(map(str.isalnum, word))]


def train_subword_model(system, corpus, model_path):
    """Train and save a model, and return the training seconds, without text normalization and saving.

    The time is processor time divided by `THREAD_COUNT`, which is a lower bound on the wall-clock time.
    """
    package_name, settings = _SUBWORD_SYSTEMS[system]
    with tempfile.TemporaryDirectory() as directory:
        text_path = Path(directory, "text")
        lines = (" ".join(words) + "\n" for words in read_normalized_sentences(corpus))
        text_path.write_text("".join(lines), encoding="utf-8")
        package = importlib.import_module(package_name)
        start_time = time.process_time()
        model = package.train_unsupervised(str(text_path), dim=128, thread=THREAD_COUNT, verbose=0, **settings)
        seconds = (time.process_time() - start_time) / THREAD_COUNT
    model.save_model(str(model_path))
    return seconds


class SubwordVectors:
    """A fastText or floret model with the interface that `rce_hf.evaluate` accepts."""

    def __init__(self, system, model_path):
        package_name, _ = _SUBWORD_SYSTEMS[system]
        self.model = importlib.import_module(package_name).load_model(str(model_path))
        self.index_to_key = [word for word in self.model.words if word != "</s>"]
        self.vector_size = self.model.get_dimension()

    def __contains__(self, word):
        return True

    def __getitem__(self, words):
        return np.stack([self.model.get_word_vector(word) for word in words])


def read_split_sentences(corpus):
    """Return the lines of a preprocessed corpus as lists of words, as `CLASSIC_TRAINERS` take them."""
    with open_text(corpus) as file:
        return [line.split() for line in file.read().splitlines()]


def train_cbow(sentences, size, window):
    return Word2Vec(sentences, vector_size=size, window=window, min_count=MIN_COUNT, epochs=15, workers=1).wv


def train_skip_gram(sentences, size, window):
    return Word2Vec(sentences, vector_size=size, window=window, min_count=MIN_COUNT, sg=1, workers=1).wv


def train_gensim_fasttext(sentences, size, window):
    settings = {"min_count": MIN_COUNT, "sg": 1, "bucket": 300_000, "alpha": 0.05, "sample": 1e-4, "workers": 1}
    return FastText(sentences, vector_size=size, window=window, **settings).wv


def _count_cooccurrences(sentences, word_to_index, window):
    """Return the symmetric co-occurrence matrix, with each occurrence weighted by its inverse distance."""
    word_ids = []
    for words in sentences:
        word_ids += [word_to_index[word] for word in words if word in word_to_index]
        # The padding keeps a window from spanning two sentences.
        word_ids += [-1] * window
    word_ids = np.array(word_ids)
    counts = sparse.csr_array((len(word_to_index), len(word_to_index)), dtype=np.float32)
    for distance in range(1, window + 1):
        left_ids = word_ids[:-distance]
        right_ids = word_ids[distance:]
        is_pair = (left_ids >= 0) & (right_ids >= 0)
        weights = np.full(is_pair.sum(), 1 / distance, np.float32)
        counts += sparse.coo_array((weights, (left_ids[is_pair], right_ids[is_pair])), counts.shape)
    return (counts + counts.T).tocoo()


def train_glove(sentences, size, window, step_count=1500):
    """GloVe (Pennington et al., 2014), with pairs sampled in proportion to their weight in the loss."""
    vocabulary = Word2Vec(min_count=MIN_COUNT, vector_size=1)
    vocabulary.build_vocab(sentences)
    words = vocabulary.wv.index_to_key
    counts = _count_cooccurrences(sentences, vocabulary.wv.key_to_index, window)
    pair_rows = torch.from_numpy(np.stack([counts.row, counts.col + len(words)], 1)).long()
    log_counts = torch.from_numpy(np.log(counts.data))
    pair_weights = torch.from_numpy(np.minimum(counts.data / _GLOVE_MAX_COUNT, 1) ** _GLOVE_EXPONENT)
    cumulative_weights = pair_weights.double().cumsum(0)

    generator = torch.Generator().manual_seed(0)
    # The word rows are followed by the context rows. The last column is the bias.
    parameters = (torch.rand(2 * len(words), size + 1, generator=generator) - 0.5) / size
    squared_gradient_sums = torch.ones(len(parameters))
    for _ in range(step_count):
        thresholds = torch.rand(_GLOVE_BATCH_SIZE, generator=generator).double() * cumulative_weights[-1]
        pair_indices = torch.searchsorted(cumulative_weights, thresholds)
        rows = pair_rows[pair_indices].flatten()
        batch = parameters.index_select(0, rows).view(_GLOVE_BATCH_SIZE, 2, -1)
        errors = torch.linalg.vecdot(*batch[..., :-1].unbind(1)) + batch[..., -1].sum(1) - log_counts[pair_indices]
        # The gradient of a row is the error times the other row of its pair, and that of a bias is the error.
        batch[..., -1] = 1
        gradients = batch.flip(1).mul_(errors[:, None, None]).flatten(0, 1)
        # AdaGrad, with one accumulator per row.
        squared_gradient_sums.index_add_(0, rows, torch.linalg.vector_norm(gradients, dim=1).square() / size)
        parameters.index_add_(
            0, rows, gradients.mul_(-_GLOVE_LEARNING_RATE * squared_gradient_sums[rows, None].rsqrt())
        )

    vectors = KeyedVectors(size)
    vectors.add_vectors(words, parameters[:, :-1].view(2, len(words), size).sum(0).numpy())
    return vectors


CLASSIC_TRAINERS = {
    "CBOW": train_cbow,
    "Skip-gram": train_skip_gram,
    "fastText": train_gensim_fasttext,
    "GloVe": train_glove,
}
