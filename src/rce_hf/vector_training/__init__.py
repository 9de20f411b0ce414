"""`rce-hf vectors`: training of a character-based embedding without a backbone."""
