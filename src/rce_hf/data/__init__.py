"""Reading corpora, and turning them into batches."""
