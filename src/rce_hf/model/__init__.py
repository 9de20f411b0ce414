"""The tokenizer and the models.

These files are copied into every checkpoint. They stay flat siblings that import only each other, torch, and what
transformers itself installs.
"""
