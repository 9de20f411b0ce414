"""`rce-hf pretrain`: pretraining of a character-based embedding together with a transformer backbone."""
