"""The embedding and the losses as the papers describe them: every slot of every word, through torch's own layers.

This is the oracle of the tests and the baseline of the benchmark.
"""

import math

import torch
from torch import nn
from torch.nn import functional

from rce_hf.model.rce_alphabet import PAD, SPECIAL_TOKENS, TYPOGRAPHIC_IDS, UNKNOWN_ID
from rce_hf.model.rce_embedding import SlotPositions


def compute_positional_encoding(length, size):
    angles = [[position / 10_000 ** (2 * (index // 2) / size) for index in range(size)] for position in range(length)]
    return torch.tensor([[(math.cos if i % 2 else math.sin)(angle) for i, angle in enumerate(row)] for row in angles])


def build_torch_layer(layer):
    """Build an `nn.TransformerEncoderLayer` that shares a `CharacterLayer`'s parameters."""
    sizes = (layer.expand.in_features, layer.head_count, layer.expand.out_features)
    torch_layer = nn.TransformerEncoderLayer(*sizes, layer.dropout.p, batch_first=True)
    # Vaswani et al. apply dropout to the residual branches only.
    torch_layer.self_attn.dropout = torch_layer.dropout.p = 0.0
    torch_layer.self_attn.in_proj_weight = layer.qkv_weight
    torch_layer.self_attn.in_proj_bias = layer.qkv_bias
    torch_layer.self_attn.out_proj = layer.attention_output
    torch_layer.linear1 = layer.expand
    torch_layer.linear2 = layer.contract
    torch_layer.norm1 = layer.attention_norm
    torch_layer.norm2 = layer.output_norm
    return torch_layer


def look_up_scaled(table, ids):
    return functional.embedding(ids, table.weight) * math.sqrt(table.embedding_dim)


class LiteralTransformer(nn.Module):
    def __init__(self, transformer, width):
        super().__init__()
        self.symbols = transformer.symbols
        self.positions = transformer.positions
        self.layers = nn.ModuleList(map(build_torch_layer, transformer.layers))
        self.sinusoids = compute_positional_encoding(width, transformer.symbols.embedding_dim)

    def forward(self, char_ids):
        slots = torch.arange(char_ids.shape[1], device=char_ids.device)
        states = look_up_scaled(self.symbols, char_ids)
        if isinstance(self.positions, SlotPositions):
            states = states + self.sinusoids.to(states.device)
        else:
            is_letter = (char_ids != PAD) & ~torch.isin(char_ids, char_ids.new_tensor(TYPOGRAPHIC_IDS))
            start_distances = (is_letter.float() @ (slots[:, None] < slots).float()).long()
            end_distances = (is_letter.float() @ (slots[:, None] >= slots).float()).long()
            from_start = look_up_scaled(self.positions.from_start, start_distances)
            from_end = look_up_scaled(self.positions.from_end, end_distances)
            states = (states + (from_start + from_end) / 2) * (slots > 0)[:, None]
        for layer in self.layers:
            states = layer(states, src_key_padding_mask=(char_ids == PAD) & (slots > 0))
        return states[:, 0]


def compute_literal_cnn(cnn, row):
    symbols = look_up_scaled(cnn.symbols, row[row != PAD]).T
    features = []
    for span, filters in enumerate(cnn.filters, 1):
        kernel = filters.weight.view(-1, span, len(symbols)).transpose(1, 2)
        features.append(functional.conv1d(functional.pad(symbols, (0, span - 1)), kernel, filters.bias).tanh().amax(1))
    vector = torch.cat(features)
    for highway in cnn.highways:
        gate = torch.sigmoid(highway.gate(vector) - 2)
        vector = gate * highway.transform(vector).relu() + (1 - gate) * vector
    return cnn.output(vector)


def compute_literal_memory(memory, row):
    base = 1_103_515_245
    modulus = 2**31 - 1
    symbols = [symbol for symbol in row.tolist() if symbol != PAD and symbol not in TYPOGRAPHIC_IDS]
    hashes = [sum(symbol * base ** (index + 2) for index, symbol in enumerate(symbols))]
    for length in memory.lengths:
        for start in range(len(symbols) - length + 1):
            hashes.append(sum(symbols[start + index] * base ** (length - index) for index in range(length)))
    rows = [value % modulus % len(memory.weight) for value in hashes]
    return memory.weight[rows].mean(0) * math.sqrt(memory.weight.shape[1])


def compute_literal_embedding(embedding, char_ids):
    """Compute the vectors of rows of shape (word_count, width), none of which is padding."""
    outputs = []
    if embedding.transformer is not None:
        outputs.append(LiteralTransformer(embedding.transformer, char_ids.shape[1])(char_ids))
    if embedding.cnn is not None:
        outputs.append(torch.stack([compute_literal_cnn(embedding.cnn, row) for row in char_ids]))
    vectors = embedding.merge(torch.cat(outputs, 1)) if outputs else 0
    if embedding.memory is not None:
        vectors = vectors + torch.stack([compute_literal_memory(embedding.memory, row) for row in char_ids])
    return vectors


def compute_literal_pretraining_loss(model, batch):
    """Compute the masked-LM and next-sentence loss of a BERT backbone, without deduplication."""
    is_token = batch["attention_mask"] == 1
    vectors = torch.zeros(*is_token.shape, model.embedding.embedding_dim, device=is_token.device)
    vectors[is_token] = compute_literal_embedding(model.embedding, batch["char_ids"][is_token])
    outputs = model.stock_model(
        inputs_embeds=model.projection(vectors), attention_mask=is_token, token_type_ids=batch["token_type_ids"]
    )
    is_target = batch["target_char_ids"][..., 0] != PAD
    compute_loss = compute_contrastive_loss if model.config.mlm_head == "contrastive" else compute_decoder_loss
    word_loss = compute_loss(model, batch, outputs.last_hidden_state[is_target], is_target, vectors)
    return word_loss + functional.cross_entropy(model.nsp_head(outputs.pooler_output), batch["next_sentence_label"])


def compute_contrastive_loss(model, batch, states, is_target, input_vectors):
    """Every target is a candidate, and so is every occurrence of a word in another text."""
    targets = batch["target_char_ids"][is_target]
    target_vectors = compute_literal_embedding(model.embedding, targets)
    is_word = (batch["input_ids"] == UNKNOWN_ID) | (batch["input_ids"] >= len(SPECIAL_TOKENS))
    losses = []
    for state, target, text_index in zip(states, targets, is_target.nonzero()[:, 0], strict=True):
        is_negative = is_word.index_fill(0, text_index, False)
        keys = model.mlm_head.word(torch.cat([target_vectors, input_vectors[is_negative]]))
        is_correct = (torch.cat([targets, batch["char_ids"][is_negative]]) == target).all(1)
        probabilities = (keys @ model.mlm_head.context(state) / math.sqrt(keys.shape[1])).softmax(0)
        losses.append(-probabilities[is_correct].sum().log())
    return torch.stack(losses).mean()


def compute_decoder_loss(model, batch, states, is_target, input_vectors):
    """The softmax covers the symbols of the batch."""
    decoder = model.mlm_head
    targets = batch["target_char_ids"][is_target].long()
    sinusoids = compute_positional_encoding(targets.shape[1], decoder.context.out_features)
    slots = decoder.context(states)[:, None] + sinusoids.to(states.device)
    for layer in decoder.layers:
        slots = build_torch_layer(layer)(slots)
    symbols = torch.cat([batch["char_ids"].flatten(), targets.flatten()]).unique()
    is_symbol = targets != PAD
    logits = functional.linear(slots[is_symbol], decoder.symbols.weight[symbols], decoder.symbols.bias[symbols])
    return functional.cross_entropy(logits, torch.searchsorted(symbols, targets[is_symbol]))
