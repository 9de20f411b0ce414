"""Use `RCEEmbedding` instead of `nn.Embedding` in a plain PyTorch network.

python examples/own_network.py

An LSTM learns to detect the past tense of random pseudo-verbs. It is tested on unseen verbs, for which an embedding
table would have no vectors.
"""

import random

import torch
from torch import nn

from rce_hf import RCEConfig, RCEEmbedding, RCETokenizer

STEP_COUNT = 100


class TenseClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        # For a trained embedding: AutoModel.from_pretrained(checkpoint).get_input_embeddings()
        self.embedding = RCEEmbedding(RCEConfig(backbone=None, embedding_size=32, memory_rows=5000))
        self.lstm = nn.LSTM(self.embedding.embedding_dim, 32, batch_first=True)
        self.output = nn.Linear(32, 2)

    def forward(self, char_ids):
        states, _ = self.lstm(self.embedding(char_ids))
        return self.output(states.amax(1))


def sample_batch(tokenizer, batch_size):
    is_past = torch.randint(2, (batch_size,))
    stems = ["".join(random.choices("abdefgiklmnoprstu", k=random.randint(3, 7))) for _ in range(batch_size)]
    texts = [f"She {stem}{'ed' if past else 'es'} the ball" for stem, past in zip(stems, is_past, strict=True)]
    return tokenizer(texts, padding=True, return_tensors="pt")["char_ids"], is_past


def main():
    random.seed(0)
    torch.manual_seed(0)
    tokenizer = RCETokenizer()
    model = TenseClassifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for _ in range(STEP_COUNT):
        char_ids, labels = sample_batch(tokenizer, batch_size=32)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(char_ids), labels).backward()
        optimizer.step()

    char_ids, labels = sample_batch(tokenizer, batch_size=500)
    return {"accuracy": (model.eval()(char_ids).argmax(1) == labels).float().mean().item()}


if __name__ == "__main__":
    print(main())
