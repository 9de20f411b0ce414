"""Train sentence embeddings with sentence-transformers on JSON Lines of related texts, `anchor` and `positive`.

python examples/sentence_embeddings.py MODEL train.jsonl test.jsonl OUTPUT_DIR
"""

import sys

from datasets import load_dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import rce_hf  # noqa: F401  (registers the Auto classes; the rest is the same as for BERT)


def compute_retrieval_accuracy(model, pairs):
    """Return the fraction of anchors whose most similar positive is the one in the same row."""
    similarities = model.similarity(model.encode(pairs["anchor"][:]), model.encode(pairs["positive"][:]))
    nearest_indices = similarities.argmax(1).tolist()
    return sum(nearest == row_index for row_index, nearest in enumerate(nearest_indices)) / len(pairs)


def main(checkpoint, train_file, test_file, output_dir, epochs=3, learning_rate=5e-4):
    dataset = load_dataset("json", data_files={"train": train_file, "test": test_file})
    model = SentenceTransformer(checkpoint)
    initial_accuracy = compute_retrieval_accuracy(model, dataset["test"])

    arguments = SentenceTransformerTrainingArguments(
        output_dir, num_train_epochs=epochs, learning_rate=learning_rate, per_device_train_batch_size=32
    )
    trainer = SentenceTransformerTrainer(model, arguments, dataset["train"], loss=MultipleNegativesRankingLoss(model))
    trainer.train()
    model.save_pretrained(output_dir)

    accuracy = compute_retrieval_accuracy(SentenceTransformer(output_dir), dataset["test"])
    return {"accuracy": accuracy, "before training": initial_accuracy}


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    print(main(*sys.argv[1:]))
