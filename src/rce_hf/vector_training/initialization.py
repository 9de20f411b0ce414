"""Initializes the embedding from an earlier checkpoint and from the corpus's co-occurrence counts."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers.utils import cached_file

from rce_hf.cooccurrence.count_vectors import compute_grammar_vectors, fit_count_vectors
from rce_hf.cooccurrence.linear_algebra import align_procrustes
from rce_hf.cooccurrence.word_types import WordTypes
from rce_hf.data.word_stream import WordStream
from rce_hf.loading import check_file_integrity, load_model
from rce_hf.model.modeling_rce import RCEModel
from rce_hf.training.model_files import HEADS_FILE
from rce_hf.vector_training.objectives import VectorTrainingModel
from rce_hf.vector_training.options import VectorOptions
from rce_hf.vector_training.sampling import TypeTargets

# The fraction of the embedding's dimensions, at its end, that the grammar objective trains.
_GRAMMAR_FRACTION = 1 / 4
# Scales down the random outputs of a new character network, which would otherwise dominate the fitted memory.
_CHARACTER_NETWORK_SCALE = 0.1


def load_initial_weights(checkpoint: str, training_model: VectorTrainingModel) -> None:
    """Load a checkpoint's embedding, and those weights of its heads that do not depend on the corpus's vocabulary.

    Args:
        checkpoint: The directory or Hub id in `--init`.
        training_model: The model to load into.
    """
    training_model.model.embedding.load_state_dict(load_model(checkpoint).embedding.state_dict())
    heads_file = cached_file(checkpoint, HEADS_FILE, _raise_exceptions_for_missing_entries=False)
    if heads_file is None:
        return
    heads_path = Path(heads_file)
    check_file_integrity(heads_path)
    # A head's `words` layer is its softmax over the vocabulary.
    shapes = {key: value.shape for key, value in training_model.heads.state_dict().items() if ".words." not in key}
    weights = {key: value for key, value in load_file(heads_path).items() if shapes.get(key) == value.shape}
    training_model.heads.load_state_dict(weights, strict=False)


@torch.no_grad()
def initialize_from_counts(model: RCEModel, stream: WordStream, options: VectorOptions, seed: int) -> TypeTargets:
    """Compute the targets of the `counts` and `grammar` objectives, and fit the n-gram memory to the former.

    Args:
        model: Its embedding is modified in place.
        stream: The corpora.
        options: The options of the run. With `init`, the targets are rotated onto the embedding's outputs.
        seed: The seed for subsampling and the randomized SVD.

    Returns:
        The word types, with targets for those of the two objectives that the run uses.
    """
    objectives = options.objective_weights
    embedding = model.embedding
    is_trained = options.init is not None
    word_types = WordTypes(stream)
    grammar_size = int(model.config.embedding_size * _GRAMMAR_FRACTION) if "grammar" in objectives else 0
    count_vector_size = model.config.embedding_size - grammar_size

    if embedding.memory is not None and not is_trained:
        embedding.memory.weight[:, count_vector_size:] = 0
        for parameter in embedding.merge.parameters():
            parameter.mul_(_CHARACTER_NETWORK_SCALE)

    targets = {}
    if "grammar" in objectives:
        grammar_vectors = compute_grammar_vectors(word_types, grammar_size, seed)
        if is_trained:
            char_ids = torch.from_numpy(embedding.alphabet.spell(word_types.words))
            current_vectors = embedding.eval()(char_ids)[:, count_vector_size:]
            grammar_vectors = align_procrustes(current_vectors, grammar_vectors, word_types.weights)
        targets["grammar"] = grammar_vectors.numpy()
    if "counts" in objectives:
        count_vectors = fit_count_vectors(
            embedding,
            model.config,
            word_types,
            vector_size=count_vector_size,
            window_size=options.window,
            seed=seed,
            is_trained=is_trained,
        )
        targets["counts"] = count_vectors.numpy()
    return TypeTargets(word_types.words, word_types.weights.double().cumsum(0).numpy(), targets)
