"""The sections of `papers.py`, one module per paper."""
