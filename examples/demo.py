"""Pretrain on Python's built-in documentation, reload the model, and print the nearest neighbors of misspelled words.

python examples/demo.py [OUTPUT_DIR]
"""

import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModel, AutoTokenizer, pipeline
from transformers.utils import logging

import rce_hf

MISSPELLED_WORDS = ["fucntion", "exeption", "dictionery", "atribute", "statment", "Arguements", "modul", "sequnce"]
MASKED_TEXTS = ["If the key is missing, an exception is [MASK].", "The function [MASK] a new object."]
PRETRAINING_OPTIONS = {"size": "tiny", "word_budget": 700_000, "overwrite_output_dir": True}
TABLE_BORDER_CHARACTERS = "*=+-|"
TOP_K = 3


def load_documents():
    """Return one text per help topic, with one paragraph per line and without underlines or table borders."""
    documents = []
    for topic in topics.values():
        paragraphs = [
            " ".join(word for word in paragraph.split() if word.strip(TABLE_BORDER_CHARACTERS))
            for paragraph in topic.split("\n\n")
        ]
        documents.append("\n".join(paragraphs))
    return documents


@torch.no_grad()
def find_neighbors(checkpoint, queries):
    """Map each query to the dictionary words whose centered vectors have the highest cosine similarity to it."""
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    embedding = AutoModel.from_pretrained(checkpoint).get_input_embeddings()
    words = sorted(word for word in tokenizer.get_vocab() if word.isalpha())
    vectors = embedding(torch.from_numpy(tokenizer.spell(words + queries)))
    vectors = torch.nn.functional.normalize(vectors - vectors.mean(0))
    word_vectors, query_vectors = vectors.split([len(words), len(queries)])
    top_indices = (query_vectors @ word_vectors.T).topk(TOP_K).indices
    return {query: [words[index] for index in indices] for query, indices in zip(queries, top_indices, strict=True)}


def main(output_dir="runs/demo", **overrides):
    logging.disable_progress_bar()
    # A list iterator has a known length, so it is read completely. A generator is read only up to word_budget.
    rce_hf.pretrain(iter(load_documents()), output_dir, **PRETRAINING_OPTIONS | overrides)

    print("\nUnseen words and their nearest dictionary words:")
    for query, neighbors in find_neighbors(output_dir, MISSPELLED_WORDS).items():
        print(f"  {query:12} {', '.join(neighbors)}")

    print("\nFill-mask predictions:")
    fill_mask = pipeline("fill-mask", output_dir, top_k=TOP_K)
    for text, predictions in zip(MASKED_TEXTS, fill_mask(MASKED_TEXTS), strict=True):
        print(f"  {text:50} {', '.join(prediction['token_str'] for prediction in predictions)}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
