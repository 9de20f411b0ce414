"""`WordVectors`, and readers and writers of word vector files."""

from rce_hf.word_vectors.vectors import WordVectors

__all__ = ["WordVectors"]
