"""Initializes the attention heads of a new BERT to attend to adjacent positions.

From a random initialization, BERT needs millions of training words to learn which positions are adjacent. Only the
initial weights change: the architecture is an unmodified BERT, and every head remains trainable.
"""

import torch
from torch import Tensor
from transformers import BertModel

_FREQUENCY_COUNT = 8
# A cosine and a sine for each frequency.
_RESERVED_SIZE = 2 * _FREQUENCY_COUNT
# In radians per position.
_MAX_FREQUENCY = 1.8
_MIN_FREQUENCY = 0.03
# The approximate amplitude of a sinusoid after the embedding's layer norm.
_NORMALIZED_AMPLITUDE = 1.5
# The relative position that a head attends to, and the scale of its logits. The heads cycle through these patterns.
# A scale of 0 leaves the head's random initialization unchanged.
_HEAD_PATTERNS = ((-1, 1.0), (1, 1.0), (0, 0.5), (0, 0.0))


@torch.no_grad()
def initialize_local_attention(bert: BertModel, *input_weights: Tensor) -> None:
    """Reserve the first hidden dimensions for position sinusoids, and make the queries and keys compare them.

    This does nothing if the head size is less than `_RESERVED_SIZE`.

    Args:
        bert: A new model, which is modified in place.
        *input_weights: The weights that produce `inputs_embeds`, each of shape (hidden_size, ...). Their reserved
            rows are set to zero.
    """
    head_count = bert.config.num_attention_heads
    head_size = bert.config.hidden_size // head_count
    if head_size < _RESERVED_SIZE:
        return

    frequencies = _MAX_FREQUENCY * (_MIN_FREQUENCY / _MAX_FREQUENCY) ** torch.linspace(0, 1, _FREQUENCY_COUNT)
    position_embeddings = bert.embeddings.position_embeddings.weight
    angles = torch.arange(len(position_embeddings))[:, None] * frequencies
    position_embeddings.zero_()
    position_embeddings[:, :_RESERVED_SIZE] = torch.cat([angles.cos(), angles.sin()], 1)
    for weight in (*input_weights, bert.embeddings.token_type_embeddings.weight.T):
        weight[:_RESERVED_SIZE] = 0

    for layer in bert.encoder.layer:
        attention = layer.attention.self
        for head_index in range(head_count):
            offset, logit_scale = _HEAD_PATTERNS[head_index % len(_HEAD_PATTERNS)]
            gain = (logit_scale * head_size**0.5) ** 0.5 / _NORMALIZED_AMPLITUDE
            rows = slice(head_index * head_size, head_index * head_size + _RESERVED_SIZE)
            attention.query.weight[rows, :_RESERVED_SIZE] += gain * _build_rotation_matrix(offset * frequencies)
            attention.key.weight[rows, :_RESERVED_SIZE] += gain * torch.eye(_RESERVED_SIZE)


def _build_rotation_matrix(angles: Tensor) -> Tensor:
    """Build the matrix that advances the phase of each (cosine, sine) pair by its angle."""
    cos = angles.cos().diag()
    sin = angles.sin().diag()
    return torch.cat([torch.cat([cos, -sin], 1), torch.cat([sin, cos], 1)])
