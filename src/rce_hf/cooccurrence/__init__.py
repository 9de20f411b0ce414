"""Word vectors from co-occurrence counts, which initialize pretraining and vector training."""
