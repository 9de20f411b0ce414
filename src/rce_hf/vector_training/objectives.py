"""The objectives of vector training. Each embeds one entry of the batch and computes a loss from the vectors."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from rce_hf.model.configuration_rce import RCEConfig
from rce_hf.model.modeling_rce import RCEModel
from rce_hf.model.rce_cpu_backend import disable_cpu_autocast
from rce_hf.model.rce_layers import build_output_layer
from rce_hf.model.rce_mlm_heads import CharacterDecoder
from rce_hf.training.heads import ModelWithHeads
from rce_hf.vector_training.options import VectorOptions

# The label of every word outside the softmax vocabulary.
UNKNOWN_LABEL = 0
# The target norm of the grammar dimensions, relative to sqrt(embedding_size). At this size they barely affect a cosine.
_GRAMMAR_SCALE = 0.15
_LSTM_DROPOUT = 0.5


class _Objective(nn.Module):
    """`forward(vectors, batch)` returns a scalar loss, where `vectors` is the embedding of `batch[input_key]`."""

    input_key: ClassVar[str]


class _CountsObjective(_Objective):
    """The cosine distance of the first dimensions from `batch["counts"]`, of shape (batch_size, count_vector_size)."""

    input_key = "types"

    def forward(self, vectors: Tensor, batch: dict[str, Tensor]) -> Tensor:
        targets = batch["counts"]
        predictions = functional.normalize(vectors[:, : targets.shape[1]])
        return 1 - (predictions * targets).sum(1).mean()


class _GrammarObjective(_Objective):
    """The squared error of the last dimensions against `batch["grammar"]`, of shape (batch_size, grammar_size)."""

    input_key = "types"

    def forward(self, vectors: Tensor, batch: dict[str, Tensor]) -> Tensor:
        targets = batch["grammar"]
        embedding_size = vectors.shape[1]
        scale = _GRAMMAR_SCALE * embedding_size**0.5
        predictions = vectors[:, embedding_size - targets.shape[1] :] / scale
        return (predictions - targets).square().sum(1).mean()


class _SpellingObjective(_Objective):
    """The paper's context prediction and identity prediction.

    A decoder predicts the character ids in `batch[target_key]`, of shape (batch_size, width).
    """

    input_key = "words"

    def __init__(self, config: RCEConfig, target_key: str) -> None:
        super().__init__()
        self.decoder = CharacterDecoder(config)
        self.target_key = target_key

    def forward(self, vectors: Tensor, batch: dict[str, Tensor]) -> Tensor:
        return self.decoder.compute_spelling_loss(vectors, batch[self.target_key])


class _ContextDictionaryObjective(_Objective):
    """The paper's context dictionary prediction.

    A softmax predicts `batch["context_labels"]`, of shape (batch_size,). Words outside its vocabulary are ignored.
    """

    input_key = "words"

    def __init__(self, config: RCEConfig, label_counts: Tensor) -> None:
        super().__init__()
        known_label_counts = label_counts.index_fill(0, torch.tensor(UNKNOWN_LABEL), 0)
        self.words = build_output_layer(config.embedding_size, known_label_counts)

    def forward(self, vectors: Tensor, batch: dict[str, Tensor]) -> Tensor:
        labels = batch["context_labels"]
        total_loss = functional.cross_entropy(self.words(vectors), labels, ignore_index=UNKNOWN_LABEL, reduction="sum")
        return total_loss / (labels != UNKNOWN_LABEL).sum().clamp(min=1)


class _LanguageModelObjective(_Objective):
    """The LSTM of Kim et al. (2016) predicts `batch["next_word_labels"]`, of shape (sequence_count, length)."""

    input_key = "sequences"

    def __init__(self, config: RCEConfig, label_counts: Tensor, lstm_size: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(config.embedding_size, lstm_size, num_layers=2, dropout=_LSTM_DROPOUT, batch_first=True)
        self.dropout = nn.Dropout(_LSTM_DROPOUT)
        self.words = build_output_layer(lstm_size, label_counts)

    def forward(self, vectors: Tensor, batch: dict[str, Tensor]) -> Tensor:
        hidden_states, _ = self.lstm(vectors)
        logits = self.words(self.dropout(hidden_states))
        return functional.cross_entropy(logits.flatten(0, 1), batch["next_word_labels"].flatten())


class VectorTrainingModel(ModelWithHeads):
    """An embedding with a head for each objective.

    Args:
        model: A model without a backbone.
        options: Provides the objectives, their weights and `lstm_size`.
        label_counts: The corpus count of each softmax label, of shape (label_count,). It initializes the output biases.
    """

    def __init__(self, model: RCEModel, options: VectorOptions, label_counts: Tensor) -> None:
        config = model.config
        builders: dict[str, Callable[[], _Objective]] = {
            "counts": _CountsObjective,
            "grammar": _GrammarObjective,
            "context_spelling": lambda: _SpellingObjective(config, "context_words"),
            "identity": lambda: _SpellingObjective(config, "clean_words"),
            "context_dictionary": lambda: _ContextDictionaryObjective(config, label_counts),
            "language_model": lambda: _LanguageModelObjective(config, label_counts, options.lstm_size),
        }
        super().__init__(model, nn.ModuleDict({name: builders[name]() for name in options.objective_weights}))
        self._objective_weights = options.objective_weights

    def forward(self, **batch: Tensor) -> dict[str, Tensor]:
        """Compute the weighted sum of the objectives, or in evaluation mode the unweighted language model loss.

        Args:
            **batch: The inputs and targets of the objectives. `types` and `words` are character ids of shape
                (batch_size, width), and `sequences` of shape (sequence_count, length, width).

        Returns:
            The scalar loss, under the key `loss`.
        """
        weights = self._objective_weights if self.training else {"language_model": 1.0}
        heads = {name: self.heads.get_submodule(name) for name in weights}
        # Objectives with the same input share one forward pass. A fixed order makes dropout reproducible.
        input_keys = sorted({str(head.input_key) for head in heads.values()})
        with disable_cpu_autocast():
            vectors = {key: self.model.embedding(batch[key]) for key in input_keys}
            losses = [weights[name] * head(vectors[str(head.input_key)], batch) for name, head in heads.items()]
        return {"loss": torch.stack(losses).sum()}
